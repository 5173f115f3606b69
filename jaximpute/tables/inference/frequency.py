"""Infers the step between rows, and the calendar on which they recur."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError
from jaximpute.tables.grid import Grid, get_calendar_days, to_slots
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.schema import Schema
from jaximpute.tables.thresholds import (
    DOMINANT_FRACTION,
    JITTER,
    MAX_STEP_RATIOS,
    MIN_CLOSURES,
    MIN_NIGHT_SECONDS,
    SPARSE_FRACTION,
    STEP_TOLERANCE,
)
from jaximpute.tables.time_axis import (
    DAY,
    MONTH,
    WEEK,
    YEAR,
    compute_median_step,
    is_regular,
    to_timestamps,
)

type Times = Float[np.ndarray, "steps"]

# Saturday and Sunday, since 1970 began on a Thursday.
_WEEKEND = [2, 3]


def infer_frequency(schema: Schema, row_index: RowIndex) -> Schema:
    """Return `schema` with the time format, step, cycles and grid of these rows."""
    axis = row_index.time_axis
    step, has_regular_step = _measure_step(row_index)
    grid = Grid(step)
    periods = []
    if axis.kind == "date":
        # A cycle needs four rows, and must repeat. It is compared with the number of rows, so
        # that one wrong timestamp does not make a short table span years.
        row_count = np.diff(row_index.offsets).max()
        periods = [
            cycle / step for cycle in (DAY, WEEK, YEAR) if 3.5 < cycle / step <= row_count / 2.5
        ]
        if has_regular_step:
            has_next = row_index.has_next
            grid = _infer_grid(
                axis.local_times[has_next], axis.local_times[np.roll(has_next, 1)], step
            )
    return dataclasses.replace(
        schema,
        time_kind=axis.kind,
        time_formats=(axis.format,) if axis.format and axis.is_format_certain else (),
        wraps_at_midnight=axis.wraps_at_midnight,
        step=step,
        is_regular=has_regular_step,
        periods=tuple(periods[:2]),
        grid=grid,
    )


def check_frequency(schema: Schema, row_index: RowIndex) -> None:
    """Raise `DataError` if the kind of time or the step differs from that of `schema`."""
    kind = row_index.time_axis.kind
    if kind != schema.time_kind:
        raise DataError(
            f"The model was fitted on times that are {schema.time_kind}s, but these are {kind}s."
        )
    if not schema.time or np.count_nonzero(row_index.intervals) < 3:
        return
    step, has_regular_step = _measure_step(row_index)
    max_ratio = MAX_STEP_RATIOS[0 if has_regular_step and schema.is_regular else 1]
    if not 1 / max_ratio < step / schema.step < max_ratio:
        raise DataError(
            f"The model was fitted on rows {_format_step(schema.step, kind)} apart, but these are "
            f"{_format_step(step, kind)} apart. Fit a new one."
        )


def is_scheduled(
    schema: Schema, row_index: RowIndex, absent_counts: Int[np.ndarray, "rows"]
) -> bool:
    """Return whether an absent timestamp is a lost row, unlike one between a clinic's visits."""
    has_next = row_index.has_next
    if len(row_index.subjects) > 1 and np.mean(absent_counts[has_next] == 0) < DOMINANT_FRACTION:
        return False
    steps = schema.grid.compute_steps(row_index.time_axis)[has_next]
    tolerance = STEP_TOLERANCE / 2 if schema.grid.months else JITTER
    return bool(np.mean(np.abs(steps - np.round(steps)) <= tolerance) >= DOMINANT_FRACTION)


def _format_step(step: float, kind: str) -> str:
    return f"{step:g}" if kind == "number" else str(pd.Timedelta(seconds=step))


def _measure_step(row_index: RowIndex) -> tuple[float, bool]:
    """Return the median step, without jitter about whole minutes, and whether it is regular."""
    intervals = row_index.intervals
    step = compute_median_step(intervals)
    whole_minutes = round(step / 60) * 60.0
    if row_index.time_axis.kind != "number" and abs(whole_minutes / step - 1) < JITTER / 2:
        step = whole_minutes
    return step, is_regular(intervals)


def _infer_grid(starts: Times, ends: Times, step: float) -> Grid:
    """Infer the grid from the local times at the start and end of each interval."""
    if step < WEEK / 2:
        # Mondays, Wednesdays and Fridays are not every second day, but every day that is open.
        closed_intervals = _find_closed_intervals(starts, ends, min(step, DAY))
        return Grid(min(step, DAY) if closed_intervals else step, 0, closed_intervals)
    day_counts = np.round((ends - starts) / DAY)
    is_multiple = day_counts % round(step / DAY) == 0
    months = round(step / MONTH)
    if months and abs(step / MONTH - months) <= STEP_TOLERANCE:
        first = to_timestamps(starts).dt
        second = to_timestamps(ends).dt
        is_same_day = (first.day == second.day) | (first.is_month_end & second.is_month_end)
        # Four weeks are a fixed interval, although they are nearly a month.
        is_fixed = (
            is_multiple.mean() >= DOMINANT_FRACTION and is_multiple.mean() > is_same_day.mean()
        )
        return Grid(step, 0 if is_fixed else months)
    if is_multiple.all():
        return Grid(step)
    # The step restarts each month (the 1st, 11th and 21st) or year (16-day satellite composites).
    times = np.append(starts, ends)
    for merge_month_ends in (False, True):
        days = np.unique(get_calendar_days(times, "day", merge_month_ends))
        if len(days) == round(MONTH / step):
            return Grid(DAY, calendar_field="day", calendar_days=tuple(days.tolist()))
    days = get_calendar_days(times, "day_of_year", False)
    yearly_days = range((days[0] - 1) % round(step / DAY) + 1, 366, round(step / DAY))
    if np.isin(days, yearly_days).all():
        return Grid(DAY, calendar_field="day_of_year", calendar_days=tuple(yearly_days))
    return Grid(step)


def _find_closed_intervals(
    starts: Times, ends: Times, step: float
) -> tuple[tuple[float, float], ...]:
    """Find the weekdays and the hours of the day that the series always skips."""
    is_long = ends - starts >= MIN_NIGHT_SECONDS + step / 2
    if step < 1 or DAY % step or not is_long.any():
        return ()
    gaps = np.unique(np.column_stack([starts[is_long], ends[is_long]]), axis=0)
    times = np.unique(np.append(starts, ends))
    dates = np.unique(to_slots(times, DAY))
    is_closed_day = _is_closed(to_slots(gaps, DAY), dates, 7, MIN_CLOSURES)
    # Two consecutive days are less likely to be skipped by chance than one.
    is_closed_day[_WEEKEND] |= _is_closed(to_slots(gaps, DAY), dates, 7, MIN_CLOSURES - 1)[
        _WEEKEND
    ].all()
    slot_count = round(DAY / step)
    is_closed_slot = _is_closed(
        to_slots(gaps, step), to_slots(times, step), slot_count, MIN_CLOSURES
    )
    is_closed = (is_closed_day[:, None] | is_closed_slot).ravel()
    if is_closed.all():
        return ()
    edges = np.flatnonzero(np.diff(is_closed, prepend=False, append=False)) * step
    return tuple((float(start), float(end)) for start, end in edges.reshape(-1, 2))


def _is_closed(
    gaps: Int[np.ndarray, "gaps 2"], slots: Int[np.ndarray, "rows"], size: int, min_count: int
) -> Bool[np.ndarray, "size"]:
    """Return a mask of the slots of a cycle that `min_count` gaps cross, and few rows occupy."""
    first = (gaps[:, 0] + 1) % size
    last = first + (gaps[:, 1] - gaps[:, 0] - 1).clip(0, size)
    changes = np.bincount(first, minlength=2 * size) - np.bincount(last, minlength=2 * size)
    crossing_counts = changes.cumsum().reshape(2, size).sum(0)
    row_counts = np.bincount(slots % size, minlength=size)
    return (crossing_counts >= min_count) & (row_counts <= SPARSE_FRACTION * crossing_counts)
