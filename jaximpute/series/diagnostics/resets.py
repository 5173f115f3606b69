"""The schedule on which a cumulative column restarts, such as each midnight."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.panel import Panel
from jaximpute.tables.inference.column_statistics import ColumnStatistics
from jaximpute.tables.kinds import is_reset
from jaximpute.tables.thresholds import DOMINANT_FRACTION
from jaximpute.tables.time_axis import TimeAxis

# Two resets give a period, and a third confirms it.
_MIN_RESET_COUNT = 3


class ResetSchedule(NamedTuple):
    """A total in `column` restarts at `origin` and at every multiple of `period` from it.

    Both are in local time or, if the schedule `is_monthly`, in calendar months since 1970.
    """

    column: int
    origin: float
    period: float
    is_monthly: bool

    @classmethod
    def fit(cls, index: int, column: Panel, axis: TimeAxis) -> ResetSchedule | None:
        """Return the schedule of the resets in `column`, or None if they follow none."""
        statistics = ColumnStatistics(column)
        has_reset = is_reset(statistics.before, statistics.after)
        if np.count_nonzero(has_reset) < _MIN_RESET_COUNT:
            return None
        start_rows = statistics.rows[:-1][statistics.has_next]
        end_rows = statistics.rows[1:][statistics.has_next]
        # Only a reset between adjacent rows has a known time.
        reset_rows = end_rows[has_reset & (end_rows - start_rows == 1)]
        for is_monthly in (True, False) if axis.kind == "date" else (False,):
            times = _get_times(axis, is_monthly)
            reset_times = np.unique(times[reset_rows])
            if len(reset_times) < 2:
                continue
            period = np.quantile(np.diff(reset_times), 0.5, method="lower")
            schedule = cls(index, float(reset_times[0]), float(period), is_monthly)
            cycles = schedule._number_cycles(axis)
            is_scheduled = cycles[end_rows] > cycles[start_rows]
            # Across a gap, the total may have passed its earlier value again.
            is_expected = is_scheduled & (end_rows - start_rows == 1) & (statistics.before > 0)
            explains_resets = is_scheduled[has_reset].mean() >= DOMINANT_FRACTION
            if explains_resets and has_reset[is_expected].mean() >= DOMINANT_FRACTION:
                return schedule
        return None

    def find_reset_rows(self, column: Panel, axis: TimeAxis) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the rows whose gap contains a scheduled reset."""
        cycles = self._number_cycles(axis)
        previous_rows, next_rows = (side[:, 0] for side in column.neighbours)
        subjects = column.subject_of_row
        start_rows = np.where(previous_rows >= 0, previous_rows, column.offsets[subjects])
        end_rows = np.where(next_rows >= 0, next_rows, column.offsets[subjects + 1] - 1)
        return cycles[end_rows] > cycles[start_rows]

    def _number_cycles(self, axis: TimeAxis) -> Float[np.ndarray, "rows"]:
        """Return the number of scheduled resets from `origin` to each row."""
        return (_get_times(axis, self.is_monthly) - self.origin) // self.period


def _get_times(axis: TimeAxis, in_months: bool) -> Float[np.ndarray, "rows"]:
    """Return the local times, or their calendar months since 1970."""
    if not in_months:
        return axis.local_times
    return axis.local_times.astype("datetime64[s]").astype("datetime64[M]").astype(float)
