"""Formats new times in the dtypes and the text format of a table's time columns."""

from __future__ import annotations

import datetime
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import find_clock_column
from jaximpute.tables.parsing.labels import has_labels
from jaximpute.tables.parsing.number_writing import format_numbers
from jaximpute.tables.parsing.text import TEXT, extract_groups, factorize_texts, match_pattern
from jaximpute.tables.parsing.time_fields import (
    CLOCK_PARTS,
    DATE_TOKEN,
    MONTH_NAMES,
    TIMESTAMP,
    WEEKDAY_NAMES,
    is_weekday,
    split_column,
)
from jaximpute.tables.parsing.time_formats import count_decimals, split_times
from jaximpute.tables.parsing.time_zones import get_zone
from jaximpute.tables.time_axis import DAY, HOUR, TimeAxis, to_timestamps

type Values = Float[np.ndarray, "rows"]

_ORDINAL_SUFFIXES = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}


def format_times(
    templates: Sequence[pd.Series], axis: TimeAxis, options: ParseOptions
) -> list[pd.Series]:
    """Return the cells that `parse_times` would parse as `axis`.

    Args:
      templates: The table's time columns, whose dtypes and formats the results have.
      axis: The new times, with the format that was inferred from `templates`.
      options: Those with which `templates` were parsed.
    """
    if options.time_format and not axis.format:
        return _format_with_strftime(templates, axis, options.time_format)
    if axis.kind == "number":
        return [_format_numbers(templates[0], axis.times, options)]
    if axis.kind == "duration":
        seconds = axis.times % DAY if axis.wraps_at_midnight else axis.times
        return [_format_column(templates[0], {"T": seconds}, axis, options)]
    if len(templates) == 1:
        tokens = axis.format.split() or ["D"]
        if "D" in tokens:
            return [_format_column(templates[0], {"D": axis.local_times}, axis, options)]
        fields = dict(zip(tokens, split_times(axis.local_times, axis.format), strict=True))
        return [_format_column(templates[0], fields, axis, options)]
    # Each column takes as many fields as it has. The time of day is always the last field.
    clock_index = find_clock_column(templates)
    tokens = [token for token in axis.format.split() if token != "T"]
    column_tokens: list[list[str]] = []
    midnight_is_24 = False
    for index, template in enumerate(templates):
        column_tokens.append([])
        for field in split_column(template, options, is_clock=index == clock_index).fields:
            token = "T" if field.directives == "T" else tokens.pop(0)
            column_tokens[-1].append(token)
            midnight_is_24 |= {"H": 24, "HM": 2400, "T": DAY}.get(token) in field.values
    values = split_times(axis.local_times, axis.format, midnight_is_24)
    fields = dict(zip(axis.format.split(), values, strict=True))
    return [
        _format_column(template, {token: fields[token] for token in own_tokens}, axis, options)
        for template, own_tokens in zip(templates, column_tokens, strict=True)
    ]


def _format_with_strftime(
    templates: Sequence[pd.Series], axis: TimeAxis, time_format: str
) -> list[pd.Series]:
    timestamps = _to_aware_timestamps(axis.local_times, axis.offsets)
    if "%" not in time_format:  # pandas' "mixed" and "ISO8601".
        time_format = "%Y-%m-%d %H:%M:%S%z"
    formats = time_format.rsplit(" ", len(templates) - 1)
    columns = []
    for template, column_format in zip(templates, formats, strict=True):
        texts = pd.Series([timestamp.strftime(column_format) for timestamp in timestamps])
        columns.append(
            _cast(pd.to_numeric(texts) if template.dtype.kind in "iuf" else texts, template)
        )
    return columns


def _to_aware_timestamps(local_times: Values, offsets: Values | None) -> pd.Series:
    timestamps = to_timestamps(local_times)
    if offsets is None:
        return timestamps.astype(object)
    zones = (datetime.timezone(datetime.timedelta(seconds=offset)) for offset in offsets)
    return pd.Series(map(pd.Timestamp.tz_localize, timestamps, zones), dtype=object)


def _format_column(
    template: pd.Series, fields: dict[str, Values], axis: TimeAxis, options: ParseOptions
) -> pd.Series:
    """Return the column that holds `fields`, in the dtype of `template`."""
    dtype = template.dtype
    values = next(iter(fields.values()))
    if dtype.kind == "m":
        return (to_timestamps(values) - pd.Timestamp(0)).astype(dtype)
    if isinstance(dtype, pd.PeriodDtype):
        return to_timestamps(values).dt.to_period(dtype.freq)
    if dtype.kind == "M" and get_zone(template) is not None:
        timestamps = to_timestamps(values - (axis.local_times - axis.times))
        return timestamps.dt.tz_localize("UTC").dt.tz_convert(get_zone(template)).astype(dtype)
    if dtype.kind == "M":
        return to_timestamps(values).astype(dtype)
    object_type = pd.api.types.infer_dtype(template) if template.dtype == object else None
    if object_type == "date":
        return to_timestamps(axis.local_times).dt.date
    if object_type == "time":
        return to_timestamps(values).dt.time
    if object_type == "datetime":
        return _to_aware_timestamps(axis.local_times, axis.offsets)
    if "D" in fields:  # The column mixes formats.
        return _cast(to_timestamps(values).astype(str), template)
    if len(fields) == 1 and not fields.keys() & {"T", "b"} and not _has_marker(template):
        decimals = count_decimals(next(iter(fields)))
        return _format_numbers(template, values, options, decimals)
    return _cast(_format_text(template, fields, axis), template)


def _has_marker(template: pd.Series) -> bool:
    """Return whether a letter precedes the numbers of `template`, as in Q1 or M08."""
    return has_labels(template) and bool(match_pattern(template, r"\s*[a-z]\d+\s*").any())


def _format_numbers(
    template: pd.Series, values: Values, options: ParseOptions, decimals: int = 0
) -> pd.Series:
    is_whole = bool((values % 1 == 0).all())
    if not is_whole:
        values = np.array([float(f"{value:.15g}") for value in values])  # Not 0.30000000000000004.
    numbers = pd.Series(values).astype(np.int64 if is_whole else float)
    if template.dtype.kind in "iuf":
        return numbers.astype(template.dtype) if is_whole or template.dtype.kind == "f" else numbers
    if pd.api.types.infer_dtype(template.astype(object)) != "string":
        return _cast(numbers, template)
    separator = options.decimal or "."
    if decimals:
        texts = numbers.map(f"{{:.{decimals}f}}".format).str.replace(".", separator, regex=False)
    else:
        texts = format_numbers(values, separator)
    existing = factorize_texts(template)[1]
    padded = existing[match_pattern(existing, r"0\d+([.,]\d+)?" if decimals else r"0\d+")]
    return _cast(texts.str.zfill(len(padded.iloc[0])) if len(padded) else texts, template)


def _format_text(template: pd.Series, fields: dict[str, Values], axis: TimeAxis) -> pd.Series:
    """Substitute `fields` for the tokens of the longest cell: shorter ones may omit midnight."""
    cells = factorize_texts(template)[1]
    example = str(cells.iloc[int(cells.str.len().argmax())])
    date_fields = [values for token, values in fields.items() if token != "T"]
    match = re.fullmatch(TIMESTAMP, example, re.IGNORECASE)
    assert match
    if "T" not in fields or (date_fields and not match["clock"]):
        texts = _format_date(example, date_fields, cells, axis)
        if "T" in fields and fields["T"].any():
            texts += " " + _format_clock("00:00:00", fields["T"], cells)
        return texts
    texts = _format_date(example[: match.start("clock")], date_fields, cells, axis)
    texts += _format_clock(match["clock"], fields["T"], cells)
    if not match["offset"]:
        return texts + example[match.end("clock") :]
    return texts + _format_offsets(match["offset"], axis.offsets) + example[match.end("offset") :]


def _format_date(example: str, fields: list[Values], cells: pd.Series, axis: TimeAxis) -> pd.Series:
    dates = extract_groups(cells, TIMESTAMP)["date"]
    is_unpadded = match_pattern(dates, r"(.*[^\da-z])?\d(\D.*)?").any()
    has_short_months = not match_pattern(dates, r".*(ary|rch|ril|une|uly|ust|ber)\b.*").any()
    texts = pd.Series("", range(len(axis.times)), TEXT)
    remaining = iter(fields)
    end = 0
    for match in DATE_TOKEN.finditer(example):
        word = match["word"]
        if word and is_weekday(word):
            weekdays = to_timestamps(axis.local_times).dt.day_of_week.to_numpy()
            token = _format_names(WEEKDAY_NAMES, weekdays, word, is_short=len(word) == 3)
        elif (values := next(remaining, None)) is None:
            break
        elif word:
            token = _format_names(MONTH_NAMES, values.astype(int) - 1, word, has_short_months)
        else:
            width = _infer_width(match, dates, bool(is_unpadded))
            token = (match["marker"] or "") + _format_digits(values, width)
            if match.end("digits") < match.end():
                token += pd.Series([_ORDINAL_SUFFIXES.get(day, "th") for day in values])
        texts += example[end : match.start()] + token
        end = match.end()
    return texts + example[end:]


def _infer_width(token: re.Match[str], dates: pd.Series, is_unpadded: bool) -> int:
    """Return the minimum width of a number, from the numbers at its position in `dates`.

    If none of them is below 10, a day or a month is padded unless another field `is_unpadded`.
    """
    width = len(token["digits"])
    preceding_count = len(re.findall(r"\d+", token.string[: token.start("digits")]))
    prefix = rf"\D*(?:\d+\D+){{{preceding_count}}}"
    if width != 2 or match_pattern(dates, rf"{prefix}0\d.*").any():
        return width
    is_last = token.end() == len(token.string)
    has_single_digit = match_pattern(dates, rf"{prefix}\d(\D.*)?").any()
    return 1 if has_single_digit or (is_unpadded and not is_last) else width


def _format_names(
    names: Sequence[str], indices: np.ndarray, example: str, is_short: bool
) -> pd.Series:
    texts = pd.Series(np.array(names)[indices], dtype=TEXT).str[: 3 if is_short else None]
    if example.isupper():
        return texts.str.upper()
    return texts.str.lower() if example.islower() else texts


def _format_clock(example: str, seconds: Values, cells: pd.Series) -> pd.Series:
    parts = re.fullmatch(CLOCK_PARTS, example, re.IGNORECASE)
    assert parts
    separator = example[parts.end("hour")]
    fraction = (parts["second"] or "")[2:]
    decimals = max(len(fraction) - 1, 0)
    seconds = np.round(seconds, decimals)
    hours, remainder = np.divmod(seconds.astype(np.int64), int(HOUR))
    is_unpadded = match_pattern(cells, r"(.*[ T])?\d(:\d\d| ?[ap]m).*").any()
    texts = _format_digits(
        (hours - 1) % 12 + 1 if parts["half"] else hours, 1 if is_unpadded else 2
    )
    if parts["minute"]:
        texts += separator + _format_digits(remainder // 60, 2)
    if parts["second"]:
        texts += separator + _format_digits(remainder % 60, 2)
    if fraction:
        texts += fraction[0] + _format_digits(np.round(seconds % 1 * 10**decimals), decimals)
    if parts["half"]:
        halves = _format_names(("AM", "PM"), hours % 24 // 12, parts["half"], is_short=False)
        texts += parts["half"][:-2] + halves
    return texts


def _format_offsets(example: str, offsets: Values | None) -> pd.Series | str:
    if offsets is None or (example.strip().isalpha() and not offsets.any()):
        return example
    hours, minutes = np.divmod(np.abs(offsets) // 60, 60)
    prefix = re.split(r"[-+Zz]", example)[0]
    texts = prefix + pd.Series(np.where(offsets < 0, "-", "+")) + _format_digits(hours, 2)
    if example[-3:-2] in ("+", "-") and not minutes.any():
        return texts
    return texts + ("" if example[-4:].isdigit() else ":") + _format_digits(minutes, 2)


def _format_digits(values: np.ndarray, width: int) -> pd.Series:
    return pd.Series(values.astype(np.int64)).astype(TEXT).str.zfill(width)


def _cast(cells: pd.Series, template: pd.Series) -> pd.Series:
    if isinstance(template.dtype, pd.CategoricalDtype):
        categories = template.cat.categories.union(pd.Index(cells.unique()), sort=False)
        return cells.astype(pd.CategoricalDtype(categories, template.cat.ordered))
    return cells.astype(template.dtype)
