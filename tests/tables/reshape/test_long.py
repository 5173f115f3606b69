"""Tests of tables with one row per observation."""

import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal
from table_helpers import impute_linear

from jaximpute import Imputer

OPTIONS = {"id": "patient", "time": "time", "variable": "name", "value": "value"}


@pytest.fixture
def frame():
    rows = [
        (1, "00:00", "a", 0),
        (1, "48:00", "a", 48),
        (1, "12:00", "b", 5),
        (1, "12:00", "b", 7),
        (2, "01:00", "a", nan),
        (2, "02:00", "a", 9),
    ]
    return pd.DataFrame(rows, columns=list(OPTIONS.values()))


def test_fit_transform_preserves_rows_and_marks_fills(frame):
    result = Imputer(**OPTIONS).fit_transform(frame)
    observed_rows = result[~result.filled].drop(columns="filled").reset_index(drop=True)
    assert_frame_equal(observed_rows, frame.dropna().reset_index(drop=True))
    fills = result[result.filled].set_index(["patient", "time", "name"]).value
    assert len(fills) == 6
    assert fills[1, "12:00", "a"] == 12
    assert fills[1, "48:00", "b"] == 6
    assert fills[2, "01:00", "a"] == 9


def test_transform_adds_rows_of_absent_variable(frame):
    result = Imputer(**OPTIONS).fit(frame).transform(frame[frame.name == "a"])
    assert result.value[result.name == "b"].tolist() == [6] * 4


def test_impute_adds_no_rows_when_disabled(frame):
    assert len(impute_linear(frame, add_rows=False, **OPTIONS)) == len(frame)


def test_impute_applies_column_options_to_variables():
    wide = pd.DataFrame(
        {"t": [0, 1, 2], "a": [0, nan, 2], "b": [4, nan, 0], "c": ["1", "ERR", "3"]}
    )
    result = impute_linear(
        wide.melt("t"), time="t", variable="variable", value="value", columns="a", ignore="c"
    )
    assert result.value[[1, 4, 7]].fillna("gap").tolist() == [1, "gap", "ERR"]


def test_impute_copies_attribute_of_variable_to_added_rows():
    frame = pd.DataFrame({"t": [0, 1, 2], "name": list("aba"), "x": 1.0, "unit": ["kg", "m", "kg"]})
    result = impute_linear(frame, time="t", variable="name", value="x")
    assert len(result) == 6
    assert result.unit.tolist() == result.name.map({"a": "kg", "b": "m"}).tolist()
