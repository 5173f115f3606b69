"""The method `sand`: a Gaussian prediction, a learned non-Gaussian correction, and a SAND layer.

Under any prior, the posterior mean of a curve's scores is the Gaussian posterior mean, plus the
Gaussian posterior covariance times some vector. The network learns that vector, so its correction
is small wherever the observations already determine the curve. The loss covers only hidden
observations, so the network gains nothing by reproducing noise.
"""

from __future__ import annotations

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jaximpute.curves.data import CurveProblem
from jaximpute.curves.interpolation import interpolate_curves
from jaximpute.curves.models.conditioning import BatchPosterior
from jaximpute.curves.task import (
    PRIOR_PARAMS_KEY,
    CurveBatch,
    CurveExample,
    CurveNet,
    CurveRecipe,
    GridValues,
)
from jaximpute.layers.sand import Derivative, Integral
from jaximpute.ops.lookup import take_along
from jaximpute.registry import Size
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.task import PyTree, Term, Terms

Scores = Float[Array, "batch rank"]
# Two statistics of a whole curve, which condition every part of the correction.
Summary = Float[Array, "batch 2"]


class StageOutputs(NamedTuple):
    """The curves after each stage of `Sand`, and their spread.

    Attributes:
      gaussian: The Gaussian posterior mean.
      coarse: After the learned correction.
      smooth: After the SAND layer.
      spread: The scale of an observation's error around the curve.
    """

    gaussian: GridValues
    coarse: GridValues
    smooth: GridValues
    spread: GridValues


class Sand(CurveNet):
    """Corrects the prediction of a Gaussian prior, and smooths the correction.

    Attributes:
      depth: The number of fixed-point iterations that correct the scores.
      hidden_width: The hidden units of the MLP of each direction in which scores are corrected.
      smooth: Whether to apply the SAND layer. Without it, the output is the coarse curve.
      roughness_penalty: The weight of the smoothed correction's squared slope in the loss.
      slope_scales: The bandwidths at which the SAND layer compares the correction's slope with a
        smoothed version of it, as fractions of the time range.
    """

    depth: int = 3
    hidden_width: int = 8
    smooth: bool = True
    roughness_penalty: float = 5.0
    slope_scales: tuple[float, ...] = (0.006, 0.015, 0.04)

    def __call__(
        self, batch: CurveBatch, key: PRNGKeyArray | None = None, prior: PyTree = None
    ) -> tuple[GridValues, GridValues]:
        """Return the last stage's curves, and their spread."""
        outputs = self.compute_stages(batch, prior)
        return outputs.smooth, outputs.spread

    @nn.compact
    # A TPU's default precision rounds each factor to bfloat16, which makes a curve's slope rough.
    @jax.default_matmul_precision("float32")
    def compute_stages(self, batch: CurveBatch, prior: PyTree = None) -> StageOutputs:
        """Return the output of every stage. At initialisation, `prior` is stored as a parameter."""
        if self.is_initializing():
            self.param(PRIOR_PARAMS_KEY, lambda _: prior)
        prior_params: PyTree = lax.stop_gradient(self.get_variable("params", PRIOR_PARAMS_KEY))
        mean = prior_params["mean"]
        factor = prior_params["factor"]

        posterior = BatchPosterior.from_batch(batch, **prior_params)
        whitened = posterior.whiten(posterior.residuals)
        observation_counts = batch.visible.sum(1, keepdims=True)
        gaussian_scores = posterior.compute_scores(whitened)
        chi_squared = (whitened**2).sum(1, keepdims=True)
        log_dispersion = jnp.log((chi_squared + 1) / (observation_counts + 1))
        summary = jnp.concatenate([log_dispersion, jnp.arcsinh(gaussian_scores[:, :1])], 1)
        if "effects" in prior_params:
            mean += batch.covariates @ prior_params["effects"].T
            # Covariates may change a curve's skewness and spread, as well as its mean.
            summary += _create_zero_dense(2, name="covariate_summary")(batch.covariates)

        residuals = self._adjust_residuals(batch, posterior, whitened, summary)
        scores = posterior.compute_scores(posterior.whiten(residuals))
        scores = self._correct_scores(scores, posterior, factor, summary)
        coarse = mean + scores @ factor.T
        variance = posterior.compute_variances(factor.T) + prior_params["noise"]
        spread = self._predict_spread(lax.stop_gradient(coarse), variance, summary)

        gaussian = mean + gaussian_scores @ factor.T
        smooth = coarse
        if self.smooth:
            smooth = gaussian + self._smooth_correction(lax.stop_gradient(coarse - gaussian))
        return StageOutputs(gaussian, coarse, smooth, spread)

    def losses(self, example: CurveExample, key: PRNGKeyArray) -> Terms:
        """Return the loss terms. As in the paper, the coarse and smooth curves have their own."""
        outputs = self.compute_stages(example.batch)
        targets = example.whole
        coarse = interpolate_curves(outputs.coarse, targets.times, take_along)
        spread = interpolate_curves(outputs.spread, targets.times, take_along)
        absolute_errors = jnp.abs(lax.stop_gradient(coarse) - targets.values)
        laplace_loss = absolute_errors / spread + jnp.log(spread)
        terms = {
            "coarse": Term.of((coarse - targets.values) ** 2, example.hidden),
            "spread": Term.of(0.1 * laplace_loss, example.hidden),
        }
        if self.smooth:
            smooth = interpolate_curves(outputs.smooth, targets.times, take_along)
            # Per 1% of the time range, whatever the size of the grid.
            slopes = jnp.diff(outputs.smooth - outputs.gaussian) * (self.grid - 1) / 100
            terms["smooth"] = Term.of((smooth - targets.values) ** 2, example.hidden)
            terms["roughness"] = Term.of(self.roughness_penalty * slopes**2)
        return terms

    def _adjust_residuals(
        self,
        batch: CurveBatch,
        posterior: BatchPosterior,
        whitened: Float[Array, "batch readings"],
        summary: Summary,
    ) -> Float[Array, "batch readings"]:
        """Shrink or amplify each residual, according to its leave-one-out error."""
        precision_residuals = (posterior.whitener * whitened[..., None]).sum(1)
        precisions = (posterior.whitener**2).sum(1)
        leave_one_out_errors = precision_residuals / precisions
        z_scores = precision_residuals * lax.rsqrt(precisions)
        features = _stack_features([jnp.arcsinh(batch.values), jnp.arcsinh(z_scores)], summary)

        hidden = nn.silu(nn.Dense(16, name="reading_hidden")(features))
        outputs = _create_zero_dense(2, name="reading")(hidden)
        scaled_errors = jnp.tanh(outputs[..., 0]) * leave_one_out_errors
        return (posterior.residuals + scaled_errors + 0.1 * outputs[..., 1]) * batch.visible

    def _correct_scores(
        self,
        initial_scores: Scores,
        posterior: BatchPosterior,
        factor: Float[Array, "grid rank"],
        summary: Summary,
    ) -> Scores:
        """Add the posterior covariance times a learned vector, found by fixed-point iteration.

        The vector is a weighted sum of learned directions. Each direction's weight is an MLP of
        the scores' projection on it, whose parameters are a shared part plus a part of its own.
        """
        directions = self._compute_directions(factor)
        direction_count = directions.shape[1]
        variances = posterior.compute_variances(directions)

        normal = nn.initializers.normal
        zeros = nn.initializers.zeros
        width = self.hidden_width
        input_weights = self.param("inner", normal(0.7), (5, width, 1, 1))
        input_weights += self.param("own_inner", normal(0.1), (5, width, 1, direction_count))
        output_weights = self.param("outer", zeros, (2, width, 1, 1))
        output_weights += self.param("own_outer", zeros, (2, width, 1, direction_count))
        step_sizes = self.param("rates", nn.initializers.constant(0.7), (self.depth,))

        # The contribution of the inputs that do not change between iterations.
        bias = (
            input_weights[0]
            + input_weights[1] * (2 * variances - 1)
            + input_weights[2] * summary[:, :1]
            + input_weights[3] * summary[:, 1:]
        )
        scores = initial_scores
        direction_weights = jnp.zeros_like(variances)
        for step_size in step_sizes:
            # As in expectation propagation, a direction's input excludes its own contribution.
            cavity_means = scores @ directions - variances * direction_weights
            compressed_means = jnp.arcsinh(cavity_means / 2) * 2
            hidden = nn.relu(bias + input_weights[4] * compressed_means)
            readout = output_weights[0] + output_weights[1] * (1 - variances)
            direction_weights += step_size * ((hidden * readout).sum(0) - direction_weights)
            correction = posterior.multiply_covariance(direction_weights @ directions.T)
            scores = initial_scores + correction
        return scores

    def _compute_directions(
        self, factor: Float[Array, "grid rank"]
    ) -> Float[Array, "rank directions"]:
        """Return the learned unit directions in the space of the scores.

        They start as the principal components, and as the curve's values at about 16 times.
        """
        point_loadings = factor[:: max(1, self.grid // 16)].T
        identity = jnp.eye(factor.shape[1])
        directions = jnp.concatenate([identity, _normalize_columns(point_loadings)], 1)
        directions += self.param("turn", nn.initializers.zeros, directions.shape)
        return _normalize_columns(directions)

    def _predict_spread(
        self, curves: GridValues, variance: GridValues, summary: Summary
    ) -> GridValues:
        """Multiply the Gaussian predictive standard deviation by a learned factor."""
        features = _stack_features([jnp.arcsinh(curves), jnp.log(variance) / 2], summary)
        hidden = nn.relu(nn.Dense(8, name="spread_hidden")(features))
        log_factors = _create_zero_dense(1, name="spread")(hidden)[..., 0]
        return jnp.sqrt(variance) * jnp.exp(log_factors.clip(-5, 5))

    def _smooth_correction(self, correction: GridValues) -> GridValues:
        """Apply SAND: adjust the slope of `correction` by attention, and integrate the result.

        The tokens are the slope's high-pass residuals at each of the `slope_scales`.
        """
        grid_times = jnp.linspace(0, 1, self.grid)
        slopes = jnp.diff(correction, prepend=correction[:, :1]) * (self.grid - 1)
        high_pass_slopes = []
        for scale in self.slope_scales:
            offsets = (grid_times[:, None] - grid_times) / scale
            kernel = nn.softmax(-(offsets**2) / 2, 0)
            high_pass_slopes.append(slopes - slopes @ kernel)
        tokens = jnp.stack(high_pass_slopes, -1)

        token_rms = jnp.sqrt((tokens**2).mean((1, 2), keepdims=True) + 1e-8)
        adjustment = Derivative(dim=4, name="derivative")(tokens / token_rms) * token_rms[..., 0]
        return Integral()(slopes + adjustment, correction)


def _create_zero_dense(features: int, name: str) -> nn.Dense:
    """Create a layer whose initial output is 0, so that training starts from the prior."""
    return nn.Dense(features, kernel_init=nn.initializers.zeros, name=name)


def _stack_features(
    point_features: list[Float[Array, "batch points"]], summary: Summary
) -> Float[Array, "batch points features"]:
    """Stack `point_features` with their curve's `summary`, along a new last axis."""
    return jnp.stack(jnp.broadcast_arrays(*point_features, *summary.T[..., None]), -1)


def _normalize_columns(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Scale each column of `matrix` to unit length."""
    return matrix / (jnp.linalg.norm(matrix, axis=0) + 1e-6)


def design(problem: CurveProblem, size: Size) -> tuple[Sand, CurveRecipe]:
    """Return `Sand` and its recipe. The steps grow with the data, up to a limit set by `size`."""
    if size == "small":
        batch_size = 256
        max_steps = 4000
    else:
        batch_size = 1024
        max_steps = 12_000

    # A curve's cost is cubic in its observations, and a denser curve is more informative.
    subject_count, observation_count = problem.train.times.shape
    if observation_count > 80:
        batch_size //= 16
    elif observation_count > 40:
        batch_size //= 4

    steps = min(max_steps, 50 * max(4, subject_count * max_steps // 400_000))
    recipe = CurveRecipe(
        steps=steps,
        batch_size=batch_size,
        optimizer=Optimizer("adam", 5e-3, clip=1.0),
        starts_from_gaussian=True,
    )
    return Sand(problem.grid), recipe
