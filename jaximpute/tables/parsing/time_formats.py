"""The table of date formats, and conversion between their fields and seconds since 1970.

A format is a sequence of fields, separated by spaces. Each field is a column, or a part of a cell
between separators. A field of several letters is a number whose digits are concatenated.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaximpute.tables.thresholds import FORMAT_SPAN_RATIO, YEAR_RANGE
from jaximpute.tables.time_axis import DAY, HOUR, WEEK, to_seconds, to_timestamps

type Values = Float[np.ndarray, "rows"]


class Directive(NamedTuple):
    """One letter of a format: its meaning, its number of digits and its range."""

    name: str
    width: int
    minimum: float
    maximum: float


DIRECTIVES = {
    "Y": Directive("year", 4, 0, 9999),
    "y": Directive("year", 2, 0, 99),
    "n": Directive("next year", 2, 0, 99),
    "q": Directive("quarter", 1, 1, 4),
    "m": Directive("month", 2, 1, 12),
    "b": Directive("month", 2, 1, 12),
    "V": Directive("ISO week", 2, 1, 53),
    "U": Directive("epidemiological week", 2, 1, 53),
    "u": Directive("weekday", 1, 1, 7),
    "d": Directive("day", 2, 1, 31),
    "j": Directive("day of the year", 3, 1, 367),
    "H": Directive("hour", 2, 0, 24),
    "M": Directive("minute", 2, 0, 59),
    "S": Directive("second", 2, 0, 60),
    "D": Directive("date", 0, -np.inf, np.inf),
    "T": Directive("time of day", 0, 0, np.inf),
}

# Of formats that fit equally well, the first is chosen. `b` is a month's name, `D` a typed date
# and `T` a time such as 13:30.
_DAY_FORMATS = (
    *("D", "Y m d", "d m Y", "m d Y", "d m y", "m d y", "y m d"),
    *("Y b d", "d b Y", "b d Y", "d b y", "b d y", "Y j", "Y V u", "Ymd", "ymd", "Yj"),
)
_PERIOD_FORMATS = (
    *("Y m", "m Y", "Y b", "b Y", "b y", "y b", "Y q", "q Y", "Y V", "Y U", "Y n"),
    *("V Y", "Ym", "Y.m", "m.Y", "YV", "YU"),
)
# Many counters are valid in these too, so they apply only where they are denser than the numbers.
COUNTER_FORMATS = ("ym", "Y.q")
_OTHER_FORMATS = ("YmdH", "YmdHM", "YmdHMS", "b d", "d b", "b")
_CLOCK_FORMATS = ("", "T", "H", "H M", "H M S", "HM", "HM S", "HMS")
FORMATS = (
    *(f"{period} {clock}".strip() for period in _PERIOD_FORMATS for clock in ("", "T")),
    *(f"{day} {clock}".strip() for day in _DAY_FORMATS for clock in _CLOCK_FORMATS),
    *_OTHER_FORMATS,
    *COUNTER_FORMATS,
)

_FRACTIONAL_DIRECTIVES = "jHSDT"
_SECONDS_PER_UNIT = {"j": DAY, "u": DAY, "H": HOUR, "M": 60, "S": 1, "T": 1}
# The first day of a week, counted from Thursday, on which 1970 began.
_WEEK_STARTS = {"V": 4, "U": 3}
# A leap year, for formats that have none.
_DEFAULT_YEAR = 2000
_POSIX_FIRST_YEAR = 1969


class Field(NamedTuple):
    """The values of one field, NaN where blank, and the directives that its text permits."""

    values: Values
    directives: str = "YynqmVUudjHMS"


def find_formats(fields: Sequence[Field]) -> Iterator[str]:
    """Yield the formats whose number and types of fields match `fields`."""
    for time_format in FORMATS:
        tokens = time_format.split()
        if len(tokens) == len(fields) and all(map(_is_compatible, tokens, fields)):
            yield time_format


def describe_format(time_format: str) -> str:
    """List the parts of a format in words, such as "year, ISO week"."""
    return ", ".join(DIRECTIVES[letter].name for letter in time_format if letter in DIRECTIVES)


def count_decimals(token: str) -> int:
    """Return the number of digits after the point in a field such as ``Y.m``."""
    return sum(DIRECTIVES[letter].width for letter in token.partition(".")[2])


def join_fields(fields: Sequence[Field], time_format: str) -> Values:
    """Return seconds since 1970, with NaN where the fields are not a valid date."""
    parts: dict[str, Values] = {}
    for token, field in zip(time_format.split(), fields, strict=True):
        parts |= _split_digits(field.values, token)
    is_valid = np.logical_and.reduce([_is_in_range(*part) for part in parts.items()])
    if not is_valid.any():
        return np.full(len(is_valid), np.nan)
    valid_row = is_valid.argmax()
    parts = {
        letter: np.where(is_valid, values, values[valid_row]) for letter, values in parts.items()
    }
    times = parts["D"] if "D" in parts else _join_date(parts)
    for letter in parts.keys() & _SECONDS_PER_UNIT.keys():
        times = times + (parts[letter] - DIRECTIVES[letter].minimum) * _SECONDS_PER_UNIT[letter]
    return np.where(is_valid, times, np.nan)


def split_times(times: Values, time_format: str, midnight_is_24: bool = False) -> list[Values]:
    """Return the values of each field of `time_format`: the inverse of `join_fields`."""
    days = (np.ceil(times / DAY) - 1 if midnight_is_24 else np.floor(times / DAY)) * DAY
    seconds = np.round(times - days, 6)
    dates = to_timestamps(days).dt
    last_letter = time_format[-1]
    parts = {
        "D": days,
        "Y": dates.year,
        "q": dates.quarter,
        "m": dates.month,
        "b": dates.month,
        "u": dates.day_of_week + 1,
        "d": dates.day,
        "j": dates.day_of_year + (seconds / DAY if last_letter == "j" else 0),
        "H": seconds / HOUR if last_letter == "H" else seconds // HOUR,
        "M": seconds % HOUR // 60,
        "S": seconds % 60,
        "T": seconds,
    }
    for letter in _WEEK_STARTS.keys() & set(time_format):
        # A week belongs to the year of its fourth day.
        fourth_days = to_timestamps(_floor_to_week(days, letter) + 3 * DAY).dt
        parts["Y"] = fourth_days.year
        parts[letter] = (fourth_days.day_of_year + 6) // 7
    parts["y"] = parts["Y"] % 100
    parts["n"] = (parts["Y"] + 1) % 100
    return [_join_digits(parts, token) for token in time_format.split()]


def _is_compatible(token: str, field: Field) -> bool:
    if len(token) == 1:
        return token in field.directives
    # Concatenated digits must be more than the last letter alone could be.
    return "m" in field.directives and ("." in token or bool((field.values >= 100).any()))


def _split_digits(values: Values, token: str) -> dict[str, Values]:
    """Split a field such as ``Ymd`` or ``Y.m`` into the value of each letter."""
    if len(token) == 1:
        return {token: values}
    if "." in token:
        values = np.round(values * 10 ** count_decimals(token), 6)
    values = np.where(values % 1 == 0, values, np.nan)
    letters = token.replace(".", "")
    parts = {}
    for letter in letters[:0:-1]:
        values, parts[letter] = np.divmod(values, 10 ** DIRECTIVES[letter].width)
    parts[letters[0]] = values
    if "Y" in parts:
        is_plausible = (parts["Y"] >= YEAR_RANGE[0]) & (parts["Y"] <= YEAR_RANGE[1])
        parts["Y"] = np.where(is_plausible, parts["Y"], np.nan)
    return parts


def _join_digits(parts: dict[str, Values], token: str) -> Values:
    values = np.zeros(len(parts["D"]))
    for letter in token.replace(".", ""):
        values = values * 10 ** DIRECTIVES[letter].width + np.asarray(parts[letter], float)
    values = values / 10 ** count_decimals(token)
    # Rounding multiplies by a million, which would change an integer of 14 digits.
    return np.where(values % 1 == 0, values, np.round(values, 6))


def _is_in_range(letter: str, values: Values) -> Bool[np.ndarray, "rows"]:
    directive = DIRECTIVES[letter]
    is_valid = (values >= directive.minimum) & (values <= directive.maximum)
    if letter == "Y" and not (values >= 1000).any():
        return np.zeros(len(values), bool)
    return is_valid if letter in _FRACTIONAL_DIRECTIVES else is_valid & (values % 1 == 0)


def _join_date(parts: dict[str, Values]) -> Values:
    """Return the start of the day, week, month or year that `parts` give."""
    ones = np.ones(len(next(iter(parts.values()))))
    year = _add_century(parts.get("Y", parts.get("y", _DEFAULT_YEAR * ones)))
    month = 3 * parts["q"] - 2 if "q" in parts else parts.get("m", parts.get("b", ones))
    times = _parse_dates(year, month, parts.get("d", ones))
    if "n" in parts:
        times[parts["n"] != (year + 1) % 100] = np.nan
    for letter in _WEEK_STARTS.keys() & parts.keys():
        # Week 1 contains 4 January.
        times = _floor_to_week(times + 3 * DAY, letter) + (parts[letter] - 1) * WEEK
        times[times + 3 * DAY >= _parse_dates(year + 1, ones, ones)] = np.nan
    return times


def _add_century(years: Values) -> Values:
    """Complete years of two digits as POSIX does, unless that would split a series of years."""
    short_years = np.unique(years[years < 100])
    if not len(short_years):
        return years
    first_year = _POSIX_FIRST_YEAR
    # The interval before each year on a circle of 100. The series starts after the longest one.
    intervals = np.diff(short_years, prepend=short_years[-1] - 100)
    posix_index = np.searchsorted(short_years, first_year % 100) % len(short_years)
    if intervals.max() > FORMAT_SPAN_RATIO * intervals[posix_index]:
        first_year = 1900 + short_years[intervals.argmax()]
    return np.where(years < 100, first_year + (years - first_year) % 100, years)


def _parse_dates(year: Values, month: Values, day: Values) -> Values:
    codes, dates = pd.factorize((year * 10_000 + month * 100 + day).astype(np.int64))
    texts = pd.Series(dates).astype(str)
    texts = texts.where(texts.str.len() == len("YYYYMMDD"))
    return to_seconds(pd.to_datetime(texts, format="%Y%m%d", errors="coerce"))[codes]


def _floor_to_week(times: Values, letter: str) -> Values:
    return times - (times - _WEEK_STARTS[letter] * DAY) % WEEK
