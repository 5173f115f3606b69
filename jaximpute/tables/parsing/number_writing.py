"""Writes float64 fills into a column, in its own dtype or text format."""

from __future__ import annotations

import decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from jaximpute.errors import DataError
from jaximpute.tables.limits import SAMPLE_ROWS
from jaximpute.tables.parsing.numbers import (
    MAX_EXACT_INTEGER,
    THOUSANDS_SEPARATORS,
    find_unit,
    get_numpy_dtype,
    is_decimal,
)
from jaximpute.tables.parsing.text import (
    TEXT,
    factorize_patterns,
    factorize_texts,
    is_text,
    match_pattern,
)

# Fills are rounded to this fraction of a column's spread, so a finer float64 loses nothing.
_FILL_RESOLUTION = 1e-6
# The precision of Arrow's widest decimal type.
_DECIMAL_CONTEXT = decimal.Context(prec=76)


def write_numbers(
    column: pd.Series,
    positions: Int[np.ndarray, "fills"],
    fills: Float[np.ndarray, "fills"],
    decimal_separator: str,
) -> pd.Series:
    """Return a copy of `column` with `fills` at `positions`. A NaN empties its cell.

    The dtype is unchanged, unless it is one of NumPy's integers and a cell is emptied.

    Raises:
      DataError: If the observations differ only in digits that a float64 does not have.
    """
    dtype = column.dtype
    if isinstance(dtype, pd.SparseDtype):
        dense = write_numbers(column.sparse.to_dense(), positions, fills, decimal_separator)
        return dense.astype(dtype)
    is_empty = np.isnan(fills)
    if isinstance(dtype, np.dtype) and dtype.kind in "iu" and is_empty.any():
        return write_numbers(make_nullable(column), positions, fills, decimal_separator)
    array = column.array.copy()
    constant_position = _find_large_constant(column, positions, fills)
    if constant_position is not None:
        array[positions] = array.take(np.where(is_empty, -1, constant_position), allow_fill=True)
    elif is_decimal(column):
        array[positions] = pd.array(to_decimals(fills, dtype), dtype=dtype)
    elif is_text(column) and (
        dtype != np.dtype(object) or pd.api.types.infer_dtype(column) == "string"
    ):
        array[positions] = pd.array(_format_like(column, fills, decimal_separator), dtype=dtype)
    elif dtype.kind in "iu":
        array[positions] = pd.array(_to_integers(fills, get_numpy_dtype(column))).astype(dtype)
    else:
        array[positions] = fills.astype(get_numpy_dtype(column))
    return pd.Series(array, index=column.index, name=column.name, dtype=dtype)


def make_nullable(column: pd.Series) -> pd.Series:
    """Convert NumPy integers to float64 or, if that would change one, to nullable integers."""
    if not isinstance(column.dtype, np.dtype) or column.dtype.kind not in "iu":
        return column
    floats = column.astype(np.float64)
    return column.convert_dtypes() if (floats.abs() >= MAX_EXACT_INTEGER).any() else floats


def format_numbers(values: Float[np.ndarray, "count"], decimal_separator: str) -> pd.Series:
    """Format numbers as the shortest exact texts. An integer in int64's range has no exponent."""
    # Adding zero removes the sign of -0.0.
    texts = pa.array(values + 0.0, from_pandas=True).cast(pa.large_string())
    is_integer = (values == np.rint(values)) & (np.abs(values) < 2.0**63)
    integers = pa.array(values[is_integer].astype(np.int64)).cast(pa.large_string())
    formatted = pd.Series(pc.replace_with_mask(texts, is_integer, integers), dtype=TEXT)
    if decimal_separator == ".":
        return formatted
    return formatted.str.replace(".", decimal_separator, regex=False)


def to_decimals(fills: Float[np.ndarray, "fills"], dtype: Any) -> list[decimal.Decimal | None]:
    """Convert fills to `Decimal`, within the scale and precision of `dtype` if it is Arrow's."""
    cells = [None if np.isnan(fill) else decimal.Decimal(repr(float(fill))) for fill in fills]
    if not isinstance(dtype, pd.ArrowDtype):
        return cells
    arrow_type = dtype.pyarrow_dtype
    digits = decimal.Decimal(10**arrow_type.precision - 1)
    maximum = digits.scaleb(-arrow_type.scale, _DECIMAL_CONTEXT)

    def quantize_cell(cell: decimal.Decimal) -> decimal.Decimal:
        clipped = min(max(cell, maximum.copy_negate()), maximum)
        return clipped.quantize(maximum, context=_DECIMAL_CONTEXT)

    return [None if cell is None else quantize_cell(cell) for cell in cells]


def _to_integers(fills: Float[np.ndarray, "fills"], dtype: np.dtype) -> pd.arrays.IntegerArray:
    limits = np.iinfo(dtype)
    rounded = np.rint(np.nan_to_num(fills))
    # As a float, the largest 64-bit integer rounds up to a value that would overflow.
    is_at_max = rounded >= float(limits.max)
    integers = np.where(is_at_max, 0, rounded).clip(min=limits.min).astype(dtype)
    integers[is_at_max] = limits.max
    return pd.arrays.IntegerArray(integers, np.isnan(fills))


def _format_like(column: pd.Series, fills: Float[np.ndarray, "fills"], separator: str) -> pd.Series:
    """Format fills with the zero padding, thousands separator and unit of `column`."""
    sample = column.iloc[:: max(1, len(column) // SAMPLE_ROWS)]
    patterns = factorize_patterns(sample)[1]
    texts = format_numbers(fills, separator)
    thousands = THOUSANDS_SEPARATORS[separator]
    is_grouped = match_pattern(patterns, rf"\D*\d{{1,3}}(?:[{thousands}]\d{{3}})+\D*").any()
    if match_pattern(patterns, r"0\d+").any():
        widths = patterns[match_pattern(patterns, r"\d+")].str.len()
        if widths.nunique() == 1:
            texts = texts.str.zfill(widths.iloc[0])
    elif is_grouped and not match_pattern(patterns, rf".*\d[{separator}]\d.*").any():
        # Among integers such as 1,234, a bare 1235 would look a thousand times larger.
        separators = str.maketrans({",": thousands, ".": separator})
        grouped = [f"{fill:,}".removesuffix(".0").translate(separators) for fill in fills]
        texts = pd.Series(grouped, dtype=TEXT).mask(np.isnan(fills))
    if not any(find_unit(patterns)):
        return texts
    prefix, suffix = find_unit(factorize_texts(sample)[1])
    signs = pd.Series(np.where(fills < 0, "-", ""), dtype=TEXT)
    return signs + prefix + texts.str.removeprefix("-") + suffix


def _find_large_constant(
    column: pd.Series, positions: Int[np.ndarray, "fills"], fills: Float[np.ndarray, "fills"]
) -> int | None:
    """Return the position of a cell to copy, if `column` is a constant that float64 would change.

    Raises:
      DataError: If the observations differ only in digits that a float64 does not have.
    """
    max_fill = np.abs(np.nan_to_num(fills)).max(initial=0)
    if column.dtype.kind == "f" or max_fill < MAX_EXACT_INTEGER:
        return None
    texts = column.astype(object).map(str).str.strip().reset_index(drop=True).drop(positions)
    large_values = texts[texts.str.fullmatch(r"[-+]?\d{16,}(\.\d*)?")].map(decimal.Decimal)
    if large_values.empty or texts.str.fullmatch(r"[-+]?\d{1,15}(\.\d*)?").any():
        return None
    minimum = large_values.min()
    spread = large_values.max() - minimum
    if not spread and np.nanmin(fills) == np.nanmax(fills) == float(minimum):
        return int(large_values.index[0])
    if spread and np.spacing(max_fill) > _FILL_RESOLUTION * float(spread):
        raise DataError(
            f"Column {column.name!r} has values that differ only in digits beyond the precision "
            f"of float64. Subtract {minimum} from the column, fill it, and add that back."
        )
    return None
