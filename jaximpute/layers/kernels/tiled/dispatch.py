"""Conversion of the arguments of `sparse_attention` to those of the tiled kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaximpute.layers.kernels.derivatives import attach_reference_derivatives
from jaximpute.layers.kernels.tiled import backward, forward
from jaximpute.layers.kernels.tiled.launch import Inputs, Options, pad_inputs
from jaximpute.ops.varying_axes import keep_varying


def apply_tiled_attention(
    query: Float[Array, "*batch queries heads dim"],
    key: Float[Array, "*batch keys key_heads dim"],
    value: Float[Array, "*batch keys key_heads dim"],
    query_lengths: Int[Array, "*#batch"] | None,
    key_lengths: Int[Array, "*#batch"] | None,
    options: Options,
    attend_with_xla: Callable[..., Array],
) -> Float[Array, "*batch queries heads dim"]:
    """Compute attention with the tiled kernels.

    Args:
      query: As in `sparse_attention`, in bfloat16. Its padding must be finite.
      key: As in `sparse_attention`, in bfloat16. Its padding must be finite.
      value: As in `sparse_attention`, in bfloat16. Its padding must be finite.
      query_lengths: The number of queries in each sequence. None means that there is no padding.
      key_lengths: The number of keys in each sequence. None means that there is no padding.
      options: The static options.
      attend_with_xla: Computes the same output from the first five arguments, for forward-mode and
        higher derivatives.

    Returns:
      The output, with the shape of `query`.
    """
    *batch_shape, query_count, head_count, _ = query.shape
    key_count = key.shape[-3]

    def flatten_batch(array: Array) -> Array:
        # The transpose of this repetition sums the gradients of a group of heads.
        repeated = jnp.repeat(array, head_count // array.shape[-2], axis=-2)
        return keep_varying(repeated.reshape(math.prod(batch_shape), *repeated.shape[-3:]), query)

    def flatten_lengths(lengths: Array | None, count: int) -> Array:
        clipped = jnp.clip(count if lengths is None else lengths, 0, count).astype(jnp.int32)
        return jnp.broadcast_to(clipped, batch_shape).ravel()

    def run_forward(
        arrays: Sequence[Array], lengths: Any, save_residuals: bool
    ) -> tuple[Array, Any]:
        inputs = pad_inputs(Inputs(*arrays, *lengths))
        output, residuals = forward.run_forward(inputs, options, save_residuals)
        return output[:, :query_count], residuals

    def run_backward(
        arrays: Sequence[Array], lengths: Any, residuals: Any, cotangent: Array
    ) -> list[Array]:
        inputs = pad_inputs(Inputs(*arrays, *lengths))
        padding = ((0, 0), (0, inputs.query.shape[1] - query_count), (0, 0), (0, 0))
        gradients = backward.run_backward(inputs, residuals, jnp.pad(cotangent, padding), options)
        return [
            gradient[:, : array.shape[1]] for gradient, array in zip(gradients, arrays, strict=True)
        ]

    attend = attach_reference_derivatives(
        lambda arrays, lengths: attend_with_xla(*arrays, *lengths), run_forward, run_backward
    )
    arrays = [flatten_batch(array) for array in (query, key, value)]
    lengths = (flatten_lengths(query_lengths, query_count), flatten_lengths(key_lengths, key_count))
    return attend(arrays, lengths).reshape(query.shape)
