"""Transforms of value and time that make curves most nearly Gaussian, and their selection."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.stats import norm

from jaximpute.classical.gaussian.warp import Warp
from jaximpute.curves.classical.prior import PriorFitter
from jaximpute.curves.data import Curves

# The candidate curvatures of a `Warp`. Each sequence is searched in order until the evidence falls.
_RIGHT_SKEW_CURVATURES = (0.8, 1.6, 2.5, 3.5, 4.7, 6.0, 7.5, 9.0, 11.0)
_LEFT_SKEW_CURVATURES = (-0.8, -1.6, -2.5)
# The gain that a transform must achieve. It exceeds the error of the approximate fits.
_MIN_LOG_EVIDENCE_GAIN = 6
# The Kolmogorov-Smirnov distance from a uniform distribution at which a time scale is tried.
_MIN_NONUNIFORMITY = 0.15
# The approximate fits use about this many within-subject pairs of observations.
_MAX_PAIRS = 60_000


class ValueScale(NamedTuple):
    """A `Warp` of the values, followed by standardisation.

    Attributes:
      warp: Has one variable.
      mean: The mean of the warped values.
      std: Their standard deviation.
      floor: The smallest observation if that is positive, and otherwise 0. Below a positive floor,
        `inverse` approaches 0 asymptotically.
    """

    warp: Warp
    mean: float
    std: float
    floor: float

    @classmethod
    def from_values(cls, values: Float[np.ndarray, "points"], curvature: float) -> ValueScale:
        """Fit a scale with this `curvature` to the range and the moments of `values`."""
        low = values.min()
        high = values.max()
        if high == low:
            high = low + (abs(low) or 1)
        warp = Warp(np.array([low]), np.array([high]), np.array([curvature]))
        warped = warp.forward(values)
        return cls(warp, float(warped.mean()), float(warped.std()), max(float(low), 0.0))

    @property
    def is_linear(self) -> bool:
        """Whether the scale only standardises."""
        return not self.warp.curvature[0]

    def forward(self, values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Map values in the user's units to standardised values."""
        return (self.warp.forward(values) - self.mean) / (self.std or 1)

    def inverse(self, standardised: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Map standardised values to the user's units, applying the floor."""
        values = self.warp.inverse(self.mean + self.std * standardised)
        if not self.floor:
            return values
        return np.maximum(values, self.floor) * self._compute_floor_factor(values)

    def compute_inverse_slope(
        self, standardised: Float[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
        """Return the derivative of `inverse`."""
        slopes = self.compute_unfloored_slope(standardised)
        if not self.floor:
            return slopes
        values = self.warp.inverse(self.mean + self.std * standardised)
        return slopes * self._compute_floor_factor(values) ** 2

    def compute_unfloored_slope(
        self, standardised: Float[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
        """Return the derivative that `inverse` would have without the floor."""
        return self.std * self.warp.compute_inverse_slope(self.mean + self.std * standardised)

    def _compute_floor_factor(
        self, values: Float[np.ndarray, "*shape"]
    ) -> Float[np.ndarray, "*shape"]:
        """Return 1 above the floor, and below it a hyperbola that keeps `inverse` smooth."""
        return self.floor / (self.floor + (self.floor - values).clip(min=0))


class TimeScale(NamedTuple):
    """An arcsinh transform from fractions of the time range to grid coordinates, both from 0 to 1.

    It is linear within `width` of `centre`, and logarithmic beyond.
    """

    centre: float
    width: float

    @classmethod
    def fit(cls, times: Float[np.ndarray, "points"]) -> TimeScale | None:
        """Return the scale that makes `times` most uniform, or None if they are nearly uniform.

        Each distinct time counts once: one that many subjects share needs no finer grid.
        """
        probabilities = np.linspace(0, 1, 101)
        quantiles = np.quantile(np.unique(times), probabilities)
        if np.abs(quantiles - probabilities).max() < _MIN_NONUNIFORMITY:
            return None

        def compute_nonuniformity(scale: TimeScale) -> float:
            return float(np.mean((scale.forward(quantiles) - probabilities) ** 2))

        centres = quantiles[::10].tolist()
        widths = np.logspace(-3, 0, 13).tolist()
        candidates = [cls(centre, width) for centre, width in itertools.product(centres, widths)]
        return min(candidates, key=compute_nonuniformity)

    def forward(self, fractions: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Map fractions of the time range to grid coordinates."""
        start, span = self._compute_arcsinh_range()
        transformed = np.arcsinh((fractions - self.centre) / self.width)
        return ((transformed - start) / span).clip(0, 1)

    def inverse(self, coordinates: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Map grid coordinates to fractions of the time range."""
        start, span = self._compute_arcsinh_range()
        # Rounding makes the ends exactly 0 and 1.
        return (self.centre + self.width * np.sinh(start + span * coordinates)).round(12)

    def compute_slope(self, fractions: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Return the derivative of `forward`."""
        _, span = self._compute_arcsinh_range()
        return 1 / (np.hypot(self.width, fractions - self.centre) * span)

    def _compute_arcsinh_range(self) -> tuple[float, float]:
        """Return the start and the length of the transformed time range, before normalisation."""
        start, end = np.arcsinh((np.array([0, 1]) - self.centre) / self.width)
        return start, end - start


def select_scales(
    curves: Curves, grid_size: int, linear_scale: ValueScale
) -> tuple[ValueScale, TimeScale | None]:
    """Select the scales under which an approximate Gaussian model has the highest evidence.

    Args:
      curves: Values in the user's units, at fractions of the time range.
      grid_size: The number of grid points.
      linear_scale: The value scale to keep unless a curved one is significantly better.

    Returns:
      The value scale, and the time scale or None if times are not transformed.
    """
    log_evidence = _compute_log_evidence(curves, grid_size, linear_scale)
    time_scale = TimeScale.fit(curves.times[curves.present])
    if time_scale is not None:
        rescaled_curves = curves._replace(times=time_scale.forward(curves.times))
        rescaled_log_evidence = _compute_log_evidence(rescaled_curves, grid_size, linear_scale)
        if rescaled_log_evidence > log_evidence + _MIN_LOG_EVIDENCE_GAIN:
            curves = rescaled_curves
            log_evidence = rescaled_log_evidence
        else:
            time_scale = None

    min_log_evidence = log_evidence + _MIN_LOG_EVIDENCE_GAIN
    value_scale = _select_value_scale(curves, grid_size, linear_scale, min_log_evidence)
    return value_scale, time_scale


def _select_value_scale(
    curves: Curves, grid_size: int, linear_scale: ValueScale, min_log_evidence: float
) -> ValueScale:
    """Return the best curved scale that exceeds `min_log_evidence`, or else `linear_scale`."""
    values = curves.values[curves.present]
    curvature_sequences: list[tuple[float, ...]] = [_RIGHT_SKEW_CURVATURES]
    # Negative curvatures are tried only if the skewness is negative. They would otherwise gain
    # evidence merely by compressing a cluster of observations at the minimum.
    if np.mean(linear_scale.forward(values) ** 3) < 0:
        curvature_sequences.append(_LEFT_SKEW_CURVATURES)

    best_scale = linear_scale
    best_log_evidence = min_log_evidence
    for curvatures in curvature_sequences:
        for curvature in curvatures:
            scale = ValueScale.from_values(values, curvature)._replace(floor=linear_scale.floor)
            log_evidence = _compute_log_evidence(curves, grid_size, scale)
            if log_evidence <= best_log_evidence:
                break
            best_scale = scale
            best_log_evidence = log_evidence
        if best_scale is not linear_scale:
            break
    return best_scale


def _compute_log_evidence(curves: Curves, grid_size: int, scale: ValueScale) -> float:
    """Return the log evidence of the values in the user's units, under a model on `scale`.

    The model's noise does not depend on the level, since that could compensate for any curvature.
    """
    standardised = curves._replace(values=scale.forward(curves.values) * curves.present)
    fitter = PriorFitter(standardised, grid_size, _MAX_PAIRS)
    state = fitter.run_until_converged(fitter.create_initial_state())
    values = fitter.likelihood.values
    errors, variances = fitter.evaluate_likelihood(state).compute_leave_one_out_errors()
    stds = np.sqrt(variances)

    log_corrections = -np.log(scale.compute_unfloored_slope(values))
    # Observations can accumulate at a limit, where the Jacobian would raise their density without
    # bound. So those at either extreme are censored: a tail probability replaces their density.
    for extreme, sign in ((values.min(), 1), (values.max(), -1)):
        log_ratios = norm.logcdf(sign * errors / stds) - norm.logpdf(errors, scale=stds)
        log_corrections = np.where(values == extreme, log_ratios, log_corrections)
    return state.log_evidence + float(log_corrections.sum())
