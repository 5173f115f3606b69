import errno
import fcntl
import signal
import stat
from pathlib import Path

import pytest
from helpers import run_python

from jaximpute.atomic_write import write_atomically
from jaximpute.scratch import LockState, list_scratch_directories, try_lock_directory

KILL_WHILE_WRITING = """
import os, pathlib, signal
from jaximpute.atomic_write import write_atomically
with write_atomically() as transaction:
    transaction.stage(pathlib.Path("out")).write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_text(name, source=None):
    with write_atomically(source) as transaction:
        transaction.stage(Path(name)).write_text("new")


def list_names():
    return {path.name for path in Path().iterdir()}


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_write_atomically_stages_privately_and_uses_default_mode():
    Path("reference").touch()
    with write_atomically() as transaction:
        temporary_path = transaction.stage(Path("new"))
        temporary_path.touch()
        assert get_mode(temporary_path.parent) & 0o077 == 0
    assert get_mode("new") == get_mode("reference")


def test_write_atomically_writes_through_link():
    Path("real").write_text("old")
    Path("link").symlink_to("real")
    write_text("link")
    assert Path("link").is_symlink()
    assert Path("real").read_text() == "new"


def test_write_atomically_aborts_nested_block_with_enclosing_one():
    with pytest.raises(KeyboardInterrupt), write_atomically():
        write_text("inner")
        raise KeyboardInterrupt
    assert not list_names()


def test_write_atomically_restores_targets_if_last_rename_fails(monkeypatch):
    Path("file").write_text("old")
    Path("directory/old").mkdir(parents=True)
    replace = Path.replace

    def fail_on_last(source, target):
        if target.name == "last":
            raise OSError(errno.EIO, "failed")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_last)
    with pytest.raises(OSError, match="failed"), write_atomically() as transaction:
        transaction.stage(Path("directory")).mkdir()
        for name in ("file", "new", "last"):
            write_text(name)
    assert list_names() == {"file", "directory"}
    assert Path("file").read_text() == "old"
    assert Path("directory/old").exists()


@pytest.mark.parametrize(
    ("source_mode", "expected"), [(0o600, 0o600), (0o640, 0o660), (0o644, 0o664)]
)
def test_write_atomically_hides_replaced_file_like_source(source_mode, expected):
    for name, mode in [("source", source_mode), ("out", 0o664)]:
        Path(name).touch()
        Path(name).chmod(mode)
    write_text("out", Path("source").stat())
    assert get_mode("out") == expected


def test_write_atomically_removes_only_scratch_of_killed_run():
    assert run_python("-c", KILL_WHILE_WRITING, check=False).returncode == -signal.SIGKILL
    assert len(list_scratch_directories(Path())) == 1
    Path(".jaximpute-notes.part").mkdir()
    with write_atomically():
        write_text("first")
        write_text("second")  # This must not remove the scratch directory of the first.
    assert list_names() == {"first", "second", ".jaximpute-notes.part"}


def test_try_lock_directory_reports_held_lock():
    with try_lock_directory(Path()) as first, try_lock_directory(Path()) as second:
        assert (first, second) == (LockState.ACQUIRED, LockState.BUSY)


def test_try_lock_directory_reports_file_system_without_locks(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", fail)
    with try_lock_directory(Path()) as state:
        assert state is LockState.UNSUPPORTED
