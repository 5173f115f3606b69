"""The `Task` protocol of the training loop, and `GradientTask`, which derives one from a loss."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Bool, Float, PRNGKeyArray

from jaximpute.errors import OptionError
from jaximpute.layers.reverse import reverse_only
from jaximpute.registry import check_choice
from jaximpute.training.optimizers import Optimizer

PyTree = Any


class Task(Protocol):
    """The functions that define a learning problem, over arbitrary pytrees.

    A task must be hashable and have a `repr` that includes all its settings, as a frozen dataclass
    does. Equal tasks share compiled programs, and checkpoints are matched by the `repr`.

    Example:
      A task needs neither a base class nor a gradient:

      >>> from jaximpute.training.loop import Plan, train
      >>> class Maximum(NamedTuple):
      ...     def init(self, key, data):
      ...         return data[0]
      ...     def sample(self, key, data):
      ...         return jax.random.choice(key, data)
      ...     def update(self, state, batch, key, axis_name=None):
      ...         return jnp.maximum(state, batch.max()), -state
      ...     def evaluate(self, state, validation):
      ...         return -float(state)
      >>> data = jnp.array([1.0, 7.0, 3.0])
      >>> float(train(Maximum(), data, None, Plan(steps=50, batch_size=1)).state)
      7.0
    """

    def __hash__(self) -> int: ...

    def init(self, key: PRNGKeyArray, data: PyTree) -> PyTree:
        """Create the initial state.

        Args:
          key: A random key derived from the run's seed.
          data: The training data.

        Returns:
          The state before the first step.
        """

    def sample(self, key: PRNGKeyArray, data: PyTree) -> PyTree:
        """Draw one example, on the device.

        Args:
          key: A random key for this example, so that a batch does not depend on its sharding.
          data: The training data.

        Returns:
          The example, without a batch axis.
        """

    def update(
        self, state: PyTree, batch: PyTree, key: PRNGKeyArray, axis_name: str | None = None
    ) -> tuple[PyTree, Float[Array, ""]]:
        """Compute the next state from one batch, on the device.

        Args:
          state: The current state, equal on all devices.
          batch: This device's shard of the examples, stacked.
          key: A random key for this device, for dropout and other noise.
          axis_name: The mapped axis over which the devices must reduce their results, or None on a
            single device.

        Returns:
          The next state and the loss, both equal on all devices.
        """

    def evaluate(self, state: PyTree, validation: Any) -> float:
        """Score a state, on the host, after each round.

        Args:
          state: A NumPy copy of the current state.
          validation: The `validation` argument of the loop.

        Returns:
          A score to minimise.
        """


class HasParams(Protocol):
    """A trained network or a `TrainState`, from whose parameters training can start."""

    @property
    def params(self) -> PyTree:
        """The model's parameters."""


class Term(NamedTuple):
    """A mean loss as a sum and a count, so that shards with unequal counts combine exactly.

    Attributes:
      total: The sum of the losses.
      cells: The number of losses in `total`.
    """

    total: Float[Array, ""]
    cells: Float[Array, ""]

    @classmethod
    def of(cls, losses: Float[Array, "*shape"], where: Bool[Array, "*shape"] | bool = True) -> Term:
        """Return the float32 sum and the count of `losses` at the True cells of `where`."""
        mask = jnp.broadcast_to(where, losses.shape)
        total = jnp.where(mask, losses, 0).sum(dtype=jnp.float32)
        return cls(total, mask.sum(dtype=jnp.float32))


Terms = dict[str, Term]


class Losses(NamedTuple):
    """The weighted sum that is minimised, and the unweighted mean of each term."""

    total: Float[Array, ""]
    terms: dict[str, Float[Array, ""]]


def loss_and_gradient(
    loss: Callable[[PyTree], Terms],
    params: PyTree,
    axis_name: str | None = None,
    weights: Mapping[str, Any] | None = None,
) -> tuple[Float[Array, ""], PyTree]:
    """Compute the weighted sum of the terms' means over the global batch, and its gradient.

    Args:
      loss: A function from the parameters to the terms of this device's shard of the batch.
      params: The parameters to differentiate with respect to.
      axis_name: The mapped axis over the devices, or None on a single device.
      weights: The weight of each term by name. The default weight is 1.

    Returns:
      The loss and its gradient, both equal on all devices. A term with a count of 0 adds 0.

    Raises:
      OptionError: If `weights` names a term that `loss` does not return.
    """
    losses, gradient = _compute_losses_and_gradient(loss, params, axis_name, weights or {})
    return losses.total, gradient


def _compute_losses_and_gradient(
    compute_terms: Callable[[PyTree], Terms],
    params: PyTree,
    axis_name: str | None,
    weights: Mapping[str, Any],
) -> tuple[Losses, PyTree]:
    """Run `loss_and_gradient`, and return the mean of each term too."""

    def sum_over_devices(tree: PyTree) -> PyTree:
        return tree if axis_name is None else lax.psum(tree, axis_name)

    def compute_local_loss(params: PyTree) -> tuple[Array, tuple[Array, dict[str, None]]]:
        with reverse_only():
            terms = compute_terms(params)
        for name in weights:
            check_choice("loss term", name, terms)
        local_counts = {name: lax.stop_gradient(term.cells) for name, term in terms.items()}
        counts = sum_over_devices(local_counts)
        counts = {name: jnp.maximum(count, 1) for name, count in counts.items()}
        weighted_means = [weights.get(name, 1) * terms[name].total / counts[name] for name in terms]
        total = jnp.stack(weighted_means).sum()
        # In one vector, the total and the means need only one all-reduce.
        means = [terms[name].total / counts[name] for name in sorted(terms)]
        # An auxiliary output cannot hold strings, except as the keys of a dict.
        return total, (jnp.stack([total, *means]), dict.fromkeys(terms))

    if axis_name is not None:
        # Otherwise `shard_map` would sum the gradient implicitly, whereas `pmap` would not.
        params = lax.pcast(params, axis_name, to="varying")
    local_results = jax.grad(compute_local_loss, has_aux=True)(params)
    gradient, (loss_vector, term_names) = sum_over_devices(local_results)
    total = loss_vector[0]
    term_means = dict(zip(sorted(term_names), loss_vector[1:], strict=True))
    return Losses(total, term_means), gradient


class Settings(NamedTuple):
    """Hyperparameters that are stored in the state, so that one program can train many values.

    Attributes:
      learning_rate: The peak of an `Optimizer`'s schedule, or a factor for the updates of an optax
        transformation.
      loss_weights: The weight of each loss term by name. The default weight is 1.

    Example:
      States that differ only in their settings form a sweep for `train_many`:

      >>> state = TrainState(params=0.0, moments=(), settings=Settings(1e-3, {"label": 0.02}))
      >>> sweep = [
      ...     state._replace(settings=state.settings._replace(learning_rate=rate))
      ...     for rate in (0.01, 0.1)
      ... ]
      >>> sweep[1].settings
      Settings(learning_rate=0.1, loss_weights={'label': 0.02})
    """

    learning_rate: float | Array
    loss_weights: Mapping[str, float | Array]


class TrainState(NamedTuple):
    """The state of a `GradientTask`.

    Attributes:
      params: The model's parameters.
      moments: The optimiser's state.
      settings: The learning rate and the loss weights.
    """

    params: PyTree
    moments: optax.OptState
    settings: Settings


class GradientTask(abc.ABC):
    """A `Task` that minimises a loss with a gradient-based optimiser.

    Subclasses implement `optimizer`, `init_params` and `loss`, and the methods `sample` and
    `evaluate` of `Task`.

    Example:
      >>> import dataclasses
      >>> from jaximpute.training.loop import Plan, train
      >>> @dataclasses.dataclass(frozen=True)
      ... class Mean(GradientTask):
      ...     optimizer = Optimizer("adam", learning_rate=0.1)
      ...     def init_params(self, key, data):
      ...         return jnp.zeros(())
      ...     def sample(self, key, data):
      ...         return jax.random.choice(key, data)
      ...     def loss(self, params, batch, key):
      ...         return {"error": Term.of((batch - params) ** 2)}
      ...     def evaluate(self, state, validation):
      ...         return abs(float(state.params) - validation)
      >>> result = train(Mean(), jnp.array([2.99, 3.01]), None, Plan(steps=200, batch_size=8))
      >>> round(float(result.state.params), 1)
      3.0
    """

    sample: Callable[[PRNGKeyArray, PyTree], PyTree]

    @property
    @abc.abstractmethod
    def optimizer(self) -> Optimizer | optax.GradientTransformation:
        """The optimiser. An optax transformation is used unchanged, with its own schedule."""

    @property
    def loss_weights(self) -> Mapping[str, float]:
        """The weight of each term by name, 1 by default. Each name must be a term of `loss`."""
        return {}

    @property
    def ignored_terms(self) -> Collection[str]:
        """The names that may have a weight although `loss` does not return them."""
        return ()

    @abc.abstractmethod
    def init_params(self, key: PRNGKeyArray, data: PyTree) -> PyTree:
        """Draw the initial parameters.

        Args:
          key: A random key derived from the run's seed.
          data: The training data, for its shapes.

        Returns:
          Any pytree of arrays.
        """

    @abc.abstractmethod
    def loss(self, params: PyTree, batch: PyTree, key: PRNGKeyArray) -> Terms:
        """Compute the loss on this device's shard of a batch.

        Args:
          params: The parameters, with respect to which the loss is differentiated.
          batch: Examples from `sample`, stacked.
          key: A random key for dropout and other noise.

        Returns:
          The terms by name. Each is a sum and a count, so shards may have unequal counts.
        """

    def init(self, key: PRNGKeyArray, data: PyTree) -> TrainState:
        """Create the initial state, with random parameters. See `Task.init`."""
        return self.create_state(self.init_params(key, data))

    def create_state(self, params: PyTree) -> TrainState:
        """Return a state with `params`, a new optimiser state and this task's settings."""
        optimizer = self.optimizer
        learning_rate = optimizer.learning_rate if isinstance(optimizer, Optimizer) else 1.0
        settings = jax.tree.map(jnp.float32, Settings(learning_rate, dict(self.loss_weights)))
        moments = self._build_transformation(learning_rate).init(params)
        return TrainState(params, moments, settings)

    def restart_schedule(self, state: TrainState) -> TrainState:
        """Prepare the state of an earlier run, whose schedule may have ended, for a new run.

        Args:
          state: The earlier run's state.

        Returns:
          Its parameters and settings, at step 0 of the schedule. An `Optimizer` keeps its moments,
          and an optax transformation is reinitialised. If the optimiser state has another
          structure than this task's, only the parameters are kept.
        """
        new_state = self.create_state(state.params)
        expected_structure: object = jax.tree.structure(new_state.moments)
        if expected_structure != jax.tree.structure(state.moments):
            return new_state
        optimizer = self.optimizer
        if isinstance(optimizer, Optimizer):
            return state._replace(moments=optimizer.reset_schedule(state.moments))
        return state._replace(moments=new_state.moments)

    def update(
        self, state: TrainState, batch: PyTree, key: PRNGKeyArray, axis_name: str | None = None
    ) -> tuple[TrainState, Float[Array, ""]]:
        """Apply one optimiser step to the weighted sum of the terms' means. See `Task.update`."""
        state, losses = self.update_with_terms(state, batch, key, axis_name)
        return state, losses.total

    def update_with_terms(
        self, state: TrainState, batch: PyTree, key: PRNGKeyArray, axis_name: str | None = None
    ) -> tuple[TrainState, Losses]:
        """Run `update`, and return the mean of each term too.

        The loop logs the terms only if a subclass overrides this method rather than `update`.
        """
        weights = {
            name: weight
            for name, weight in state.settings.loss_weights.items()
            if name not in self.ignored_terms
        }

        def compute_terms(params: PyTree) -> Terms:
            return self.loss(params, batch, key)

        def compute_total_loss(params: PyTree) -> Array:
            losses, _ = _compute_losses_and_gradient(compute_terms, params, axis_name, weights)
            return losses.total

        losses, gradient = _compute_losses_and_gradient(
            compute_terms, state.params, axis_name, weights
        )
        updates, moments = self._compute_updates(state, gradient, losses.total, compute_total_loss)
        params = optax.apply_updates(state.params, updates)
        return TrainState(params, moments, state.settings), losses

    def list_term_names(self, data: PyTree) -> list[str]:
        """Return the sorted names of the loss terms, by tracing with the shapes of `data`."""
        return sorted(_compute_initial_terms.eval_shape(self, jax.random.key(0), data))

    def compute_checkpoint_identity(self, state: TrainState) -> PyTree:
        """Return the values that distinguish this task's checkpoints from those of other tasks.

        Args:
          state: The run's initial state.

        Returns:
          The task's `repr`. The `repr` of an optax transformation has only memory addresses, so it
          is replaced by the StableHLO of its update and by its initial state.
        """
        if isinstance(self.optimizer, Optimizer):
            return repr(self)
        compute_updates = functools.partial(self._compute_updates, compute_loss=optax.tree.sum)
        program = jax.jit(compute_updates).lower(state, state.params, jnp.float32(0)).as_text()
        return repr(self).replace(repr(self.optimizer), ""), program, state.moments

    def _build_transformation(
        self, learning_rate: float | Array
    ) -> optax.GradientTransformationExtraArgs:
        """Return `optimizer` as a transformation, with `learning_rate` as in `Settings`."""
        optimizer = self.optimizer
        if isinstance(optimizer, Optimizer):
            return optax.with_extra_args_support(optimizer.build(learning_rate))
        if not hasattr(optimizer, "update"):
            raise OptionError(
                f"optimizer must be an Optimizer or an optax transformation, not {optimizer!r}."
            )
        return optax.chain(optimizer, optax.scale(learning_rate))

    def _compute_updates(
        self,
        state: TrainState,
        gradient: PyTree,
        loss: Array,
        compute_loss: Callable[[PyTree], Array],
    ) -> tuple[PyTree, optax.OptState]:
        """Run the optimiser. Line searches and plateau schedules use `loss` and `compute_loss`."""
        transformation = self._build_transformation(state.settings.learning_rate)
        return transformation.update(
            gradient, state.moments, state.params, value=loss, grad=gradient, value_fn=compute_loss
        )


@functools.partial(jax.jit, static_argnums=0)
def _compute_initial_terms(task: GradientTask, key: PRNGKeyArray, data: PyTree) -> Terms:
    """Return the loss terms of one example. This is only traced, and `jit` caches the trace."""
    batch = jax.vmap(task.sample, in_axes=(0, None))(key[None], data)
    return task.loss(task.init_params(key, data), batch, key)
