"""A command's outputs: validated before the work, and delivered together after it.

A regular file is replaced atomically. A stream, such as a pipe or a device, is written to.
"""

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from jaximpute.atomic_write import Transaction, write_atomically
from jaximpute.errors import OptionError, OutputError

_STDIN = 0
_STDOUT = 1
_PIPE = Path("-")


def get_input_status(path: Path) -> os.stat_result | None:
    """Return the status of the input if it is a regular file, which the shell may have opened."""
    status = _get_status(path, _STDIN)
    return status if status and stat.S_ISREG(status.st_mode) else None


def is_standard_output(path: Path) -> bool:
    """Return whether the data written to `path` would be mixed with what the process prints."""
    return _get_descriptor(path) is not None and _get_identity(path) == _get_identity(_PIPE)


def check_outputs(
    source: os.stat_result | None, outputs: Mapping[str, Path], overwrite: bool
) -> None:
    """Validate the paths of a command's outputs.

    Args:
      source: The status of the input file.
      outputs: Each path, by the name of its option. The first is the main result.
      overwrite: Whether the main result may replace the input.

    Raises:
      OptionError: If an output is the input, is another output, or is not writable.
    """
    identities = [_get_identity(path) for path in outputs.values()]
    for index, (option, path) in enumerate(outputs.items()):
        is_input = is_same_file(path, source)
        can_overwrite = index == 0 and not _is_stream(path)
        if is_input and not (can_overwrite and overwrite):
            advice = ", or pass `overwrite=True`" if can_overwrite else ""
            raise OptionError(f"{option} {path} is the input file. Choose another path{advice}.")
        reason = _get_unwritable_reason(path, is_input)
        if reason:
            raise OptionError(f"{option} {path} cannot be written: {reason}.")
        if identities.count(identities[index]) > 1 and path != Path(os.devnull):
            raise OptionError(f"Two outputs are both named {path}.")


@contextlib.contextmanager
def stage_outputs(
    source: os.stat_result | None, overwritten_input: Path | None = None
) -> Iterator[Callable[[Path], Path]]:
    """Deliver all the outputs that the block stages, including a saved model, or none.

    Args:
      source: The status of the input before it was read. It limits the outputs' permissions.
      overwritten_input: The output that replaces the input, if any does.

    Yields:
      A function from an output to the temporary path at which to write it.

    Raises:
      OutputError: If an output cannot be written, or `overwritten_input` has changed.
    """

    def stage(target: Path) -> Path:
        if not _is_stream(target):
            return transaction.stage(target)
        transaction.current_target = target
        path = transaction.create_temporary_path(Path(tempfile.gettempdir()), target.name)
        # A stream cannot be rolled back, so it is written before any file is replaced.
        transaction.before_commit.insert(0, lambda: _copy_to_stream(path, target, transaction))
        return path

    try:
        with write_atomically(source) as transaction:
            yield stage
            if overwritten_input:
                transaction.before_commit.append(
                    lambda: _check_unchanged(overwritten_input, source)
                )
    except OSError as error:
        # A reader such as `head` closes the pipe when it has enough, which needs no message.
        if not transaction.current_target or error.errno in (None, errno.EPIPE):
            raise
        cause = os.strerror(error.errno or 0)
        raise OutputError(f"{transaction.current_target} could not be written: {cause}.") from error


def _check_unchanged(path: Path, source: os.stat_result | None) -> None:
    """Raise `OutputError` if the input at `path` no longer has the status `source`."""
    status = _get_status(path, _STDIN)
    attributes = ("st_ino", "st_size", "st_mtime_ns")
    if any(getattr(status, name, None) != getattr(source, name) for name in attributes):
        raise OutputError(
            f"{path} changed while it was being filled, so nothing was written. Run the command "
            "again, or write to another path."
        )


def is_same_file(path: Path, status: os.stat_result | None) -> bool:
    """Return whether the output `path` is the file that had this `status`."""
    return status is not None and _get_identity(path) == (status.st_dev, status.st_ino)


def _copy_to_stream(path: Path, target: Path, transaction: Transaction) -> None:
    transaction.current_target = target
    # Reopening /dev/stdout would lose the offset that the shell set, as with `>>`.
    descriptor = _get_descriptor(target)
    descriptor = os.open(target, os.O_WRONLY) if descriptor is None else os.dup(descriptor)
    with os.fdopen(descriptor, "wb") as stream, path.open("rb") as file:
        shutil.copyfileobj(file, stream)


def _get_status(path: Path, pipe_descriptor: int) -> os.stat_result | None:
    try:
        return os.fstat(pipe_descriptor) if path == _PIPE else path.stat()
    except OSError:
        return None


def _get_identity(path: Path) -> tuple[int, int] | str:
    """Return a key that is equal for two paths of one output."""
    status = _get_status(path, _STDOUT)
    return (status.st_dev, status.st_ino) if status else os.path.realpath(path)


def _is_stream(path: Path) -> bool:
    is_special = path.exists() and not path.is_file() and not path.is_dir()
    return is_special or _get_descriptor(path) is not None


def _get_descriptor(path: Path) -> int | None:
    """Return the open file of this process that `path` names, as /dev/stdout and /dev/fd/3 do."""
    if path == _PIPE:
        return _STDOUT
    if not path.exists():
        return None
    if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    if path.is_symlink():
        return _get_descriptor(path.absolute().parent / path.readlink())
    return _STDOUT if path.is_file() and _get_identity(path) == _get_identity(_PIPE) else None


def _get_unwritable_reason(path: Path, is_input: bool) -> str | None:
    if _get_descriptor(path) is not None:
        return None
    target = Path(os.path.realpath(path))
    if target.is_symlink():
        return "it is a circular link"
    if target.is_dir() or target.is_socket() or not target.parent.is_dir():
        return "it must be a file in a directory that exists"
    if target.exists() and not is_input and not os.access(target, os.W_OK):
        return "it is read-only"
    if not _is_stream(path) and not os.access(target.parent, os.W_OK):
        return "its directory is read-only"
    return None
