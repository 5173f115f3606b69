"""A directory of Parquet files as one table, read in parts that fit in memory."""

import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaximpute.errors import DataError
from jaximpute.io import formats, parquet

PART_CELLS = 2**23

_NULL_KEY = "__HIVE_DEFAULT_PARTITION__"
# These formats keep deleted and uncommitted files beside the live ones.
_TRANSACTION_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Apache Hudi",
    "metadata/*.metadata.json": "Apache Iceberg",
}


class Part(NamedTuple):
    """Consecutive rows of one file: whole `row_groups`, or one batch of a large row group.

    Attributes:
      name: The file's path, relative to the dataset's root.
      keys: The partition keys in that path, as in ``station=pier/``.
    """

    name: Path
    keys: dict[str, Any]
    row_groups: tuple[int, ...]
    batch_index: int
    first_row: int
    row_count: int


class ParquetDataset(NamedTuple):
    """The files under `root`.

    Attributes:
      file_schema: The columns that any file has.
      key_schema: The partition keys in their paths.
      int96_unit: The unit in which every file's INT96 timestamps are read.
    """

    root: Path
    file_schema: pa.Schema
    key_schema: pa.Schema
    int96_unit: str
    max_part_rows: int

    @classmethod
    def open(cls, root: Path) -> tuple[Self, list[Part]]:
        """Read the files' footers, and split the table into parts.

        Raises:
          DataError: If there is no Parquet file, one is damaged, or their columns are incompatible.
        """
        names = list_parquet_files(root)
        if not names:
            raise DataError(
                f"{root} holds no Parquet file. A directory is one table of such files."
            )
        units = {parquet.find_int96_unit(root / name) for name in names}
        int96_unit = "us" if "us" in units else "ns"
        schemas = []
        footers = []
        for name in names:
            with parquet.open_parquet(root / name, int96_unit) as file:
                schemas.append(file.schema_arrow)
                footers.append(file.metadata)
        schema = _unify_schemas(schemas, root)
        keys = _parse_partition_keys(names)
        dataset = cls(root, schema, keys.schema, int96_unit, max(1, PART_CELLS // len(schema)))
        files = zip(names, keys.to_pylist() or [{}] * len(names), footers, strict=True)
        return dataset, [part for file in files for part in dataset._split_file(*file)]

    @property
    def schema(self) -> pa.Schema:
        """All the columns. A key may be in the files as well as in their paths."""
        keys = [key for key in self.key_schema if key.name not in self.file_schema.names]
        return pa.schema([*self.file_schema, *keys])

    def create_empty_frame(self) -> pd.DataFrame:
        """Return a frame with the dataset's columns and no rows."""
        return parquet.to_frame(self.schema.empty_table())

    def read_frame(self, part: Part) -> pd.DataFrame:
        """Read `part`, indexed by row within its file unless the file stores an index."""
        table = self._read_table(part, self.schema)
        try:
            frame = parquet.to_frame(table.cast(self.schema))
        except pa.ArrowInvalid as error:
            raise DataError(
                f"{self.root / part.name} has a value that the other files' type for its column "
                f"cannot hold ({error}). Give that column one type in all the files."
            ) from None
        has_index = parquet.get_index_name(table.schema)
        return frame if has_index else frame.set_axis(frame.index + part.first_row)

    def build_filled_table(
        self, part: Part, frame: pd.DataFrame, filled_columns: Collection[str]
    ) -> pa.Table:
        """Return `part` with the fills of `frame`. Unfilled columns keep their file's types."""
        table = self._read_table(part, self.file_schema)
        fields = [
            field.with_type(self.file_schema.field(field.name).type)
            if field.name in filled_columns
            else field
            for field in table.schema
        ]
        table = table.cast(pa.schema(fields, table.schema.metadata))
        # If rows were added, `frame` does not say which, so all of them are converted from it.
        source = np.arange(len(frame)) if len(frame) == len(table) else np.full(len(frame), -1)
        frame = frame.drop(columns=self.schema.names[len(self.file_schema) :])
        return parquet.replace_columns(table, frame, source, filled_columns)

    def _read_table(self, part: Part, schema: pa.Schema) -> pa.Table:
        """Read the columns of `schema` in the file's own types. Absent ones are keys, or null."""
        with parquet.open_parquet(self.root / part.name, self.int96_unit) as file:
            batches = file.iter_batches(self.max_part_rows, part.row_groups)
            batch = itertools.islice(batches, part.batch_index, part.batch_index + 1)
            row_count = sum(file.metadata.row_group(index).num_rows for index in part.row_groups)
            is_whole = row_count == part.row_count
            table = (
                file.read_row_groups(part.row_groups) if is_whole else pa.Table.from_batches(batch)
            )
        for field in schema:
            if field.name not in table.schema.names:
                column = pa.repeat(pa.scalar(part.keys.get(field.name), field.type), len(table))
                table = parquet.append_column(table, field.name, column)
        return table.select(schema.names)

    def _split_file(
        self, name: Path, keys: dict[str, Any], footer: pq.FileMetaData
    ) -> Iterator[Part]:
        """Join small row groups, and split large ones. An empty file is one empty part."""
        sizes = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
        offsets = [0, *itertools.accumulate(sizes)]
        starts = [0]
        for index in range(1, len(sizes)):
            if offsets[index + 1] - offsets[starts[-1]] > self.max_part_rows:
                starts.append(index)
        for start, stop in itertools.pairwise([*starts, len(sizes)]):
            first_rows = range(offsets[start], offsets[stop], self.max_part_rows) or [
                offsets[start]
            ]
            for batch_index, first_row in enumerate(first_rows):
                row_count = min(offsets[stop] - first_row, self.max_part_rows)
                yield Part(name, keys, tuple(range(start, stop)), batch_index, first_row, row_count)


def list_visible_files(root: Path) -> list[Path]:
    """Return the relative paths of the files under `root`, with part 2 before part 10.

    Symbolic links are followed. Names that start with . or _ are skipped, as by other readers.

    Raises:
      DataError: If a link is broken or circular, or the directory belongs to a transactional table.
    """
    names = []
    visited = set()
    for directory, subdirectories, files in root.walk(on_error=_raise, follow_symlinks=True):
        if directory.resolve() in visited:
            raise DataError(f"{directory} is a second path to {directory.resolve()}. Remove one.")
        visited.add(directory.resolve())
        for pattern, format_name in _TRANSACTION_LOGS.items():
            if any(directory.glob(pattern)):
                raise DataError(
                    f"{directory} belongs to a table in {format_name} format, in which some files "
                    "are deleted versions. Export the table to plain Parquet first."
                )
        subdirectories[:] = filter(_is_visible, subdirectories)
        for path in (directory / name for name in filter(_is_visible, files)):
            if not path.exists():
                raise DataError(f"{path} is a broken link.")
            names.append(path.relative_to(root))
    return sorted(
        names, key=lambda name: re.sub(r"\d+", lambda match: match[0].zfill(20), name.as_posix())
    )


def list_parquet_files(root: Path) -> list[Path]:
    """Return the visible files that are Parquet, by their suffix or, as Hive's, their content."""
    return [name for name in list_visible_files(root) if _is_parquet(root / name)]


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "_"))


def _raise(error: OSError) -> None:
    raise error


def _is_parquet(path: Path) -> bool:
    if path.suffix or not path.is_file():
        return path.suffix.lower() in formats.PARQUET_SUFFIXES
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _unify_schemas(schemas: list[pa.Schema], root: Path) -> pa.Schema:
    """Return a schema that holds every file, whatever its dictionary encodings and zone names."""
    types_by_name: dict[str, list[pa.DataType]] = {}
    for field in itertools.chain(*schemas):
        types_by_name.setdefault(field.name, []).append(field.type)
    fields = []
    for name, file_types in types_by_name.items():
        types = list(dict.fromkeys(file_types))
        message = (
            f"The files in {root} disagree on the type of {name!r}: {', '.join(map(str, types))}."
        )
        if any(map(pa.types.is_decimal, types)) and any(map(pa.types.is_floating, types)):
            raise DataError(message)
        if len(types) > 1:
            zones = [arrow_type.tz for arrow_type in types if getattr(arrow_type, "tz", None)]
            types = [_normalize_type(arrow_type, zones) for arrow_type in types]
        try:
            candidates = [pa.schema({name: arrow_type}) for arrow_type in types]
            fields += pa.unify_schemas(candidates, promote_options="permissive")
        except pa.ArrowException:
            raise DataError(message) from None
    return pa.schema(fields)


def _normalize_type(arrow_type: pa.DataType, zones: list[str]) -> pa.DataType:
    """Decode a dictionary, and show instants in the first of `zones`."""
    if pa.types.is_dictionary(arrow_type):
        return arrow_type.value_type
    return (
        pa.timestamp(arrow_type.unit, zones[0]) if getattr(arrow_type, "tz", None) else arrow_type
    )


def _parse_partition_keys(names: list[Path]) -> pa.Table:
    """Return a row of keys for each file. Unlike in `pyarrow.dataset`, ``id=007`` stays text."""
    keys_by_file = [
        dict(segment.split("=", 1) for segment in name.parent.parts if "=" in segment)
        for name in names
    ]
    columns = {}
    for key in dict.fromkeys(itertools.chain(*keys_by_file)):
        values = [keys.get(key, _NULL_KEY) for keys in keys_by_file]
        is_integer = all(
            re.fullmatch(rf"0|-?[1-9]\d{{0,17}}|{_NULL_KEY}", value) for value in values
        )
        texts = pa.array(
            [None if value == _NULL_KEY else unquote(value) for value in values], pa.string()
        )
        columns[unquote(key)] = texts.cast(pa.int64()) if is_integer else texts
    return pa.table(columns)
