"""Kernels for sparse self-attention over at most 64 steps, from the tokens to the weighted values.

A warpgroup computes one head of one sample, and never writes its queries, keys, values or scores to
global memory. The backward pass recomputes them, which costs less than storing them. The custom VJP
has no forward-mode or second derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Bool, Float

from jaximpute.layers._solvers import simplex
from jaximpute.layers.kernels import tiles
from jaximpute.layers.kernels.support import KERNEL_PREFIX, TILE
from jaximpute.layers.kernels.tiles import Ref
from jaximpute.layers.kernels.weight_gradients import compute_weight_gradients
from jaximpute.ops.varying_axes import keep_varying

type Tokens = Float[Array, "batch time width"]
# The kernel and the bias of the query, of the key and of the value.
type Projections = Sequence[tuple[Float[Array, "width width"], Float[Array, "width"]]]

# Shared memory is filled eight rows at a time.
_ROW_MULTIPLE = 8


class Options(NamedTuple):
    """The static options. A head's scores are ``scale Q K^T``."""

    heads: int
    scale: float
    mask_diagonal: bool


class _Inputs(NamedTuple):
    """The inputs of both kernels.

    Attributes:
      x: The tokens, padded to a multiple of `_ROW_MULTIPLE` steps.
      weights: Each projection's kernel, followed by `_ROW_MULTIPLE` copies of its bias.
      is_valid: 1 at the valid keys, and 0 at padding.
    """

    x: Tokens
    weights: Float[Array, "3 width+8 width"]
    is_valid: Float[Array, "batch tile"]


def apply_fused_attention(
    x: Tokens, projections: Projections, is_valid: Bool[Array, "batch time"], options: Options
) -> Tokens:
    """Return each head's ``sparsemax(scale Q K^T) V`` over the valid keys.

    Args:
      x: The tokens, which must be bfloat16 and finite.
      projections: The kernel and the bias of the query, of the key and of the value.
      is_valid: False at padding.
      options: The static options.

    Returns:
      The outputs of the heads, concatenated along the last axis.
    """
    length = x.shape[1]
    padded = jnp.pad(x, ((0, 0), (0, -length % _ROW_MULTIPLE), (0, 0)))
    key_mask = jnp.pad(is_valid, ((0, 0), (0, TILE - length))).astype(jnp.float32)
    projections = jax.tree.map(
        lambda array: keep_varying(array.astype(jnp.float32), x), list(projections)
    )
    return _attend(padded, projections, key_mask, options)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _attend(x: Tokens, projections: Projections, key_mask: Array, options: Options) -> Tokens:
    output, _ = _run_forward(x, projections, key_mask, options)
    return output


def _run_forward(
    x: Tokens, projections: Projections, key_mask: Array, options: Options
) -> tuple[Tokens, Any]:
    """Launch the forward kernel. The residuals are its inputs and each row's threshold."""

    def compute_head(head: _Head, output_ref: Ref, thresholds_ref: Ref) -> None:
        threshold = simplex.find_threshold_by_newton(head.shifted_scores, 1)
        thresholds_ref[head.sample, head.head_index] = threshold
        weights = simplex.compute_excess(head.shifted_scores, threshold, 1)
        _, _, value = head.operands
        head.store(output_ref, [tiles.matmul(weights.astype(x.dtype), value)])

    # With one operand for all six arrays, XLA converts every layer's weights in a single launch.
    width = x.shape[-1]
    row_blocks = []
    for kernel, bias in projections:
        row_blocks += [kernel, jnp.broadcast_to(bias, (_ROW_MULTIPLE, width))]
    packed_weights = jnp.concatenate(row_blocks).astype(x.dtype).reshape(3, -1, width)
    inputs = _Inputs(x, packed_weights, key_mask)
    thresholds_type = jax.ShapeDtypeStruct((len(x), options.heads, TILE), jnp.float32)
    output, thresholds = _launch(compute_head, inputs, options, [x, thresholds_type])
    return output, (inputs, thresholds)


def _run_backward(
    options: Options, residuals: Any, cotangent: Tokens
) -> tuple[Tokens, Projections, None]:
    """Return the cotangents of the tokens and of the projections."""
    inputs, thresholds = residuals
    batch_size, length, width = inputs.x.shape
    dtype = inputs.x.dtype

    def compute_head(head: _Head, thresholds_ref: Ref, cotangents_ref: Ref) -> None:
        query, key, value, output_cotangent = head.operands
        threshold = tiles.load_column_vector(thresholds_ref.at[head.sample, head.head_index])
        weights = simplex.compute_excess(head.shifted_scores, threshold, 1)
        weight_cotangent = tiles.matmul(output_cotangent, value.T)
        centred_cotangent = simplex.centre_on_support(weight_cotangent, weights, 1)
        score_cotangent = (options.scale * centred_cotangent).astype(dtype)
        # Only shared memory can be read transposed.
        shared_score_cotangent, shared_weights = head.square_buffers
        shared_score_cotangent[...] = score_cotangent
        shared_weights[...] = weights.astype(dtype)
        plgpu.commit_smem()
        query_cotangent = tiles.matmul(score_cotangent, key)
        key_cotangent = tiles.matmul(shared_score_cotangent.T, query)
        value_cotangent = tiles.matmul(shared_weights.T, output_cotangent)
        head.store(cotangents_ref, [query_cotangent, key_cotangent, value_cotangent])

    cotangents_type = jax.ShapeDtypeStruct((batch_size, length, 3 * width), dtype)
    (cotangents,) = _launch(compute_head, inputs, options, [cotangents_type], cotangent, thresholds)
    cotangents = cotangents.reshape(-1, 3 * width)
    input_cotangent = jnp.einsum(
        "tpo,pio->ti", cotangents.reshape(-1, 3, width), inputs.weights[:, :width]
    )
    (gradient,) = compute_weight_gradients(
        [(inputs.x.reshape(-1, width), cotangents)], with_bias=True, name="attention_weights"
    )
    projection_gradients = [(part[:width], part[width]) for part in jnp.split(gradient, 3, axis=1)]
    return input_cotangent.reshape(inputs.x.shape), projection_gradients, None


_attend.defvjp(_run_forward, _run_backward)


class _Head(NamedTuple):
    """The state of one warpgroup, which computes one head of one sample.

    Attributes:
      operands: The queries, keys and values, and in the backward pass the output's cotangent.
      square_buffers: Shared memory for the tiles that the backward pass reads transposed.
      shifted_scores: The masked scores, minus the maximum of each row.
    """

    sample: Array
    head_index: Array
    head_count: int
    length: int
    operands: list[Ref]
    square_buffers: list[Ref]
    shifted_scores: Float[Array, "tile tile"]

    def store(self, target: Ref, results: list[Array]) -> None:
        """Write this head's columns of each of the arrays that are concatenated in `target`."""
        # The operands are no longer needed, so they stage the results.
        buffers = self.operands[: len(results)]
        for buffer, result in zip(buffers, results, strict=True):
            buffer[...] = result.astype(buffer.dtype)
        plgpu.commit_smem()
        for part, buffer in enumerate(buffers):
            dim = buffer.shape[1]
            columns = pl.ds((part * self.head_count + self.head_index) * dim, dim)
            plgpu.copy_smem_to_gmem(
                buffer.at[pl.ds(0, self.length)], target.at[self.sample, :, columns]
            )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _launch(
    body: Callable[..., None],
    inputs: _Inputs,
    options: Options,
    output_types: list[Any],
    cotangent: Tokens | None = None,
    thresholds: Array | None = None,
) -> list[Array]:
    """Compute each head's scores, and run ``body(head, *refs)``.

    The refs are those of `thresholds`, in the backward pass, and then those of the outputs. Passing
    a `cotangent` selects the backward pass.
    """
    batch_size, length, width = inputs.x.shape
    dtype = inputs.x.dtype
    dim = width // options.heads
    is_backward = cotangent is not None

    def kernel(x_ref: Ref, weights_ref: Ref, valid_ref: Ref, *refs: Ref) -> None:
        *body_refs, tokens, matrices, operands, square_buffers, barrier = refs
        # Only the first axis of a grid can be long, so it indexes both samples and heads.
        sample = lax.div(lax.axis_index("head"), options.heads)
        head_index = lax.rem(lax.axis_index("head"), options.heads)
        columns = pl.ds(head_index * dim, dim)
        steps = pl.ds(0, length)
        if length < TILE:
            # The rows after `length` are uninitialized, and a zero weight times NaN is NaN.
            for tile in (tokens, *operands[3:]):
                tile[...] = tiles.make_constant(tile.shape, 0, dtype)
            plgpu.commit_smem()
        plgpu.copy_gmem_to_smem(x_ref.at[sample], tokens.at[steps], barrier)
        for part, matrix in enumerate(matrices):
            plgpu.copy_gmem_to_smem(weights_ref.at[part, pl.ds(0, width), columns], matrix, barrier)
        if is_backward:
            cotangent_ref, *body_refs = body_refs
            plgpu.copy_gmem_to_smem(
                cotangent_ref.at[sample, :, columns], operands[3].at[steps], barrier
            )
        biases = [tiles.load_row_vector(weights_ref.at[part, width, columns]) for part in range(3)]
        is_allowed = tiles.load_row_vector(valid_ref.at[sample]) > 0
        if options.mask_diagonal:
            row, column = tiles.make_indices((TILE, TILE))
            is_allowed &= row != column
        plgpu.barrier_wait(barrier)
        for operand, matrix, bias in zip(operands, matrices, biases, strict=False):
            operand[...] = (tiles.matmul(tokens, matrix) + bias).astype(dtype)
        plgpu.commit_smem()
        scores = options.scale * tiles.matmul(operands[0], operands[1].T)
        scores = jnp.where(is_allowed, scores, -jnp.inf)
        head = _Head(
            sample,
            head_index,
            options.heads,
            length,
            operands,
            square_buffers,
            simplex.subtract_max(scores, 1),
        )
        body(head, *body_refs)

    direction = "backward" if is_backward else "forward"
    backward_inputs = (cotangent, thresholds) if is_backward else ()
    results = plgpu.kernel(
        kernel,
        out_type=tiles.describe_arrays(output_types),
        scratch_types=[
            tiles.allocate_shared((TILE, width), dtype, dim),
            [tiles.allocate_shared((width, dim), dtype, dim)] * 3,
            [tiles.allocate_shared((TILE, dim), dtype, dim)] * (4 if is_backward else 3),
            [tiles.allocate_shared((TILE, TILE), dtype, dim)] * (2 if is_backward else 0),
            plgpu.Barrier(num_arrivals=5 if is_backward else 4),
        ],
        grid=(batch_size * options.heads,),
        grid_names=("head",),
        kernel_name=f"{KERNEL_PREFIX}attention_{direction}",
    )(*inputs, *backward_inputs)
    return [keep_varying(result, inputs.x) for result in results]
