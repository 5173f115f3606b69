"""Tests of `from_panel`, and of the columns that flag its fills."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal
from table_helpers import parse_frame

from jaximpute.tables.from_panel import from_panel

WIDE = pd.DataFrame(
    {"t": [3, 0, 1], "x": ["3.50", "", "1.0"], "n": pd.array([None, 5, 6], "Int8")}, index=[9, 4, 7]
)


def fill_with_constant(table, fill=7.0):
    values = np.where(table.target_mask, fill, table.panel.values)
    return from_panel(table, values, table.target_mask)


def test_from_panel_without_fills_returns_input():
    table = parse_frame(WIDE, time="t")
    result = from_panel(table, table.panel.values, np.zeros_like(table.target_mask))
    assert_frame_equal(result.frame, WIDE)


def test_from_panel_changes_only_gaps_of_wide_table():
    original = WIDE.copy()
    result = fill_with_constant(parse_frame(WIDE, time="t"))
    expected = WIDE.assign(x=["3.50", "7", "1.0"], n=pd.array([7, 5, 6], "Int8"))
    assert_frame_equal(result.frame, expected)
    assert result.source.tolist() == [0, 1, 2]
    assert_frame_equal(WIDE, original)


def test_from_panel_marks_source_of_added_rows():
    frame = pd.DataFrame({"t": [4, 2, 1, 0], "x": 1.0})
    result = fill_with_constant(parse_frame(frame, time="t", add_rows=True))
    assert result.frame.to_dict("list") == {"t": [4, 3, 2, 1, 0], "x": [1, 7, 1, 1, 1]}
    assert result.source.tolist() == [0, -1, 1, 2, 3]


def test_from_panel_restores_long_layout():
    frame = pd.DataFrame({"t": [0, 0, 1], "name": list("aba"), "x": [1, 2, nan]})
    result = fill_with_constant(parse_frame(frame, time="t", variable="name", value="x"))
    expected = [[0, "a", 1, False], [0, "b", 2, False], [1, "a", 7, True], [1, "b", 7, True]]
    assert result.frame.to_numpy().tolist() == expected
    assert result.source.tolist() == [0, 1, 2, -1]


def test_from_panel_restores_across_layout():
    frame = pd.DataFrame({"site": ["b", "a"], "2002": [nan, 2], "2001": [10, nan]})
    result = fill_with_constant(parse_frame(frame, time="across"))
    assert_frame_equal(result.frame, frame.fillna(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"), [("codes.csv", []), ("worldbank.csv", []), ("business.csv", ["--add-rows"])]
)
def test_add_fill_flags_marks_every_fill(fill_case, capsys, name, flags):
    output = fill_case(name, *flags)
    flagged_output = fill_case(name, *flags, "--flags")
    fill_count = int(re.search(r"Filled (\d+) cells", capsys.readouterr().out)[1])
    assert flagged_output.lower().count(",true") == fill_count > 0
    assert "_filled" in flagged_output
    for line, flagged_line in zip(output.splitlines(), flagged_output.splitlines(), strict=True):
        assert flagged_line.startswith(line)
