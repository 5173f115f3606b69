"""Orbax checkpoints of a training run, keyed by a digest of all inputs that affect its result."""

from __future__ import annotations

import contextlib
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt8
from orbax.checkpoint import v1 as ocp

from jaximpute.errors import TrainingError
from jaximpute.locations import GCS_PREFIX, is_in_cache, resolve_checkpoint_root
from jaximpute.training.fingerprint import compute_fingerprint
from jaximpute.training.mesh import copy_to_host, replicate
from jaximpute.training.task import PyTree


class CheckpointManager:
    """Saves and restores the latest snapshot of one run, a pytree of NumPy arrays.

    In the cache directory, which the commands use, checkpointing is best-effort: a corrupt
    checkpoint is deleted, and training continues if saving fails.

    Args:
      root: A directory that all hosts share: a local path or ``gs://bucket/directory``.
      identity: A pytree of all inputs that affect the run's result. Runs with another `identity`
        use another subdirectory of `root`.
      mesh: The training devices. Every host in it must make the same calls.

    Raises:
      OptionError: If `root` is a URL with another scheme.
      TrainingError: If the directory cannot be created or listed.
    """

    def __init__(self, root: str | Path, identity: PyTree, mesh: Mesh) -> None:
        self.directory = f"{resolve_checkpoint_root(root)}/fit-{compute_fingerprint(identity)[:20]}"
        self._mesh = mesh
        self._pending_save: ocp.AsyncResponse[bool] | None = None
        self._checkpointer: ocp.training.Checkpointer | None = None
        # With several hosts, one that stopped saving would leave the others waiting at a barrier.
        self._is_best_effort = is_in_cache(self.directory) and jax.process_count() == 1
        try:
            with self._handle_errors():
                self._checkpointer = _open_checkpointer(self.directory)
        except Exception as error:  # Each storage backend has its own exception types.
            raise TrainingError(_format_open_error(self.directory, error)) from error

    def restore(self, template: PyTree) -> PyTree:
        """Read the latest snapshot.

        Args:
          template: A snapshot with the same structure, shapes and dtypes.

        Returns:
          The latest snapshot, or `template` if there is none.

        Raises:
          TrainingError: If the checkpoint is corrupt or cannot be read.
        """
        if self._checkpointer is None or self._checkpointer.latest is None:
            return template
        try:
            with self._handle_errors():
                restored = self._checkpointer.load(abstract_state=self._pack_snapshot(template))
                return _unpack_snapshot(copy_to_host(restored["bytes"]), template)
        except Exception as error:  # Orbax has no common exception type for corrupt files.
            raise TrainingError(
                f"The checkpoint in {self.directory} is corrupt or cannot be read. "
                "Delete it to train from the start."
            ) from error
        # `_handle_errors` has deleted a corrupt best-effort checkpoint.
        with self._handle_errors():
            self._checkpointer = _open_checkpointer(self.directory)
        return template

    def restore_stream_state(self) -> str | None:
        """Return the `stream_state` that was saved with the latest snapshot, or None."""
        if self._checkpointer is None or self._checkpointer.latest is None:
            return None
        metadata = self._checkpointer.metadata().custom_metadata
        return metadata.get("stream_state") if isinstance(metadata, dict) else None

    def save(self, step: int, snapshot: PyTree, stream_state: str | None = None) -> None:
        """Write `snapshot` asynchronously. It replaces the previous one when it is complete.

        Args:
          step: The number of completed steps.
          snapshot: A pytree of NumPy arrays, equal on all hosts.
          stream_state: The position of the data iterator after `step` batches, if it has one.
        """
        if self._checkpointer is None:
            return
        metadata = None if stream_state is None else {"stream_state": stream_state}
        with self._handle_errors():
            self._wait_for_save()
            self._pending_save = self._checkpointer.save_async(
                step, self._pack_snapshot(snapshot), custom_metadata=metadata
            )

    def close(self) -> None:
        """Wait for the pending save, and release the checkpointer."""
        if self._checkpointer is None:
            return
        with self._handle_errors(), contextlib.closing(self._checkpointer):
            self._wait_for_save()

    @contextlib.contextmanager
    def _handle_errors(self) -> Iterator[None]:
        """On an error, delete the checkpoints and stop saving if best-effort, or else re-raise."""
        try:
            yield
        except Exception:
            if not self._is_best_effort:
                raise
            if self._checkpointer is not None:
                with contextlib.suppress(Exception):  # `close` raises the same error again.
                    self._checkpointer.close()
            self._checkpointer = None
            shutil.rmtree(self.directory, ignore_errors=True)

    def _wait_for_save(self) -> None:
        """Wait for the pending save. This raises its error, if any, and ends its thread."""
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save is not None:
            pending_save.result()

    def _pack_snapshot(self, snapshot: PyTree) -> dict[str, jax.Array]:
        """Concatenate the bytes of all leaves, since Orbax takes milliseconds for each array."""
        content = b"".join(leaf.tobytes() for leaf in jax.tree.leaves(snapshot))
        return replicate({"bytes": np.frombuffer(content, np.uint8)}, self._mesh)


def _unpack_snapshot(content: UInt8[np.ndarray, "bytes"], template: PyTree) -> PyTree:
    """Split `content` into arrays with the structure, shapes and dtypes of `template`."""
    leaves, structure = jax.tree.flatten(template)
    buffers = np.split(content, np.cumsum([leaf.nbytes for leaf in leaves[:-1]]))
    arrays = [
        buffer.view(leaf.dtype).reshape(leaf.shape).copy()
        for buffer, leaf in zip(buffers, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)


def _open_checkpointer(directory: str) -> ocp.training.Checkpointer:
    return ocp.training.Checkpointer(
        directory,
        save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
        preservation_policy=ocp.training.preservation_policies.LatestN(1),
        cleanup_tmp_directories=True,
    )


def _format_open_error(directory: str, error: Exception) -> str:
    if directory.startswith(GCS_PREFIX):
        advice = "Run `pip install gcsfs`, and use application default credentials that can write."
    else:
        advice = "Set checkpoints to a writable directory."
    cause = textwrap.shorten(str(error), 300)
    return f"Cannot write checkpoints to {directory} ({cause}). {advice}"
