"""The interface of every adapter, and the adapters for pandas."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaximpute.tables.columns import Columns
from jaximpute.tables.inference.keys import (
    ColumnOptions,
    TableOptions,
    infer_keys,
    resolve_column_options,
)
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.reshape.base import FilledTable
from jaximpute.tables.schema import Schema


class Container:
    """The adapter for a pandas DataFrame, and the base class of the other adapters.

    Attributes:
      data: The user's data, in its own type.
      frame: `data` as a DataFrame.
      has_names: Whether the data names the frame's columns.
    """

    has_names = True

    def __init__(self, data: Any, options: TableOptions) -> None:
        self.data = data
        self.options = options
        self.frame = self._to_frame()

    def infer_keys(self, parse_options: ParseOptions) -> tuple[Schema, ColumnOptions]:
        """Return the frame's key columns, and the user's options for the others."""
        columns = Columns(self.frame)
        keys = infer_keys(columns, self.options, parse_options)
        return resolve_column_options(columns, keys, self.options)

    def restore(self, result: FilledTable, table: ParsedTable) -> Any:
        """Return `result` in the type of the data."""
        return result.frame

    def list_subject_variables(self) -> tuple[str, ...] | None:
        """Return `ParsedTable.subject_variables`, or None if the type has no such distinction."""
        return None

    def describe_unfilled_gaps(self, table: ParsedTable) -> Iterator[str]:
        """Yield a note on any gaps that remain because of the data's type."""
        return iter(())

    def to_pandas(self, result: FilledTable) -> pd.DataFrame:
        """Return `result` as a DataFrame, without any index that only the adapter added."""
        return result.frame

    def create_table(self, frame: pd.DataFrame, keys: Collection[Any]) -> Any:
        """Convert a new table to the data's library, with the data's types for the `keys`."""
        return frame

    def label_by_subject(
        self, results: np.ndarray, subjects: pd.Index, classes: Sequence[Any] = ()
    ) -> Any:
        """Index `results` by `subjects` and any `classes`, if the data's type has labels."""
        if not isinstance(self.data, pd.DataFrame):
            return results
        if classes:
            return pd.DataFrame(results, subjects, list(classes))
        return pd.Series(results, subjects)

    def _to_frame(self) -> pd.DataFrame:
        """Convert `data` to a DataFrame, and record what `restore` needs to convert it back."""
        return self.data


class PandasSeries(Container):
    """A pandas Series, as a frame of one column."""

    has_names = False

    def restore(self, result: FilledTable, table: ParsedTable) -> pd.Series:
        return result.frame.iloc[:, 0].rename(self.data.name)

    def _to_frame(self) -> pd.DataFrame:
        return self.data.to_frame(self.options.get_series_name(self.data.name))
