"""Tests that fills, intervals and draws respect each column's kind."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from table_helpers import parse_csv, read_case

from jaximpute import Imputer, impute, load
from jaximpute.errors import DataWarning
from jaximpute.estimators.pipeline import impute_table


def compute_outputs(data, method="auto"):
    """Return the fills, the lower and upper bounds, and three draws."""
    imputer = Imputer(method).fit(data)
    return [imputer.transform(data), *imputer.interval(data), *imputer.sample(data, 3)]


def compute_angular_distance(first, second):
    return np.abs((first - second + 180) % 360 - 180)


@pytest.mark.parametrize("method", [pytest.param("auto", marks=pytest.mark.slow), "linear", "mean"])
def test_angle_outputs_wrap_at_north(method):
    frame = read_case("wind.csv")
    truth = read_case("wind_truth.csv").wind_dir_deg
    outputs = [output.wind_dir_deg for output in compute_outputs(frame, method)]
    filled, lower, upper, *draws = outputs
    assert compute_angular_distance(filled[2], 1.5) < 4
    assert compute_angular_distance(filled, truth).max() < 20
    assert lower[2] > 300
    assert upper[2] < 60
    assert all(compute_angular_distance(draw, truth).max() < 70 for draw in draws)
    assert all(output.between(0, 360).all() for output in outputs)
    assert Imputer(method).fit(frame).report_.mae["wind_dir_deg"] < 12


def test_outputs_respect_inferred_limit():
    outputs = compute_outputs(read_case("humidity.csv"))
    assert max(output.rh_pct.max() for output in outputs) == 100


def test_bounds_option_removes_inferred_limit():
    filled = impute(read_case("humidity.csv"), method="kalman", bounds=(None, None))
    assert filled.rh_pct.max() > 100


def test_transform_removes_limit_that_observations_exceed():
    frame = read_case("humidity.csv")
    filled = Imputer("kalman").fit(frame).transform(frame.assign(rh_pct=frame.rh_pct + 5))
    assert filled.rh_pct.max() > 105


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("meter.csv", "seasonal"),
        ("meter.csv", "mean"),
        pytest.param("station_month.csv", "auto", marks=pytest.mark.slow),
    ],
)
def test_cumulative_outputs_never_decrease(name, method):
    outputs = compute_outputs(read_case(name), method)
    assert all(output.total_kwh.is_monotonic_increasing for output in outputs)


def test_impute_skips_only_gap_with_reset():
    original = read_case("meter_reset.csv")
    frame = original.copy()
    frame.loc[[10, 34, 50], "total_kwh"] = nan
    with pytest.warns(DataWarning, match="Left 3 cells in gaps in which a total was reset"):
        filled = impute(frame).total_kwh
    assert np.flatnonzero(filled.isna()).tolist() == [30, 31, 32]
    assert (filled - original.total_kwh).abs().max() < 0.7


def test_fill_skips_gap_with_reset(fill_case):
    assert fill_case("meter_reset.csv").count(",\n") == 3


@pytest.mark.parametrize(
    "method", [pytest.param("auto", marks=pytest.mark.slow), "linear", "kalman"]
)
def test_discrete_outputs_are_valid_values(method):
    frame = read_case("codes.csv")
    outputs = compute_outputs(frame, method)
    for output in outputs:
        for name in ("weather_code", "setpoint", "pump_on"):
            assert output[name].isin(frame[name].dropna()).all()
        assert (output.visitors % 1 == 0).all()
        assert output.visitors.min() >= 0
    filled, lower, upper = (output.drop(columns="time") for output in outputs[:3])
    assert set(filled.weather_code[11:13]) <= {2, 61}
    assert ((lower <= filled) & (filled <= upper)).all(axis=None)


def test_binary_outputs_of_panel_are_zero_or_one():
    rng = np.random.default_rng(0)
    flags = rng.random((30, 10, 1)) < np.linspace(0, 1, 30)[:, None, None]
    data = np.where(rng.random(flags.shape) < 0.15, nan, flags)
    assert set(np.ravel(compute_outputs(data))) == {0, 1}


def test_transform_fills_with_unseen_level():
    levels = np.random.default_rng(0).choice([2.0, 45, 61, 80], 30)
    imputer = Imputer("linear").fit(levels.repeat(5))
    filled = imputer.transform(np.array([2, 2, nan, 2, 95, nan, 95]))
    assert filled.tolist() == [2, 2, 2, 2, 95, 95, 95]


def test_kinds_option_is_saved(tmp_path):
    frame = pd.DataFrame({"wind": [350, nan, 20], "people": [1, nan, 4], "gear": [1, nan, 4]})
    Imputer(kinds={"wind": "angle", "people": "count", "GEAR": "state"}).fit(frame).save(tmp_path)
    assert load(tmp_path).transform(frame).iloc[1].tolist() == [5, 2, 1]


def test_fill_kind_flag_overrides_inferred_kind(fill_case):
    filled = parse_csv(fill_case("wind.csv", "--kind", "wind_dir_deg=amount"))
    assert filled.wind_dir_deg[2] == 181.5


def test_impute_with_last_leaves_leading_gap():
    with pytest.warns(DataWarning, match="Left 2 cells in gaps that have no earlier reading"):
        filled = impute(np.array([nan, nan, 5, nan, 7, nan]), method="last")
    np.testing.assert_array_equal(filled, [nan, nan, 5, 5, 7, 7])


def test_impute_with_last_fills_leading_gap_of_panel_with_mean():
    panel = np.array([[[nan], [5], [7]], [[0], [1], [2]]])
    assert impute(panel, method="last")[0, 0].item() == 3


def test_impute_leaves_gaps_longer_than_max_gap():
    values = np.array([1, nan, nan, 4, nan, nan, nan, nan, nan, 10, nan, nan, nan, nan])
    imputer = Imputer("linear", max_gap=3)
    np.testing.assert_array_equal(imputer.fit_transform(values), [1, 2, 3, *values[3:]])
    assert impute_table(imputer, values).count_cells().left.tolist() == [9]
