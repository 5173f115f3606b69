"""Adapters between the supported containers and a pandas DataFrame.

An optional library is imported only when its data is passed.
"""

from __future__ import annotations

import sys
from typing import Any

import pandas as pd
import pyarrow as pa

from jaximpute.errors import DataError
from jaximpute.tables.adapters.arrays import Array
from jaximpute.tables.adapters.base import Container, PandasSeries
from jaximpute.tables.adapters.frames import ArrowFrame, PolarsFrame
from jaximpute.tables.adapters.validation import check_unlabelled, get_type_name
from jaximpute.tables.adapters.xarrays import XArray
from jaximpute.tables.inference.keys import TableOptions

__all__ = ["Container", "is_dask_table", "to_pandas_values", "wrap", "wrap_table"]


def wrap(data: Any, options: TableOptions | None = None) -> Container:
    """Return the adapter for `data`, or `data` itself if it is an adapter.

    Raises:
      DataError: If the type of `data` could not be restored.
    """
    if isinstance(data, Container):
        return data
    if is_dask_table(data):
        raise DataError(
            "A Dask table can be given only to impute, fit, transform and interval. For anything "
            "else, load it with .compute(), or a part of it with .partitions[0].compute()."
        )
    adapter = _select_adapter(data)
    if adapter is Array:
        check_unlabelled(data)
    return adapter(data, options or TableOptions())


def wrap_table(data: Any) -> Container:
    """Apply `wrap`, and raise `DataError` unless `data` is a table of named columns."""
    adapter = _select_adapter(data)
    if isinstance(data, Container) or adapter in (Container, ArrowFrame, PolarsFrame):
        return wrap(data)
    advice = " Convert it with .to_dataframe().reset_index()." if adapter is XArray else ""
    raise DataError(
        "Expected a DataFrame (pandas, Polars or Arrow) with one row per reading, not a "
        f"{get_type_name(data)}.{advice}"
    )


def to_pandas_values(values: Any) -> Any:
    """Convert labels or times to a Series if they have an index, and otherwise to an array."""
    adapter = _select_adapter(values)
    if adapter is XArray and _is_instance(values, "xarray", "DataArray") and values.ndim:
        return values.to_series() if values.indexes else values.to_numpy()
    if adapter in (ArrowFrame, PolarsFrame):
        return wrap(values).frame.squeeze(axis=1).to_numpy(object)
    return values


def is_dask_table(data: Any) -> bool:
    """Return whether `data` is a Dask table, which has no adapter since it exceeds memory."""
    return _is_instance(data, "dask.dataframe", "DataFrame", "Series")


def _select_adapter(data: Any) -> type[Container]:
    if isinstance(data, pd.DataFrame):
        return Container
    if isinstance(data, pd.Series):
        return PandasSeries
    if isinstance(data, pa.Table | pa.RecordBatch | pa.ChunkedArray | pa.Array):
        return ArrowFrame
    if _is_instance(data, "polars", "DataFrame", "LazyFrame", "Series"):
        return PolarsFrame
    if _is_instance(data, "xarray", "DataArray", "Dataset"):
        return XArray
    return Array


def _is_instance(data: Any, module_name: str, *class_names: str) -> bool:
    """Apply `isinstance` without an import: a module that is not loaded has no instances."""
    module = sys.modules.get(module_name)
    if module is None:
        return False
    return isinstance(data, tuple(getattr(module, name) for name in class_names))
