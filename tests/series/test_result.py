"""Limits, constants, spikes and unfilled cells, and applying a model to a later table."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from jaximpute import Imputer, impute
from jaximpute.datasets import sensors
from jaximpute.errors import DataError, DataWarning
from jaximpute.estimators.pipeline import fit_and_impute

# A linear trend that would reach -9 at the end of its trailing gap.
DECREASING = np.append(np.arange(199, 0, -2.0), [np.nan] * 5)
SENSOR_FRAME = sensors.punch_gaps(sensors.simulate(300, 3))


@pytest.fixture(scope="module")
def sensor_imputer():
    return Imputer().fit(SENSOR_FRAME)


def test_transform_clips_positive_column_at_zero():
    imputer = Imputer(method="kalman").fit(DECREASING)
    lower, _ = imputer.interval(DECREASING)
    assert imputer.transform(DECREASING).min() == 0
    assert lower.min() == 0


def test_impute_does_not_clip_with_open_bounds():
    filled = impute(DECREASING, method="kalman", bounds=(None, None))
    assert filled[-1] == pytest.approx(-9, abs=0.1)


def test_impute_clips_to_column_bounds():
    assert impute(DECREASING, method="kalman", bounds={0: (-2, None)})[-1] == -2


def test_impute_reproduces_constant_exactly():
    constant = 0.1 + 0.2
    values = np.array([constant, np.nan] * 9)
    _, upper = Imputer().fit(values).interval(values)
    assert set(impute(values, method="mean")) == {constant}
    assert set(upper) == {constant}


def test_fit_transform_outputs_spike_without_using_it():
    values = np.array([*range(20), 1e12, np.nan, *range(22, 40)])
    imputer = Imputer()
    filled = imputer.fit_transform(values)
    assert filled[20] == 1e12
    assert filled[21] == pytest.approx(21, abs=0.01)
    assert imputer.report_.spikes.tolist() == [1]


def test_impute_ignores_extreme_spike_in_short_series():
    assert impute(np.array([1, 2, np.nan, 1e12, np.nan, 6]))[[2, 4]].tolist() == [3, 5]


def test_impute_uses_moderate_outlier_in_short_series():
    assert impute(np.array([0, np.nan, 10, 10.01, 10.02, 20]))[1] == 5


def test_impute_leaves_outer_gaps_without_extrapolate():
    values = np.full(551, np.nan)
    values[1:151] = np.random.default_rng(0).normal(size=150).cumsum()
    values[71] = np.nan
    filled = impute(values, extrapolate=False)
    assert np.flatnonzero(np.isnan(filled)).tolist() == [0, *range(151, 551)]


def test_describe_requested_omissions_counts_cells_by_option():
    values = np.array([np.nan, 1, np.nan, 3, np.nan, np.nan, np.nan, 7, 8])
    result = fit_and_impute(Imputer("linear", max_gap=2, extrapolate=False), values)
    assert result.describe_requested_omissions() == [
        "Left 3 cells in gaps longer than max_gap=2.",
        "Left 1 cells in gaps before a column's first reading or after its last.",
    ]


def test_transform_matches_columns_by_name(sensor_imputer):
    reordered = SENSOR_FRAME.iloc[:, ::-1].assign(new=np.nan)
    expected = sensor_imputer.transform(SENSOR_FRAME).iloc[:, ::-1].assign(new=np.nan)
    assert_frame_equal(sensor_imputer.transform(reordered), expected)


def test_transform_rejects_missing_column(sensor_imputer):
    with pytest.raises(DataError, match="no column 'sensor_1'"):
        sensor_imputer.transform(SENSOR_FRAME.iloc[:, 1:])


def test_transform_rejects_different_time_step(sensor_imputer):
    with pytest.raises(DataError, match="fitted on rows 0 days 01:00:00 apart"):
        sensor_imputer.transform(SENSOR_FRAME.iloc[::24])


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_transform_interpolates_rescaled_column(factor, sensor_imputer):
    rescaled = SENSOR_FRAME.assign(sensor_2=SENSOR_FRAME.sensor_2 * factor)
    with pytest.warns(DataWarning, match="^'sensor_2'.*other units"):
        filled = sensor_imputer.transform(rescaled)
    expected = rescaled.sensor_2.interpolate(limit_direction="both")
    np.testing.assert_allclose(filled.sensor_2, expected, rtol=1e-3)
