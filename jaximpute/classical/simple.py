"""Baseline methods that fill each variable from its own observations in the same subject.

Where a subject has no observation of a variable, the fill is 0, which is the standardised mean.
"""

from __future__ import annotations

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.panel import Panel, find_true_cells


@dataclasses.dataclass(frozen=True)
class ClassicalMethod:
    """The base class of series methods without a network.

    A subclass implements `fill`, and `fit` if it has parameters to estimate.
    """

    @classmethod
    def fit(cls, panel: Panel) -> Self:
        """Fit the method to a standardised panel."""
        return cls()

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        """Return `panel.values` with every missing cell filled."""
        raise NotImplementedError

    def estimate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> Float[np.ndarray, "cells 1"]:
        """Return the fills of the cells in `target_mask`, in row-major order, as one quantile."""
        return self.fill(panel)[target_mask][:, None]


class Mean(ClassicalMethod):
    """The mean of the subject's observations."""

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        sums = panel.subject_sums(np.nan_to_num(panel.values))
        counts = panel.subject_sums(panel.observed)
        means = sums / np.maximum(counts, 1)
        return np.where(panel.observed, panel.values, means[panel.subject_of_row])


@dataclasses.dataclass(frozen=True)
class Last(ClassicalMethod):
    """The last observation carried forward.

    Attributes:
      causal: Whether `estimate` gives 0 before the first observation. Otherwise it carries that
        observation backward, as `fill` always does.
    """

    causal: bool = True

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        previous_rows, next_rows = panel.neighbours
        return _gather_values(panel, np.where(previous_rows >= 0, previous_rows, next_rows))

    def estimate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> Float[np.ndarray, "cells 1"]:
        if not self.causal:
            return super().estimate(panel, target_mask)
        previous_rows, _ = panel.neighbours
        return _gather_values(panel, previous_rows)[target_mask][:, None]


class Linear(ClassicalMethod):
    """Linear interpolation in elapsed time, constant beyond the first and last observations."""

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        return interpolate_linear(panel)

    def estimate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> Float[np.ndarray, "cells 1"]:
        rows, variables = find_true_cells(target_mask)
        return interpolate_cells(panel, rows, variables)[:, None]


@dataclasses.dataclass(frozen=True)
class Seasonal(ClassicalMethod):
    """The mean of the neighbouring cycles, plus linear interpolation of the residuals.

    It uses the panel's shortest calendar period. Without a period it is linear interpolation.

    Attributes:
      cycle_count: The number of cycles averaged on each side of a cell.
    """

    cycle_count: int = 3

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        interpolated = interpolate_linear(panel)
        if not panel.periods:
            return interpolated

        sums = np.zeros_like(interpolated)
        counts = np.zeros((len(interpolated), 1))
        for shift in (*range(-self.cycle_count, 0), *range(1, self.cycle_count + 1)):
            shifted_rows = panel.rows_at(shift * panel.periods[0])
            has_row = shifted_rows[:, None] >= 0
            sums += np.where(has_row, interpolated[shifted_rows], 0)
            counts += has_row
        seasonal = np.divide(sums, counts, out=interpolated, where=counts > 0)
        residuals = interpolate_linear(panel.with_values(panel.values - seasonal))
        return np.where(panel.observed, panel.values, seasonal + residuals)


def interpolate_linear(panel: Panel) -> Float[np.ndarray, "rows variables"]:
    """Return `panel.values` in float64, with every missing cell filled as `Linear` fills it."""
    filled = panel.values.astype(np.float64)
    variables, rows = find_true_cells(~panel.observed.T)
    filled[rows, variables] = interpolate_cells(panel, rows, variables)
    return filled


def interpolate_cells(
    panel: Panel, rows: Int[np.ndarray, "cells"], variables: Int[np.ndarray, "cells"]
) -> Float[np.ndarray, "cells"]:
    """Return the values of `interpolate_linear` at the cells (`rows`, `variables`) only."""
    previous_rows = panel.neighbours[0][rows, variables]
    next_rows = panel.neighbours[1][rows, variables]
    start_rows = np.where(previous_rows >= 0, previous_rows, next_rows)
    end_rows = np.where(next_rows >= 0, next_rows, previous_rows)

    start_times = panel.times[start_rows]
    durations = panel.times[end_rows] - start_times
    fractions = np.full(durations.shape, 0.5)
    np.divide(panel.times[rows] - start_times, durations, out=fractions, where=durations > 0)

    start_values = panel.values[start_rows, variables]
    end_values = panel.values[end_rows, variables]
    return np.where(start_rows >= 0, start_values + fractions * (end_values - start_values), 0.0)


def _gather_values(
    panel: Panel, rows: Int[np.ndarray, "rows variables"]
) -> Float[np.ndarray, "rows variables"]:
    """Return each variable's values at its column of `rows`, and 0 where the row is -1."""
    return np.where(rows >= 0, np.take_along_axis(panel.values, rows, axis=0), 0.0)
