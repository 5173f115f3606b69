"""The JAX cases of `speed.py`. They run with JAX's default settings, as a library user's would."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import workload
from workload import Runner

import jaximpute
from jaximpute.autotuning import workloads
from jaximpute.autotuning.synthetic_data import STEP_COUNT, VARIABLE_COUNT, generate_series
from jaximpute.autotuning.workloads import make_repeated_runner
from jaximpute.layers.attention import SparseSelfAttention, sparse_attention
from jaximpute.layers.reverse import reverse_only
from jaximpute.layers.sparsegen import entmax, sparsemax
from jaximpute.training import precision
from jaximpute.training.batch import Batch
from jaximpute.training.hiding import Hiding
from jaximpute.training.loop import create_initial_state


def build_sparsemax(row_count: int, width: int, scale: float) -> dict[str, Runner]:
    """Build runners for sparsemax, optax's simplex projection, softmax and a plain copy."""
    functions: dict[str, Callable[[jax.Array], jax.Array]] = {"jaximpute": sparsemax}
    if jax.default_backend() != "cpu":
        functions["jaximpute, plain XLA"] = functools.partial(sparsemax, implementation="newton")
    functions["optax"] = jax.vmap(optax.projections.projection_simplex)
    functions["softmax"] = jax.nn.softmax
    functions["copy"] = lambda z: z + 1
    scores = jax.device_put(workload.draw_scores(row_count, width, scale))
    return {
        name: make_repeated_runner(jax.jit(function), scores)
        for name, function in functions.items()
    }


def build_entmax(row_count: int, width: int, scale: float) -> Runner:
    """Build a runner for entmax at alpha 1.5."""
    scores = jax.device_put(workload.draw_scores(row_count, width, scale))
    return make_repeated_runner(jax.jit(entmax), scores)


def build_attention(batch_size: int) -> dict[str, Runner]:
    """Build runners for the gradient of sparse and of softmax self-attention.

    Both mask the diagonal, and include the query, key and value projections.
    """
    dtype = precision.select_precision_policy().dtype
    x = jax.random.normal(jax.random.key(0), (batch_size, STEP_COUNT, workload.WIDTH), dtype)
    layer = SparseSelfAttention(workload.HEAD_COUNT, dtype=dtype, fused=True)
    params = jax.jit(layer.init)(jax.random.key(1), x)

    def apply_softmax_attention(params: Any, x: jax.Array) -> jax.Array:
        operands = []
        for name in ("query", "key", "value"):
            dense = params["params"][name]
            projected = x @ dense["kernel"].astype(dtype) + dense["bias"].astype(dtype)
            operands.append(projected.reshape(batch_size, STEP_COUNT, workload.HEAD_COUNT, -1))
        return jax.nn.dot_product_attention(*operands, mask=~np.eye(STEP_COUNT, dtype=bool))

    def build_gradient_runner(attend: Callable[..., Any]) -> Runner:
        def compute_loss(params: Any, x: jax.Array) -> jax.Array:
            return (attend(params, x) ** 2).sum()

        return make_repeated_runner(jax.jit(jax.grad(compute_loss, argnums=(0, 1))), params, x)

    return {
        "jaximpute": build_gradient_runner(functools.partial(layer.apply, project=False)),
        "softmax": build_gradient_runner(apply_softmax_attention),
    }


def build_long_attention(length: int, alpha: float, is_causal: bool) -> dict[str, Runner]:
    """Build forward and backward runners in bfloat16, for sparse and for cuDNN attention."""
    inputs = workload.draw_attention_inputs(length).astype(jnp.bfloat16)

    def build_runner(attention_fn: Callable[..., jax.Array], **options: Any) -> Runner:
        attend = functools.partial(attention_fn, is_causal=is_causal, **options)

        def run_both_passes(
            query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array
        ) -> Any:
            output, backward = jax.vjp(attend, query, key, value)
            return output, backward(cotangent)

        return make_repeated_runner(jax.jit(run_both_passes), *inputs)

    return {
        "jaximpute": build_runner(sparse_attention, alpha=alpha),
        "cuDNN softmax": build_runner(jax.nn.dot_product_attention, implementation="cudnn"),
    }


def build_training_step(
    method: str, batch_size: int, label_outputs: int = 2, use_tuning: bool = True
) -> Runner:
    """Build a runner for the training step, with or without the choices of ``jaximpute tune``."""
    if use_tuning:
        return workloads.build_training_workload(method, batch_size, label_outputs).run
    with tempfile.TemporaryDirectory() as empty_directory:
        os.environ["XDG_CACHE_HOME"] = empty_directory
        return workloads.build_training_workload(method, batch_size, label_outputs).run


def build_fit() -> Runner:
    """Build a runner for `Imputer.fit`, including compilation, validation and calibration."""
    values, _ = generate_series(workload.FIT_SERIES_COUNT)

    def run() -> int:
        imputer = jaximpute.Imputer(
            "st-impute",
            size="small",
            steps=workload.FIT_STEP_COUNT,
            batch_size=workload.FIT_BATCH_SIZE,
            patience=None,
        )
        imputer.fit(values)
        return 1

    return run


def build_device_imputation(batch_size: int) -> Runner:
    """Build a runner for the forward pass on data that is on the device, as in `torch_cases`."""
    task, store = workloads.build_task_and_store("st-impute", batch_size)
    store = jax.device_put(store)
    no_hiding = Hiding.nothing(STEP_COUNT, VARIABLE_COUNT)
    cut_windows = jax.jit(jax.vmap(lambda start: store.cut(start, no_hiding).batch))
    windows = cut_windows(np.arange(batch_size) * STEP_COUNT)
    chunk_size = workload.CPU_CHUNK_SIZE if jax.default_backend() == "cpu" else batch_size

    def split_into_chunks(array: jax.Array) -> jax.Array:
        return array.reshape(len(array) // chunk_size, chunk_size, *array.shape[1:])

    def fill_windows(params: Any, windows: Batch) -> jax.Array:
        def fill_chunk(chunk: Batch) -> jax.Array:
            return task.model.apply({"params": params}, chunk).fill

        with reverse_only():  # This enables the GPU kernels.
            return jax.lax.map(fill_chunk, jax.tree.map(split_into_chunks, windows))

    params = create_initial_state(task, store, 0).params
    return make_repeated_runner(jax.jit(fill_windows), params, windows)


def build_host_imputation(batch_size: int) -> Runner:
    """Build a runner for imputation from and to NumPy arrays, as in `pypots_cases`."""
    return workloads.build_imputation_workload("st-impute", batch_size).run


def build_transform(batch_size: int) -> Runner:
    """Build a runner for `Imputer.transform`, which also validates and scales its input."""
    values, _ = generate_series(batch_size)
    imputer = jaximpute.Imputer("st-impute", steps=1).fit(values[:64])

    def run() -> int:
        imputer.transform(values)
        return 1

    return run
