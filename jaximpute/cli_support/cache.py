"""The commands' cache of compiled programs and checkpoints. No error in it stops a run.

`jax_compilation_cache_max_size` does not replace this module: JAX neither overwrites nor removes a
corrupt entry, so it would warn and recompile on every run, and its limit excludes checkpoints.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from jaximpute.locations import get_cache_directory, is_in_cache

# Enough for the programs of hundreds of fits.
MAX_CACHE_BYTES = 500_000_000
# With less free disk space than this, the cache is disabled to leave room for the outputs.
MIN_FREE_BYTES = 100_000_000
# The start of JAX's warning for a failed cache access, after which it compiles the program.
JAX_CACHE_WARNING = re.compile(
    r"Error (?P<action>reading|writing) persistent compilation cache entry for '(?P<name>.*?)'"
)


def create_compilation_directory() -> Path | None:
    """Create the directory of JAX's compilation cache. Return None if it is not writable."""
    return _create_subdirectory("compiled")


@contextlib.contextmanager
def lock_checkpoint_directory(output_path: Path) -> Iterator[Path | None]:
    """Create and lock the checkpoint directory of the command that writes `output_path`.

    Args:
      output_path: The command's output, by which a repeat of the command finds the directory.

    Yields:
      The directory, which is removed on exit unless an exception interrupted a fit. None if the
      cache is not writable, or if the same command is already running and holds the lock.
    """
    from jaximpute.scratch import LockState, try_lock_directory  # Deferred for `--help`.

    path_digest = hashlib.sha256(bytes(output_path.absolute())).hexdigest()[:16]
    directory = _create_subdirectory("checkpoints", path_digest)
    if directory is None:
        yield None
        return
    with try_lock_directory(directory) as state:
        if state is LockState.BUSY:
            yield None
            return
        try:
            yield directory
        except BaseException:
            has_checkpoints = any(directory.glob("fit-*"))
            if not has_checkpoints:
                shutil.rmtree(directory, ignore_errors=True)
            raise
        shutil.rmtree(directory, ignore_errors=True)


def handle_cache_warning(message: str) -> bool:
    """Remove the entries that a warning from JAX reports as unreadable, so that it rewrites them.

    Args:
      message: The text of any warning.

    Returns:
      Whether the warning concerns this cache, and so need not be shown. A cache directory that the
      user configured is never modified.
    """
    match = JAX_CACHE_WARNING.match(message)
    if match is None:
        return False
    directory = sys.modules["jax"].config.jax_compilation_cache_dir or ""
    if not is_in_cache(directory):
        return False
    if match["action"] == "reading":
        for entry in Path(directory).glob(f"{glob.escape(match['name'])}-*"):
            _remove_entry(entry)
    return True


def evict_entries() -> None:
    """Remove the least recently used programs and checkpoints that exceed `MAX_CACHE_BYTES`."""
    with contextlib.suppress(OSError):  # Another process may be removing entries too.
        cache_directory = get_cache_directory()
        entries = [*cache_directory.glob("compiled/*"), *cache_directory.glob("checkpoints/*")]
        retained_bytes = 0
        for entry in sorted(entries, key=_get_last_use_time, reverse=True):
            entry_bytes = sum(path.lstat().st_size for path in [entry, *entry.rglob("*")])
            if retained_bytes + entry_bytes > MAX_CACHE_BYTES:
                _remove_entry(entry)
            else:
                retained_bytes += entry_bytes


def _get_last_use_time(entry: Path) -> float:
    status = entry.lstat()
    if entry.is_dir():
        # Computing a directory's size lists it, which updates its access time.
        return status.st_mtime
    return max(status.st_atime, status.st_mtime)


def _remove_entry(entry: Path) -> None:
    from jaximpute.scratch import remove_unless_locked  # Deferred to keep `--help` fast.

    with contextlib.suppress(OSError):
        if entry.is_dir() and not entry.is_symlink():
            remove_unless_locked(entry)
        else:
            entry.unlink()


def _create_subdirectory(*names: str) -> Path | None:
    """Create a directory in the cache. Return None if it is read-only or short of space."""
    try:
        cache_directory = get_cache_directory()
        # Owner-only, because checkpoints contain information about the user's data.
        cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if shutil.disk_usage(cache_directory).free < MIN_FREE_BYTES:
            return None
        directory = cache_directory.joinpath(*names)
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return directory if os.access(directory, os.W_OK) else None
