"""Standardisation that is robust to spikes, and detection of a shift in distribution."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.ndimage import maximum_filter1d, minimum_filter1d

from jaximpute.panel import Panel, compute_sorted_median, find_value_range
from jaximpute.tables.thresholds import (
    DOMINANT_FRACTION,
    MAX_SPREAD_RATIO,
    MIN_DISTINCT_VALUES,
    SPIKE_DISTANCE,
    SPREAD_WINDOW,
)

type Variables = Float[np.ndarray, "variables"]
type Observations = Float[np.ndarray, "observations"]


class Scaling(NamedTuple):
    """The location, scale and range of each variable.

    Attributes:
      low, high: The range of the bulk: all values but the outer 1% on each side.
      outlier_threshold: A value further than this from `center` may be a spike.
      min_window_range: The smallest non-zero range of `SPREAD_WINDOW` consecutive values.
    """

    center: Variables
    scale: Variables
    low: Variables
    high: Variables
    outlier_threshold: Variables
    minimum: Variables
    is_constant: Bool[np.ndarray, "variables"]
    maximum: Variables
    min_window_range: Variables

    @classmethod
    def fit(cls, values: Float[np.ndarray, "rows variables"]) -> Scaling:
        """Fit to columns that each have an observation, without their outliers."""
        statistics = (_compute_statistics(column[~np.isnan(column)]) for column in values.T)
        return cls(*map(np.array, zip(*statistics, strict=True)))

    @classmethod
    def fit_panel(cls, panel: Panel, may_have_spikes: Bool[np.ndarray, "variables"]) -> Scaling:
        """Fit to series. Only spikes are omitted, so the outliers of a flood count in the scale."""
        robust = cls.fit(panel.values)
        thresholds = np.where(may_have_spikes, robust.outlier_threshold, np.inf)
        scaling = robust._replace(outlier_threshold=thresholds)
        for index in robust._find_variables_with_outliers(panel.value_range):
            is_used = panel.observed[:, index] & ~scaling._find_spikes(panel, index)
            values = panel.values[is_used, index]
            center, scale, is_constant = _compute_moments(values, float(np.median(values)))
            scaling.center[index] = center
            scaling.scale[index] = scale
            scaling.is_constant[index] = is_constant
            scaling.minimum[index] = values.min()
            scaling.maximum[index] = values.max()
        return scaling

    @property
    def standardised_range(self) -> Float[np.ndarray, "2 variables"]:
        """`minimum` and `maximum` on the standardised scale."""
        return (np.array([self.minimum, self.maximum]) - self.center) / self.scale

    def is_outlier(
        self, values: Float[np.ndarray, "rows variables"]
    ) -> Bool[np.ndarray, "rows variables"]:
        """Return a mask of the values beyond `outlier_threshold`."""
        return np.abs(values - self.center) > self.outlier_threshold

    def restore(
        self, standardised: Float[np.ndarray, "*cells"], variable: np.ndarray
    ) -> Float[np.ndarray, "*cells"]:
        """Convert cells to the units of their `variable`."""
        return self.center[variable] + self.scale[variable] * standardised

    def restore_rounded(
        self, standardised: Float[np.ndarray, "cells"], variable: int
    ) -> Float[np.ndarray, "cells"]:
        """Restore the units of one variable, rounded to about a millionth of its `scale`.

        Further digits are noise, and would only lengthen a text file.
        """
        center = float(self.center[variable])
        scale = float(self.scale[variable])
        multiplier = 10.0 ** min(max(6 - math.floor(math.log10(scale)), 0), 300)
        restored = standardised.astype(np.float64)
        # Above 2**52 a float64 has no fraction, and the round trip could change its last bit.
        if self.is_constant[variable] or abs(center) * multiplier > 2**52:
            return center + scale * restored
        restored *= scale * multiplier
        restored += center * multiplier
        np.rint(restored, out=restored)
        restored /= multiplier
        return restored

    def standardise(self, panel: Panel) -> Panel:
        """Return a standardised copy of `panel` in which spikes are gaps."""
        copy = panel.with_values(panel.values.astype(np.float64))
        return self.standardise_in_place(copy, panel.value_range)[0]

    def standardise_in_place(
        self, panel: Panel, value_range: Float[np.ndarray, "2 variables"]
    ) -> tuple[Panel, Int[np.ndarray, "variables"]]:
        """Overwrite `panel` as `standardise` would. Return it and each variable's spike count.

        Only the variables whose `value_range` includes an outlier are searched for spikes.
        """
        values = panel.values
        spike_counts = np.zeros(panel.variable_count, int)
        for index in self._find_variables_with_outliers(value_range):
            is_spike = self._find_spikes(panel, index)
            spike_counts[index] = np.count_nonzero(is_spike)
            values[is_spike, index] = np.nan
        values -= self.center
        values /= self.scale
        return panel.with_values(values), spike_counts

    def find_shifted_variables(
        self,
        values: Float[np.ndarray, "rows variables"],
        value_range: Float[np.ndarray, "2 variables"] | None = None,
    ) -> Bool[np.ndarray, "variables"]:
        """Return a mask of the variables whose location or spread is unlike any fitted window's.

        Args:
          values: NaN marks a gap.
          value_range: ``find_value_range(values)``, if the caller has it already.
        """
        minimum, maximum = find_value_range(values) if value_range is None else value_range
        bulk_range = self.high - self.low
        min_median, max_median = self._extended_range
        min_range = np.minimum(self.min_window_range / 2, bulk_range / SPREAD_WINDOW)
        is_narrow = (minimum < maximum) & (maximum - minimum < min_range)
        # Values between these limits have their median there too, so they need no sort.
        exceeds_limits = (minimum < min_median) | (maximum > max_median)
        is_shifted = np.zeros(len(self.center), bool)
        for index in np.flatnonzero((is_narrow | exceeds_limits) & ~self.is_constant):
            column = values[:, index]
            observed = np.sort(column.compress(~np.isnan(column)))
            if len(observed) < MIN_DISTINCT_VALUES:
                continue
            low, high = _find_bulk(observed)
            median = compute_sorted_median(observed)
            has_moved = not min_median[index] <= median <= max_median[index]
            has_shrunk = is_narrow[index] and len(observed) >= SPREAD_WINDOW
            has_widened = (
                high - low > MAX_SPREAD_RATIO * self._span[index] and bulk_range[index] > 0
            )
            is_shifted[index] = has_moved or has_shrunk or has_widened
        return is_shifted

    def is_near_range(self, values: Variables) -> Bool[np.ndarray, "variables"]:
        """Return whether each variable's value is within half the fitted range of that range."""
        low, high = self._extended_range
        return (low <= values) & (values <= high)

    @property
    def _span(self) -> Variables:
        return np.maximum(self.maximum - self.minimum, self.scale)

    @property
    def _extended_range(self) -> tuple[Variables, Variables]:
        return self.minimum - self._span / 2, self.maximum + self._span / 2

    def _find_variables_with_outliers(
        self, value_range: Float[np.ndarray, "2 variables"]
    ) -> list[int]:
        return np.flatnonzero(self.is_outlier(value_range).any(0)).tolist()

    def _find_spikes(self, panel: Panel, index: int) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the outliers that are isolated, unlike those of a flood."""
        rows = np.flatnonzero(panel.observed[:, index])
        values = panel.values[rows, index]
        threshold = self.outlier_threshold[index]
        deviations = values - self.center[index]
        steps = np.where(np.diff(panel.subject_of_row[rows]) == 0, np.diff(values), np.nan)
        # The smaller of the outward steps from the previous value and from the next one.
        signs = np.sign(deviations)
        heights = np.fmin(signs * np.append(np.nan, steps), -signs * np.append(steps, np.nan))
        distances = np.abs(deviations)
        is_spike = np.zeros(len(panel.values), bool)
        is_spike[rows] = (distances > threshold) & (heights > DOMINANT_FRACTION * distances)
        return is_spike


def _find_bulk(ordered: Observations) -> tuple[float, float]:
    trim = 0 if len(ordered) < 4 else max(1, len(ordered) // 100)
    return ordered[trim], ordered[-1 - trim]


def _compute_statistics(values: Observations) -> tuple[float, ...]:
    """Return the fields of a `Scaling` for one variable."""
    ordered = np.sort(values)
    median = compute_sorted_median(ordered)
    low, high = _find_bulk(ordered)
    span = high - low
    if span == 0 and ordered[0] < ordered[-1]:
        # In a nearly constant column, such as rainfall, the rare events set the scale.
        deviations = np.sort(np.abs(values[values != median] - median))
        has_enough_events = len(deviations) >= MIN_DISTINCT_VALUES
        span = _find_bulk(deviations)[1] if has_enough_events else 1e3 * (abs(median) or 1)
    # The bulk of a few values can be narrow by chance.
    safety_factor = 1 if len(values) >= SPREAD_WINDOW else 1000
    threshold = SPIKE_DISTANCE * span * safety_factor if span else np.inf
    start = np.searchsorted(ordered, median - threshold)
    inliers = ordered[start : np.searchsorted(ordered, median + threshold, "right")]
    ranges = maximum_filter1d(values, SPREAD_WINDOW)
    ranges -= minimum_filter1d(values, SPREAD_WINDOW)
    min_range = ranges.min(initial=np.inf, where=ranges > 0)
    if len(inliers) < len(values):
        values = values[(inliers[0] <= values) & (values <= inliers[-1])]
    center, scale, is_constant = _compute_moments(values, compute_sorted_median(inliers))
    return center, scale, low, high, threshold, ordered[0], is_constant, inliers[-1], min_range


def _compute_moments(values: Observations, median: float) -> tuple[float, float, bool]:
    """Return the mean, the standard deviation (1 for a constant), and whether it is a constant."""
    deviations = values - median
    # Dividing by the largest deviation keeps the squares from overflowing or underflowing.
    unit = max(deviations.max(), -deviations.min())
    std = unit * (deviations / unit).std() if unit else 1.0
    return median + deviations.mean(), std, not unit
