"""Fixtures that run ``jaximpute fill --method linear`` on a file of `CASES_DIRECTORY`."""

from pathlib import Path

import pytest
from helpers import run_command
from table_helpers import CASES_DIRECTORY


def _run_fill(name, flags, status):
    output_path = Path("out").with_suffix(Path(name).suffix)
    output_path.unlink(missing_ok=True)
    paths = [str(CASES_DIRECTORY / name), "-o", str(output_path)]
    run_command("fill", *paths, "--method", "linear", *flags, status=status)
    return output_path


@pytest.fixture
def fill_case(tmp_path, monkeypatch):
    """Return a function that fills a case in a temporary directory, and returns the output."""
    monkeypatch.chdir(tmp_path)

    def fill(name, *flags):
        return _run_fill(name, flags, status=0).read_text("utf-8-sig")

    return fill


@pytest.fixture
def get_fill_error(tmp_path, monkeypatch, capsys):
    """Return a function that checks that a case is rejected, and returns the error message."""
    monkeypatch.chdir(tmp_path)

    def get_error(name, *flags):
        assert not _run_fill(name, flags, status=1).exists()
        return capsys.readouterr().err

    return get_error
