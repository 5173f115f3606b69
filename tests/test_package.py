"""Tests for the attributes of the top-level package."""

import importlib.metadata

import pytest
from helpers import run_python

import jaximpute


def test_version_matches_distribution_metadata():
    assert jaximpute.__version__ == importlib.metadata.version("jaximpute")


def test_version_is_available_without_installed_packages():
    # -S leaves site-packages off the path, so neither metadata nor a dependency can be loaded.
    result = run_python("-S", "-c", "import jaximpute; print(jaximpute.__version__)")
    assert result.stdout.strip() == jaximpute.__version__


@pytest.mark.parametrize("name", jaximpute.__all__)
def test_getattr_imports_public_name(name):
    assert getattr(jaximpute, name).__name__ == name


def test_getattr_rejects_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'Inputer'"):
        _ = jaximpute.Inputer
