"""Tests of tables whose headers are times."""

import calendar

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal
from table_helpers import extract_advice, impute_linear, parse_frame

from jaximpute import Imputer, load
from jaximpute.errors import DataError, OptionError

YEARS = range(2001, 2013)
DATES = pd.date_range("2020-01-25", periods=12)
MONTH_NAMES = calendar.month_abbr[1:]


def create_tables(headers):
    """Return a table of 30 linear series under 12 `headers`, complete and with interior gaps."""
    levels = np.random.default_rng(0).permutation(30) * 1000.0
    complete = pd.DataFrame(levels[:, None] + np.arange(12), columns=headers)
    incomplete = complete.mask(np.arange(30)[:, None] % 10 + 1 == np.arange(12))
    for table in (complete, incomplete):
        table.insert(0, "site", [f"s{row}" for row in range(30)])
    return complete, incomplete


def create_folded_series(row_times, headers):
    """Return a row-major quadratic, for which a fill shows which neighbors it came from."""
    values = np.arange(len(row_times) * len(headers), dtype=float) ** 2
    frame = pd.DataFrame(values.reshape(len(row_times), -1), columns=headers)
    frame.insert(0, "t", row_times)
    return frame


@pytest.mark.slow
def test_fill_handles_world_bank_export(fill_case):
    output = fill_case("worldbank.csv", "--intervals", "intervals.csv", "--save-model", "model")
    assert output.startswith('"Data Source"')
    assert '"41624",42042,"42460"' in output
    intervals = pd.read_csv("intervals.csv")
    assert intervals.iloc[0, :4].tolist() == ["Borvia", 2010, "value", 42042]
    assert len(intervals) == 4
    assert fill_case("worldbank.csv", "--model", "model") == output


@pytest.mark.slow
@pytest.mark.parametrize(
    "headers",
    [
        list(YEARS),
        [str(year) for year in YEARS],
        [f"{year} [YR{year}]" for year in YEARS],
        [f"pop_{year}" for year in YEARS],
        list(DATES),
        list(DATES.strftime("%Y%m%d")),
        [f"{date.month}/{date.day}/20" for date in DATES],
        list(pd.period_range("2020Q1", periods=12, freq="Q")),
    ],
)
def test_impute_detects_time_headers(headers):
    complete, incomplete = create_tables(headers)
    assert_frame_equal(impute_linear(incomplete), complete, atol=0.02)
    filled = impute_linear(incomplete.set_index("site"))
    assert_frame_equal(filled, complete.set_index("site"), atol=0.02)
    filled = impute_linear(incomplete.iloc[::-1, :0:-1])
    assert_frame_equal(filled, complete.iloc[::-1, :0:-1], atol=0.02)


FOLDED_LAYOUTS = {
    "short months": (YEARS, MONTH_NAMES),
    "long months": (YEARS, [name.upper() for name in calendar.month_name[1:]]),
    "fiscal years": (YEARS, MONTH_NAMES[6:] + MONTH_NAMES[:6]),
    "hours to 0": (DATES, [f"{hour % 24:02}:00" for hour in range(1, 25)]),
    "hours from 0": (DATES, [f"{hour:02}:00" for hour in range(24)]),
    "hours to 24": (DATES, [f"{hour}:00" for hour in range(1, 25)]),
    "AM and PM": (DATES, pd.date_range("2020", periods=24, freq="h").strftime("%I %p")),
}


@pytest.mark.parametrize(("row_times", "headers"), FOLDED_LAYOUTS.values(), ids=FOLDED_LAYOUTS)
def test_impute_continues_series_from_row_to_row(row_times, headers):
    frame = create_folded_series(row_times, headers)
    # The mean of the neighbors of n ** 2 is n ** 2 + 1. Months differ in length, which moves it.
    expected = frame.iloc[3, -1] + 1
    frame.iloc[3, -1] = nan
    assert impute_linear(frame).iloc[3, -1] == pytest.approx(expected, abs=4)


def test_impute_continues_fiscal_year_from_december_to_january():
    complete, incomplete = create_tables(MONTH_NAMES[6:] + MONTH_NAMES[:6])
    assert_frame_equal(impute_linear(incomplete), complete, rtol=0, atol=0.1)


def test_impute_excludes_annual_column_beside_months():
    frame = create_folded_series(YEARS, MONTH_NAMES)
    frame["Annual"] = frame[MONTH_NAMES].sum(axis=1)
    frame.loc[3, "Dec"] = nan
    assert impute_linear(frame).Dec[3] == pytest.approx(47**2 + 1, abs=4)


def test_saved_model_fills_other_rows_and_years(tmp_path):
    Imputer("linear").fit(create_tables(YEARS)[1]).save(tmp_path)
    imputer = load(tmp_path)
    complete, incomplete = (table[3:6] for table in create_tables(range(2011, 2023)))
    assert_frame_equal(imputer.transform(incomplete), complete)
    lower, upper = (bound.drop(columns="site") for bound in imputer.interval(incomplete))
    truth = complete.drop(columns="site")
    assert ((lower <= truth) & (truth <= upper)).all(axis=None)


@pytest.mark.filterwarnings("ignore:Left alone")
def test_impute_skips_other_columns_and_empty_rows():
    frame = create_tables(YEARS)[1].assign(latitude=[nan, *range(29)])
    frame.loc[4, list(YEARS)] = nan
    assert impute_linear(frame).isna().sum().sum() == 13
    table = parse_frame(frame)
    assert table.passthrough_names == ["latitude"]
    assert "1 row(s) have no reading" in table.notes[1]


@pytest.fixture
def numbered_stations():
    """Return three stations whose numbers are years, with a gap at (5, 1) whose value is 505."""
    frame = pd.DataFrame(np.arange(20.0)[:, None] + [0, 500, 100], columns=[2001, 2002, 2003])
    return frame.mask(frame == 505)


def test_impute_reads_headers_as_stations_beside_dates(numbered_stations):
    frame = numbered_stations.set_axis(pd.date_range("2020-01-01", periods=20))
    assert impute_linear(frame).iloc[5, 1] == 505


def test_impute_reads_prefixed_headers_as_stations(numbered_stations):
    assert impute_linear(numbered_stations.add_prefix("probe_")).iloc[5, 1] == 505


def test_impute_rejects_ambiguous_headers_with_valid_advice(numbered_stations):
    with pytest.raises(DataError) as error:
        impute_linear(numbered_stations)
    assert extract_advice(error.value) == [{"time": "across"}, {"time": False}]
    assert impute_linear(numbered_stations, time="across").iloc[5, 1] == 55
    assert impute_linear(numbered_stations, time=False).iloc[5, 1] == 505


def test_time_across_accepts_any_numbers():
    complete, incomplete = create_tables(range(-6, 18, 2))
    assert_frame_equal(impute_linear(incomplete, time="across"), complete)


def test_impute_detects_headers_that_count_from_event():
    frame = pd.DataFrame([[10, 20, nan, 40, 50], [900, 800, 700, 600, 500]], columns=range(-2, 3))
    assert impute_linear(frame).loc[0, 0] == 30


def test_impute_rejects_add_rows():
    with pytest.raises(OptionError, match="cannot be added"):
        impute_linear(create_tables(YEARS)[1], add_rows=True)


def test_impute_rejects_headers_of_several_quantities():
    headers = [f"{name}_{year}" for name in "ab" for year in range(2001, 2007)]
    with pytest.raises(DataError, match="several quantities: a_YYYY, b_YYYY"):
        impute_linear(create_tables(headers)[1])


def test_time_across_requires_time_headers():
    with pytest.raises(DataError, match="none of its headers"):
        impute_linear(pd.DataFrame({"x": [1.0]}), time="across")
