"""A simulated network of hourly sensors, and simulated gaps in its data."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.signal import lfilter

from jaximpute import masks


def simulate(hours: int, sensors: int, start: str = "2026-01-01", seed: int = 0) -> pd.DataFrame:
    """Simulate positive series with shared weather, a daily cycle, and independent drift and noise.

    Args:
      hours: The number of rows.
      sensors: The number of columns.
      start: The time of the first row.
      seed: The random seed.

    Returns:
      A table without gaps, indexed by time.

    Example:
      >>> simulate(hours=48, sensors=2).iloc[0].to_dict()
      {'sensor_1': 48.35, 'sensor_2': 59.62}
    """
    rng = np.random.default_rng(seed)
    sensor_positions = np.linspace(0, 1, sensors)
    weather_centres = np.linspace(0, 1, 3)
    weather_loadings = np.exp(-3 * (sensor_positions - weather_centres[:, None]) ** 2)
    weather = _simulate_ar1(rng, 0.96, (hours, len(weather_centres))) @ weather_loadings
    daily_cycle = np.sin(2 * np.pi * np.arange(hours)[:, None] / 24 + sensor_positions)
    drift = _simulate_ar1(rng, 0.98, (hours, sensors))
    noise = rng.normal(size=(hours, sensors))

    log_values = 0.35 * weather + 0.3 * daily_cycle + 0.08 * drift + 0.03 * noise
    scales = rng.uniform(20, 60, sensors)
    return pd.DataFrame(
        (scales * np.exp(log_values)).round(2),
        index=pd.date_range(start, periods=hours, freq="h", name="time"),
        columns=[f"sensor_{index + 1}" for index in range(sensors)],
    )


def punch_gaps(frame: pd.DataFrame, seed: int = 0) -> pd.DataFrame:
    """Remove single cells, blocks of up to two days in one column, and short runs of whole rows.

    Args:
      frame: A table in order of time, with at least 8 rows.
      seed: The random seed.

    Returns:
      A copy in which about 13% of the observed cells are NaN.

    Example:
      >>> int(punch_gaps(simulate(hours=500, sensors=2)).isna().to_numpy().sum())
      129
    """
    rng = np.random.default_rng(seed)
    observed = frame.notna().to_numpy()
    point_mask = masks.hide_points(rng, observed, 0.04)
    block_mask = masks.hide_blocks(rng, observed, 0.08, (3, min(48, len(frame))))
    outage_mask = masks.hide_outages(rng, observed, 0.015, (1, 8))
    return frame.mask(point_mask | block_mask | outage_mask)


def _simulate_ar1(
    rng: np.random.Generator, coefficient: float, shape: tuple[int, int]
) -> Float[np.ndarray, "rows series"]:
    """Simulate independent AR(1) series whose stationary variance is 1."""
    innovation_scale = np.sqrt(1 - coefficient**2)
    return lfilter([innovation_scale], [1, -coefficient], rng.normal(size=shape), axis=0)
