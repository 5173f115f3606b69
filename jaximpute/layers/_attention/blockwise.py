"""Attention over blocks of queries, with memory that is linear in the sequence length.

Each block attends to a contiguous slice of the keys, which contains every key that its causal or
local mask allows. The slice's width must be static, so consecutive blocks with a similar width
share one `lax.scan`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaximpute.layers._attention import thresholds
from jaximpute.layers._attention.dense import attend_dense, combine_values, compute_scores
from jaximpute.ops.shapes import is_symbolic

if TYPE_CHECKING:
    from jaximpute.layers._attention.dense import AttentionConfig, AttentionInputs, Output
    from jaximpute.layers._attention.visibility import Band, Index

MAX_DENSE_QUERIES = 512
_MIN_WIDTH_STEP_IN_BLOCKS = 4


class BlockConfig(NamedTuple):
    """The division of attention into blocks. It affects only time and memory.

    Attributes:
      size: The number of queries in a block.
      width_count: The maximum number of key widths under a causal mask. With ``n`` widths,
        ``(n + 1) / 2n`` of the scores are computed, and ``n`` copies of the block are compiled.
    """

    size: int
    width_count: int


def get_block_config() -> BlockConfig:
    """Return small blocks that fit a CPU's cache, or fewer that save an accelerator's launches."""
    if jax.default_backend() == "cpu":
        return BlockConfig(size=128, width_count=8)
    return BlockConfig(size=256, width_count=4)


def should_use_blocks(inputs: AttentionInputs) -> bool:
    """Return whether there are enough queries for blocks, and the sequence lengths are static."""
    query_count = inputs.query.shape[-3]
    key_count = inputs.key.shape[-3]
    return (
        not is_symbolic(query_count, key_count)
        and query_count > MAX_DENSE_QUERIES
        and key_count > 0
    )


@functools.partial(jax.jit, static_argnames=("config", "band"))
def attend_blockwise(inputs: AttentionInputs, config: AttentionConfig, band: Band) -> Output:
    """Return the output of `attend_dense`, computed one block of queries at a time."""
    attend = functools.partial(_attend_block, config=config._replace(head_major=True))
    return map_query_blocks(attend, inputs, band)


def map_query_blocks(
    attend: Callable[[AttentionInputs], Output], inputs: AttentionInputs, band: Band
) -> Output:
    """Apply `attend` to each block of `inputs`, and concatenate the outputs.

    The backward pass recomputes the scores, and saves only the thresholds.
    """
    query_count = inputs.query.shape[-3]
    key_count = inputs.key.shape[-3]
    block_size = get_block_config().size
    # The last block overlaps the previous one, so the queries need no padding.
    query_starts = np.arange(0, query_count, block_size, dtype=np.int32)
    query_starts = np.minimum(query_starts, query_count - block_size)
    widths = compute_key_widths(query_starts, key_count, band)
    policy = jax.checkpoint_policies.save_only_these_names(thresholds.CHECKPOINT_NAME)
    checkpoint = functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)

    def attend_group(group_starts: np.ndarray, width: int) -> Array:
        # Slicing before the scan shrinks the arrays in which it accumulates the gradients.
        first_query = int(group_starts[0])
        group_query_count = int(group_starts[-1]) + block_size - first_query
        group_key_count = width if inputs.visibility.min_diagonal is None else key_count
        group = _slice_inputs(inputs, first_query, group_query_count, group_key_count)

        def attend_block(query_start: Array) -> Output:
            return attend(_slice_inputs(group, query_start, block_size, width))

        # Each reverse-mode derivative removes one checkpoint, so a second derivative needs two.
        return lax.map(checkpoint(checkpoint(attend_block)), group_starts - first_query)

    group_outputs = []
    for width, block_indices in itertools.groupby(range(len(widths)), key=widths.__getitem__):
        group_outputs.append(attend_group(query_starts[list(block_indices)], width))
    blocks = jnp.moveaxis(jnp.concatenate(group_outputs), 0, -4)
    output = blocks.reshape(*blocks.shape[:-4], len(widths) * block_size, *blocks.shape[-2:])

    overlap = -query_count % block_size
    if overlap == 0:
        return output
    leading_blocks = output[..., :-block_size, :, :]
    last_block = output[..., overlap - block_size :, :, :]
    return jnp.concatenate([leading_blocks, last_block], axis=-3)


def compute_key_widths(query_starts: np.ndarray, key_count: int, band: Band) -> list[int]:
    """Return the number of keys to slice for each block, rounded up to a few distinct values."""
    block_size, width_count = get_block_config()
    if band.offset is not None:
        positions = query_starts.astype(np.int64) + band.offset
        key_starts = np.zeros_like(positions)
        key_ends = np.full_like(positions, key_count)
        if band.left is not None:
            key_starts = np.maximum(positions - band.left, 0)
        if band.right is not None:
            key_ends = np.minimum(positions + block_size + band.right, key_count)
        widths = key_ends - key_starts
    elif band.left is not None and band.right is not None:
        widths = np.full(len(query_starts), block_size + band.left + band.right)
    else:
        return [key_count] * len(query_starts)
    widths = np.clip(widths, 1, key_count)
    step_in_blocks = math.ceil(key_count / (block_size * width_count))
    width_step = block_size * max(step_in_blocks, _MIN_WIDTH_STEP_IN_BLOCKS)
    rounded_widths = widths + -widths % width_step
    return np.minimum(rounded_widths, widths.max()).tolist()


def _slice_inputs(
    inputs: AttentionInputs, query_start: Index, query_count: int, width: int
) -> AttentionInputs:
    """Slice `query_count` queries from `query_start`, and `width` keys from the first unmasked."""
    key_start: Index = 0
    if inputs.visibility.min_diagonal is not None:
        max_key_start = inputs.key.shape[-3] - width
        key_start = jnp.clip(query_start + inputs.visibility.min_diagonal, 0, max_key_start)

    def slice_like_scores(array: Array) -> Array:
        query_slice = _slice_axis(array, query_start, query_count, -2)
        return _slice_axis(query_slice, key_start, width, -1)

    block = inputs.map_score_arrays(slice_like_scores)
    return block._replace(
        query=_slice_axis(inputs.query, query_start, query_count, -3),
        key=_slice_axis(inputs.key, key_start, width, -3),
        value=_slice_axis(inputs.value, key_start, width, -3),
        visibility=block.visibility.shift_diagonals(query_start - key_start),
    )


def _slice_axis(array: Array, start: Index, size: int, axis: int) -> Array:
    """Slice `array` along `axis`, unless that axis is broadcast or has `size` elements already."""
    if array.shape[axis] in (1, size):
        return array
    return lax.dynamic_slice_in_dim(array, start, size, array.ndim + axis)


def _attend_block(block: AttentionInputs, config: AttentionConfig) -> Output:
    """Attend with one block of queries, checkpointing its thresholds if the solver has any."""
    if not config.sparse or config.implementation not in (None, "newton"):
        output, _ = attend_dense(block, config)
        return output
    scores = compute_scores(block, config)
    mask = block.visibility.build_mask(scores.shape)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    alpha: Any = block.alpha if config.alpha is None else config.alpha
    return combine_values(thresholds.compute_weights(scores, alpha), block, config)
