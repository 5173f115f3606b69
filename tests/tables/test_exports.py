"""End-to-end tests of ``jaximpute fill`` on files in the shapes of real exports."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal
from table_helpers import CASES_DIRECTORY, impute_linear, parse_csv, read_case

from jaximpute import inspect
from jaximpute.errors import DataWarning


def test_fill_reads_year_and_week_but_not_percentage_as_time(fill_case):
    truth = read_case("year_week_truth.csv")
    filled = parse_csv(fill_case("year_week.csv", "--add-rows"))
    assert_frame_equal(filled.drop(columns="visits"), truth.drop(columns="visits"))
    np.testing.assert_allclose(
        filled.visits, read_case("year_week.csv").visits.interpolate(), atol=1
    )
    assert "read as year, ISO week" in inspect(read_case("year_week.csv")).note["week"]


def test_impute_adds_valid_weeks_across_years():
    truth = read_case("year_week_truth.csv")
    frame = truth[truth.week.between(2, 51)]
    expected = truth.loc[frame.index[0] : frame.index[-1], ["year", "week"]]
    filled = impute_linear(frame, add_rows=True)
    np.testing.assert_array_equal(filled[["year", "week"]], expected)


def test_fill_reads_month_name_and_short_year(fill_case):
    filled = parse_csv(fill_case("mon_yy_hole.csv"), index_col="month")
    assert filled.x["Nov-20"] == pytest.approx(150, abs=3)


@pytest.mark.parametrize("month_format", ["%m/%Y", "%Y %b"])
def test_impute_reads_other_month_formats(month_format):
    frame = read_case("mon_yy_hole.csv")
    frame["month"] = pd.to_datetime(frame.month, format="%b-%y").dt.strftime(month_format)
    assert impute_linear(frame).x[10] == pytest.approx(150, abs=3)


def test_fill_reads_years_before_1800(fill_case):
    filled = parse_csv(fill_case("years_1751.csv"), index_col="year")
    assert filled.x[1751] == pytest.approx(0, abs=1)


def test_fill_adds_no_month_13_to_decimal_months(fill_case):
    filled = parse_csv(fill_case("yyyy_mm_float.csv", "--add-rows"), dtype={"month": str})
    expected = pd.date_range("2021-01-01", periods=36, freq="MS").strftime("%Y.%m")
    assert filled.month.tolist() == expected.tolist()
    assert filled.x[11:13].tolist() == pytest.approx([17.1, 18.6], abs=0.05)


def test_fill_adds_only_valid_dates_to_yymmdd(fill_case):
    filled = parse_csv(fill_case("yymmdd.csv", "--add-rows"), dtype={"date": str})
    assert (
        filled.date.tolist()
        == pd.bdate_range("1980-01-02", periods=300).strftime("%y%m%d").tolist()
    )
    assert filled.x[21] == 92.05


def test_fill_preserves_zone_in_brackets(fill_case):
    frame = read_case("zone_in_brackets.csv")
    filled = parse_csv(fill_case("zone_in_brackets.csv"))
    assert_frame_equal(filled, frame.assign(acc=frame.acc.interpolate()), atol=1e-3)


def test_fill_requires_time_zone_for_repeated_hour(fill_case, get_fill_error):
    message = get_fill_error("dst_autumn.csv")
    assert "--time-zone Europe/Berlin" in message
    filled = parse_csv(fill_case("dst_autumn.csv", "--time-zone", "Europe/Berlin"))
    assert filled.meter[[8, 10]].tolist() == [180.5, 200.7]
    assert "--time-zone UTC" in message
    assert parse_csv(fill_case("dst_autumn.csv", "--time-zone", "UTC")).meter[8] == 190.9


def test_fill_reports_doubtful_years(fill_case, capsys):
    assert "1925,3.5\n" in fill_case("flow.csv")
    message = "".join(capsys.readouterr())
    assert "'flow' was taken as the time" in message
    assert "--time flow" in message
    assert "--no-time" in message
    assert "1925,3.5\n" in fill_case("flow.csv", "--time", "flow")
    assert "1925,3\n" in fill_case("flow.csv", "--no-time")
    assert "was taken as the time" not in "".join(capsys.readouterr())


def test_impute_reports_doubtful_years():
    with pytest.warns(DataWarning, match=r"`time='flow'`.*`time=False`"):
        impute_linear(read_case("flow.csv"))


@pytest.mark.parametrize("flags", [[], ["--time", "across"]])
def test_fill_reads_months_across_workbook(tmp_path, flags):
    input_path = CASES_DIRECTORY / "months_across.xlsx"
    output_path = tmp_path / "out.xlsx"
    run_command("fill", str(input_path), "-o", str(output_path), "--method", "linear", *flags)
    expected = pd.read_excel(input_path, index_col="item").interpolate(axis=1)
    filled = pd.read_excel(output_path, index_col="item")
    assert filled.Jun["Staff"] == pytest.approx(13.35, abs=0.01)
    assert_frame_equal(filled, expected, rtol=1e-3)


def test_fill_reads_days_of_half_hours_as_one_series(fill_case):
    values = read_case("day_rows.csv", index_col="date").to_numpy().ravel()
    expected = pd.Series(values).interpolate(limit_direction="both")
    filled = parse_csv(fill_case("day_rows.csv"), index_col="date")
    np.testing.assert_allclose(filled.to_numpy().ravel(), expected, atol=1e-5)


def test_fill_restarts_composite_calendar_each_year(fill_case):
    filled = parse_csv(fill_case("ndvi_rows.csv", "--add-rows"))
    assert filled.date.tolist() == read_case("ndvi_rows_truth.csv").date.tolist()


def test_fill_requires_numeric_id_of_unequal_groups(fill_case, get_fill_error):
    message = get_fill_error("vessels.csv")
    assert "--id vessel" in message
    filled = parse_csv(fill_case("vessels.csv", "--id", "vessel"))
    truth = read_case("vessels_truth.csv")
    # A twentieth of a degree is at most 6 km.
    assert_frame_equal(filled, truth, rtol=0, atol=0.05)
    assert "--no-id" in message
    assert fill_case("vessels.csv", "--no-id")


def test_fill_treats_prices_as_observations(fill_case):
    prices = parse_csv(fill_case("prices.csv")).price
    assert prices[read_case("prices.csv").price.isna()].tolist() == [12995, 13495, 13995]


def test_fill_rejects_nil_as_word(fill_case, get_fill_error):
    message = get_fill_error("nil_rain.csv")
    assert "'nil' in column 'rain_mm', line 2" in message
    assert "--missing nil" in message
    assert "nil" not in fill_case("nil_rain.csv", "--missing", "nil")
    assert "'nil' in column" in get_fill_error("nil_rain.csv", "--not-missing", "nil")


def test_fill_rejects_single_sentinel(fill_case, get_fill_error):
    message = get_fill_error("code_once_-99.csv")
    assert "--missing -99 " in message
    filled = parse_csv(fill_case("code_once_-99.csv", "--missing", "-99"))
    assert filled.temp[20:22].tolist() == pytest.approx([12, 12], abs=1.5)
    assert "--not-missing -99 " in message
    assert "2025-01-21,-99.0\n" in fill_case("code_once_-99.csv", "--not-missing", "-99")


def test_fill_rejects_zero_dropouts(fill_case, get_fill_error):
    message = get_fill_error("zero_dropouts.csv")
    assert "--missing heart_rate=0 " in message
    filled = parse_csv(fill_case("zero_dropouts.csv", "--missing", "heart_rate=0"))
    assert (filled.heart_rate - read_case("zero_dropouts_truth.csv").heart_rate).abs().max() <= 5
    assert "--not-missing heart_rate=0 " in message
    filled = parse_csv(fill_case("zero_dropouts.csv", "--not-missing", "heart_rate=0"))
    assert filled.heart_rate.min() == 0


@pytest.mark.parametrize(
    ("name", "column", "pattern"),
    [
        ("unit_suffix.csv", "cpu", r"([\d.]+)%"),
        ("unit_suffix.csv", "inlet", r"([\d.]+) °C"),
        ("currency.csv", "price", r"\$([\d.]+)"),
    ],
)
def test_fill_writes_numbers_with_their_unit(fill_case, name, column, pattern):
    texts = read_case(name)[column]
    filled = parse_csv(fill_case(name))[column]
    assert texts.isna().any()
    assert filled[texts.notna()].equals(texts.dropna())
    assert filled.str.fullmatch(pattern).all()
    expected = texts.str.extract(pattern).astype(float).interpolate()
    np.testing.assert_allclose(filled.str.extract(pattern).astype(float), expected, atol=1e-3)


def test_fill_requires_decimal_for_possible_thousands(fill_case, get_fill_error):
    assert "--decimal ," in get_fill_error("eu_thousands_tab.csv")
    filled = parse_csv(fill_case("eu_thousands_tab.csv", "--decimal", ","), sep="\t", dtype=str)
    assert filled.Besucher[11] == "996"
    assert filled.Besucher[12] in ("998", "999")
    assert filled.Besucher[13] == "1.001"
