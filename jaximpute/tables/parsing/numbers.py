"""Parses columns as float64, in any decimal, thousands and unit format."""

from __future__ import annotations

import contextlib
import dataclasses
import decimal
import itertools
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

from jaximpute.errors import DataError
from jaximpute.tables.limits import MAX_VARIABLES, SAMPLE_ROWS
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.text import (
    describe_cell,
    extract_groups,
    factorize_patterns,
    factorize_texts,
    is_text,
    match_pattern,
    to_arrow_strings,
)

# From this magnitude on, float64 cannot represent every integer.
MAX_EXACT_INTEGER = 2.0**53
THOUSANDS_SEPARATORS = {".": ",", ",": "."}

# Words that can also mean zero, such as "nil", are not here. "None" is Python's null, but "none"
# is such a word, so `is_missing_token` compares that one with its case.
_MISSING_TOKENS = {"", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "-nan", "nat", "null"}
_MISSING_TOKENS |= {"missing", "\\n", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "."}
_SPACES = " '\u00a0\u202f\u2019"
_MINUS = "\N{MINUS SIGN}"
_DECIMAL_BY_DELIMITER = {",": ".", ";": ","}
_NUMERIC_OBJECT_TYPES = ("decimal", "floating", "integer", "mixed-integer-float")


def _build_number_pattern(separator: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{THOUSANDS_SEPARATORS[separator]}{_SPACES}]\d{{3}})+"
    mantissa = rf"(?:\d+|{grouped})(?:[{separator}]\d*)?|[{separator}]\d+"
    return rf"[-+{_MINUS}]?(?:{mantissa})(?:e[-+]?\d+)?"


_NUMBER_PATTERNS = {separator: _build_number_pattern(separator) for separator in ".,"}
_ANY_NUMBER = "|".join(_NUMBER_PATTERNS.values())
_ANY_NUMBER_REGEX = re.compile(_ANY_NUMBER, re.IGNORECASE)
_QUANTITY = (
    rf"[-+]?(?P<prefix>(?:[A-Z]{{0,2}}\p{{Sc}}\pZ?)?)(?:{_ANY_NUMBER})"
    r"(?P<suffix>(?:\pZ?[\pL\p{Sc}%‰°].*)?)"
)

type ParsedNumbers = tuple[Float[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]


def is_number(text: str) -> bool:
    """Return whether a stripped text is a number, with either decimal separator."""
    return bool(_ANY_NUMBER_REGEX.fullmatch(text))


def get_missing_tokens(missing: Iterable[object]) -> set[str]:
    """Return the usual tokens for a gap and those in `missing`, in lower case."""
    return _MISSING_TOKENS | {str(token).strip().lower() for token in missing}


def is_missing_token(texts: pd.Series, options: ParseOptions) -> Bool[np.ndarray, "texts"]:
    """Return a mask of the stripped texts that mark a gap."""
    tokens = get_missing_tokens(options.missing)
    tokens -= {str(token).strip().lower() for token in options.not_missing}
    strings = to_arrow_strings(texts)
    is_listed = pc.is_in(pc.utf8_lower(strings), pa.array(tokens, pa.large_string()))
    return pc.or_(is_listed, pc.equal(strings, "None")).to_numpy(False)


def can_parse(column: pd.Series) -> bool:
    """Return whether the dtype of `column` can hold numbers."""
    is_numeric = pd.api.types.is_numeric_dtype(column.dtype) and column.dtype.kind in "iuf"
    return is_text(column) or is_numeric or is_decimal(column)


def is_decimal(column: pd.Series) -> bool:
    """Return whether `column` has Arrow's decimal type, or holds `Decimal` objects."""
    if isinstance(column.dtype, pd.ArrowDtype):
        return bool(pa.types.is_decimal(column.dtype.pyarrow_dtype))
    if column.dtype != object:
        return False
    return any(isinstance(cell, decimal.Decimal) for cell in column.to_numpy())


def is_numpy_float(column: pd.Series) -> bool:
    """Return whether `column` is NumPy's float32 or float64, which float64 represents exactly."""
    return isinstance(column.dtype, np.dtype) and column.dtype in (np.float32, np.float64)


def get_numpy_dtype(column: pd.Series) -> np.dtype:
    """Return the NumPy dtype that underlies a nullable, Arrow or sparse column."""
    return getattr(column.dtype, "numpy_dtype", getattr(column.dtype, "subtype", column.dtype))


def parse_numbers(
    column: pd.Series, options: ParseOptions, keep_float32: bool = False
) -> ParsedNumbers:
    """Parse a column as numbers.

    Args:
      column: Of any dtype. If all its numbers have one unit or currency sign, that is ignored.
      options: The decimal separator and the tokens for a gap.
      keep_float32: Whether to return a float32 column as it is, which avoids a copy.

    Returns:
      The numbers, with NaN for a gap or an invalid cell, and a mask of the invalid cells.
    """
    options = options.select_column(column.name)
    is_invalid = np.zeros(len(column), bool)
    if keep_float32 and is_numpy_float(column):
        values = column.to_numpy()
    elif _is_formatted(column):
        values, is_invalid = _parse_text_column(column, options)
    elif can_parse(column):
        cells = column.astype(object) if is_decimal(column) else column
        values = cells.to_numpy(np.float64, na_value=np.nan)
    else:
        return np.full(len(column), np.nan), ~is_invalid
    if options.missing:
        sentinels = parse_listed_numbers(options.missing, options)
        if column.dtype.kind == "f":
            sentinels = sentinels.astype(get_numpy_dtype(column))  # -999.9 differs in float32.
        values = np.where(np.isin(values, sentinels), np.nan, values)
    return values, is_invalid


def parse_listed_numbers(
    tokens: tuple[object, ...], options: ParseOptions
) -> Float[np.ndarray, "numbers"]:
    """Return those of an option's `tokens` that are numbers."""
    if not tokens:
        return np.zeros(0)
    texts = [str(token).replace(options.decimal or ".", ".") for token in tokens]
    values = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce")
    return values.dropna().to_numpy(np.float64)


def convert_to_numeric(column: pd.Series, options: ParseOptions) -> pd.Series:
    """Convert a text column to a numeric dtype, unless that would change or lose a cell."""
    values, is_invalid = parse_numbers(column, options)
    observed = column[~np.isnan(values)].str.strip()
    if is_invalid.any() or any(find_unit(observed)):
        return column
    has_large_values = (np.abs(values) >= MAX_EXACT_INTEGER).any()
    if not has_large_values or not match_pattern(observed, r"[-+]?\d+").any():
        return pd.Series(values, column.index)
    try:
        integers = pa.array(column.str.strip().mask(np.isnan(values))).cast(pa.int64())
    except pa.ArrowInvalid:
        return column
    return pd.Series(pd.array(integers.to_pylist(), "Int64"), column.index)


def find_unit(texts: pd.Series) -> tuple[str, str]:
    """Return the currency sign before, and the unit after, all the numbers among `texts`.

    Both are empty if the numbers differ in them, since ``44s`` among bare numbers is not a unit.
    """
    if len(texts) and is_number(texts.iloc[0]):
        return "", ""
    quantities = texts[match_pattern(texts, _QUANTITY)]
    units = pd.DataFrame(extract_groups(quantities, _QUANTITY)).drop_duplicates()
    if len(units.apply(lambda unit: unit.str.strip()).drop_duplicates()) != 1:
        return "", ""
    return units.prefix.iloc[0], units.suffix.iloc[0]


def infer_decimal_separator(
    options: ParseOptions, columns: Iterable[pd.Series], delimiter: str | None = None
) -> ParseOptions:
    """Return `options` with the decimal separator under which more cells are valid numbers.

    A column that has only numbers such as ``1,234`` is valid under both. It may come from another
    source than the other columns, so it is read as thousands only if the delimiter agrees too.

    Args:
      options: They are returned unchanged if they have a separator.
      columns: The table's columns.
      delimiter: That of the table's file.

    Raises:
      DataError: If a column is plausible under both separators.
    """
    if options.decimal:
        return options
    votes = {".": 0, ",": 0}
    undecided = []
    for column in itertools.islice(filter(_is_formatted, columns), MAX_VARIABLES):
        sample = column.iloc[:: max(1, len(column) // SAMPLE_ROWS)]
        patterns = factorize_patterns(sample)[1]
        patterns = _strip_unit(patterns[~is_missing_token(patterns, options)])
        with_point = match_pattern(patterns, _NUMBER_PATTERNS["."])
        with_comma = match_pattern(patterns, _NUMBER_PATTERNS[","])
        if 2 * (with_point | with_comma).sum() < len(patterns):
            continue
        votes["."] += (with_point & ~with_comma).sum()
        votes[","] += (with_comma & ~with_point).sum()
        if (with_point == with_comma).all() and match_pattern(patterns, r".*\d[.,]\d.*").any():
            undecided.append(sample)
    separator = "," if votes[","] > votes["."] else "."
    options = dataclasses.replace(options, decimal=separator)
    thousands = THOUSANDS_SEPARATORS[separator]
    has_votes = votes[separator] > 0
    if (
        has_votes
        and not votes[thousands]
        and _DECIMAL_BY_DELIMITER.get(delimiter or "") == separator
    ):
        return options
    examples = []
    for sample in undecided:
        is_ambiguous = match_pattern(sample, rf".*\d[{thousands}]\d.*")
        if not has_votes and not is_ambiguous.any():
            has_point = match_pattern(sample, r".*\d\.\d.*")
            values = np.abs(parse_numbers(sample, options)[0])
            integers = values[~has_point & (values > 0)]
            # As in 996, 1.001: the values with a point would all lie below those without.
            is_inverted = (
                len(integers) > 0
                and np.fmax.reduce(values[has_point], initial=np.nan) < integers.min()
            )
            is_ambiguous = has_point & (delimiter == ";" or is_inverted)
        if is_ambiguous.any():
            examples.append(describe_cell(sample, int(is_ambiguous.argmax())))
    if examples:
        raise DataError(
            f"{'; '.join(examples[:10])} may have a decimal or a thousands separator. "
            "Say which is decimal: `decimal='.'` or `decimal=','`."
        )
    return options


def _is_formatted(column: pd.Series) -> bool:
    """Return whether the numbers of `column` would be text, and not Python objects."""
    if column.dtype == object:
        return pd.api.types.infer_dtype(column.dropna()) not in _NUMERIC_OBJECT_TYPES
    return is_text(column)


def _parse_text_column(column: pd.Series, options: ParseOptions) -> ParsedNumbers:
    """Cast plain numbers with Arrow, and parse each distinct remaining text once."""
    cells = to_arrow_strings(column)
    if options.decimal == ",":
        # A point becomes a space so that the cast rejects it.
        cells = pc.replace_substring(pc.replace_substring(cells, ".", " "), ",", ".")
    values = np.full(len(cells), np.nan)
    last_bytes = pc.binary_slice(cells.view(pa.large_binary()), -1, 2**31 - 1)
    ends_in_digit = pc.ascii_is_decimal(last_bytes.view(pa.large_string()))
    with contextlib.suppress(pa.ArrowInvalid):
        plain_values = cells.filter(ends_in_digit).cast(pa.float64())
        values[ends_in_digit.to_numpy(False)] = plain_values.to_numpy()
    remaining = np.flatnonzero(np.isnan(values))
    codes, texts = factorize_texts(column.iloc[remaining])
    is_present = ~is_missing_token(texts, options)
    is_invalid = np.zeros(len(cells), bool)
    if is_present.any():
        present = texts[is_present]
        if len(remaining) == len(cells):
            present = _strip_unit(present)
        distinct_values = np.full(len(texts), np.nan)
        distinct_values[is_present] = _parse_texts(present, options.decimal or ".")
        values[remaining] = distinct_values[codes]
        is_invalid[remaining] = (is_present & np.isnan(distinct_values))[codes]
    return values, is_invalid


def _strip_unit(texts: pd.Series) -> pd.Series:
    prefix, suffix = find_unit(texts)
    if not prefix and not suffix:
        return texts
    texts = texts.str.removesuffix(suffix.strip()).str.strip() if suffix else texts
    return (
        texts.str.replace(rf"{re.escape(prefix.strip())}\s?", "", regex=True) if prefix else texts
    )


def _parse_texts(texts: pd.Series, separator: str) -> Float[np.ndarray, "texts"]:
    is_valid = match_pattern(texts, _NUMBER_PATTERNS[separator])
    ignored = f"[+{THOUSANDS_SEPARATORS[separator]}{_SPACES}]"
    plain = texts[is_valid].str.replace(ignored, "", regex=True)
    plain = plain.str.replace(separator, ".", regex=False).str.replace(_MINUS, "-", regex=False)
    values = np.full(len(texts), np.nan)
    values[is_valid] = pa.array(plain).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values
