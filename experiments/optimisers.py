"""Compare Adam with Muon for each neural baseline.

Usage: ``python experiments/optimisers.py``

The score is the MAE with 30% of the observed values in PhysioNet's validation split masked.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import typer

from jaximpute import masks, metrics, registry
from jaximpute.experiments import physionet
from jaximpute.experiments.study import Preset, StudyOptions
from jaximpute.models.base import Problem
from jaximpute.network import fit_networks

BASELINES = ("saits", "brits", "gru-d", "gp-vae", "naomi")


def main(data_dir: Path | None = None, out: Path = Path("runs/optimisers.csv")) -> None:
    """Print each baseline's validation MAE with each optimizer."""
    options = StudyOptions(Preset.QUICK, BASELINES, (), (0,), data_dir, False, out.parent)
    splits = physionet.load_splits(options)
    validation = splits.validation
    validation_mask = masks.hide_points(np.random.default_rng(0), validation.observed, 0.3)

    def measure_mae(method: str, optimizer_kind: str) -> float:
        design = registry.load_method(method, registry.NETWORKS)
        model, recipe = design(Problem(splits.train, "small", splits.label_outputs))
        optimizer = dataclasses.replace(recipe.optimizer, kind=optimizer_kind)
        recipe = dataclasses.replace(recipe, optimizer=optimizer)
        (network,) = fit_networks(model, recipe, splits.train, (validation, validation_mask))
        fills = network.fill(validation.hide(validation_mask))
        return metrics.mae(validation.values, fills, validation_mask)

    rows = [
        {"method": method, "adam": measure_mae(method, "adam"), "muon": measure_mae(method, "muon")}
        for method in BASELINES
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(out, index=False, float_format="%.4f")
    print(out.read_text())


if __name__ == "__main__":
    typer.run(main)
