"""Measure the time, memory and error of filling a directory of Parquet files.

Usage: ``python experiments/beyond_memory.py``

Each table is one simulated series of 20 sensors, or 10 stations of 2 sensors with one file per
station. A table that fits in memory is also filled in memory, with the same method.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import psutil
import typer

import jaximpute
from jaximpute.datasets import sensors

SENSOR_COUNT = 20
STATION_COUNT = 10
ROWS_PER_FILE = 250_000
MAX_IN_MEMORY_MILLIONS = 25


def simulate_tables(
    million_cells: int, by_station: bool, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a complete table and a copy of it with gaps."""
    row_count = million_cells * 10**6 // SENSOR_COUNT
    truth = sensors.simulate(row_count, SENSOR_COUNT, start="1900-01-01", seed=seed)
    table = sensors.punch_gaps(truth, seed)
    if by_station:
        truth = stack_stations(truth)
        table = stack_stations(table)
    return truth.reset_index(), table.reset_index()


def stack_stations(table: pd.DataFrame) -> pd.DataFrame:
    """Turn each pair of columns into the rows of one station."""
    stations = {}
    for index, columns in enumerate(np.array_split(table.columns, STATION_COUNT)):
        stations[f"s{index}"] = table[columns].set_axis(["a", "b"], axis=1)
    return pd.concat(stations, names=["station"])


def write_parquet_files(table: pd.DataFrame, directory: Path, rows_per_file: int) -> None:
    """Create `directory`, and write `table` to it in consecutively numbered files."""
    directory.mkdir()
    for index, start in enumerate(range(0, len(table), rows_per_file)):
        rows = table[start : start + rows_per_file]
        rows.to_parquet(directory / f"{index:04}.parquet", index=False)


def measure_command(*arguments: str) -> tuple[float, float]:
    """Run ``jaximpute``, and return its seconds and the peak gigabytes of its largest process."""
    start_time = time.perf_counter()
    peak_bytes = 0
    command = [sys.executable, "-m", "jaximpute", *arguments]
    parent = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while parent.poll() is None:
        try:
            for process in [parent, *parent.children(recursive=True)]:
                peak_bytes = max(peak_bytes, process.memory_info().rss)
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    if parent.returncode:
        raise SystemExit(parent.returncode)
    return time.perf_counter() - start_time, peak_bytes / 1e9


def compute_mean_error(filled: pd.DataFrame, truth: pd.DataFrame, table: pd.DataFrame) -> float:
    """Return the MAE of the fills in each column's standard deviations, or NaN if a gap remains."""
    errors = []
    for name in truth.select_dtypes(float).columns:
        residuals = (filled[name] - truth[name])[table[name].isna()]
        errors.append(residuals.abs().mean(skipna=False) / truth[name].std())
    return float(np.mean(errors))


def main(
    millions: Annotated[list[int] | None, typer.Option(help="Sizes, in millions of cells.")] = None,
    method: Annotated[list[str] | None, typer.Option()] = None,
    by_station: bool = False,
    seed: int = 0,
) -> None:
    """Measure the time, memory and error of filling a directory of Parquet files."""
    id_column = "station" if by_station else None
    id_flags = ["--id", id_column] if id_column else []
    for million_cells in millions or [20, 100, 200]:
        truth, table = simulate_tables(million_cells, by_station, seed)
        rows_per_file = len(table) // STATION_COUNT if by_station else ROWS_PER_FILE
        with tempfile.TemporaryDirectory() as root:
            input_directory = Path(root, "in")
            write_parquet_files(table, input_directory, rows_per_file)
            for name in method or ["linear", "gaussian", "auto"]:
                output_directory = Path(root, name)
                flags = ["-o", str(output_directory), "--method", name, *id_flags]
                seconds, gigabytes = measure_command("fill", str(input_directory), *flags)
                error = compute_mean_error(pd.read_parquet(output_directory), truth, table)
                summary = (
                    f"{million_cells} million cells, {name}: "
                    f"{seconds:.0f} s, {gigabytes:.2f} GB, error {error:.5f}"
                )
                if million_cells <= MAX_IN_MEMORY_MILLIONS:
                    filled = jaximpute.impute(table, method=name, id=id_column)
                    summary += f"; in memory {compute_mean_error(filled, truth, table):.5f}"
                print(summary, flush=True)


if __name__ == "__main__":
    typer.run(main)
