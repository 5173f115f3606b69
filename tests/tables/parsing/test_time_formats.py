"""Tests of the table of date formats, against pandas."""

import numpy as np
import pandas as pd
import pytest

from jaximpute.tables.parsing.time_formats import FORMATS, Field, join_fields, split_times


def draw_timestamps(time_format):
    """Return random times, rounded down to the resolution of `time_format`."""
    # Two digits are unambiguous in these years. A format without a year denotes 2000.
    years = ("1975", "2040") if set(time_format) & set("YyD") else ("2000", "2001")
    start, end = (pd.Timestamp(year).timestamp() for year in years)
    seconds = np.random.default_rng(0).integers(start, end, 300)
    timestamps = pd.Series(pd.to_datetime(seconds, unit="s"))
    letters = set(time_format)
    if letters & set("Ddju"):
        dates = timestamps.dt.floor("D")
    else:
        periods = {"V": "W-SUN", "U": "W-SAT", "q": "Q", "m": "M", "b": "M"}
        period = next((name for letter, name in periods.items() if letter in letters), "Y")
        dates = timestamps.dt.to_period(period).dt.start_time
    units = {"T": "s", "S": "s", "M": "min", "H": "h"}
    unit = next((name for letter, name in units.items() if letter in letters), "D")
    return dates + (timestamps.dt.floor(unit) - timestamps.dt.floor("D"))


def to_epoch_seconds(timestamps):
    return (pd.Series(timestamps) - pd.Timestamp(0)).dt.total_seconds().to_numpy()


def join_values(values, time_format):
    return join_fields([Field(np.array([value], float)) for value in values], time_format).item()


@pytest.mark.parametrize("time_format", FORMATS)
def test_join_fields_inverts_split_times(time_format):
    times = to_epoch_seconds(draw_timestamps(time_format))
    fields = [Field(values) for values in split_times(times, time_format)]
    np.testing.assert_array_equal(join_fields(fields, time_format), times)


@pytest.mark.parametrize(
    ("time_format", "strftime_format"),
    [
        ("d m y H M S", "%d %m %y %H %M %S"),
        ("Y j HM", "%Y %j %H%M"),
        ("Y V u", "%G %V %u"),
        ("YV", "%G%V"),
        ("Y.m", "%Y.%m"),
        ("ymd", "%y%m%d"),
        ("YmdHMS", "%Y%m%d%H%M%S"),
    ],
)
def test_split_times_matches_strftime(time_format, strftime_format):
    timestamps = draw_timestamps(time_format)
    expected = timestamps.dt.strftime(strftime_format).str.split(expand=True).astype(float)
    fields = split_times(to_epoch_seconds(timestamps), time_format)
    np.testing.assert_array_equal(np.column_stack(fields), expected)


@pytest.mark.parametrize(
    ("time_format", "values", "expected"),
    [
        ("Y V", [2020, 53], "2020-12-28"),
        ("Y U", [2014, 53], "2014-12-28"),
        ("Y U", [2021, 1], "2021-01-03"),
        ("Y n", [1999, 0], "1999-01-01"),
        ("Y j", [2024, 366.5], "2024-12-31 12:00"),
        ("Ymd H", [20241231, 24], "2025-01-01"),
    ],
)
def test_join_fields_handles_year_boundary(time_format, values, expected):
    assert join_values(values, time_format) == pd.Timestamp(expected).timestamp()


@pytest.mark.parametrize(
    ("time_format", "values"),
    [
        ("Y m d", [2023, 2, 29]),
        ("Y m d", [2023, 1.5, 1]),
        ("ymd", [800132]),
        ("Y.m", [2021.13]),
        ("Y V", [2021, 53]),
        ("Y n", [2019, 21]),
        ("Ymd HM", [20240101, 1260]),
    ],
)
def test_join_fields_returns_nan_for_invalid_date(time_format, values):
    assert np.isnan(join_values(values, time_format))
