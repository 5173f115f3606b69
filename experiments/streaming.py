"""Measure the memory, speed and resumption of training from a memory-mapped file.

Usage: ``python experiments/streaming.py``

Each run is a subprocess. The in-memory baseline trains the same network on the first rows of the
file. Each timed run starts with the file evicted from the page cache. Peak memory is the largest
RssAnon in /proc, polled every 10 ms, so the script needs Linux.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

VARIABLE_COUNT = 8
BLOCK_ROWS = 2**20
IN_MEMORY_ROWS = 2**18
VALIDATION_ROWS = 2**13

RunResult = dict[str, Any]

app = typer.Typer()


def write_data(path: Path, gigabytes: float, length: int) -> None:
    """Write noisy sines with a fifth of the cells missing.

    The shape is (series, `length`, variables), or (rows, variables) if `length` is 0.
    """
    row_count = int(gigabytes * 2**30) // (4 * VARIABLE_COUNT)
    shape: tuple[int, ...] = (row_count, VARIABLE_COUNT)
    if length:
        shape = (row_count // length, length, VARIABLE_COUNT)
    values = np.lib.format.open_memmap(path, "w+", np.float32, shape)
    rows = values.reshape(-1, VARIABLE_COUNT)
    rng = np.random.default_rng(0)
    angles = np.arange(BLOCK_ROWS)[:, None] / 5 + np.arange(VARIABLE_COUNT)
    signal_block = np.sin(angles).astype(np.float32)
    for start in range(0, len(rows), BLOCK_ROWS):
        block = rows[start : start + BLOCK_ROWS]
        uniform = rng.random(block.shape, np.float32)
        block[:] = np.where(uniform < 0.2, np.nan, signal_block[: len(block)] + (uniform - 0.6) / 2)
    values.flush()


@app.command(hidden=True)
def train(
    path: Path,
    method: str,
    steps: int,
    in_memory: bool = False,
    checkpoints: str = "",
    kill: bool = False,
) -> None:
    """Train once and print a digest of the weights. `kill` sends SIGKILL after half the steps."""
    from jaximpute import registry
    from jaximpute.models.base import Problem
    from jaximpute.network import fit_networks
    from jaximpute.panel import Panel
    from jaximpute.training.fingerprint import compute_fingerprint

    enable_speed_logging()
    values = np.load(path, mmap_mode="r")
    rows_per_item = values[0].size // VARIABLE_COUNT
    validation_count = VALIDATION_ROWS // rows_per_item
    panel = Panel.from_samples(values[:-validation_count])
    model, recipe = registry.load_method(method, registry.NETWORKS)(Problem(panel))
    if in_memory:
        panel = Panel.from_samples(np.array(values[: IN_MEMORY_ROWS // rows_per_item]))
    validation = Panel.from_samples(values[-validation_count:])
    is_selected = np.random.default_rng(1).random(validation.values.shape) < 0.1
    validation_mask = validation.observed & is_selected
    trained_steps = []

    def record_round(entry: dict[str, float]) -> None:
        trained_steps.append(entry["step"])
        if kill and entry["step"] >= steps / 2:
            os.kill(os.getpid(), signal.SIGKILL)

    recipe = dataclasses.replace(recipe, steps=steps)
    options: dict[str, Any] = {"checkpoints": checkpoints or None, "callback": record_round}
    (network,) = fit_networks(model, recipe, panel, (validation, validation_mask), **options)
    digest = compute_fingerprint((network.params, network.history))
    print(json.dumps({"digest": digest, "first_round_end": trained_steps[0]}))


@app.command(hidden=True)
def fit(path: Path, steps: int) -> None:
    """Fit the default `Imputer` to the file, and print its held-out MAE and the linear method's."""
    import jaximpute

    enable_speed_logging()
    report = jaximpute.Imputer(steps=steps).fit(np.load(path, mmap_mode="r")).report_
    print(json.dumps({"mae": report.mae.mean(), "linear_mae": report.linear_mae.mean()}))


def enable_speed_logging() -> None:
    """Print the throughput that the library logs, which excludes compilation and validation."""
    logging.getLogger("jaximpute.speed").setLevel(logging.INFO)
    logging.getLogger("jaximpute.speed").addHandler(logging.StreamHandler(sys.stdout))


def evict_from_page_cache(path: Path) -> None:
    """Make the next run read `path` from the disk, as it would a file larger than the memory."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_subcommand(*arguments: Any, expected_status: int = 0) -> RunResult:
    """Run a subcommand of this script, and return its JSON output, throughput and peak memory."""
    command = [sys.executable, __file__, *map(str, arguments)]
    peak_kilobytes = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            match = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            if match:
                peak_kilobytes = max(peak_kilobytes, int(match[1]))
            time.sleep(0.01)
        output = process.communicate()[0]
    if process.returncode != expected_status:
        raise SystemExit(f"{command} had status {process.returncode}, not {expected_status}.")
    result = {"peak_gigabytes": peak_kilobytes * 1024 / 1e9}
    if expected_status == 0:
        result |= json.loads(output.splitlines()[-1])
        rate_text = re.findall(r"([\d,]+) samples a second", output)[0]
        result["rate"] = float(rate_text.replace(",", ""))
    return result


def compare_rates(path: Path, method: str, step_count: int, repeat_count: int) -> list[RunResult]:
    """Print the throughput of in-memory and of streamed training, and return the streamed runs."""
    streamed_runs = []
    rate_ratios = []
    for _ in range(repeat_count):
        baseline = run_subcommand("train", path, method, step_count, "--in-memory")
        evict_from_page_cache(path)
        streamed = run_subcommand("train", path, method, step_count)
        streamed_runs.append(streamed)
        rate_ratios.append(streamed["rate"] / baseline["rate"])
        print(
            f"Samples a second: {baseline['rate']:,.0f} in memory, {streamed['rate']:,.0f} streamed"
        )
    print(f"Median streamed rate: {statistics.median(rate_ratios):.1%} of the in-memory rate")
    return streamed_runs


def check_resumption(
    path: Path, method: str, step_count: int, expected_digest: str
) -> list[RunResult]:
    """Kill and resume a run, print whether it ends with `expected_digest`, and return both runs."""
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_directory = Path(directory, "checkpoints")
        arguments = ["train", path, method, step_count, "--checkpoints", checkpoint_directory]
        killed = run_subcommand(*arguments, "--kill", expected_status=-signal.SIGKILL)
        resumed = run_subcommand(*arguments)
    is_identical = resumed["digest"] == expected_digest
    print(f"First round after resuming ended at step {resumed['first_round_end']} of {step_count}")
    print(f"Weights and history identical to the uninterrupted run: {is_identical}")
    return [killed, resumed]


def report_estimator_fit(path: Path, step_count: int) -> None:
    """Print the peak memory, throughput and held-out error of `Imputer.fit` on the file."""
    run = run_subcommand("fit", path, step_count)
    print(f"Imputer.fit: {run['peak_gigabytes']:.2f} GB, {run['rate']:,.0f} samples a second")
    print(
        f"Its held-out MAE: {run['mae']:.3f}, and {run['linear_mae']:.3f} for linear interpolation"
    )


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context,
    gigabytes: Annotated[float, typer.Option(help="The size of the file, in GiB.")] = 4.0,
    length: Annotated[
        int, typer.Option(help="The steps in each series; 0 makes one long series.")
    ] = 0,
    method: str = "cellnet",
    steps: int = 2000,
    repeats: Annotated[int, typer.Option(help="How many pairs of runs to time.")] = 3,
    resume: Annotated[bool, typer.Option(help="Also kill a run, and resume it.")] = True,
    estimator: Annotated[bool, typer.Option(help="Also fit an Imputer to the file.")] = True,
    path: Annotated[
        Path | None, typer.Option(help="A .npy file to keep, and to reuse if it exists.")
    ] = None,
) -> None:
    """Measure the memory, speed and resumption of training from a memory-mapped file."""
    if context.invoked_subcommand:
        return
    with tempfile.TemporaryDirectory() as directory:
        path = path or Path(directory, "values.npy")
        if not path.exists():
            write_data(path, gigabytes, length)
        shape = np.load(path, mmap_mode="r").shape
        print(f"{method} on {shape} float32, {path.stat().st_size / 1e9:.2f} GB")
        streamed_runs = compare_rates(path, method, steps, repeats)
        if resume:
            streamed_runs += check_resumption(path, method, steps, streamed_runs[0]["digest"])
        peak_gigabytes = max(run["peak_gigabytes"] for run in streamed_runs)
        print(f"Peak RssAnon while streaming: {peak_gigabytes:.2f} GB")
        if estimator:
            report_estimator_fit(path, steps)


if __name__ == "__main__":
    app()
