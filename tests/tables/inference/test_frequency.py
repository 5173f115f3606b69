"""Tests of the inferred step and calendar, through the rows that they add."""

import numpy as np
import pandas as pd
import pytest
from table_helpers import DAYS, HOURS, assert_rows_are_restored, parse_csv, read_case

from jaximpute import Imputer, load
from jaximpute.errors import DataError

OFFICE_HOURS = pd.date_range("2025-03-03 09:00", periods=160, freq="bh")
ALL_DAYS = pd.date_range("2019-06-01", "2021-12-31")
CALENDAR_MASKS = {
    "dekads": ALL_DAYS.day.isin([1, 11, 21]),
    "ends of dekads": ALL_DAYS.day.isin([10, 20]) | ALL_DAYS.is_month_end,
    "pentads": ALL_DAYS.day.isin([1, 6, 11, 16, 21, 26]),
    "half months": ALL_DAYS.day.isin([1, 16]),
    "ends of half months": (ALL_DAYS.day == 15) | ALL_DAYS.is_month_end,
    "8-day composites": ALL_DAYS.day_of_year % 8 == 1,
}


@pytest.mark.parametrize(
    "frequency",
    ["MS", "ME", "QS", "YS", "28D", "30D", "91D", "14D", pd.offsets.CDay(weekmask="Mon Wed Fri")],
)
def test_add_rows_distinguishes_months_from_fixed_steps(frequency):
    assert_rows_are_restored({"t": pd.date_range("2001-01-01", periods=40, freq=frequency)})


@pytest.mark.parametrize("mask", CALENDAR_MASKS.values(), ids=CALENDAR_MASKS)
def test_add_rows_follows_calendar_that_restarts(mask):
    dates = ALL_DAYS[mask]
    new_year_row = dates.searchsorted("2020-01-01")
    dropped_rows = [5, *range(new_year_row - 2, new_year_row + 6)]
    assert_rows_are_restored({"t": dates}, dropped_rows)


def test_add_rows_writes_month_ends_of_short_table():
    assert_rows_are_restored({"t": pd.date_range("2025-01-31", periods=8, freq="ME")}, (1, 4))


def test_add_rows_skips_nights_and_weekends():
    assert_rows_are_restored({"t": OFFICE_HOURS}, (5, 7, 8, 39, 40))


def test_transform_reuses_saved_calendar(tmp_path):
    frame = pd.DataFrame({"t": OFFICE_HOURS, "x": 1.0})
    Imputer("linear", add_rows=True).fit(frame).save(tmp_path)
    assert len(load(tmp_path).transform(frame[35:45].drop(40))) == 10


def test_fill_adds_only_business_days(fill_case):
    times = parse_csv(fill_case("business.csv", "--add-rows")).iloc[:, 0]
    added_times = times[~times.isin(read_case("business.csv").iloc[:, 0])]
    assert added_times.str[:19].tolist() == ["2025-03-13 00:00:00", "2025-04-02 00:00:00"]


def test_fill_adds_four_weekly_rows_to_output_and_intervals(fill_case):
    output = fill_case("four_weekly.csv", "--add-rows", "--intervals", "intervals.csv")
    assert "2024-02-26,2\n2024-03-25,3\n2024-04-22,4\n2024-05-20,5\n" in output
    assert pd.read_csv("intervals.csv").date.tolist() == ["2024-03-25", "2024-04-22"]


@pytest.mark.parametrize(
    "days",
    [
        np.random.default_rng(0).choice([26, 28, 30, 33, 45, 70], (20, 8)).cumsum(1),
        np.tile([0, 7, 14, 21, 28, 42, 56, 84], (20, 1)),
    ],
)
def test_fit_reports_no_absent_rows_between_visits(days):
    visits = pd.DataFrame(
        {
            "patient": np.arange(160) // 8,
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days.ravel(), "D"),
            "x": np.random.default_rng(0).normal(size=160),
        }
    )
    assert "absent" not in Imputer("linear", id="patient").fit(visits).report_.note["x"]


@pytest.mark.parametrize(
    ("times", "message"), [(DAYS, "apart. Fit a new one"), (np.arange(100), "these are numbers")]
)
def test_check_frequency_rejects_other_step(times, message):
    imputer = Imputer("linear").fit(pd.DataFrame({"t": HOURS, "x": 1.0}))
    with pytest.raises(DataError, match=message):
        imputer.transform(pd.DataFrame({"t": times, "x": 1.0}))
