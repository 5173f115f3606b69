"""Fixtures for the tests of the commands."""

import pytest


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    """Run each test in its own directory, so that commands can take relative paths."""
    monkeypatch.chdir(tmp_path)
