"""Decides whether the headers of a table are times."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaximpute.errors import DataError
from jaximpute.messages import format_options
from jaximpute.tables.columns import Columns
from jaximpute.tables.inference.holdout import is_significantly_lower, predict_from_neighbors
from jaximpute.tables.inference.time import parse_numeric_dates
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import looks_like_dates
from jaximpute.tables.parsing.numbers import parse_numbers
from jaximpute.tables.parsing.text import TEXT, match_pattern
from jaximpute.tables.parsing.time_fields import CLOCK, MONTH_NAMES, split_column
from jaximpute.tables.thresholds import MIN_DISTINCT_VALUES, SUBJECT_ERROR_RATIO

# The time that each header stands for.
type Headers = dict[str, str]

_NUMBER = r"-?\d+(\.\d+)?"
_MONTH = "|".join(f"{name[:3]}(t|{name[3:]})?\\.?" for name in MONTH_NAMES)
_YEAR_IN_NAME = re.compile(r"(?<!\d)(1[89]|20)\d\d(?!\d)")
_NUMBERED_PART = r"(q|m|month|h[ehr]?|hour)?[ _]?\d\d?"
_PARTS_PER_YEAR = (4, 12)
_PARTS_PER_DAY = (24, 48, 96)
_SAMPLE_SIZE = 200


def find_time_headers(names: Sequence[str], has_row_time: bool = False) -> Headers:
    """Return the headers that are times, in a table where time is known to run across.

    With `has_row_time`, numbers such as 1 to 24 are the parts of each row's day or year.

    Raises:
      DataError: If there are none, or if they belong to several quantities.
    """
    numbered_parts = _find_numbered_parts(names) if has_row_time else {}
    if numbered_parts:
        return numbered_parts
    headers = (
        _find_dates(names)
        or _find_time_parts(names)
        or _find_years_in_names(names)
        or _match_names(names, _NUMBER)
    )
    if not headers:
        raise DataError(
            "Time should run across this table, but none of its headers is a date or a number."
        )
    stems = dict.fromkeys(map(_remove_year, headers))
    has_stems = all(time != name.strip() for name, time in headers.items())
    if len(set(headers.values())) < len(headers) or (has_stems and len(stems) > 1):
        raise DataError(
            f"Time runs across the headers of several quantities: {', '.join(stems)}. Fill each "
            "in a table of its own or, if time runs down, pass `time=False`."
        )
    return headers


def find_row_time(columns: Columns, time: Sequence[str], options: ParseOptions) -> tuple[str, ...]:
    """Return `time` if the headers subdivide it, as hours do a date and months a year."""
    if len(time) != 1 or _find_dates(columns.names):
        return ()
    is_year = _is_year_column(columns[time[0]], options)
    if len(_match_names(columns.names, _MONTH if is_year else CLOCK)) > 1:
        return tuple(time)
    # Stations can be numbered 1 to 24 too, so the held-out errors decide.
    parts = _find_numbered_parts(columns.names)
    if parts and (len(parts) in _PARTS_PER_YEAR) == is_year:
        across_errors, down_errors = _compute_errors(
            columns, dict(zip(parts, parts, strict=True)), options
        )
        if is_significantly_lower(across_errors, down_errors):
            return tuple(time)
    return ()


def is_time_across(columns: Columns, time: Sequence[str], options: ParseOptions) -> bool:
    """Return whether the headers are times, given the `time` columns that were found.

    Raises:
      DataError: If the headers are dates, but a column or the held-out errors contradict that.
    """
    names = columns.names
    if find_row_time(columns, time, options):
        return True
    if not time and (_count_from_event(names) or _find_time_parts(names)):
        return True
    dates = _find_dates(names)
    headers = dates or _find_years_in_names(names)
    time = [name for name in time if name not in headers]
    if len(headers) < 2 or (time and not dates):
        return False
    across_errors, down_errors = _compute_errors(columns, headers, options)
    if not dates:  # A year within a name can be the number of an instrument.
        return bool(np.nansum(across_errors < down_errors) > np.nansum(across_errors > down_errors))
    are_numbers = all(name.strip().isdigit() for name in headers)
    is_smooth_across = is_significantly_lower(across_errors, down_errors, SUBJECT_ERROR_RATIO)
    if time and are_numbers and looks_like_dates(columns[time[0]]) and not is_smooth_across:
        return False  # The headers number stations.
    if time:
        reason = f"so does the column {time[0]!r}"
    elif is_significantly_lower(down_errors, across_errors, SUBJECT_ERROR_RATIO):
        reason = "the readings are far smoother down the columns"
    else:
        return True
    first, *_, last = headers
    raise DataError(
        f"The headers {first} to {last} look like times, but {reason}. Pass `time='across'` if "
        f"each row is a subject, or {format_options(time=time or False)} if time runs down."
    )


def _is_year_column(column: pd.Series, options: ParseOptions) -> bool:
    axis = parse_numeric_dates(column, options)
    return axis is not None and axis.kind == "number"


def _match_names(names: Sequence[str], pattern: str) -> Headers:
    is_match = match_pattern(pd.Series(names, dtype=TEXT).str.strip(), pattern)
    return {name: name.strip() for name, matches in zip(names, is_match, strict=True) if matches}


def _find_time_parts(names: Sequence[str]) -> Headers:
    """Find headers that are months or times of day."""
    headers = _match_names(names, _MONTH) or _match_names(names, CLOCK)
    # A person can be called Jan, April or May.
    return headers if len(headers) >= MIN_DISTINCT_VALUES else {}


def _find_numbered_parts(names: Sequence[str]) -> Headers:
    """Find headers that number all the quarters or months of a year, or the steps of a day."""
    parts = list(_match_names(names, _NUMBERED_PART))
    numbers = [int(re.sub(r"\D", "", name)) for name in parts]
    count = len(parts)
    if numbers not in (list(range(count)), list(range(1, count + 1))):
        return {}
    if count in _PARTS_PER_YEAR:
        return dict(zip(parts, MONTH_NAMES[:: 12 // count], strict=True))
    if count in _PARTS_PER_DAY:
        minutes = range(0, 24 * 60, 24 * 60 // count)
        return {
            name: f"{minute // 60}:{minute % 60:02}"
            for name, minute in zip(parts, minutes, strict=True)
        }
    return {}


def _find_dates(names: Sequence[str]) -> Headers:
    """Find headers that are dates in text, or numbers that are all years or all dates."""
    numbers = _match_names(names, _NUMBER)
    others = pd.Series([name for name in names if name not in numbers], dtype=TEXT)
    others = others[match_pattern(others, r".*\d\d.*")]
    if looks_like_dates(others):
        is_date = ~np.isnan(split_column(others, ParseOptions()).fields[0].values)
        return {name: name.strip() for name in others[is_date]}
    if numbers and parse_numeric_dates(pd.Series(numbers, dtype=TEXT), ParseOptions()):
        return numbers
    return {}


def _find_years_in_names(names: Sequence[str]) -> Headers:
    """Find headers such as ``pop_2005`` that differ from another only in the year."""
    matches = {name: _YEAR_IN_NAME.search(name) for name in names if not name.isdigit()}
    years = {name: match[0] for name, match in matches.items() if match}
    # Among v1 to v2099, the last three hundred are not years.
    numbered = {re.sub(r"\d+", "0", name) for name in names if name not in years}
    years = {
        name: year for name, year in years.items() if re.sub(r"\d+", "0", name) not in numbered
    }
    stems = pd.Series([_remove_year(name) for name in years], list(years), dtype=object)
    return {name: years[name] for name in stems.index[stems.duplicated(keep=False)]}


def _remove_year(name: str) -> str:
    return _YEAR_IN_NAME.sub("YYYY", name)


def _count_from_event(names: Sequence[str]) -> bool:
    """Return whether the headers are equal steps through 0. Station numbers are not negative."""
    values = np.sort([float(text) for text in _match_names(names, _NUMBER).values()])
    if len(values) < MIN_DISTINCT_VALUES:
        return False
    return bool(values[0] < 0 < values[-1] and np.ptp(np.diff(values)) == 0)


def _compute_errors(
    columns: Columns, headers: Headers, options: ParseOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Return the held-out errors of interpolation along the rows, and down the columns."""
    names = sorted(headers, key=lambda name: _remove_year(name) if headers[name] != name else "")
    samples = [columns[name].iloc[:_SAMPLE_SIZE] for name in names[:_SAMPLE_SIZE]]
    table = np.column_stack([parse_numbers(sample, options)[0] for sample in samples])
    rows, positions = (indices.ravel() for indices in np.indices(table.shape))
    values = table.ravel()
    across = predict_from_neighbors(rows, positions, values)
    down = predict_from_neighbors(positions, rows, values)
    return np.abs(across - values), np.abs(down - values)
