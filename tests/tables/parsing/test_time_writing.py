"""Tests that new times are written in the format of the existing ones."""

import numpy as np
import pandas as pd
import pytest
from table_helpers import (
    DAYS,
    HALF_HOURS,
    HOURS,
    MONTHS,
    QUARTERS,
    WEEKS,
    assert_rows_are_restored,
)

from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import parse_times
from jaximpute.tables.parsing.time_writing import format_times

MONTH_FORMATS = [
    *("%Y%m", "%Y-%m", "%YM%m", "%Y/%m", "%Y.%m", "%m/%Y", "%Y年%m月", "%y-%m-%d"),
    *("%b %Y", "%Y %b", "%B %Y", "%b-%y", "%y-%b", "%b '%y", "%b%Y"),
]
WEEK_FORMATS = ["%G%V", "%G-W%V", "%Gw%V", "%G-%V", "W%V %G"]
DAY_FORMATS = [
    *("%Y%j", "%Y-%j", "%Y%m%d", "%y%m%d", "%y-%m-%d", "%y/%m/%d", "%d.%m.%y", "%m/%d/%y"),
    *("%d-%b-%y", "%d%b%Y", "%A, %B %d, %Y", "%G-W%V-%u", "%Y年%m月%d日"),
]
HOUR_FORMATS = [
    *("%Y-%m-%dT%H", "%Y-%m-%d %H", "%d/%b/%Y:%H:%M:%S +0000", "%B %d, %Y at %I:%M %p"),
    *("%Y-%m-%d %H:%M:%S CET", "%d.%m.%Y %H:%M Uhr"),
    *("%Y%m%d%H", "%Y%m%d%H%M%S", "%Y%m%dT%H%M", "%Y%m%d %H:%M", "%y-%m-%d %H:%M"),
    *("%d/%m/%Y %H.%M.%S", "%m/%d/%Y %I:%M %p", "%Y:%m:%d %H:%M:%S", "%d%b%Y:%H:%M:%S"),
    *("%Y-%m-%dT%H:%M:%S.000Z", "%Y-%m-%dT%H:%M-05:00", "%Y-%m-%d %H:%M:%S +0530"),
    *("%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%d %H:%M:%S,000", "%H:%M", "%I:%M:%S %p"),
]
TIMESTAMPS_BY_FORMAT = {
    **dict.fromkeys(MONTH_FORMATS, MONTHS),
    **dict.fromkeys(WEEK_FORMATS, WEEKS),
    **dict.fromkeys(DAY_FORMATS, DAYS),
    **dict.fromkeys(HOUR_FORMATS, HOURS),
}


def assert_round_trip(texts, timestamps):
    """Parse most of `texts`, and check their intervals and the formatting of all `timestamps`."""
    template = pd.Series(texts).drop([5, 6, 7, 30])
    axis = parse_times([template], ParseOptions())
    times = axis.times[0] + (timestamps - timestamps[0]).total_seconds().to_numpy()
    np.testing.assert_array_equal(axis.times, times[template.index])
    new_axis = axis.take(np.zeros(len(times), int))._replace(times=times)
    (formatted,) = format_times([template], new_axis, ParseOptions())
    assert formatted.tolist() == list(texts)


@pytest.mark.parametrize("strftime_format", TIMESTAMPS_BY_FORMAT)
def test_format_times_inverts_parse_times(strftime_format):
    timestamps = TIMESTAMPS_BY_FORMAT[strftime_format]
    assert_round_trip(timestamps.strftime(strftime_format), timestamps)


@pytest.mark.parametrize(
    "template", ["{0.year}Q{0.quarter}", "Q{0.quarter} {0.year}", "{0.year}:{0.quarter}"]
)
def test_format_times_writes_quarters(template):
    assert_round_trip([template.format(timestamp) for timestamp in QUARTERS], QUARTERS)


def test_format_times_writes_unpadded_months():
    assert_round_trip([f"{date.year}M{date.month}" for date in MONTHS], MONTHS)


def test_format_times_keeps_short_years_of_1960s_consecutive():
    months = pd.date_range("1967-01-01", periods=40, freq="MS")
    assert_round_trip(months.strftime("%b-%y"), months)


def test_format_times_writes_split_years():
    years = pd.date_range("1985", periods=40, freq="YS")
    assert_round_trip([f"{year}/{(year + 1) % 100:02}" for year in years.year], years)


def test_format_times_writes_ordinal_days():
    suffixes = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}
    texts = [f"{date.day}{suffixes.get(date.day, 'th')} {date:%B %Y}" for date in DAYS]
    assert_round_trip(texts, DAYS)


def test_add_rows_uses_date_order():
    # The first day of each month could also be the first days of January.
    assert_rows_are_restored({"t": MONTHS.strftime("%d/%m/%y")}, date_order="dmy")


@pytest.mark.slow
@pytest.mark.parametrize(
    "columns",
    [
        {"t": MONTHS.strftime("%Y%m").astype(int)},
        {"t": MONTHS.strftime("%b %Y")},
        {"t": QUARTERS.to_period().astype(str)},
        {"t": WEEKS.strftime("%G%V")},
        {"t": HOURS.strftime("%Y-%m-%dT%H:%M-05:00")},
        {"t": HOURS.strftime("%H:%M")},
        {"t": DAYS.date},
        {"t": DAYS[::-1]},
        {"t": np.arange(50) / 10},
        {"t": pd.array(DAYS.date, "date32[pyarrow]")},
        {"t": [pd.Timestamp("2021-10-30") + pd.DateOffset(months=count) for count in range(40)]},
        {"t": [f"{day.month}/{day.day}/{day.year}" for day in DAYS], "h": "00:00"},
        {"t": pd.Series(DAYS.astype("datetime64[ns]").astype("int64"))},
        {"y": HOURS.year, "m": HOURS.month, "d": HOURS.day, "h": HOURS.hour},
        {letter: HALF_HOURS.strftime(f"%{letter}") for letter in "YmdHM"},
        {
            "y": HALF_HOURS.year,
            "d": HALF_HOURS.day_of_year,
            "h": HALF_HOURS.hour + HALF_HOURS.minute / 60,
        },
        {
            "y": HALF_HOURS.year,
            "d": HALF_HOURS.day_of_year,
            "h": HALF_HOURS.hour * 100 + HALF_HOURS.minute,
        },
        {"y": HOURS.year, "m": HOURS.month, "d": HOURS.day, "h": HOURS.strftime("%H:%M")},
        {"y": DAYS.year, "d": DAYS.day_of_year},
        {"y": MONTHS.year, "m": MONTHS.strftime("%b")},
        {"y": QUARTERS.year, "q": QUARTERS.quarter},
        {"y": QUARTERS.year, "q": "Q" + QUARTERS.quarter.astype(str)},
        {"y": MONTHS.year, "m": MONTHS.strftime("M%m")},
        {"d": DAYS.day, "m": DAYS.month, "y": DAYS.year},
        {"y": WEEKS.strftime("%G"), "w": WEEKS.strftime("%V")},
        {"d": HOURS.strftime("%Y-%m-%d"), "h": HOURS.hour + 1},
        {"d": HOURS.strftime("%Y%m%d").astype(int), "h": HOURS.hour},
        {"h": HOURS.strftime("%H:%M"), "d": HOURS.strftime("%d.%m.%Y")},
        {"d": HOURS.normalize(), "h": HOURS.time},
    ],
)
def test_add_rows_writes_every_time_column(columns):
    assert_rows_are_restored(columns)
