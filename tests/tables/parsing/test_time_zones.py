"""Tests of times across changes of daylight saving time."""

import pandas as pd
import pytest
from numpy import nan
from table_helpers import assert_rows_are_restored, impute_linear, parse_csv, read_case

from jaximpute.errors import DataError, DataWarning, OptionError


@pytest.mark.parametrize("start", ["2025-03-24", "2025-10-20"])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London"])
@pytest.mark.parametrize("as_text", [False, True])
def test_add_rows_steps_days_in_local_time(start, zone, as_text):
    days = pd.date_range(start, periods=40, tz=zone)
    assert_rows_are_restored({"t": days.astype(str) if as_text else days}, (5, 6, 7, 8, 30))


@pytest.mark.parametrize("start", ["2025-03-29 20:00", "2025-10-25 20:00"])
def test_add_rows_steps_hours_in_elapsed_time(start):
    hours = pd.date_range(start, periods=40, freq="h", tz="Europe/Berlin")
    assert_rows_are_restored({"t": hours.astype(str)})
    assert_rows_are_restored({"t": hours.tz_localize(None)}, time_zone="Europe/Berlin")


def test_fill_adds_days_at_local_midnight(fill_case):
    times = parse_csv(fill_case("dst_daily_autumn.csv", "--add-rows")).iloc[:, 0]
    added_times = times[~times.isin(read_case("dst_daily_autumn.csv").iloc[:, 0])]
    offset_by_day = {25: 2, 26: 2, 27: 1, 31: 1}
    expected = [f"2025-10-{day} 00:00:00+0{offset}:00" for day, offset in offset_by_day.items()]
    assert added_times.tolist() == expected


def test_fill_does_not_add_skipped_hour(fill_case):
    output = fill_case("dst_naive_spring.csv", "--add-rows", "--time-zone", "Europe/Berlin")
    assert "01:00:00,60.0\n2025-03-30 03:00:00,70\n" in output


def test_add_rows_warns_about_skipped_hour_without_zone():
    with pytest.warns(DataWarning, match="`time_zone=`"):
        impute_linear(read_case("dst_naive_spring.csv"), add_rows=True)


@pytest.mark.parametrize("step", [1, -1])
def test_time_zone_resolves_repeated_hour_by_row_order(step):
    hours = pd.date_range("2025-10-26", periods=6, freq="h", tz="Europe/Berlin").tz_localize(None)
    frame = pd.DataFrame({"t": hours, "x": [0, 1, nan, nan, 4, 5]})[::step]
    assert impute_linear(frame, time_zone="Europe/Berlin").x.tolist() == [0, 1, 2, 3, 4, 5][::step]


@pytest.mark.parametrize(
    ("start", "zone"), [("2025-11-02", "America/Chicago"), ("2025-04-06", "Australia/Sydney")]
)
def test_impute_rejects_repeated_hour_without_zone(start, zone):
    hours = pd.date_range(start, periods=6, freq="h", tz=zone).tz_localize(None)
    frame = pd.DataFrame({"t": hours, "x": [0, nan, nan, nan, 4, 5]})
    with pytest.raises(DataError, match=r"occurs twice.*`time_zone="):
        impute_linear(frame)
    assert impute_linear(frame, time_zone=zone).x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("names", "zone", "error_type", "message"),
    [
        (["t", "x"], "Europe/Berlin", DataError, "02:00:00.*never happened in Europe/Berlin"),
        (["t", "x"], "Berlin", OptionError, "not a time zone"),
        (["x"], "UTC", OptionError, "no effect"),
    ],
)
def test_time_zone_raises_when_inapplicable(names, zone, error_type, message):
    frame = pd.DataFrame({"t": pd.date_range("2025-03-30", periods=5, freq="h"), "x": 1.0})
    with pytest.raises(error_type, match=message):
        impute_linear(frame[names], time_zone=zone)
