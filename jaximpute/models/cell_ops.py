"""Linear operations on CellNet's states, and the initializers of their parameters.

States have the axes (batch, width, variables, time). Mixing along any of the last three is then a
matrix product with no transposition, and a slice of the width is contiguous in memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray

from jaximpute.ops import hash_rng
from jaximpute.ops.dense import DenseWeights
from jaximpute.ops.products import contract_arrays

States = Float[Array, "batch width variables time"]


def create_uniform_initializer(stddev: float) -> nn.initializers.Initializer:
    """Return a zero-mean uniform initializer with the standard deviation `stddev`.

    It compiles in half the time of an initializer that uses `jax.random`.
    """

    def initialize(
        key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None
    ) -> Array:
        centred = hash_rng.sample_uniform(key, tuple(shape)) - 0.5
        return (centred * (stddev * math.sqrt(12))).astype(dtype)

    return initialize


def initialize_lecun_kernel(
    key: PRNGKeyArray, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None
) -> Array:
    """Draw an ``(inputs, outputs)`` kernel with the variance ``1 / inputs``."""
    return create_uniform_initializer(1 / math.sqrt(shape[0]))(key, shape, dtype)


def create_variable_embedding(
    module: nn.Module,
    name: str,
    initializer: nn.initializers.Initializer,
    variable_count: int,
    width: int,
) -> Float[Array, "width variables 1"]:
    """Declare a parameter of `module` with one vector per variable, broadcastable to `States`."""
    embedding = module.param(name, initializer, (variable_count, 1, 1, width))
    return embedding[:, 0].transpose(2, 0, 1)


def apply_dense(weights: DenseWeights, x: States) -> States:
    """Apply the dense layer whose parameters `weights` holds along the width axis of `x`."""
    batch_size, width, variable_count, length = x.shape
    kernel, bias = weights(width)
    flat = _left_multiply(kernel.T.astype(x.dtype), x.reshape(batch_size, width, -1))
    output = flat.reshape(batch_size, -1, variable_count, length)
    if bias is None:
        return output
    return output + bias.astype(x.dtype)[:, None, None]


def mix_time_steps(kernel: Float[Array, "batch time time"], x: States) -> States:
    """Multiply `x` by each window's `kernel` along the time axis."""
    flat = x.reshape(x.shape[0], -1, x.shape[-1])
    return contract_arrays("bns,bts->bnt", flat, kernel).reshape(x.shape)


def mix_variables(factors: Sequence[Float[Array, "outputs inputs"]], x: States) -> States:
    """Multiply `x` by each of `factors` in order, along the variable axis."""
    mixed = x.reshape(-1, *x.shape[2:])
    for factor in factors:
        mixed = _left_multiply(factor, mixed)
    return mixed.reshape(x.shape)


def shift_time(x: States, offset: int) -> States:
    """Shift `x` later in time by `offset` steps, padding with zeros."""
    padding = [(0, 0, 0), (0, 0, 0), (0, 0, 0), (offset, -offset, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _left_multiply(
    matrix: Float[Array, "outputs inputs"], x: Float[Array, "count inputs cells"]
) -> Float[Array, "count outputs cells"]:
    """Return ``matrix @ x`` as a batched product.

    Broadcasting the small `matrix` costs less than the transposition of `x` that XLA would
    otherwise insert.
    """
    matrices = jnp.broadcast_to(matrix, (x.shape[0], *matrix.shape))
    return contract_arrays("boi,bin->bon", matrices, x)
