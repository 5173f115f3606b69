"""The forward pass: the bound kernel and the output kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jaximpute.layers._solvers import simplex, tsallis
from jaximpute.layers.kernels import pipeline, tiles
from jaximpute.layers.kernels.support import TILE
from jaximpute.layers.kernels.tiled.launch import (
    Block,
    Inputs,
    Options,
    PerQuery,
    PerRow,
    Scores,
    Sequences,
    compute_weights,
    launch_blocks,
)
from jaximpute.layers.kernels.tiled.segments import (
    BOUND_TILE,
    IndexList,
    find_nonzero_segments,
    get_segment_size,
    list_true_indices,
)
from jaximpute.layers.kernels.tiles import Ref

# Newton's method stops after a step from weights whose sum was this close to 1. The remaining error
# is far below bfloat16's rounding, and the weights are then normalized.
_TOLERANCE = 2.0**-6
# Replaces an infinite threshold, which would give NaN when subtracted from a masked score of -inf.
_MAX_THRESHOLD = 1e30


class Residuals(NamedTuple):
    """The results of the forward pass that the backward pass needs.

    Attributes:
      thresholds: Each query's threshold, in the units of ``query . key``.
      factors: The factor that normalizes each query's weights, or 0 if its keys are all masked.
      support_means: The mean of the values, weighted by the diagonal term of entmax's Jacobian.
      segment_bits: Bit ``i`` is set if the query may have weight in segment ``i`` of the keys.
    """

    thresholds: PerQuery
    factors: PerQuery
    support_means: Sequences
    segment_bits: Int[Array, "batch heads queries"]


class _Sums(NamedTuple):
    """Each row's sums of its unnormalized weights and of their slopes.

    A slope is the support's indicator at alpha 2, and the weight's square root at alpha 1.5.
    """

    weights: PerRow
    slopes: PerRow


@functools.partial(jax.jit, static_argnums=(1, 2))
def run_forward(
    inputs: Inputs, options: Options, save_residuals: bool
) -> tuple[Sequences, Residuals | None]:
    """Return the attention's output and, if `save_residuals`, the residuals."""
    batch_size, query_count, head_count, _ = inputs.query.shape
    per_query = jax.ShapeDtypeStruct((batch_size, head_count, query_count), jnp.float32)
    bounds, segment_bits = launch_blocks(
        _find_bounds,
        options,
        inputs.key_lengths,
        [inputs.query],
        [inputs.key],
        (),
        [per_query, per_query.update(dtype=jnp.int32)],
        streamed_rows=BOUND_TILE,
    )
    is_padding = jnp.arange(query_count)[None, None] >= inputs.query_lengths[:, None, None]
    bounds = jnp.where(is_padding, _MAX_THRESHOLD, bounds)
    segment_bits = jnp.where(is_padding, 0, segment_bits)
    segments = list_true_indices(find_nonzero_segments(segment_bits, inputs.key.shape[1]))
    output_types: list[Any] = [inputs.query]
    if save_residuals:
        output_types += [per_query, per_query, inputs.query]
    output, *residual_arrays = launch_blocks(
        _compute_output,
        options,
        inputs.key_lengths,
        [inputs.query],
        [inputs.key, inputs.value],
        (segments, bounds),
        output_types,
    )
    if not save_residuals:
        return output, None
    thresholds, factors, support_means = residual_arrays
    return output, Residuals(thresholds, factors, support_means, segment_bits)


def _find_bounds(block: Block, _: Any, bounds_ref: Ref, segment_bits_ref: Ref) -> None:
    """Store a lower bound of each query's threshold, and the key segments that exceed it."""
    options = block.options
    key_end = block.key_length
    if options.is_causal:
        key_end = jnp.minimum(key_end, block.first_row + TILE)
    step_count = lax.div(key_end + (BOUND_TILE - 1), jnp.int32(BOUND_TILE))

    def scan_keys(body: Callable[..., Any], carry: Any) -> Any:
        return pipeline.scan_tiles(
            body, carry, block.streamed, block.stages, step_count, lambda step: step * BOUND_TILE
        )

    def update_maxima(maxima: Scores, first_key: Array, key: Ref) -> Scores:
        return jnp.maximum(maxima, block.compute_scores(first_key, key))

    maxima = scan_keys(update_maxima, tiles.make_constant((TILE, BOUND_TILE), -jnp.inf))
    row_max = jnp.maximum(maxima.max(1), -_MAX_THRESHOLD)
    shifted = (maxima - simplex.broadcast_rows(row_max, maxima, 1)) * options.score_factor
    if options.alpha == 2:
        shifted_threshold = simplex.find_threshold_by_newton(shifted, 1)
    else:
        shifted_threshold = tsallis.find_unit_norm_threshold(shifted, 1)
    threshold = row_max + shifted_threshold / options.score_factor
    # This margin keeps the threshold below `row_max` at any magnitude of the scores.
    threshold -= jnp.abs(row_max) * 2.0**-22
    segment_size = jnp.int32(get_segment_size(block.streamed[0].shape[0]))

    def add_tile(carry: tuple[_Sums, Array], first_key: Array, key: Ref) -> tuple[_Sums, Array]:
        sums, segment_bits = carry
        weights, slopes = compute_weights(block.compute_scores(first_key, key), threshold, options)
        tile_sums = _Sums(weights.sum(1), slopes.sum(1))
        bit = lax.shift_left(jnp.int32(1), lax.div(first_key, segment_size))
        segment_bits = jnp.where(tile_sums.weights <= 0, segment_bits, segment_bits | bit)
        return jax.tree.map(jnp.add, sums, tile_sums), segment_bits

    initial_carry = (_make_zero_sums(), tiles.make_constant((TILE,), 0, jnp.int32))
    sums, segment_bits = scan_keys(add_tile, initial_carry)
    bound, _ = _take_newton_step(threshold, sums, options)
    block.select_rows(bounds_ref)[...] = bound
    block.select_rows(segment_bits_ref)[...] = segment_bits


def _compute_output(
    block: Block, refs: tuple[IndexList, Ref], output_ref: Ref, *residual_refs: Ref
) -> None:
    """Refine the thresholds from their bounds, and store the weighted sums of the values."""
    segments, bounds_ref = refs
    options = block.options
    dtype = output_ref.dtype

    max_step_count = simplex.count_sufficient_steps(block.streamed[0].shape[0], _TOLERANCE)

    def should_continue(carry: tuple[PerRow, Array, Array]) -> Array:
        _, unfinished_row_count, step = carry
        return (unfinished_row_count > 0) & (step < max_step_count)

    def improve_threshold(carry: tuple[PerRow, Array, Array]) -> tuple[PerRow, Array, Array]:
        threshold, _, step = carry

        def add_tile(sums: _Sums, first_key: Array, key: Ref, _value: Ref) -> _Sums:
            scores = block.compute_scores(first_key, key)
            weights, slopes = compute_weights(scores, threshold, options)
            return _Sums(sums.weights + weights.sum(1), sums.slopes + slopes.sum(1))

        sums = block.scan_segments(add_tile, _make_zero_sums(), segments)
        next_threshold, weight_sum = _take_newton_step(threshold, sums, options)
        is_unfinished = (weight_sum > 1 + _TOLERANCE) & (next_threshold > threshold)
        return next_threshold, jnp.where(is_unfinished, 1.0, 0.0).sum(), step + 1

    bound = tiles.load_column_vector(block.select_rows(bounds_ref))
    initial_carry = (bound, jnp.float32(1), jnp.int32(0))
    threshold, _, _ = lax.while_loop(should_continue, improve_threshold, initial_carry)

    def sum_values(*accumulators: Ref) -> _Sums:
        def add_tile(sums: _Sums, first_key: Array, key: Ref, value: Ref) -> _Sums:
            scores = block.compute_scores(first_key, key)
            weights, slopes = compute_weights(scores, threshold, options)
            for accumulator, coefficients in zip(accumulators, (weights, slopes), strict=False):
                plgpu.wgmma(accumulator, coefficients.astype(dtype), value)
            sums = _Sums(sums.weights + weights.sum(1), sums.slopes + slopes.sum(1))
            plgpu.wgmma_wait(0)
            return sums

        return block.scan_segments(add_tile, _make_zero_sums(), segments)

    sums, value_sums = tiles.run_with_accumulators(
        sum_values, block.resident[0].shape, count=2 if residual_refs else 1
    )
    inverse_weight = _invert_positive(sums.weights)
    block.store_rows(output_ref, _scale_rows(value_sums[0], inverse_weight))
    if residual_refs:
        thresholds_ref, factors_ref, support_means_ref = residual_refs
        block.select_rows(thresholds_ref)[...] = threshold
        factor = inverse_weight if options.alpha == 2 else jnp.sqrt(inverse_weight)
        block.select_rows(factors_ref)[...] = factor
        support_mean = _scale_rows(value_sums[1], _invert_positive(sums.slopes))
        block.store_rows(support_means_ref, support_mean)


def _take_newton_step(threshold: PerRow, sums: _Sums, options: Options) -> tuple[PerRow, PerRow]:
    """Return the next threshold, which is never lower, and the sum of the weights at this one."""
    factor = options.score_factor
    if options.alpha == 2:
        weight_sum = sums.weights * factor
        step = simplex.get_newton_step(weight_sum, sums.slopes)
    else:
        weight_sum = sums.weights * factor**2
        step = tsallis.get_unit_norm_step(weight_sum, sums.slopes * factor)
    next_threshold = threshold + jnp.maximum(step, 0) / factor
    # With very large scores, a step of one rounding error could exceed the row maximum.
    is_rounding = next_threshold - threshold < jnp.abs(threshold) * 2.0**-21
    return jnp.where(is_rounding, threshold, next_threshold), weight_sum


def _scale_rows(tile: Array, factors: PerRow) -> Array:
    return tile * simplex.broadcast_rows(factors, tile, 1)


def _invert_positive(value: PerRow) -> PerRow:
    return jnp.where(value <= 0, 0.0, 1 / value)


def _make_zero_sums() -> _Sums:
    return _Sums(tiles.make_constant((TILE,), 0), tiles.make_constant((TILE,), 0))
