"""A counter-based random number generator for dropout and training masks.

Each number takes a few integer operations, which XLA fuses into their consumer. Threefry instead
writes its bits to memory and, on a CPU, compiles a loop for every call. The statistical quality is
sufficient for masks, but not for Monte Carlo estimates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, PRNGKeyArray, UInt32

Seed = tuple[UInt32[Array, ""], UInt32[Array, ""]]

# 2**32 divided by the golden ratio, and a prime close to it.
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_GOLDEN_RATIO_PRIME = np.uint32(0x9E3779B1)


def sample_uniform(
    key: PRNGKeyArray, shape: tuple[int, ...] = (), stream: int | Array = 0
) -> Float[Array, "*shape"]:
    """Sample float32 values uniformly from [0, 1).

    Args:
      key: A JAX random key.
      shape: The shape of the result.
      stream: The streams of one key are independent, so keys need not be split.

    Returns:
      The samples.
    """
    flat_indices = _make_flat_indices(shape)
    seed = derive_seed(jax.random.key_data(key), stream)
    # A float32 significand holds the top 24 bits exactly.
    top_bits = _hash_indices(flat_indices, seed) >> 8
    return top_bits.astype(jnp.float32) * 2.0**-24


def apply_dropout(
    key: PRNGKeyArray | None, x: Float[Array, "*shape"], rate: float, stream: int | Array = 0
) -> Float[Array, "*shape"]:
    """Zero each element of `x` with probability `rate`, and divide the others by ``1 - rate``.

    Args:
      key: A JAX random key. None disables dropout.
      x: The input.
      rate: The dropout probability.
      stream: As in `sample_uniform`.

    Returns:
      An array with the shape and the expected value of `x`.
    """
    if key is None or rate == 0:
        return x
    flat_indices = _make_flat_indices(x.shape)
    seed = derive_seed(jax.random.key_data(key), stream)
    return apply_indexed_dropout(x, flat_indices, seed, rate)


def apply_indexed_dropout(
    x: Float[Array, "*shape"], flat_indices: UInt32[Array, "*shape"], seed: Seed, rate: float
) -> Float[Array, "*shape"]:
    """Apply dropout to `x`, which is the slice of a larger array at `flat_indices`."""
    if rate >= 1:
        return jnp.zeros_like(x)
    keep_mask = _hash_indices(flat_indices, seed) >= np.uint32(rate * 2**32)
    return jnp.where(keep_mask, x * (1 / (1 - rate)), 0)


def derive_seed(key_data: Sequence[Array] | UInt32[Array, "words"], stream: int | Array) -> Seed:
    """Hash `stream` with the first and last words of `key_data`."""
    first_word = key_data[0]
    stream_hash = _mix_bits(jnp.asarray(stream).astype(jnp.uint32) + _GOLDEN_RATIO)
    first_hash = _mix_bits(first_word ^ stream_hash)
    return first_hash, _mix_bits(key_data[-1] + first_hash)


def _make_flat_indices(shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    return lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)


def _hash_indices(flat_indices: UInt32[Array, "*shape"], seed: Seed) -> UInt32[Array, "*shape"]:
    return _mix_bits((flat_indices ^ seed[0]) * _GOLDEN_RATIO_PRIME + seed[1])


def _mix_bits(x: Array) -> Array:
    """Apply MurmurHash3's finalizer: an input bit flips each output bit with probability 1/2."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
