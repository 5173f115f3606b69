"""SAND's study of London's smart meters.

The paper scores against smoothed complete curves, which are not public. Here each density is scored
on the raw observations that only the other two samples contain. These errors include noise, so they
are not comparable with the paper's.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.curves.data import CurveProblem, Curves
from jaximpute.datasets import curves
from jaximpute.experiments import curve_study
from jaximpute.experiments.command_line import main
from jaximpute.experiments.curve_benchmark import CurveBenchmark
from jaximpute.experiments.study import Run, Study, StudyOptions

# The authors' scores times 1000, by metric and method, at each of `curves.DENSITIES`.
_PUBLISHED_SCORES = {
    "mse": {
        "sand-paper": (10.0, 26.7, 38.3),
        "vt": (10.7, 31.2, 42.6),
        "cnp": (23.0, 31.5, 47.9),
        "gain": (31.9, 75.4, 99.6),
        "pace": (12.8, 30.1, 39.6),
        "face": (15.8, 32.5, 39.6),
        "mfpca": (16.4, 34.8, 41.7),
        "mice": (20.4, 40.0, 75.4),
        "kernel": (17.3, 50.0, 105),
    }
}


def create_runs(options: StudyOptions) -> Iterator[Run]:
    """Create the runs of every method at each density."""
    samples = _load_samples(options)
    grid_size = curves.ELECTRICITY_GRID_SIZE

    # The authors' split: 90%, 5% and 5% of the households, in the order of the file.
    household_count = len(samples["30"].times)
    validation_start = household_count * 18 // 20
    test_start = household_count * 19 // 20
    train_slice = slice(100 if options.is_smoke else validation_start)
    validation_slice = slice(validation_start, test_start)
    test_slice = slice(test_start, None)

    test_values = {
        density: sample.take(test_slice).bin_to_grid(grid_size)
        for density, sample in samples.items()
    }
    # The samples agree where they overlap, so the maximum that ignores NaN is their union.
    union_values = np.fmax.reduce(list(test_values.values()))
    for density in options.parts:
        sample = samples[density]
        targets = np.where(np.isnan(test_values[density]), union_values, np.nan)
        benchmark = CurveBenchmark(
            density,
            CurveProblem(sample.take(train_slice), sample.take(validation_slice), grid_size),
            sample.take(test_slice),
            functools.partial(_compute_errors, targets),
        )
        yield from curve_study.create_runs(options, benchmark)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the tables and save the figures."""
    curve_study.write_report(options, results, "Held-out readings", _PUBLISHED_SCORES)
    print(
        "These errors are on raw readings from the other samples. The paper's are smaller because\n"
        "they are on smoothed curves, which are not public. Compare only the order of the methods."
    )


def _load_samples(options: StudyOptions) -> dict[str, Curves]:
    """Load or simulate the households' observations at each density."""
    if not options.simulated:
        return curves.load_electricity(options.data_dir)
    if options.is_smoke:
        return curves.simulate_electricity(households=200)
    return curves.simulate_electricity()


def _compute_errors(
    targets: Float[np.ndarray, "curves grid"], estimates: Float[np.ndarray, "curves grid"]
) -> dict[str, Float[np.ndarray, "scored_curves"]]:
    """Return the MSE of each curve that has a target, over the points where it is not NaN."""
    has_target = ~np.isnan(targets).all(1)
    return {"mse": np.nanmean((estimates - targets)[has_target] ** 2, 1)}


STUDY = Study(
    name="electricity",
    methods=curve_study.METHODS,
    parts=tuple(curves.DENSITIES),
    create_runs=create_runs,
    write_report=write_report,
)

if __name__ == "__main__":
    main(STUDY)
