"""The backward pass: one kernel for the queries' gradient, and one for the keys' and values'."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaximpute.layers._solvers import simplex
from jaximpute.layers.kernels import pipeline, tiles
from jaximpute.layers.kernels.support import TILE
from jaximpute.layers.kernels.tiled.forward import Residuals
from jaximpute.layers.kernels.tiled.launch import (
    Block,
    Inputs,
    Options,
    Sequences,
    compute_weights,
    convert_excess,
    launch_blocks,
)
from jaximpute.layers.kernels.tiled.segments import (
    IndexList,
    find_nonzero_segments,
    get_segment_size,
    list_true_indices,
)
from jaximpute.layers.kernels.tiles import Ref


@functools.partial(jax.jit, static_argnums=3)
def run_backward(
    inputs: Inputs, residuals: Residuals, cotangent: Sequences, options: Options
) -> tuple[Sequences, Sequences, Sequences]:
    """Return the gradients of the query, the key and the value."""
    products = cotangent.astype(jnp.float32) * residuals.support_means.astype(jnp.float32)
    statistics = (residuals.thresholds, residuals.factors, products.sum(-1).swapaxes(1, 2))
    is_nonzero = find_nonzero_segments(residuals.segment_bits, inputs.key.shape[1])
    query_side = [inputs.query, cotangent]
    key_side = [inputs.key, inputs.value]
    segments = list_true_indices(is_nonzero)
    (query_gradient,) = launch_blocks(
        _compute_query_gradient,
        options,
        inputs.key_lengths,
        query_side,
        key_side,
        (segments, statistics),
        query_side[:1],
    )
    query_tiles = list_true_indices(is_nonzero.swapaxes(2, 3))
    key_gradient, value_gradient = launch_blocks(
        _compute_key_gradients,
        options,
        inputs.key_lengths,
        key_side,
        query_side,
        (query_tiles, statistics),
        key_side,
        is_reversed=False,
    )
    return query_gradient, key_gradient, value_gradient


def _compute_query_gradient(block: Block, refs: tuple[IndexList, Any], gradient_ref: Ref) -> None:
    """Sum the gradient of 64 queries over the key segments in which they have weight."""
    segments, statistic_refs = refs
    _, cotangent = block.resident
    threshold, factor, mean = (
        tiles.load_column_vector(block.select_rows(ref)) for ref in statistic_refs
    )

    def sum_keys(accumulator: Ref) -> None:
        def add_tile(_carry: None, first_key: Array, key: Ref, value: Ref) -> None:
            scores = block.compute_scores(first_key, key)
            _, slopes = compute_weights(scores, threshold, block.options)
            weight_cotangents = tiles.matmul(cotangent, value.T)
            centred_cotangents = weight_cotangents - simplex.broadcast_rows(mean, slopes, 1)
            score_cotangents = slopes * centred_cotangents
            plgpu.wgmma(accumulator, score_cotangents.astype(key.dtype), key)
            plgpu.wgmma_wait(0)

        block.scan_segments(add_tile, None, segments)

    _, (gradient,) = tiles.run_with_accumulators(sum_keys, cotangent.shape, count=1)
    if block.options.alpha != 2:
        gradient *= simplex.broadcast_rows(factor, gradient, 1)
    block.store_rows(gradient_ref, gradient * block.options.scale)


def _compute_key_gradients(
    block: Block, refs: tuple[IndexList, Any], key_ref: Ref, value_ref: Ref
) -> None:
    """Sum the gradients of 64 keys and values. Its tiles are transposed: their rows are keys."""
    query_tiles, statistic_refs = refs
    _, value = block.resident
    segment_size = jnp.int32(get_segment_size(key_ref.shape[1]))
    row_index = (*block.head_index, lax.div(block.first_row, segment_size))

    def sum_queries(key_accumulator: Ref, value_accumulator: Ref) -> None:
        def add_tile(_carry: None, first_query: Array, query: Ref, cotangent: Ref) -> None:
            threshold, factor, mean = (
                tiles.load_row_vector(block.select_rows(ref, first_query)) for ref in statistic_refs
            )
            scores = block.compute_scores(first_query, query, query_axis=1)
            excess = jnp.maximum(scores - threshold, 0) * factor
            weights, slopes = convert_excess(excess, block.options)
            plgpu.wgmma(value_accumulator, weights.astype(query.dtype), cotangent)
            score_cotangents = slopes * (tiles.matmul(value, cotangent.T) - mean)
            plgpu.wgmma(key_accumulator, score_cotangents.astype(query.dtype), query)
            plgpu.wgmma_wait(0)

        def get_first_query(step: Array) -> Array:
            return query_tiles.indices[*row_index, step] * TILE

        step_count = query_tiles.counts[row_index]
        pipeline.scan_tiles(
            add_tile, None, block.streamed, block.stages, step_count, get_first_query
        )

    _, (key_gradient, value_gradient) = tiles.run_with_accumulators(
        sum_queries, value.shape, count=2
    )
    block.store_rows(key_ref, key_gradient * block.options.scale)
    block.store_rows(value_ref, value_gradient)
