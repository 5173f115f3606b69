"""Tests of times that are written as plain numbers, in a column or in the headers."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from jaximpute import impute, inspect

MONTHS = pd.date_range("2021-03-01", periods=30, freq="MS")
QUARTERS = pd.date_range("2012-01-01", periods=30, freq="QS")


@pytest.mark.parametrize(
    "times",
    [
        MONTHS.strftime("%y%m"),
        MONTHS.strftime("%m.%Y"),
        [f"{date.year}.{date.quarter}" for date in QUARTERS],
    ],
)
def test_impute_adds_valid_dates_for_numeric_format(times):
    expected = pd.DataFrame({"t": times, "x": 1.0})

    actual = impute(expected.drop([9, 10, 11]), method="linear", add_rows=True)

    assert_frame_equal(actual, expected)


def test_inspect_keeps_years_that_are_valid_as_year_and_month():
    table = pd.DataFrame({"t": [*range(2001, 2010), 2012], "x": np.arange(10.0)})

    assert inspect(table).note["t"].startswith("every 1;")


def make_daily_rows(values, prefix):
    table = pd.DataFrame(values, columns=[f"{prefix}{hour}" for hour in range(1, 25)])
    table.insert(0, "date", pd.date_range("2025-01-01", periods=len(table)))
    return table


@pytest.mark.parametrize("prefix", ["", "H"])
def test_impute_continues_numbered_hours_into_next_row(prefix):
    series = np.random.default_rng(0).normal(size=240).cumsum()
    gappy = series.copy()
    gappy[47] = np.nan

    filled = impute(make_daily_rows(gappy.reshape(10, 24), prefix), method="linear")

    assert filled.iloc[1, -1] == pytest.approx((series[46] + series[48]) / 2, abs=1e-4)


def test_inspect_keeps_numbered_stations_as_columns():
    series = np.random.default_rng(0).normal(size=(30, 24)).cumsum(0) + 20 * (np.arange(24) % 2)

    assert (inspect(make_daily_rows(series, "")).role == "filled").sum() == 24


@pytest.mark.parametrize("is_named", [False, True])
def test_inspect_reads_date_parts_within_one_month(is_named):
    times = pd.date_range("2025-05-14", periods=96, freq="30min")
    names = ["year", "month", "day", "hour", "minute"]
    table = pd.DataFrame({name: getattr(times, name) for name in names}).assign(x=1.0)

    notes = inspect(table, time=names if is_named else None).note

    assert (notes[names] == "every 30 minutes").all()
