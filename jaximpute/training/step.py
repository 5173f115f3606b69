"""The training step, which samples a batch and updates the state on the devices."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import Float, Int, PRNGKeyArray

from jaximpute.errors import OptionError
from jaximpute.layers.kernels.support import get_tuned_choices
from jaximpute.training.mesh import DATA_AXIS, get_compiler_options
from jaximpute.training.task import GradientTask, Losses, PyTree, Task, TrainState


def train_step(
    task: Task,
    state: PyTree,
    data: PyTree,
    key: PRNGKeyArray,
    batch_size: int,
    axis_name: str | None = None,
) -> tuple[PyTree, Float[Array, ""]]:
    """Draw one batch and apply one update, on one device or under `shard_map` or `pmap`.

    Args:
      task: Its `sample` draws each example, and its `update` computes the next state.
      state: The task's state, equal on all devices.
      data: The second argument of `task.sample`, equal on all devices.
      key: A new random key for each step, equal on all devices.
      batch_size: The number of examples over all devices. Each device draws its own shard.
      axis_name: The name of the mapped axis over the devices, if there is one.

    Returns:
      The next state, and the loss on the global batch.

    Raises:
      OptionError: If the number of devices does not divide `batch_size`.

    Example:
      >>> class RunningSum:
      ...     def sample(self, key, data):
      ...         return jax.random.choice(key, data)
      ...     def update(self, state, batch, key, axis_name=None):
      ...         return state + batch.sum(), batch.mean()
      >>> data = jnp.full(3, 2.0)
      >>> state, loss = train_step(RunningSum(), 1.0, data, jax.random.key(0), batch_size=4)
      >>> float(state), float(loss)
      (9.0, 2.0)
    """
    state, losses = _sample_and_update(task, state, data, key, batch_size, axis_name)
    return state, losses.total


def _sample_and_update(
    task: Task,
    state: PyTree,
    data: PyTree,
    key: PRNGKeyArray,
    batch_size: int,
    axis_name: str | None,
    is_streamed: bool = False,
) -> tuple[PyTree, Losses]:
    """Run `train_step`, and return all losses. If `is_streamed`, `data` has a batch axis."""
    device_count = 1 if axis_name is None else lax.axis_size(axis_name)
    device_index = 0 if axis_name is None else lax.axis_index(axis_name)
    if batch_size % device_count:
        raise OptionError(
            f"batch_size must be a multiple of the {device_count} devices, not {batch_size}."
        )
    shard_size = batch_size // device_count

    # Example i gets key i on whichever device draws it. The keys from `batch_size` on are for each
    # device's dropout. `panel_stream` derives the same example keys on the host.
    example_indices = device_index * shard_size + jnp.arange(shard_size)
    key_indices = jnp.append(example_indices, batch_size + device_index)
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, key_indices)
    data_axis = 0 if is_streamed else None
    batch = jax.vmap(task.sample, in_axes=(0, data_axis))(keys[:-1], data)
    update_key = keys[-1]

    # If a subclass overrides `update`, that method must run, although it returns no terms.
    if isinstance(task, GradientTask) and type(task).update is GradientTask.update:
        return task.update_with_terms(state, batch, update_key, axis_name)
    state, loss = task.update(state, batch, update_key, axis_name)
    return state, Losses(loss, {})


@functools.lru_cache(maxsize=16)
def compile_steps(
    task: Task, batch_size: int, steps: int, mesh: Mesh, is_streamed: bool = False
) -> jax.stages.Wrapped:
    """Return a jitted function that runs several training steps in one dispatch.

    Args:
      task: The task to train.
      batch_size: The number of examples in a step, over all devices.
      steps: The number of steps in a call.
      mesh: The training devices.
      is_streamed: Whether `data` holds one record per example, with the leading axes (steps, batch)
        or (steps, batch, models), and is sharded by batch. Otherwise `data` is replicated.

    Returns:
      A function ``(state, data, key, first_step) -> (state, mean_losses)`` that donates `state`.
      With a vector of keys and stacked states, it trains one model per key.
    """
    axis_name = DATA_AXIS if mesh.size > 1 else None
    scan = _scan_flattened if mesh.devices.flat[0].platform == "gpu" else lax.scan

    def run_steps(
        state: PyTree, data: PyTree, key: PRNGKeyArray, first_step: Int[Array, ""]
    ) -> tuple[PyTree, Losses]:
        if key.ndim:
            model_axis = 2 if is_streamed else None
            run_models = jax.vmap(run_steps, in_axes=(0, model_axis, 0, None))
            return run_models(state, data, key, first_step)

        def run_step(state: PyTree, inputs: tuple[PRNGKeyArray, PyTree]) -> tuple[PyTree, Losses]:
            step_key, records = inputs
            step_data = records if is_streamed else data
            return _sample_and_update(
                task, state, step_data, step_key, batch_size, axis_name, is_streamed
            )

        step_indices = first_step + jnp.arange(steps)
        step_keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, step_indices)
        records = data if is_streamed else None
        state, losses = scan(run_step, state, (step_keys, records))
        return state, jax.tree.map(jnp.mean, losses)

    function = run_steps
    if axis_name is not None:
        data_spec = jax.P(None, DATA_AXIS) if is_streamed else jax.P()
        in_specs = (jax.P(), data_spec, jax.P(), jax.P())
        function = jax.shard_map(run_steps, mesh=mesh, in_specs=in_specs, out_specs=jax.P())
    tuned_options = get_tuned_choices(batch_size / mesh.size).compiler_options
    options = {**get_compiler_options(mesh), **tuned_options}
    return jax.jit(function, donate_argnums=0, compiler_options=options)


def _scan_flattened(
    run_step: Callable[[PyTree, PyTree], tuple[PyTree, Losses]], state: PyTree, inputs: PyTree
) -> tuple[PyTree, Losses]:
    """Run `lax.scan` with a `TrainState`'s parameters as one vector and the losses as another.

    Each vector is then written by one GPU kernel launch, instead of one launch per leaf.
    """
    if not isinstance(state, TrainState):
        return lax.scan(run_step, state, inputs)
    param_dtypes = {leaf.dtype for leaf in jax.tree.leaves(state.params)}
    if len(param_dtypes) != 1:
        return lax.scan(run_step, state, inputs)
    flat_params, unravel_params = ravel_pytree(state.params)
    unravel_losses: Any = None

    def run_flat_step(state: TrainState, step_inputs: PyTree) -> tuple[TrainState, Array]:
        nonlocal unravel_losses
        state, losses = run_step(state._replace(params=unravel_params(state.params)), step_inputs)
        flat_losses, unravel_losses = ravel_pytree(losses)
        flat_params, _ = ravel_pytree(state.params)
        return state._replace(params=flat_params), flat_losses

    state, flat_losses = lax.scan(run_flat_step, state._replace(params=flat_params), inputs)
    state = state._replace(params=unravel_params(state.params))
    return state, jax.vmap(unravel_losses)(flat_losses)
