"""Training batches from a Python iterator, such as Grain's."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, UInt32

from jaximpute.errors import OptionError, TrainingError
from jaximpute.training.task import PyTree, Task

# NumPy's dtype kinds for objects, bytes, strings, datetimes and timedeltas.
_NON_NUMERIC_KINDS = "OSUMm"


class IteratorStream:
    """A `Stream` that takes one batch per step from an iterable, the same for all models in a run.

    Args:
      batches: Pytrees with equal shapes, whose arrays have a leading axis of length `batch_size`.
      batch_size: The number of examples in a step, over all devices and hosts.
    """

    def __init__(self, batches: Iterable[PyTree], batch_size: int) -> None:
        self._iterator: Any = iter(batches)
        self._batch_size = batch_size
        self._peeked_batch: PyTree = None
        self._expected_shapes: PyTree = None

    def get_example(self, task: Task) -> PyTree:
        """Return the first example of the next batch."""
        return jax.tree.map(lambda leaf: leaf[0], self._peek_batch())

    def get_identity(self) -> PyTree:
        """Return the structure and the content of the next batch."""
        batch = self._peek_batch()
        return str(jax.tree.structure(batch)), batch

    def read_examples(
        self,
        task: Task,
        key_data: UInt32[np.ndarray, "models 2"],
        steps: range,
        example_indices: Int[np.ndarray, "examples"],
    ) -> PyTree:
        """Take one batch for each of `steps`. See `Stream.read_examples`."""

        def stack_steps(*leaves: np.ndarray) -> np.ndarray:
            stacked = np.stack(leaves)[:, example_indices, None]
            shape = (len(steps), len(example_indices), len(key_data), *stacked.shape[3:])
            return np.broadcast_to(stacked, shape)

        batches = [self._take_batch(step) for step in steps]
        return jax.tree.map(stack_steps, *batches)

    def get_state(self) -> str | None:
        """Return the iterator's ``get_state()`` as JSON, or None if it has no serialisable one."""
        if not hasattr(self._iterator, "get_state") or not hasattr(self._iterator, "set_state"):
            return None
        state = self._iterator.get_state()
        if isinstance(state, bytes):
            return json.dumps({"bytes": state.hex()})
        try:
            return json.dumps({"value": state})
        except TypeError:
            return None

    def seek(self, step: int, state: str | None) -> None:
        """Restore `state` or, if it is None, skip the `step` batches of the interrupted run."""
        if state is None:
            for skipped_step in range(step):
                self._take_batch(skipped_step)
            return
        decoded_state = json.loads(state)
        if "bytes" in decoded_state:
            self._iterator.set_state(bytes.fromhex(decoded_state["bytes"]))
        else:
            self._iterator.set_state(decoded_state["value"])
        self._peeked_batch = None

    def _peek_batch(self) -> PyTree:
        """Return the next batch without consuming it."""
        self._peeked_batch = self._take_batch(0)
        return self._peeked_batch

    def _take_batch(self, step: int) -> PyTree:
        """Consume and return the next batch. `step` is its index, for error messages."""
        batch = self._peeked_batch
        self._peeked_batch = None
        if batch is not None:
            return batch
        try:
            batch = next(self._iterator)
        except StopIteration:
            raise TrainingError(
                f"The data iterator ended after {step} batches, but training needs one for each "
                "step. Repeat the data, or lower steps."
            ) from None
        # The arrays are copied, because an iterator may reuse its buffers.
        batch = jax.tree.map(np.array, batch)
        self._check_batch(batch, step)
        return batch

    def _check_batch(self, batch: PyTree, step: int) -> None:
        """Raise `OptionError` unless `batch` is numeric and has the expected shapes."""
        shapes = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", batch)
        leaves = jax.tree.leaves(batch)
        has_batch_axis = all(leaf.shape[:1] == (self._batch_size,) for leaf in leaves)
        is_numeric = all(leaf.dtype.kind not in _NON_NUMERIC_KINDS for leaf in leaves)
        if not leaves or not has_batch_axis or not is_numeric:
            raise OptionError(
                "Each batch must hold numeric arrays with a leading axis of "
                f"batch_size={self._batch_size}, but batch {step} is {shapes}. "
                "If that is a last, incomplete batch, drop it."
            )
        if self._expected_shapes is None:
            self._expected_shapes = shapes
        if shapes != self._expected_shapes:
            raise OptionError(
                f"All batches must be {self._expected_shapes} like the first, "
                f"but batch {step} is {shapes}."
            )
