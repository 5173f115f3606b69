import io

import pandas as pd
import pytest
from io_helpers import CASES, read_source

from jaximpute.errors import DataError

BUOY_FILE = CASES / "ndbc_realtime.txt"
REMARK_TEXT = (
    "Pier\n  year   tmax   sun\n         degC hours\n"
    "  2001    8.0   1.0\n  2002    {}   2.0\n  2003    9.0   3.0  Provisional\n"
)


@pytest.mark.slow
def test_fill_changes_only_gaps_of_buoy_file(fill):
    original = BUOY_FILE.read_text().splitlines()
    result = fill(BUOY_FILE, "--missing", "MM").decode().splitlines()
    assert result[:2] == original[:2]
    assert result[3::2][:10] == original[3::2][:10]
    assert result[16] == "2025 05 15 16 30 221  5.4  1.15 1016.0  16.0   MM"
    converted = fill(BUOY_FILE, "--missing", "MM", out="out.csv").decode().splitlines()
    assert [line.split(",") for line in converted] == [line.split() for line in result]


@pytest.mark.parametrize(
    ("text", "gap", "expected"),
    [
        ("t x\n1 1\n2 {}\n3 2\n", "NA", "1.5"),
        ("x y\n1 5\n{} 6\n3 7\n", "NA", "2"),
        ("1 10.0\n2 {}\n3 30\n", "NA", "20"),
        ("  t     x\r\n  1   1,0\r\n  2 {}\r\n  3   2,0\r\n", "   NA", "  1,5"),
        ("x      y\n1      7\n{}8\n2.0    9\n", "NA     ", "1.5    "),
        ("Pier 4, May\n\n t    x\n--  ---\n 1  1.0\n 2  {}\n 3  2.0\n\nBy hand\n", " NA", "1.5"),
        (" t    x\n 1  1.0\n 2  {}\n 3  2.0\nChecked twice\n", " NA", "1.5"),
        ("Station 12 at 52.5 north\n t    x\n 1  1.0\n 2  {}\n 3  2.0\n", " NA", "1.5"),
        ('"site" "x"\n"old pier" 1\n"old pier" {}\n"old pier" 2\n', "NA", "1.5"),
        ("time x\n2026-01-01 00:00 0\n2026-01-01 01:00 {}\n2026-01-01 10:00 10\n", "NA", "1"),
        ("t      x    y\n1    1.0  5.0\n2    {}  6.0\n3    2.0  7.0\n", "   ", "1.5"),
        (
            "site      air temp\nold pier       1.0\nold pier       {}\nold pier       2.0\n",
            " NA",
            "1.5",
        ),
        ("site     x\npier   1.0\npier   {}\npier   2.0\n", " NA", "1.5"),
        ("t    x    y\n     m     \n1  1.0  5.0\n2  {}  6.0\n3  2.0  7.0\n", " NA", "1.5"),
        ("     x    y\n0  1.0  5.0\n1  {}  6.0\n2  2.0  7.0\n", "NaN", "1.5"),
        (REMARK_TEXT, " NA", "8.5"),
    ],
)
def test_fill_changes_only_gap(fill, text, gap, expected):
    assert fill(text.format(gap)).decode() == text.format(expected)


def test_fill_widens_fixed_width_column(fill):
    result = fill("t  x  y\n1  1  5\n2     6\n3  2  7\n").decode()
    assert result == "t    x  y\n1    1  5\n2  1.5  6\n3    2  7\n"


def test_fill_aligns_added_row(fill):
    result = fill("t    x\n1  1.0\n2  2.0\n4  4.0\n5  5.0\n", "--time", "t", "--add-rows")
    assert result.splitlines()[3] == b"3    3"


def test_fill_appends_added_column(fill):
    options = ["--time", "t", "--variable", "k", "--value", "v"]
    result = fill("t k v\n0 a 0\n1 a NA\n2 a 2\n", *options)
    assert pd.read_csv(io.BytesIO(result), sep=r"\s+").filled.tolist() == [False, True, False]


def test_read_assigns_partial_units_to_their_columns():
    assert read_source(REMARK_TEXT.format(" NA")).descriptions == [["", "degC", "hours", ""]]


def test_read_names_lines_that_cannot_be_split():
    with pytest.raises(
        DataError, match="3 space-separated columns on line 1, but not on lines 3, 6"
    ):
        read_source("t x y\n1 10.5 5\n2 6\n3 2 7\n4 100 8\n5 1\n")
