"""The accuracy of `auto` on series where a poor choice of weights gives a large error."""

import numpy as np
import pandas as pd
import pytest

from jaximpute import Imputer, impute, metrics


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("column", "max_error"), [("pv_w", 200), ("rh_pct", 1.0)])
def test_auto_is_accurate_on_weather_station(column, max_error, seed, evaluate_case):
    cells, _ = evaluate_case("station_month", column, seed=seed)
    assert cells.error.mean() < max_error


def test_auto_fills_solar_power_with_zero_at_night(evaluate_case):
    cells, _ = evaluate_case("solar", "pv_w")
    assert cells.error.mean() < 150
    assert cells.fill[cells.truth == 0].max() < 20


def test_auto_recovers_multiple_of_another_column():
    source = np.random.default_rng(0).normal(size=450)
    doubled = np.where(np.arange(450) % 9 == 0, np.nan, 2 * source)
    filled = impute(pd.DataFrame({"source": source, "doubled": doubled}))
    np.testing.assert_allclose(filled.doubled, 2 * source, atol=0.05)


def test_auto_extrapolates_trend(evaluate_case):
    cells, _ = evaluate_case("trailing", "cpi")
    assert cells.error.mean() < 1.5


def test_auto_fills_leading_gap_from_correlated_sensor(evaluate_case):
    cells, _ = evaluate_case("late_sensor", "new_probe")
    assert cells.error.mean() < 1


def test_auto_does_not_extend_rainfall_through_long_gap(evaluate_case):
    cells, _ = evaluate_case("rain", "rain_mm")
    assert cells.fill.iloc[8:].max() < 2.5


@pytest.mark.parametrize(
    ("row_count", "column_count"),
    [
        pytest.param(100, 1, marks=pytest.mark.slow),
        pytest.param(100, 4, marks=pytest.mark.slow),
        (1500, 1),
    ],
)
def test_auto_is_close_to_linear_on_random_walks(row_count, column_count, make_random_walks):
    auto_error = 0
    linear_error = 0
    for seed in range(8):
        truth, incomplete = make_random_walks(seed, row_count, column_count)
        auto_error += metrics.mae(truth, impute(incomplete, method="auto"))
        linear_error += metrics.mae(truth, impute(incomplete, method="linear"))
    assert auto_error <= 1.03 * linear_error


@pytest.mark.slow
def test_auto_gives_no_weight_to_untrained_network(small_networks, make_random_walks):
    truth = np.sin(np.arange(300) / 3)
    _, incomplete_walk = make_random_walks(0, 300)
    is_missing = np.isnan(incomplete_walk[:, 0])
    imputer = Imputer(steps=1)
    filled = imputer.fit_transform(np.where(is_missing, np.nan, truth))
    assert metrics.mae(truth, filled, is_missing) < 0.05
    assert imputer.fitted_.ensemble.network is not None
    assert "cellnet" not in imputer.report_.method.iloc[0]
