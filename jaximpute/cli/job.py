"""The input and output files of one run of a command."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaximpute.calibration.conformal import check_level
from jaximpute.cli.console import print_lines
from jaximpute.cli.memory import reuse_freed_memory
from jaximpute.cli_support import cache
from jaximpute.errors import OptionError
from jaximpute.estimators.base import Estimator
from jaximpute.estimators.options import get_parse_options
from jaximpute.io import formats, outputs
from jaximpute.io.inputs import read_file
from jaximpute.io.table_file import TableFile
from jaximpute.io.table_region import ReadOptions
from jaximpute.locations import check_local_input, check_local_output
from jaximpute.tables.limits import MAX_CELLS

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg")
# A draw of a small table takes about as much time and memory as this many cells.
_MIN_CELLS_PER_DRAW = 5_000


@dataclasses.dataclass(frozen=True)
class Job:
    """The options of a command that are not parameters of its estimator, named as their flags.

    Attributes:
      source_status: The status of the input file before it is read, if it is a regular file.
      overwritten_input: `out`, if it is that file.
    """

    source: Path
    out: Path | None = None
    intervals: Path | None = None
    components: Path | None = None
    scores: Path | None = None
    plot: Path | None = None
    model: Path | None = None
    save_model: Path | None = None
    level: float = 0.9
    sheet: str | None = None
    range: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    data_line: int | None = None
    overwrite: bool = False
    source_status: os.stat_result | None = None
    overwritten_input: Path | None = None

    @classmethod
    def pop_from(cls, options: dict[str, Any], is_directory: bool = False) -> Job:
        """Remove the job's options from `options`, and validate them before any work is done.

        Args:
          options: The options that were passed to the command.
          is_directory: Whether the input and output are directories of Parquet files.

        Returns:
          The job.

        Raises:
          OptionError: If ``--level`` is invalid, or a path is remote or cannot be written.
        """
        names = [field.name for field in dataclasses.fields(cls) if field.name in options]
        source_status = outputs.get_input_status(options["source"])
        job = cls(**{name: options.pop(name) for name in names}, source_status=source_status)
        if job.out and outputs.is_same_file(job.out, source_status):
            job = dataclasses.replace(job, overwritten_input=job.out)
        check_level(job.level)
        job._check_paths_are_local()
        job._check_outputs(is_directory)
        return job

    def read_input(self, estimator: Estimator) -> TableFile:
        """Read the input file, and set its detected decimal separator on `estimator`."""
        parse_options = get_parse_options(estimator)
        column_sentinels = [sentinel for _, sentinel in parse_options.column_missing]
        sentinels = (*parse_options.missing, *column_sentinels)
        read_options = ReadOptions(
            self.encoding, self.header_line, self.data_line, self.sheet, self.range, sentinels
        )
        reuse_freed_memory()
        input_file = read_file(self.source, read_options, parse_options)
        for note in input_file.notes:
            print_lines(note)
        estimator.set_params(decimal=input_file.parse_options.decimal)
        return input_file

    def stage_outputs(self) -> contextlib.AbstractContextManager[Callable[[Path], Path]]:
        """Return a context that delivers the files and the model written in it: all, or none."""
        return outputs.stage_outputs(self.source_status, self.overwritten_input)

    @contextlib.contextmanager
    def enable_checkpoints(self, estimator: Estimator, trains_network: bool) -> Iterator[None]:
        """Checkpoint the fit of `estimator` in the cache, until the context exits normally."""
        if self.model or not trains_network or not self.out:
            yield
            return
        with cache.lock_checkpoint_directory(self.out) as directory:
            estimator.set_params(checkpoints=directory, progress=True)
            yield

    def save_estimator(self, estimator: Estimator) -> None:
        """Save `estimator` if ``--save-model`` is set, without this file's decimal separator."""
        if self.save_model:
            estimator.set_params(decimal=None).save(self.save_model)

    def print_output_paths(self) -> None:
        """Print the paths that the command has written."""
        paths = [path for path in (*self._get_output_files().values(), self.save_model) if path]
        names = ["standard output" if path == Path("-") else str(path) for path in paths]
        print_lines(f"Wrote {', '.join(names)}")

    def _get_output_files(self) -> dict[str, Path | None]:
        return {
            "-o": self.out,
            "--intervals": self.intervals,
            "--components": self.components,
            "--scores": self.scores,
            "--plot": self.plot,
        }

    def _check_paths_are_local(self) -> None:
        check_local_input("IN", self.source)
        if self.model:
            check_local_input("--model", self.model)
        for flag, path in self._get_output_files().items():
            if path:
                check_local_output(flag, path)
        if self.save_model:
            check_local_output("--save-model", self.save_model)

    def _check_outputs(self, is_directory: bool) -> None:
        """Raise an error if an output has an unsupported format, or would destroy other data."""
        if not is_directory:
            output_files = {flag: path for flag, path in self._get_output_files().items() if path}
            for path in output_files.values():
                formats.check_suffix(path)
            outputs.check_outputs(self.source_status, output_files, self.overwrite)
        if self.plot and self.plot.suffix.lower() not in _IMAGE_SUFFIXES:
            raise OptionError(
                f"--plot must end in one of {', '.join(_IMAGE_SUFFIXES)}, but is {self.plot}."
            )
        if self.save_model:
            from jaximpute.saving.directory import check_replaceable  # Deferred: it imports JAX.

            check_replaceable(self.save_model)


def check_draw_count(draw_count: int, cells_per_draw: int) -> None:
    """Raise `OptionError` if the draws together exceed the limit on a table's cells."""
    max_draw_count = MAX_CELLS // max(cells_per_draw, _MIN_CELLS_PER_DRAW)
    if draw_count > max(max_draw_count, 1):
        raise OptionError(
            f"--draws {draw_count} exceeds the limit of {max_draw_count:,} draws for a result of "
            f"{cells_per_draw:,} cells. Run the command several times, each with another --seed."
        )
