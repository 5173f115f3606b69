"""Split conformal prediction intervals.

A method gives a point estimate and an uncalibrated spread on each side of it. The nonconformity
score of a held-out observation is its error in units of that spread. The quantile of the scores at
a coverage level is the factor by which the spread must be multiplied to reach that level.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import erf, erfinv

from jaximpute.errors import OptionError

# The coverage levels at which factors are tabulated.
LEVELS = np.arange(100) / 100
# Fewer distinct gaps than this do not determine the tail quantiles.
MIN_CALIBRATION_GAPS = 20
# A bin with this many gaps gives equal weight to its own quantiles and to its parent's. Gaps are
# counted instead of cells, because the errors within a gap are correlated.
_PRIOR_GAP_COUNT = 10


class Estimate(NamedTuple):
    """Point estimates of some cells, with an uncalibrated spread below and above each."""

    fill: Float[np.ndarray, "*cells"]
    lower_spread: Float[np.ndarray, "*cells"]
    upper_spread: Float[np.ndarray, "*cells"]

    @classmethod
    def from_quantiles(cls, quantiles: Float[np.ndarray, "cells quantiles"]) -> Estimate:
        """Take the middle quantile as the fill, and its distances to the outer ones as spreads."""
        fill = quantiles[:, quantiles.shape[1] // 2]
        return cls(fill, fill - quantiles[:, 0], quantiles[:, -1] - fill)

    def select(self, cells: np.ndarray) -> Estimate:
        """Return the estimates at the indices, or in the mask, `cells`."""
        return Estimate(*(field[cells] for field in self))

    def compute_nonconformity(
        self, truth: Float[np.ndarray, "*cells"]
    ) -> Float[np.ndarray, "*cells"]:
        """Return each absolute error, divided by the spread on the side where `truth` lies."""
        errors = truth - self.fill
        spread = np.where(errors < 0, self.lower_spread, self.upper_spread)
        return np.abs(errors) / np.maximum(spread, 1e-9)


class Calibration(NamedTuple):
    """The factor on the spread for each gap kind, gap length class and coverage level."""

    levels: Float[np.ndarray, "levels"]
    factors: Float[np.ndarray, "kinds lengths levels"]

    @classmethod
    def fit(
        cls,
        scores: Float[np.ndarray, "cells"],
        gap_ids: Int[np.ndarray, "cells"],
        bins: Int[np.ndarray, "cells"] | int = 0,
        shape: tuple[int, int] = (1, 1),
        by_gap: bool = False,
    ) -> Calibration | None:
        """Fit the factors to the nonconformity scores of held-out cells.

        Each bin's quantiles are shrunk towards those of its gap kind, and those towards the
        quantiles of all scores.

        Args:
          scores: The nonconformity score of each cell.
          gap_ids: An id shared by the cells of one gap.
          bins: Each cell's flat index into `shape`. By default there is one bin.
          shape: The numbers of gap kinds and of length classes.
          by_gap: Whether each gap has a total weight of 1, so that one long gap cannot determine
            the factor for many short ones.

        Returns:
          The calibration, or None if there are fewer than `MIN_CALIBRATION_GAPS` gaps.
        """
        _, gap_index, gap_sizes = np.unique(gap_ids, return_inverse=True, return_counts=True)
        if len(gap_sizes) < MIN_CALIBRATION_GAPS:
            return None

        # After one sort, every subset of the scores is sorted too.
        order = np.argsort(scores)
        scores = scores[order]
        gap_index = gap_index[order]
        sorted_bins = np.broadcast_to(bins, gap_ids.shape)[order]
        kinds, length_classes = np.unravel_index(sorted_bins, shape)
        weights = 1 / gap_sizes[gap_index] if by_gap else np.ones(len(scores))

        def shrink_quantiles(
            mask: Bool[np.ndarray, "cells"],
            cell_weights: Float[np.ndarray, "cells"],
            parent_quantiles: Float[np.ndarray, "levels"],
        ) -> Float[np.ndarray, "levels"]:
            gap_count = np.count_nonzero(np.bincount(gap_index[mask]))
            if gap_count == 0:
                return parent_quantiles
            quantiles = _compute_weighted_quantiles(scores[mask], cell_weights[mask])
            data_weight = gap_count / (gap_count + _PRIOR_GAP_COUNT)
            return parent_quantiles + data_weight * (quantiles - parent_quantiles)

        overall_quantiles = _compute_weighted_quantiles(scores, weights)
        # Within a length class the longer gaps hold more of the cells, so they get more weight.
        bin_weights = np.sqrt(weights)
        factors = np.empty((*shape, len(LEVELS)))
        for kind in range(shape[0]):
            is_kind = kinds == kind
            kind_quantiles = shrink_quantiles(is_kind, weights, overall_quantiles)
            for length_class in range(shape[1]):
                is_in_bin = is_kind & (length_classes == length_class)
                factors[kind, length_class] = shrink_quantiles(
                    is_in_bin, bin_weights, kind_quantiles
                )
        return cls(LEVELS, np.where(LEVELS > 0, factors, 0))

    def compute_interval(
        self, estimate: Estimate, level: float, bins: Int[np.ndarray, "cells"] | int = 0
    ) -> tuple[Float[np.ndarray, "*cells"], Float[np.ndarray, "*cells"]]:
        """Return the lower and upper bounds of the central interval with coverage `level`."""
        factor = self._interpolate_factor(level, bins)
        lower = estimate.fill - factor * estimate.lower_spread
        upper = estimate.fill + factor * estimate.upper_spread
        return lower, upper

    def compute_quantiles(
        self,
        estimate: Estimate,
        levels: Float[np.ndarray, "quantiles"],
        bins: Int[np.ndarray, "cells"],
    ) -> Float[np.ndarray, "cells quantiles"]:
        """Return each cell's quantiles at the probabilities `levels`. They are monotonic."""
        quantiles = []
        for probability in levels:
            lower, upper = self.compute_interval(estimate, abs(2 * probability - 1), bins)
            quantiles.append(upper if probability > 0.5 else lower)
        return np.stack(quantiles, axis=1)

    def transform_normal_scores(
        self,
        estimate: Estimate,
        normal_scores: Float[np.ndarray, "count cells"],
        bins: Int[np.ndarray, "cells"],
    ) -> Float[np.ndarray, "count cells"]:
        """Map standard normal values to the calibrated quantiles of the same probability.

        Beyond the last tabulated level, the tails are normal.
        """
        magnitudes = np.abs(normal_scores)
        factor = self._interpolate_factor(erf(magnitudes / np.sqrt(2)), bins)
        factor *= np.maximum(magnitudes / compute_critical_value(self.levels[-1]), 1)
        signed_spread = np.where(normal_scores < 0, -estimate.lower_spread, estimate.upper_spread)
        return estimate.fill + factor * signed_spread

    def _interpolate_factor(
        self, level: np.ndarray | float, bins: Int[np.ndarray, "cells"] | int
    ) -> np.ndarray:
        """Interpolate the factors of `bins` linearly at `level`, clamped to the last level."""
        position = np.interp(level, self.levels, np.arange(len(self.levels)))
        index = np.minimum(np.asarray(position, int), len(self.levels) - 2)
        factors_by_bin = self.factors.reshape(-1, len(self.levels))
        left_factor = factors_by_bin[bins, index]
        right_factor = factors_by_bin[bins, index + 1]
        return left_factor + (position - index) * (right_factor - left_factor)


def compute_critical_value(level: float) -> float:
    """Return the half-width of the standard normal's central interval with coverage `level`."""
    return float(np.sqrt(2) * erfinv(level))


def check_level(level: float) -> None:
    """Raise `OptionError` unless `level` is within the tabulated coverage levels."""
    if not 0 < level <= LEVELS[-1]:
        raise OptionError(f"level must be above 0 and at most {LEVELS[-1]}, not {level}.")


def _compute_weighted_quantiles(
    sorted_scores: Float[np.ndarray, "cells"], weights: Float[np.ndarray, "cells"]
) -> Float[np.ndarray, "levels"]:
    """Return the quantiles of `sorted_scores` at `LEVELS`.

    With equal weights, score k of n is at level k / (n + 1), which gives conformal coverage.
    """
    ranks = np.cumsum(weights)
    return np.interp(LEVELS, ranks / (ranks[-1] + weights.mean()), sorted_scores)
