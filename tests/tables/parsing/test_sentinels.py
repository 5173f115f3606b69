"""Tests of the detection of numbers that stand for a missing value."""

import re
import shlex

import numpy as np
import pytest
from numpy import nan
from table_helpers import extract_advice, impute_linear, parse_csv, read_case

from jaximpute.errors import DataError, OptionError
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.sentinels import check_sentinels

ROW_COUNT = 210


def create_wave(mean, amplitude):
    noise = np.random.default_rng(0).normal(0, 0.1, ROW_COUNT)
    return (mean + amplitude * (np.sin(np.arange(ROW_COUNT) / 9) + noise)).round(1)


def insert_value(values, value, rows=(50,)):
    """Return a copy of `values` with `value` in `rows`, and a gap after the last of them."""
    values = np.array(values, float)
    values[list(rows)] = value
    values[rows[-1] + 1] = nan
    return values


def find_sentinels(**variables):
    """Return the advice for `missing`, or None if there is no error."""
    try:
        check_sentinels(variables, ParseOptions())
    except DataError as error:
        return extract_advice(error)[0]["missing"]
    return None


@pytest.mark.parametrize(
    "sentinel", [-99, -99.9, 99.9, -888, -999, 999.9, 9999, -32768, 65535, -1e30, 9.96921e36]
)
@pytest.mark.parametrize("rows", [(50,), (50, 51, 52, 90)])
def test_check_sentinels_detects_distant_value(sentinel, rows):
    assert find_sentinels(x=insert_value(create_wave(12, 3), sentinel, rows)) == sentinel


@pytest.mark.parametrize("sentinel", [-127, 255, -6999, -273.15, 327.67])
def test_check_sentinels_detects_error_value_of_sensor(sentinel):
    assert find_sentinels(x=insert_value(create_wave(12, 3), sentinel)) == sentinel


def test_check_sentinels_detects_single_value_beside_wide_seasonal_range():
    assert find_sentinels(x=insert_value(create_wave(10, 20), -99)) == -99


def test_check_sentinels_detects_zero_far_from_observations():
    assert find_sentinels(pressure=insert_value(create_wave(1010, 8), 0)) == {"pressure": 0}


def test_check_sentinels_tolerates_few_values_near_sentinel():
    values = np.array([*np.random.default_rng(0).normal(80, 10, 500), 0.6, 1.8, *[-1] * 40])
    assert find_sentinels(x=values) == -1


OBSERVATIONS = {
    "mostly zero": [0, 0, 0, 30, 31, 32, nan],
    "999 ends the range": [*range(0, 999, 20), 999, 999, nan],
    "sign": [-1, 1, -1, 1, nan],
    "saturated": np.random.default_rng(0).lognormal(2, 1.6, 10_000).clip(max=999),
    "humidity": insert_value(create_wave(80, 15).clip(max=98), 99, (14, 15)),
    "frost": insert_value(create_wave(8, 8).clip(min=0), -1),
    "rain": insert_value(create_wave(-5, 8).clip(min=0), 0),
    "closed on Sundays": insert_value(create_wave(200, 10), 0, range(6, 206, 7)),
    "small counts": insert_value(np.random.default_rng(0).poisson(4, ROW_COUNT), 0),
    "battery": insert_value(np.linspace(100, 0, ROW_COUNT).round(), 0, (207,)),
    "price": insert_value(np.repeat([99, 109, 119, 129], 50), 99, (10,)),
}


@pytest.mark.parametrize("values", OBSERVATIONS.values(), ids=OBSERVATIONS)
def test_check_sentinels_accepts_observations(values):
    assert find_sentinels(x=np.array(values, float)) is None


def test_check_sentinels_accepts_zeros_explained_by_other_column():
    flow = insert_value(create_wave(150, 5), 0, (50, 51, 52, 90))
    assert find_sentinels(flow=flow) == {"flow": 0}
    assert find_sentinels(flow=flow, is_running=(flow != 0).astype(float)) is None


def test_impute_rejects_sentinel_with_valid_advice():
    values = np.array([5, -200, 7, 8, -200, 10])
    with pytest.raises(DataError, match="-200 in '0' looks like a code") as error:
        impute_linear(values)
    assert extract_advice(error.value) == [{"missing": -200}, {"not_missing": -200}]
    assert impute_linear(values, missing=-200).tolist() == [5, 6, 7, 8, 9, 10]
    assert impute_linear(values, not_missing=-200).tolist() == values.tolist()


def test_impute_matches_sentinel_in_float32():
    values = np.array([5, -999.9, 7, 8, -999.9, 10], np.float32)
    assert impute_linear(values, missing=-999.9).tolist() == [5, 6, 7, 8, 9, 10]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "tokens"),
    [
        ("two_codes.csv", [], ["-9999", "-999"]),
        ("one_code.csv", [], ["-999"]),
        ("monthly_co2.csv", ["--time", "year", "month", "--missing", "-1"], ["-9.99", "-0.99"]),
        ("ndbc_history.csv", [], ["9999", "WDIR=999", "ATMP=999", "WSPD=99", "WVHT=99", "VIS=99"]),
        ("lcd.csv", [], ["44s", "T", "VRB"]),
    ],
)
def test_fill_lists_all_sentinels_with_valid_advice(fill_case, get_fill_error, name, flags, tokens):
    advice = shlex.split(re.search(r"--missing .*?(?= for gaps)", get_fill_error(name, *flags))[0])
    assert sorted(advice[1:]) == sorted(tokens)
    assert fill_case(name, *flags, *advice)


def test_fill_applies_sentinel_to_named_columns_only(fill_case):
    flags = ["--missing", "999", "9999", "WVHT=99", "WSPD=99", "--ignore", "VIS"]
    output = parse_csv(fill_case("ndbc_history.csv", *flags), dtype=str)
    assert output.WDIR[19] == "99"
    assert output.WVHT.astype(float).max() < 2
    assert output.VIS.eq("99.0").all()

    missing = [999, 9999, {"WVHT": [99], "WSPD": 99}]
    filled = impute_linear(read_case("ndbc_history.csv"), missing=missing, not_missing={"VIS": 99})
    np.testing.assert_allclose(filled[["WDIR", "WVHT"]], output[["WDIR", "WVHT"]].astype(float))


def test_impute_rejects_sentinel_of_absent_column():
    with pytest.raises(OptionError, match="'WAVES', which the table does not have"):
        impute_linear(read_case("years.csv"), missing={"WAVES": 99})
