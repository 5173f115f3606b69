"""The inputs and the computation with which each kernel is checked and timed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaximpute.layers.attention import sparse_attention
from jaximpute.layers.encoder import EncoderLayer
from jaximpute.layers.kernels import support
from jaximpute.layers.kernels.autotune_cache import REFERENCE_LENGTH, KernelConfig
from jaximpute.layers.self_attention import SparseSelfAttention
from jaximpute.layers.sparsegen import entmax

_HEAD_COUNT = 4
_MAX_TILED_LENGTH = 4096
# From nearly uniform weights to nearly one-hot ones.
_SCORE_SCALES = (1e-3, 0.1, 1.0, 100.0)
_QUERY_SCALES = (0.03, 1.0, 8.0)
_TOKEN_SCALES = (0.3, 1.0, 2.0)
_DROPOUT_RATE = 0.15


class Case(NamedTuple):
    """A test problem for one kernel.

    Attributes:
      compute: Maps an `implementation`, a dtype and `inputs` to named arrays.
      inputs: The array arguments. The first is multiplied by each of `scales` in turn.
      dtype: The dtype in which the kernel computes.
      scales: Factors that cover the range of sparsity.
      tolerance: The allowed relative error, in addition to twice that of XLA in the same dtype.
    """

    compute: Callable[..., dict[str, Array]]
    inputs: tuple[Any, ...]
    dtype: str
    scales: tuple[float, ...]
    tolerance: float


def build_case(config: KernelConfig, batch_size: int | None) -> Case:
    """Build the test problem for a kernel.

    Args:
      config: The kernel and its width.
      batch_size: The size of the problem, in series of `REFERENCE_LENGTH` steps. None gives a small
        problem with masks, whose shape is not a multiple of the tile size.

    Returns:
      The problem.
    """
    for alpha, kernel in support.PROJECTION_KERNELS.items():
        if kernel == config.kernel:
            return _build_projection_case(alpha, config.width, batch_size)
    for alpha, kernel in support.TILED_ATTENTION_KERNELS.items():
        if kernel == config.kernel:
            return _build_tiled_attention_case(alpha, config.width, batch_size)
    return _build_layer_case(config, batch_size)


def _build_projection_case(alpha: float, width: int, batch_size: int | None) -> Case:
    """Build a case for `entmax`. Its gradient is not a kernel, so it is checked but not timed."""
    rng = np.random.default_rng(0)
    if batch_size is None:
        scores, cotangent = rng.standard_normal((2, 67, 3 * width // 4 - 3), np.float32)
        masked_fractions = np.linspace(0, 1, len(scores))[:, None]
        scores[rng.random(scores.shape) < masked_fractions] = -np.inf
    else:
        row_count = batch_size * REFERENCE_LENGTH * support.SCORES_PER_TOKEN // width
        scores, cotangent = rng.standard_normal((2, row_count, width), np.float32)

    def compute_results(
        implementation: Any, _dtype: str, scores: Array, cotangent: Array
    ) -> dict[str, Array]:
        project = functools.partial(entmax, alpha=alpha, implementation=implementation)
        weights, backward = jax.vjp(project, scores)
        if batch_size is not None:
            return {"weights": weights}
        # Scaling by `weights` reduces the effect of a score that rounds across the threshold.
        (gradient,) = backward(cotangent * weights)
        return {"weights": weights, "gradient": gradient}

    return Case(compute_results, (scores, cotangent), "float32", _SCORE_SCALES, tolerance=1e-4)


def _build_tiled_attention_case(alpha: float, dim: int, batch_size: int | None) -> Case:
    """Build a case for the forward and backward passes of `sparse_attention`."""
    options: dict[str, Any]
    if batch_size is None:
        shape = (3, 333, _HEAD_COUNT, dim)
        lengths = np.array([333, 1, 200])
        options = {
            "mask_diagonal": True,
            "query_seq_lengths": lengths,
            "key_value_seq_lengths": lengths,
        }
    else:
        token_count = batch_size * REFERENCE_LENGTH
        length = min(token_count, _MAX_TILED_LENGTH)
        shape = (token_count // length, length, _HEAD_COUNT, dim)
        options = {"is_causal": True}

    def compute_results(implementation: Any, dtype: str, *arrays: Array) -> dict[str, Array]:
        *operands, cotangent = (array.astype(dtype) for array in arrays)
        attend = functools.partial(
            sparse_attention, alpha=alpha, implementation=implementation, **options
        )
        output, backward = jax.vjp(attend, *operands)
        names = ("gradient of query", "gradient of key", "gradient of value")
        return {"output": output, **dict(zip(names, backward(cotangent), strict=True))}

    arrays = np.random.default_rng(0).standard_normal((4, *shape), np.float32).astype(jnp.bfloat16)
    return Case(compute_results, tuple(arrays), "bfloat16", _QUERY_SCALES, tolerance=0.01)


def _build_layer_case(config: KernelConfig, batch_size: int | None) -> Case:
    """Build a case for both passes of a `SparseSelfAttention` or, for the block, `EncoderLayer`."""
    is_block = config.kernel == "block"
    width = config.width if is_block else _HEAD_COUNT * config.width
    shape = (7, 37, width) if batch_size is None else (batch_size, REFERENCE_LENGTH, width)

    def build_module(implementation: Any, dtype: str) -> nn.Module:
        attention = SparseSelfAttention(
            _HEAD_COUNT, lam=-1.0, implementation=implementation, dtype=dtype, fused=True
        )
        if not is_block:
            return attention
        # Softmax attention has no kernel, so only the block kernel is measured.
        hidden_width = dict(support.BLOCK_WIDTHS)[width]
        return EncoderLayer(attention.clone(sparse=False), hidden_width, _DROPOUT_RATE, dtype)

    def get_arguments(is_valid: Any) -> tuple[Any, ...]:
        return (1, is_valid, jax.random.key(0)) if is_block else (is_valid,)

    def compute_results(
        implementation: Any, dtype: str, x: Array, is_valid: Array, params: Any, cotangent: Array
    ) -> dict[str, Array]:
        module = build_module(implementation, dtype)

        def apply_module(params: Any, x: Array) -> Any:
            return module.apply(params, x, *get_arguments(is_valid))

        output, backward = jax.vjp(apply_module, params, x.astype(dtype))
        parameter_gradients, input_gradient = backward(cotangent.astype(output.dtype))
        results = {"output": output, "gradient of the input": input_gradient}
        for path, gradient in jax.tree.leaves_with_path(parameter_gradients["params"]):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            if not name.endswith("key.bias"):  # Its gradient is 0, and so has no relative error.
                results[f"gradient of {name}"] = gradient
        return results

    rng = np.random.default_rng(0)

    def sample_parameter(parameter: jax.ShapeDtypeStruct) -> np.ndarray:
        # Biases of 0 and scales of 1 would hide an exchange of two parameters.
        deviation = len(parameter) ** -0.5 if parameter.ndim > 1 else 0.5
        return deviation * rng.standard_normal(parameter.shape, np.float32)

    x, cotangent = rng.standard_normal((2, *shape), np.float32).astype(jnp.bfloat16)
    sample_count, length, _ = shape
    last_valid_steps = np.arange(sample_count) * 7 % (2 * length)
    is_valid = np.arange(length) <= last_valid_steps[:, None]
    module = build_module(None, "float32")
    parameter_types = jax.eval_shape(module.init, jax.random.key(0), x, *get_arguments(is_valid))
    params = jax.tree.map(sample_parameter, parameter_types)
    inputs = (x, is_valid, params, cotangent)
    return Case(compute_results, inputs, "bfloat16", _TOKEN_SCALES, tolerance=0.01)
