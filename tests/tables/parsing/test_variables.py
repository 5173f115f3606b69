"""Tests of which columns are numeric, and of the errors for their invalid cells."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal
from table_helpers import extract_advice, impute_linear, parse_csv

from jaximpute.errors import DataError, DataWarning


@pytest.mark.parametrize(
    ("cells", "token"),
    [
        ([1, np.inf, 3], "inf"),
        (["1", "ERR", "3"], "ERR"),
        (["1", "none", "3"], "none"),
        (["1%", "ERR", "3%", "4%", "5%", "6%"], "ERR"),
    ],
)
def test_impute_rejects_invalid_cell_with_valid_advice(cells, token):
    frame = pd.DataFrame({"x": cells, "y": 1.0})
    with pytest.raises(DataError, match=f"'{token}' in column 'x', row 1") as error:
        impute_linear(frame)
    missing_option, ignore_option = extract_advice(error.value)
    assert str(impute_linear(frame, **missing_option).x[1]).startswith("2")
    assert_frame_equal(impute_linear(frame, **ignore_option), frame)


def test_impute_warns_about_empty_column():
    with pytest.warns(DataWarning, match="'b'"):
        filled = impute_linear(pd.DataFrame({"a": [1, nan, 3], "b": nan}))
    assert filled.isna().sum().tolist() == [0, 3]


def test_impute_reports_gaps_of_column_with_mixed_units():
    frame = pd.DataFrame({"size": ["900 MB", "", "", "1.1 GB", "1.2 GB"], "y": 1.0})
    with pytest.warns(DataWarning, match=r"size \(not read as numbers; 2 gaps\)"):
        assert_frame_equal(impute_linear(frame), frame)


def test_fill_pads_bearings_with_zeros(fill_case):
    filled = parse_csv(fill_case("lcd.csv", "--missing", "44s", "T", "VRB"), dtype=str)
    assert filled.HourlyWindDirection.str.len().eq(3).all()


def test_impute_treats_postcodes_as_text():
    frame = pd.DataFrame(
        {"x": np.arange(60.0), "zip": ["02139", "10001", ""] * 20, "store": ["007", "012", ""] * 20}
    )
    assert_frame_equal(impute_linear(frame), frame)
