"""Tests of the errors and notes about a table's keys."""

import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal
from table_helpers import impute_linear, parse_frame, read_case

from jaximpute.errors import DataError, DataWarning


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"id": ["a", "a", "Total"]}, {"id": "id"}, "row 2 looks like a row of totals"),
        ({"t": [1, nan, nan]}, {"time": "t"}, "no time: .*column 't', row 1.*row 2"),
        ({"id": ["a", None]}, {"id": "id"}, "column 'id', row 1 is empty"),
    ],
)
def test_impute_rejects_invalid_keys(columns, options, message):
    with pytest.raises(DataError, match=message):
        impute_linear(pd.DataFrame(columns).assign(x=1), **options)


def test_fill_rejects_total_row_before_blank_rows(get_fill_error):
    assert "'Total' in column 'site', line 5" in get_fill_error("total_then_blank.csv")


def test_impute_rejects_total_row_at_top():
    frame = read_case("total_then_blank.csv").iloc[[3, 0, 1, 2]].assign(a="same")
    with pytest.raises(DataError, match="row of totals"):
        impute_linear(frame[["a", "site", "x"]])


def test_impute_preserves_and_counts_undated_rows():
    frame = read_case("dexcom.csv")
    with pytest.warns(DataWarning, match="3 undated"):
        assert_frame_equal(impute_linear(frame, missing="Low")[:3], frame[:3])
        assert parse_frame(frame, missing="Low").notes[0].startswith("3 undated")


def test_fill_preserves_undated_lines(fill_case):
    output = fill_case("dexcom.csv", "--missing", "Low")
    assert "1,,Device,,phone,,,\n2,,Alert,High,phone,220,,\n" in output


def test_describe_key_doubts_reports_ids_that_differ_in_case():
    frame = pd.DataFrame({"Site": ["South", "South", "SOUTH", "North"], "x": 1.0})
    with pytest.warns(DataWarning, match="'SOUTH' and 'South'"):
        assert "'SOUTH' and 'South'" in parse_frame(frame, id="site").notes[0]
