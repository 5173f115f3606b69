"""The interface of a series model, and the recipe and loss terms that the models share."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from jaximpute.errors import OptionError
from jaximpute.lazy_arrays import is_out_of_core
from jaximpute.models.module import NetworkModule
from jaximpute.ops import attention_maps
from jaximpute.ops.auto_sharding import auto_shard
from jaximpute.ops.dense import ReverseDense
from jaximpute.panel import Panel
from jaximpute.panel_sampling import select_segments
from jaximpute.registry import Size
from jaximpute.training.batch import Batch, Example
from jaximpute.training.hiding import GapMix
from jaximpute.training.inference import Output
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.series import SeriesRecipe, SeriesTask
from jaximpute.training.task import PyTree, Task, Term, Terms

_MIN_STEPS = 200
_STEP_MULTIPLE = 50
_MINIATURE_MAX_SIZES = {"depth": 1, "heads": 2, "width": 8, "hidden_width": 8}


@dataclasses.dataclass(frozen=True)
class Problem:
    """The input of a design function: the data and the compute budget to design a model for.

    Attributes:
      panel: The standardised training data. A large memory-mapped panel is replaced by a bounded
        sample of it.
      size: ``"small"`` suits a CPU, and ``"large"`` an accelerator.
      label_outputs: 0 without labels, 1 for regression, else the number of classes.
      total_rows: The number of rows in the training data, if `panel` is only a sample of it.

    Example:
      >>> import numpy as np
      >>> problem = Problem(Panel.from_samples(np.zeros((10, 100, 3))))
      >>> problem.window(), problem.steps(rows_per_step=100, epochs=30, most=2000)
      (48, 300)
    """

    panel: Panel
    size: Size = "small"
    label_outputs: int = 0
    total_rows: int | None = None

    def __post_init__(self) -> None:
        if is_out_of_core(self.panel.values):
            sample = self.panel.spans(*select_segments(self.panel))
            object.__setattr__(self, "total_rows", len(self.panel.values))
            object.__setattr__(self, "panel", sample)

    def window(self, preferred: int = 48, whole_up_to: int = 64) -> int:
        """Choose the number of rows in a window.

        Args:
          preferred: The window length if some subject is longer than `whole_up_to`.
          whole_up_to: If no subject is longer than this, a window covers a whole subject.

        Returns:
          The number of rows.
        """
        max_length = int(self.panel.lengths.max())
        if max_length > whole_up_to:
            return preferred
        return max(2, max_length)

    def steps(self, rows_per_step: int, epochs: int, most: float) -> int:
        """Choose the number of training steps.

        Args:
          rows_per_step: The batch size times the window length.
          epochs: The number of passes over the data.
          most: The maximum number of steps. The minimum is 200.

        Returns:
          A multiple of 50.
        """
        row_count = self.total_rows or len(self.panel.values)
        step_count = max(epochs * row_count / rows_per_step, _MIN_STEPS)
        step_count = min(step_count, most)
        return _STEP_MULTIPLE * round(step_count / _STEP_MULTIPLE)


class SeriesModel(NetworkModule):
    """A network from a `Batch` to an `Output`, with its losses.

    Attributes:
      label_outputs: As in `Problem`.
      dtype: The dtype of the computation; parameters stay float32. ``"float32"`` also makes the
        matrix products float32 on GPUs and TPUs. None means float32 with JAX's default matmul
        precision, except that `fit_networks` uses bfloat16 where that is faster on the device.

    Example:
      A model that learns one level for all gaps:

      >>> import numpy as np
      >>> from jaximpute.network import fit_networks
      >>> class Level(SeriesModel):
      ...     @nn.compact
      ...     def __call__(self, batch, key=None):
      ...         level = self.param("level", nn.initializers.zeros, ())
      ...         return Output(jnp.full((*batch.values.shape, 1), level))
      >>> panel = Panel.from_samples(np.full((1, 4, 1), 2.0))
      >>> recipe = baseline_recipe(Problem(panel), rate=0.05)
      >>> (network,) = fit_networks(Level(), recipe, panel, None)
      >>> round(float(network.params["level"]), 1)
      2.0
    """

    label_outputs: int = 0
    dtype: str | None = None

    @property
    def compute_dtype(self) -> str:
        """The dtype of the computation: `dtype`, or float32 if that is None."""
        return self.dtype or "float32"

    @property
    def matmul_precision(self) -> str | None:
        """``"float32"`` if `dtype` is explicitly float32, else None for JAX's default."""
        if self.dtype is not None and jnp.dtype(self.dtype) == jnp.float32:
            return "float32"
        return None

    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        """Estimate every cell of a batch of windows. Each subclass implements this.

        Args:
          batch: The windows, without their hidden values.
          key: The random key for dropout and other noise in training. None at inference.

        Returns:
          The quantiles of every cell, and each window's label outputs if the model has any.
        """
        raise NotImplementedError

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the terms of the training loss.

        The default is the absolute error on the hidden cells, and the label loss if the model
        has label outputs.

        Args:
          example: A batch, with the values that were hidden from it.
          key: The random key for dropout and other noise.

        Returns:
          The terms by name. The recipe's `loss_weights` weight them.
        """
        output = self(example.batch, key)
        return {
            "imputation": masked_error(output.fill, example.targets, example.hidden),
            **compute_label_terms(output.label, example.batch),
        }

    @nn.nowrap
    def attention_maps(
        self, params: PyTree, batch: Batch
    ) -> Float[Array, "batch layers heads queries keys"]:
        """Compute the attention weights between the time steps of each window.

        Args:
          params: The model's parameters.
          batch: The windows.

        Returns:
          Weights that sum to 1 over the keys. Padding has zero weights, as a key and as a query.
          SAITS lists its first block's layers and then its second's. CellNet attends within each
          variable, and returns the mean over variables.

        Raises:
          OptionError: If the model has no attention over time.

        Example:
          >>> from jaximpute.models.st_impute import STImpute
          >>> batch = Batch.of(jnp.ones((1, 2, 1)))
          >>> model = miniature(STImpute())
          >>> params = jax.jit(model.init)(jax.random.key(0), batch)["params"]
          >>> jax.jit(model.attention_maps)(params, batch)[0, 0, 0].tolist()
          [[0.0, 1.0], [1.0, 0.0]]
        """
        return auto_shard(self._compute_attention_maps)(batch, params)

    @nn.nowrap
    def _compute_attention_maps(
        self, batch: Batch, params: PyTree
    ) -> Float[Array, "batch layers heads queries keys"]:
        """Apply the model, and return the weights that its attention layers store."""
        _, variables = self.apply({"params": params}, batch, mutable=attention_maps.COLLECTION)
        collection = variables.get(attention_maps.COLLECTION)
        if not collection:
            raise OptionError(
                f"This {type(self).__name__} has no attention over time. "
                "Use ST-Impute, the transformer, SAITS, or CellNet with heads > 0."
            )
        is_valid_query = batch.valid[:, None, None, :, None]
        weights = self._extract_time_attention(collection).swapaxes(0, 1)
        return jnp.where(is_valid_query, weights, 0)

    @nn.nowrap
    def _extract_time_attention(
        self, collection: PyTree
    ) -> Float[Array, "layers batch heads queries keys"]:
        """Return the weights over time from the model's collection of attention maps."""
        return jnp.concatenate(jax.tree.leaves(collection))

    @nn.nowrap
    def stages(self, recipe: SeriesRecipe) -> list[tuple[Task, int]]:
        """List the stages of the model's training.

        Args:
          recipe: The budget and the optimiser.

        Returns:
          Pairs of a task and its number of steps. The tasks run in order on one training state.
        """
        return [(SeriesTask(self, recipe), recipe.steps)]


def baseline_recipe(
    problem: Problem,
    rate: float,
    kind: Literal["adam", "muon"] = "adam",
    loss_weights: tuple[tuple[str, float], ...] = (),
) -> SeriesRecipe:
    """Create a recipe with ST-Impute's budget, schedule and training masks.

    Models that share this recipe differ only in architecture, so they can be compared.

    Args:
      problem: The data and the size, which set the window, the batch size and the steps.
      rate: The peak learning rate.
      kind: The optimiser.
      loss_weights: Pairs of a loss term's name and its weight. Other terms have weight 1.

    Returns:
      A recipe for `fit_networks`.

    Example:
      >>> import numpy as np
      >>> recipe = baseline_recipe(Problem(Panel.from_samples(np.zeros((80, 24, 3)))), rate=1e-3)
      >>> recipe.window, recipe.batch_size, recipe.steps
      (24, 32, 1000)
    """
    if problem.size == "small":
        batch_size = 32
        max_steps = 2000
    else:
        batch_size = 64
        max_steps = 8000
    window = problem.window()
    return SeriesRecipe(
        window=window,
        steps=problem.steps(batch_size * window, epochs=400, most=max_steps),
        batch_size=batch_size,
        optimizer=Optimizer(kind, rate, weight_decay=0.05, clip=1.0),
        gaps=GapMix(rates=(0.05, 0.9), skew=1.5),
        loss_weights=loss_weights,
    )


def miniature[Model: nn.Module](model: Model) -> Model:
    """Shrink a model to a size for smoke tests.

    Args:
      model: A series model or a curve model.

    Returns:
      A copy with at most one layer, two heads and widths of 8.

    Example:
      >>> from jaximpute.models.st_impute import STImpute
      >>> model = miniature(STImpute())
      >>> model.depth, model.heads, model.width
      (1, 2, 8)
    """
    sizes: dict[str, Any] = {}
    for field_name, max_size in _MINIATURE_MAX_SIZES.items():
        if hasattr(model, field_name):
            sizes[field_name] = min(max_size, getattr(model, field_name))
    return model.clone(**sizes)


def compute_label_terms(
    outputs: Float[Array, "*heads batch outputs"] | None, batch: Batch
) -> Terms:
    """Compute the label loss over the labelled windows of a batch.

    Args:
      outputs: Class logits, one regression output, or None if the model predicts no label.
      batch: The windows, with their labels.

    Returns:
      The term ``"label"``: cross-entropy for logits, or absolute error for a regression output.
      There is no term if `outputs` is None.
    """
    if outputs is None:
        return {}
    outputs = outputs.astype(jnp.float32)
    if outputs.shape[-1] == 1:
        losses = jnp.abs(outputs[..., 0] - batch.labels)
    else:
        one_hot = nn.one_hot(batch.labels.astype(jnp.int32), outputs.shape[-1])
        losses = optax.softmax_cross_entropy(outputs, jnp.broadcast_to(one_hot, outputs.shape))
    return {"label": Term.of(losses, batch.labelled)}


def masked_error(
    guess: Float[Array, "*shape"], truth: Float[Array, "*#shape"], where: Bool[Array, "*#shape"]
) -> Term:
    """Compute the mean absolute error over a mask, in float32, as a term of a loss.

    Args:
      guess: The model's estimates.
      truth: The observed values.
      where: True at the cells to include.

    Returns:
      The sum of those cells' errors, and their number.

    Example:
      >>> targets = jnp.array([1.0, -2.0, 50.0])
      >>> term = masked_error(jnp.zeros(3), targets, jnp.array([True, True, False]))
      >>> float(term.total), float(term.cells)
      (3.0, 2.0)
    """
    return Term.of(jnp.abs(guess.astype(jnp.float32) - truth), where)


def apply_mlp(
    x: Float[Array, "*shape features"], widths: Sequence[int], dtype: str | None = None
) -> Float[Array, "*shape width"]:
    """Apply dense layers with ReLU between them, as submodules of the calling compact module.

    Args:
      x: The input of the first layer.
      widths: The output width of each layer.
      dtype: The dtype of the computation.

    Returns:
      The output of the last layer, with no activation.
    """
    for layer_index, width in enumerate(widths):
        if layer_index > 0:
            x = nn.relu(x)
        x = ReverseDense(width, dtype=dtype)(x)
    return x
