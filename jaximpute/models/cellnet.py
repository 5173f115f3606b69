"""CellNet: one token per (time, variable) cell, trained to correct linear interpolation."""

from __future__ import annotations

import math
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from jaximpute import gap_statistics
from jaximpute.layers.stack import apply_stack
from jaximpute.models.base import Problem, SeriesModel, compute_label_terms
from jaximpute.models.cell_features import compute_calendar_features, compute_cell_features
from jaximpute.models.cell_layer import CellLayer, WindowGeometry
from jaximpute.models.cell_ops import (
    States,
    apply_dense,
    create_uniform_initializer,
    create_variable_embedding,
    initialize_lecun_kernel,
)
from jaximpute.ops.dense import DenseWeights
from jaximpute.panel import Panel
from jaximpute.training.batch import Batch, Example
from jaximpute.training.hiding import GapMix
from jaximpute.training.inference import Output
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import PyTree, Term, Terms


class CellNet(SeriesModel):
    """A stack of `CellLayer`s that predicts five quantiles of every cell.

    Attributes:
      depth: The number of layers.
      width: The size of each cell's state.
      hidden_width: The width of each layer's MLP.
      heads: The number of attention heads along time and across variables. With 0 the layers
        have no attention, which suits a CPU.
      levels: The levels of the five quantiles.
      most_paired: The maximum number of variables that mix at full rank. More variables mix at
        `rank` and attend in groups, so that the cost stays linear.
      rank: The rank of the mixing matrices above `most_paired` variables.
      powers: For each power, a layer averages the observed cells along time with the weights
        ``distance ** -power``.
      gain: The factor that brings differences between nearby values to the scale of the values.
      fading_steps: The time constant of the feature that decays with the distance to an
        observation.
    """

    depth: int = 3
    width: int = 32
    hidden_width: int = 64
    heads: int = 0
    levels: tuple[float, ...] = (0.05, 0.25, 0.5, 0.75, 0.95)
    most_paired: int = 64
    rank: int = 32
    powers: tuple[float, ...] = (3.0, 1.0)
    gain: float = 2.0
    fading_steps: float = 12.0

    @nn.compact
    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        dtype = self.compute_dtype
        interpolation, features = compute_cell_features(batch, self.gain, self.fading_steps)
        x = self._embed_features(features.swapaxes(2, 3), batch.context.phases)

        layer = CellLayer(
            self.hidden_width, self.heads, self.most_paired, self.rank, dtype, parent=None
        )
        geometry = WindowGeometry.from_batch(batch, self.powers, dtype)
        x = apply_stack(self, "layers", layer, self.depth, x.astype(dtype), geometry)
        x = x.astype(jnp.float32)

        head = DenseWeights(len(self.levels), nn.initializers.zeros, name="output")
        corrections = _compute_ordered_corrections(apply_dense(head, x))
        quantiles = interpolation[..., None] + corrections.transpose(0, 3, 2, 1)
        if not self.label_outputs:
            return Output(quantiles)
        return Output(quantiles, self._predict_label(x, batch.valid))

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the pinball loss on the hidden cells, with most weight on the median."""
        output = self(example.batch, key)
        levels = jnp.array(self.levels)
        errors = example.targets[..., None] - output.quantiles
        pinball = jnp.maximum(levels * errors, (levels - 1) * errors)
        level_weights = jnp.where(levels == 0.5, 2.0, 0.2)
        return {
            "imputation": Term.of((pinball * level_weights).sum(-1), example.hidden),
            **compute_label_terms(output.label, example.batch),
        }

    def _embed_features(
        self,
        features: Float[Array, "batch features variables time"],
        phases: Float[Array, "batch time cycles"],
    ) -> States:
        """Sum the embeddings of each cell's features, variable, position and calendar phases."""
        _, _, variable_count, length = features.shape
        embed = DenseWeights(self.width, initialize_lecun_kernel, name="embed")
        x = apply_dense(embed, features.astype(self.compute_dtype))
        x += create_variable_embedding(
            self, "variable", create_uniform_initializer(0.3), variable_count, self.width
        )
        positions = self.param("position", create_uniform_initializer(0.02), (length, self.width))
        x += positions.T[:, None]
        compressed_values = features[:, :1]
        x += compressed_values * create_variable_embedding(
            self, "variable_gain", create_uniform_initializer(0.1), variable_count, self.width
        )
        if phases.shape[-1] > 0:
            embed_calendar = nn.Dense(
                self.width, kernel_init=create_uniform_initializer(0.1), name="calendar"
            )
            x += embed_calendar(compute_calendar_features(phases)).mT[:, :, None]
        return x

    def _predict_label(
        self, x: States, valid: Bool[Array, "batch time"]
    ) -> Float[Array, "batch outputs"]:
        """Apply a linear head to each variable's mean state over the valid steps."""
        batch_size, _, variable_count, _ = x.shape
        mask = valid[:, None, None]
        mean_states = (x * mask).sum(-1) / jnp.maximum(mask.sum(-1), 1)
        normalised = nn.LayerNorm(name="label_norm")(mean_states.mT.reshape(batch_size, -1))
        head = nn.Dense(self.label_outputs, kernel_init=nn.initializers.zeros, name="label")
        return head(normalised / math.sqrt(variable_count))

    @nn.nowrap
    def _extract_time_attention(
        self, collection: PyTree
    ) -> Float[Array, "layers batch heads queries keys"]:
        weights_by_variable = collection["layers"]["time"]["weights"]
        return weights_by_variable.mean(2)


def _compute_ordered_corrections(
    outputs: Float[Array, "batch 5 variables time"],
) -> Float[Array, "batch 5 variables time"]:
    """Map the head's unconstrained outputs to five increasing quantile corrections.

    Each quantile is a positive offset from its inner neighbour, and sinh allows heavy tails.
    """
    offsets = jnp.unstack(0.25 * nn.softplus(outputs), axis=1)
    median = 0.3 * jnp.unstack(outputs, axis=1)[2]
    lower = median - offsets[1]
    upper = median + offsets[3]
    quantiles = jnp.stack([lower - offsets[0], lower, median, upper, upper + offsets[4]], 1)
    return jnp.sinh(quantiles.clip(-8, 8))


class _Budget(NamedTuple):
    """The training budget for one `Problem.size`. `learning_rate` is for a batch size of 8."""

    cells_per_step: int
    max_batch_size: int
    max_steps: int
    learning_rate: float


_SMALL_BUDGET = _Budget(cells_per_step=6500, max_batch_size=32, max_steps=3000, learning_rate=1e-2)
_LARGE_BUDGET = _Budget(
    cells_per_step=50_000, max_batch_size=128, max_steps=8000, learning_rate=2e-3
)


def design(problem: Problem) -> tuple[CellNet, SeriesRecipe]:
    """Create CellNet and its recipe.

    Args:
      problem: The data. Its shape sets the batch size and the number of steps, and its gaps set
        the training masks.

    Returns:
      The model and its recipe, for `fit_networks`.
    """
    if problem.size == "small":
        model = CellNet(problem.label_outputs)
        budget = _SMALL_BUDGET
    else:
        model = CellNet(problem.label_outputs, depth=4, width=64, hidden_width=128, heads=4)
        budget = _LARGE_BUDGET

    window = problem.window(24)
    cells_per_window = window * problem.panel.variable_count
    batch_size = 2 ** round(math.log2(budget.cells_per_step / cells_per_window))
    batch_size = min(max(batch_size, 2), budget.max_batch_size)
    # A very wide table exceeds `cells_per_step` at the minimum batch size, so it gets fewer steps.
    max_total_cells = 1.3 * budget.max_steps * budget.cells_per_step
    affordable_steps = round(max_total_cells / (batch_size * cells_per_window))
    max_steps = min(budget.max_steps, max(600, affordable_steps))
    learning_rate = round(budget.learning_rate * (batch_size / 8) ** 0.3, 5)

    recipe = SeriesRecipe(
        window=window,
        steps=problem.steps(batch_size * window, epochs=250, most=max_steps),
        batch_size=batch_size,
        optimizer=Optimizer("muon", learning_rate, weight_decay=0.08, clip=1.0),
        gaps=_create_gap_mix(problem.panel, window),
        loss_weights=(("label", 0.02),),
    )
    return model, recipe


def _create_gap_mix(panel: Panel, window: int) -> GapMix:
    """Create a distribution of training masks that resembles the gaps of `panel`."""
    profile = gap_statistics.compute_gap_profile(panel)
    # Sparse or bursty data is often imputed from few observations, so training hides more of it.
    if panel.observed.mean() < 0.5:
        max_rate = 0.95
        skew = 2.5
    elif profile.burstiness > 0.25:
        max_rate = 0.8
        skew = 1.5
    else:
        max_rate = 0.6
        skew = 3.0
    max_block_length = max(3 * profile.run_length_p90 // 2, window)
    return GapMix(
        rates=(0.05, max_rate),
        skew=skew,
        blocks=round(min(0.15 + 1.5 * profile.burstiness, 0.9), 2),
        outages=round(min(0.08 + profile.outage_fraction, 0.4), 2),
        longest=min(max_block_length, 10 * window),
    )
