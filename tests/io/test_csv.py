import csv
import io
import random
from pathlib import Path

import numpy as np
import pytest
from io_helpers import read_source

import jaximpute.io.csv
from jaximpute.errors import DataError
from jaximpute.io.csv import parse_records
from jaximpute.tables.reshape.base import FilledTable

QUOTED_TEXT = 'Title\n\nname,a,note\n "x,y",{},5"\n\n"two\nlines,",{},""\n"q""r", 3\n'


def parse_with_python(text, delimiter):
    """Return the records, or None after an error, and the line on which each starts."""
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line_numbers = [1]
    try:
        for row in reader:
            rows.append(row or [""])
            line_numbers.append(reader.line_num + 1)
    except csv.Error:
        return None, line_numbers
    return rows, line_numbers[:-1]


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_parse_records_agrees_with_python_on_random_text(delimiter):
    rng = random.Random(0)
    tokens = ["a", "é", " ", '"', '""', f'{delimiter}"', f'"{delimiter}', delimiter]
    tokens += ["\n", "\r\n", "\r"]
    error_count = 0
    for _ in range(400):
        text = "".join(rng.choices(tokens, k=rng.randint(1, 10))) + "\nend\n"
        expected_rows, expected_lines = parse_with_python(text, delimiter)
        if expected_rows is None:
            error_count += 1
            with pytest.raises(DataError, match=f"line {expected_lines[-1]}: a quotation mark"):
                parse_records(text.encode(), delimiter, "in.csv")
            continue
        records, lines = parse_records(text.encode(), delimiter, "in.csv")
        assert records.fields.to_pylist() == expected_rows, text
        assert records.line_numbers.tolist() == expected_lines
        assert "".join(lines.to_pylist()) == text
    assert 0 < error_count < 400


@pytest.mark.parametrize("batch_cells", [1, 6, 100])
def test_write_keeps_neighbours_of_fill_verbatim(monkeypatch, batch_cells):
    monkeypatch.setattr(jaximpute.io.csv, "_BATCH_CELLS", batch_cells)
    file = read_source(QUOTED_TEXT.format('""', "NA"))
    assert file.frame.name.to_dict() == {4: "x,y", 6: "two\nlines,", 8: 'q"r'}
    table = FilledTable(file.frame.assign(a=["1,5", "2", "3"]), np.arange(3))
    file.write(table, Path("out.txt"), ["a"])
    assert Path("out.txt").read_text() == QUOTED_TEXT.format('"1,5"', "2")


def test_write_keeps_mixed_line_endings(fill):
    text = "t,a\r\n1,1\n2,{}\r\n3,3\r4,4"
    assert fill(text.format("")).decode() == text.format(2)


def test_write_extends_header_and_units_for_added_column(fill):
    text = "t,k,v\ns,,m\n0,a,0\n1,a,\n2,a,2\n"
    result = fill(text, "--time", "t", "--variable", "k", "--value", "v")
    assert result.decode().splitlines()[:3] == ["t,k,v,filled", "s,,m,", "0,a,0,false"]


@pytest.mark.parametrize(
    "cell", ["x" * 140_000, '"' + "a, b; c\n" * 20_000 + '"', '"' + "a,b" * 50_000 + '"'], ids=len
)
def test_read_keeps_very_long_cell(cell):
    frame = read_source(f"a;note\n1;{cell}\n;y\n3;z\n").frame
    assert frame.note.tolist() == [cell.strip('"'), "y", "z"]


def test_read_keeps_quoted_gap_in_last_line():
    assert read_source('x\n1.5\n""\n\n').frame.x.tolist() == ["1.5", ""]
