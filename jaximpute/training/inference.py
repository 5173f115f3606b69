"""Inference on entire series: apply a model to overlapping windows, and blend the outputs.

The panel is copied to the device once. One program cuts windows from it, and another applies the
model and blends them. Both run on this host's devices, inside ``jax.set_mesh(None)``, whichever
mesh the caller has set.
"""

from __future__ import annotations

import collections
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from jaximpute.panel import find_true_cells
from jaximpute.training.batch import Batch
from jaximpute.training.hiding import Hiding
from jaximpute.training.mesh import create_local_mesh, jit_data_parallel, replicate
from jaximpute.training.overlaps import Overlaps, blend_windows
from jaximpute.training.store import Store
from jaximpute.training.task import PyTree
from jaximpute.training.windows import Windows

# On an accelerator, a call is one step that is large enough to saturate the device. On a CPU, a
# call loops over several steps that are small enough to stay in cache.
_CELLS_PER_ACCELERATOR_CALL = 2**19
_CELLS_PER_CPU_STEP = 2**14
_STEPS_PER_CPU_CALL = 8
_MAX_THREADS = 8


class Output(NamedTuple):
    """The output of a series model.

    Attributes:
      quantiles: The quantiles of each cell, in ascending order. Most models return one level, the
        median.
      label: Each window's class logits or regression value, if the model learns from labels.

    Example:
      >>> Output(np.array([1.0, 2.0, 5.0]).reshape(1, 1, 1, 3)).fill.tolist()
      [[[2.0]]]
    """

    quantiles: Float[Array, "batch time variables levels"]
    label: Float[Array, "batch outputs"] | None = None

    @property
    def fill(self) -> Float[Array, "batch time variables"]:
        """The middle level of `quantiles`."""
        return self.quantiles[..., self.quantiles.shape[-1] // 2]


class Prediction(NamedTuple):
    """A model's outputs for a panel.

    Attributes:
      dense_quantiles: The blended quantiles of every cell. Those outside `target_mask` are
        unspecified.
      target_mask: The mask of the cells that were estimated.
      labels: Each window's label outputs, or None if the model has none.
    """

    dense_quantiles: Float[np.ndarray, "rows variables levels"]
    target_mask: Bool[np.ndarray, "rows variables"]
    labels: Float[np.ndarray, "windows outputs"] | None

    @property
    def dense_fill(self) -> Float[np.ndarray, "rows variables"]:
        """A view of the middle level of `dense_quantiles`."""
        return self.dense_quantiles[..., self.dense_quantiles.shape[-1] // 2]

    @property
    def quantiles(self) -> Float[np.ndarray, "targets levels"]:
        """The quantiles of the cells in `target_mask`, in row-major order."""
        return self.dense_quantiles[find_true_cells(self.target_mask)]

    @property
    def fill(self) -> Float[np.ndarray, "targets"]:
        """The middle level of `quantiles`."""
        return self.dense_fill[self.target_mask]


class _CallSize(NamedTuple):
    """One device's work in a call: up to `step_count` iterations of `step_size` windows each."""

    step_size: int
    step_count: int

    @classmethod
    def from_windows(cls, windows: Windows) -> _CallSize:
        """Select by backend and window shape. Depending on the panel's size would recompile."""
        window_cells = windows.length * windows.store.values.shape[1]
        if jax.default_backend() == "cpu":
            return cls(max(1, _CELLS_PER_CPU_STEP // window_cells), _STEPS_PER_CPU_CALL)
        return cls(max(1, _CELLS_PER_ACCELERATOR_CALL // window_cells), 1)

    @property
    def capacity(self) -> int:
        """The maximum number of windows per device and call."""
        return self.step_size * self.step_count


class _CallInputs(NamedTuple):
    """Windows, with the `offsets` and `weights` of their `Overlaps`. Padding has zero weights."""

    batch: Batch
    offsets: Int[Array, "windows"]
    weights: Float[Array, "windows time"]


class _CallOutputs(NamedTuple):
    """The result of `blend_windows`, and each window's label outputs if the model has any."""

    blended: Float[Array, "levels variables covered"]
    labels: Float[Array, "windows outputs"] | None


def predict_windows(model: nn.Module, params: PyTree, windows: Windows) -> Prediction:
    """Apply `model` to `windows`, and blend the outputs on the device.

    Args:
      model: A series model. It is applied in float32, whichever dtype it was trained in.
      params: Its parameters.
      windows: The windows that cover the cells to estimate.

    Returns:
      The blended quantiles, and each window's label outputs.
    """
    mesh = create_local_mesh()
    call_size = _CallSize.from_windows(windows)
    cut_windows = _compile_cut(windows.length, mesh)
    apply_model = _compile_apply(model.clone(dtype="float32"), call_size.step_size, mesh)
    with jax.set_mesh(None):
        params = replicate(params, mesh)

    # A step that fits in cache is too small to split between cores, so calls run in threads.
    thread_count = max(2, min(os.cpu_count() or 1, _MAX_THREADS) // mesh.size)
    shards = _split_windows(windows, call_size, thread_count * mesh.size)
    calls = [shards[start : start + mesh.size] for start in range(0, len(shards), mesh.size)]
    stack_shards = functools.partial(
        _stack_padded, capacity=call_size.capacity, device_count=mesh.size
    )
    # Without the lock, each thread would trace and compile the programs separately.
    dispatch_lock = threading.Lock()

    def run_call(call_shards: list[Overlaps]) -> _CallOutputs:
        starts = stack_shards([shard.starts.astype(np.int32) for shard in call_shards])
        offsets = stack_shards([shard.offsets.astype(np.int32) for shard in call_shards])
        weights = stack_shards([shard.weights for shard in call_shards])
        with dispatch_lock, jax.set_mesh(None):
            batch = cut_windows(windows.store, starts)
            outputs = apply_model(params, _CallInputs(batch, offsets, weights))
        return jax.device_get(outputs)

    outputs = _map_in_threads(run_call, calls, thread_count)
    return _merge_outputs(calls, outputs, windows.target_mask)


def compute_attention_maps(
    model: nn.Module, params: PyTree, windows: Windows
) -> Float[np.ndarray, "windows layers heads queries keys"]:
    """Return `SeriesModel.attention_maps` for each of `windows`, in float32."""
    mesh = create_local_mesh()
    capacity = mesh.size * _CallSize.from_windows(windows).step_size
    cut_windows = _compile_cut(windows.length, mesh)
    compute_maps = _compile_attention_maps(model.clone(dtype="float32"), mesh)
    maps = []
    with jax.set_mesh(None):
        params = replicate(params, mesh)
        for first_window in range(0, len(windows.starts), capacity):
            starts = windows.starts[first_window : first_window + capacity].astype(np.int32)
            batch = cut_windows(windows.store, np.resize(starts, capacity))
            maps.append(np.asarray(compute_maps(params, batch))[: len(starts)])
    return np.concatenate(maps)


def _split_windows(windows: Windows, call_size: _CallSize, worker_count: int) -> list[Overlaps]:
    """Split `windows` into shards of entire steps: at least one, and `worker_count` if possible."""
    overlaps = Overlaps.from_windows(windows.starts, windows.sizes, windows.length)
    window_count = max(1, len(windows.starts))
    steps_per_worker = math.ceil(window_count / (worker_count * call_size.step_size))
    shard_size = call_size.step_size * min(steps_per_worker, call_size.step_count)
    return [
        overlaps.select_windows(slice(start, start + shard_size))
        for start in range(0, window_count, shard_size)
    ]


def _stack_padded(shards: list[np.ndarray], capacity: int, device_count: int) -> Any:
    """Concatenate `shards`, zero-padded to `capacity` rows for each of `device_count` devices."""
    stacked = np.zeros((device_count * capacity, *shards[0].shape[1:]), shards[0].dtype)
    for device_index, shard in enumerate(shards):
        start = device_index * capacity
        stacked[start : start + len(shard)] = shard
    return stacked


def _map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: list[Item], thread_count: int
) -> Iterator[Result]:
    """Yield `function` of each of `items` in order, with a bounded number of pending results."""
    if len(items) == 1:
        yield function(items[0])
        return
    with ThreadPoolExecutor(thread_count) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _merge_outputs(
    calls: list[list[Overlaps]],
    outputs: Iterator[_CallOutputs],
    target_mask: Bool[np.ndarray, "rows variables"],
) -> Prediction:
    """Accumulate the host copies of `outputs`, whose leading axis is over a call's shards."""
    quantiles = None
    labels = []
    for shards, output in zip(calls, outputs, strict=True):
        if quantiles is None:
            _, level_count, variable_count, _ = output.blended.shape
            quantiles = np.zeros((level_count, variable_count, len(target_mask)), np.float32)
        for device_index, shard in enumerate(shards):
            shard.add_rows(np.asarray(output.blended[device_index]), quantiles)
            if output.labels is not None:
                labels.append(output.labels[device_index, : len(shard.starts)])
    assert quantiles is not None, "_split_windows returns at least one shard"
    return Prediction(quantiles.T, target_mask, np.concatenate(labels) if labels else None)


@functools.lru_cache(maxsize=16)
def _compile_cut(length: int, mesh: Mesh) -> Callable[[Store, np.ndarray], Batch]:
    """Jit `Store.cut` separately, so that the model is not recompiled for another panel size."""

    def cut_windows(store: Store, starts: Int[Array, "windows"]) -> Batch:
        hiding = Hiding.nothing(length, store.values.shape[1])
        return jax.vmap(lambda start: store.cut(start, hiding).batch)(starts)

    return jit_data_parallel(cut_windows, mesh)


@functools.lru_cache(maxsize=16)
def _compile_apply(
    model: nn.Module, step_size: int, mesh: Mesh
) -> Callable[[PyTree, _CallInputs], _CallOutputs]:
    """Jit `model` followed by `blend_windows`. Each output has a leading device axis."""

    # `_loop_over_steps` calls this twice, and `jit` lets both calls share one trace.
    @jax.jit
    def apply_and_blend(params: PyTree, inputs: _CallInputs) -> _CallOutputs:
        with jax.default_matmul_precision("float32"):
            output: Any = model.apply({"params": params}, inputs.batch)
        offsets = inputs.offsets - inputs.offsets[0]
        return _CallOutputs(blend_windows(output.quantiles, offsets, inputs.weights), output.label)

    def apply_model(params: PyTree, inputs: _CallInputs) -> _CallOutputs:
        outputs = _loop_over_steps(functools.partial(apply_and_blend, params), inputs, step_size)
        return jax.tree.map(lambda leaf: leaf[None], outputs)

    return jit_data_parallel(apply_model, mesh)


def _loop_over_steps(
    apply_and_blend: Callable[[_CallInputs], _CallOutputs], inputs: _CallInputs, step_size: int
) -> _CallOutputs:
    """Compute ``apply_and_blend(inputs)`` in steps of `step_size` windows, skipping padding."""
    capacity, length = inputs.weights.shape
    if capacity == step_size:
        return apply_and_blend(inputs)

    def run_step(first_window: Array) -> _CallOutputs:
        step_inputs = jax.tree.map(
            lambda leaf: lax.dynamic_slice_in_dim(leaf, first_window, step_size), inputs
        )
        return apply_and_blend(step_inputs)

    def accumulate_step(step_index: Array, totals: _CallOutputs) -> _CallOutputs:
        first_window = step_index * step_size
        first_row = inputs.offsets[first_window]
        blended, labels = run_step(first_window)
        if labels is not None and totals.labels is not None:
            labels = lax.dynamic_update_slice_in_dim(totals.labels, labels, first_window, axis=0)
        blended += lax.dynamic_slice_in_dim(totals.blended, first_row, blended.shape[-1], axis=-1)
        blended = lax.dynamic_update_slice_in_dim(totals.blended, blended, first_row, axis=-1)
        return _CallOutputs(blended, labels)

    blended, labels = jax.eval_shape(run_step, 0)
    blended = jnp.zeros((*blended.shape[:-1], capacity * length), blended.dtype)
    if labels is not None:
        labels = jnp.zeros((capacity, *labels.shape[1:]), labels.dtype)
    step_count = jnp.count_nonzero(inputs.weights[::step_size, 0])
    return lax.fori_loop(0, step_count, accumulate_step, _CallOutputs(blended, labels))


@functools.lru_cache(maxsize=16)
def _compile_attention_maps(model: nn.Module, mesh: Mesh) -> Callable[[PyTree, Batch], Array]:
    """Jit `model.attention_maps` with float32 matrix products."""
    return jit_data_parallel(jax.default_matmul_precision("float32")(model.attention_maps), mesh)
