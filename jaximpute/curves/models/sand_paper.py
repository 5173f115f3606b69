"""SAND as published (Hong et al., 2024).

An encoder-decoder transformer, the paper's "VT", predicts a coarse curve. The SAND layer predicts
that curve's derivative, and integrates it. The transformer and the anchored integral follow the
authors' code, and the derivative follows their paper. docs/curves.md lists every difference.
"""

from __future__ import annotations

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import ArrayLike, Bool, Float, PRNGKeyArray

from jaximpute.curves.data import CurveProblem
from jaximpute.curves.interpolation import interpolate_curves
from jaximpute.curves.models.transformer import Block, Unit
from jaximpute.curves.task import (
    CurveBatch,
    CurveExample,
    CurveNet,
    CurveRecipe,
    GridValues,
    select_lowest,
)
from jaximpute.layers.sand import Derivative, derivative, integrate_between_anchors
from jaximpute.layers.stack import apply_stack
from jaximpute.ops import hash_rng
from jaximpute.ops.lookup import take_along
from jaximpute.ops.positional_encoding import encode_positions
from jaximpute.registry import Size
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.task import PyTree, Term, Terms

_COARSE_LOSS_WEIGHT = 0.75
_SMOOTH_LOSS_WEIGHT = 0.25
# The smooth curve's mean squared distance to the coarse one counts as this many observations.
_DISTANCE_WEIGHT = 4
# Whitening does not amplify singular values below this fraction of the largest.
_WHITENING_CUTOFF = 1e-3


class PaperSand(CurveNet):
    """A transformer that predicts a coarse curve, and a SAND layer that smooths it.

    Attributes:
      low: The lower bound of the output, which is a scaled sigmoid.
      high: Its upper bound. The bounds should be the extremes of the training values.
      depth: The number of blocks in the encoder, and in the decoder.
      heads: The number of attention heads.
      width: The number of features per token.
      hidden_width: The number of hidden features in each feed-forward unit.
      unit_depth: The number of residual layers in each feed-forward unit.
      dropout_rate: The dropout rate in the transformer.
      smooth: Whether to apply the SAND layer, which passes no gradient to the transformer.
      code_width: The number of sinusoids that encode a time.
      value_gain: Multiplies the value in each token, which the sinusoids would otherwise dominate.
      slope_width: The width of SAND's queries and keys, which bounds the rank of its curves.
      slope_gain: Multiplies SAND's output. Over times from 0 to 1, slopes far exceed values.
      coded_head: Whether SAND's derivative and loss follow the authors' code instead of their
        paper. That needs far more steps.
    """

    low: float = -4.0
    high: float = 4.0
    depth: int = 6
    heads: int = 2
    width: int = 128
    hidden_width: int = 64
    unit_depth: int = 2
    dropout_rate: float = 0.15
    smooth: bool = True
    code_width: int = 120
    value_gain: float = 10.0
    slope_width: int = 64
    slope_gain: float = 30.0
    coded_head: bool = False

    def __call__(
        self, batch: CurveBatch, key: PRNGKeyArray | None = None, prior: PyTree = None
    ) -> tuple[GridValues, GridValues]:
        """Return the curves, and a constant spread."""
        logits, slopes = self.compute_logits_and_slopes(batch, None)
        curves = self._convert_logits(logits)
        if self.smooth:
            smooth = self._integrate_from_observations(batch, logits, slopes)
            has_observations = batch.visible.any(1, keepdims=True)
            curves = jnp.where(has_observations, smooth, curves)
        return curves, jnp.ones_like(curves)

    @nn.compact
    def compute_logits_and_slopes(
        self, batch: CurveBatch, key: PRNGKeyArray | None
    ) -> tuple[GridValues, GridValues]:
        """Return the coarse curves as logits, and SAND's estimate of their slopes.

        Args:
          batch: The observations.
          key: For dropout. None disables it.

        Returns:
          The logits and their slopes. Without `smooth`, the slopes are 0.
        """

        def embed(tokens: Array, name: str) -> Array:
            embedded = nn.Dense(self.width, name=f"{name}_embed")(tokens)
            normalized = nn.LayerNorm(name=f"{name}_norm")(embedded)
            return self._create_unit(self.dropout_rate, name)(normalized, key)

        def apply_blocks(x: Array, name: str, memory: Array | None) -> Array:
            block = Block(
                self.heads, self.hidden_width, self.unit_depth, self.dropout_rate, parent=None
            )
            x = apply_stack(self, name, block, self.depth, x, memory, batch.visible, key)
            return nn.LayerNorm(name=f"{name}_norm")(x)

        grid_encoding = _encode_times(jnp.linspace(0, 1, self.grid), self.grid, self.code_width)
        time_encoding = _encode_times(batch.times, self.grid, self.code_width)
        observation_tokens = _create_tokens(self.value_gain * batch.values, time_encoding)
        memory = apply_blocks(embed(observation_tokens, "readings"), "encoder", memory=None)
        decoded = apply_blocks(embed(grid_encoding, "points")[None], "decoder", memory)
        logits = nn.Dense(1, kernel_init=nn.initializers.zeros, name="output")(decoded)[..., 0]
        if not self.smooth:
            return logits, jnp.zeros_like(logits)

        coarse = lax.stop_gradient(logits)
        if self.coded_head:
            return logits, self._compute_reference_slopes(coarse, grid_encoding, key)
        centred = coarse - coarse.mean(1, keepdims=True)
        whitened_encoding = _compute_whitened_encoding(self.grid, self.code_width)
        tokens = _create_tokens(self.value_gain * centred, whitened_encoding)
        return logits, self.slope_gain * Derivative(dim=self.slope_width, name="derivative")(tokens)

    def losses(self, example: CurveExample, key: PRNGKeyArray) -> Terms:
        """Return the loss terms.

        The transformer's loss covers all observations. SAND's covers only the hidden ones, so that
        it does not learn to reproduce the noise.
        """
        logits, slopes = self.compute_logits_and_slopes(example.batch, key)
        targets = example.whole

        def compute_squared_errors(curves: GridValues) -> Float[Array, "batch readings"]:
            return (interpolate_curves(curves, targets.times, take_along) - targets.values) ** 2

        coarse = self._convert_logits(logits)
        coarse_losses = _COARSE_LOSS_WEIGHT * compute_squared_errors(coarse)
        terms = {"coarse": Term.of(coarse_losses, targets.visible)}
        if not self.smooth:
            return terms

        anchors = self._sample_anchors(key, logits.shape)
        smooth_logits = integrate_between_anchors(slopes, lax.stop_gradient(logits), anchors)
        smooth = self._convert_logits(smooth_logits)
        smooth_losses = _SMOOTH_LOSS_WEIGHT * compute_squared_errors(smooth)
        if self.coded_head:
            terms["smooth"] = Term.of(smooth_losses, targets.visible)
            return terms

        distances = ((smooth - lax.stop_gradient(coarse)) ** 2).mean(1)
        distance_loss = _SMOOTH_LOSS_WEIGHT * _DISTANCE_WEIGHT * distances.sum()
        terms["smooth"] = Term.of(smooth_losses * example.hidden, targets.visible)
        terms["distance"] = Term(distance_loss, terms["coarse"].cells)
        return terms

    @nn.nowrap
    def sample_hidden_mask(self, key: PRNGKeyArray, curve: CurveBatch) -> Bool[Array, "readings"]:
        """Select up to half of one curve's observations to hide.

        With probability 0.5 they are selected uniformly. Otherwise those far from a random centre
        are more likely.
        """
        observation_count = curve.visible.sum()
        indices = jnp.arange(len(curve.times))
        count_draw, scheme_draw, centre_draw = hash_rng.sample_uniform(key, (3,), stream=1)

        bandwidth = 15 * (curve.times.max() - curve.times[0]) + 1e-3
        offsets = (indices - jnp.floor(centre_draw * observation_count)) / bandwidth
        keep_logits = jnp.where(scheme_draw < 0.5, 0, -(offsets**2) / 2)
        uniforms = hash_rng.sample_uniform(key, indices.shape, stream=2)
        gumbel_noise = -jnp.log(-jnp.log(uniforms + 1e-9))

        max_hidden_count = observation_count // 2
        hidden_count = jnp.minimum(1 + jnp.floor(count_draw * max_hidden_count), max_hidden_count)
        return select_lowest(keep_logits + gumbel_noise, curve.visible, hidden_count)

    @nn.nowrap
    def _create_unit(self, dropout_rate: float, name: str) -> Unit:
        """Create a feed-forward unit with this model's sizes."""
        return Unit(self.width, self.hidden_width, self.unit_depth, dropout_rate, name=name)

    @nn.nowrap
    def _compute_reference_slopes(
        self,
        coarse: GridValues,
        grid_encoding: Float[Array, "grid features"],
        key: PRNGKeyArray | None,
    ) -> GridValues:
        """Predict slopes as the authors' code does, with a unit on the queries, keys and values."""
        tokens = _create_tokens(coarse, grid_encoding)

        def project_to_one_head(name: str) -> Array:
            embedded = nn.Dense(self.width, name=f"{name}_embed")(tokens)
            return self._create_unit(self.dropout_rate / 3, name)(embedded, key)[:, :, None]

        attended = derivative(
            project_to_one_head("query"), project_to_one_head("key"), project_to_one_head("value")
        )
        return nn.Dense(1, name="slope")(attended)[:, :, 0, 0]

    @nn.nowrap
    def _sample_anchors(
        self, key: PRNGKeyArray, shape: tuple[int, ...]
    ) -> Bool[Array, "batch grid"]:
        """Select the grid points from which SAND integrates in training.

        The authors anneal the number of anchors from up to 14 down to 2. Here each batch samples
        one point of that schedule.
        """
        expected_count = 2 + 13 * hash_rng.sample_uniform(key, (2,), stream=98).prod()
        return hash_rng.sample_uniform(key, shape, stream=99) < expected_count / self.grid

    @nn.nowrap
    def _integrate_from_observations(
        self, batch: CurveBatch, logits: GridValues, slopes: GridValues
    ) -> GridValues:
        """Integrate from each observed time, and average with weights that decay with distance."""
        distances = jnp.abs(jnp.linspace(0, 1, self.grid) - batch.times[..., None])
        anchors = distances <= 0.5 / (self.grid - 1)
        integrate_each = jax.vmap(integrate_between_anchors, in_axes=(None, None, 1), out_axes=1)
        anchored_logits = integrate_each(slopes, logits, anchors)
        weights = nn.softmax(-50 * distances, 1, where=batch.visible[..., None])
        return (weights * self._convert_logits(anchored_logits)).sum(1)

    def _convert_logits(self, logits: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Map `logits` to values between `low` and `high`."""
        return self.low + (self.high - self.low) * nn.sigmoid(logits)


def _encode_times(
    times: Float[Array, "*shape"], grid_size: int, width: int
) -> Float[Array, "*shape features"]:
    """Return each time followed by `width` sinusoids of it, at the authors' frequencies."""
    sinusoids = encode_positions(times * (grid_size - 1) * 0.926, width, 0.01)
    return jnp.concatenate([times[..., None], sinusoids], -1)


@functools.cache
def _compute_whitened_encoding(grid_size: int, width: int) -> Float[np.ndarray, "grid features"]:
    """Return the grid's time encoding, decorrelated without changing its span.

    Most of the sinusoids have low frequencies and are nearly collinear, so without whitening the
    high frequencies would be learnt last.
    """
    with jax.ensure_compile_time_eval():
        grid_encoding = _encode_times(jnp.linspace(0, 1, grid_size), grid_size, width)
        encoding = np.asarray(grid_encoding, np.float64)
    left_vectors, singular_values, right_vectors = np.linalg.svd(encoding, full_matrices=False)
    cutoff = _WHITENING_CUTOFF * singular_values[0]
    whitened = left_vectors * (singular_values / np.hypot(singular_values, cutoff)) @ right_vectors
    return (whitened / np.sqrt(np.mean(whitened**2))).astype(np.float32)


def _create_tokens(
    values: Float[Array, "batch tokens"], time_encoding: Float[ArrayLike, "... tokens features"]
) -> Float[Array, "batch tokens features+1"]:
    """Concatenate each value with the encoding of its time."""
    feature_count = jnp.shape(time_encoding)[-1]
    time_encoding = jnp.broadcast_to(time_encoding, (*values.shape, feature_count))
    return jnp.concatenate([values[..., None], time_encoding], -1)


def design(problem: CurveProblem, size: Size) -> tuple[PaperSand, CurveRecipe]:
    """Return `PaperSand` and its recipe.

    Args:
      problem: Its training values set the output's bounds.
      size: ``"large"`` is the published network. ``"small"`` is reduced so that a CPU can train it.

    Returns:
      The model and its recipe.
    """
    values = problem.train.values
    model = PaperSand(problem.grid, low=float(values.min()) - 0.01, high=float(values.max()) + 0.01)
    if size == "large":
        optimizer = Optimizer("muon", 2e-3, weight_decay=0.01, clip=1.0)
        return model, CurveRecipe(steps=6000, batch_size=256, optimizer=optimizer)

    model = model.clone(
        depth=2, width=32, hidden_width=32, unit_depth=0, dropout_rate=0.0, slope_width=40
    )
    recipe = CurveRecipe(
        steps=50 * min(max(len(values) // 50, 6), 50),
        batch_size=32,
        optimizer=Optimizer("muon", 8e-3, clip=1.0),
        validation_points=1500,
    )
    return model, recipe


def design_vt(problem: CurveProblem, size: Size) -> tuple[PaperSand, CurveRecipe]:
    """Return the result of `design` without the SAND layer: the paper's VT."""
    model, recipe = design(problem, size)
    return model.clone(smooth=False), recipe


def design_vtp(problem: CurveProblem, size: Size) -> tuple[PaperSand, CurveRecipe]:
    """Return the result of `design_vt` with PACE applied to its output: the paper's VTP."""
    model, recipe = design_vt(problem, size)
    return model, dataclasses.replace(recipe, post_smooth=True)
