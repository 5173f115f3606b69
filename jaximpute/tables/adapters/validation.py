"""Rejects labelled data of an unsupported type, which would lose its labels as an array."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from jaximpute.errors import DataError

_CONVERT_TO_TABLE = "Convert it to a pandas, Polars or Arrow table, or to an xarray."


class _LabelType(NamedTuple):
    """A type of label, the advice for data that has it, and the attributes that reveal it."""

    description: str
    advice: str
    attributes: tuple[str, ...] = ()


_LABEL_TYPES = (
    _LabelType(
        "units", "Fill its bare numbers, and give the result the units again.", ("unit", "units")
    ),
    _LabelType("dimensions", _CONVERT_TO_TABLE, ("dims", "dimensions", "coords")),
    _LabelType("partitions", "Load it with .compute().", ("__dask_graph__",)),
    _LabelType(
        "named columns",
        _CONVERT_TO_TABLE,
        (
            *("columns", "colnames", "schema", "fields", "_fields"),
            *("__dataframe__", "__arrow_c_stream__"),
        ),
    ),
    _LabelType("axes", _CONVERT_TO_TABLE, ("axes",)),
)


def check_unlabelled(data: Any) -> None:
    """Raise `DataError` if `data`, or the first item of a nested list, has labels."""
    type_name = get_type_name(data)
    item = data
    while _find_label_type(item) is None and isinstance(item, list | tuple) and item:
        item = item[0]
        type_name += f" of {get_type_name(item)}"
    label_type = _find_label_type(item)
    if label_type is None:
        return
    advice = label_type.advice
    if item is not data:
        advice = "Concatenate them to one table, with a column that identifies any subjects."
    raise DataError(
        f"This {type_name} cannot be filled: it would lose its {label_type.description}. {advice}"
    )


def get_type_name(data: Any) -> str:
    """Return the name of the type of `data`, with its library."""
    library = type(data).__module__.partition(".")[0]
    if library in ("builtins", "__main__"):
        return type(data).__name__
    return f"{library}.{type(data).__name__}"


def _find_label_type(data: Any) -> _LabelType | None:
    """Return the type of the labels that `data` has, or None if it has none."""
    if issparse(data):  # The array adapter rejects it, with a more specific message.
        return None
    attributes = set(dir(data))  # `hasattr` would evaluate a property, which may run a query.
    for label_type in _LABEL_TYPES:
        if attributes.intersection(label_type.attributes):
            return label_type
    is_structured = isinstance(data, np.ndarray | np.void) and data.dtype.names
    if isinstance(data, Mapping) or is_structured:
        return _LabelType("named columns", "Convert it with pandas.DataFrame(data).")
    if "index" in attributes and not callable(data.index):
        return _LabelType("index", _CONVERT_TO_TABLE)
    if "names" in attributes and isinstance(data.names, list | tuple) and any(data.names):
        return _LabelType("names", _CONVERT_TO_TABLE)  # A named tensor.
    return None
