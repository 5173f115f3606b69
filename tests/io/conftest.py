from pathlib import Path

import openpyxl
import pytest
from helpers import run_command
from io_helpers import to_path


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fill():
    """Run ``fill --method linear`` on a source, and return the bytes of a regular output."""

    def run(source, *options, out="out.txt", status=0):
        arguments = [str(to_path(source)), "-o", out, "--method", "linear", *options]
        run_command("fill", *arguments, status=status)
        return Path(out).read_bytes() if Path(out).is_file() else None

    return run


@pytest.fixture
def fill_sheet(fill):
    """Fill a workbook, and return the first sheet of the result."""

    def run(source, *options):
        fill(source, *options, out="out.xlsx")
        return openpyxl.load_workbook("out.xlsx").worksheets[0]

    return run


@pytest.fixture
def get_error(fill, capsys):
    """Run a fill that must fail without an output, and return its message."""

    def run(source, *options, out="out.txt"):
        assert fill(source, *options, out=out, status=1) is None
        return capsys.readouterr().err

    return run
