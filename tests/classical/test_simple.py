"""The baseline methods, against hand-computed values and NumPy."""

import numpy as np
import pytest

from jaximpute.classical import simple
from jaximpute.panel import Panel


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (simple.Linear(), [0, 1, 10, 10, 4, 4, 0]),
        (simple.Last(), [0, 0, 10, 10, 4, 4, 0]),
        (simple.Mean(), [0, 5, 10, 5, 4, 4, 0]),
    ],
    ids=["linear", "last", "mean"],
)
def test_fill_uses_only_same_subject(method, expected):
    values = np.array([0, np.nan, 10, np.nan, np.nan, 4, np.nan])
    times = np.array([0.0, 1, 10, 11, 0, 1, 0])
    panel = Panel(values[:, None], times, offsets=np.array([0, 4, 6, 7]))
    assert method.fill(panel).ravel().tolist() == expected


def test_interpolate_linear_matches_numpy_at_irregular_times():
    rng = np.random.default_rng(0)
    times = np.cumsum(rng.exponential(size=50))
    is_missing = rng.random(50) < 0.5
    values = np.where(is_missing, np.nan, rng.normal(size=50))
    filled = simple.interpolate_linear(Panel.from_samples(values[None, :, None], times[None]))
    expected = np.interp(times, times[~is_missing], values[~is_missing])
    np.testing.assert_allclose(filled[:, 0], expected)


def test_seasonal_fill_recovers_cycle_with_trend():
    times = np.arange(240.0)
    truth = np.sin(times * np.pi / 12) + 0.01 * times
    values = truth.copy()
    values[100:118] = np.nan
    panel = Panel(values[:, None], times, offsets=np.array([0, 240]), periods=(24,))
    np.testing.assert_allclose(simple.Seasonal().fill(panel)[:, 0], truth, atol=1e-9)
