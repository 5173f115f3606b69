"""Encodings, compression and pipes."""

import gzip
import io
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from io_helpers import read_source

from jaximpute.errors import DataError
from jaximpute.io import formats
from jaximpute.io.text import open_output
from jaximpute.tables.reshape.base import FilledTable

TEMPLATE = "t,{}\n1,1\n2,{}\n3,3\n"
WITH_GAP = b"id;x\r\n007;1,5\r\n007;\r\n007;3,5\r\n"
FILLED = b"id;x\r\n007;1,5\r\n007;2,5\r\n007;3,5\r\n"


def write_compressed(name):
    with open_output(Path(name)) as file:
        file.write(WITH_GAP)
    return Path(name)


def write_cells(file, name, cells, path):
    """Write `file` to `path`, with `cells` in its column `name`."""
    table = FilledTable(file.frame.assign(**{name: cells}), np.arange(len(cells)))
    file.write(table, Path(path), [name])


def set_stdin(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))


@pytest.mark.parametrize("name", ["año", "°C", "ÀÉÎ", "precio €", "Größe µg/m³"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_read_text_detects_and_keeps_encoding(name, encoding):
    file = read_source(TEMPLATE.format(name, "").encode(encoding))
    assert list(file.frame) == ["t", name]
    write_cells(file, name, ["1", "2", "3"], "out.txt")
    assert Path("out.txt").read_bytes() == TEMPLATE.format(name, 2).encode(encoding)


@pytest.mark.parametrize(
    ("name", "actual_encoding", "option"),
    [
        ("año", "utf-8-sig", "utf-8-sig"),
        ("año", "utf-8-sig", "UTF8"),
        ("año", "latin-1", "latin1"),
        ("łódź", "cp1250", "windows-1250"),
        ("温度", "shift-jis", "shift-jis"),
        ("Δp", "utf-16-be", "utf-16-be"),
    ],
)
def test_read_text_obeys_encoding(name, actual_encoding, option):
    file = read_source(TEMPLATE.format(name, "").encode(actual_encoding), encoding=option)
    write_cells(file, name, ["1", "2", "3"], "out.txt")
    assert Path("out.txt").read_bytes() == TEMPLATE.format(name, 2).encode(actual_encoding)


def test_read_text_rejects_wrong_encoding():
    with pytest.raises(DataError, match=r"not utf-8 text\. Pass `encoding=`"):
        read_source(TEMPLATE.format("año", "").encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize("suffix", formats.COMPRESSION_SUFFIXES)
def test_write_compresses_by_suffix(suffix):
    file = read_source(write_compressed(f"in.csv{suffix}"))
    write_cells(file, "x", ["1,5", "2,5", "3,5"], f"out.csv{suffix}")
    source = pa.input_stream("out.csv.zst") if suffix == ".zst" else f"out.csv{suffix}"
    assert pd.read_csv(source, sep=";", decimal=",").x.tolist() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize("suffix", formats.COMPRESSION_SUFFIXES)
@pytest.mark.parametrize("remainder", [slice(-9), slice(3, None)])
def test_read_text_rejects_damaged_archive(suffix, remainder):
    path = write_compressed(f"in.csv{suffix}")
    path.write_bytes(path.read_bytes()[remainder])
    with pytest.raises(DataError, match=f"in.csv{suffix} is truncated, damaged"):
        read_source(path)


def test_fill_takes_delimiter_from_inner_suffix(fill):
    result = fill(write_compressed("in.CSV.GZ"), "--intervals", "bands.tsv.bz2", out="out.tsv.gz")
    assert gzip.decompress(result) == FILLED.replace(b";", b"\t").replace(b"\r", b"")
    assert pd.read_csv("bands.tsv.bz2", sep="\t").fill.tolist() == [2.5]


def test_fill_ignores_hidden_members_of_zip(fill):
    with zipfile.ZipFile("in.zip", "w") as archive:
        archive.writestr("data/week.csv", WITH_GAP)
        archive.writestr("__MACOSX/data/._week.csv", b"\0")
    fill(Path("in.zip"), out="filled.zip")
    with zipfile.ZipFile("filled.zip") as archive:
        assert archive.read("filled.csv") == FILLED


def test_read_text_rejects_zip_of_two_files():
    with zipfile.ZipFile(write_compressed("week.zip"), "a") as archive:
        archive.writestr("other.csv", WITH_GAP)
    with pytest.raises(DataError, match=r"holds 2: week\.csv, other\.csv"):
        read_source(Path("week.zip"))


def test_read_text_reads_standard_input(monkeypatch):
    set_stdin(monkeypatch, WITH_GAP)
    assert read_source(Path("-")).frame.x.tolist() == ["1,5", "", "3,5"]


def test_read_text_rejects_empty_pipe(monkeypatch):
    set_stdin(monkeypatch, b"")
    with pytest.raises(DataError, match="standard input is empty"):
        read_source(Path("-"))


def test_read_text_rejects_terminal(monkeypatch):
    set_stdin(monkeypatch, b"")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with pytest.raises(DataError, match="nothing is piped in"):
        read_source(Path("-"))
