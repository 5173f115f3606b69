"""Transactions that replace files and directories: all of them, or none."""

import contextlib
import contextvars
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from jaximpute.scratch import create_scratch_directory

_active_transaction: contextvars.ContextVar["Transaction | None"] = contextvars.ContextVar(
    "active_transaction", default=None
)


class Transaction:
    """The outputs of one `write_atomically` block.

    Attributes:
      before_commit: Callbacks that run once all outputs are on disk. An exception aborts.
      after_commit: Callbacks that run once the targets are replaced and nothing temporary is left.
      current_target: The target that was last staged or replaced, for error messages.
    """

    def __init__(self, exit_stack: contextlib.ExitStack, source: os.stat_result | None) -> None:
        self.before_commit: list[Callable[[], object]] = []
        self.after_commit: list[Callable[[], object]] = []
        self.current_target: Path | None = None
        self._exit_stack = exit_stack
        self._source = source
        self._temporary_paths: dict[Path, Path] = {}

    def create_temporary_path(self, parent: Path, name: str) -> Path:
        """Return an unused path that ends in `name`, in a private subdirectory of `parent`."""
        directory = self._exit_stack.enter_context(create_scratch_directory(parent)) / "new"
        directory.mkdir(mode=0o700)
        return directory / name

    def stage(self, target: Path) -> Path:
        """Return the path at which to create the file or directory that replaces `target`.

        Targets are replaced in the order of these calls. A symbolic link is written through.
        """
        self.current_target = target
        for directory, temporary_directory in self._temporary_paths.items():
            if directory.resolve() in target.resolve().parents:  # The two are replaced together.
                path = temporary_directory / target.resolve().relative_to(directory.resolve())
                path.parent.mkdir(parents=True, exist_ok=True)
                path.unlink(missing_ok=True)  # It may be a hard link to the old file.
                return path
        self._temporary_paths[target] = self.create_temporary_path(
            target.resolve().parent, target.name
        )
        return self._temporary_paths[target]

    def commit(self) -> None:
        """Replace every target. If one cannot be replaced, restore the earlier ones."""
        for target, temporary_path in self._temporary_paths.items():
            self.current_target = target
            copy_permissions(target, temporary_path)
            for path in [temporary_path, *temporary_path.rglob("*")]:
                _flush_to_disk(path)
                if self._source and not path.is_symlink():
                    _restrict_permissions(path, self._source, is_new=not target.exists())
        for callback in self.before_commit:
            callback()
        with contextlib.ExitStack() as rollback:
            for target, temporary_path in self._temporary_paths.items():
                self.current_target = target
                _replace(temporary_path, target.resolve(), rollback)
            rollback.pop_all()


@contextlib.contextmanager
def write_atomically(source: os.stat_result | None = None) -> Iterator[Transaction]:
    """Open a transaction, which is committed if the block ends without an exception.

    A nested block joins the enclosing transaction, as in a database. A replaced target keeps its
    owner and permissions.

    Args:
      source: The status of the input. No output is readable by users who cannot read the input.

    Yields:
      The transaction.

    Example:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as directory:
      ...     target = Path(directory, "result.txt")
      ...     with write_atomically() as transaction:
      ...         _ = transaction.stage(target).write_text("complete")
      ...         print(target.exists())
      ...     print(target.read_text())
      False
      complete
    """
    enclosing_transaction = _active_transaction.get()
    if enclosing_transaction:
        yield enclosing_transaction
        return
    with contextlib.ExitStack() as exit_stack:
        transaction = Transaction(exit_stack, source)
        token = _active_transaction.set(transaction)
        try:
            yield transaction
        finally:
            _active_transaction.reset(token)
        transaction.commit()
    for callback in transaction.after_commit:
        callback()


def copy_permissions(old: Path, new: Path) -> None:
    """Copy the owner, group and permissions of `old`, if it exists, as far as this user may."""
    if not old.exists():
        return
    status = old.stat()
    _try_chown(new, -1, status.st_gid)
    _try_chown(new, status.st_uid, -1)
    with contextlib.suppress(OSError):  # Some file systems have no permissions.
        shutil.copystat(old, new)  # Unlike `copymode`, this copies access control lists.
        if new.stat().st_gid != status.st_gid:
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
        os.utime(new)


def _restrict_permissions(path: Path, source: os.stat_result, is_new: bool) -> None:
    """Remove the permissions of group and others that `source` does not grant them."""
    forbidden_bits = ~source.st_mode & (stat.S_IWGRP | stat.S_IWOTH) if is_new else 0
    if not source.st_mode & stat.S_IROTH:
        forbidden_bits |= stat.S_IRWXO
        if is_new:
            _try_chown(path, -1, source.st_gid)
        if not source.st_mode & stat.S_IRGRP or path.stat().st_gid != source.st_gid:
            forbidden_bits |= stat.S_IRWXG
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~forbidden_bits)


def _try_chown(path: Path, user_id: int, group_id: int) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Windows has no `chown`.
        os.chown(path, user_id, group_id)


def _flush_to_disk(path: Path) -> None:
    """Sync a file, so that a power failure cannot lose both its old and its new version."""
    if path.is_file():
        with path.open("rb+" if os.name == "nt" else "rb") as file:
            os.fsync(file.fileno())


def _replace(temporary_path: Path, target: Path, rollback: contextlib.ExitStack) -> None:
    """Rename `temporary_path` to `target`, and push the inverse operations onto `rollback`."""
    backup_path = temporary_path.parent.with_name("old")
    if target.is_file():
        # The target must exist at every moment, so it is linked to the backup, and not moved.
        link_or_copy(target, backup_path)
        temporary_path.replace(target)
        rollback.callback(backup_path.replace, target)
        return
    if target.exists():
        target.replace(backup_path)
        rollback.callback(backup_path.replace, target)
    temporary_path.replace(target)
    rollback.callback(target.replace, temporary_path)


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Create a hard link to `source`, or a copy of it on a file system that has no links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)
