"""The device-side state of a training run, and the dispatch of its compiled steps."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import UInt32

from jaximpute.layers.kernels.support import find_kernel_names
from jaximpute.training.feeds import Chunk, Feed
from jaximpute.training.mesh import copy_to_host, replicate
from jaximpute.training.step import compile_steps
from jaximpute.training.task import Losses, PyTree, Task


class StepRunner:
    """Holds the states of one or more models on the devices, and trains them in one program.

    Args:
      task: The task of all models.
      feed: The source of the training data.
      states: The initial state of each model, on the host.
      key_data: The data of each model's Threefry key.
      batch_size: The number of examples in a step of one model, over all devices.
      mesh: The training devices.
    """

    def __init__(
        self,
        task: Task,
        feed: Feed,
        states: list[PyTree],
        key_data: UInt32[np.ndarray, "models 2"],
        batch_size: int,
        mesh: Mesh,
    ) -> None:
        self._mesh = mesh
        self._batch_size = batch_size
        self._model_count = len(states)
        self._steps_per_dispatch = feed.steps_per_dispatch
        self._sample_count = 0
        self._elapsed_seconds = 0.0
        self.set_states(states)
        device_key_data = replicate(_stack_models(list(key_data)), mesh)
        self._key = jax.random.wrap_key_data(device_key_data, impl="threefry2x32")
        program = compile_steps(task, batch_size, feed.steps_per_dispatch, mesh, feed.is_streamed)
        self._lowered = program.lower(self._state, feed.chunk_template, self._key, np.int32(0))

    @property
    def term_names(self) -> list[str]:
        """The names of the loss terms that the program returns."""
        _, losses = self._lowered.out_info
        return list(losses.terms)

    @property
    def kernel_names(self) -> tuple[str, ...]:
        """The names of the GPU kernels that the program calls."""
        return find_kernel_names(self._lowered)

    @property
    def samples_per_second(self) -> float:
        """The throughput of `run_steps` over all models, or NaN before its first call."""
        if self._sample_count == 0:
            return math.nan
        return self._sample_count / self._elapsed_seconds

    @functools.cached_property
    def _compiled(self) -> jax.stages.Compiled:
        return self._lowered.compile()

    def get_states(self) -> list[PyTree]:
        """Return a host copy of each model's state."""
        return _unstack_models(copy_to_host(self._state), self._model_count)

    def set_states(self, states: list[PyTree]) -> None:
        """Replace each model's state with a copy of the host arrays in `states`."""
        self._state = replicate(_stack_models(states), self._mesh)

    def run_steps(
        self, steps: range, chunks: Iterator[Chunk], report_progress: Callable[[int], None]
    ) -> tuple[list[Losses], str | None]:
        """Run `steps`, and wait for them to finish.

        Args:
          steps: The indices of the steps. Their number must be a multiple of the feed's
            `steps_per_dispatch`.
          chunks: The data of each dispatch.
          report_progress: Called after each dispatch with the number of completed steps.

        Returns:
          The mean losses of each dispatch, on the host, and the stream's state after the last.
        """
        run_dispatch = self._compiled
        dispatch_losses: list[Losses] = []
        stream_state = None
        start_time = time.perf_counter()
        for first_step in steps[:: self._steps_per_dispatch]:
            data, stream_state = next(chunks)
            self._state, losses = run_dispatch(self._state, data, self._key, np.int32(first_step))
            # Waiting only for the previous dispatch keeps the devices busy and bounds the queue.
            jax.block_until_ready(dispatch_losses[-1:])
            dispatch_losses.append(losses)
            report_progress(first_step)
        jax.block_until_ready(self._state)
        self._elapsed_seconds += time.perf_counter() - start_time
        self._sample_count += len(steps) * self._batch_size * self._model_count
        return copy_to_host(dispatch_losses), stream_state


def _stack_models(trees: list[PyTree]) -> PyTree:
    """Stack `trees` on a new leading axis. A single model gets none, since `vmap` would slow it."""
    if len(trees) == 1:
        return trees[0]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _unstack_models(tree: PyTree, model_count: int) -> list[PyTree]:
    """Invert `_stack_models`."""
    if model_count == 1:
        return [tree]

    def select_model(index: int) -> PyTree:
        return jax.tree.map(lambda leaf: np.asarray(leaf[index]), tree)

    return [select_model(index) for index in range(model_count)]
