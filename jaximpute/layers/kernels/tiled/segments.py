"""The lists of nonzero tiles that the kernels visit.

The keys are divided into at most 32 segments, so that one integer per query records the segments in
which it has any weight, and the size of the lists stays linear in the sequence length.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jaxtyping import Bool, Int

from jaximpute.layers.kernels.support import TILE

MAX_SEGMENTS = 32
# The keys in a tile of the bound kernel, and so the size of the subset that gives the bound.
BOUND_TILE = 128


class IndexList(NamedTuple):
    """The ascending indices of the True entries in each row of an array, and their count."""

    indices: Int[Array, "*rows entries"]
    counts: Int[Array, "*rows"]


def list_true_indices(flags: Bool[Array, "*rows entries"]) -> IndexList:
    """Return the indices of the True `flags` in each row, followed by the others."""
    indices = jnp.argsort(~flags, axis=-1, stable=True).astype(jnp.int32)
    return IndexList(indices, flags.sum(-1, dtype=jnp.int32))


def find_nonzero_segments(
    segment_bits: Int[Array, "batch heads queries"], key_count: int
) -> Bool[Array, "batch heads query_tiles segments"]:
    """Return whether any query of each tile has weight in each segment."""
    by_tile = segment_bits.reshape(*segment_bits.shape[:2], -1, TILE, 1)
    segment_count = key_count // get_segment_size(key_count)
    shifts = jnp.arange(segment_count, dtype=jnp.int32).reshape(1, 1, 1, 1, -1)
    return ((by_tile >> shifts) & 1).any(-2)


def get_segment_size(key_count: int) -> int:
    """Return the number of keys in a segment, which is a multiple of `BOUND_TILE`."""
    return BOUND_TILE * pl.cdiv(key_count, BOUND_TILE * MAX_SEGMENTS)
