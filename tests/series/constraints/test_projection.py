"""Fills, intervals and draws keep to the constraints."""

import itertools

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import jaximpute
from jaximpute import Imputer, impute


def compute_outputs(table, method="linear", **options):
    """Return the fills and two draws, and the two bounds, which must contain the fills."""
    imputer = Imputer(method, **options).fit(table)
    filled = imputer.transform(table)
    lower, upper = imputer.interval(table)
    numbers = table.select_dtypes("number").columns
    assert (lower[numbers] <= filled[numbers]).all(axis=None)
    assert (filled[numbers] <= upper[numbers]).all(axis=None)
    assert_frame_equal(filled[table.notna()], table, check_dtype=False)
    return [filled, *imputer.sample(table, 2)], [lower, upper]


def hide_cells(table, fraction=0.15):
    return table.mask(np.random.default_rng(1).random(table.shape) < fraction)


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("ohlc", "Low <= Open <= High and Low <= Close <= High"),
        ("minmax", "tmin <= tavg <= tmax"),
    ],
)
def test_outputs_keep_the_order_of_columns(read_case, name, condition):
    tables, bounds = compute_outputs(read_case(name))
    assert all(table.eval(condition).all() for table in [*tables, *bounds])


@pytest.mark.slow
def test_outputs_keep_every_order_in_city_weather(real_data):
    truth = pd.read_csv(real_data / "tables" / "city_weather.csv.gz")
    values = truth.drop(columns=["id", "time"])
    pairs = [
        (lower, upper)
        for lower, upper in itertools.permutations(values, 2)
        if not (values[lower] > values[upper]).any() and values[lower].max() > values[upper].min()
    ]
    tables, _ = compute_outputs(truth.assign(**hide_cells(values)), time="time", id="id")
    assert len(pairs) >= 12
    assert all((table[lower] <= table[upper]).all() for table in tables for lower, upper in pairs)


def test_outputs_have_one_active_column_of_a_one_hot_group(read_case):
    tables, _ = compute_outputs(read_case("one_hot"), "mean")
    for table in tables:
        group = table[["sleep", "sedentary", "light", "vigorous"]]
        assert group.isin([0, 1]).all(axis=None) and (group.sum(axis=1) == 1).all()


def test_outputs_equal_the_difference_of_a_register(read_case):
    tables, (lower, upper) = compute_outputs(read_case("register_usage"))
    for table in tables:
        np.testing.assert_allclose(table.register_kwh.diff()[1:], table.usage_kwh[1:], atol=1e-7)
        assert table.usage_kwh.min() >= 0 and table.register_kwh.is_monotonic_increasing
    assert tables[0].usage_kwh[40] == 1.054
    assert upper.usage_kwh[40] - lower.usage_kwh[40] < 1e-4


def test_outputs_are_whole_rising_parts_of_a_total():
    parts = np.random.default_rng(0).poisson([0.3, 1, 2], (200, 3)).cumsum(axis=0)
    table = pd.DataFrame(parts, columns=list("abc"), dtype=float)
    table["total"] = table.sum(axis=1)
    table.loc[np.isin(np.arange(200) % 20, range(5, 11)), list("abc")] = np.nan
    for output in compute_outputs(table)[0]:
        assert (output.a + output.b + output.c == output.total).all()
        assert (output % 1 == 0).all(axis=None) and (output.diff()[1:] >= 0).all(axis=None)


def test_outputs_sum_rounded_percentages_to_100():
    shares = np.random.default_rng(0).dirichlet([0.5, 2, 5, 3], 300)
    for output in compute_outputs(hide_cells(pd.DataFrame(100 * shares).round(1)))[0]:
        assert (output >= 0).all(axis=None)
        np.testing.assert_allclose(output.sum(axis=1), 100, atol=0.2)


def test_interval_covers_a_value_that_an_identity_determines():
    truth = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    truth["total"] = truth.a + truth.b
    table = truth.assign(a=hide_cells(truth.a))
    lower, upper = Imputer("linear").fit(table).interval(table)
    assert truth.a.between(lower.a, upper.a).all() and (upper.a - lower.a).max() < 1e-4


def test_transform_recovers_the_amounts_of_a_ledger_at_irregular_times():
    rng = np.random.default_rng(0)
    truth = pd.DataFrame({"t": rng.integers(1, 9, 200).cumsum(), "amount": rng.normal(0, 50, 200)})
    truth["balance"] = truth.amount.cumsum()
    table = truth.assign(amount=truth.amount.mask(np.arange(200) % 9 == 5))
    np.testing.assert_allclose(impute(table, method="linear", time="t"), truth, atol=1e-5)


def test_transform_does_not_difference_a_register_across_absent_timestamps(read_case):
    table = read_case("register_usage").drop(range(30, 40))
    filled = impute(table, method="linear")
    assert filled.usage_kwh[40] < 1.1 and filled.usage_kwh[200] == 0.12


def test_transform_ignores_the_constraints_in_a_row_that_breaks_one(read_case):
    table = read_case("ohlc")
    imputer = Imputer("linear").fit(table)
    table.loc[0, ["High", "Close"]] = [40, np.nan]
    filled = imputer.transform(table)
    assert filled.Close[0] == filled.Close[1]
    assert filled[5:].eval("Low <= Open <= High").all()


def test_transform_ignores_an_order_that_has_ceased_to_hold(read_case):
    table = read_case("minmax")
    imputer = Imputer("linear").fit(table)
    swapped = table.rename(columns={"tmin": "tmax", "tmax": "tmin"})
    expected = impute(swapped, method="linear", constraints=False)
    assert_frame_equal(imputer.transform(swapped), expected, atol=1e-4)


def test_transform_prefers_bounds_to_an_order(read_case):
    table = read_case("minmax")
    filled = impute(table, method="linear", bounds={"tmax": (None, 5)})
    assert filled.tmax[table.tmax.isna()].max() == 5


def test_transform_reads_no_later_row_with_a_causal_method(read_case):
    table = read_case("register_usage")
    assert impute(table, method="last").register_kwh[110] == table.register_kwh[99]


@pytest.mark.slow
def test_load_restores_the_constraints(read_case, tmp_path):
    table = read_case("revised_total")
    imputer = Imputer("linear").fit(table)
    imputer.save(tmp_path / "model")
    loaded = jaximpute.load(tmp_path / "model")
    assert "all = east + north + south + west" in loaded.constraints_
    assert_frame_equal(loaded.transform(table), imputer.transform(table))


@pytest.mark.slow
def test_transform_projects_each_block_of_a_dask_table(read_case):
    dask_frames = pytest.importorskip("dask.dataframe")
    table = read_case("minmax").astype({"date": "datetime64[ns]"})
    imputer = Imputer("linear").fit(table)
    filled = imputer.transform(dask_frames.from_pandas(table, npartitions=3))
    assert_frame_equal(filled.compute(scheduler="sync"), imputer.transform(table))
