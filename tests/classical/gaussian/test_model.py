"""The Gaussian method, on series whose true values are known."""

import dataclasses

import numpy as np
import pytest
from helpers import run_python

from jaximpute.classical.gaussian.model import Gaussian
from jaximpute.classical.simple import interpolate_linear
from jaximpute.panel import Panel


def make_panel(values, times=None):
    """Return a panel of one subject, from `values` shaped (rows,) or (rows, variables)."""
    row_count = len(values)
    if times is None:
        times = np.arange(row_count, dtype=float)
    values = np.asarray(values, float).reshape(row_count, -1)
    return Panel(values, times, offsets=np.array([0, row_count]))


def compute_relative_mae(truth, hidden):
    """Return the Gaussian model's error at `hidden`, divided by that of linear interpolation."""
    incomplete = truth.hide(hidden)
    errors = np.abs(Gaussian.fit(incomplete).fill(incomplete) - truth.values)
    linear_errors = np.abs(interpolate_linear(incomplete) - truth.values)
    return errors[hidden].mean() / linear_errors[hidden].mean()


def shorten_segments(model):
    return dataclasses.replace(model, grid=model.grid._replace(max_segment_length=400))


@pytest.fixture(scope="module")
def long_series():
    """Return a noisy cycle with a trend, a copy with point gaps, and a model of that copy."""
    rng = np.random.default_rng(0)
    steps = np.arange(3000)
    truth = make_panel(steps / 100 + np.sin(steps * np.pi / 12) + rng.normal(size=3000) / 20)
    incomplete = truth.hide(rng.random((3000, 1)) < 0.2)
    return truth, incomplete, Gaussian.fit(incomplete)


def test_fill_is_independent_of_segment_length(long_series):
    _, incomplete, model = long_series
    segmented_fill = shorten_segments(model).fill(incomplete)
    assert np.abs(segmented_fill - model.fill(incomplete)).max() < 0.1


def test_fill_follows_trend_in_gap_longer_than_segment(long_series):
    truth, incomplete, model = long_series
    hidden = np.zeros((3000, 1), bool)
    hidden[1000:2000] = True
    filled = shorten_segments(model).fill(incomplete.hide(hidden))
    assert np.abs(filled - truth.values).max() < 3


@pytest.mark.parametrize(
    "sample_times",
    [
        pytest.param(lambda rng: np.flatnonzero(rng.random(900) < 0.7) * 1.0, id="absent rows"),
        pytest.param(lambda rng: rng.uniform(0.3, 1.7, 600).cumsum(), id="irregular"),
    ],
)
def test_fill_uses_elapsed_time(sample_times):
    rng = np.random.default_rng(0)
    times = sample_times(rng)
    hidden = rng.random((len(times), 1)) < 0.2
    assert compute_relative_mae(make_panel(np.sin(times / 2), times), hidden) < 0.4


def test_fill_uses_low_rank_structure_of_wide_table():
    rng = np.random.default_rng(0)
    low_rank = rng.normal(size=(200, 3)) @ rng.normal(size=(3, 150))
    truth = make_panel(low_rank + rng.normal(size=(200, 150)) / 10)
    assert compute_relative_mae(truth, rng.random((200, 150)) < 0.1) < 0.2


def test_fill_ignores_isolated_outlier_in_correlated_variable():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 1)) + rng.normal(size=(300, 2)) / 10
    model = Gaussian.fit(make_panel(values))
    with_outlier = values.copy()
    with_outlier[100] = [60, np.nan]
    assert abs(model.fill(make_panel(with_outlier))[100, 1]) < 1


def test_rotated_fill_preserves_sum_of_variables():
    addends = np.random.default_rng(0).normal(size=(300, 3)).cumsum(axis=0)
    truth = make_panel(np.column_stack([addends, addends.sum(axis=1)]))
    hidden = (np.arange(300) % 9)[:, None] == np.arange(0, 8, 2)
    incomplete = truth.hide(hidden)
    filled = Gaussian.fit(incomplete, is_rotated=True).fill(incomplete)
    assert np.abs(filled - truth.values)[hidden].mean() < 0.15


@pytest.mark.parametrize(
    "values", [[1], [1, np.nan], [2, np.nan, 2, 2], [[1, np.nan], [np.nan, np.nan], [3, np.nan]]]
)
def test_fill_is_finite_for_tiny_panel(values):
    panel = make_panel(values)
    assert np.isfinite(Gaussian.fit(panel).fill(panel)).all()


@pytest.mark.slow
def test_gaussian_imputer_does_not_import_jax():
    script = """
import sys
import numpy as np
import jaximpute

values = np.where(np.arange(300) % 9 == 0, np.nan, np.sin(np.arange(300.0)))
imputer = jaximpute.Imputer("gaussian").fit(values)
imputer.interval(values)
imputer.sample(values, 2)
jaximpute.impute(values)
print("jax" in sys.modules)
"""
    assert run_python("-c", script).stdout.strip() == "False"
