"""The output directory of a filled dataset: written file by file, and published as a whole."""

import collections
import contextlib
import functools
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from jaximpute.atomic_write import copy_permissions, link_or_copy, write_atomically
from jaximpute.errors import OptionError, OutputError
from jaximpute.io import formats, parquet
from jaximpute.io.parquet_dataset import ParquetDataset, Part, list_parquet_files
from jaximpute.scratch import LockState, try_lock_directory

_METADATA_KEY = b"jaximpute"
# Readers of Parquet skip a hidden directory.
_WORK_DIRECTORY = ".jaximpute-unfinished"


class RunMetadata(NamedTuple):
    """What a filled file's footer records.

    Attributes:
      job: The fingerprint of the run's input and options.
      filled: By variable, the number of filled cells.
      left: By variable, the number of cells that are still missing.
    """

    job: str
    filled: dict[str, int]
    left: dict[str, int]
    notes: list[str]

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the record in the footer of `path`, or None if there is no readable one."""
        try:
            return cls(**json.loads((pq.read_schema(path).metadata or {})[_METADATA_KEY]))
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
            return None

    @classmethod
    def combine(cls, paths: Iterable[Path]) -> Self:
        """Return the sum of the records in the files at `paths`."""
        records = list(filter(None, map(cls.read, paths)))
        filled: collections.Counter[str] = collections.Counter()
        left: collections.Counter[str] = collections.Counter()
        for record in records:
            filled.update(record.filled)
            left.update(record.left)
        notes = dict.fromkeys(note for record in records for note in record.notes)
        return cls(records[0].job, dict(filled), dict(left), list(notes))


def check_output_directory(source: Path, root: Path, names: Collection[Path]) -> None:
    """Raise `OptionError` unless the filled files `names` of `source` can be written to `root`."""
    # Spark and Dask do give directories such suffixes, but then the input has one too.
    file_suffixes = (*formats.PARQUET_SUFFIXES, ".csv", ".xlsx")
    has_file_suffix = root.suffix != source.suffix and root.suffix.lower() in file_suffixes
    if not root.is_dir() and (root == Path("-") or root.exists() or has_file_suffix):
        raise OptionError(f"The output {root} must be a directory, since {source} is one.")
    inputs = {(source / parent).resolve() for name in names for parent in name.parents}
    output = root.resolve()
    if any(output.is_relative_to(path) or path.is_relative_to(output) for path in inputs):
        raise OptionError(f"The output {root} must not overlap the input {source}.")
    for name in list_parquet_files(root) if root.exists() else []:
        if name not in names or not RunMetadata.read(root / name):
            raise OptionError(
                f"The output {root} holds {name}, which is not a filled file of this input. "
                "Choose a new directory."
            )


class DatasetWriter(NamedTuple):
    """Writes the filled `dataset` to `root`. A run with the same `fingerprint` resumes the work."""

    dataset: ParquetDataset
    root: Path
    fingerprint: str

    @property
    def work_directory(self) -> Path:
        """The private directory of this run's finished parts and files, and of its model."""
        return self.root / _WORK_DIRECTORY / self.fingerprint

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other runs, and discard the unfinished work of any with another fingerprint."""
        parent = self.work_directory.parent
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with try_lock_directory(parent) as state:
            if state is LockState.BUSY:
                raise OptionError(f"Another run is writing to {self.root}.")
            for directory in set(parent.glob("*/")) - {self.work_directory}:
                shutil.rmtree(directory)
            self.work_directory.mkdir(exist_ok=True)
            yield
        shutil.rmtree(parent, ignore_errors=True)

    def get_work_path(self, name: Path, part: Part | None = None) -> Path:
        """Return the path of the filled file `name`, or of one `part` of it, until publication."""
        digest = hashlib.sha256(bytes(name)).hexdigest()[:16]
        return self.work_directory / (f"{digest}-{part.first_row}" if part else digest)

    def is_finished(self, path: Path) -> bool:
        """Return whether `path` is a complete file from a run with this fingerprint."""
        metadata = RunMetadata.read(path)
        return metadata is not None and metadata.job == self.fingerprint

    def find_unfinished_files(self, names: Collection[Path]) -> list[Path]:
        """Return the files that no run with this fingerprint has written or published."""
        is_published = all(self.is_finished(self.root / name) for name in names)
        for name in names:
            if is_published and not self.get_work_path(name).exists():
                link_or_copy(self.root / name, self.get_work_path(name))
        return [name for name in names if not self.is_finished(self.get_work_path(name))]

    def write_file(
        self, path: Path, name: Path, tables: Iterator[pa.Table], metadata: RunMetadata
    ) -> None:
        """Write `tables` to `path`, with the physical types and codecs of the input file `name`."""
        first = next(tables)
        footer = {**(first.schema.metadata or {}), _METADATA_KEY: json.dumps(metadata._asdict())}
        schema = first.schema.with_metadata(footer)
        options = parquet.get_writer_options(pq.read_metadata(self.dataset.root / name), schema)
        with (
            write_atomically() as transaction,
            pq.ParquetWriter(transaction.stage(path), schema, **options) as writer,
        ):
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)

    def join_parts(self, name: Path, *paths: Path) -> None:
        """Concatenate the parts of the file `name`, with one of them in memory at a time."""
        read = functools.partial(
            pq.ParquetFile, coerce_int96_timestamp_unit=self.dataset.int96_unit
        )
        # Added rows may have made a column nullable in only some parts.
        schema = pa.unify_schemas([read(path).schema_arrow for path in paths])
        tables = (read(path).read().cast(schema) for path in paths)
        self.write_file(self.get_work_path(name), name, tables, RunMetadata.combine(paths))

    def publish(self, parts_by_name: Mapping[Path, Sequence[Part]]) -> None:
        """Replace `root` with the finished files, in the enclosing transaction if there is one.

        Raises:
          OutputError: If a file is missing, or has fewer rows than its input.
        """
        for name, parts in parts_by_name.items():
            path = self.get_work_path(name)
            row_count = sum(part.row_count for part in parts)
            if not self.is_finished(path) or pq.read_metadata(path).num_rows < row_count:
                path.unlink(missing_ok=True)
                raise OutputError(
                    f"The filled {name} is missing or incomplete. Check that every worker sees "
                    f"{self.root}, and repeat the command to resume."
                )
        root = self.root.resolve()
        # A mount point cannot be renamed, and the shell would lose a renamed working directory.
        is_fixed = root.is_mount() or Path.cwd().is_relative_to(root)
        with write_atomically() as transaction:
            if is_fixed or not os.access(root.parent, os.W_OK):
                # The old files are removed first, so that no reader sees old and new together.
                transaction.before_commit.append(lambda: _remove_files(root, parts_by_name))
                directory = root
            else:
                directory = transaction.stage(self.root)
                ignore = shutil.ignore_patterns(_WORK_DIRECTORY)
                shutil.copytree(root, directory, True, ignore, link_or_copy)
                _remove_files(directory, parts_by_name)
            for name in parts_by_name:
                path = directory / name
                path.parent.mkdir(parents=True, exist_ok=True)
                if directory == root:
                    path = transaction.stage(path)
                link_or_copy(self.get_work_path(name), path)
                copy_permissions(root / name, path)


def _remove_files(directory: Path, names: Iterable[Path]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)
