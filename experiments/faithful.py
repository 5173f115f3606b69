"""Compare jaximpute's baselines with PyPOTS's implementations on one PhysioNet split.

Usage: ``python experiments/faithful.py``

Both libraries get the same step count and batch size, and otherwise use their own defaults.
"""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pypots_cases
import typer

from jaximpute import metrics, registry
from jaximpute.datasets.protocols import load_physionet_protocol
from jaximpute.models.base import Problem
from jaximpute.network import fit_networks
from jaximpute.panel import Panel

METHODS = ("brits", "saits", "gp-vae")
BATCH_SIZE = 32


def fill_with_jaximpute(method: str, train: Panel, test: Panel, step_count: int) -> np.ndarray:
    """Train jaximpute's `method` on `train`, and return its fills of `test`."""
    design = registry.load_method(method, registry.NETWORKS)
    model, recipe = design(Problem(train))
    recipe = dataclasses.replace(recipe, steps=step_count, batch_size=BATCH_SIZE)
    (network,) = fit_networks(model, recipe, train, None)
    return network.fill(test)


def fill_with_pypots(method: str, train: Panel, test: Panel, epoch_count: int) -> np.ndarray:
    """Train PyPOTS's `method` on `train`, and return its fills of `test`."""

    def convert_to_dataset(panel: Panel) -> dict[str, np.ndarray]:
        return {"X": panel.values.reshape(len(panel.lengths), -1, panel.variable_count)}

    model = pypots_cases.build_model(method, BATCH_SIZE, epoch_count, train.variable_count)
    model.fit(convert_to_dataset(train))
    if method == "gp-vae":
        # GP-VAE returns samples, whose median minimizes the MAE.
        samples = model.impute(convert_to_dataset(test), n_sampling_times=20)
        fills = np.median(samples, axis=1)
    else:
        fills = model.impute(convert_to_dataset(test))
    return fills.reshape(test.values.shape)


def main(
    epochs: int = 5, data_dir: Path | None = None, out: Path = Path("runs/faithful.csv")
) -> None:
    """Print the test MAE of each baseline in both libraries."""
    protocol = load_physionet_protocol(data_dir)
    train = protocol.splits.train
    test = protocol.splits.test
    masked_test = test.hide(protocol.test_mask)
    step_count = epochs * math.ceil(len(train.lengths) / BATCH_SIZE)
    rows = []
    for method in METHODS:
        jaximpute_fills = fill_with_jaximpute(method, train, masked_test, step_count)
        pypots_fills = fill_with_pypots(method, train, masked_test, epochs)
        rows.append(
            {
                "method": method,
                "steps": step_count,
                "jaximpute": metrics.mae(test.values, jaximpute_fills, protocol.test_mask),
                "PyPOTS": metrics.mae(test.values, pypots_fills, protocol.test_mask),
            }
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(out, index=False, float_format="%.4f")
    print(out.read_text())


if __name__ == "__main__":
    typer.run(main)
