"""The coverage and width of calibrated intervals."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaximpute import Imputer, masks, metrics
from jaximpute.errors import DataWarning


@pytest.mark.parametrize(
    "hide_cells",
    [
        pytest.param(masks.hide_points, id="points"),
        pytest.param(lambda *args: masks.hide_blocks(*args, (3, 20)), id="blocks"),
        pytest.param(lambda *args: masks.hide_outages(*args, (1, 10)), id="outages"),
    ],
)
def test_interval_has_nominal_coverage_for_each_gap_kind(hide_cells, make_random_walks):
    truth, incomplete = make_random_walks(1, 12_000, 3)
    imputer = Imputer(method="linear").fit(incomplete)
    hidden = hide_cells(np.random.default_rng(2), np.isfinite(truth), 0.15)
    lower, upper = imputer.interval(np.where(hidden, np.nan, truth))
    assert 0.85 <= metrics.coverage(truth, lower, upper, hidden) <= 0.95


@pytest.mark.parametrize(
    ("name", "column", "min_coverage"),
    [("trailing", "cpi", 0.5), ("late_sensor", "new_probe", 0.8), ("long_gap", "x", 0.8)],
)
def test_interval_covers_long_gap(name, column, min_coverage, evaluate_case):
    cells, _ = evaluate_case(name, column)
    assert cells.is_covered.mean() > min_coverage


def test_interval_covers_gap_after_rainfall(evaluate_case):
    cells, _ = evaluate_case("rain", "rain_mm")
    assert cells.is_covered.all()


def test_interval_widens_with_extrapolation_distance(evaluate_case):
    cells, _ = evaluate_case("trailing", "cpi")
    assert (cells.upper - cells.lower).iloc[[0, 5, 11]].is_monotonic_increasing


def test_interval_widens_with_gap_length(make_random_walks):
    walks, _ = make_random_walks(0, 4000, 2)
    values = walks.reshape(4, 1000, 2)
    values[0, 100, 0] = np.nan
    values[0, 300:540] = np.nan
    values[1, :, 0] = np.nan
    lower, upper = Imputer().fit(values).interval(values)
    widths = (upper - lower)[..., 0]

    point_width = widths[0, 100]
    outage_width = widths[0, 420]
    unobserved_variable_width = widths[1].mean()
    assert widths[0, 99] == 0
    assert 0 < 3 * point_width < outage_width < unobserved_variable_width


def test_interval_scales_with_each_subject(evaluate_case):
    evaluate_shops = functools.partial(evaluate_case, "scales", "sales", id="shop")
    cells = pd.concat([evaluate_shops(seed=seed)[0] for seed in range(3)])
    cells["width"] = cells.upper - cells.lower
    shops = cells.groupby("shop")[["width", "error", "is_covered"]].mean()
    assert 0.86 < cells.is_covered.mean() < 0.95
    assert (shops.width / shops.error).between(2, 10).all()
    assert shops.nlargest(5, "error").is_covered.mean() > 0.8


def test_interval_scales_with_local_volatility():
    rainfall = np.zeros(400)
    rainfall[np.r_[40:44, 130:134, 300:304]] = np.random.default_rng(0).gamma(2, 3, 12)
    rainfall[200:207] = [0, 0, 30, 35, np.nan, 32, 0]
    rainfall[80] = np.nan
    lower, upper = Imputer().fit(rainfall).interval(rainfall)
    assert upper[204] - lower[204] > 10
    assert lower[80] == 0
    assert upper[80] < 1


def test_interval_is_nan_beyond_horizon():
    values = np.full(551, np.nan)
    values[1:151] = np.random.default_rng(0).normal(size=150).cumsum()
    values[71] = np.nan
    with pytest.warns(DataWarning, match="100 cells get no interval: they lie further"):
        _, upper = Imputer().fit(values).interval(values)
    assert np.flatnonzero(np.isnan(upper)).tolist() == list(range(451, 551))


def test_interval_is_nan_without_calibration():
    values = np.array([1, np.nan, 3])
    imputer = Imputer().fit(values)
    with pytest.warns(DataWarning, match="too little data to calibrate"):
        np.testing.assert_array_equal(imputer.interval(values), [values, values])


def test_interval_widens_at_volatile_time_of_day():
    times = pd.date_range("2026-01-01", periods=1440, freq="h")
    is_volatile = (times.hour >= 7) & (times.hour <= 9)
    distribution = stats.norm(50, np.where(is_volatile, 3, 1))
    coverages = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        truth = pd.Series(distribution.rvs(random_state=rng), times)
        table = truth.mask(rng.random(len(truth)) < 0.2)
        lower, upper = Imputer("gaussian").fit(table).interval(table)
        coverage = distribution.cdf(upper) - distribution.cdf(lower)
        coverages.append(np.where(table.isna(), coverage, np.nan))
    assert np.nanmean(np.array(coverages)[:, is_volatile]) >= 0.8
    assert np.nanmean(np.array(coverages)[:, ~is_volatile]) <= 0.95
