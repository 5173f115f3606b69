"""Measure the coverage of `CurveImputer`'s 90% bands, and its gain from covariates.

Usage: ``python experiments/curve_bands.py METHOD ...``

Coverage is of the true curve and of its derivative. Each simulation is fitted once per seed, and
evaluated on new subjects.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import typer
from scipy.interpolate import CubicSpline

from jaximpute import CurveImputer
from jaximpute.datasets import curves

TIMES = np.linspace(0, 1, 101)
BASIS_FUNCTIONS = np.array(
    [np.ones_like(TIMES), 1.2 * np.sin(2 * np.pi * TIMES), 0.7 * np.cos(2 * np.pi * TIMES)]
)
MEAN_CURVE = TIMES + np.sin(4 * TIMES)
TREATMENT_EFFECT = 3 * TIMES**2
NOISE_STD = 0.3
DISTRIBUTIONS = ("gaussian", "smooth process", "skewed scores", "log-normal", "sand")
TEST_SUBJECT_COUNT = 600
TEST_SEED_OFFSET = 1000


class Cohort(NamedTuple):
    """A long table of observations, and each subject's true curve at `TIMES`."""

    observations: pd.DataFrame
    truth: np.ndarray


def simulate_cohort(
    distribution: str, subject_count: int, density: str, seed: int, effect_size: float = 0.0
) -> Cohort:
    """Simulate noisy observations of random curves.

    Args:
      distribution: One of `DISTRIBUTIONS`.
      subject_count: The number of curves.
      density: A key of `curves.DENSITIES`, which sets the observations per subject.
      seed: The random seed.
      effect_size: The multiple of `TREATMENT_EFFECT` that is added to treated subjects.
    """
    if distribution == "sand":
        observed, truth = curves.simulate(subject_count, density, seed)
        mask = observed.present
        table = pd.DataFrame(
            {"id": mask.nonzero()[0], "time": observed.times[mask], "value": observed.values[mask]}
        )
        return Cohort(table, truth)

    rng = np.random.default_rng(seed)
    deviations = draw_deviations(rng, distribution, subject_count)
    is_treated = rng.random(subject_count) < 0.5
    effects = np.where(is_treated[:, None], effect_size * TREATMENT_EFFECT, 0.0)
    truth = MEAN_CURVE + deviations + effects

    min_count, max_count = curves.DENSITIES[density]
    observation_counts = rng.integers(min_count, max_count + 1, subject_count)
    ids = np.arange(subject_count).repeat(observation_counts)
    times = rng.random(len(ids))
    noise = NOISE_STD * rng.normal(size=len(ids))
    values = (compute_spline_weights(times) * truth[ids]).sum(1) + noise
    if distribution == "log-normal":
        truth = np.exp(0.7 * truth)
        values = np.exp(0.7 * values)
    arms = np.where(is_treated, "drug", "placebo")[ids]
    return Cohort(pd.DataFrame({"id": ids, "time": times, "value": values, "arm": arms}), truth)


def draw_deviations(rng: np.random.Generator, distribution: str, subject_count: int) -> np.ndarray:
    """Draw each subject's deviation from the mean curve."""
    if distribution == "smooth process":
        covariance = np.exp(-((TIMES[:, None] - TIMES) ** 2) / (2 * 0.2**2))
        return rng.multivariate_normal(
            np.zeros_like(TIMES), covariance, subject_count, method="eigh", check_valid="ignore"
        )
    shape = (subject_count, len(BASIS_FUNCTIONS))
    if distribution == "skewed scores":
        return (rng.exponential(size=shape) - 1) @ BASIS_FUNCTIONS
    return rng.normal(size=shape) @ BASIS_FUNCTIONS


def compute_spline_weights(times: np.ndarray) -> np.ndarray:
    """Return the matrix that interpolates a curve from `TIMES` to `times`."""
    return CubicSpline(TIMES, np.eye(len(TIMES)))(times)


def predict_bands(imputer: CurveImputer, cohort: Cohort, **options: Any) -> np.ndarray:
    """Return the predictions, lower bounds and upper bounds, each shaped like `cohort.truth`."""
    table = imputer.predict(cohort.observations, TIMES, **options)
    return table[["value", "lower", "upper"]].to_numpy().T.reshape(3, -1, len(TIMES))


def measure_coverage(
    method: str, distribution: str, density: str, subject_count: int, seed: int
) -> Iterator[dict[str, Any]]:
    """Yield the MSE and the percent coverage in each third of `TIMES`, for derivatives 0 and 1."""
    train = simulate_cohort(distribution, subject_count, density, seed)
    test = simulate_cohort(distribution, TEST_SUBJECT_COUNT, density, TEST_SEED_OFFSET + seed)
    imputer = CurveImputer(method).fit(train.observations)
    for derivative in (0, 1):
        truth = CubicSpline(TIMES, test.truth, axis=1)(TIMES, derivative)
        predicted, lower, upper = predict_bands(imputer, test, band="curve", derivative=derivative)
        is_covered = (lower <= truth) & (truth <= upper)
        early, middle, late = np.array_split(is_covered, 3, axis=1)
        yield {
            "derivative": derivative,
            "early": 100 * early.mean(),
            "middle": 100 * middle.mean(),
            "late": 100 * late.mean(),
            "mse": np.mean((predicted - truth) ** 2),
        }


def compute_oracle_mse(cohort: Cohort) -> float:
    """Return the MSE of the posterior mean under the true Gaussian model with `effect_size` 1."""
    residuals = []
    for subject, rows in cohort.observations.groupby("id"):
        mean = MEAN_CURVE + TREATMENT_EFFECT if rows.arm.iloc[0] == "drug" else MEAN_CURVE
        weights = compute_spline_weights(rows.time.to_numpy())
        loadings = weights @ BASIS_FUNCTIONS.T
        precision = loadings.T @ loadings + NOISE_STD**2 * np.eye(len(BASIS_FUNCTIONS))
        centered_values = rows.value.to_numpy() - weights @ mean
        scores = np.linalg.solve(precision, loadings.T @ centered_values)
        residuals.append(mean + scores @ BASIS_FUNCTIONS - cohort.truth[subject])
    return float(np.mean(np.square(residuals)))


def measure_covariate_gain(
    method: str, density: str, subject_count: int, seed: int
) -> dict[str, float]:
    """Measure how a covariate changes the MSE.

    Returns:
      Two percentages. "closed" is the part of the distance to the oracle's MSE that an informative
      covariate removes. "useless" is the increase in MSE from an uninformative one.
    """

    def simulate_test_cohort(effect_size: float) -> Cohort:
        test_seed = TEST_SEED_OFFSET + seed
        return simulate_cohort("gaussian", TEST_SUBJECT_COUNT, density, test_seed, effect_size)

    def measure_mse(effect_size: float, covariates: list[str]) -> float:
        train = simulate_cohort("gaussian", subject_count, density, seed, effect_size)
        test = simulate_test_cohort(effect_size)
        imputer = CurveImputer(method, covariates=covariates).fit(train.observations)
        predicted = predict_bands(imputer, test)[0]
        return float(np.mean((predicted - test.truth) ** 2))

    baseline_mse = measure_mse(1.0, [])
    gain = baseline_mse - measure_mse(1.0, ["arm"])
    oracle_gain = baseline_mse - compute_oracle_mse(simulate_test_cohort(1.0))
    uninformative_ratio = measure_mse(0.0, ["arm"]) / measure_mse(0.0, [])
    return {"closed": 100 * gain / oracle_gain, "useless": 100 * (uninformative_ratio - 1)}


def report_means(rows: list[dict[str, Any]], keys: list[str], path: Path) -> None:
    """Average `rows` over the seeds, write the result to `path`, and print it."""
    means = pd.DataFrame(rows).groupby(keys).mean()
    path.parent.mkdir(parents=True, exist_ok=True)
    means.to_csv(path, float_format="%.4g")
    print(means.round(3).to_string())


def main(
    methods: list[str],
    law: list[str] | None = None,
    subjects: int = 400,
    seeds: int = 3,
    out: Path = Path("runs"),
) -> None:
    """Measure band coverage and the gain from covariates.

    --law runs only those distributions, adds a density of 30 readings, and skips the covariates.
    """
    densities = ["3-5", "8-12", "30"] if law else ["3-5", "8-12"]
    cases = list(itertools.product(methods, densities, range(seeds)))

    rows = []
    for distribution in law or DISTRIBUTIONS:
        for method, density, seed in cases:
            for scores in measure_coverage(method, distribution, density, subjects, seed):
                rows.append({"method": method, "law": distribution, "readings": density, **scores})
    report_means(rows, ["method", "law", "readings", "derivative"], out / "curve_bands.csv")
    if law:
        return

    rows = []
    for method, density, seed in cases:
        scores = measure_covariate_gain(method, density, subjects, seed)
        rows.append({"method": method, "readings": density, **scores})
    report_means(rows, ["method", "readings"], out / "curve_covariates.csv")


if __name__ == "__main__":
    typer.run(main)
