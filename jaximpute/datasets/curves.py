"""The data of SAND's two studies (Hong et al., 2024): a simulation, and London's smart meters."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.curves.classical.gaussian import GaussianCurves
from jaximpute.curves.data import Curves
from jaximpute.datasets.sources import DataSource, check_content

# The minimum and maximum number of observations per curve, by the name of the setting.
DENSITIES = {"30": (30, 30), "8-12": (8, 12), "3-5": (3, 5)}
SIMULATION_GRID_SIZE = 101
ELECTRICITY_GRID_SIZE = 96
HOUSEHOLD_COUNT = 5494
# The paper's formula for the signal-to-noise ratio gives 0.4, but its data and results use 0.1.
_NOISE_VARIANCE = 0.1
_DIRECTORY_BY_DENSITY = {"30": "dense", "8-12": "sparse", "3-5": "ssparse"}
_BASE_URL = "https://raw.githubusercontent.com/jshong071/SAND/ac48a2b5/Data/UK"
_SHA256_BY_PATH = {
    "dense/T_obs.csv": "ba0c6d12eac30104660ef3eb3a116b7245b357da4942b1a4abc291c2b26ba9c6",
    "dense/X_obs.csv": "9f28968f336925d92b2fcc19d425662105a62e0c484f356c69e2a0220af970ac",
    "sparse/T_obs.csv": "086a056d850ff1890d2a4a18bab81f5f03cbe76c5fb3b7855bfaf4720d4908c7",
    "sparse/X_obs.csv": "f5d177cc069b815469f27db2c7b910257f81ca7d609c5d9f880149fd9195bb1e",
    "ssparse/T_obs.csv": "d7acae94463c7c4b4e9cf0f281853d9a13f03b0db292946c9adf325ef8808ba7",
    "ssparse/X_obs.csv": "4f5b43ae1c2b8a9869041cca81b8d0b4e287676acf18d695dc18fe4f90eb4ae7",
}


def simulation_law() -> GaussianCurves:
    """Return the simulation's true mean and covariance: 20 harmonics with amplitudes ``1 / k``.

    Returns:
      A Gaussian model whose estimates are the best linear predictions.

    Example:
      >>> simulation_law().factor.shape  # Grid points by sines and cosines.
      (101, 40)
    """
    harmonics = np.arange(1, 21)
    angles = 2 * np.pi * np.linspace(0, 1, SIMULATION_GRID_SIZE)[:, None] * harmonics
    basis = np.concatenate([np.sin(angles) / harmonics, np.cos(angles) / harmonics], 1)
    return GaussianCurves(np.zeros(SIMULATION_GRID_SIZE), basis, _NOISE_VARIANCE)


def simulate(count: int, density: str, seed: int) -> tuple[Curves, Float[np.ndarray, "count grid"]]:
    """Simulate noisy observations of curves whose component scores are centred exponentials.

    Args:
      count: The number of curves.
      density: The number of observations per curve: ``"30"``, ``"8-12"`` or ``"3-5"``.
      seed: The random seed. The true curves do not depend on `density`, so densities can be
        compared on the same curves.

    Returns:
      The observations, and the true curves on an even grid from 0 to 1.

    Example:
      >>> observations, true_curves = simulate(4, "3-5", seed=0)
      >>> observations.present.sum(1), true_curves.shape
      (array([3, 5, 3, 5]), (4, 101))
    """
    rng = np.random.default_rng(seed)
    basis = simulation_law().factor
    scores = rng.exponential(size=(count, basis.shape[1])) - 1
    true_curves = scores @ basis.T
    noisy_curves = true_curves + rng.normal(0, _NOISE_VARIANCE**0.5, true_curves.shape)
    return _sample_observations(rng, noisy_curves, density), true_curves


def load_electricity(data_dir: str | Path | None = None) -> dict[str, Curves]:
    """Load the households' half-hourly consumption, in kWh, on 13 and 14 November 2013.

    Args:
      data_dir: A directory that contains ``uk_electricity/``. The default is ``$JAXIMPUTE_DATA``.
        If that is unset too, the files are downloaded into the cache.

    Returns:
      Three separate samples of the same households, by their names in `DENSITIES`.

    Raises:
      DataError: If a file is missing or corrupt, or its download fails.

    Example:
      >>> load_electricity()["30"].values.shape  # doctest: +SKIP
      (5494, 30)
    """
    return {density: _load_sample(density, data_dir) for density in DENSITIES}


def simulate_electricity(households: int = HOUSEHOLD_COUNT) -> dict[str, Curves]:
    """Simulate log-normal consumption with a daily cycle whose phase differs by household.

    Args:
      households: The number of households.

    Returns:
      Three samples in the form that `load_electricity` returns.

    Example:
      >>> samples = simulate_electricity(2)
      >>> {density: sample.present.sum(1).tolist() for density, sample in samples.items()}
      {'30': [30, 30], '8-12': [9, 8], '3-5': [5, 3]}
    """
    rng = np.random.default_rng(0)
    hours = np.arange(ELECTRICITY_GRID_SIZE) / 2
    phases = rng.normal(3, 0.7, (households, 1))
    daily_cycle = 0.6 * np.sin(hours * np.pi / 12 + phases)
    log_levels = rng.normal(-2, 0.7, (households, 1))
    consumption = np.exp(log_levels + daily_cycle + rng.normal(0, 0.5, daily_cycle.shape))
    return {density: _sample_observations(rng, consumption, density) for density in DENSITIES}


def _sample_observations(
    rng: np.random.Generator, values: Float[np.ndarray, "count grid"], density: str
) -> Curves:
    """Keep a random subset of each curve's grid points, of a size in the range of `density`."""
    curve_count, grid_size = values.shape
    min_count, max_count = DENSITIES[density]
    ranks = rng.permuted(np.tile(np.arange(grid_size), (curve_count, 1)), axis=1)
    observation_counts = rng.integers(min_count, max_count + 1, (curve_count, 1))
    curve_indices, grid_indices = np.nonzero(ranks < observation_counts)
    times = grid_indices / (grid_size - 1)
    return Curves.from_points(
        curve_indices, times, values[curve_indices, grid_indices], curve_count
    )


def _load_sample(density: str, data_dir: str | Path | None) -> Curves:
    """Load the times and the values of the electricity sample at one density."""
    directory = _DIRECTORY_BY_DENSITY[density]
    with _get_source(f"{directory}/T_obs.csv").locate_for_parsing(data_dir) as path:
        times = pd.read_csv(path, header=None).to_numpy(float)
        check_content(
            len(times) == HOUSEHOLD_COUNT,
            f"it has {len(times):,} households, not {HOUSEHOLD_COUNT:,}",
        )
    is_observed = np.isfinite(times)

    with _get_source(f"{directory}/X_obs.csv").locate_for_parsing(data_dir) as path:
        # The first column is the number of observations.
        values = pd.read_csv(path, header=None).to_numpy(float)[:, 1:]
        check_content(
            np.array_equal(np.isfinite(values), is_observed),
            "its empty cells differ from those of T_obs.csv",
        )
    household_indices, _ = np.nonzero(is_observed)
    return Curves.from_points(
        household_indices, times[is_observed], values[is_observed], HOUSEHOLD_COUNT
    )


def _get_source(path: str) -> DataSource:
    return DataSource(f"uk_electricity/{path}", f"{_BASE_URL}/{path}", _SHA256_BY_PATH[path])
