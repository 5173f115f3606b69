"""Tests of which columns are inferred to be the time."""

import datetime

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from table_helpers import (
    DAYS,
    HOURS,
    MONTHS,
    QUARTERS,
    WEEKS,
    extract_advice,
    impute_linear,
    parse_frame,
    read_case,
)

from jaximpute.errors import DataError, DataWarning


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("years.csv", [], "2001,1\n"),
        ("years.csv", ["--no-time"], "2001,5\n"),
        ("constant_date.csv", [], "2024-01-01,10\n2024-01-01,20\n2024-01-01,30\n"),
        ("yyyymm.csv", ["--time", "t"], "202312,19.8"),
        ("yyyymm.csv", ["--time", "T"], "202312,19.8"),
        ("yyyymm.csv", [], "202312,19.8"),
        ("yy-mm-dd.csv", [], "24-01-31,20\n"),
        ("midnight.csv", ["--time", "t"], "23:00,10\n"),
        (
            "doy_hour.txt",
            ["--missing", "-9999", "--time", "Year", "DoY", "Hour"],
            "2025\t134\t3\t2.955\t",
        ),
    ],
)
def test_fill_uses_time_of_case(fill_case, name, flags, expected):
    assert expected in fill_case(name, *flags)


TIME_COLUMNS = {
    "01/2020": {"t": MONTHS.strftime("%m/%Y")},
    "2020 Jan": {"t": MONTHS.strftime("%Y %b")},
    "2020.01": {"t": MONTHS.year + MONTHS.month / 100},
    "2020-Q1": {"t": QUARTERS.to_period().strftime("%Y-Q%q")},
    "yymmdd across 2000": {"t": pd.date_range("1999-12-10", periods=60).strftime("%y%m%d")},
    "17th century": {"t": 1620 + np.arange(40)},
    "Unix time": {"t": HOURS.as_unit("s").astype("int64")},
    "Excel serial": {"t": 45_000 + np.arange(40)},
    "year, month name": {"y": MONTHS.year, "m": MONTHS.strftime("%B")},
    "month, year": {"m": MONTHS.month, "y": MONTHS.year},
    "month name, year": {"m": MONTHS.strftime("%B"), "y": MONTHS.year},
    "day, month, year": {"d": DAYS.day, "m": DAYS.month, "y": DAYS.year},
    "month, day, year, hour": {"m": HOURS.month, "d": HOURS.day, "y": HOURS.year, "h": HOURS.hour},
    "year, week": {"y": WEEKS.strftime("%G"), "w": WEEKS.strftime("%V")},
    "year, day": {"y": DAYS.year, "d": DAYS.day_of_year},
    "date, clock": {"d": HOURS.strftime("%d.%m.%Y"), "h": HOURS.strftime("%H:%M")},
}


@pytest.mark.parametrize("columns", TIME_COLUMNS.values(), ids=TIME_COLUMNS)
def test_infer_time_finds_columns_and_absent_rows(columns):
    frame = pd.DataFrame(columns)
    # A percentage is a valid hour or day, but is not a part of the time.
    frame["percent"] = (12 + 11 * np.cos(frame.index)).round()
    table = parse_frame(frame.assign(x=1.0).drop([5, 6, 7, 30]))
    assert table.schema.time == tuple(columns)
    assert table.absent_row_count == 4


@pytest.mark.parametrize("template", ["{} €", "£{}", "{}°", "{} %"])
def test_infer_time_ignores_quantities_like_year_and_month(template):
    texts = [template.format(value) for value in (1180.5, 1190.5, 1200.5, 1210.5, 1205.5)]
    frame = pd.DataFrame({"x": texts, "y": 1.0})
    assert impute_linear(frame.mask(frame == texts[2], "")).x.tolist() == texts


@pytest.mark.parametrize("subject_count", [5, 10])
def test_infer_time_does_not_read_id_before_year_as_month(subject_count):
    years, subjects = np.divmod(np.arange(20 * subject_count), subject_count)
    values = subjects * 3 % subject_count * 100 + np.cos(years)
    frame = pd.DataFrame({"firm": subjects + 1, "year": 2000 + years, "x": values})
    with pytest.raises(DataError, match="`id='firm', time='year'`"):
        parse_frame(frame)


@pytest.mark.parametrize(
    ("timestamps", "time_format"),
    [(HOURS, "%a %b %d %H:%M:%S %Y"), (HOURS, "%Y%m%dT%H%M%SZ"), (MONTHS, "%m/%y")],
)
def test_infer_time_reports_unknown_format_with_valid_advice(timestamps, time_format):
    frame = pd.DataFrame({"t": timestamps.strftime(time_format), "x": 1.0}).drop([5, 6])
    with pytest.warns(DataWarning, match=r"'t' is in no known date format.*`time_format=`"):
        parse_frame(frame)
    assert parse_frame(frame, time_format=time_format).absent_row_count == 2
    assert not parse_frame(frame, time=False).notes


def test_infer_time_ignores_observations_in_range_of_years():
    counts = np.random.default_rng(0).integers(1900, 2000, 30)
    for values in (counts, np.sort(counts // 10 * 10)):
        assert parse_frame(pd.DataFrame({"count": values, "x": 1.0})).schema.time == ()


def test_infer_time_ignores_only_numeric_column():
    assert impute_linear(pd.DataFrame({"x": [2000, 2001, 2002]})).x.tolist() == [2000, 2001, 2002]


def test_infer_time_finds_years_in_any_order_or_index():
    frame = read_case("years.csv")
    assert impute_linear(frame.iloc[[2, 0, 1]]).level[1] == 1
    assert impute_linear(frame.set_index("year")).level[2001] == 1


def test_infer_time_ignores_constant_date():
    birth_date = datetime.date(1990, 1, 1)
    frame = pd.DataFrame({"born": birth_date, "t": DAYS[[0, 1, 10]], "x": [0, nan, 10]})
    assert impute_linear(frame).x[1] == 1


@pytest.mark.parametrize(
    "columns",
    [
        {"day": [1, 2, 3, 4, 10]},
        {"hour": ["01:00", "02:00", "03:00", "04:00", "10:00"]},
        {"y": [2020, 2020, 2021, 2021, 2021], "m": [11, 12, 1, 2, 8]},
    ],
)
@pytest.mark.filterwarnings("ignore:Rows were taken as equally spaced")
def test_infer_time_accepts_counter_that_skips_whole_steps(columns):
    frame = pd.DataFrame({**columns, "x": [1, 2, 3, nan, 10]})
    assert impute_linear(frame).x[3] == pytest.approx(4, abs=0.05)
    assert impute_linear(frame, time=False).x[3] == 6.5
    assert impute_linear(frame, ignore=list(columns)).x[3] == 6.5
    assert not parse_frame(frame, time=False).notes


def test_infer_time_only_reports_counter_with_fractional_step():
    frame = pd.DataFrame({"kwh": [1, 2, 3, 4, 5.5], "x": [1, 2, 3, nan, 10]})
    with pytest.warns(DataWarning, match="`time='kwh'`"):
        assert impute_linear(frame).x[3] == 6.5


def test_infer_time_rejects_several_dates_with_valid_advice():
    frame = pd.DataFrame({"a": DAYS[[0, 1, 10]], "b": DAYS[[0, 9, 10]], "x": [0, nan, 10]})
    with pytest.raises(DataError, match="Several columns hold times: a, b") as error:
        impute_linear(frame)
    fills = [impute_linear(frame, **options).x[1] for options in extract_advice(error.value)]
    assert fills == [1, 9]


def test_infer_time_rejects_several_dates_in_single_row():
    with pytest.raises(DataError, match="Several columns hold times: a, b"):
        impute_linear(pd.DataFrame({"a": ["2020-01-01"], "b": ["2020-01-02"], "x": 1}))
