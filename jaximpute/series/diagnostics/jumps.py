"""Gaps whose two ends differ by far more than the column ever changes in that time.

The series then stepped at an unknown row of the gap, as at a stock split or a change of sign. No
value between the two ends is plausible, so each cell takes the nearer end's, unless another column
shows the row of the step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.panel import Panel
from jaximpute.tables.encoding import Encoding, Table
from jaximpute.tables.kinds import Count, Cumulative

Limits = Float[np.ndarray, "2 columns"]

# A column's change scale at a lag is this quantile of its non-zero absolute changes.
_CHANGE_QUANTILE = 0.95
# A jump is this many times the change scale. About 1 in 5,000 gaps of real tables exceeds it.
_JUMP_RATIO = 5
# This suffices in a gap that a column shares with one that jumps.
_SHARED_JUMP_RATIO = 2
# The change scales are at the lags 1, 2, 4 and so on, in steps.
_OCTAVE_COUNT = 12
# The numbers of changes from which a scale is estimated. The maximum bounds the time of a fit.
_MIN_CHANGE_COUNT = 10
_MAX_CHANGE_COUNT = 1024
# The number of changes on each side of a gap that give its local change scale.
_LOCAL_CHANGE_COUNT = 4


class Jumps(NamedTuple):
    """The cells in gaps with a jump.

    Attributes:
      previous_row, next_row: The observations at the ends of each cell's gap.
      margin: The distance by which the cell's interval extends beyond those two values.
      step_fraction: The fraction of the gap's time that precedes its step; NaN if it is unknown.
    """

    row: Int[np.ndarray, "cells"]
    column: Int[np.ndarray, "cells"]
    previous_row: Int[np.ndarray, "cells"]
    next_row: Int[np.ndarray, "cells"]
    margin: Float[np.ndarray, "cells"]
    step_fraction: Float[np.ndarray, "cells"]

    @classmethod
    def create_empty(cls) -> Jumps:
        """Return the jumps of a table that has none."""
        indices = np.zeros(0, int)
        return cls(indices, indices, indices, indices, np.zeros(0), np.zeros(0))

    def select(self, is_selected: Bool[np.ndarray, "cells"]) -> Jumps:
        """Return a subset of the cells."""
        return Jumps(*(field[is_selected] for field in self))

    def write_fills(self, values: Table, panel: Panel, limits: Limits) -> None:
        """Write the value of an end of its gap to each cell: by default, the nearer end."""
        self._write_cells(values, self._compute_step(panel, 0.5), limits)

    def write_draw(
        self, values: Table, panel: Panel, limits: Limits, rng: np.random.Generator
    ) -> None:
        """Write a step in each gap: by default at a random time, which its columns share."""
        starts, gap_indices = np.unique(self.previous_row, return_inverse=True)
        step_fractions = rng.random(len(starts))[gap_indices]
        self._write_cells(values, self._compute_step(panel, step_fractions), limits)

    def write_intervals(self, bounds: Sequence[Table], panel: Panel, limits: Limits) -> None:
        """Write an interval that spans both ends of its gap to the lower and upper `bounds`."""
        lower, upper = bounds
        ends = panel.values[[self.previous_row, self.next_row], self.column]
        self._write_cells(lower, ends.min(axis=0) - self.margin, limits)
        self._write_cells(upper, ends.max(axis=0) + self.margin, limits)

    def _compute_step(
        self, panel: Panel, default_fraction: float | Float[np.ndarray, "cells"]
    ) -> Float[np.ndarray, "cells"]:
        """Return each gap's previous value up to its step, and then its next value."""
        step_fraction = np.where(np.isnan(self.step_fraction), default_fraction, self.step_fraction)
        start_times = panel.times[self.previous_row]
        step_times = start_times + step_fraction * (panel.times[self.next_row] - start_times)
        is_before_step = panel.times[self.row] <= step_times
        source_rows = np.where(is_before_step, self.previous_row, self.next_row)
        return panel.values[source_rows, self.column]

    def _write_cells(self, table: Table, cells: Float[np.ndarray, "cells"], limits: Limits) -> None:
        table[self.row, self.column] = cells.clip(*limits[:, self.column])


def fit_change_scales(panel: Panel) -> Float[np.ndarray, "columns lags"]:
    """Return each column's change scale at the lags 1, 2, 4 and so on; infinite if unknown."""
    scales = np.array([_fit_column(panel, index) for index in range(panel.variable_count)])
    # By the triangle inequality, a scale at most doubles with its lag. This bound excludes the
    # jumps themselves, which many of the changes at a long lag contain.
    for octave in range(1, _OCTAVE_COUNT):
        scales[:, octave] = np.fmin(scales[:, octave], 2 * scales[:, octave - 1])
    scales = np.fmax.accumulate(scales, axis=1)
    smallest_scales = np.fmin.reduce(scales, axis=1, keepdims=True, initial=np.inf)
    return np.where(np.isnan(scales), smallest_scales, scales)


def find_jumps(
    panel: Panel,
    encoding: Encoding,
    channels: Panel,
    change_scales: Float[np.ndarray, "columns lags"],
) -> Jumps:
    """Find the gaps with a jump.

    Args:
      panel: The observations, in their original units.
      encoding: The kind of each column.
      channels: The standardised `panel`, in which spikes are hidden. A spike is no level.
      change_scales: From `fit_change_scales`. A column whose scales are infinite has no jumps.

    Returns:
      The cells of those gaps.
    """
    columns = []
    gap_ends = []
    value_spans = np.ptp(panel.value_range, axis=0)
    for index in np.flatnonzero(value_spans > _JUMP_RATIO * change_scales[:, 0]).tolist():
        ends = _find_jump_ends(panel, index, change_scales[index])
        if len(ends) == 0:
            continue
        is_spike = np.isnan(channels.values[ends, encoding.first_channels[index]])
        ends = ends[~is_spike.any(axis=1)]
        columns += [index] * len(ends)
        gap_ends.append(ends)
    if not columns:
        return Jumps.create_empty()

    ends, gap_indices = np.unique(np.concatenate(gap_ends), axis=0, return_inverse=True)
    lags = panel.times[ends[:, 1]] - panel.times[ends[:, 0]]
    scales = np.column_stack([_interpolate_scales(row, lags) for row in change_scales])
    is_jump = np.zeros(scales.shape, bool)
    is_jump[gap_indices.ravel(), columns] = True
    is_jump = _add_shared_jumps(panel, ends, scales, is_jump)

    is_count = [isinstance(kind, Count) for kind in encoding.kinds]
    is_total = [isinstance(kind, Cumulative) for kind in encoding.kinds]
    margins = np.where(is_total, 0, np.where(is_count, np.ceil(scales), scales))
    step_scales = change_scales[:, 0]
    step_fractions = np.array([_locate_step(panel, start, end, step_scales) for start, end in ends])
    gaps, jump_columns = np.nonzero(is_jump)
    lengths = ends[gaps, 1] - ends[gaps, 0] - 1
    ranks = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    previous_rows, next_rows = ends[gaps].repeat(lengths, axis=0).T
    return Jumps(
        row=previous_rows + 1 + ranks,
        column=jump_columns.repeat(lengths),
        previous_row=previous_rows,
        next_row=next_rows,
        margin=margins[is_jump].repeat(lengths),
        step_fraction=step_fractions[gaps].repeat(lengths),
    )


def _add_shared_jumps(
    panel: Panel,
    ends: Int[np.ndarray, "gaps 2"],
    scales: Float[np.ndarray, "gaps columns"],
    is_jump: Bool[np.ndarray, "gaps columns"],
) -> Bool[np.ndarray, "gaps columns"]:
    """Extend `is_jump` to the columns that have the same gap, and take part in its jump."""
    sizes = np.abs(panel.values[ends[:, 1]] - panel.values[ends[:, 0]])
    shares_gap = np.array([~panel.observed[start + 1 : end].any(axis=0) for start, end in ends])
    shares_gap &= (sizes > 0) & np.isfinite(scales)
    is_jump = is_jump | (shares_gap & (sizes > _SHARED_JUMP_RATIO * scales))
    # If several columns jump together, and they are half of those lost, the whole row has changed
    # its state. Copying all of it preserves relations between the columns, such as a unit norm.
    jump_counts = is_jump.sum(axis=1, keepdims=True)
    is_row_jump = (jump_counts > 1) & (2 * jump_counts >= shares_gap.sum(axis=1, keepdims=True))
    return is_jump | (shares_gap & is_row_jump)


def _locate_step(
    panel: Panel, start_row: int, end_row: int, step_scales: Float[np.ndarray, "columns"]
) -> float:
    """Return the fraction of a gap's time at which the observed columns step, or NaN if none does.

    A column steps if one change makes up most of its movement, and is a jump. For a column without
    a change scale, such as a pump's state, any change is.
    """
    changes = np.abs(np.diff(panel.values[start_row : end_row + 1], axis=0))
    max_changes = changes.max(axis=0)
    min_sizes = np.where(np.isfinite(step_scales), _JUMP_RATIO * step_scales, 0)
    has_step = (max_changes > min_sizes) & (2 * max_changes > changes.sum(axis=0))
    step_rows = start_row + np.unique(changes[:, has_step].argmax(axis=0))
    if len(step_rows) != 1:
        return np.nan
    start_time, end_time = panel.times[[start_row, end_row]]
    step_time = panel.times[step_rows[0] : step_rows[0] + 2].mean()
    return float((step_time - start_time) / max(end_time - start_time, np.finfo(float).tiny))


def _fit_column(panel: Panel, index: int) -> Float[np.ndarray, "lags"]:
    """Return the quantile of one column's changes in each octave of lags; NaN if there are few."""
    rows = np.flatnonzero(panel.observed[:, index])
    starts = np.arange(len(rows))
    if len(rows) > _MAX_CHANGE_COUNT:
        starts = np.sort(np.random.default_rng(0).integers(len(rows), size=_MAX_CHANGE_COUNT))
    ends = starts + 2 ** np.arange(_OCTAVE_COUNT)[:, None]
    is_within = ends < len(rows)
    start_rows = rows[np.broadcast_to(starts, ends.shape)[is_within]]
    end_rows = rows[ends[is_within]]
    values = panel.values[:, index]
    changes = np.abs(values[end_rows] - values[start_rows])
    # Without the zeros, the scale of an intermittent column is that of its events.
    is_used = (changes > 0) & (panel.subject_of_row[start_rows] == panel.subject_of_row[end_rows])
    lags = np.maximum(panel.times[end_rows] - panel.times[start_rows], 1)
    octaves = np.where(is_used, np.rint(np.log2(lags)), -1)

    scales = np.full(_OCTAVE_COUNT, np.nan)
    for octave in range(min(int(octaves.max(initial=-1)) + 1, _OCTAVE_COUNT)):
        octave_changes = np.sort(changes[octaves == octave])
        if len(octave_changes) >= _MIN_CHANGE_COUNT:
            scales[octave] = octave_changes[int(_CHANGE_QUANTILE * len(octave_changes))]
    return scales


def _interpolate_scales(
    scales: Float[np.ndarray, "lags"], lags: Float[np.ndarray, "gaps"]
) -> Float[np.ndarray, "gaps"]:
    """Return one column's change scale at `lags`. Beyond the last octave it grows linearly."""
    octave_lags = 2.0 ** np.arange(len(scales))
    return np.interp(lags, octave_lags, scales) * np.maximum(lags / octave_lags[-1], 1)


def _find_jump_ends(
    panel: Panel, index: int, scales: Float[np.ndarray, "lags"]
) -> Int[np.ndarray, "gaps 2"]:
    """Return the rows of the observations on both sides of each jump in the column `index`."""
    is_observed = panel.observed[:, index]
    values = panel.values[:, index]
    # From the first observation on, these alternate between the start of a gap and its end.
    edges = np.flatnonzero(is_observed[1:] != is_observed[:-1])
    if not is_observed[0]:
        edges = edges[1:]
    start_rows = edges[:-1:2]
    end_rows = edges[1::2] + 1
    sizes = np.abs(values[end_rows] - values[start_rows])
    # The scale at a lag of 1 is the smallest, so it rejects most gaps at little cost.
    gaps = np.flatnonzero(sizes > _JUMP_RATIO * scales[0])
    if len(gaps) == 0:
        return np.zeros((0, 2), int)

    ends = np.column_stack([start_rows[gaps], end_rows[gaps]])
    sizes = sizes[gaps]
    subjects = panel.find_subjects(ends)
    lags = panel.times[ends[:, 1]] - panel.times[ends[:, 0]]
    is_jump = subjects[:, 0] == subjects[:, 1]
    is_jump &= sizes > _JUMP_RATIO * _interpolate_scales(scales, lags)
    if is_jump.any():
        # A large subject, or a volatile period, changes by far more than the column usually does.
        local_scales = _compute_local_scales(panel, index, ends[is_jump, 0])
        is_jump[is_jump.copy()] = sizes[is_jump] > _JUMP_RATIO * local_scales
    return ends[is_jump]


def _compute_local_scales(
    panel: Panel, index: int, start_rows: Int[np.ndarray, "gaps"]
) -> Float[np.ndarray, "gaps"]:
    """Return the largest of a few changes beside each gap, at the lag of that gap.

    Args:
      panel: The observations.
      index: The column of the gaps.
      start_rows: For each gap, the row of the observation that precedes it.
    """
    rows = np.flatnonzero(panel.observed[:, index])
    positions = np.searchsorted(rows, start_rows)
    subjects = panel.find_subjects(start_rows)
    first_positions = np.searchsorted(rows, panel.offsets[subjects])
    last_positions = np.searchsorted(rows, panel.offsets[subjects + 1]) - 1
    row_lags = rows[positions + 1] - rows[positions]
    lags = panel.times[rows[positions + 1]] - panel.times[rows[positions]]
    shifts = np.arange(_LOCAL_CHANGE_COUNT)[:, None]
    near_positions = np.vstack([positions - shifts, positions + 1 + shifts])
    far_positions = near_positions + np.repeat([-row_lags, row_lags], _LOCAL_CHANGE_COUNT, axis=0)
    near_rows = rows[near_positions.clip(first_positions, last_positions)]
    far_rows = rows[far_positions.clip(first_positions, last_positions)]
    changes = np.abs(panel.values[far_rows, index] - panel.values[near_rows, index])
    # A change over a shorter time than the gap's is extrapolated linearly.
    durations = np.maximum(np.abs(panel.times[far_rows] - panel.times[near_rows]), 1)
    return (changes * np.maximum(lags / durations, 1)).max(axis=0)
