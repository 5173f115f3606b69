"""Benchmarks in subprocesses, so that an abort or a hang loses only one result.

A job has two phases. It first prepares, which is mostly compilation, and returns a function that
measures. Several jobs prepare concurrently, and then each measures while the others are idle.
"""

from __future__ import annotations

import multiprocessing
import os
import pkgutil
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

_MAX_REASON_LENGTH = 200
_MIN_SAMPLE_COUNT = 3
# The seconds that a worker has to clean up after its job, and to exit after a crash or a kill.
_CLEANUP_TIMEOUT = 3
_EXIT_TIMEOUT = 10


class Job(NamedTuple):
    """A benchmark to run in a subprocess.

    Attributes:
      entry_point: The ``"module:function"`` that prepares the job and returns the function that
        measures. It is a string so that only the subprocess imports JAX, which claims the device.
      arguments: The arguments of that function.
    """

    entry_point: str
    arguments: tuple[Any, ...] = ()


class Failure(NamedTuple):
    """The result of a job that raised an exception, crashed, timed out or failed a check."""

    reason: str


def run_jobs(jobs: Sequence[Job], timeout: float, max_concurrency: int = 1) -> Iterator[Any]:
    """Run each of `jobs` in a new subprocess.

    Args:
      jobs: The jobs.
      timeout: The time limit of each phase of a job, in seconds.
      max_concurrency: The number of jobs that prepare at the same time.

    Yields:
      The measurement of each job, or a `Failure`, in the order of `jobs`.
    """
    for start in range(0, len(jobs), max_concurrency):
        yield from _run_concurrently(jobs[start : start + max_concurrency], timeout)


def measure_median_seconds(
    runners: Mapping[str, Callable[[], int]], min_seconds: float
) -> dict[str, float]:
    """Time several functions in alternation, so that a change in machine load affects them equally.

    Args:
      runners: Functions that block until their work is complete, and return its iteration count.
      min_seconds: The minimum total duration. Each runner is also called at least three times.

    Returns:
      The median seconds per iteration of each runner.
    """
    samples: dict[str, list[float]] = {name: [] for name in runners}
    sample_count = 0
    deadline = time.perf_counter() + min_seconds
    while sample_count < _MIN_SAMPLE_COUNT or time.perf_counter() < deadline:
        for name, runner in runners.items():
            start_time = time.perf_counter()
            iteration_count = runner()
            samples[name].append((time.perf_counter() - start_time) / iteration_count)
        sample_count += 1
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def _run_concurrently(jobs: Sequence[Job], timeout: float) -> list[Any]:
    """Prepare all of `jobs` concurrently, and then measure them one at a time."""
    with tempfile.TemporaryDirectory() as log_directory:
        workers = [_Worker(job, Path(log_directory, str(index))) for index, job in enumerate(jobs)]
        try:
            start_time = time.monotonic()
            failures = [worker.receive_message(timeout, start_time) for worker in workers]
            results = []
            for worker, failure in zip(workers, failures, strict=True):
                results.append(worker.run_measurement(timeout) if failure is None else failure)
            return results
        finally:
            for worker in workers:
                worker.stop_process()


class _Worker:
    """The subprocess of one job.

    It sends None when the job is prepared, and the measurement when that is requested. It sends a
    `Failure` in place of either if the job raises an exception.
    """

    def __init__(self, job: Job, log_path: Path) -> None:
        self.job = job
        self._log_path = log_path
        self._log_path.touch()
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_run_job, args=(job, child_connection, log_path))
        self._process.start()
        child_connection.close()

    def receive_message(self, timeout: float, start_time: float) -> Any:
        """Return the next message, or a `Failure` if none arrives by ``start_time + timeout``."""
        remaining_seconds = max(start_time + timeout - time.monotonic(), 0)
        try:
            if self._connection.poll(remaining_seconds):
                return self._connection.recv()
        except (EOFError, OSError):
            return self._describe_crash()
        self._process.kill()
        return Failure(f"timed out after {timeout:g} s")

    def run_measurement(self, timeout: float) -> Any:
        """Request the measurement of the prepared job, and return it or a `Failure`."""
        try:
            self._connection.send("measure")
        except OSError:
            return self._describe_crash()
        return self.receive_message(timeout, time.monotonic())

    def stop_process(self) -> None:
        """Close the connection, and kill the process if it does not exit."""
        self._connection.close()
        self._process.join(_CLEANUP_TIMEOUT)
        self._process.kill()
        # A process that is blocked in the GPU driver may survive the signal.
        self._process.join(_EXIT_TIMEOUT)

    def _describe_crash(self) -> Failure:
        """Return a `Failure` with the exit status of the process and the last line of its log."""
        self._process.join(_EXIT_TIMEOUT)
        exit_code = self._process.exitcode or 0
        cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit status {exit_code}"
        reason = f"the process crashed ({cause})"
        log_lines = self._log_path.read_text(errors="replace").strip().splitlines()
        if log_lines:
            reason += f": {log_lines[-1]}"
        return Failure(reason[:_MAX_REASON_LENGTH])


def _run_job(job: Job, connection: Connection, log_path: Path) -> None:
    """Run `job` in the subprocess, with stdout and stderr redirected to `log_path`."""
    # By default JAX preallocates most of a GPU's memory, which leaves none for the other workers.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with log_path.open("w") as log_file:
        for descriptor in (1, 2):
            os.dup2(log_file.fileno(), descriptor)
    try:
        measure = pkgutil.resolve_name(job.entry_point)(*job.arguments)
        connection.send(None)
        connection.recv()
        connection.send(measure())
    except Exception as error:
        one_line_reason = " ".join(f"{type(error).__name__}: {error}".split())
        connection.send(Failure(one_line_reason[:_MAX_REASON_LENGTH]))
