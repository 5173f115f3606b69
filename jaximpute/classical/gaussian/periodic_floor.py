"""Phases of a cycle at which a variable always equals its minimum, as solar power does at night.

A stationary Gaussian process cannot represent this. Missing cells at such phases are therefore
filled first, and then treated as observations.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.panel import Panel

# A cell is predicted to be at the floor if all observations at its phase within _CYCLE_COUNT cycles
# on each side are, and there are at least _MIN_OBSERVATIONS of them.
_CYCLE_COUNT = 4
_MIN_OBSERVATIONS = 3
# The prediction is used for a variable if its error rate is this many times lower than that of
# predicting the floor everywhere.
_MIN_LIFT = 15
# The minimum fraction of a variable's observations that must equal its minimum.
_MIN_FLOOR_FRACTION = 0.05


class PeriodicFloor(NamedTuple):
    """The floors of the variables at one period.

    Attributes:
      period: In nodes.
      value: Each variable's floor, or NaN if it has none at this period.
    """

    period: float
    value: Float[np.ndarray, "_variables"]

    @classmethod
    def find(cls, nodes: Panel, period: float) -> PeriodicFloor | None:
        """Return the floors that `period` predicts reliably, or None if there are none."""
        minima = np.fmin.reduce(nodes.values)
        is_at_minimum = nodes.values == minima
        observation_counts = np.maximum(nodes.observed.sum(axis=0), 1)
        floor_fractions = is_at_minimum.sum(axis=0) / observation_counts

        candidate = cls(period, np.where(floor_fractions >= _MIN_FLOOR_FRACTION, minima, np.nan))
        is_predicted = candidate.predict_mask(nodes) & nodes.observed
        error_counts = (is_predicted & ~is_at_minimum).sum(axis=0)
        error_rates = (error_counts + 0.5) / np.maximum(is_predicted.sum(axis=0), 1)
        is_reliable = _MIN_LIFT * error_rates < 1 - floor_fractions
        if not is_reliable.any():
            return None
        return cls(period, np.where(is_reliable, minima, np.nan))

    def predict_mask(self, nodes: Panel) -> Bool[np.ndarray, "nodes variables"]:
        """Return a mask of the cells that the neighbouring cycles predict to be at the floor."""
        mask = np.zeros(nodes.values.shape, bool)
        has_floor = ~np.isnan(self.value)
        if not has_floor.any():
            return mask

        is_at_floor = np.abs(nodes.values[:, has_floor] - self.value[has_floor]) < 1e-9
        is_off_floor = nodes.observed[:, has_floor] & ~is_at_floor
        at_floor_counts = np.zeros(is_at_floor.shape, np.int8)
        has_counterexample = np.zeros(is_at_floor.shape, bool)
        for shift in (*range(-_CYCLE_COUNT, 0), *range(1, _CYCLE_COUNT + 1)):
            shifted_rows = nodes.rows_at(shift * self.period)
            has_row = shifted_rows[:, None] >= 0
            at_floor_counts += is_at_floor[shifted_rows] & has_row
            has_counterexample |= is_off_floor[shifted_rows] & has_row
        mask[:, has_floor] = (at_floor_counts >= _MIN_OBSERVATIONS) & ~has_counterexample
        return mask

    def fill(self, nodes: Panel) -> Panel:
        """Return `nodes` with the floor in each missing cell that is predicted to be at it."""
        is_filled = self.predict_mask(nodes) & ~nodes.observed
        return nodes.with_values(np.where(is_filled, self.value, nodes.values))
