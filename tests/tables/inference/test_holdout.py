"""Tests of the leave-one-out predictions and of the paired sign test."""

import numpy as np
import pytest
from numpy import nan
from scipy.stats import binomtest

from jaximpute.tables.inference.holdout import is_significantly_lower, predict_from_neighbors
from jaximpute.tables.thresholds import SIGNIFICANCE


@pytest.mark.parametrize("pair_count", [1, 4, 5, 8, 30, 101])
def test_is_significantly_lower_matches_binomial_test(pair_count):
    baseline_errors = np.random.default_rng(0).lognormal(0, 3, pair_count)
    for win_count in range(pair_count + 1):
        errors = baseline_errors * np.where(np.arange(pair_count) < win_count, 0.9, 100)
        p_value = binomtest(win_count, pair_count, alternative="greater").pvalue
        assert is_significantly_lower(errors, baseline_errors) == (p_value < SIGNIFICANCE)


def test_is_significantly_lower_omits_ties_and_gaps():
    errors = np.array([0.5] * 5 + [1.0] * 50 + [nan] * 50)
    assert is_significantly_lower(errors, np.ones_like(errors))
    assert not is_significantly_lower(errors[5:], np.ones_like(errors[5:]))


@pytest.mark.parametrize(("ratio", "expected"), [(0.5, True), (0.2, False)])
def test_is_significantly_lower_requires_ratio(ratio, expected):
    assert is_significantly_lower(np.full(20, 0.3), np.ones(20), ratio) == expected


def test_predict_from_neighbors_matches_leave_one_out_interpolation():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 3, 60)
    times = rng.exponential(size=60).cumsum()
    values = np.where(rng.random(60) < 0.2, nan, rng.normal(size=60))
    expected = np.full(60, nan)
    for row in np.flatnonzero(~np.isnan(values)):
        is_neighbor = (groups == groups[row]) & ~np.isnan(values) & (times != times[row])
        expected[row] = np.interp(times[row], times[is_neighbor], values[is_neighbor])
    np.testing.assert_allclose(predict_from_neighbors(groups, times, values), expected)


def test_predict_from_neighbors_returns_nan_for_only_observation():
    predictions = predict_from_neighbors(np.array([0, 1, 1]), np.arange(3.0), np.array([5.0, 6, 7]))
    np.testing.assert_array_equal(predictions, [nan, 7, 6])
