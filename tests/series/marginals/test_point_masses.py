"""Fills, intervals and draws of columns with a point mass."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import linalg

from jaximpute import Imputer, load
from jaximpute.series.marginals.model import _sample_ar1

CASES_DIRECTORY = Path(__file__).parents[2] / "cases"


@functools.cache
def fit_case(file_name, method="auto"):
    """Return a fitted imputer, its table of one column, and that column's true values."""
    table = pd.read_csv(CASES_DIRECTORY / file_name, index_col=0, parse_dates=True)
    truth_path = CASES_DIRECTORY / file_name.replace(".csv", "_truth.csv")
    truth = pd.read_csv(truth_path, index_col=0, parse_dates=True).squeeze()
    return Imputer(method).fit(table), table, truth


def sample_column(imputer, table):
    return np.array([draw.squeeze() for draw in imputer.sample(table, draws=40)])


@pytest.mark.parametrize("method", ["auto", "last"])
def test_sample_preserves_distribution_of_rainfall(method):
    imputer, table, truth = fit_case("hourly_rain.csv", method)
    draws = sample_column(imputer, table)
    assert draws.sum(axis=1).mean() == pytest.approx(truth.sum(), rel=0.05)
    assert (draws > 0).mean() == pytest.approx((truth > 0).mean(), rel=0.1)
    assert draws.min() == 0
    assert draws.max() == truth.max()


def test_sample_total_covers_intermittent_demand():
    imputer, table, truth = fit_case("intermittent.csv")
    is_missing = table.units.isna()
    totals = sample_column(imputer, table)[:, is_missing].sum(axis=1)
    assert totals.mean() == pytest.approx(table.units.mean() * is_missing.sum(), rel=0.1)
    assert totals.min() <= truth[is_missing].sum() <= totals.max()


@pytest.mark.parametrize("file_name", ["hourly_rain.csv", "intermittent.csv"])
def test_transform_is_no_worse_than_zeros(file_name):
    imputer, table, truth = fit_case(file_name)
    errors = (imputer.transform(table).squeeze() - truth).abs()
    zero_errors = (table.squeeze().fillna(0) - truth).abs()
    assert errors.sum() <= zero_errors.sum()


def test_transform_keeps_fills_of_simple_method():
    imputer, table, _ = fit_case("hourly_rain.csv", "last")
    assert_frame_equal(imputer.transform(table), table.ffill())


def test_transform_interpolates_beyond_fitted_range():
    imputer, table, _ = fit_case("hourly_rain.csv")
    storm = table.copy()
    storm.iloc[1000:1005, 0] = [18, 20, np.nan, 20, 18]
    _, upper = imputer.interval(storm)
    assert upper.iloc[1002, 0] > table.rain.max()


def test_interval_covers_radiation_by_day():
    imputer, table, truth = fit_case("radiation.csv.gz")
    lower, upper = imputer.interval(table)
    is_missing = table.radiation.isna()
    is_covered = truth.between(lower.radiation, upper.radiation)[is_missing]
    assert 0.82 <= is_covered.between_time("10:00", "14:00").mean() <= 0.97
    assert upper.radiation[is_missing].between_time("22:00", "02:00").max() == 0


def test_interval_contains_fill_of_simple_method():
    imputer, table, _ = fit_case("hourly_rain.csv", "last")
    lower, upper = imputer.interval(table)
    assert imputer.transform(table).rain.between(lower.rain, upper.rain).all()


def test_sample_keeps_pack_sizes_and_their_frequency():
    rng = np.random.default_rng(0)
    units = rng.choice([0.0, 6, 12, 48], 800, p=[0.8, 0.1, 0.06, 0.04])
    table = pd.DataFrame({"units": np.where(rng.random(800) < 0.2, np.nan, units)})
    draws = sample_column(Imputer("gaussian").fit(table), table)[:, table.units.isna()]
    assert set(draws.ravel()) == {0, 6, 12, 48}
    assert draws.mean() == pytest.approx(table.units.mean(), rel=0.15)


def test_load_restores_marginal_models(tmp_path):
    imputer, table, _ = fit_case("hourly_rain.csv")
    imputer.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert_frame_equal(loaded.transform(table), imputer.transform(table))
    assert_allclose(sample_column(loaded, table), sample_column(imputer, table))


def test_sample_ar1_is_independent_between_gaps():
    samples = _sample_ar1(0.8, np.array([7, 7, 7, 2, 2]), 20_000, np.random.default_rng(0))
    expected = linalg.block_diag(linalg.toeplitz([1, 0.8, 0.64]), linalg.toeplitz([1, 0.8]))
    assert_allclose(np.cov(samples.T), expected, atol=0.03)


@pytest.mark.slow
def test_sample_covers_sum_over_long_gap_in_gaussian_tables():
    rng = np.random.default_rng(0)
    cholesky_factor = np.linalg.cholesky(linalg.toeplitz(0.85 ** np.arange(400)))
    covered_count = 0
    for _ in range(20):
        truth = cholesky_factor @ rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 400)
        table = truth.copy()
        table[200:240, 0] = np.nan
        draws = np.array(Imputer("gaussian").fit(table).sample(table, draws=50))
        lower, upper = np.quantile(draws[:, 200:240, 0].sum(axis=1), [0.05, 0.95])
        covered_count += int(lower <= truth[200:240, 0].sum() <= upper)
    assert covered_count >= 16
