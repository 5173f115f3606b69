"""Temporary directories, locked so that a later run can remove those of a killed one."""

import contextlib
import enum
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PREFIX = ".jaximpute-"
_SUFFIX = ".part"
_LOCK_NAME = "lock"
# Created once the lock is held. In a directory that has it, a free lock implies a dead process.
_MARKER_NAME = "left-by-jaximpute"


class LockState(enum.Enum):
    """The result of `try_lock_directory`."""

    ACQUIRED = enum.auto()
    BUSY = enum.auto()
    UNSUPPORTED = enum.auto()


@contextlib.contextmanager
def try_lock_directory(directory: Path) -> Iterator[LockState]:
    """Lock an existing `directory` without blocking. The lock cannot outlive the process.

    Yields:
      `BUSY` if another process holds the lock, and `UNSUPPORTED` if the file system has no locks.
    """
    with contextlib.ExitStack() as stack:
        state = LockState.UNSUPPORTED
        try:
            if sys.platform != "win32":
                lock_file = stack.enter_context((directory / _LOCK_NAME).open("a"))
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                state = LockState.ACQUIRED
        except BlockingIOError:
            state = LockState.BUSY
        except OSError:
            pass
        yield state


def remove_unless_locked(directory: Path) -> None:
    """Remove `directory` recursively, unless a running process holds its lock."""
    with try_lock_directory(directory) as state:
        if state is LockState.ACQUIRED:
            shutil.rmtree(directory, ignore_errors=True)


def list_scratch_directories(parent: Path) -> list[Path]:
    """Return the scratch directories in `parent`, of running and of killed processes."""
    return list(parent.glob(f"{_PREFIX}*{_SUFFIX}"))


@contextlib.contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Create a hidden, private directory in `parent`, and remove those of killed processes.

    Yields:
      The directory, which is removed on exit.
    """
    for directory in list_scratch_directories(parent):
        if not directory.is_symlink() and os.access(directory / _MARKER_NAME, os.F_OK):
            remove_unless_locked(directory)
    directory = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, parent))
    try:
        with try_lock_directory(directory) as state:
            if state is LockState.ACQUIRED:
                (directory / _MARKER_NAME).touch()
            yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)
