"""The commands' cache, in which no error may stop a run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_subprocess_env, run_python

from jaximpute.cli_support import cache
from jaximpute.datasets import sensors
from jaximpute.locations import get_cache_directory

pytestmark = pytest.mark.usefixtures("no_shared_compilation_cache")

OUTPUT_PATH = Path("out.csv")
COMPILE_SCRIPT = """
from jaximpute.cli_support.process import report_errors_and_warnings, tune_jax
with report_errors_and_warnings():
    tune_jax()
    import jax
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    assert jax.jit(jax.lax.neg)(1) == -1
"""


@pytest.fixture(autouse=True)
def _use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
def test_fill_succeeds_when_the_same_command_runs_concurrently(tmp_path):
    sensors.punch_gaps(sensors.simulate(200, 2)).to_csv("in.csv")
    arguments = "fill in.csv -o out.csv --save-model model --method gru-d --steps 2"
    command = [sys.executable, "-m", "jaximpute", *arguments.split()]

    processes = [
        subprocess.Popen(command, env=make_subprocess_env(), stderr=subprocess.PIPE)
        for _ in range(2)
    ]
    errors = [process.communicate(timeout=600)[1] for process in processes]

    assert [process.returncode for process in processes] == [0, 0], errors
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.csv", "model", "cache"}
    assert len(list(Path("model").iterdir())) == 2
    assert not list(get_cache_directory().glob("checkpoints/*"))


def test_lock_checkpoint_directory_is_exclusive():
    with cache.lock_checkpoint_directory(OUTPUT_PATH) as first_directory:
        with cache.lock_checkpoint_directory(OUTPUT_PATH) as second_directory:
            assert second_directory is None
        assert first_directory.is_dir()
    assert not first_directory.exists()


def test_lock_checkpoint_directory_yields_none_if_the_cache_is_not_writable():
    Path("cache").touch()
    with cache.lock_checkpoint_directory(OUTPUT_PATH) as directory:
        assert directory is None


def test_tune_jax_is_silent_if_the_cache_is_not_writable():
    Path("cache").touch()
    assert run_python("-c", COMPILE_SCRIPT).stderr == ""


@pytest.mark.slow
def test_handle_cache_warning_silently_replaces_a_corrupt_entry():
    run_python("-c", COMPILE_SCRIPT)
    (entry,) = cache.create_compilation_directory().glob("jit_neg-*")
    entry.write_bytes(b"corrupt")

    assert run_python("-c", COMPILE_SCRIPT).stderr == ""
    assert entry.read_bytes() != b"corrupt"


@pytest.mark.slow
def test_handle_cache_warning_does_not_modify_a_user_configured_cache():
    run_python("-c", COMPILE_SCRIPT, JAX_COMPILATION_CACHE_DIR="user_cache")
    (entry,) = Path("user_cache").glob("jit_neg-*")
    entry.write_bytes(b"corrupt")

    process = run_python("-c", COMPILE_SCRIPT, JAX_COMPILATION_CACHE_DIR="user_cache")

    assert "Error reading" in process.stderr
    assert entry.read_bytes() == b"corrupt"


def test_create_compilation_directory_returns_none_on_a_nearly_full_disk(monkeypatch):
    monkeypatch.setattr(cache, "MIN_FREE_BYTES", 2**80)
    assert cache.create_compilation_directory() is None


def test_evict_entries_removes_unlocked_entries_in_lru_order(monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 250_000)
    with cache.lock_checkpoint_directory(OUTPUT_PATH) as locked_directory:
        compilation_directory = cache.create_compilation_directory()
        # In order of last use.
        expected_existence = {
            locked_directory / "checkpoint": True,
            locked_directory.with_name("unlocked") / "checkpoint": False,
            get_cache_directory() / "data" / "download": True,
            compilation_directory / "oldest": False,
            compilation_directory / "older": True,
            compilation_directory / "newest": True,
        }
        for timestamp, path in enumerate(expected_existence):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(bytes(100_000))
            os.utime(path, (timestamp, timestamp))
            os.utime(path.parent, (timestamp, timestamp))

        cache.evict_entries()

        assert {path: path.exists() for path in expected_existence} == expected_existence
