"""Joint samples of a random walk, whose gaps are Brownian bridges."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal

from jaximpute import Imputer
from jaximpute.errors import DataError, OptionError

GAP_COUNT = 12
GAP_LENGTH = 10
DRAW_COUNT = 400
WALK = pd.Series(np.random.default_rng(0).normal(size=1200).cumsum().round(3))
IS_MISSING = WALK.index % 100 // GAP_LENGTH == 4
TABLE = pd.DataFrame({"x": WALK.mask(IS_MISSING), "note": "ok"})


@pytest.fixture(scope="module", params=["auto", "linear"])
def imputer(request):
    return Imputer(request.param).fit(TABLE)


@pytest.fixture(scope="module")
def sampled_tables(imputer):
    return imputer.sample(TABLE, draws=DRAW_COUNT)


@pytest.fixture(scope="module")
def sampled_cells(sampled_tables):
    return np.array([table.x[IS_MISSING] for table in sampled_tables])


@pytest.fixture(scope="module")
def gaussian_imputer():
    return Imputer("gaussian").fit(TABLE)


def test_sample_preserves_observations(sampled_tables):
    assert_frame_equal(sampled_tables[0].mask(TABLE.isna()), TABLE)


def test_sample_median_matches_fill(imputer, sampled_cells):
    fill = imputer.transform(TABLE).x[IS_MISSING]
    assert np.abs(np.median(sampled_cells, axis=0) - fill).max() < 0.5


def test_sample_falls_within_interval_at_nominal_rate(imputer, sampled_cells):
    lower, upper = imputer.interval(TABLE)
    is_above_lower = sampled_cells >= lower.x[IS_MISSING].to_numpy()
    is_below_upper = sampled_cells <= upper.x[IS_MISSING].to_numpy()
    assert (is_above_lower & is_below_upper).mean() == pytest.approx(0.9, abs=0.03)


def test_sample_gap_sum_has_brownian_bridge_variance(sampled_cells):
    gap_sums = sampled_cells.reshape(DRAW_COUNT, GAP_COUNT, GAP_LENGTH).sum(axis=2)
    expected_variance = GAP_LENGTH * (GAP_LENGTH + 1) * (GAP_LENGTH + 2) / 12
    assert gap_sums.std(axis=0).mean() == pytest.approx(np.sqrt(expected_variance), rel=0.25)


def test_sample_is_determined_by_seed(gaussian_imputer):
    (table,) = gaussian_imputer.sample(TABLE, draws=1, seed=0)
    assert table.equals(gaussian_imputer.sample(TABLE, draws=1, seed=0)[0])
    assert not table.equals(gaussian_imputer.sample(TABLE, draws=1, seed=1)[0])


def test_sample_rejects_zero_draws(gaussian_imputer):
    with pytest.raises(OptionError, match="draws must be"):
        gaussian_imputer.sample(TABLE, draws=0)


def test_sample_raises_without_calibration():
    short_table = TABLE[38:52]
    with pytest.raises(DataError, match="too little data"):
        Imputer().fit(short_table).sample(short_table)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_fill_command_concatenates_draws(suffix, tmp_path):
    input_path = tmp_path / f"input.{suffix}"
    output_path = tmp_path / f"output.{suffix}"
    getattr(TABLE, f"to_{suffix}")(input_path, index=False)
    run_command("fill", str(input_path), "-o", str(output_path), "--draws", "3")

    tables = Imputer().fit(TABLE).sample(TABLE, draws=3)
    expected = [table.assign(draw=number) for number, table in enumerate(tables, start=1)]
    actual = getattr(pd, f"read_{suffix}")(output_path)
    assert_frame_equal(actual, pd.concat(expected, ignore_index=True))
