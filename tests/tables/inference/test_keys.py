"""Tests of the options that name columns, and of keys in an index."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal
from table_helpers import DAYS, impute_linear, read_case

from jaximpute import impute
from jaximpute.errors import DataError, OptionError


def test_infer_keys_uses_other_index_levels_as_ids():
    index = pd.MultiIndex.from_product([["a", "b"], DAYS[:3]])
    frame = pd.DataFrame({"x": [1, nan, 3, 10, nan, 30]}, index)
    assert impute_linear(frame).x.tolist() == [1, 2, 3, 10, 20, 30]


def test_infer_keys_finds_ids_and_years_in_index():
    filled = impute_linear(read_case("panel.csv").set_index(["country", "year"]))
    assert filled.people["Arland", 2015] == pytest.approx(94_595_586, abs=1)


def test_infer_keys_ignores_row_numbers_in_index():
    frame = pd.DataFrame({"t": DAYS[:6], "x": np.arange(6.0)}).set_index("t", append=True)
    assert_frame_equal(impute_linear(frame.mask(frame.x == 2)), frame)
    assert_frame_equal(impute_linear(frame.drop(index=2, level=0), add_rows=True), frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "when"}, "no column 'when'"),
        # "T" matches both "t" and "T ", so it is ambiguous.
        ({"time": "T", "id": "who"}, "no column 'T' or 'who'"),
        ({"ignore": ["d", "e"]}, "no column 'd' or 'e'"),
    ],
)
def test_impute_lists_all_absent_columns(options, message):
    with pytest.raises(DataError, match=message):
        impute(pd.DataFrame({"t": DAYS[:3], "T ": 0, "x": 1.0}), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "liner"}, "auto, cellnet.*linear"),
        ({"method": "linear", "steps": 5}, "steps would have no effect"),
        ({"steps": 0}, "steps must be"),
        ({"variable": "x"}, "both"),
        ({"columns": "x", "ignore": "x"}, "'x': a column cannot be given two roles"),
        ({"kinds": {"x": "bearing"}}, "Unknown kind 'bearing'"),
        ({"bounds": {"y": (0, 1)}}, "bounds names 'y'"),
        ({"bounds": (2, 1)}, "low at most high"),
        ({"task": "ranking"}, "regression"),
    ],
)
def test_impute_rejects_invalid_options(options, message):
    with pytest.raises(OptionError, match=message):
        impute(pd.DataFrame({"x": [1, nan, 3]}), **options)


def test_fill_rejects_time_with_no_time(get_fill_error):
    assert "contradict" in get_fill_error("years.csv", "--no-time", "--time", "year")
