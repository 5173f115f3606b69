"""Transfer of training data to the devices: copied once, or streamed from the host in chunks."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Int, UInt32

from jaximpute.panel import Panel
from jaximpute.training.iterator_stream import IteratorStream
from jaximpute.training.mesh import DATA_AXIS, find_largest_divisor, replicate
from jaximpute.training.panel_stream import PanelStream
from jaximpute.training.task import PyTree, Task

# A chunk holds the batches of one dispatch. Two are in use by the devices, in addition to the
# prefetched ones.
_MAX_CHUNK_BYTES = 2**25
_PREFETCHED_CHUNK_COUNT = 2


class Stream(Protocol):
    """Training data that stays on the host. `Task.init` and `Task.sample` get one example of it."""

    def get_example(self, task: Task) -> PyTree:
        """Return one example, without a batch axis and without advancing the stream."""

    def get_identity(self) -> PyTree:
        """Return the values that distinguish this stream's checkpoints from those of other data."""

    def read_examples(
        self,
        task: Task,
        key_data: UInt32[np.ndarray, "models 2"],
        steps: range,
        example_indices: Int[np.ndarray, "examples"],
    ) -> PyTree:
        """Read part of the batch of each of `steps`.

        Args:
          task: The task that the examples are for.
          key_data: The data of each model's random key.
          steps: The indices of the training steps.
          example_indices: The indices, within a batch, of the examples for this host's devices.

        Returns:
          A pytree of arrays with the leading axes (steps, examples, models).
        """

    def get_state(self) -> str | None:
        """Return the position after the last `read_examples`, for `seek`."""

    def seek(self, step: int, state: str | None) -> None:
        """Move to the position after `step` steps, at which `get_state` returned `state`."""


class Chunk(NamedTuple):
    """The `data` argument of one dispatch, and the stream's state after it was read."""

    data: PyTree
    stream_state: str | None = None


class ResidentFeed:
    """Passes all of `data`, which is copied to each device once, to every dispatch.

    Its attributes are those of `StreamedFeed`.
    """

    is_streamed = False

    def __init__(self, data: PyTree, mesh: Mesh, steps_per_dispatch: int) -> None:
        self.task_data = data
        self.identity = data
        self.steps_per_dispatch = steps_per_dispatch
        self.chunk_template = replicate(data, mesh)

    @contextlib.contextmanager
    def open_chunks(self, steps: range, stream_state: str | None) -> Iterator[Iterator[Chunk]]:
        """Provide an iterator with the data of each dispatch in `steps`."""
        yield itertools.repeat(Chunk(self.chunk_template))


class StreamedFeed:
    """Passes each dispatch its own batches, sharded over the devices and prefetched in a thread.

    Attributes:
      task_data: The `data` for `Task.init`.
      identity: The data's contribution to the checkpoints' fingerprint.
      steps_per_dispatch: The largest divisor of `max_steps_per_dispatch` whose chunk fits in
        `_MAX_CHUNK_BYTES`, or 1.
      chunk_template: The shapes of a chunk: (steps, batch, ...) for one model, and
        (steps, batch, models, ...) for several.
    """

    is_streamed = True

    def __init__(
        self,
        stream: Stream,
        task: Task,
        key_data: UInt32[np.ndarray, "models 2"],
        batch_size: int,
        mesh: Mesh,
        max_steps_per_dispatch: int,
    ) -> None:
        self._stream = stream
        self._task = task
        self._key_data = key_data
        self._sharding = NamedSharding(mesh, jax.P(None, DATA_AXIS))
        self._local_example_indices = _find_local_examples(self._sharding, batch_size)
        self.task_data = stream.get_example(task)
        self.identity = stream.get_identity()

        model_count = len(key_data)
        example_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self.task_data))
        max_steps_per_chunk = max(1, _MAX_CHUNK_BYTES // (batch_size * model_count * example_bytes))
        self.steps_per_dispatch = find_largest_divisor(max_steps_per_dispatch, max_steps_per_chunk)
        model_axis = (model_count,) if model_count > 1 else ()

        def get_chunk_shape(leaf: np.ndarray) -> jax.ShapeDtypeStruct:
            shape = (self.steps_per_dispatch, batch_size, *model_axis, *leaf.shape)
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._sharding)

        self.chunk_template = jax.tree.map(get_chunk_shape, self.task_data)

    @contextlib.contextmanager
    def open_chunks(self, steps: range, stream_state: str | None) -> Iterator[Iterator[Chunk]]:
        """Provide an iterator with the data of each dispatch in `steps`.

        The number of prefetched chunks does not depend on timing. A later stage therefore finds an
        iterator at the same position in a resumed run as in an uninterrupted one.

        Args:
          steps: The indices of the remaining training steps.
          stream_state: The stream's state from the checkpoint, if any.
        """
        self._stream.seek(steps.start, stream_state)
        executor = ThreadPoolExecutor(1, thread_name_prefix="jaximpute-prefetch")
        first_steps = steps[:: self.steps_per_dispatch]
        futures = (executor.submit(self._read_chunk, step) for step in first_steps)
        pending = collections.deque(itertools.islice(futures, _PREFETCHED_CHUNK_COUNT))

        def iterate_chunks() -> Iterator[Chunk]:
            while pending:
                pending.extend(itertools.islice(futures, 1))
                yield pending.popleft().result()

        try:
            # The first read may compile, which must not count towards the caller's step rate.
            wait(itertools.islice(pending, 1))
            yield iterate_chunks()
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            raise
        executor.shutdown()

    def _read_chunk(self, first_step: int) -> Chunk:
        """Read the batches of the dispatch that starts at `first_step` onto the devices."""

        def copy_to_devices(leaf: np.ndarray, template: jax.ShapeDtypeStruct) -> jax.Array:
            local_shape = (*leaf.shape[:2], *template.shape[2:])
            local_data = np.asarray(leaf, template.dtype).reshape(local_shape)
            return jax.make_array_from_process_local_data(
                self._sharding, local_data, template.shape
            )

        steps = range(first_step, first_step + self.steps_per_dispatch)
        examples = self._stream.read_examples(
            self._task, self._key_data, steps, self._local_example_indices
        )
        data = jax.tree.map(copy_to_devices, examples, self.chunk_template)
        return Chunk(data, self._stream.get_state())


Feed = ResidentFeed | StreamedFeed


def create_feed(
    task: Task,
    data: PyTree,
    key_data: UInt32[np.ndarray, "models 2"],
    batch_size: int,
    mesh: Mesh,
    max_steps_per_dispatch: int,
) -> Feed:
    """Return a `StreamedFeed` if `data` converts to a stream, and otherwise a `ResidentFeed`."""
    stream = convert_to_stream(data, batch_size)
    if stream is None:
        return ResidentFeed(data, mesh, max_steps_per_dispatch)
    return StreamedFeed(stream, task, key_data, batch_size, mesh, max_steps_per_dispatch)


def convert_to_stream(data: PyTree, batch_size: int) -> Stream | None:
    """Return the stream for a panel or an iterable of batches, or None for a pytree of arrays."""
    if isinstance(data, PanelStream | IteratorStream):
        return data
    if isinstance(data, Panel):
        return PanelStream(data)
    if is_batch_iterable(data):
        return IteratorStream(data, batch_size)
    return None


def is_batch_iterable(data: object) -> bool:
    """Return whether `data` is iterable, but neither an array nor a pytree container."""
    is_array = hasattr(data, "shape")
    return isinstance(data, Iterable) and not is_array and jax.tree_util.all_leaves([data])


def _find_local_examples(sharding: NamedSharding, batch_size: int) -> Int[np.ndarray, "examples"]:
    """Return the indices, within a batch, of the examples on this host's devices."""
    shard_indices = sharding.addressable_devices_indices_map((1, batch_size)).values()
    example_indices = np.arange(batch_size)
    return np.unique([example_indices[index[1]] for index in shard_indices if index])
