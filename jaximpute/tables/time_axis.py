"""Times as floating-point numbers, and statistics of the steps between them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.tables.columns import diff_within
from jaximpute.tables.thresholds import STEP_TOLERANCE

HOUR = 3_600.0
DAY = 24 * HOUR
WEEK = 7 * DAY
YEAR = 365.2425 * DAY
MONTH = YEAR / 12
EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")


class TimeAxis(NamedTuple):
    """The time of each row, NaN if it is blank.

    Attributes:
      times: Seconds for a date (since 1970 in UTC) or a duration. A number is unchanged.
      kind: ``"date"``, ``"duration"`` or ``"number"``.
      format: The format that parsed the times: a row of `time_formats`, or the user's.
      is_format_certain: False if another format gave the same relative times.
      wraps_at_midnight: Whether the cells are times of day, to which whole days were added.
      offsets: The seconds by which local time is ahead of UTC, if they are known.
      zone: The time zone, if it is known.
    """

    times: Float[np.ndarray, "rows"]
    kind: str
    format: str = ""
    is_format_certain: bool = True
    wraps_at_midnight: bool = False
    offsets: Float[np.ndarray, "rows"] | None = None
    zone: Any = None

    @property
    def local_times(self) -> Float[np.ndarray, "rows"]:
        """The wall-clock times."""
        return self.times if self.offsets is None else self.times + self.offsets

    def take(self, rows: Int[np.ndarray, "selected"]) -> TimeAxis:
        """Return the axis of these rows."""
        offsets = None if self.offsets is None else self.offsets[rows]
        return self._replace(times=self.times[rows], offsets=offsets)

    def to_plot_units(self, times: Float[np.ndarray, "count"]) -> np.ndarray:
        """Convert dates to `datetime64` and durations to hours."""
        if self.kind == "date":
            return (times * 1e3).astype("datetime64[ms]")
        return times / HOUR if self.kind == "duration" else times


def to_seconds(column: pd.Series) -> Float[np.ndarray, "rows"]:
    """Convert durations to seconds, and timestamps to seconds since 1970."""
    if column.dtype.kind == "M":
        column = pd.to_datetime(column, utc=True) - EPOCH
    return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan, copy=True)


def to_timestamps(seconds: Float[np.ndarray, "rows"]) -> pd.Series:
    """Convert seconds since 1970 to naive timestamps, to the microsecond."""
    is_finite = np.isfinite(seconds)
    microseconds = np.round(np.where(is_finite, seconds, 0) * 1e6).astype(np.int64)
    return pd.Series(microseconds.astype("datetime64[us]")).where(is_finite)


def compute_median_step(steps: Float[np.ndarray, "steps"]) -> float:
    """Return the lower median of the positive steps, or 1 if there are none."""
    positive = steps[steps > 0]
    return float(np.quantile(positive, 0.5, method="lower")) if len(positive) else 1.0


def is_regular(steps: Float[np.ndarray, "steps"]) -> bool:
    """Return whether most positive steps equal their median."""
    ratios = steps[steps > 0] / compute_median_step(steps)
    return bool(2 * np.count_nonzero(np.abs(ratios - 1) < STEP_TOLERANCE) > len(ratios))


def is_descending(groups: Int[np.ndarray, "rows"], times: Float[np.ndarray, "rows"]) -> bool:
    """Return whether most rows are earlier than the previous row of their group."""
    steps = diff_within(groups, times)
    return bool((steps < 0).sum() > (steps > 0).sum())
