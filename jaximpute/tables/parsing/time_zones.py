"""Conversion between local time and UTC, across changes of daylight saving time."""

from __future__ import annotations

import collections
import datetime
import zoneinfo
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError, OptionError
from jaximpute.tables.parsing.text import describe_cells
from jaximpute.tables.time_axis import DAY, TimeAxis, is_descending, to_seconds, to_timestamps

type Times = Float[np.ndarray, "rows"]

# One zone for each set of local times at which most of the world's clocks change.
_REFERENCE_ZONES = (
    *("Europe/Berlin", "Europe/London", "Europe/Athens"),
    *("America/New_York", "Australia/Sydney", "Pacific/Auckland"),
)
_PROBE_COUNT = 50


def get_zone(column: pd.Series) -> Any:
    """Return the zone of a column of timestamps, or None."""
    return getattr(getattr(column.dtype, "pyarrow_dtype", column.dtype), "tz", None)


def compute_offsets(times: Times, zone: Any) -> Times:
    """Return the UTC offset of `zone` at each time, in seconds."""
    timestamps = to_timestamps(times)
    local = timestamps.dt.tz_localize("UTC").dt.tz_convert(zone).dt.tz_localize(None)
    return to_seconds(local - timestamps)


def to_utc(local_times: Times, zone: Any, ambiguous: Any, nonexistent: Any = "NaT") -> Times:
    """Convert wall-clock times to UTC. The last two arguments are those of `tz_localize`."""
    timestamps = to_timestamps(local_times)
    return to_seconds(timestamps.dt.tz_localize(zone, ambiguous=ambiguous, nonexistent=nonexistent))


def is_in_transition(local_times: Times, is_repeated: bool) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the times that some common zone repeats or, otherwise, skips."""
    options = ("NaT", "shift_forward") if is_repeated else (np.ones(len(local_times), bool), "NaT")
    times = np.stack([to_utc(local_times, zone, *options) for zone in _REFERENCE_ZONES])
    return np.logical_or.reduce(np.isnan(times))


def localize(
    axis: TimeAxis, zone_name: str, column: pd.Series, series: Int[np.ndarray, "rows"]
) -> TimeAxis:
    """Interpret the times that have no offset in a zone.

    The two passes through a repeated hour are in the order of the rows of each of the `series`.
    """
    try:
        zone = zoneinfo.ZoneInfo(str(zone_name))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise OptionError(
            f"{zone_name!r} is not a time zone. Give a name such as Europe/Berlin or UTC."
        ) from None
    if axis.kind != "date":
        raise OptionError(
            f"`time_zone=` would have no effect: the times in {column.name!r} are not dates."
        )
    stated_offsets = np.full(len(series), np.nan) if axis.offsets is None else axis.offsets
    is_naive = np.isnan(stated_offsets) & ~np.isnan(axis.times)
    if axis.offsets is None and (axis.times[is_naive] % DAY == 0).all():
        return axis  # A date without a time of day is the same in every zone.
    rows = pd.DataFrame({"series": series, "time": axis.times})
    is_second_pass = rows.duplicated(keep="last" if is_descending(series, axis.times) else "first")
    times = np.where(is_naive, to_utc(axis.times, zone, ~is_second_pass.to_numpy()), axis.times)
    is_skipped = is_naive & np.isnan(times)
    if is_skipped.any():
        raise DataError(
            f"{describe_cells(column, is_skipped)} never happened in {zone_name}, where the "
            "clocks went forward. If the logger ignores daylight saving time, omit `time_zone=`."
        )
    offsets = compute_offsets(times, zone)
    if (np.abs(stated_offsets - offsets) > 0).any():  # The table's offsets take precedence.
        return axis._replace(times=times, offsets=np.where(is_naive, offsets, stated_offsets))
    return axis._replace(times=times, offsets=offsets, zone=zone)


def infer_zone(axis: TimeAxis) -> Any:
    """Return the zone of sorted times or else one with their offsets, to date a change in a gap."""
    if axis.zone is not None or axis.offsets is None:
        return axis.zone
    changes = np.flatnonzero(np.diff(axis.offsets))[:_PROBE_COUNT]
    if not len(changes):
        return None
    rows = np.concatenate([changes, changes + 1, [0, -1]])
    gap_times = np.linspace(axis.times[changes[0]], axis.times[changes[0] + 1], _PROBE_COUNT)
    zones_by_transition = collections.defaultdict(list)
    for zone in map(zoneinfo.ZoneInfo, sorted(zoneinfo.available_timezones())):
        if all(_get_offset(axis.times[row], zone) == axis.offsets[row] for row in rows):
            zones_by_transition[tuple(_get_offset(time, zone) for time in gap_times)].append(zone)
    for zone, *_ in sorted(zones_by_transition.values(), key=len, reverse=True):
        if (compute_offsets(axis.times, zone) == axis.offsets).all():
            return zone
    return None


def _get_offset(time: float, zone: zoneinfo.ZoneInfo) -> float:
    offset = datetime.datetime.fromtimestamp(time, zone).utcoffset()
    return offset.total_seconds() if offset else 0.0
