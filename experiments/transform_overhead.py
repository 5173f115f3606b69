"""Measure the time that `Imputer.transform` spends outside its network.

Usage: ``python experiments/transform_overhead.py``

The fitted network is replaced by one that returns its input, and the whole call is timed. All other
work remains: reading, validating and scaling the array, both transfers, cutting and blending
windows, dispatch, and writing the result.
"""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import jax
import typer
from workload import Runner

import jaximpute
from jaximpute.autotuning.subprocess_runner import measure_median_seconds
from jaximpute.autotuning.synthetic_data import generate_series
from jaximpute.models.base import SeriesModel
from jaximpute.training.batch import Batch
from jaximpute.training.inference import Output


class Identity(SeriesModel):
    """A model that reads its inputs and does almost no work."""

    def __call__(self, batch: Batch, key: Any = None) -> Output:
        return Output((batch.values + batch.observed)[..., None])


def replace_model(imputer: jaximpute.Imputer, model: SeriesModel) -> jaximpute.Imputer:
    """Return a copy of `imputer` whose network runs `model`, but still transfers its weights."""
    ensemble = imputer.fitted_.ensemble
    *classical_candidates, candidate = ensemble.candidates
    network = dataclasses.replace(candidate.method, model=model)
    candidates = (*classical_candidates, dataclasses.replace(candidate, method=network))
    ensemble = dataclasses.replace(ensemble, candidates=candidates)
    result = copy.copy(imputer)
    result.fitted_ = imputer.fitted_._replace(ensemble=ensemble)
    return result


def main(series_count: int = 1024, seconds: float = 3.0) -> None:
    """Print the median time of `transform` with and without the network, on speed.py's data."""
    values, _ = generate_series(series_count)
    fitted = jaximpute.Imputer("st-impute", steps=1).fit(values[:64])

    def make_runner(imputer: jaximpute.Imputer) -> Runner:
        def run() -> int:
            imputer.transform(values)
            return 1

        run()  # This compiles the programs.
        return run

    runners = {
        "whole call": make_runner(fitted),
        "outside the network": make_runner(replace_model(fitted, Identity())),
    }
    for name, median in measure_median_seconds(runners, seconds).items():
        print(f"{name}: {1e3 * median:.1f} ms on {jax.devices()[0].device_kind}")


if __name__ == "__main__":
    typer.run(main)
