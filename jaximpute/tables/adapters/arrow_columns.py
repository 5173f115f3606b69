"""Converts an Arrow column to a pandas Series, and back to its own type."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int

from jaximpute.tables.parsing.text import TEXT

type Column = pa.Array | pa.ChunkedArray
_NESTED_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.StructType, pa.MapType)


def to_series(column: Column) -> pd.Series:
    """Convert `column`, losing only the difference between a null and a NaN."""
    arrow_type = column.type
    if pa.types.is_run_end_encoded(arrow_type):
        return to_series(pc.run_end_decode(column))
    if pa.types.is_string(arrow_type) or pa.types.is_large_string(arrow_type):
        return pd.Series(pd.array(column.cast(pa.large_string()), TEXT))
    if pa.types.is_dictionary(arrow_type):
        # Polars' codes are unsigned, which older versions of Arrow do not convert.
        signed_type = pa.dictionary(pa.int32(), arrow_type.value_type, arrow_type.ordered)
        return column.cast(signed_type).to_pandas()
    if pa.types.is_null(arrow_type):
        return pd.Series(np.full(len(column), np.nan))
    if pa.types.is_float16(arrow_type):
        return column.to_pandas().astype(np.float32)
    # With nulls, `to_pandas` would convert integers to floats and booleans to objects.
    is_discrete = pa.types.is_integer(arrow_type) or pa.types.is_boolean(arrow_type)
    needs_nullable = is_discrete and column.null_count > 0
    if needs_nullable or pa.types.is_decimal(arrow_type) or isinstance(arrow_type, _NESTED_TYPES):
        return pd.Series(pd.arrays.ArrowExtensionArray(column))
    try:
        return column.to_pandas(date_as_object=False)
    except pa.ArrowInvalid:  # Python's times of day have no nanoseconds.
        return pd.Series(pd.arrays.ArrowExtensionArray(column))


def from_series(cells: pd.Series, original: Column, source: Int[np.ndarray, "rows"]) -> Column:
    """Convert filled `cells` to Arrow. A remaining gap is the null or the NaN that it was.

    Args:
      cells: The filled column.
      original: The column before it was filled.
      source: The position in `original` of each cell, or -1 for an added one.
    """
    if not pa.types.is_floating(original.type):
        return cast_series(cells, original.type)
    values = cells.to_numpy(original.type.to_pandas_dtype())
    is_null = np.isnan(values)
    if not is_null.any():
        return pa.array(values)
    was_nan = np.isnan(original.to_numpy(zero_copy_only=False)) & np.asarray(original.is_valid())
    is_null &= ~was_nan[source] | (source < 0)
    return pa.array(values, mask=is_null)


def cast_series(cells: pd.Series, arrow_type: pa.DataType) -> Column:
    """Convert `cells` to `arrow_type` or, if that cast would lose data, to their inferred type."""
    if pa.types.is_run_end_encoded(arrow_type):
        decoded = cast_series(cells, arrow_type.value_type)
        return pc.run_end_encode(decoded, run_end_type=arrow_type.run_end_type)
    is_extension = isinstance(arrow_type, pa.BaseExtensionType)
    if cells.dtype == object and (is_extension or pa.types.is_nested(arrow_type)):
        return pa.array(cells, arrow_type, from_pandas=True)
    column = pa.array(cells, from_pandas=True)
    if column.null_count == len(column):
        return pa.nulls(len(column), arrow_type)
    try:
        cast = column.cast(arrow_type)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return column
    # Arrow's safe cast from a timestamp to a date drops the time of day without an error.
    is_truncated = (
        pa.types.is_date(arrow_type)
        and pa.types.is_timestamp(column.type)
        and not cast.cast(column.type).equals(column)
    )
    return column if is_truncated else cast
