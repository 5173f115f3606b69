"""Measure the time and peak memory of the public API and the commands, by method and size.

Usage: ``python experiments/interfaces.py``

Sizes are rows x columns, or subjects x observations for curves. One new process makes the library
calls in the order of the output columns, so `import` and `fit` include imports and compilation,
and `impute` does not. The command runs in another process, from CSV to CSV with an empty cache.

``--against-pandas`` instead compares ``jaximpute fill --method linear`` with a process that runs
pandas' `read_csv`, `interpolate` and `to_csv`, on files of several shapes.
"""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import typer

import jaximpute
from jaximpute import registry

SERIES_METHODS = ["auto", *registry.CLASSICAL_METHODS, *registry.NETWORKS]
CURVE_METHODS = [*registry.CURVE_CLASSICAL_METHODS, *registry.CURVE_NETWORKS]
SERIES_SIZES = ["300x4", "80000x16"]
CURVE_SIZES = ["150x5", "20000x8"]

PANDAS_SCRIPT = """
import sys
import pandas as pd

frame = pd.read_csv(sys.argv[1])
numeric = frame.select_dtypes("number").columns
frame[numeric] = frame[numeric].interpolate()
frame.to_csv(sys.argv[2], index=False)
"""


class FileShape(NamedTuple):
    """The shape of a CSV file with ISO timestamps. `decimals=None` writes all 17 digits."""

    column_count: int
    decimals: int | None
    missing_fraction: float
    rows_per_subject: int | None = None


FILE_SHAPES = {
    "tall": FileShape(10, 2, 0.1),
    "wide": FileShape(100, 3, 0.2),
    "narrow": FileShape(2, 2, 0.05),
    "subjects": FileShape(10, 2, 0.1, rows_per_subject=200),
    "17 digits": FileShape(10, None, 0.1),
}


class ProcessResult(NamedTuple):
    stdout: bytes
    seconds: float
    peak_gigabytes: float


def run_python(cache_directory: str, *arguments: Any) -> ProcessResult:
    """Run and measure a Python subprocess whose XDG_CACHE_HOME is `cache_directory`."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"XDG_CACHE_HOME": cache_directory}
    start_time = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
    stdout = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed with wait status {status}.")
    return ProcessResult(stdout, time.perf_counter() - start_time, usage.ru_maxrss / 2**20)


def write_shaped_file(shape: FileShape, cell_count: int, path: Path) -> None:
    """Write AR(1) series. Half of the missing cells are isolated, and half are in runs of 20."""
    from scipy.signal import lfilter

    from jaximpute.io.table_file import write_frame

    rng = np.random.default_rng(0)
    row_count = cell_count // shape.column_count
    innovations = rng.normal(size=(row_count, shape.column_count))
    values = lfilter([1], [1, -0.99], innovations, axis=0) + rng.uniform(0, 90, shape.column_count)
    run_draws = rng.random((row_count // 20 + 1, shape.column_count)).repeat(20, axis=0)
    cell_draws = rng.random(values.shape)
    values[np.minimum(run_draws[:row_count], cell_draws) < shape.missing_fraction / 2] = np.nan
    if shape.decimals is not None:
        values = values.round(shape.decimals)

    frame = pd.DataFrame(values).add_prefix("sensor")
    ids, minutes = np.divmod(np.arange(row_count), shape.rows_per_subject or row_count)
    frame.insert(0, "time", np.datetime64("2015-01-01T00:00:00") + minutes.astype("timedelta64[m]"))
    if shape.rows_per_subject:
        frame.insert(0, "id", ids)
    write_frame(frame, path)


def compare_with_pandas(shape_name: str, cell_count: int) -> dict[str, Any]:
    """Measure linear interpolation of one file by the command and by pandas."""
    shape = FILE_SHAPES[shape_name]
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "in.csv")
        # A child inherits its parent's peak memory, so this process must never hold the table.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_shaped_file, (shape, cell_count, input_path))
        flags = ["-o", Path(directory, "out.csv"), "--method", "linear"]
        if shape.rows_per_subject:
            flags += ["--id", "id"]
        command_run = run_python(directory, "-m", "jaximpute", "fill", input_path, *flags)
        pandas_run = run_python(
            directory, "-c", PANDAS_SCRIPT, input_path, Path(directory, "pandas.csv")
        )
    return {
        "shape": shape_name,
        "size": f"{cell_count // shape.column_count}x{shape.column_count}",
        "jaximpute": command_run.seconds,
        "pandas": pandas_run.seconds,
        "ratio": command_run.seconds / pandas_run.seconds,
        "jaximpute GB": command_run.peak_gigabytes,
        "pandas GB": pandas_run.peak_gigabytes,
    }


def simulate_input(method: str, size: str) -> pd.DataFrame:
    """Simulate a table of series or of curves, whichever `method` takes."""
    from jaximpute.datasets import sensors

    row_count, column_count = map(int, size.split("x"))
    if method in SERIES_METHODS:
        truth = sensors.simulate(row_count, column_count, start="1900-01-01")
        return sensors.punch_gaps(truth).reset_index()
    rng = np.random.default_rng(0)
    times = rng.random((row_count, column_count))
    phases = rng.exponential(size=(row_count, 1))
    values = np.sin(6 * times + phases) + rng.normal(0, 0.2, times.shape)
    ids = np.arange(row_count).repeat(column_count)
    return pd.DataFrame({"id": ids, "time": times.ravel(), "value": values.ravel()})


def time_library_calls(method: str, input_path: Path, step_count: int | None) -> dict[str, float]:
    """Return the seconds of each public call on the table at `input_path`."""
    is_series = method in SERIES_METHODS
    frame = pd.read_csv(input_path, parse_dates=["time"] if is_series else False)
    model_directory = input_path.with_name("model")
    seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def record_time(name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        seconds[name] = time.perf_counter() - start_time

    with record_time("import"):
        estimator_class: Any = jaximpute.Imputer if is_series else jaximpute.CurveImputer
    with record_time("fit"):
        estimator = estimator_class(method, steps=step_count).fit(frame)
    if is_series:
        with record_time("transform"):
            estimator.transform(frame)
        with record_time("interval"):
            estimator.interval(frame)
        with record_time("impute"):
            jaximpute.impute(frame, method=method, steps=step_count)
    else:
        with record_time("predict"):
            estimator.predict(frame)
    with record_time("save"):
        estimator.save(model_directory)
    with record_time("load"):
        jaximpute.load(model_directory)
    return seconds


def measure_method(method: str, size: str, step_count: int | None) -> dict[str, Any]:
    """Measure the library calls and the command, each in a new process."""
    flags = ["--method", method]
    if step_count and method in registry.NETWORKS | registry.CURVE_NETWORKS:
        flags += ["--steps", str(step_count)]
    subcommand = "fill" if method in SERIES_METHODS else "curves"
    with tempfile.TemporaryDirectory() as directory:
        input_path = Path(directory, "in.csv")
        output_path = Path(directory, "out.csv")
        simulate_input(method, size).to_csv(input_path, index=False)
        library_run = run_python(directory, __file__, "--table", input_path, *flags)
        command_run = run_python(
            directory, "-m", "jaximpute", subcommand, input_path, "-o", output_path, *flags
        )
    return {
        "method": method,
        "size": size,
        **json.loads(library_run.stdout),
        "GB": library_run.peak_gigabytes,
        "command": command_run.seconds,
        "command GB": command_run.peak_gigabytes,
    }


def measure_methods(
    methods: list[str] | None, sizes: list[str] | None, step_count: int | None
) -> Iterator[dict[str, Any]]:
    """Yield a result for each method and size. None selects the defaults."""
    for method in methods or SERIES_METHODS + CURVE_METHODS:
        default_sizes = SERIES_SIZES if method in SERIES_METHODS else CURVE_SIZES
        for size in sizes or default_sizes:
            yield measure_method(method, size, step_count)


def main(
    method: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    size: Annotated[
        list[str] | None, typer.Option(help="Default: a small and a large one.")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(help="Training steps. A small count exposes the fixed costs.")
    ] = None,
    against_pandas: Annotated[
        bool, typer.Option(help="Compare the command with pandas instead.")
    ] = False,
    cells: Annotated[int, typer.Option(help="Cells per file, with --against-pandas.")] = 10_000_000,
    out: Path = Path("runs/interfaces.csv"),
    table: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Measure the time and peak memory of the public API and the commands."""
    if table and method:
        # This is the subprocess that `measure_method` starts.
        print(json.dumps(time_library_calls(method[0], table, steps)))
        return
    results: Iterator[dict[str, Any]]
    if against_pandas:
        results = (compare_with_pandas(shape_name, cells) for shape_name in FILE_SHAPES)
    else:
        results = measure_methods(method, size, steps)
    rows = []
    out.parent.mkdir(parents=True, exist_ok=True)
    for result in results:
        rows.append(result)
        pd.DataFrame(rows).round(2).to_csv(out, index=False)
    print(pd.DataFrame(rows).round(2).to_string(index=False, na_rep=""))


if __name__ == "__main__":
    typer.run(main)
