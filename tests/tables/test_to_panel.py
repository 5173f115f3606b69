"""Tests of `to_panel`."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal
from table_helpers import impute_linear

from jaximpute.errors import DataError
from jaximpute.tables.columns import Columns
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.reshape.dispatch import reshape
from jaximpute.tables.schema import Schema
from jaximpute.tables.to_panel import to_panel

# Subject "a" lacks time 2.
FRAME = pd.DataFrame(
    {
        "site": list("babaa"),
        "t": [1, 3, 0, 0, 1],
        "x": [nan, 13, 20, 10, nan],
        "y": [1, nan, 2, 3, 4],
    }
)
SCHEMA = Schema(time=("t",), id=("site",), time_kind="number", variables=("x", "y"))


def convert_frame(schema=SCHEMA, read_only=None, **options):
    return to_panel(reshape(Columns(FRAME), schema, ParseOptions(), read_only), schema, **options)


def test_to_panel_sorts_by_subject_and_time():
    table = convert_frame()
    assert_array_equal(table.panel.values.T, [[10, nan, 13, 20, nan], [3, 4, nan, 2, 1]])
    assert_array_equal(table.panel.times, [0, 1, 3, 0, 1])
    assert_array_equal(table.panel.offsets, [0, 3, 5])
    assert_array_equal(table.target_mask, np.isnan(table.panel.values))


def test_to_panel_adds_absent_rows_as_gaps():
    table = convert_frame(add_rows=True)
    assert_array_equal(table.panel.times, [0, 1, 2, 3, 0, 1])
    assert_array_equal(table.panel.values[2], [nan, nan])
    assert table.target_mask[2].all()
    assert table.absent_row_count == 1


def test_to_panel_does_not_target_predictors():
    table = convert_frame(dataclasses.replace(SCHEMA, predictors=("y",)))
    assert np.argwhere(table.target_mask).tolist() == [[1, 0], [4, 0]]


def test_to_panel_does_not_target_read_only_cells():
    read_only = np.zeros(FRAME.shape, bool)
    read_only[0, 2] = True
    assert np.argwhere(convert_frame(read_only=read_only).target_mask).tolist() == [[1, 0], [2, 1]]


def test_to_panel_does_not_target_context_rows():
    table = convert_frame(add_rows=True, is_context=(FRAME.site == "a").to_numpy())
    assert np.argwhere(table.target_mask).tolist() == [[4, 0]]
    assert not table.row_index.is_added.any()


def test_to_panel_rejects_add_rows_for_irregular_times():
    with pytest.raises(DataError, match="regular step"):
        convert_frame(dataclasses.replace(SCHEMA, is_regular=False), add_rows=True)


def test_impute_tolerates_outlying_timestamp_unless_rows_are_added():
    times = [*pd.date_range("2026-01-01", periods=50, freq="s"), pd.Timestamp("1970-01-01")]
    frame = pd.DataFrame({"t": times, "x": [1, nan, *range(3, 52)]})
    assert impute_linear(frame).x[1] == pytest.approx(2, abs=0.01)
    with pytest.raises(DataError, match="from 1970-01-01"):
        impute_linear(frame, add_rows=True)
