"""Splits a time column of any dtype into the numeric fields that a date format interprets."""

from __future__ import annotations

import calendar
import collections
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import time_zones
from jaximpute.tables.parsing.numbers import is_missing_token, is_number, parse_numbers
from jaximpute.tables.parsing.text import TEXT, extract_groups, factorize_texts, match_pattern
from jaximpute.tables.parsing.time_formats import Field
from jaximpute.tables.time_axis import HOUR, to_seconds

MONTH_NAMES = tuple(month.name.title() for month in calendar.Month)
WEEKDAY_NAMES = tuple(day.name.title() for day in calendar.Day)

# 13:30, 48:00:00.5, 18.00.00 or 1 PM.
CLOCK = r"(?:\d+:\d\d(?::\d\d(?:[.,]\d+)?)?|\d\d?\.\d\d\.\d\d)(?: ?[ap]m)?|\d\d? ?[ap]m"
OFFSET = r" ?(?:Z|UTC|GMT|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?)"
# A zone's name in brackets or as an abbreviation. It is not parsed, since many are ambiguous.
_ZONE_NAME = r"(?: ?[\[(].*[\])]| [a-z]{3,5})?"
_TIME_OF_DAY = rf"(?P<clock>{CLOCK})(?P<offset>{OFFSET})?{_ZONE_NAME}"
TIMESTAMP = rf"(?P<date>.*?)(?:(?:^|:|,? at |[ T_,]+){_TIME_OF_DAY})?"
CLOCK_PARTS = (
    r"(?P<hour>\d+)(?:[:.](?P<minute>\d\d))?(?:[:.](?P<second>\d\d(?:[.,]\d+)?))?"
    r"(?P<half> ?[ap]m)?"
)
# A number, with a marker such as the Q of 2024Q1 or an ordinal suffix; or a word.
DATE_TOKEN = re.compile(
    r"(?P<marker>(?<![a-z])[qwmt])?(?P<digits>\d+)(?:st|nd|rd|th)?|(?P<word>[a-z]+)", re.IGNORECASE
)

# Such dates mean the same in any mixture of formats: they name the month or begin with the year.
_SELF_DESCRIBING_DATE = r"|\d{4}\D(0?\d|1[0-2])\D\d\d?|.*[a-z]{3}.*\d{4}"
# One decimal number among signs is a quantity, such as 1180.5 €, and not a year and a month.
_QUANTITY = re.compile(r"[^\da-z]*\d+[.,]\d+[^\da-z]*", re.IGNORECASE)
_MARKER_DIRECTIVES = {"q": "q", "w": "VU", "m": "m"}
_UNMARKED_DIRECTIVES = "YynqmVUudjHMS"
_MONTHS = {
    name[:length].lower(): number
    for number, name in enumerate(MONTH_NAMES, start=1)
    for length in (3, 4, 9)
}
_WEEKDAYS = {name[:length].lower() for name in WEEKDAY_NAMES for length in (3, 4, 5, 9)}


class _Token(NamedTuple):
    value: float
    directives: str
    digit_count: int


class ColumnFields(NamedTuple):
    """The fields of one column, in which a cell that does not match most others is NaN.

    Attributes:
      is_blank: The cells that hold no time.
      offsets: The UTC offset of each cell, NaN if it has none. None if no cell has one.
    """

    fields: list[Field]
    is_blank: Bool[np.ndarray, "rows"]
    offsets: Float[np.ndarray, "rows"] | None = None
    zone: Any = None


def split_column(column: pd.Series, options: ParseOptions, is_clock: bool = False) -> ColumnFields:
    """Split `column` into fields. `is_clock` says that 10.05.20 is a time of day, not a date."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind in "Mm":
        times = to_seconds(column)
        zone = time_zones.get_zone(column)
        offsets = None if zone is None else time_zones.compute_offsets(times, zone)
        local_times = times if offsets is None else times + offsets
        field = Field(local_times, "D" if column.dtype.kind == "M" else "T")
        return ColumnFields([field], np.isnan(times), offsets, zone)
    if column.dtype.kind in "iuf":
        values = parse_numbers(column, ParseOptions())[0]
        return ColumnFields([Field(values)], np.isnan(values))
    codes, texts = factorize_texts(column)
    is_blank = is_missing_token(texts, options)
    samples = texts[~is_blank].head(9)
    if 2 * sum(map(is_number, samples)) >= len(samples):
        values = parse_numbers(texts, ParseOptions(decimal=options.decimal))[0]
        return ColumnFields([Field(values[codes])], is_blank[codes])
    groups = extract_groups(texts.mask(is_blank, ""), TIMESTAMP)
    # Without a date before it, 10.05.20 is a date, unless that is impossible.
    is_dotted = match_pattern(texts, r"\d\d?\.\d\d\.\d\d")
    if not is_clock and not match_pattern(texts[is_dotted], r".*\.00\..*").any():
        groups["date"] = groups["date"].mask(is_dotted, texts)
        groups["clock"] = groups["clock"].mask(is_dotted, "")
    fields = _split_dates(groups["date"])
    has_clock = (groups["clock"] != "").to_numpy(bool)
    if has_clock.any() and 2 * has_clock.sum() >= (~is_blank).sum() and not _has_dates(groups):
        fields = [Field(np.where(has_clock, _parse_clocks(groups["clock"]), np.nan), "T")]
    elif has_clock.any():
        fields.append(Field(_parse_clocks(groups["clock"]), "T"))
    offsets = parse_offsets(groups["offset"])
    return ColumnFields(
        [field._replace(values=field.values[codes]) for field in fields],
        is_blank[codes],
        None if offsets is None else offsets[codes],
    )


def parse_offsets(texts: pd.Series) -> Float[np.ndarray, "texts"] | None:
    """Parse UTC offsets as seconds. An empty text is NaN, and None means that all are empty."""
    codes, distinct = factorize_texts(texts)
    if (distinct == "").all():
        return None
    parts = extract_groups(distinct, r"[a-z]*(?P<sign>[-+]?)(?P<hour>\d?\d?):?(?P<minute>\d?\d?)")
    seconds = _to_float(parts["hour"]) * HOUR + _to_float(parts["minute"]) * 60
    seconds = np.where(parts["sign"] == "-", -seconds, seconds)
    return np.where(distinct == "", np.nan, seconds)[codes]


def is_weekday(word: str) -> bool:
    """Return whether `word` is the name of a weekday, or its abbreviation."""
    return word.lower() in _WEEKDAYS


def _has_dates(groups: dict[str, pd.Series]) -> bool:
    return bool(((groups["date"] != "") & (groups["clock"] != "")).any())


def _to_float(texts: pd.Series) -> Float[np.ndarray, "texts"]:
    return ("0" + texts.str.replace(",", ".", regex=False)).astype(float).to_numpy()


def _parse_clocks(texts: pd.Series) -> Float[np.ndarray, "texts"]:
    """Parse times of day or durations as seconds. An empty text is midnight."""
    codes, distinct = factorize_texts(texts)
    parts = extract_groups(distinct, CLOCK_PARTS)
    hours = _to_float(parts["hour"])
    half = parts["half"].str.strip().str.lower().to_numpy(str)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm"))
    return (hours * HOUR + _to_float(parts["minute"]) * 60 + _to_float(parts["second"]))[codes]


def _split_dates(texts: pd.Series) -> list[Field]:
    """Tokenize each distinct date, and keep those whose tokens have the commonest types."""
    codes, distinct = factorize_texts(texts)
    tokenized = [_tokenize_date(text) for text in distinct.tolist()]
    signatures = [tuple(token.directives for token in tokens) for tokens in tokenized]
    counts = collections.Counter(filter(None, signatures))
    if len(counts) > 1 and match_pattern(distinct, _SELF_DESCRIBING_DATE).all():
        dates = pd.to_datetime(distinct, format="mixed", errors="coerce")
        return [Field(to_seconds(dates)[codes], "D")]
    signature = max(counts, key=counts.__getitem__, default=())
    rows = [row for row, other in enumerate(signatures) if other == signature]
    fields = []
    for index, directives in enumerate(signature):
        values = np.full(len(distinct), np.nan)
        values[rows] = [tokenized[row][index].value for row in rows]
        digit_counts = {tokenized[row][index].digit_count for row in rows}
        if directives == _UNMARKED_DIRECTIVES:
            directives = _select_directives(digit_counts, len(signature))
        fields.append(Field(values[codes], directives))
    return fields


def _select_directives(digit_counts: set[int], token_count: int) -> str:
    """Return the directives that an unmarked number in a cell can have, by its digits.

    Otherwise an invalid date would be valid in another format: 2020-13-01 as day 13, hour 1.
    """
    excluded = ""
    if 1 in digit_counts:  # A year has two digits or four, unlike a part of the version 1.2.3.
        excluded += "y"
    if digit_counts != {1}:
        excluded += "q"
    if 3 not in digit_counts:
        excluded += "j"
    if token_count > 2:
        excluded += "VU"
    return "".join(letter for letter in _UNMARKED_DIRECTIVES if letter not in excluded)


def _tokenize_date(text: str) -> list[_Token]:
    """Return the numbers and month names of `text`, or nothing if it has any other word."""
    if _QUANTITY.fullmatch(text):
        return []
    tokens = []
    for match in DATE_TOKEN.finditer(text):
        word = (match["word"] or "").lower()
        if match["digits"]:
            marker = (match["marker"] or "").lower()
            directives = _MARKER_DIRECTIVES.get(marker, _UNMARKED_DIRECTIVES)
            tokens.append(_Token(float(match["digits"]), directives, len(match["digits"])))
        elif word in _MONTHS:
            tokens.append(_Token(_MONTHS[word], "b", 0))
        elif not is_weekday(word):
            return []
    return tokens


def as_text(column: pd.Series) -> pd.Series:
    """Convert a column to stripped text, with whole numbers as integers."""
    if column.dtype.kind == "f":
        is_whole = (column.dropna() % 1 == 0).all()
        column = column.map(("{:.0f}" if is_whole else "{:.2f}").format, na_action="ignore")
    return column.astype(TEXT).fillna("").str.strip()
