"""Delimiters and decimal separators."""

import pandas as pd
import pytest
from io_helpers import CASES, read_source

from jaximpute.errors import DataError


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("air temp\n1\nNA\n3\n", ["air temp"]),
        ("temp\n21.6 °C\nNA\n22.6 °C\n23.6 °C\n", ["temp"]),
        ("x\n1,5\nNA\n2,5\n", ["x"]),
        ("t;x\n1;1,5\n2;2,5\n3;3,5\n", ["t", "x"]),
        ("t,tags\n1,a;b\n2,a;c\n3,b;c;d\n", ["t", "tags"]),
        ("t|x\n1|1.5\n2|2.5\n", ["t", "x"]),
        ("the time,x\n2026-01-01 00:00,1\n2026-01-01 01:00,3\n", ["the time", "x"]),
        ("site name,x\nStation 1,1\nStation 1,NA\nStation 1,3\n", ["site name", "x"]),
        ("Weekly export\nsite,x\nStation 1,1\nStation 1,3\nStation 1,4\n", ["site", "x"]),
        ("t, x\n1, 1\n2,NA\n3, 3\n", ["t", "x"]),
    ],
)
def test_detect_delimiter_ignores_separators_within_cells(text, expected_names):
    assert list(read_source(text).frame) == expected_names


def test_read_rejects_ambiguous_decimal_separator():
    with pytest.raises(DataError, match="'1,234' in column 'x', line 2"):
        read_source(CASES / "mixed_marks.csv")


def test_read_names_every_ambiguous_column():
    with pytest.raises(DataError, match="column 'a', line 2; '5,678' in column 'b'"):
        read_source("a\tb\tc\n1,234\t5,678\t0.5\n\t\t0.5\n")


@pytest.mark.parametrize("separator", ".,")
def test_fill_obeys_decimal_separator(fill, separator):
    assert b"2024-01-02;1,235;52.51" in fill(CASES / "mixed_marks.csv", "--decimal", separator)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,y\n"1,234",0.5\n{},0.5\n"1,236",0.5\n', '"1,235"'),
        ("x;y\n1.234;0,5\n{};0,5\n1.236;0,5\n", "1.235"),
        ("x;y\n1,234;0,5\n{};0,5\n1,236;0,5\n", "1,235"),
        ("x;y\n1.234;0.5\n{};0.5\n1.236;0.5\n", "1.235"),
        ("x\ty\n999,000\t1\n{}\t1\n1,001,000\t1\n", "1,000,000"),
    ],
)
def test_fill_keeps_unambiguous_separators(fill, text, expected):
    assert fill(text.format("")).decode() == text.format(expected)


def test_fill_keeps_every_digit_of_large_integers(fill):
    text = f"n,a\n{2**60 + 1},1\n{{}},2\n{2**60 + 1},3\n"
    assert fill(text.format("")).decode() == text.format(2**60 + 1)
    fill(text.format(""), out="out.parquet")
    assert pd.read_parquet("out.parquet").n.tolist() == [2**60 + 1] * 3


def test_fill_rejects_integers_that_are_equal_in_float64(get_error):
    assert "'n'" in get_error(f"n,a\n{2**60 + 1},1\n,2\n{2**60 + 3},3\n")
