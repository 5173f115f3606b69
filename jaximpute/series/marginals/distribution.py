"""The marginal distribution of a variable that has a point mass at its minimum or maximum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import logit, ndtri, owens_t

from jaximpute.panel import Panel

# An extreme value with at least this fraction of the observations is a point mass. A smaller mass
# is about one tail of a 90% interval, and clipping to the column's limits represents it.
_MIN_POINT_MASS = 0.1
# Fewer observations do not determine a quantile function.
_MIN_OBSERVATIONS = 50
# One more run is assumed, so that a few long runs do not imply near-perfect persistence.
_PRIOR_CROSSING_COUNT = 2
# This bounds the size of a saved model.
_MAX_QUANTILES = 4096
# The autocorrelations at which the crossing rate is tabulated, in ascending order.
_AUTOCORRELATION_GRID = 1 - np.geomspace(1, 1e-3, 200)


class Marginal(NamedTuple):
    """An empirical distribution, as a monotonic function of a standard logistic latent variable.

    Each value corresponds to the latent interval that has the same probability. The interval of a
    point mass, such as zero rainfall or a detection limit, is a half-line.

    Attributes:
      quantiles: Evenly spaced order statistics, from the minimum to the maximum.
      autocorrelation: Of the latent variable's normal scores at consecutive observations.
      run_count: The number of runs of observations on one side of the median. It is the effective
        sample size of `quantiles`.
    """

    quantiles: Float[np.ndarray, "_quantiles"]
    autocorrelation: float
    run_count: int

    @classmethod
    def fit(cls, panel: Panel, variable: int) -> Marginal | None:
        """Return the marginal of `variable`, or None if it is constant or has no point mass."""
        is_observed = panel.observed[:, variable]
        values = panel.values[:, variable][is_observed]
        if len(values) < _MIN_OBSERVATIONS:
            return None
        point_mass = max(np.mean(values == values.min()), np.mean(values == values.max()))
        if not _MIN_POINT_MASS <= point_mass < 1:
            return None
        indices = np.linspace(0, len(values) - 1, min(len(values), _MAX_QUANTILES))
        quantiles = np.sort(values)[np.rint(indices).astype(int)]

        # Values that equal the median go to the side that balances the split.
        median = quantiles[len(quantiles) // 2]
        is_high = max(values > median, values >= median, key=np.var)
        is_same_subject = np.diff(panel.subject_of_row[is_observed]) == 0
        is_crossing = np.diff(is_high)
        crossing_count = np.count_nonzero(is_crossing & is_same_subject) + _PRIOR_CROSSING_COUNT
        crossing_rate = crossing_count / (np.count_nonzero(is_same_subject) + _PRIOR_CROSSING_COUNT)
        autocorrelation = _compute_tetrachoric_correlation(is_high.mean(), crossing_rate)
        return cls(quantiles, autocorrelation, 1 + int(np.count_nonzero(is_crossing)))

    @property
    def extremes(self) -> Float[np.ndarray, "2"]:
        """The minimum and the maximum."""
        return self.quantiles[[0, -1]]

    @property
    def point_masses(self) -> Float[np.ndarray, "2"]:
        """The probability of each of `extremes`, or 0 if it is not a point mass."""
        masses = np.mean(self.quantiles == self.extremes[:, None], axis=1)
        # Subsampling to `quantiles` can lose one order statistic of a point mass.
        return np.where(masses >= _MIN_POINT_MASS - 1 / _MAX_QUANTILES, masses, 0)

    def is_point_mass(self, values: Float[np.ndarray, "cells"]) -> Bool[np.ndarray, "cells"]:
        """Return whether each of `values` has a point mass."""
        return np.isin(values, self.extremes[self.point_masses > 0])

    def clip_to_point_masses(
        self, values: Float[np.ndarray, "cells"]
    ) -> Float[np.ndarray, "cells"]:
        """Clip `values` at each extreme that is a point mass."""
        return values.clip(*np.where(self.point_masses > 0, self.extremes, [-np.inf, np.inf]))

    def snap_to_point_masses(
        self, values: Float[np.ndarray, "cells"], latent: Float[np.ndarray, "cells"], margin: float
    ) -> Float[np.ndarray, "cells"]:
        """Replace each value by a point mass whose interval is within `margin` of its `latent`."""
        lower_mass, upper_mass = self.point_masses
        depths = np.array([logit(lower_mass) - latent, logit(upper_mass) + latent])
        nearest = self.extremes[depths.argmax(axis=0)]
        return np.where(depths.max(axis=0) > -margin, nearest, values)

    def encode_interval(self, values: Float[np.ndarray, "cells"]) -> Float[np.ndarray, "2 cells"]:
        """Return the bounds of each value's latent interval."""
        start = np.searchsorted(self.quantiles, values, "left")
        end = np.searchsorted(self.quantiles, values, "right")
        # A value between two of `quantiles` gets the probability of one.
        margin = np.where(start == end, 0.5, 0)
        probabilities = np.array([start - margin, end + margin]) / len(self.quantiles)
        return logit(probabilities.clip(0, 1))

    def encode_score(self, values: Float[np.ndarray, "cells"]) -> Float[np.ndarray, "cells"]:
        """Return the latent value of each value's mid-rank, centred to a marginal mean of 0."""
        levels, counts = np.unique(self.quantiles, return_counts=True)
        scores = logit((np.cumsum(counts) - counts / 2) / len(self.quantiles))
        return np.interp(values, levels, scores - np.average(scores, weights=counts))

    def decode(self, latent: Float[np.ndarray, "*cells"]) -> Float[np.ndarray, "*cells"]:
        """Return the one of `quantiles` whose interval contains each of `latent`."""
        count = len(self.quantiles)
        return self.quantiles[np.searchsorted(logit(np.arange(1, count) / count), latent)]


def _compute_tetrachoric_correlation(high_fraction: float, crossing_rate: float) -> float:
    """Return the correlation of two normal variables that a threshold separates at `crossing_rate`.

    Each exceeds the threshold with probability `high_fraction`. Unlike the correlation of the
    observed values, this one is not attenuated by censoring.
    """
    slopes = np.sqrt((1 - _AUTOCORRELATION_GRID) / (1 + _AUTOCORRELATION_GRID))
    expected_rates = 4 * owens_t(ndtri(high_fraction), slopes)
    return float(np.interp(-crossing_rate, -expected_rates, _AUTOCORRELATION_GRID))
