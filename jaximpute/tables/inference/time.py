"""Finds the time columns of a table: those that parse completely and form a plausible index."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.errors import DataError
from jaximpute.messages import format_options
from jaximpute.tables.columns import (
    Columns,
    combine_codes,
    count_duplicates,
    diff_within,
    factorize_column,
    is_constant_within,
)
from jaximpute.tables.limits import SAMPLE_ROWS
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import looks_like_clock, looks_like_dates, parse_times
from jaximpute.tables.parsing.numbers import parse_numbers
from jaximpute.tables.parsing.text import is_blank
from jaximpute.tables.parsing.time_fields import split_column
from jaximpute.tables.thresholds import DOMINANT_FRACTION, MAJORITY, STEP_TOLERANCE, YEAR_RANGE
from jaximpute.tables.time_axis import DAY, TimeAxis, compute_median_step, is_regular

type Codes = Int[np.ndarray, "rows"]
type Names = tuple[str, ...]

# Most columns of observations fail to be a time within this many rows, which saves parsing them.
_PREFIX_ROWS = 16
_MAX_PARTS = len(("year", "month", "day", "hour", "minute", "second"))
_CYCLE_LENGTHS = {"Y q": 4, "Y m": 12, "m Y": 12, "Y V": 52, "Y U": 52, "Y j": 365}


class Counter(NamedTuple):
    """A column that increases by a regular step, and sometimes by more.

    Attributes:
      skips_whole_steps: Whether every larger step is a multiple, as where rows were lost.
    """

    name: str
    skips_whole_steps: bool


def infer_time(
    columns: Columns, names: Sequence[str], series: Codes, options: ParseOptions
) -> Names:
    """Return the time columns among `names`, or nothing if the rows are equally spaced.

    Args:
      columns: The table.
      names: The columns and index levels that have no other role.
      series: A code for each row's subject and variable, as far as they are known.
      options: How the table formats its cells.

    Raises:
      DataError: If several columns could be the time.
    """
    if not len(columns):
        return ()
    if options.time_format:
        return _find_formatted_time(columns, names, options)
    time = _find_dates(columns, names, series)
    if time:
        return time
    names = [name for name in names if name in columns.names or name in columns.named_levels]
    time = _find_numeric_dates(columns, names, series, options)
    if time:
        return time
    counter = find_counter(
        columns, [name for name in names if name in columns.names], series, options
    )
    return (counter.name,) if counter and counter.skips_whole_steps else ()


def find_counter(
    columns: Columns, names: Sequence[str], series: Codes, options: ParseOptions
) -> Counter | None:
    """Find a counter among `names`. One that never skips is omitted, since it changes no fill."""
    prefix_rows = np.flatnonzero(series == series[0])[:_PREFIX_ROWS]
    for name in names if len(names) > 1 else ():
        is_clock = looks_like_clock(columns[name])
        if not is_clock and not _is_monotonic(np.diff(_parse_prefix(columns[name], prefix_rows))):
            continue
        axis = _try_parse([columns[name]], options, series, ("number",))
        steps = diff_within(series, axis.times) if axis else np.zeros(1)
        if not len(steps) or not _is_monotonic(steps) or not is_regular(np.abs(steps)):
            continue
        counts = np.abs(steps) / compute_median_step(np.abs(steps))
        if (np.abs(counts - 1) >= STEP_TOLERANCE).any():
            errors = np.abs(counts / np.maximum(np.rint(counts), 1) - 1)
            return Counter(name, bool((errors < STEP_TOLERANCE).all()))
    return None


def are_years(values: Float[np.ndarray, "rows"]) -> bool:
    """Return whether there are values, and all are integers in `YEAR_RANGE`."""
    is_year = (values >= YEAR_RANGE[0]) & (values <= YEAR_RANGE[1]) & (values % 1 == 0)
    return bool(len(values) and is_year.all())


def parse_numeric_dates(column: pd.Series, options: ParseOptions) -> TimeAxis | None:
    """Parse a column of years, or of dates such as 20240131. Return None if it is neither."""
    prefix = _parse_prefix(column, np.arange(min(len(column), _PREFIX_ROWS)))
    prefix = prefix[~np.isnan(prefix)]
    # The shortest concatenated date has five digits, once an integer has lost its leading zero.
    is_concatenated = (prefix % 1 == 0) & (prefix >= 10_000)
    has_years = are_years(np.floor(prefix)) or are_years(np.round(prefix % 1 * 10_000, 6))
    if not len(prefix) or not (has_years or is_concatenated.all()):
        return None
    axis = _try_parse([column], options)
    if axis is None or axis.kind == "number":
        return axis if axis and are_years(axis.times[~np.isnan(axis.times)]) else None
    # Half of all numbers of six or seven digits would be a valid week or day of the year.
    return axis if set(axis.format) & set("mq") else None


def _find_formatted_time(columns: Columns, names: Sequence[str], options: ParseOptions) -> Names:
    matches = []
    for name in names:
        axis = _try_parse([columns[name].iloc[:SAMPLE_ROWS]], options)
        if axis and not np.isnan(axis.times).all():
            matches.append(name)
    if not matches:
        raise DataError(
            f"No column matches `time_format={options.time_format!r}`. Name the time with `time=`."
        )
    return _get_only_name(matches)


def _find_dates(columns: Columns, names: Sequence[str], series: Codes) -> Names:
    """Find a column of dates that varies, with its time of day if that has its own column."""
    levels = [name for name in names if name in columns.levels]
    levels = [
        name
        for name in levels
        if columns[name].dtype.kind == "m" or looks_like_dates(columns[name])
    ]
    levels = [name for name in levels if _varies_within(series, columns[name])]
    if levels:
        return _get_only_name(levels)
    names = [name for name in names if name not in columns.levels]
    clocks = [name for name in names if looks_like_clock(columns[name])]
    dates = [name for name in names if looks_like_dates(columns[name])]
    # 10.05.20 is a time of day beside any other date.
    dates = [name for name in dates if name not in clocks] or dates
    varying_dates = [name for name in dates if _varies_within(series, columns[name])]
    if not dates or len(varying_dates) > 1:
        return _get_only_name(varying_dates)
    date = (varying_dates or dates)[0]
    clocks = [name for name in clocks if name != date and _varies_within(series, columns[name])]
    is_present = ~is_blank(columns[date])
    if not clocks or not count_duplicates(
        series[is_present], factorize_column(columns[date])[is_present]
    ):
        return tuple(varying_dates)
    # A time of day follows a schedule. Other such text may be a duration that was measured.
    seconds = split_column(columns[clocks[0]], ParseOptions(), is_clock=True).fields[-1].values
    seconds = np.unique(seconds[~np.isnan(seconds)])
    if len(clocks) > 1 or seconds[-1] > DAY or not is_regular(np.diff(seconds)):
        choices = [[date, clock] for clock in clocks] + [[name] for name in varying_dates]
        raise _create_ambiguity_error([date, *clocks], choices)
    return date, clocks[0]


def _find_numeric_dates(
    columns: Columns, names: Sequence[str], series: Codes, options: ParseOptions
) -> Names:
    """Find years, dates such as 20240131, or a year with the columns beside it."""
    candidates = {}
    for index, name in enumerate(names):
        axis = parse_numeric_dates(columns[name], options)
        if axis is None:
            continue
        groups = series
        if name in columns.levels:  # The other levels distinguish the subjects.
            levels = [level for level in columns.levels if level != name]
            groups = combine_codes(
                series,
                columns.group_rows([level for level in levels if not columns[level].is_unique]),
            )
        parts = _find_date_parts(columns, names, index, groups, options)
        if _is_index(columns, axis, groups) and (parts is None or _is_unique(axis, groups)):
            candidates[name,] = axis.times
        elif parts:
            return parts
    others = (columns[name] for name in names if (name,) not in candidates)
    if not candidates or not any(
        np.isfinite(parse_numbers(other, options)[0]).any() for other in others
    ):
        return ()  # A table's only numbers are its observations.
    earliest = min(candidates, key=lambda name: np.nanmin(candidates[name]))
    order = np.argsort(candidates[earliest], kind="stable")
    # The start and the end of each step are the same time.
    if all(
        np.array_equal(np.argsort(times, kind="stable"), order) for times in candidates.values()
    ):
        return earliest
    return _get_only_name([name for (name,) in candidates])


def _find_date_parts(
    columns: Columns, names: Sequence[str], year_index: int, series: Codes, options: ParseOptions
) -> Names | None:
    """Find adjacent columns that make valid, distinct and ordered dates with a column of years."""
    # The year comes first, or after the month, or after the day and the month.
    for start in range(year_index, max(year_index - 3, -1), -1):
        for end in range(max(start + 2, year_index + 1), min(start + _MAX_PARTS, len(names)) + 1):
            parts = [columns[name] for name in names[start:end]]
            blank_counts = [is_blank(part).sum() for part in parts]
            if max(blank_counts) > blank_counts[year_index - start]:
                break
            axis = _try_parse(parts, options, series) if len(parts) < len(columns.names) else None
            # A number before the year is more often an id than a quarter or a week.
            if start < year_index and (axis is None or not set(axis.format) & set("mb")):
                break
            # The first parts alone can be ambiguous although all of them are not.
            if axis and _is_date_sequence(axis, parts[0 if start < year_index else -1], series):
                return tuple(names[start:end])
    return None


def _is_date_sequence(axis: TimeAxis, part: pd.Series, series: Codes) -> bool:
    """Return whether the dates are regular, and `part` subdivides their years."""
    is_dated = ~np.isnan(axis.times)
    steps = diff_within(series[is_dated], axis.times[is_dated])
    if not _is_monotonic(steps) or not is_regular(np.abs(steps)):
        return False
    # A part that always counts from 1 to 10 numbers subjects, not months.
    levels = part[is_dated].value_counts()
    is_short = len(levels) < _CYCLE_LENGTHS.get(axis.format, 0) and levels.min() > 1
    return not is_short or "1" not in levels.index.astype(str)


def _is_unique(axis: TimeAxis, series: Codes) -> bool:
    is_dated = ~np.isnan(axis.times)
    return not count_duplicates(series[is_dated], pd.factorize(axis.times[is_dated])[0])


def _is_index(columns: Columns, axis: TimeAxis, series: Codes) -> bool:
    """Return whether numbers that are valid dates also order the rows, as observations do not."""
    is_dated = ~np.isnan(axis.times)
    times = axis.times[is_dated]
    series = series[is_dated]
    if is_constant_within(series, pd.factorize(times)[0]):
        return False
    if axis.format.startswith("Ymd"):  # Eight digits are not all valid dates by chance.
        return bool(is_dated.mean() >= DOMINANT_FRACTION)
    steps = diff_within(series, times)
    if len(steps) < 2 or not columns.is_blank_row(np.flatnonzero(~is_dated)).all():
        return False
    if _is_monotonic(steps[steps != 0]) and np.mean(steps != 0) >= DOMINANT_FRACTION:
        return True
    order = np.argsort(times)
    steps = diff_within(series[order], times[order])
    return bool(steps.min() > 0 and np.mean(steps < steps.min() * (1 + STEP_TOLERANCE)) >= MAJORITY)


def _varies_within(series: Codes, column: pd.Series) -> bool:
    """Return whether `column` changes within a series, unlike a date of birth or of export."""
    rows = np.flatnonzero(~is_blank(column))
    # The first rows nearly always decide it. A series of one row cannot show a change.
    for selected in (rows[:SAMPLE_ROWS], rows):
        if not is_constant_within(series[selected], factorize_column(column.iloc[selected])):
            return True
    return len(pd.unique(series[rows])) == len(rows)


def _parse_prefix(column: pd.Series, rows: Codes) -> Float[np.ndarray, "rows"]:
    """Parse a few cells approximately, in Python, which starts faster than Arrow."""
    values = np.full(len(rows), np.nan)
    for index, cell in enumerate(column.array[rows].tolist() if column.dtype.kind != "b" else ()):
        with contextlib.suppress(ValueError):
            values[index] = float(str(cell).replace(",", "."))
    return values


def _try_parse(
    parts: Sequence[pd.Series],
    options: ParseOptions,
    series: Codes | None = None,
    preferred_formats: Names = (),
) -> TimeAxis | None:
    options = ParseOptions(decimal=options.decimal, time_format=options.time_format)
    try:
        return parse_times(parts, options, preferred_formats, series=series)
    except DataError:
        return None


def _is_monotonic(steps: Float[np.ndarray, "steps"]) -> bool:
    return bool((steps > 0).all() or (steps < 0).all())


def _get_only_name(names: Sequence[str]) -> Names:
    if len(names) > 1:
        raise _create_ambiguity_error(names, [[name] for name in names])
    return tuple(names)


def _create_ambiguity_error(names: Sequence[str], choices: Sequence[Sequence[str]]) -> DataError:
    advice = " or ".join(format_options(time=choice) for choice in choices)
    return DataError(f"Several columns hold times: {', '.join(names)}. Pass {advice}.")
