"""Tests that `reshape` gives the same wide table for every layout."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from jaximpute.errors import DataError
from jaximpute.tables.columns import Columns
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.reshape.dispatch import reshape
from jaximpute.tables.schema import Schema

WIDE = pd.DataFrame(
    {"site": list("bbbaaa"), "time": [2003, 2001, 2002] * 2, "value": [30, 10, nan, 3, 1, 2]}
)
LAYOUTS = {
    "wide": (WIDE, Schema(time=("time",), id=("site",))),
    "long": (
        WIDE.melt(["site", "time"], value_name="x"),
        Schema(time=("time",), id=("site",), variable="variable", value="x"),
    ),
    "across": (
        WIDE.pivot(index="site", columns="time", values="value").reset_index(),
        Schema(time=("time",), across=True),
    ),
}


@pytest.mark.parametrize(("frame", "keys"), LAYOUTS.values(), ids=LAYOUTS)
def test_reshape_orders_values_by_subject_and_time(frame, keys):
    table = reshape(Columns(frame), keys, ParseOptions())
    row_index = table.row_index
    assert table.schema.id == ("site",)
    assert row_index.subjects.tolist() == ["a", "b"]
    assert_array_equal(row_index.offsets, [0, 3, 6])
    assert_array_equal(row_index.time_axis.times, np.tile([2001, 2002, 2003], 2))
    assert_array_equal(table.values["value"][row_index.table_row], [1, 2, 3, 10, nan, 30])


def test_reshape_separates_text_from_numbers():
    frame = pd.DataFrame({"x": ["1,5", "-9"], "note": ["calm", "windy"]})
    table = reshape(Columns(frame), Schema(), ParseOptions(decimal=",", missing=(-9,)))
    assert list(table.values) == ["x"]
    assert_array_equal(table.values["x"], [1.5, nan])
    assert table.other_names == ["note"]


def test_reshape_rejects_empty_table():
    with pytest.raises(DataError, match="no rows"):
        reshape(Columns(pd.DataFrame({"x": []})), Schema(), ParseOptions())
