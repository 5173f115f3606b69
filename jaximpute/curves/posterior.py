"""The posterior of subjects' underlying curves: means, bands, slopes and draws in the user's units.

The method predicts each curve, and the Gaussian prior gives the prediction's uncertainty. Under
that prior no other linear method can have a lower error than the prior's own prediction. So the
offset between the two predictions counts as additional error, with either sign.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special, stats

from jaximpute.curves.classical.gaussian import GaussianCurves
from jaximpute.curves.data import CurveModel, Curves
from jaximpute.curves.interpolation import interpolate_table
from jaximpute.curves.scales import ValueScale

# On a nonlinear scale, a slope's band is estimated from this many quasi-random samples. The cells
# are processed in chunks, so that the samples fit in the CPU cache.
_SOBOL_SAMPLE_COUNT = 256
_CELLS_PER_CHUNK = 128
# Gauss-Hermite quadrature, for expectations under a standard normal distribution.
_QUADRATURE_NODES, _HERMITE_WEIGHTS = special.roots_hermitenorm(7)
_QUADRATURE_WEIGHTS = _HERMITE_WEIGHTS / np.sqrt(2 * np.pi)
_MIN_VARIANCE = 1e-18

# From `Axes.create_value_matrix` or `Axes.create_slope_matrix`.
SplineMatrix = Float[np.ndarray, "times grid"]
CurveValues = Float[np.ndarray, "subjects times"]


class Band(NamedTuple):
    """A prediction and its pointwise interval. The limits are NaN where there is no interval."""

    value: CurveValues
    lower: CurveValues
    upper: CurveValues

    @classmethod
    def from_value(cls, value: CurveValues) -> Band:
        """Create a prediction without an interval."""
        return cls(value, np.full_like(value, np.nan), np.full_like(value, np.nan))


class OutputTransform(NamedTuple):
    """The inverse of a value scale, followed by clipping to the bounds `low` and `high`."""

    scale: ValueScale
    low: float
    high: float

    def apply(self, standardised: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Map standardised values to the user's units."""
        return self.scale.inverse(standardised).clip(self.low, self.high)

    def compute_expectation(
        self, means: Float[np.ndarray, "*shape"], variances: Float[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
        """Return the expectation of `apply` under normal distributions with these moments.

        On a nonlinear scale it differs from ``apply(means)``, which is the median.
        """
        if self.scale.is_linear:
            return self.apply(means)
        stds = np.sqrt(variances.clip(min=0))
        terms = [
            weight * self.apply(means + node * stds)
            for node, weight in zip(_QUADRATURE_NODES, _QUADRATURE_WEIGHTS, strict=True)
        ]
        return np.sum(terms, 0).clip(self.low, self.high)

    def compute_slope(
        self, standardised: Float[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
        """Return the derivative of `apply`, which is 0 where it clips."""
        values = self.scale.inverse(standardised)
        is_within_bounds = (self.low <= values) & (values <= self.high)
        return np.where(is_within_bounds, self.scale.compute_inverse_slope(standardised), 0)


class _JointMoments(NamedTuple):
    """The joint posterior of a standardised curve's value and slope, in each of some cells."""

    value: Float[np.ndarray, "*cells"]
    slope: Float[np.ndarray, "*cells"]
    value_offset: Float[np.ndarray, "*cells"]
    slope_offset: Float[np.ndarray, "*cells"]
    value_variance: Float[np.ndarray, "*cells"]
    covariance: Float[np.ndarray, "*cells"]
    slope_variance: Float[np.ndarray, "*cells"]


class Posterior:
    """The posterior of some subjects' underlying curves, without observation noise."""

    def __init__(
        self, model: CurveModel, prior: GaussianCurves, curves: Curves, transform: OutputTransform
    ) -> None:
        """Predict the subjects' curves on the grid.

        Args:
          model: The method that predicts the curves. It may be `prior` itself.
          prior: The Gaussian model that gives their uncertainty.
          curves: The subjects' standardised observations.
          transform: Maps results to the user's units.
        """
        self._prior = prior
        self._curves = curves
        self._transform = transform
        self._predictions = model.estimate(curves).curves
        self._has_offsets = isinstance(model, GaussianCurves) and model is not prior

    @functools.cached_property
    def _offsets(self) -> Float[np.ndarray, "subjects grid"]:
        """The prior's predictions minus those of a linear method. 0 for any other method."""
        if not self._has_offsets:
            return np.zeros_like(self._predictions)
        return self._prior.compute_means(self._curves) - self._predictions

    def compute_means(self, value_matrix: SplineMatrix) -> CurveValues:
        """Return the expected curves at the times of `value_matrix`."""
        values = self._predictions @ value_matrix.T
        # A linear scale needs no variances, which cost as much as the predictions.
        if self._transform.scale.is_linear:
            return self._transform.apply(values)
        (variances,) = self._compute_covariances((value_matrix, value_matrix))
        return self._transform.compute_expectation(values, variances)

    def compute_band(self, value_matrix: SplineMatrix, level: float) -> Band:
        """Return the expected curves, and intervals that cover them with probability `level`."""
        values = self._predictions @ value_matrix.T
        (variances,) = self._compute_covariances((value_matrix, value_matrix))
        half_widths = _compute_half_widths(self._offsets @ value_matrix.T, variances, level)
        return Band(
            value=self._transform.compute_expectation(values, variances),
            lower=self._transform.apply(values - half_widths),
            upper=self._transform.apply(values + half_widths),
        )

    def compute_slope_band(
        self, value_matrix: SplineMatrix, slope_matrix: SplineMatrix, level: float
    ) -> Band:
        """Return the expected slopes, and intervals that cover them with probability `level`."""
        values = self._predictions @ value_matrix.T
        slopes = self._predictions @ slope_matrix.T
        slope_offsets = self._offsets @ slope_matrix.T
        if self._transform.scale.is_linear:
            (variances,) = self._compute_covariances((slope_matrix, slope_matrix))
            half_widths = _compute_half_widths(slope_offsets, variances, level)
            scale_factors = self._transform.scale.compute_unfloored_slope(values)
            return Band(
                value=self._transform.compute_slope(values) * slopes,
                lower=scale_factors * (slopes - half_widths),
                upper=scale_factors * (slopes + half_widths),
            )

        value_offsets = self._offsets @ value_matrix.T
        covariances = self._compute_covariances(
            (value_matrix, value_matrix), (value_matrix, slope_matrix), (slope_matrix, slope_matrix)
        )
        moments = _JointMoments(values, slopes, value_offsets, slope_offsets, *covariances)
        flat_moments = np.reshape(moments, (len(moments), -1, 1))
        chunk_count = 1 + values.size // _CELLS_PER_CHUNK
        chunk_bands = [
            self._compute_nonlinear_slope_band(_JointMoments(*chunk), level)
            for chunk in np.array_split(flat_moments, chunk_count, axis=1)
        ]
        return Band(*np.hstack(chunk_bands).reshape(3, *values.shape))

    def sample(
        self, value_matrix: SplineMatrix, draw_count: int, seed: int
    ) -> Float[np.ndarray, "subjects draws times"]:
        """Draw `draw_count` curves per subject, at the times of `value_matrix`."""
        rng = np.random.default_rng(seed % 2**32)
        values = self._predictions @ value_matrix.T
        offsets = self._offsets @ value_matrix.T
        signs = rng.choice([-1.0, 1.0], (len(values), draw_count, 1))
        draws = values[:, None] + signs * offsets[:, None]
        loadings = value_matrix @ self._prior.factor
        for posterior in self._prior.condition(self._curves):
            draws[posterior.subjects] += posterior.sample_deviations(rng, draw_count) @ loadings.T
        return self._transform.apply(draws)

    def _compute_covariances(
        self, *matrix_pairs: tuple[SplineMatrix, SplineMatrix]
    ) -> Float[np.ndarray, "pairs subjects times"]:
        """Return the pointwise covariance of ``left @ curve`` and ``right @ curve``, per pair."""
        factor = self._prior.factor
        loading_pairs = [(left @ factor, right @ factor) for left, right in matrix_pairs]
        time_count = len(matrix_pairs[0][0])
        covariances = np.empty((len(matrix_pairs), len(self._predictions), time_count))
        for posterior in self._prior.condition(self._curves):
            for index, (left, right) in enumerate(loading_pairs):
                covariances[index, posterior.subjects] = posterior.compute_covariance(left, right)
        return covariances

    def _compute_nonlinear_slope_band(
        self, moments: _JointMoments, level: float
    ) -> Float[np.ndarray, "3 cells"]:
        """Return the mean and the limits of slopes whose `moments` have the shape ``(cells, 1)``.

        By the chain rule, a slope in the user's units is the product of two correlated random
        variables: the scale's derivative at the curve's value, and the standardised slope.
        """
        # The Cholesky factor of their covariance is [[value_std, 0], [cross_term, residual_std]].
        value_std = np.sqrt(moments.value_variance.clip(min=_MIN_VARIANCE))
        cross_term = moments.covariance / value_std
        residual_std = np.sqrt((moments.slope_variance - cross_term**2).clip(min=0))

        zeros = np.zeros_like(value_std)
        value_weights = np.hstack([moments.value, value_std, zeros, moments.value_offset])
        slope_weights = np.hstack([moments.slope, cross_term, residual_std, moments.slope_offset])
        value_samples = value_weights @ _create_sobol_samples()
        slope_samples = slope_weights @ _create_sobol_samples()
        scale_factors = self._transform.scale.compute_unfloored_slope(value_samples)
        sorted_samples = np.sort(scale_factors * slope_samples)
        probabilities = np.array([1 - level, 1 + level]) / 2
        positions = (probabilities * _SOBOL_SAMPLE_COUNT - 0.5) / (_SOBOL_SAMPLE_COUNT - 1)
        limits = interpolate_table(sorted_samples.T, positions)

        node_values = moments.value + value_std * _QUADRATURE_NODES
        node_slopes = moments.slope + cross_term * _QUADRATURE_NODES
        means = (self._transform.compute_slope(node_values) * node_slopes) @ _QUADRATURE_WEIGHTS
        return np.vstack([means, limits])


def _compute_half_widths(means: CurveValues, variances: CurveValues, level: float) -> CurveValues:
    """Return `h` such that a normal variable with these moments is in [-h, h] with `level`."""
    stds = np.sqrt(variances.clip(min=_MIN_VARIANCE))
    # The noncentral chi-squared quantile is slow, so it is tabulated against |mean| / std.
    ratios = np.linspace(0, 4, 41)
    excess_widths = np.sqrt(special.chndtrix(level, 1, ratios**2)) - ratios
    return np.abs(means) + stds * np.interp(np.abs(means) / stds, ratios, excess_widths)


@functools.cache
def _create_sobol_samples() -> Float[np.ndarray, "4 samples"]:
    """Return quasi-random samples of the constant 1, two standard normals and a sign."""
    uniforms = stats.qmc.Sobol(3, scramble=False).random(_SOBOL_SAMPLE_COUNT).T
    normals = special.ndtri(uniforms + 0.5 / _SOBOL_SAMPLE_COUNT)
    return np.array([np.ones(_SOBOL_SAMPLE_COUNT), normals[0], normals[1], np.sign(normals[2])])
