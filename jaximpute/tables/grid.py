"""The timestamps at which a regular series has rows, and those that a table lacks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.tables.parsing import time_zones
from jaximpute.tables.thresholds import JITTER, MAJORITY
from jaximpute.tables.time_axis import DAY, MONTH, WEEK, TimeAxis, to_seconds, to_timestamps

type Times = Float[np.ndarray, "rows"]
type Indices = Int[np.ndarray, "rows"]


class Grid(NamedTuple):
    """A fixed step, a number of months, or certain days of each month or year.

    The methods take times that are sorted within each subject.

    Attributes:
      step: The interval between slots. It is a day if whole days are closed or listed.
      months: The step in calendar months, or 0 for a fixed interval.
      closed_intervals: The parts of the week without rows, in seconds from Thursday 00:00.
      calendar_field: ``"day"`` or ``"day_of_year"``, if rows occur only on `calendar_days`.
      calendar_days: The values of that field. Day 31 is the last day of any month.
    """

    step: float
    months: int = 0
    closed_intervals: tuple[tuple[float, float], ...] = ()
    calendar_field: str | None = None
    calendar_days: tuple[int, ...] = ()

    def compute_steps(self, axis: TimeAxis) -> Float[np.ndarray, "rows"]:
        """Return the number of slots from each row to the next, including closed ones."""
        times = axis.local_times if self._uses_wall_clock(axis) else axis.times
        return np.diff(times, append=times[-1]) / (self.months * MONTH or self.step)

    def count_absent_rows(self, axis: TimeAxis, has_next: Bool[np.ndarray, "rows"]) -> Indices:
        """Count the open slots between each row and the next row of its subject."""
        counts = np.maximum(np.round(self.compute_steps(axis)) - 1, 0).astype(np.int64)
        if self.closed_intervals or self.calendar_field:
            slots = _OpenSlots.create(self, axis)
            first = to_slots(axis.local_times, self.step) + 1
            counts = slots.count_before(first + counts) - slots.count_before(first)
        return np.where(has_next, counts, 0)

    def insert_times(self, axis: TimeAxis, parents: Indices, ranks: Indices) -> TimeAxis:
        """Return the times that are `ranks` open slots after the rows `parents`."""
        result = axis.take(parents)
        is_new = ranks > 0
        start = result.take(np.flatnonzero(is_new))
        steps = ranks[is_new]
        if self.closed_intervals or self.calendar_field:
            slots = _OpenSlots.create(self, axis)
            start_slots = to_slots(start.local_times, self.step)
            steps = slots.select(slots.count_before(start_slots + 1) + steps - 1) - start_slots
        if self.months:
            local_times = _add_months(start.local_times, steps * self.months, axis.local_times)
        else:
            local_times = start.local_times + steps * self.step
        times = start.times + (local_times - start.local_times)
        zone = time_zones.infer_zone(axis) if is_new.any() else None
        if zone is not None and result.offsets is not None:
            if self._uses_wall_clock(axis):
                is_first_pass = np.ones(len(times), bool)
                times = time_zones.to_utc(local_times, zone, is_first_pass, "shift_forward")
            result.offsets[is_new] = time_zones.compute_offsets(times, zone)
        result.times[is_new] = times
        return result

    def _uses_wall_clock(self, axis: TimeAxis) -> bool:
        """Return whether rows keep their local time, not their interval, when clocks change."""
        if axis.offsets is None:
            return False
        unit = min(self.step, DAY)
        local_count = (np.round(np.diff(axis.local_times)) % unit == 0).sum()
        utc_count = (np.round(np.diff(axis.times)) % unit == 0).sum()
        return bool(local_count > utc_count or (local_count == utc_count and self.step >= DAY))


class _OpenSlots(NamedTuple):
    """A mask of the open slots that repeats from `origin` on.

    Slots are counted and not listed, since one wrong timestamp can span billions of them.
    """

    is_open: Bool[np.ndarray, "slots"]
    origin: int

    @classmethod
    def create(cls, grid: Grid, axis: TimeAxis) -> _OpenSlots:
        if grid.calendar_field:
            days = to_slots(axis.local_times, DAY)
            all_days = np.arange(days.min(), days.max() + 2)
            values = get_calendar_days(
                all_days * DAY, grid.calendar_field, 31 in grid.calendar_days
            )
            return cls(np.isin(values, grid.calendar_days), days.min())
        starts = np.arange(round(WEEK / grid.step)) * grid.step
        return cls(np.searchsorted(np.ravel(grid.closed_intervals), starts, "right") % 2 == 0, 0)

    def count_before(self, slots: Indices) -> Indices:
        counts = np.append(0, self.is_open.cumsum())
        cycles, offsets = np.divmod(slots - self.origin, len(self.is_open))
        return cycles * counts[-1] + counts[offsets]

    def select(self, ranks: Indices) -> Indices:
        cycles, offsets = np.divmod(ranks, max(self.is_open.sum(), 1))
        return self.origin + cycles * len(self.is_open) + np.flatnonzero(self.is_open)[offsets]


def to_slots(local_times: Times, step: float) -> Indices:
    """Return the index of the step since 1970 that contains each time."""
    return np.floor(local_times / step + (JITTER if step < DAY else 0)).astype(np.int64)


def get_calendar_days(local_times: Times, field: str, merge_month_ends: bool) -> Indices:
    """Return the day of the month or year. `merge_month_ends` makes each last day the 31st."""
    dates = to_timestamps(local_times).dt
    days = getattr(dates, field).to_numpy()
    return np.where(dates.is_month_end, 31, days) if field == "day" and merge_month_ends else days


def _add_months(local_times: Times, months: Indices, existing_times: Times) -> Times:
    """Add months. `existing_times` show if 28 February stands for the 30th or for a month's end."""
    dates = to_timestamps(existing_times).dt
    usual_day = 31 if dates.is_month_end.mean() > MAJORITY else int(dates.day.mode().max())
    results = []
    for timestamp, count in zip(to_timestamps(local_times), months.tolist(), strict=True):
        day = max(timestamp.day, usual_day) if timestamp.is_month_end else timestamp.day
        results.append(timestamp + pd.DateOffset(months=count, day=day))
    return to_seconds(pd.Series(results, dtype="datetime64[us]"))
