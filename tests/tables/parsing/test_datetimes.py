"""Tests of the parsing of time columns."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from table_helpers import (
    DAYS,
    HOURS,
    MONTHS,
    assert_rows_are_restored,
    extract_advice,
    impute_linear,
    read_case,
)

from jaximpute import CurveImputer, Imputer, load
from jaximpute.errors import DataError, OptionError
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import parse_times
from jaximpute.tables.parsing.text import TEXT

# The first has an equal day, month and hour, so it does not determine the format.
TIMESTAMPS = pd.to_datetime(
    ["2020-01-01 01:00", "2020-01-30 00:00", "2020-05-12 12:30", "1970-09-20 23:59"], utc=True
)


def parse_texts(texts, **options):
    return parse_times([pd.Series(texts, dtype=TEXT, name="t")], ParseOptions(**options))


@pytest.mark.parametrize("clock_format", [" %H:%M", " %H.%M.%S", " %I:%M %p"])
@pytest.mark.parametrize(
    "date_format", ["%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d. %m. %Y", "%d %b %Y", "%A, %B %d, %Y"]
)
def test_parse_times_accepts_format_in_any_case(date_format, clock_format):
    texts = TIMESTAMPS.strftime(date_format + clock_format)
    expected = [timestamp.timestamp() for timestamp in TIMESTAMPS]
    for variant in (texts, texts.str.upper(), texts.str.lower()):
        assert parse_texts(variant).times.tolist() == expected


def test_parse_times_accepts_omitted_midnight():
    start = pd.Timestamp("2020-01-13").timestamp()
    assert parse_texts(["13/01/2020", "13/01/2020 01:00"]).times.tolist() == [start, start + 3600]


def test_parse_times_does_not_read_hour_as_omitted_day():
    expected = parse_texts(["2020-01-01 01:00", "2020-02-01 12:30"]).times
    assert_array_equal(parse_texts(["Jan 2020 01:00", "Feb 2020 12:30"]).times, expected)


@pytest.mark.parametrize(
    ("texts", "date_order", "message"),
    [
        (["03/04/20 1:00 PM", "04/04/20 1:00 PM"], None, "day first or month first"),
        (["13/01/2020", "14/01/2020", "01/15/2020"], None, "'01/15/2020' in column 't', row 2"),
        (["12/01/2020", "13/01/2020"], "mdy", "'13/01/2020' in column 't', row 1"),
    ],
)
def test_parse_times_rejects_uncertain_day_and_month(texts, date_order, message):
    with pytest.raises(DataError, match=message):
        parse_texts(texts, date_order=date_order)


def test_parse_times_gives_valid_advice_on_date_order():
    texts = ["03/04/2020", "04/04/2020"]
    with pytest.raises(DataError) as error:
        parse_texts(texts)
    steps = [np.ptp(parse_texts(texts, **options).times) for options in extract_advice(error.value)]
    assert steps == [86_400, 31 * 86_400]


@pytest.mark.parametrize(
    "text",
    [
        "2024-02-29",
        "1901-01-01 00:00",
        "2024-01-31T23:59:58.25",
        "2024-01-31T10:00Z",
        "2024-01-31 10:00:00-03:30",
    ],
)
def test_parse_times_iso_path_matches_general_path(text):
    iso_axis = parse_texts([text, ""])
    general_axis = parse_texts([text, "", text.replace("-", "/", 2)])
    assert_array_equal(iso_axis.times, [pd.Timestamp(text).timestamp(), nan])
    assert_allclose(iso_axis.times, general_axis.times[:2], rtol=0, atol=1e-6)
    assert_allclose(iso_axis.local_times, general_axis.local_times[:2], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"t": ["30/01/2020", "31/01/2020", "09/02/2020"]}, {}),
        ({"t": ["01/02/20", "02/02/20", "11/02/20"]}, {"date_order": "dmy"}),
        ({"t": ["1/30/2020 1:00 PM", "1/31/2020 1:00 PM", "2/9/2020 1:00 PM"]}, {}),
        ({"t": ["30 Jan 2020", "Jan 31, 2020", "2020-02-09"]}, {}),
        ({"t": ["2020-01-01T01:00+01:00", "2020-01-01T01:00Z", "2020-01-01T12:00+02:00"]}, {}),
        ({"t": [20200130, 20200131, 20200209]}, {"time": "t"}),
        ({"t": pd.PeriodIndex(["2020-01-30", "2020-01-31", "2020-02-09"], freq="D")}, {}),
        (
            {
                "d": ["30.01.2020", "31.01.2020", "31.01.2020"],
                "h": ["23.00.00", "00.00.00", "09.00.00"],
            },
            {"time": ["d", "h"]},
        ),
        ({"y": 2020, "m": [1, 1, 2], "d": [30, 31, 9]}, {"time": ["y", "m", "d"]}),
    ],
)
def test_impute_interpolates_in_elapsed_time(columns, options):
    frame = pd.DataFrame({**columns, "x": [0, nan, 10]})
    assert impute_linear(frame, **options).x[1] == pytest.approx(1)


@pytest.mark.parametrize("rows", [[3, 0, 4, 1, 2], [4, 3, 2, 1, 0]])
def test_impute_unwraps_midnight_in_any_row_order(rows):
    assert impute_linear(read_case("midnight.csv").iloc[rows], time="t").x[1] == 10


def test_impute_does_not_unwrap_durations():
    frame = pd.DataFrame({"t": ["20:00", "01:00", "30:00"], "x": [nan, 1, 30]})
    assert impute_linear(frame, time="t").x[0] == 20


@pytest.mark.parametrize(
    ("columns", "time", "message"),
    [
        ({"t": ["2020-01-01", "2020-01-02", "2020-13-01"]}, None, "'2020-13-01' .* 't', row 2"),
        ({"t": [*DAYS[:5].astype(str), "soon", "later"]}, None, "'soon'.*'later'"),
        ({"y": 2020, "m": 2, "d": [27, 28, 29, 30]}, ["y", "m", "d"], "'2020 2 30'"),
        ({"t": 2**60 + np.arange(3)}, "t", "distinct times that are equal in float64"),
    ],
)
def test_impute_lists_invalid_times(columns, time, message):
    with pytest.raises(DataError, match=message):
        impute_linear(pd.DataFrame(columns).assign(x=1.0), time=time)


def test_transform_reuses_fitted_date_format():
    frame = pd.DataFrame({"y": DAYS.year, "d": DAYS.day_of_year, "x": np.arange(100.0)})
    imputer = Imputer("linear", time=["y", "d"]).fit(frame)
    # By themselves, days 2 to 6 of a year could be months.
    frame.loc[44, "x"] = nan
    assert imputer.transform(frame[43:48]).x[44] == 44


def test_transform_reuses_fitted_number_format():
    frame = pd.DataFrame({"t": np.arange(200_100, 200_300), "x": 1.0})
    # By themselves, 200101 to 200108 could be months.
    assert len(Imputer("linear", time="t").fit(frame).transform(frame[1:9])) == 8


@pytest.mark.parametrize(
    ("timestamps", "time_format", "time"),
    [
        (MONTHS, "%m%y", None),
        (DAYS, "day %j of %Y", None),
        (DAYS, "%Y-%d-%m", "t"),
        (HOURS, "%Hh%M le %d/%m/%Y", None),
        (HOURS.tz_localize("Etc/GMT-2"), "%d/%b/%Y:%H:%M:%S %z", "t"),
    ],
)
def test_time_format_parses_and_writes_times(timestamps, time_format, time):
    texts = timestamps.strftime(time_format)
    assert_rows_are_restored({"t": texts}, time=time, time_format=time_format)


def test_time_format_applies_to_several_columns():
    columns = {"month": MONTHS.strftime("%B"), "year": MONTHS.year}
    assert_rows_are_restored(columns, time_format="%B %Y")


def test_time_format_is_saved_with_model(tmp_path):
    frame = pd.DataFrame({"t": ["1119", "1219", "0920"], "x": [0, nan, 305]})
    imputer = Imputer("linear", time_format="%m%y").fit(frame)
    imputer.save(tmp_path)
    assert_frame_equal(load(tmp_path).transform(frame), frame.fillna(30))


def test_fill_accepts_time_format_flag(fill_case):
    assert "Nov-20,152.79" in fill_case("mon_yy_hole.csv", "--time-format", "%b-%y")


@pytest.mark.parametrize(
    ("cells", "options", "error_type", "message"),
    [
        (["Jan-20", "2020-02"], {"time": "t"}, DataError, "'2020-02' .* row 1 does not match"),
        (["2020-01", "2020-02"], {}, DataError, "No column matches"),
        (["Jan-20", "Feb-20"], {"time": "t", "time_format": "%Q"}, OptionError, "is invalid"),
        (["Jan-20", "Feb-20"], {"date_order": "dmy"}, OptionError, "no effect"),
        (["Jan-20", "Feb-20"], {"time": False}, OptionError, "no effect"),
        (MONTHS[:2], {"time": "t"}, OptionError, "no effect"),
    ],
)
def test_time_format_raises_when_inapplicable(cells, options, error_type, message):
    with pytest.raises(error_type, match=message):
        impute_linear(pd.DataFrame({"t": cells, "x": 1.0}), **{"time_format": "%b-%y", **options})


@pytest.mark.parametrize("sign", [1, -1])
def test_curve_imputer_rejects_outlying_time(sign):
    visits = read_case("curves_stray_time.csv")
    message = f"'{sign * 999.0}' in column 'time', row 7: far from all other times"
    with pytest.raises(DataError, match=message):
        CurveImputer("pace").fit(visits.assign(time=sign * visits.time))


def test_curve_imputer_rejects_dates_with_leading_short_year():
    times = DAYS.strftime("%y-%m-%d")
    visits = pd.DataFrame({"id": np.arange(100) % 2, "time": times, "value": 1.0})
    with pytest.raises(DataError, match="begin with a year of two digits"):
        CurveImputer("pace").fit(visits)
