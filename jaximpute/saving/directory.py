"""A saved model on disk: the index `model.json`, and the Orbax directory of arrays that it names.

New arrays are written under a new name, and the index is replaced last. So a reader finds either
the old model or the new one, never a mixture. Every file has a checksum.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaximpute.atomic_write import copy_permissions, write_atomically
from jaximpute.errors import SavedModelError
from jaximpute.scratch import list_scratch_directories

FORMAT_NAME = "jaximpute-model"
FORMAT_VERSION = 3

_INDEX_NAME = "model.json"
_ARRAYS_NAME_PATTERN = re.compile(r"arrays-[0-9a-f]{12}")
# An upper bound on the size of the index and of Orbax's metadata.
_MAX_METADATA_BYTES = 200_000


def check_replaceable(path: Path) -> None:
    """Check that a model can be saved at `path` without overwriting anything but another model.

    Args:
      path: It must not exist, or be an empty directory or a saved model.

    Raises:
      SavedModelError: If `path` holds anything else, or is not writable.
    """
    ancestors = path.resolve().parents or [path]
    parent = next(ancestor for ancestor in ancestors if ancestor.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise SavedModelError(
            f"The model cannot be saved in {path}: {parent} is not a writable directory."
        )
    if not path.exists():
        return
    # An interrupted save into an empty directory leaves arrays without an index.
    if path.is_dir():
        entries = set(path.iterdir()).difference(list_scratch_directories(path))
        if all(_ARRAYS_NAME_PATTERN.fullmatch(entry.name) for entry in entries):
            return
    index_path = path / _INDEX_NAME
    if not index_path.is_file() or FORMAT_NAME.encode() not in index_path.read_bytes()[:100]:
        raise SavedModelError(
            f"{path} exists and is not a saved model, so it was not replaced. Choose another path."
        )


def write_model(path: Path, description: Any, arrays: dict[str, np.ndarray]) -> None:
    """Write a model directory atomically. With several hosts, only the first writes.

    Args:
      path: The directory to create or replace.
      description: JSON data that refers to `arrays` by name.
      arrays: The model's arrays.

    Raises:
      SavedModelError: If `path` is not replaceable, or writing fails.
    """
    if jax.process_index() != 0:
        return
    check_replaceable(path)
    arrays_name = f"arrays-{uuid.uuid4().hex[:12]}"
    try:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with write_atomically() as transaction:
            if path.exists():  # It keeps its mode and its other files.
                arrays_directory = transaction.stage(path / arrays_name)
                index_path = transaction.stage(path / _INDEX_NAME)
            else:
                staging_directory = transaction.stage(path)
                arrays_directory = staging_directory / arrays_name
                index_path = staging_directory / _INDEX_NAME
            _write_arrays(arrays_directory, arrays)
            copy_permissions(path / (_read_arrays_name(path) or arrays_name), arrays_directory)
            checksums = _compute_checksums(arrays_directory)
            _write_index(
                index_path, {"arrays": arrays_name, "files": checksums, "model": description}
            )
            transaction.after_commit.append(lambda: _remove_unused_arrays(path))
    except OSError as error:
        raise SavedModelError(
            f"The model could not be saved in {path}: {error.strerror or error}."
        ) from error


def read_model(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Read a model directory, after verifying its checksums.

    Args:
      path: A directory that `write_model` wrote, in this format or an earlier one.

    Returns:
      The `description` and the `arrays` that were written.

    Raises:
      SavedModelError: If the model is missing, damaged or of a newer format.
    """
    content = _read_index(path)
    arrays_directory = path.resolve() / content["arrays"]
    _verify_checksums(arrays_directory, content["files"])
    with _create_handler() as handler:
        arrays = handler.restore(epath.Path(arrays_directory))
    return content["model"], {name: np.asarray(array) for name, array in arrays.items()}


def _write_index(index_path: Path, content: dict[str, Any]) -> None:
    """Write `content` with the format's header and its own digest."""
    index = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "sha256": _compute_digest(content),
        "content": content,
    }
    index_path.write_text(json.dumps(index, indent=1), encoding="utf-8")


def _read_index(model_directory: Path) -> dict[str, Any]:
    """Return the `content` of the index, after verifying its header and its digest."""
    index_path = model_directory / _INDEX_NAME
    if not index_path.is_file():
        raise SavedModelError(f"{model_directory} is not a saved model: it has no {_INDEX_NAME}.")
    try:
        index = json.loads(index_path.read_bytes())
        has_valid_header = index["format"] == FORMAT_NAME and index["version"] >= 1
        if has_valid_header and index["version"] > FORMAT_VERSION:
            raise SavedModelError(
                f"{model_directory} has the newer format {index['version']}, and this jaximpute "
                f"reads up to format {FORMAT_VERSION}. Upgrade jaximpute."
            )
        is_intact = has_valid_header and index["sha256"] == _compute_digest(index["content"])
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        is_intact = False
    if not is_intact:
        raise SavedModelError(f"{index_path} is damaged: it was truncated or altered.")
    return index["content"]


def _remove_unused_arrays(model_directory: Path) -> None:
    """Delete the array directories that neither the index nor a save in progress needs."""
    entries = list(model_directory.iterdir())
    # The index is read last: once a save has ended, it names those arrays or never will.
    if list_scratch_directories(model_directory):
        return
    arrays_name = _read_arrays_name(model_directory)
    for entry in entries:
        if _ARRAYS_NAME_PATTERN.fullmatch(entry.name) and entry.name != arrays_name:
            shutil.rmtree(entry, ignore_errors=True)


def _read_arrays_name(model_directory: Path) -> str | None:
    """Return the name of the array directory in the index, or None if that cannot be read."""
    try:
        index = json.loads((model_directory / _INDEX_NAME).read_bytes())
        return str(index["content"]["arrays"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _write_arrays(arrays_directory: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write `arrays` with Orbax, and raise `OSError` for any failure of the disk."""
    arrays_directory.mkdir(parents=True)
    # Orbax's threads print tracebacks on a full disk, so the space is tested first.
    required_bytes = sum(array.nbytes for array in arrays.values()) + _MAX_METADATA_BYTES
    probe_path = arrays_directory / "probe"
    probe_path.write_bytes(bytes(required_bytes))
    probe_path.unlink()
    try:
        with _create_handler() as handler:
            handler.save(epath.Path(arrays_directory), args=ocp.args.PyTreeSave(arrays))
            handler.finalize(epath.Path(arrays_directory))
    except ValueError as error:
        # TensorStore reports an OS error as a `ValueError`, with the errno inside a long message.
        match = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
        if match is None:
            raise
        error_number = int(match[1])
        raise OSError(error_number, os.strerror(error_number)) from error


def _create_handler() -> contextlib.closing[ocp.PyTreeCheckpointHandler]:
    """Return a context manager for an Orbax pytree handler that waits for no other host.

    A checkpointer would add an atomic rename, which `write_model` does for the whole model. It
    would also advance the counter that names Orbax's barriers: before Orbax 0.12.14, after one host
    alone had saved or loaded a model, the hosts would deadlock at their next checkpoint.
    """
    process_index = jax.process_index()
    active_processes = {process_index} if jax.process_count() > 1 else None
    options = ocp.options.MultiprocessingOptions(
        primary_host=process_index, active_processes=active_processes
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options, use_zarr3=True)
    return contextlib.closing(handler)


def _compute_checksums(root: Path) -> dict[str, tuple[int, str]]:
    """Return the size and the SHA-256 digest of each file under `root`, by relative path."""
    checksums = {}
    for path in sorted(root.rglob("*")):
        if path.is_file():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            checksums[path.relative_to(root).as_posix()] = (path.stat().st_size, digest)
    return checksums


def _verify_checksums(root: Path, expected_checksums: dict[str, tuple[int, str]]) -> None:
    """Raise `SavedModelError` for the first file under `root` that is missing or has changed."""
    actual_checksums = _compute_checksums(root)
    for name, (expected_size, expected_digest) in expected_checksums.items():
        if name not in actual_checksums:
            raise SavedModelError(f"The model is damaged. {root / name} is missing.")
        size, digest = actual_checksums[name]
        if size < expected_size:
            raise SavedModelError(
                f"The model is damaged. {root / name} is truncated: it has {size:,} of "
                f"{expected_size:,} bytes."
            )
        if digest != expected_digest:
            raise SavedModelError(
                f"The model is damaged. {root / name} is altered: its checksum is wrong."
            )


def _compute_digest(content: Any) -> str:
    """Return the SHA-256 digest of JSON data, which does not depend on the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
