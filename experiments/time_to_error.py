"""Measure how soon CellNet matches PyPOTS's best error on PhysioNet.

Usage: ``python experiments/time_to_error.py``

Each peer trains for `peer_seconds`, and its evaluation is not timed. The target is the lowest
validation MAE that any peer reaches. CellNet's step count then doubles until it reaches that
target. Each step count runs in a new process with an empty compilation cache, and is timed from
the loaded data to the filled test split.
"""

from __future__ import annotations

import dataclasses
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import typer

from jaximpute import metrics
from jaximpute.datasets.protocols import BenchmarkProtocol, load_physionet_protocol
from jaximpute.panel import Panel

# Each peer's batch size and learning rate.
PEERS = {"saits": (32, 1e-3), "helix": (8, 2e-3)}
_MAX_DOUBLINGS = 6


class Measurement(NamedTuple):
    """A method's training time, and its MAE on the validation split and on the test split."""

    method: str
    seconds: float
    validation: float
    test: float


def compute_errors(
    protocol: BenchmarkProtocol, fill_panel: Callable[[Panel], np.ndarray]
) -> tuple[float, float]:
    """Return the MAE on the protocol's validation cells and on its test cells."""
    splits = protocol.splits
    validation_fills = fill_panel(splits.validation.hide(protocol.validation_mask))
    test_fills = fill_panel(splits.test.hide(protocol.test_mask))
    return (
        metrics.mae(splits.validation.values, validation_fills, protocol.validation_mask),
        metrics.mae(splits.test.values, test_fills, protocol.test_mask),
    )


def measure_peer(method: str, max_seconds: float) -> Measurement:
    """Train a PyPOTS model for `max_seconds`, and return its best measurement on validation."""
    import pypots_cases

    protocol = load_physionet_protocol()
    batch_size, learning_rate = PEERS[method]
    training = pypots_cases.train_incrementally(
        method, protocol.splits.train, batch_size, learning_rate
    )
    measurements = []
    last_evaluation_seconds = 0.0
    for seconds, fill_panel in training:
        is_finished = seconds >= max_seconds
        # An evaluation takes as long as half an epoch, so a run has at most about 30 of them.
        if is_finished or seconds - last_evaluation_seconds > max_seconds / 30:
            last_evaluation_seconds = seconds
            errors = compute_errors(protocol, fill_panel)
            measurements.append(Measurement(f"PyPOTS {method}", seconds, *errors))
        if is_finished:
            break
    return min(measurements, key=lambda measurement: measurement.validation)


def measure_cellnet(step_count: int, size: Any) -> Measurement:
    """Train CellNet for `step_count` steps with an empty compilation cache, and score it."""
    from jaximpute.cli_support.process import tune_jax

    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
        tune_jax()

        from jaximpute.models import cellnet
        from jaximpute.models.base import Problem
        from jaximpute.network import fit_networks

        protocol = load_physionet_protocol()
        train = protocol.splits.train
        start_time = time.perf_counter()
        model, recipe = cellnet.design(Problem(train, size))
        recipe = dataclasses.replace(recipe, steps=step_count)
        (network,) = fit_networks(model, recipe, train, validation=None)
        network.fill(protocol.splits.test.hide(protocol.test_mask))
        seconds = time.perf_counter() - start_time
        errors = compute_errors(protocol, network.fill)
        return Measurement(f"cellnet, {size}, {step_count} steps", seconds, *errors)


def run_in_subprocess(measure: Callable[..., Measurement], *arguments: Any) -> Measurement:
    """Call `measure` in a new process, and print and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        measurement = executor.submit(measure, *arguments).result()
    print(measurement, flush=True)
    return measurement


def main(
    peer_seconds: float = 600,
    target: Annotated[
        float | None, typer.Option(help="A validation MAE to reach, instead of the peers' best.")
    ] = None,
    size: str = "small",
    min_steps: int = 250,
    out: Path = Path("runs/time_to_error.csv"),
) -> None:
    """Measure how soon CellNet matches PyPOTS's best validation MAE on PhysioNet."""
    measurements = []
    if target is None:
        measurements = [run_in_subprocess(measure_peer, method, peer_seconds) for method in PEERS]
        target = min(measurement.validation for measurement in measurements)
    for doubling in range(_MAX_DOUBLINGS):
        measurements.append(run_in_subprocess(measure_cellnet, min_steps * 2**doubling, size))
        if measurements[-1].validation <= target:
            break
    out.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(measurements).round(4).to_csv(out, index=False)


if __name__ == "__main__":
    typer.run(main)
