"""A fitted model on later rows, whose range, relations, noise or units differ."""

import numpy as np
import pandas as pd
import pytest

from jaximpute import Imputer
from jaximpute.datasets import sensors
from jaximpute.errors import DataWarning


def hide_cells(truth, columns=None):
    """Return `truth` with 15% of the cells of `columns`, by default all, missing."""
    table = truth.copy()
    columns = columns or list(truth)
    table[columns] = truth[columns].mask(
        np.random.default_rng(1).random(truth[columns].shape) < 0.15
    )
    return table


def compute_error_ratio(filled, table, truth):
    """Return the error of `filled`, divided by that of linear interpolation."""
    linear = table.interpolate(limit_direction="both")
    return np.abs(filled - truth).to_numpy().sum() / np.abs(linear - truth).to_numpy().sum()


def compute_coverage(imputer, table, truth):
    lower, upper = imputer.interval(table)
    return ((lower <= truth) & (truth <= upper))[table.isna()].astype(float).stack().mean()


@pytest.fixture(scope="module")
def sensor_truth():
    return sensors.simulate(1200, 3)


@pytest.fixture(scope="module")
def sensor_imputer(sensor_truth):
    return Imputer("gaussian").fit(hide_cells(sensor_truth)[:600])


@pytest.mark.parametrize("row_count", [300, 600])
def test_transform_is_invariant_to_appended_empty_rows(row_count, sensor_imputer, sensor_truth):
    table = hide_cells(sensor_truth)[:row_count]
    extended = table.reindex(sensor_truth.index[: row_count + 24])
    # A gap in the last row becomes part of an outage, which has other weights.
    actual = sensor_imputer.transform(extended)[: row_count - 1]
    np.testing.assert_allclose(actual, sensor_imputer.transform(table)[:-1], atol=1e-3)


def test_transform_is_invariant_to_distant_appended_rows(sensor_imputer, sensor_truth):
    table = hide_cells(sensor_truth)
    expected = sensor_imputer.transform(table[:600])[:400]
    np.testing.assert_allclose(sensor_imputer.transform(table)[:400], expected, atol=0.05)


def test_transform_uses_both_ends_of_gap_longer_than_segment(sensor_imputer, sensor_truth):
    table = sensor_truth.copy()
    table.iloc[300:1000, 0] = np.nan
    errors = (sensor_imputer.transform(table) / sensor_truth - 1).abs()
    assert errors.iloc[[300, 999], 0].max() < 0.2


def test_interval_covers_column_that_becomes_noisy(sensor_imputer, sensor_truth):
    truth = sensor_truth[600:].copy()
    truth["sensor_2"] += 8 * np.random.default_rng(0).normal(size=600)
    assert compute_coverage(sensor_imputer, hide_cells(truth, ["sensor_2"]), truth) > 0.75


@pytest.mark.parametrize(("factor", "offset"), [(1e-3, 0), (1e3, 0), (1, 1000)])
def test_transform_fills_column_in_other_units(factor, offset, sensor_imputer, sensor_truth):
    truth = sensor_truth[600:].copy()
    truth["sensor_2"] = factor * truth.sensor_2 + offset
    table = hide_cells(truth)
    with pytest.warns(DataWarning, match="^'sensor_2'.*other units"):
        filled = sensor_imputer.transform(table)
    with pytest.warns(DataWarning, match="other units"):
        coverage = compute_coverage(sensor_imputer, table, truth)
    for name in truth:
        assert compute_error_ratio(filled[name], table[name], truth[name]) < 1.01
    assert 0.8 < coverage < 0.98


def test_transform_interpolates_where_fitted_sum_no_longer_holds():
    rng = np.random.default_rng(0)
    steps = np.arange(600)[:, None]
    parts = np.sin(steps / [7, 11]) + rng.normal(size=(600, 2)) / 20
    truth = pd.DataFrame(parts, columns=["a", "b"])
    truth["total"] = truth.a + truth.b
    truth.loc[450:, "total"] = truth.a - truth.b
    table = hide_cells(truth)

    filled = Imputer("gaussian").fit(table[:300]).transform(table[300:])

    assert compute_error_ratio(filled[:120], table[300:420], truth[300:420]) < 1
    assert compute_error_ratio(filled[170:], table[470:], truth[470:]) < 1.3


@pytest.mark.filterwarnings("error::jaximpute.errors.DataWarning")
def test_transform_uses_model_on_trend_beyond_fitted_range():
    rng = np.random.default_rng(0)
    changes = 0.3 + rng.normal(size=(700, 1)) + rng.normal(size=(700, 2)) / 3
    truth = pd.DataFrame(changes.cumsum(axis=0), columns=["a", "b"])
    table = hide_cells(truth)
    imputer = Imputer("gaussian").fit(table[:200])

    assert compute_error_ratio(imputer.transform(table[200:]), table[200:], truth[200:]) < 0.8
    assert compute_coverage(imputer, table[200:], truth[200:]) > 0.8


def test_transform_pools_short_subjects_at_later_times():
    rng = np.random.default_rng(0)
    columns = list("abcdefg")
    trend = (1 + rng.normal(size=(12, 7))).cumsum(axis=0)
    values = trend + 3 * rng.normal(size=(40, 1, 7)) + rng.normal(size=(40, 12, 7)) / 10
    truth = pd.DataFrame(values.reshape(-1, 7), columns=columns)
    truth = truth.assign(id=np.arange(480) // 12, t=np.arange(480) % 12)
    table = hide_cells(truth, columns)
    imputer = Imputer("gaussian", id="id", time="t").fit(table[table.t < 6])
    later = table[table.t >= 6]

    errors = (imputer.transform(later) - truth).abs()

    linear = later.groupby("id").transform(lambda x: x.interpolate(limit_direction="both"))
    assert errors[columns].sum().sum() < (linear - truth).abs()[columns].sum().sum()
    assert compute_coverage(imputer, later, truth.loc[later.index]) > 0.75
