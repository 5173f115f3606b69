"""Suffixes, and the limits on a table's size."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_command, run_python
from io_helpers import CASES, build_series, read_source

from jaximpute.errors import DataError, OptionError
from jaximpute.io import formats

RUN_WITH_MEMORY_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4_000_000 * 1024,) * 2)
from jaximpute.cli import main
main(sys.argv[1:])
"""


def fill_with_memory_limit(source, out):
    arguments = ["fill", source, "-o", out, "--method", "linear"]
    return run_python("-c", RUN_WITH_MEMORY_LIMIT, *arguments, check=False)


def write_text_columns(name, row_count):
    """Write a table of one column of numbers and nine of text."""
    frame = pd.DataFrame({"x": np.arange(row_count) + 0.5} | dict.fromkeys("abcdefghi", "text"))
    if name.endswith(".parquet"):
        frame.to_parquet(name)
    else:
        frame.to_csv(name, index=False, sep=" " if name.endswith(".txt") else ",")
    return Path(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.parquet.gz", "only text can be compressed"),
        ("a.tar.gz", ".tar files are not supported"),
        ("a.xls", ".xls files are not supported"),
        ("a.ods", ".ods files are not supported"),
    ],
)
def test_check_suffix_rejects_unsupported_format(name, message):
    with pytest.raises(DataError, match=message):
        formats.check_suffix(Path(name))


@pytest.mark.parametrize("option", ["sheet", "range"])
def test_read_file_rejects_workbook_option_for_text(option):
    with pytest.raises(OptionError, match=f"`{option}=` does not apply to a text file"):
        read_source("x\n1\n", **{option: "A1:B2"})


@pytest.mark.parametrize("name", ["in.csv", "in.csv.gz", "in.txt", "in.parquet"])
def test_read_file_counts_text_columns_towards_limit(monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_CELLS", 1000)
    assert read_source(write_text_columns(name, 100)).frame.shape == (100, 10)
    with pytest.raises(DataError, match="beyond the limit of 1,000"):
        read_source(write_text_columns(name, 101))


def test_read_file_ignores_quoted_delimiters_in_limit(monkeypatch):
    monkeypatch.setattr(formats, "MAX_CELLS", 10)
    assert len(read_source("x,note\n" + '1,"a,b,c,d,e"\n' * 5).frame) == 5


def test_read_file_limits_cells_of_sheet(monkeypatch):
    monkeypatch.setattr(formats, "MAX_CELLS", 5)
    with pytest.raises(DataError, match="has at least 8 cells, beyond the limit of 5"):
        read_source(build_series(1, 2, 3))


@pytest.mark.parametrize("command", ["fill", "curves"])
def test_command_rejects_too_many_draws(capsys, command):
    Path("in.csv").write_text("id,time,value\na,0,1.5\na,1,\na,2,3.5\nb,0,1\nb,2,2\n")
    run_command(command, "in.csv", "-o", "out.csv", "--draws", "100000000", status=1)
    assert "--draws 100000000 exceeds the limit" in capsys.readouterr().err


@pytest.mark.slow
def test_fill_rejects_huge_gzip_within_memory_limit():
    member = gzip.compress(b"1.5,a,b,c,d,e,f,g,h,i\n" * 100_000)
    Path("in.csv.gz").write_bytes(gzip.compress(b"x,a,b,c,d,e,f,g,h,i\n") + member * 200)
    assert "beyond the limit of 50,000,000" in fill_with_memory_limit("in.csv.gz", "o.csv").stderr


@pytest.mark.slow
def test_fill_rejects_huge_parquet_within_memory_limit():
    nulls = pa.nulls(1_000_000, pa.string())
    table = pa.table({"x": nulls.cast(pa.float64())} | dict.fromkeys("abcdefghi", nulls))
    with pq.ParquetWriter("in.parquet", table.schema) as writer:
        for _ in range(20):
            writer.write_table(table)
    assert "200,000,000 cells" in fill_with_memory_limit("in.parquet", "out.csv").stderr


@pytest.mark.slow
def test_fill_ignores_stray_cell_within_memory_limit():
    result = fill_with_memory_limit(CASES / "stray_last_row.xlsx", "out.xlsx")
    assert result.returncode == 0
    assert "Read A1:BI31" in result.stdout
