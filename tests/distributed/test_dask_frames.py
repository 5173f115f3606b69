"""A Dask DataFrame gets the fills of the same table in memory, however it is partitioned."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal
from scipy.signal import lfilter

import jaximpute
from jaximpute.distributed import blocks
from jaximpute.errors import DataError, OptionError


def simulate_stations(station_count=3, hour_count=700):
    """Return a complete table in which the stations share `a`, and the same table with gaps.

    Besides scattered gaps, the first station has a gap in `b` that spans several blocks, and the
    second station's `a` starts late.
    """
    rng = np.random.default_rng(0)
    row_count = station_count * hour_count
    daily_cycle = np.sin(np.arange(hour_count) * np.pi / 12)
    weather = daily_cycle + lfilter([1], [1, -0.9], rng.normal(0, 0.3, hour_count))
    times = pd.date_range("2026-01-01", periods=hour_count, freq="h")
    complete = pd.DataFrame(
        {
            "station": np.repeat([f"s{index}" for index in range(station_count)], hour_count),
            "time": np.tile(times, station_count),
            "a": np.tile(weather, station_count) + rng.normal(0, 0.05, row_count),
            "b": rng.normal(0, 1, row_count).cumsum(),
        }
    )
    incomplete = complete.copy()
    for name in ("a", "b"):
        incomplete.loc[rng.random(row_count) < 0.15, name] = np.nan
    incomplete.loc[hour_count // 10 : hour_count * 9 // 10, "b"] = np.nan
    incomplete.loc[hour_count : hour_count * 3 // 2, "a"] = np.nan
    return complete, incomplete


def partition_table(table, partition_count=5):
    """Return `table` as a Dask DataFrame with the same dtypes and row order."""
    index_groups = np.array_split(range(len(table)), partition_count)
    partitions = [dask.delayed(table.iloc[indices]) for indices in index_groups]
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(partitions)


def format_times(table, time_format):
    return table.assign(time=table.time.dt.strftime(time_format))


def drop_row_ranges(table):
    return table[table.index % 350 < 250]


LAYOUTS = {
    "by station": lambda table: table,
    "by time": lambda table: table.sort_values("time", kind="stable"),
    "newest first": lambda table: table.iloc[::-1],
    "shuffled": lambda table: table.sample(frac=1, random_state=0),
    "time index": lambda table: table.set_index("time"),
    "object column": lambda table: table.assign(span=[range(3)] * len(table)),
    "categorical id": lambda table: table.astype({"station": "category"}),
}
# Each case is a conversion of the table, and the imputer's options.
OPTION_CASES = {
    "last": (lambda table: table, {"method": "last"}),
    "max_gap": (lambda table: table, {"max_gap": 20, "extrapolate": False}),
    "no time column": (lambda table: table.drop(columns="time"), {}),
    "blank times": (lambda table: table.assign(time=table.time.mask(table.index % 97 == 0)), {}),
    "text times": (lambda table: format_times(table, "%Y-%m-%d %H:%M"), {}),
    "sentinels": (lambda table: table.fillna(-200), {"missing": [-200]}),
    "add_rows": (drop_row_ranges, {"add_rows": True}),
    "add_rows, newest first": (lambda table: drop_row_ranges(table).iloc[::-1], {"add_rows": True}),
    "long format": (
        lambda table: table.melt(["station", "time"]).dropna(),
        {"variable": "variable", "value": "value"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_transform_matches_pandas_in_any_layout(layout):
    _, table = simulate_stations()
    table = LAYOUTS[layout](table)
    imputer = jaximpute.Imputer("linear", id="station").fit(table)

    actual = imputer.transform(partition_table(table)).compute()

    assert_frame_equal(actual, imputer.transform(table))


@pytest.mark.filterwarnings("ignore::jaximpute.errors.DataWarning")
@pytest.mark.parametrize("case", OPTION_CASES)
def test_transform_matches_pandas_with_options(case):
    convert_table, options = OPTION_CASES[case]
    _, table = simulate_stations(2, 1400)
    table = convert_table(table).reset_index(drop=True)
    imputer = jaximpute.Imputer("linear", id="station").set_params(**options).fit(table)

    lazy_result = imputer.transform(partition_table(table))

    expected = imputer.transform(table)
    assert_frame_equal(lazy_result.compute().reset_index(drop=True), expected)
    assert lazy_result.dtypes.equals(expected.dtypes)


@pytest.mark.slow
def test_impute_resolves_ambiguous_dates_from_other_partitions():
    _, table = simulate_stations(1, 480)
    table = format_times(table.drop(columns="station"), "%d/%m/%Y %H:%M")

    actual = jaximpute.impute(partition_table(table, 20), method="linear").compute()

    assert_frame_equal(actual, jaximpute.impute(table, method="linear"), atol=1e-4)


def test_transform_does_not_split_short_subjects():
    _, table = simulate_stations(200, 12)
    table = table.sort_values("time", kind="stable")
    imputer = jaximpute.Imputer("mean", id="station").fit(table)

    actual = imputer.transform(partition_table(table)).compute()

    assert_frame_equal(actual, imputer.transform(table))


@pytest.mark.slow
def test_impute_pools_stations_across_partitions(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_CELLS", 8000)
    complete, _ = simulate_stations(4, 2000)
    table = complete.drop(columns="b")
    table.loc[table.index % 470 < 30, "a"] = np.nan

    partitioned = jaximpute.impute(partition_table(table, 4), method="gaussian", id="station")
    in_memory = jaximpute.impute(table, method="gaussian", id="station")
    unpooled = jaximpute.impute(table, method="linear", id="station")

    def compute_error(filled):
        return (filled.a - complete.a).abs().mean()

    partitioned_error = compute_error(partitioned.compute())
    assert partitioned_error < 1.2 * compute_error(in_memory)
    assert partitioned_error < 0.2 * compute_error(unpooled)


def test_impute_samples_a_briefly_observed_variable():
    complete, _ = simulate_stations(1, 6000)
    table = complete.drop(columns="station")
    table.loc[~table.index.isin(range(20, 200)), "b"] = np.nan

    filled = jaximpute.impute(partition_table(table), method="linear", kinds={"b": "amount"})

    np.testing.assert_allclose(filled.compute().b, table.b.ffill().bfill(), atol=1e-4)


def test_transform_preserves_a_series_with_empty_partitions():
    _, table = simulate_stations(1, 3000)
    series = table.set_index("time").a.dropna()
    series = series.where(series.index.hour != 3)
    lazy_series = dd.from_pandas(series, npartitions=6)
    lazy_series = lazy_series[
        (lazy_series.index < "2026-01-20") | (lazy_series.index > "2026-03-10")
    ]
    imputer = jaximpute.Imputer("linear").fit(series)

    lazy_result = imputer.transform(lazy_series)

    assert lazy_result.divisions == lazy_series.divisions
    assert_series_equal(lazy_result.compute(), imputer.transform(lazy_series.compute()))


def test_interval_brackets_the_fills():
    _, table = simulate_stations(1, 1500)
    table = table.drop(columns="station")
    imputer = jaximpute.Imputer("linear").fit(table)

    lower, upper = dask.compute(*imputer.interval(partition_table(table)))

    filled = imputer.transform(table)
    is_missing = table.a.isna()
    assert (lower.a < filled.a)[is_missing].all()
    assert (filled.a < upper.a)[is_missing].all()
    assert lower.a[~is_missing].equals(table.a[~is_missing])


@pytest.fixture
def two_stations():
    _, table = simulate_stations(2, 1400)
    return table


def test_impute_rejects_undeclared_subjects(two_stations):
    with pytest.raises(DataError, match="id='station'"):
        jaximpute.impute(partition_table(two_stations), method="linear")


def test_impute_rejects_the_mean_of_a_split_subject(two_stations):
    with pytest.raises(OptionError, match="each subject whole"):
        jaximpute.impute(partition_table(two_stations), method="mean", id="station")


def test_impute_rejects_times_of_day_without_a_date(two_stations):
    table = format_times(two_stations, "%H:%M")
    with pytest.raises(DataError, match="which day"):
        jaximpute.impute(partition_table(table), time="time", id="station")


def test_impute_rejects_an_empty_table(two_stations):
    with pytest.raises(DataError, match="no rows"):
        jaximpute.impute(partition_table(two_stations.iloc[:0], 1))


def test_inspect_rejects_a_dask_table(two_stations):
    with pytest.raises(DataError, match="only to impute, fit, transform and interval"):
        jaximpute.inspect(partition_table(two_stations))
