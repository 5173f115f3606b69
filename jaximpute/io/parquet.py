"""Parquet files: written back with their own columns, physical types and codecs."""

import contextlib
import dataclasses
import inspect
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from jaxtyping import Int

from jaximpute.errors import DataError
from jaximpute.io import formats
from jaximpute.io.table_file import TableFile
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.reshape.base import FilledTable

_UNNAMED_INDEXES = ("__index_level_0__", "__null_dask_index__")
# Spark trusts this copy of the schema, and would not see an added column.
_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
# Without a buffer, Arrow reads a whole row group before it returns any batch.
_BUFFER_BYTES = 2**16


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ParquetFile(TableFile):
    """A Parquet file, with its original Arrow `table`."""

    table: pa.Table
    metadata: pq.FileMetaData

    @classmethod
    def read(cls, path: Path, parse_options: ParseOptions) -> Self:
        """Read a whole file, unless its footer shows that it is too large."""
        with open_parquet(path) as file:
            metadata = file.metadata
            formats.check_cell_count(metadata.num_rows * metadata.num_columns, path)
        with open_parquet(path, find_int96_unit(path)) as file:
            table = file.read()
        return cls(
            frame=to_frame(table), parse_options=parse_options, table=table, metadata=metadata
        )

    def has_format(self, suffix: str) -> bool:
        return suffix in formats.PARQUET_SUFFIXES

    def write_copy(self, table: FilledTable, path: Path, filled_columns: Sequence[str]) -> None:
        result = replace_columns(self.table, table.frame, table.source, filled_columns)
        pq.write_table(result, path, **get_writer_options(self.metadata, result.schema))


@contextlib.contextmanager
def open_parquet(path: Path, int96_unit: str = "ns") -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, and raise `DataError` if the block finds it damaged."""
    try:
        with pq.ParquetFile(
            path,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
        ) as file:
            yield file
    except (MemoryError, PermissionError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is damaged or is not Parquet ({error}).") from None


def find_int96_unit(path: Path) -> str:
    """Return "ns", unless an INT96 timestamp such as 9999-12-31 would overflow in that unit."""
    with open_parquet(path, "us") as file:
        names = [column.path for column in file.schema if column.physical_type == "INT96"]
        for batch in file.iter_batches(columns=names) if names else ():
            try:
                for column in batch.columns:
                    if not pa.types.is_timestamp(column.type):  # It is nested.
                        return "us"
                    column.cast(pa.timestamp("ns", column.type.tz))
            except pa.ArrowInvalid:
                return "us"
    return "ns"


def get_writer_options(metadata: pq.FileMetaData, schema: pa.Schema) -> dict[str, Any]:
    """Return the options that write `schema` with the physical types and codecs of `metadata`."""
    columns = list(metadata.schema)
    options: dict[str, Any] = {
        "use_deprecated_int96_timestamps": "INT96" in {column.physical_type for column in columns},
        "use_compliant_nested_type": not any(".list.item" in column.path for column in columns),
    }
    if "store_decimal_as_integer" in inspect.signature(pq.ParquetWriter).parameters:
        options["store_decimal_as_integer"] = any(
            column.logical_type.type == "DECIMAL" and column.physical_type.startswith("INT")
            for column in columns
        )
    if metadata.num_row_groups:
        chunks = map(metadata.row_group(0).column, range(len(columns)))
        codecs = {
            chunk.path_in_schema: chunk.compression.replace("UNCOMPRESSED", "NONE")
            for chunk in chunks
        }
        # Arrow names a codec that it can read but not write, such as Hadoop's LZ4, UNKNOWN.
        codecs = {path: codec.replace("UNKNOWN", "LZ4") for path, codec in codecs.items()}
        first_codec = codecs[columns[0].path]
        is_uniform = set(codecs.values()) == {first_codec}
        by_column = dict.fromkeys(schema.names, first_codec) | codecs
        options["compression"] = first_codec if is_uniform else by_column
    return options


def get_index_name(schema: pa.Schema) -> str | None:
    """Return the column in which pandas or Dask stored an index that only numbers the rows."""
    fields = (field for field in schema if pa.types.is_integer(field.type))
    return next((field.name for field in fields if field.name in _UNNAMED_INDEXES), None)


def to_frame(table: pa.Table) -> pd.DataFrame:
    """Convert `table` without loss. Only the column of `get_index_name` becomes the index."""
    frame = table.to_pandas(
        ignore_metadata=True, integer_object_nulls=True, types_mapper=_get_exact_dtype
    )
    index_name = get_index_name(table.schema)
    return frame.set_index(index_name).rename_axis(None) if index_name else frame


def replace_columns(
    original: pa.Table,
    frame: pd.DataFrame,
    source: Int[np.ndarray, "rows"],
    filled_columns: Collection[str],
) -> pa.Table:
    """Return `original` with the fills, rows and columns of `frame`.

    Args:
      original: The table that was read.
      frame: The result of `to_frame`, filled. It may have added columns after the others.
      source: For each row of `frame`, its index in `original`, or -1.
      filled_columns: The columns to take from `frame`. Of the others, only added rows are taken.
    """
    index_name = get_index_name(original.schema)
    if index_name:
        frame = frame.assign(**{index_name: frame.index})
    is_added = source < 0
    indices = np.where(is_added, len(original) + is_added.cumsum() - 1, source)
    is_reordered = not np.array_equal(indices, np.arange(len(original)))
    fields = []
    columns = []
    for field, column in zip(original.schema, original.columns, strict=True):
        if is_reordered:
            added = pa.array(frame[field.name][is_added], field.type, from_pandas=True)
            chunks = column.chunks + getattr(added, "chunks", [added])
            column = pa.chunked_array(chunks, field.type).take(indices)
        if field.name in filled_columns:
            filled = pa.array(frame[field.name], field.type, from_pandas=True)
            # A gap that is not filled stays NaN or null, whichever it was.
            column = pc.coalesce(filled, column) if pa.types.is_floating(field.type) else filled
        fields.append(field.with_nullable(field.nullable or column.null_count > 0))
        columns.append(column)

    result = pa.table(columns, schema=pa.schema(fields, original.schema.metadata))
    for name in frame.columns.difference(original.column_names, sort=False):
        result = append_column(result, name, pa.array(frame[name]))
    return result


def append_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    """Return `table` with one more column, and without Spark's copy of its old schema."""
    metadata = dict(table.schema.metadata or {})
    metadata.pop(_SPARK_SCHEMA_KEY, None)
    return table.append_column(name, column).replace_schema_metadata(metadata)


def _get_exact_dtype(arrow_type: pa.DataType) -> pd.api.extensions.ExtensionDtype | None:
    """Return a dtype for the types whose default conversion loses digits."""
    if pa.types.is_integer(arrow_type):
        return pd.api.types.pandas_dtype(str(arrow_type).replace("u", "U").replace("i", "I"))
    if pa.types.is_decimal(arrow_type) or arrow_type == pa.time64("ns"):
        return pd.ArrowDtype(arrow_type)
    return None
