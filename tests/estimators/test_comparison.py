"""`jaximpute.compare`."""

import numpy as np
import pandas as pd
import pytest

import jaximpute
from jaximpute.datasets import sensors
from jaximpute.errors import DataError, OptionError
from jaximpute.series import comparison

TRUTH = sensors.simulate(hours=3000, sensors=4)
TABLE = sensors.punch_gaps(TRUTH)


def compute_true_error(method):
    """Return the total absolute error in the real gaps, in standard deviations of each column."""
    errors = (jaximpute.impute(TABLE, method=method) - TRUTH).abs() / TRUTH.std()
    return errors.to_numpy().sum()


@pytest.mark.slow
def test_compare_predicts_the_error_in_the_real_gaps():
    scores = jaximpute.compare(TABLE, ["last", "gaussian", "linear"])

    true_errors = pd.Series({method: compute_true_error(method) for method in scores.index})
    true_ratios = true_errors / true_errors["linear"]
    assert list(scores) == ["mae", "mae_error", "coverage", "seconds"]
    assert scores.mae["linear"] == 1
    assert ((scores.mae - true_ratios).abs() <= 4 * scores.mae_error).all()
    assert scores.mae["gaussian"] < 0.6
    assert scores.mae["last"] > 1
    assert scores.coverage.between(0.8, 0.97).all()


def test_compare_scores_a_method_independently_of_the_others():
    single_scores = jaximpute.compare(TABLE, "seasonal")
    joint_scores = jaximpute.compare(TABLE, ["mean", "seasonal"])
    assert single_scores.mae["seasonal"] == joint_scores.mae["seasonal"]


def test_compare_fits_without_the_held_out_cells(monkeypatch):
    fit_table = comparison.fit_table
    observed_masks = []

    def record_and_fit(table, *args, **kwargs):
        observed_masks.append(table.panel.observed)
        return fit_table(table, *args, **kwargs)

    monkeypatch.setattr(comparison, "fit_table", record_and_fit)
    noise = np.random.default_rng(0).normal(size=20_000)

    scores = jaximpute.compare(noise, ["mean", "linear"])

    np.testing.assert_array_equal(observed_masks[0], observed_masks[1])
    assert observed_masks[0].mean() == pytest.approx(0.9, abs=0.06)
    # On white noise, linear interpolation has 1.5 to 2 times the squared error of the mean.
    assert 2**-0.5 - 0.05 < scores.mae["mean"] < 1.5**-0.5 + 0.05


def test_compare_is_invariant_to_the_rotation_of_an_angle():
    bearings = np.random.default_rng(0).normal(0, 3, 3000).cumsum() % 40 - 20

    def compare_rotated(offset):
        # A constant column has no spread, and must not affect the scores.
        table = pd.DataFrame({"wind": (bearings + offset) % 360, "constant": 1.0})
        return jaximpute.compare(table, ["mean"], kinds={"wind": "angle"}).loc["mean"]

    north_scores = compare_rotated(0)
    south_scores = compare_rotated(180)
    assert north_scores.mae == pytest.approx(south_scores.mae, rel=0.01)
    assert north_scores.coverage > 0.8


@pytest.mark.parametrize(
    ("arguments", "error_class", "message"),
    [
        ({"methods": ["linear", "cubic"]}, OptionError, "Unknown method 'cubic'"),
        ({"methods": []}, OptionError, "empty"),
        ({"methods": ["linear"], "steps": 5}, OptionError, "no effect"),
        ({"method": "linear"}, OptionError, "method cannot be given"),
        ({"data": np.arange(5.0)}, DataError, "too few readings"),
    ],
)
def test_compare_rejects_invalid_arguments(arguments, error_class, message):
    with pytest.raises(error_class, match=message):
        jaximpute.compare(**{"data": TABLE, **arguments})
