"""Indexing along a short axis without elementwise gathers, which are slow on a TPU."""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

# `select_along` reads the entire axis for each index, so a gather is used for a longer axis.
_MAX_SELECT_LENGTH = 512


def take_along(
    values: Float[Array, "..."], indices: Int[Array, "..."], axis: int
) -> Float[Array, "..."]:
    """Compute `jax.numpy.take_along_axis` for `indices` that are non-negative and in bounds."""

    def gather_along(values: Array, indices: Array) -> Array:
        return jnp.take_along_axis(values, indices, axis, mode="promise_in_bounds")

    if values.shape[axis] > _MAX_SELECT_LENGTH:
        return gather_along(values, indices)
    return lax.platform_dependent(
        values, indices, tpu=functools.partial(select_along, axis=axis), default=gather_along
    )


def select_along(
    values: Float[Array, "..."], indices: Int[Array, "..."], axis: int
) -> Float[Array, "..."]:
    """Compute `take_along` as a one-hot masked sum, which XLA fuses into one reduction."""
    axis %= values.ndim
    candidates = jnp.expand_dims(values, axis)
    candidate_indices = lax.broadcasted_iota(jnp.int32, candidates.shape, axis + 1)
    is_selected = jnp.expand_dims(indices, axis + 1) == candidate_indices
    return jnp.where(is_selected, candidates, 0).sum(axis + 1)
