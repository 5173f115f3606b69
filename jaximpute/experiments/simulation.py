"""SAND's simulation: 10,000 curves at three densities, scored on 5,000 new true curves.

`oracle` is the best linear predictor under the true covariance, which no other method receives.
`sand-coarse` is `sand` without its SAND layer.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.curves.data import CurveProblem
from jaximpute.datasets import curves
from jaximpute.experiments import curve_study
from jaximpute.experiments.command_line import main
from jaximpute.experiments.curve_benchmark import CurveBenchmark
from jaximpute.experiments.reporting import print_table
from jaximpute.experiments.study import ResultRow, Run, Study, StudyOptions

# The authors' scores times 1000, by metric and method, at each of `curves.DENSITIES`.
_PUBLISHED_SCORES = {
    "mse": {
        "sand-paper": (146.5, 410.9, 758.1),
        "vt": (169.8, 436.7, 798.6),
        "vtp": (169.0, 425.3, 777.4),
        "cnp": (290.4, 551.3, 920.3),
        "gain": (261.9, 1767, 2065),
        "pace": (189.9, 450.0, 795.5),
        "face": (284.6, 488.2, 807.1),
        "mfpca": (224.7, 480.3, 787.1),
        "mice": (176.7, 721.6, 1416),
        "kernel": (262.9, 735.3, 1157),
    },
    "tv": {
        "sand-paper": (164.6, 196.8, 206.8),
        "vt": (218.2, 227.0, 230.6),
        "vtp": (179.9, 199.4, 210.2),
        "cnp": (198.9, 207.6, 211.9),
        "gain": (350.0, 743.3, 759.2),
        "pace": (187.1, 201.9, 209.5),
        "face": (198.9, 204.5, 209.5),
        "mfpca": (192.0, 204.0, 209.3),
        "mice": (233.1, 318.4, 332.7),
        "kernel": (273.8, 305.7, 263.3),
    },
}


def create_runs(options: StudyOptions) -> Iterator[Run]:
    """Create the oracle's run and then those of the other methods, at each density."""
    curve_count = 100 if options.is_smoke else 10_000
    train_count = curve_count * 9 // 10
    for density in options.parts:
        sample, _ = curves.simulate(curve_count, density, seed=0)
        train = sample.take(slice(train_count))
        validation = sample.take(slice(train_count, None))
        test, true_curves = curves.simulate(curve_count // 2, density, seed=1)
        benchmark = CurveBenchmark(
            density,
            CurveProblem(train, validation, curves.SIMULATION_GRID_SIZE),
            test,
            functools.partial(_compute_errors, true_curves),
            true_curves,
        )
        yield Run(f"{density}-oracle", test, functools.partial(_score_oracle, benchmark))
        yield from curve_study.create_runs(options, benchmark)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the tables and SAND's errors relative to the oracle's, and save the figures."""
    curve_study.write_report(options, results, "Simulation", _PUBLISHED_SCORES)
    # The oracle is the first run at each density.
    oracle_values = results.groupby(["setting", "metric"]).value.transform("first")
    ratios = results.assign(
        value=results.value / oracle_values, method=results.method + " " + results.metric
    )
    is_sand = results.method.isin(["sand", "sand-coarse"])
    is_error = results.metric.isin(["mse", "tv"])
    print_table(options.format_title("As a ratio to the oracle"), ratios[is_sand & is_error])


def _compute_errors(
    true_curves: Float[np.ndarray, "curves grid"], estimates: Float[np.ndarray, "curves grid"]
) -> dict[str, Float[np.ndarray, "curves"]]:
    """Return each curve's MSE, and the total variation of its error per grid interval."""
    errors = estimates - true_curves
    return {"mse": (errors**2).mean(1), "tv": np.abs(np.diff(errors)).mean(1)}


def _score_oracle(benchmark: CurveBenchmark, seeds: Sequence[int]) -> Iterator[ResultRow]:
    """Yield the scores of the simulation's true Gaussian model, which are equal for all seeds."""
    estimates = curves.simulation_law().estimate(benchmark.test).curves
    for seed in seeds:
        yield from benchmark.score_estimates("oracle", seed, estimates)


STUDY = Study(
    name="simulation",
    methods=(*curve_study.METHODS, "oracle"),
    parts=tuple(curves.DENSITIES),
    create_runs=create_runs,
    write_report=write_report,
)

if __name__ == "__main__":
    main(STUDY)
