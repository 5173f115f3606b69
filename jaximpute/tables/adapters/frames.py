"""The adapters for Polars and Arrow, through Narwhals. Only changed columns are rebuilt."""

from __future__ import annotations

from collections.abc import Collection
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int

from jaximpute.errors import DataError
from jaximpute.tables.adapters import arrow_columns
from jaximpute.tables.adapters.base import Container
from jaximpute.tables.columns import INDEX, Columns
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.number_writing import make_nullable
from jaximpute.tables.reshape.base import FilledTable

# The column name of a single series.
_SERIES_NAME = "value"


class _NarwhalsFrame(Container):
    """The base class for columnar data. A subclass converts the columns of one library."""

    def restore(self, result: FilledTable, table: ParsedTable) -> Any:
        filled = Columns(result.frame)
        if not self.has_names:
            column = self._convert_column(_SERIES_NAME, filled[filled.names[0]], result.source)
            return self._assemble_columns({_SERIES_NAME: column})
        has_new_rows = len(result.frame) > len(self.frame)
        columns = {name: column.to_native() for name, column in self._columns.items()}
        for name in columns:
            if name in table.output_names or has_new_rows:
                cells = self._get_cells(name, filled, result.source, table)
                columns[name] = self._convert_column(name, cells, result.source)
        for name in filled.names:
            if name not in columns:
                columns[name] = self._to_native(pa.array(filled[name]))
        return self._assemble_columns(columns)

    def create_table(self, frame: pd.DataFrame, keys: Collection[Any]) -> Any:
        original = Columns(self.frame)
        source = np.full(len(frame), -1)
        columns = {}
        for name, cells in frame.items():
            if name in keys:
                columns[name] = self._convert_column(original.resolve(name)[0], cells, source)
            else:
                columns[name] = self._to_native(pa.array(cells, from_pandas=True))
        return self._assemble_columns(columns, is_new_table=True)

    def _to_frame(self) -> pd.DataFrame:
        table = _import_narwhals().from_native(self._to_table(), eager_only=True)
        self._backend = table.implementation
        self._columns = {name: table.get_column(name) for name in table.columns}
        frame = pd.DataFrame({name: self._read_column(name) for name in self._columns}, copy=False)
        if self.has_names:
            return self._set_index(frame)
        # An Arrow array has no name, and an unnamed Polars Series has an empty one.
        series_name = getattr(self.data, "name", None) or None
        return frame.set_axis([self.options.get_series_name(series_name)], axis=1)

    def _set_index(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Index `frame` by its one time column, if the model was fitted with a time index."""
        schema = self.options.schema
        if not schema or not any(name.startswith(INDEX) for name in schema.time):
            return frame
        time_names = [name for name, cells in frame.items() if cells.dtype.kind in "Mm"]
        if len(time_names) != 1:
            raise DataError(
                "The model was fitted with its times in an index, so this table needs exactly one "
                f"column of times, not {len(time_names)}."
            )
        return frame.set_axis(pd.Index(frame[time_names[0]]).rename(schema.time[0]))

    def _get_cells(
        self, name: str, filled: Columns, source: Int[np.ndarray, "rows"], table: ParsedTable
    ) -> pd.Series:
        """Return the filled cells of the data's column `name`."""
        return filled[name]

    def _to_native(self, column: arrow_columns.Column) -> Any:
        """Convert an Arrow column to the data's library."""
        arrow_table = pa.table({_SERIES_NAME: column})
        table = _import_narwhals().from_arrow(arrow_table, backend=self._backend)
        return table.get_column(_SERIES_NAME).to_native()

    def _to_table(self) -> Any:
        """Return the data as an eager table of its library, and set `has_names`."""
        raise NotImplementedError

    def _read_column(self, name: str) -> pd.Series:
        """Convert the data's column `name` to pandas."""
        raise NotImplementedError

    def _convert_column(self, name: str, cells: pd.Series, source: Int[np.ndarray, "rows"]) -> Any:
        """Convert `cells` to the type of the column `name`. See `arrow_columns.from_series`."""
        raise NotImplementedError

    def _assemble_columns(self, columns: dict[str, Any], is_new_table: bool = False) -> Any:
        """Return `columns` in the type of the data and, unless `is_new_table`, with its schema."""
        raise NotImplementedError


class ArrowFrame(_NarwhalsFrame):
    """A Table, a RecordBatch, a ChunkedArray or an Array."""

    def _to_table(self) -> pa.Table:
        self.has_names = isinstance(self.data, pa.Table | pa.RecordBatch)
        if not self.has_names:
            return pa.table({_SERIES_NAME: self.data})
        # This raises `DataError` for duplicate names, before Narwhals raises its own error.
        Columns(pd.DataFrame(columns=self.data.schema.names))
        if isinstance(self.data, pa.RecordBatch):
            return pa.Table.from_batches([self.data])
        return self.data

    def _set_index(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Restore the index of a table that was converted from pandas."""
        index_names = (self.data.schema.pandas_metadata or {}).get("index_columns", ())
        self._levels = [name for name in index_names if isinstance(name, str) and name in frame]
        if not self._levels:
            return super()._set_index(frame)
        names = [None if name.startswith("__index_level_") else name for name in self._levels]
        return frame.set_index(self._levels).rename_axis(names)

    def _get_cells(
        self, name: str, filled: Columns, source: Int[np.ndarray, "rows"], table: ParsedTable
    ) -> pd.Series:
        if name not in self._levels:
            return filled[name]
        if set(table.columns.levels) & set(table.schema.keys):
            return pd.Series(filled.frame.index.get_level_values(self._levels.index(name)))
        # Adding rows resets an index that is not a key. In Arrow it is a column, and is preserved.
        return make_nullable(self._read_column(name)).reindex(source)

    def _read_column(self, name: str) -> pd.Series:
        return arrow_columns.to_series(self._columns[name].to_native())

    def _convert_column(
        self, name: str, cells: pd.Series, source: Int[np.ndarray, "rows"]
    ) -> arrow_columns.Column:
        return arrow_columns.from_series(cells, self._columns[name].to_native(), source)

    def _assemble_columns(self, columns: dict[str, Any], is_new_table: bool = False) -> Any:
        table = pa.table(columns)
        if self.has_names and not is_new_table:
            table = pa.Table.from_arrays(table.columns, schema=self._build_schema(table))
        if isinstance(self.data, pa.Table):
            return table
        if isinstance(self.data, pa.RecordBatch):
            arrays = [column.combine_chunks() for column in table.columns]
            return pa.RecordBatch.from_arrays(arrays, schema=table.schema)
        if isinstance(self.data, pa.ChunkedArray):
            return table[_SERIES_NAME]
        return table[_SERIES_NAME].combine_chunks()

    def _build_schema(self, table: pa.Table) -> pa.Schema:
        """Return the data's schema, with its metadata, adjusted to the columns of `table`."""
        original = self.data.schema
        fields = list(table.schema)
        for position, field in enumerate(original):
            column = table.column(position)
            is_nullable = field.nullable or column.null_count > 0
            fields[position] = field.with_type(column.type).with_nullable(is_nullable)
        return pa.schema(fields, original.metadata)


class PolarsFrame(_NarwhalsFrame):
    """A DataFrame, a Series, or a LazyFrame, which is collected."""

    def _to_table(self) -> Any:
        import polars as pl

        self.has_names = not isinstance(self.data, pl.Series)
        if not self.has_names:
            return self.data.to_frame(_SERIES_NAME)
        return self.data.collect() if isinstance(self.data, pl.LazyFrame) else self.data

    def _read_column(self, name: str) -> pd.Series:
        column = self._to_arrow(name)
        if column is None:
            return pd.Series(self._columns[name].to_list(), dtype=object)
        return arrow_columns.to_series(column)

    def _convert_column(self, name: str, cells: pd.Series, source: Int[np.ndarray, "rows"]) -> Any:
        import polars as pl

        dtype = self._columns[name].to_native().dtype
        original = self._to_arrow(name)
        if original is None:
            return pl.Series(name, cells.astype(object).where(cells.notna(), None).tolist(), dtype)
        column = arrow_columns.from_series(cells, original, source)
        if isinstance(dtype, pl.Enum):
            unknown_labels = set(cells.dropna().unique()) - set(dtype.categories)
            if unknown_labels:
                raise DataError(
                    f"The model fills {name!r} with the label {min(unknown_labels)!r}, which its "
                    "Enum lacks. Add that category."
                )
        series = self._to_native(column)
        return series.cast(dtype) if column.type == original.type else series

    def _assemble_columns(self, columns: dict[str, Any], is_new_table: bool = False) -> Any:
        import polars as pl

        if not self.has_names:
            return columns[_SERIES_NAME].alias(self.data.name)
        table = pl.DataFrame({name: series.alias(name) for name, series in columns.items()})
        return table.lazy() if isinstance(self.data, pl.LazyFrame) else table

    def _to_arrow(self, name: str) -> pa.Array | None:
        """Convert a column, with 128-bit integers as decimals, or return None if Arrow cannot."""
        import polars as pl

        series = self._columns[name].to_native()
        if series.dtype == pl.Object:
            return None
        try:
            return series.to_arrow()
        except pa.ArrowInvalid:
            return series.cast(pl.Decimal(38, 0)).to_arrow() if series.dtype.is_integer() else None


def to_polars(container: Container, result: FilledTable, table: ParsedTable) -> Any:
    """Convert a result to a Polars DataFrame, without an index, as scikit-learn does."""
    if isinstance(container, PolarsFrame) and container.has_names:
        return container.restore(result, table).lazy().collect()
    frame = container.to_pandas(result).rename(columns=str)
    arrow_table = pa.Table.from_pandas(frame, preserve_index=False)
    return _import_narwhals().from_arrow(arrow_table, backend="polars").to_native()


def _import_narwhals() -> ModuleType:
    try:
        import narwhals.stable.v2
    except ImportError as error:
        raise ImportError(
            "Polars and Arrow data needs Narwhals: pip install 'jaximpute[frames]'"
        ) from error
    return narwhals.stable.v2
