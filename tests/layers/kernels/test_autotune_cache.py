"""The keys and the robustness of the autotune cache."""

import pytest

from jaximpute.layers.kernels import autotune_cache
from jaximpute.layers.kernels.autotune_cache import Choices, KernelConfig, Platform

PLATFORM = Platform("H100", "0.12.2")
CHOICES = {
    32: Choices(frozenset({KernelConfig("block", 128)}), {"option": "value"}),
    1024: Choices(),
}


@pytest.fixture(autouse=True)
def entry_path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return autotune_cache.save_choices(PLATFORM, CHOICES)


def test_load_choices_returns_the_saved_choices():
    assert autotune_cache.load_choices(PLATFORM) == CHOICES


@pytest.mark.parametrize("changes", [{"device_kind": "H200"}, {"jax_version": "0.13.0"}])
def test_load_choices_ignores_another_platform(changes):
    assert autotune_cache.load_choices(PLATFORM._replace(**changes)) is None


def test_load_choices_ignores_an_entry_for_other_kernel_source(monkeypatch):
    monkeypatch.setattr(autotune_cache, "hash_kernel_source", lambda: "edited")
    assert autotune_cache.load_choices(PLATFORM) is None


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"batch_sizes": {"32": 3}}', b"\xff"])
def test_load_choices_ignores_a_corrupt_entry(content, entry_path):
    entry_path.write_bytes(content)
    assert autotune_cache.load_choices(PLATFORM) is None


@pytest.mark.parametrize("pattern", autotune_cache._SOURCE_PATTERNS)
def test_hash_kernel_source_finds_files_for_each_pattern(pattern):
    assert list(autotune_cache._PACKAGE_DIRECTORY.glob(pattern))
