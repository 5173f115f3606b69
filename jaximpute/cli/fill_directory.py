"""``jaximpute fill``, for a directory of Parquet files."""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaximpute import registry
from jaximpute.cli.console import print_lines
from jaximpute.cli.estimator_setup import create_estimator
from jaximpute.cli.job import Job
from jaximpute.cli.summary import print_directory_summary
from jaximpute.custom_methods import compute_source_digest, is_custom_method
from jaximpute.distributed import blocks
from jaximpute.distributed.block_filling import FilledRows
from jaximpute.distributed.task_graph import build_fill_tasks
from jaximpute.errors import OptionError, OutputError
from jaximpute.estimators import pipeline
from jaximpute.estimators.imputer import Imputer
from jaximpute.io.dataset_writer import DatasetWriter, RunMetadata, check_output_directory
from jaximpute.io.outputs import stage_outputs
from jaximpute.io.parquet_dataset import (
    ParquetDataset,
    Part,
    list_parquet_files,
    list_visible_files,
)
from jaximpute.tables.summary import summarize_schema

# isort: split
# These follow `jaximpute.distributed`, whose error says how to install Dask if it is missing.
import dask
from dask.delayed import Delayed

from jaximpute.cli.cluster import start_workers

_SINGLE_FILE_OPTIONS = (
    "intervals",
    "draws",
    "plot",
    "level",
    "sheet",
    "range",
    "encoding",
    "header_line",
    "data_line",
    "overwrite",
)

# The task that fills each partition, by its file's relative path and its first row in that file.
FillTasks = Mapping[tuple[Path, int], Delayed]


def fill_directory(options: dict[str, Any]) -> None:
    """Fill each input file that an earlier run with the same `options` has not finished."""
    _check_no_single_file_options(options)
    scheduler = options.pop("scheduler", None)
    add_flags = options.pop("flags", False)
    job = Job.pop_from(options, is_directory=True)
    assert job.out
    imputer = create_estimator(Imputer, options, job.model)

    run_options = {**options, "flags": add_flags}
    fingerprint = _compute_fingerprint(job, run_options)
    dataset, partitions = ParquetDataset.open(job.source.absolute())
    partitions_by_file: dict[Path, list[Part]] = {}
    for partition in partitions:
        partitions_by_file.setdefault(partition.name, []).append(partition)
    check_output_directory(job.source, job.out, partitions_by_file)
    writer = DatasetWriter(dataset, job.out.absolute(), fingerprint)

    row_count = sum(partition.row_count for partition in partitions)
    is_single_block = row_count * len(dataset.schema) <= blocks.BLOCK_CELLS
    with start_workers(scheduler, is_single_block) as run_tasks, writer.lock():
        unfinished_files = _find_unfinished_files(writer, list(partitions_by_file))
        shared_dataset = blocks.wrap_argument(dataset)
        frames = [
            dask.delayed(ParquetDataset.read_frame)(shared_dataset, blocks.wrap_argument(partition))
            for partition in partitions
        ]
        if not job.model:
            imputer = _fit_or_resume(
                job, imputer, frames, row_count, writer.work_directory / "model"
            )
        _check_added_rows_have_files(dataset, imputer)
        if unfinished_files:
            filler = pipeline.create_block_filler(imputer)._replace(add_flags=add_flags)
            example = dataset.create_empty_frame()
            tasks = build_fill_tasks(frames, example, filler, record_warnings=True)
            partition_keys = [(partition.name, partition.first_row) for partition in partitions]
            fill_tasks = dict(zip(partition_keys, tasks, strict=True))
            schema = imputer.fitted_.schema
            filled_columns = frozenset([schema.value] if schema.value else schema.targets)
            file_tasks = [
                _build_file_task(writer, partitions_by_file[name], fill_tasks, filled_columns)
                for name in unfinished_files
            ]
            run_tasks(file_tasks)

        if _compute_fingerprint(job, run_options) != fingerprint:
            raise OutputError(
                f"{job.source} or the model changed during the run, so nothing was written. Run "
                "the command again."
            )
        with stage_outputs(_get_strictest_status(dataset.root, list(partitions_by_file))):
            writer.publish(partitions_by_file)
            job.save_estimator(imputer)

    totals = RunMetadata.combine(writer.root / name for name in partitions_by_file)
    visible_files = list_visible_files(dataset.root)
    skipped_files = [name for name in visible_files if name not in partitions_by_file]
    print_directory_summary(totals, imputer.report_, skipped_files)
    job.print_output_paths()


def _check_no_single_file_options(options: Mapping[str, Any]) -> None:
    for name in _SINGLE_FILE_OPTIONS:
        if options.get(name):
            flag = "--" + name.replace("_", "-")
            raise OptionError(
                f"{flag} is for a single file, and {options['source']} is a directory."
            )


def _compute_fingerprint(job: Job, options: Mapping[str, Any]) -> str:
    """Return a digest of a run's input files, options and code."""
    paths = [job.source.absolute() / name for name in list_parquet_files(job.source)]
    if job.model:
        paths += sorted(job.model.absolute().rglob("*"))
    file_states = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    version = importlib.metadata.version("jaximpute")
    source_digest = compute_source_digest(options.get("method", "auto"))
    identity = (file_states, sorted(options.items()), version, source_digest)
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _get_strictest_status(root: Path, file_names: Sequence[Path]) -> os.stat_result:
    """Return the status of the input file or directory that the fewest users can read."""
    statuses = [root.stat(), *((root / name).stat() for name in file_names)]
    return min(statuses, key=lambda status: status.st_mode & (stat.S_IRGRP | stat.S_IROTH))


def _find_unfinished_files(writer: DatasetWriter, file_names: Sequence[Path]) -> list[Path]:
    """Return the files that are not filled yet, and print how many others are."""
    unfinished_files = writer.find_unfinished_files(file_names)
    finished_count = len(file_names) - len(unfinished_files)
    if finished_count:
        print_lines(
            f"Kept {finished_count:,} of {len(file_names):,} files, which are filled already."
        )
    return unfinished_files


def _fit_or_resume(
    job: Job, imputer: Imputer, frames: Sequence[Delayed], row_count: int, model_path: Path
) -> Imputer:
    """Return the model that an interrupted run saved at `model_path`, or else fit and save one.

    A fit on an accelerator need not be repeatable, and all files must be filled by one model.
    """
    from jaximpute.saving.records import load  # Deferred: it imports JAX.

    if model_path.exists():
        print_lines("Resuming with the model of the interrupted run.")
        return load(model_path, imputer.method if is_custom_method(imputer.method) else None)
    with job.enable_checkpoints(imputer, imputer.method not in registry.CLASSICAL_METHODS):
        _, sample = pipeline.fit_imputer(imputer, pipeline.sample_partitions(imputer, frames))
        imputer.save(model_path)
    # The schema is printed now, so that the user can interrupt a run with a wrong one.
    sample_row_count = len(sample.columns.frame)
    if sample_row_count < row_count:
        print_lines(f"Fitted to a sample of {sample_row_count:,} of the {row_count:,} rows. In it:")
    print_lines(*summarize_schema(sample, imputer.fitted_.encoding))
    return imputer


def _check_added_rows_have_files(dataset: ParquetDataset, imputer: Imputer) -> None:
    """Raise `OptionError` if an added row could contradict the Hive keys in its file's path.

    An added row is written to the file of a neighbouring row of the same subject.
    """
    schema = imputer.fitted_.schema
    hive_keys = dataset.key_schema.names
    if imputer.add_rows is not False and schema.variable in hive_keys:
        raise OptionError(
            f"The files are partitioned by {schema.variable!r}, so rows cannot be added for the "
            "variables that a time lacks. Pass --no-add-rows to fill only the existing rows."
        )
    non_id_keys = [name for name in hive_keys if name not in schema.id]
    if imputer.add_rows and non_id_keys:
        raise OptionError(
            f"The files are partitioned by {non_id_keys[0]!r}, so --add-rows cannot determine "
            "which file an absent time belongs in. Omit --add-rows or, if that column is constant "
            "within each subject, add it to --id."
        )


def _build_file_task(
    writer: DatasetWriter,
    partitions: Sequence[Part],
    fill_tasks: FillTasks,
    filled_columns: frozenset[str],
) -> Delayed:
    """Return the task that writes the output file of `partitions`.

    It does not depend on the partitions that an earlier run finished, so Dask skips their blocks.
    """
    name = partitions[0].name
    shared_writer = blocks.wrap_argument(writer)

    def build_write_task(partition: Part, path: Path) -> Delayed:
        filled = fill_tasks[name, partition.first_row]
        arguments = map(blocks.wrap_argument, (partition, filled_columns))
        return dask.delayed(_write_partition)(filled, shared_writer, path, *arguments)

    if len(partitions) == 1:
        return build_write_task(partitions[0], writer.get_work_path(name))
    fragments = []
    for partition in partitions:
        path = writer.get_work_path(name, partition)
        fragments.append(path if writer.is_finished(path) else build_write_task(partition, path))
    return dask.delayed(DatasetWriter.join_parts)(shared_writer, name, *fragments)


def _write_partition(
    filled: FilledRows,
    writer: DatasetWriter,
    path: Path,
    partition: Part,
    filled_columns: frozenset[str],
) -> Path:
    """Write a filled partition to `path`, with its cell counts and notes in the footer."""
    table = writer.dataset.build_filled_table(partition, filled.rows.frame, filled_columns)
    filled_counts = filled.counts.filled.to_dict()
    unfilled_counts = filled.counts.unfilled.to_dict()
    metadata = RunMetadata(writer.fingerprint, filled_counts, unfilled_counts, list(filled.notes))
    writer.write_file(path, partition.name, iter([table]), metadata)
    return path
