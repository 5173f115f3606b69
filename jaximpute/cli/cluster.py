"""The executor of a directory's tasks: a Dask cluster, local worker processes, or this process."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import dask
import distributed
from dask.core import flatten
from dask.delayed import Delayed
from distributed.system import MEMORY_LIMIT
from rich.progress import track

from jaximpute.cli.console import create_console
from jaximpute.cli_support.process import count_usable_cores
from jaximpute.errors import JaximputeError, OptionError

# The memory that a worker needs to fill a block.
_MIN_WORKER_BYTES = 2.5e9
# A worker spills other results to disk to stay within this limit.
_MAX_WORKER_BYTES = 4e9
# A task that fails, as on a transient error of a network file system, is run this many more times.
_RETRY_COUNT = 2
# The seconds for which a scheduler may have no worker, while they start or restart.
_WORKER_TIMEOUT = 60
# Tasks hold pickled objects of these packages.
_MATCHED_PACKAGES = ("jaximpute", "dask", "pandas", "pyarrow")

TaskRunner = Callable[[Sequence[Delayed]], object]


@contextlib.contextmanager
def start_workers(scheduler: str | None, is_single_block: bool) -> Iterator[TaskRunner]:
    """Start or connect to workers, and make them Dask's default scheduler.

    Args:
      scheduler: The address of a Dask scheduler, or None for this machine.
      is_single_block: Whether the table is so small that this process fills it sooner than new
        processes start.

    Yields:
      A function that runs tasks to completion.

    Raises:
      OptionError: If `scheduler` cannot be reached, or its workers have other package versions.
      JaximputeError: If there are no workers, or a task repeatedly kills its worker.
    """
    if is_single_block and not scheduler:
        with dask.config.set(scheduler="synchronous"):
            yield dask.compute
        return
    with contextlib.ExitStack() as stack:
        if scheduler:
            client = stack.enter_context(_connect_client(scheduler))
        else:
            cluster = stack.enter_context(_create_local_cluster())
            client = stack.enter_context(distributed.Client(cluster))
        _wait_for_workers(client)
        _check_versions(client)
        stack.enter_context(dask.config.set(scheduler=functools.partial(_compute_graph, client)))
        try:
            yield functools.partial(_run_with_progress, client)
        except distributed.KilledWorker as error:
            raise JaximputeError(
                "Workers died repeatedly, possibly because they are out of memory: each needs "
                f"{_MIN_WORKER_BYTES / 1e9} GB. The finished partitions are kept. ({error})"
            ) from None


def _connect_client(scheduler: str) -> distributed.Client:
    try:
        return distributed.Client(scheduler)
    except (OSError, ValueError) as error:
        raise OptionError(f"--scheduler {scheduler} cannot be reached: {error}") from None


def _create_local_cluster() -> distributed.LocalCluster:
    """Start a single-threaded worker for each core, as far as memory allows."""
    worker_count = max(1, min(count_usable_cores(), int(MEMORY_LIMIT / _MIN_WORKER_BYTES)))
    return distributed.LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=int(min(_MAX_WORKER_BYTES, MEMORY_LIMIT / worker_count)),
        dashboard_address=None,
        # A task's error is raised in this process, so it need not be logged too.
        silence_logs=logging.CRITICAL,
        # Workers cannot share an accelerator, because JAX preallocates its memory.
        env={"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu"},
    )


def _wait_for_workers(client: distributed.Client) -> None:
    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT)
    except TimeoutError:
        raise JaximputeError(
            f"The scheduler {client.scheduler.address} has had no workers for {_WORKER_TIMEOUT} "
            "seconds. Start some with `dask worker`, and repeat the command."
        ) from None


def _check_versions(client: distributed.Client) -> None:
    """Raise `OptionError` if a worker lacks one of `_MATCHED_PACKAGES`, or has another version."""
    for package in _MATCHED_PACKAGES:
        expected = importlib.metadata.version(package)
        versions = client.run(importlib.metadata.version, package, on_error="return")
        for worker, version in versions.items():
            if version != expected:
                actual = f"{package} {version}" if isinstance(version, str) else f"no {package}"
                raise OptionError(
                    f"The worker {worker} has {actual}, but this command has {package} "
                    f"{expected}. Install the same version on every worker."
                )


def _iterate_completed(
    client: distributed.Client, futures: Iterable[distributed.Future]
) -> Iterator[distributed.Future]:
    """Yield `futures` as they finish. Raise the first error, or one if all the workers leave."""
    pending = set(futures)
    while pending:
        try:
            completed, pending = distributed.wait(pending, _WORKER_TIMEOUT, "FIRST_COMPLETED")
        except TimeoutError:
            _wait_for_workers(client)
            continue
        for future in completed:
            if future.status == "error":
                future.result()
            yield future


def _compute_graph(client: distributed.Client, graph: Any, keys: Any, **options: Any) -> Any:
    """Compute `keys` as `client.get` does, with retries. This is a Dask scheduler function."""
    futures = client.get(graph, keys, sync=False, retries=_RETRY_COUNT, **options)
    list(_iterate_completed(client, flatten(futures)))
    return client.gather(futures)


def _run_with_progress(client: distributed.Client, tasks: Sequence[Delayed]) -> None:
    """Run `tasks` with retries and a progress bar, and raise the first error."""
    futures = client.compute(list(tasks), retries=_RETRY_COUNT)
    console = create_console()
    completed_futures = track(
        _iterate_completed(client, futures),
        description="Filling",
        total=len(futures),
        console=console,
        disable=not console.is_terminal,
    )
    for future in completed_futures:
        future.result()
