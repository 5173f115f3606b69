"""A monotonic transform of each variable, from linear to logarithmic, that stabilises variance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaximpute.panel import Panel

# The smallest curvature that is kept under `prefer_linear`.
STRONG_CURVATURE = 3.0
# The curvatures that are searched. A negative one suits a variable that is skewed to the left.
_CURVATURE_GRID = np.array([0, *np.arange(0.5, 4, 0.5), *range(4, 13), -1, -2, -3])
_MAX_SAMPLED_PAIRS = 2000
# The best curvature is multiplied by this, because errors are measured on the original scale.
_CURVATURE_SHRINKAGE = 0.7


class Warp(NamedTuple):
    """A shifted logarithm for each variable, extended linearly beyond its fitted range.

    It depends on that range and not on the origin, so it is invariant to a change of units.

    Attributes:
      low, high: The values that are mapped to 0 and 1.
      curvature: The logarithm of the ratio of the slopes at `low` and at `high`. 0 is linear.
    """

    low: Float[np.ndarray, "_variables"]
    high: Float[np.ndarray, "_variables"]
    curvature: Float[np.ndarray, "_variables"]

    @classmethod
    def fit(cls, panel: Panel, prefer_linear: bool) -> Warp:
        """Fit the curvature that makes each variable's successive changes most uniform.

        Args:
          panel: The data.
          prefer_linear: Whether to set curvatures below `STRONG_CURVATURE` to 0, which preserves
            the linear relations between those variables.

        Returns:
          The fitted warp.
        """
        low = np.nan_to_num(np.fmin.reduce(panel.values))
        high = np.nan_to_num(np.fmax.reduce(panel.values))
        high = np.where(high > low, high, low + 1)
        curvature = np.zeros(panel.variable_count)
        for variable in range(panel.variable_count):
            rows = np.flatnonzero(panel.observed[:, variable])
            normalised = (panel.values[rows, variable] - low[variable]) / (high - low)[variable]
            curvature[variable] = _fit_curvature(normalised, panel.subject_of_row[rows])
        if prefer_linear:
            curvature[curvature < STRONG_CURVATURE] = 0
        return cls(low, high, curvature)

    def forward(
        self, values: Float[np.ndarray, "*cells"], variable: np.ndarray | slice | int = slice(None)
    ) -> Float[np.ndarray, "*cells"]:
        """Warp `values`. `variable` indexes their variables, which default to the last axis."""
        low = self.low[variable]
        high = self.high[variable]
        return _warp_normalised((values - low) / (high - low), self.curvature[variable])

    def inverse(
        self, warped: Float[np.ndarray, "*cells"], variable: np.ndarray | slice = slice(None)
    ) -> Float[np.ndarray, "*cells"]:
        """Invert `forward`."""
        low = self.low[variable]
        high = self.high[variable]
        curvature = _replace_zero(self.curvature[variable])
        clipped = warped.clip(0, 1)
        linear_extension = (warped - clipped) * curvature * np.exp(curvature * clipped)
        normalised = (np.expm1(curvature * clipped) + linear_extension) / np.expm1(curvature)
        return low + (high - low) * normalised

    def compute_inverse_slope(
        self, warped: Float[np.ndarray, "*cells"]
    ) -> Float[np.ndarray, "*cells"]:
        """Return the derivative of `inverse` at `warped`."""
        curvature = _replace_zero(self.curvature)
        slope_at_zero = (self.high - self.low) * curvature / np.expm1(curvature)
        return slope_at_zero * np.exp(curvature * warped.clip(0, 1))


def _replace_zero(curvature: np.ndarray) -> np.ndarray:
    """Replace 0 by a tiny value, at which the formulas give their linear limit instead of NaN."""
    return np.where(curvature == 0, 1e-30, curvature)


def _warp_normalised(normalised: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """Warp values whose fitted range is [0, 1]. Both ends are fixed points."""
    curvature = _replace_zero(curvature)
    growth = np.expm1(curvature)
    clipped = normalised.clip(0, 1)
    linear_extension = (normalised - clipped) * growth / (1 + growth * clipped)
    return (np.log1p(growth * clipped) + linear_extension) / curvature


def _fit_curvature(
    normalised: Float[np.ndarray, "observations"], subjects: Int[np.ndarray, "observations"]
) -> float:
    """Return the shrunk curvature that maximises the Laplace likelihood of successive changes."""
    is_change = (np.diff(subjects) == 0) & (np.abs(np.diff(normalised)) > 1e-9)
    pair_starts = np.flatnonzero(is_change)
    pair_starts = pair_starts[:: 1 + len(pair_starts) // _MAX_SAMPLED_PAIRS]
    if len(pair_starts) <= 2:
        return 0.0

    curvatures = _CURVATURE_GRID[:, None]
    warped_starts = _warp_normalised(normalised[pair_starts], curvatures)
    warped_ends = _warp_normalised(normalised[pair_starts + 1], curvatures)
    changes = np.abs(warped_ends - warped_starts)
    # The second term is the log Jacobian of the warp, up to a constant.
    losses = np.log(changes.mean(axis=1)) - np.log(changes).mean(axis=1)
    # Penalise the extra parameter, so that chance skewness in a short table is not fitted.
    losses += 2 / len(pair_starts) * np.abs(_CURVATURE_GRID).clip(max=1)
    return _CURVATURE_SHRINKAGE * float(_CURVATURE_GRID[losses.argmin()])
