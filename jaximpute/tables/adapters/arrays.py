"""The adapter for lists and arrays, which have no labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from jaximpute.errors import DataError, OptionError
from jaximpute.tables.adapters.base import Container
from jaximpute.tables.adapters.validation import get_type_name
from jaximpute.tables.columns import SAMPLE
from jaximpute.tables.limits import MAX_CELLS, check_size
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.reshape.base import FilledTable

_TRANSPOSED_BLOCK_CELLS = 1 << 16


class Array(Container):
    """Numbers shaped (T,), (T, F) or (N, T, F). They are restored as a NumPy array."""

    has_names = False

    def restore(self, result: FilledTable, table: ParsedTable) -> np.ndarray:
        dtype = self._array.dtype if is_half_precision(self._array.dtype) else None
        return result.frame.to_numpy(dtype, copy=True).reshape(self._array.shape)

    def to_pandas(self, result: FilledTable) -> pd.DataFrame:
        return result.frame.reset_index(drop=True).rename(columns=str)

    def _to_frame(self) -> pd.DataFrame:
        self._check_no_key_options()
        array = _to_numeric_array(self.data)
        self._array = array
        variable_count = array.shape[-1] if array.ndim > 1 else 1
        self._check_shape(array, variable_count)
        if array.ndim == 3:
            sample_indices = np.arange(len(array)).repeat(array.shape[1])
        else:
            sample_indices = np.zeros(len(array), int)
        if is_half_precision(array.dtype):
            array = array.astype(np.float32)
        return pd.DataFrame(
            _copy_column_major(array.reshape(-1, variable_count)),
            index=pd.Index(sample_indices, name=SAMPLE),
            columns=list(self.options.names) or None,
            copy=False,
        )

    def _check_no_key_options(self) -> None:
        options = self.options
        key_options = (options.time, options.id, options.value)
        has_key_option = any(key is not None and key is not False for key in key_options)
        if has_key_option and not options.schema:
            raise OptionError(
                "time, id, variable and value name columns, which an array does not have."
            )

    def _check_shape(self, array: np.ndarray, variable_count: int) -> None:
        """Raise `DataError` if `array` is too large, or its width is not the fitted one."""
        if array.size > MAX_CELLS:
            raise DataError(
                f"An array of {array.size:,} cells is beyond the limit of {MAX_CELLS:,}. "
                "Imputer.fit streams a larger one that is memory-mapped, as by "
                "np.load(path, mmap_mode='r'). Then transform it in slices."
            )
        check_size(array.size // variable_count, variable_count)
        fitted_count = len(self.options.names)
        if fitted_count and fitted_count != variable_count:
            advice = " Reshape your data to (time, variables)." if array.ndim == 1 else ""
            # scikit-learn's estimator checks match this wording.
            raise DataError(
                f"X has {variable_count} features, but Imputer is expecting {fitted_count} "
                f"features as input.{advice}"
            )


def _copy_column_major(table: np.ndarray) -> np.ndarray:
    """Copy `table` in blocks that stay in cache, which is twice as fast as `asfortranarray`."""
    result = np.empty_like(table, order="F")
    block_rows = max(1, _TRANSPOSED_BLOCK_CELLS // table.shape[1])
    for start in range(0, len(table), block_rows):
        result[start : start + block_rows] = table[start : start + block_rows]
    return result


def is_half_precision(dtype: Any) -> bool:
    """Return whether `dtype` is a 16-bit float, which a pandas column cannot have."""
    return dtype.name in ("float16", "bfloat16")


def _to_numeric_array(data: Any) -> np.ndarray:
    """Convert `data` to a non-empty array of 1 to 3 dimensions, with NaN for masked cells."""
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(np.result_type(data, np.float32)), np.nan)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise DataError(
            f"This {get_type_name(data)} is not an array: its parts differ in shape. Convert it "
            "to a table."
        ) from error
    is_numeric = array.dtype.kind in "iufO" or is_half_precision(array.dtype)
    if not (is_numeric and array.size and 1 <= array.ndim <= 3):
        raise DataError(
            "Expected a DataFrame, a Series, or numbers shaped (time,), (time, variables) or "
            f"(samples, time, variables), not a {type(data).__name__} of {array.dtype} with shape "
            f"{array.shape}.{_describe_cause(data, array)}"
        )
    return array


def _describe_cause(data: Any, array: np.ndarray) -> str:
    """Explain why an array is rejected, in the words that scikit-learn's checks expect."""
    if issparse(data):
        return " A sparse matrix is not supported, since it cannot tell a gap from a zero."
    if array.dtype.kind == "c":
        return " Complex data not supported."
    if array.ndim > 1 and not array.shape[-1]:
        return f" It has 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
    return ""
