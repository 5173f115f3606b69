"""The detection of periods without timestamps."""

import numpy as np

from jaximpute.classical.gaussian.period_detection import find_periods
from jaximpute.panel import Panel


def test_find_periods_detects_fundamental_of_square_wave():
    square_wave = np.where(np.arange(900) % 17 < 5, 1, 0)
    values = square_wave + np.random.default_rng(0).normal(size=900) / 5
    assert find_periods(Panel.from_samples(values[None, :, None]), ()) == (17.0,)


def test_find_periods_detects_none_in_random_walk():
    walk = np.random.default_rng(0).normal(size=900).cumsum()
    assert find_periods(Panel.from_samples(walk[None, :, None]), ()) == ()
