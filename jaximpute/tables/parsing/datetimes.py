"""Parses time columns under the one format of `time_formats` that fits them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError, OptionError
from jaximpute.tables.columns import diff_within
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import time_zones
from jaximpute.tables.parsing.labels import has_labels
from jaximpute.tables.parsing.numbers import is_missing_token, is_number
from jaximpute.tables.parsing.text import (
    describe_cell,
    describe_cells,
    extract_groups,
    is_text,
    match_pattern,
    to_arrow_strings,
)
from jaximpute.tables.parsing.time_fields import (
    CLOCK,
    OFFSET,
    as_text,
    parse_offsets,
    split_column,
)
from jaximpute.tables.parsing.time_formats import (
    COUNTER_FORMATS,
    Field,
    describe_format,
    find_formats,
    join_fields,
)
from jaximpute.tables.thresholds import FORMAT_SPAN_RATIO
from jaximpute.tables.time_axis import DAY, TimeAxis, is_descending, to_seconds

# The pseudo-format of a plain number.
NUMBER = "number"

_SAMPLE_CELLS = 200
_CLOCK_REGEX = re.compile(f"(?:{CLOCK})(?:{OFFSET})?", re.IGNORECASE)
# A date in text has two numbers with a separator, or a letter and a number.
_DATE_HINT = re.compile(r"\d\D+\d|\d\W*[a-z]{3}|[a-z]{3}\W*\d", re.IGNORECASE)
_DATE_ORDERS = {"d m y": "dmy", "d m Y": "dmy", "m d y": "mdy", "m d Y": "mdy", "y m d": "ymd"}

type Times = Float[np.ndarray, "rows"]


class _Candidate(NamedTuple):
    """The times under one format, and how many of their smallest step they span."""

    format: str
    times: Times
    step_count: float


def parse_times(
    columns: Sequence[pd.Series],
    options: ParseOptions,
    preferred_formats: Collection[str] = (),
    wraps_at_midnight: bool = True,
    series: Int[np.ndarray, "rows"] | None = None,
) -> TimeAxis:
    """Parse one time column, or several that together make a time.

    Args:
      columns: The time columns.
      options: The user's `time_format`, `date_order` and `time_zone`.
      preferred_formats: Formats, or their date parts, that take precedence if they are valid.
        They make a few later rows mean what they would in the fitted table.
      wraps_at_midnight: Whether a time of day that decreases has passed midnight.
      series: A code for each row. The order of rows has a meaning only within one series.

    Raises:
      DataError: If a cell is not a time, or two formats are plausible and give different times.
    """
    first = columns[0]
    if series is None:
        series = np.zeros(len(first), np.int64)
    if options.time_format and first.dtype.kind not in "Mm":
        axis = _parse_with_format(columns, options)
    else:
        axis = _parse_iso(columns) or _parse_fields(columns, options, preferred_formats)
    if len(columns) == 1 and first.dtype.kind in "iuM":
        _check_precision(first, axis.times)
    is_time_of_day = axis.kind == "duration" and not (axis.times > DAY).any()
    if wraps_at_midnight and is_time_of_day and first.dtype.kind != "m":
        axis = axis._replace(times=_unwrap_midnight(axis.times, series), wraps_at_midnight=True)
    if options.time_zone is not None:
        axis = time_zones.localize(axis, options.time_zone, first, series)
    return axis if axis.offsets is None else axis._replace(offsets=np.nan_to_num(axis.offsets))


def get_date_order(time_format: str) -> str | None:
    """Return the `date_order` that selects `time_format`, if its fields can be confused."""
    return _DATE_ORDERS.get(time_format[: len("d m y")])


def looks_like_dates(column: pd.Series) -> bool:
    """Return whether `column` has a date dtype, or is text of which most is dates in one format."""
    if column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype):
        return True
    texts = [text for text in _sample_texts(column) if not is_number(text)]
    if not any(map(_DATE_HINT.search, texts)):
        return False
    sample = split_column(pd.Series(_sample_texts(column), dtype=object), ParseOptions())
    candidates = [
        _create_candidate(time_format, join_fields(sample.fields, time_format))
        for time_format in find_formats(sample.fields)
    ]
    if not candidates:
        return False
    best = min(
        candidates, key=lambda candidate: (np.isnan(candidate.times).sum(), candidate.step_count)
    )
    is_mostly_valid = 2 * np.isfinite(best.times).sum() > (~sample.is_blank).sum()
    return bool(is_mostly_valid) and bool(set(best.format) & set("YyD"))


def looks_like_clock(column: pd.Series) -> bool:
    """Return whether most of `column` is times of day, or durations such as 48:00."""
    texts = _sample_texts(column)
    match_count = sum(bool(_CLOCK_REGEX.fullmatch(text)) for text in texts)
    if not match_count:
        return False
    return 2 * match_count > (~is_missing_token(pd.Series(texts), ParseOptions())).sum()


def find_clock_column(columns: Sequence[pd.Series]) -> int | None:
    """Return the index of the time of day among several columns. 10.05.20 can be either part."""
    indices = [index for index, column in enumerate(columns) if looks_like_clock(column)]
    if len(columns) == 1 or not indices:
        return None
    return min(reversed(indices), key=lambda index: looks_like_dates(columns[index]))


def _sample_texts(column: pd.Series) -> list[str]:
    """Return the distinct texts of evenly spaced cells. Python starts faster than Arrow."""
    if not has_labels(column):
        return []
    cells = np.asarray(column.array[:: max(1, len(column) // _SAMPLE_CELLS)], object)
    return list(dict.fromkeys(str(cell).strip() for cell in cells))


def _parse_with_format(columns: Sequence[pd.Series], options: ParseOptions) -> TimeAxis:
    assert options.time_format
    texts = _join_columns(columns)
    try:
        parsed = pd.to_datetime(texts, format=options.time_format, errors="coerce", utc=True)
    except ValueError as error:
        raise OptionError(f"`time_format={options.time_format!r}` is invalid: {error}") from None
    times = to_seconds(parsed)
    is_invalid = np.isnan(times) & ~is_missing_token(texts, options)
    if is_invalid.any():
        raise DataError(
            f"{describe_cells(texts, is_invalid)} does not match "
            f"`time_format={options.time_format!r}`."
        )
    return TimeAxis(times, "date", offsets=_parse_trailing_offsets(texts))


def _parse_iso(columns: Sequence[pd.Series]) -> TimeAxis | None:
    """Parse a column that is entirely ISO 8601 with Arrow, which is far faster than the table."""
    if len(columns) > 1 or not is_text(columns[0]):
        return None
    if match_pattern(columns[0].iloc[:_SAMPLE_CELLS], r"[-\d]{10}[ T]\d\d").any():
        return None  # An hour without minutes is written back as a field, not as a time of day.
    texts = to_arrow_strings(columns[0])
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            arrow_type = pa.timestamp("us", zone)
            texts[:_SAMPLE_CELLS].cast(arrow_type)  # A cast that fails in every row is slow.
            times = texts.cast(arrow_type).cast(pa.int64()).to_numpy(False) / 1e6
            offsets = _parse_trailing_offsets(columns[0]) if zone else None
            if texts.null_count < len(texts):
                return TimeAxis(times, "date", "Y m d T", offsets=offsets)
    return None


def _parse_trailing_offsets(texts: pd.Series) -> Times | None:
    endings = pd.Series(pc.utf8_slice_codeunits(to_arrow_strings(texts), -12), dtype=texts.dtype)
    codes, distinct = pd.factorize(endings)
    offsets = extract_groups(pd.Series(distinct), rf".*(?:[:.]\d+|[ap]m)(?P<offset>{OFFSET})")
    seconds = parse_offsets(offsets["offset"])
    return None if seconds is None else seconds[codes]


def _parse_fields(
    columns: Sequence[pd.Series], options: ParseOptions, preferred_formats: Collection[str]
) -> TimeAxis:
    clock_index = find_clock_column(columns)
    splits = [
        split_column(column, options, is_clock=index == clock_index)
        for index, column in enumerate(columns)
    ]
    fields = [field for split in splits for field in split.fields]
    fields.sort(key=lambda field: field.directives == "T")
    is_present = ~np.logical_or.reduce([split.is_blank for split in splits])
    candidates = _list_candidates(fields, columns[0], options, is_present)
    is_complete = [np.isfinite(candidate.times[is_present]).all() for candidate in candidates]
    valid = [
        candidate for candidate, is_valid in zip(candidates, is_complete, strict=True) if is_valid
    ]
    if not valid:
        raise _create_invalid_error(columns, candidates, is_present)
    chosen, is_certain = _select_candidate(valid, preferred_formats, columns[0])
    kind = {NUMBER: "number", "T": "duration"}.get(chosen.format, "date")
    axis = TimeAxis(chosen.times, kind, chosen.format, is_certain)
    for split in splits:
        if split.offsets is not None and kind == "date":
            times = chosen.times - np.nan_to_num(split.offsets)
            axis = axis._replace(times=times, offsets=split.offsets, zone=split.zone)
    return axis


def _list_candidates(
    fields: Sequence[Field], column: pd.Series, options: ParseOptions, is_present: np.ndarray
) -> list[_Candidate]:
    """Evaluate every format that matches the types of `fields` and `options.date_order`."""
    formats = list(find_formats(fields))
    if options.date_order:
        formats = [
            pattern for pattern in formats if get_date_order(pattern) in (None, options.date_order)
        ]
    elif is_text(column) and match_pattern(column[is_present].head(1), r"\s*\d\d?\..*").any():
        # No locale writes the month first with dots.
        formats = [pattern for pattern in formats if get_date_order(pattern) != "mdy"]
    candidates = [_create_candidate(pattern, join_fields(fields, pattern)) for pattern in formats]
    if len(fields) == 1 and fields[0].directives == "T":
        candidates.append(_Candidate("T", fields[0].values, 0))
    elif len(fields) == 1 and "m" in fields[0].directives:
        max_count = _create_candidate(NUMBER, fields[0].values).step_count / FORMAT_SPAN_RATIO
        candidates = [
            candidate
            for candidate in candidates
            if candidate.format not in COUNTER_FORMATS or candidate.step_count < max_count
        ]
        candidates.append(_Candidate(NUMBER, fields[0].values, np.inf))
    return candidates


def _create_candidate(time_format: str, times: Times) -> _Candidate:
    steps = np.diff(np.sort(pd.unique(times[np.isfinite(times)])))
    step_count = np.round(steps / steps.min()).sum() if len(steps) else 0
    return _Candidate(time_format, times, step_count)


def _select_candidate(
    candidates: list[_Candidate], preferred_formats: Collection[str], column: pd.Series
) -> tuple[_Candidate, bool]:
    """Return the densest candidate, and whether no other is as dense.

    A wrong format scatters the rows: days that are read as years span three decades.
    """
    preferred = [
        candidate
        for candidate in candidates
        if any(f"{candidate.format} ".startswith(f"{prefix} ") for prefix in preferred_formats)
    ]
    pool = preferred or candidates
    min_count = min(candidate.step_count for candidate in pool)
    plausible = [
        candidate for candidate in pool if candidate.step_count <= FORMAT_SPAN_RATIO * min_count
    ]
    # Among orders of the same fields, days are more likely than one date in each year.
    orders = [
        candidate
        for candidate in plausible
        if sorted(candidate.format) == sorted(plausible[0].format)
    ]
    chosen = min(orders, key=lambda candidate: np.nan_to_num(_compute_span(candidate.times)))
    example = describe_cell(column, int(np.isfinite(chosen.times).argmax()))
    for rival in candidates:
        if np.array_equal(rival.times, chosen.times, equal_nan=True):
            continue
        date_orders = {get_date_order(chosen.format), get_date_order(rival.format)}
        is_rejected = (
            all(rival is not candidate for candidate in pool) and rival.step_count >= min_count
        )
        if date_orders == {"dmy", "mdy"} and not is_rejected:
            raise DataError(
                f"{example} may be day first or month first. Say which: `date_order='dmy'` or "
                "`date_order='mdy'`."
            )
    # Other fields are not rivals: a month and a day always make a day of the year and an hour.
    for rival in orders:
        if not _is_proportional(chosen, rival):
            option = "date_order" if get_date_order(chosen.format) else "time_format"
            raise DataError(
                f"{example} may be ({describe_format(chosen.format)}) or "
                f"({describe_format(rival.format)}). Say which with `{option}=`."
            )
    return chosen, len(plausible) == 1


def _compute_span(times: Times) -> float:
    return np.fmax.reduce(times, initial=np.nan) - np.fmin.reduce(times, initial=np.nan)


def _is_proportional(first: _Candidate, second: _Candidate) -> bool:
    """Return whether the rows are the same number of steps apart, which gives the same fills."""
    if first is second or not first.step_count or not np.isfinite(first.step_count):
        return True
    positions = [
        (candidate.times - np.nanmin(candidate.times)) / _compute_span(candidate.times)
        for candidate in (first, second)
    ]
    return bool(np.nanmax(np.abs(positions[0] - positions[1])) * first.step_count < 0.5)


def _join_columns(columns: Sequence[pd.Series]) -> pd.Series:
    texts = [as_text(column) for column in columns]
    joined = (
        texts[0].str.cat([text.array for text in texts[1:]], sep=" ") if texts[1:] else texts[0]
    )
    return joined.str.strip().rename(" ".join(str(column.name) for column in columns))


def _create_invalid_error(
    columns: Sequence[pd.Series], candidates: list[_Candidate], is_present: Bool[np.ndarray, "rows"]
) -> DataError:
    cells = _join_columns(columns) if len(columns) > 1 else columns[0]
    best = max(candidates, key=lambda candidate: np.isfinite(candidate.times).sum(), default=None)
    if best is None or np.isnan(best.times).all():
        return DataError(
            f"{describe_cell(cells, int(is_present.argmax()))} is not a date, a duration or a "
            "number. Several time columns go from the largest part to the smallest. For another "
            "format, pass `time_format=`."
        )
    return DataError(
        f"{describe_cells(cells, is_present & ~np.isfinite(best.times))} cannot be read as a time "
        "like the others. Correct it, or pass `time_format=`."
    )


def _check_precision(column: pd.Series, times: Times) -> None:
    order = np.argsort(times, kind="stable")
    ties = np.flatnonzero(np.diff(times[order]) == 0)
    if (column.array[order[ties]] != column.array[order[ties + 1]]).any():
        raise DataError(
            f"Column {column.name!r} has distinct times that are equal in float64. Subtract its "
            "minimum."
        )


def _unwrap_midnight(times: Times, series: Int[np.ndarray, "rows"]) -> Times:
    """Add a day to times of day at each midnight that they pass."""
    rows = np.flatnonzero(~np.isnan(times))
    if is_descending(series, times):
        rows = rows[::-1]
    steps = diff_within(series[rows], times[rows])
    if not (steps < 0).any():
        return times
    distinct = np.unique(times[rows])
    intervals = np.diff(distinct)
    is_unique = not pd.DataFrame({"series": series[rows], "time": times[rows]}).duplicated().any()
    if is_unique and intervals.max() > DAY / 2:
        # The rows, in any order, cover one night: its start follows the longest interval.
        return np.where(times <= distinct[intervals.argmax()], times + DAY, times)
    if ((steps < 0) & (steps >= -DAY / 2)).any():
        return times  # The rows are unordered, so they cannot distinguish the days.
    is_new_day = pd.Series(times[rows]).groupby(series[rows]).diff() < 0
    unwrapped = times.copy()
    unwrapped[rows] += DAY * is_new_day.groupby(series[rows]).cumsum().to_numpy()
    return unwrapped
