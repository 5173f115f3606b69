"""The inputs, the options and the launch of the tiled kernels, and the scores of a tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int

from jaximpute.layers._solvers import simplex
from jaximpute.layers.kernels import pipeline, tiles
from jaximpute.layers.kernels.support import KERNEL_PREFIX, TILE, TILED_ATTENTION_KERNELS
from jaximpute.layers.kernels.tiled.segments import IndexList, get_segment_size
from jaximpute.layers.kernels.tiles import Ref
from jaximpute.ops.varying_axes import keep_varying

type Sequences = Float[Array, "batch time heads dim"]
type PerQuery = Float[Array, "batch heads queries"]
type Scores = Float[Array, "tile columns"]
type PerRow = Float[Array, "tile"]


class Options(NamedTuple):
    """The static options of ``entmax(scale Q K^T, alpha) V``.

    `scale` must be positive, and `alpha` must be 2 or 1.5.
    """

    alpha: float
    scale: float
    is_causal: bool
    mask_diagonal: bool

    @property
    def score_factor(self) -> float:
        """The factor that converts ``query . key`` to the scale of entmax's threshold."""
        return self.scale * (self.alpha - 1)


class Inputs(NamedTuple):
    """The kernels' inputs, after `pad_inputs`."""

    query: Sequences
    key: Sequences
    value: Sequences
    query_lengths: Int[Array, "batch"]
    key_lengths: Int[Array, "batch"]


def pad_inputs(inputs: Inputs) -> Inputs:
    """Pad the queries to full tiles, and the keys and values to full segments."""

    def pad_time(array: Sequences, multiple: int) -> Sequences:
        return jnp.pad(array, ((0, 0), (0, -array.shape[1] % multiple), (0, 0), (0, 0)))

    segment_size = get_segment_size(inputs.key.shape[1])
    return inputs._replace(
        query=pad_time(inputs.query, TILE),
        key=pad_time(inputs.key, segment_size),
        value=pad_time(inputs.value, segment_size),
    )


class Block(NamedTuple):
    """The 64 rows of one head that one warpgroup computes.

    Attributes:
      head_index: The indices of the sequence and of the head.
      first_row: The index of the first of its rows.
      resident: Its rows of each resident array, in shared memory.
      streamed: The head's entire sequence of each streamed array, in global memory.
      stages: The scratch memory of `pipeline.scan_tiles`.
    """

    options: Options
    head_index: tuple[Array, Array]
    first_row: Int[Array, ""]
    key_length: Int[Array, ""]
    resident: list[Ref]
    streamed: list[Ref]
    stages: Any

    def select_rows(self, per_query_ref: Ref, first_row: Array | None = None) -> Ref:
        """Return 64 entries of this head from `first_row`, which defaults to the block's own."""
        start = self.first_row if first_row is None else first_row
        return per_query_ref.at[*self.head_index, pl.ds(start, TILE)]

    def store_rows(self, sequences_ref: Ref, value: Float[Array, "tile dim"]) -> None:
        """Write `value` to this block's rows. This overwrites the first resident buffer."""
        sequence, head = self.head_index
        buffer = self.resident[0]
        buffer[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(
            buffer, sequences_ref.at[sequence, pl.ds(self.first_row, TILE), head]
        )
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def scan_segments[Carry](
        self, body: Callable[..., Carry], carry: Carry, segments: IndexList
    ) -> Carry:
        """Run `body` on each tile of keys in the segments where these queries have weight."""
        row_index = (*self.head_index, lax.div(self.first_row, jnp.int32(TILE)))
        segment_size = get_segment_size(self.streamed[0].shape[0])
        tiles_per_segment = jnp.int32(segment_size // TILE)

        def get_first_key(step: Array) -> Array:
            segment = segments.indices[*row_index, lax.div(step, tiles_per_segment)]
            return segment * segment_size + lax.rem(step, tiles_per_segment) * TILE

        step_count = segments.counts[row_index] * tiles_per_segment
        return pipeline.scan_tiles(
            body, carry, self.streamed, self.stages, step_count, get_first_key
        )

    def compute_scores(
        self, first_column: Array, streamed_tile: Ref, query_axis: int = 0
    ) -> Scores:
        """Return the scores of the first resident array and `streamed_tile`, or -inf if masked.

        `query_axis` is 0 if the resident rows are queries, and 1 if they are keys.
        """
        scores = tiles.matmul(self.resident[0], streamed_tile.T)
        starts = (self.first_row, first_column)
        key_axis = 1 - query_axis
        key_end = starts[key_axis] + scores.shape[key_axis]
        query_end = starts[query_axis] + scores.shape[query_axis]

        def apply_mask() -> Scores:
            indices = tiles.make_indices(scores.shape)
            query_index = starts[query_axis] + indices[query_axis]
            key_index = starts[key_axis] + indices[key_axis]
            is_allowed = key_index < self.key_length
            if self.options.is_causal:
                is_allowed &= key_index <= query_index
            if self.options.mask_diagonal:
                is_allowed &= key_index != query_index
            return jnp.where(is_allowed, scores, -jnp.inf)

        needs_mask = key_end > self.key_length
        if self.options.is_causal:
            needs_mask |= key_end > starts[query_axis]
        elif self.options.mask_diagonal:
            needs_mask |= (key_end > starts[query_axis]) & (query_end > starts[key_axis])
        return lax.cond(needs_mask, apply_mask, lambda: scores)


def launch_blocks(
    body: Callable[..., None],
    options: Options,
    key_lengths: Int[Array, "batch"],
    resident: list[Sequences],
    streamed: list[Sequences],
    extra_inputs: Any,
    output_types: list[Any],
    *,
    streamed_rows: int = TILE,
    is_reversed: bool = True,
) -> list[Array]:
    """Run ``body(block, extra_input_refs, *output_refs)`` for each 64 rows of each head.

    Args:
      body: Writes the block's part of the outputs. Its name is appended to the kernel's.
      options: The static options.
      key_lengths: The number of keys in each sequence.
      resident: The arrays whose rows are divided among the blocks.
      streamed: The arrays that each block reads tile by tile.
      extra_inputs: A pytree of other arrays, which stay in global memory.
      output_types: The shapes and dtypes of the outputs.
      streamed_rows: The row count of a tile of the `streamed` arrays.
      is_reversed: Start with the last rows, since under a causal mask the last queries are slowest.

    Returns:
      The outputs.
    """
    batch_size, row_count, head_count, dim = resident[0].shape
    dtype = resident[0].dtype
    tile_count = row_count // TILE
    arguments, argument_tree = jax.tree.flatten((key_lengths, resident, streamed, extra_inputs))

    def kernel(*refs: Ref, buffers: list[Ref], barrier: Ref, stages: Any) -> None:
        lengths_ref, resident_refs, streamed_refs, extra_refs = jax.tree.unflatten(
            argument_tree, refs[: len(arguments)]
        )
        # Only the first axis of a grid can be long. A head's tiles are adjacent along it, so that
        # they share the L2 cache.
        flat_head = lax.div(lax.axis_index("block"), jnp.int32(tile_count))
        tile_index = lax.rem(lax.axis_index("block"), jnp.int32(tile_count))
        if is_reversed:
            tile_index = tile_count - 1 - tile_index
        sequence = lax.div(flat_head, jnp.int32(head_count))
        head = lax.rem(flat_head, jnp.int32(head_count))
        first_row = tile_index * TILE
        for ref, buffer in zip(resident_refs, buffers, strict=True):
            plgpu.copy_gmem_to_smem(ref.at[sequence, pl.ds(first_row, TILE), head], buffer, barrier)
        sources = [ref.at[sequence, :, head] for ref in streamed_refs]
        block = Block(
            options, (sequence, head), first_row, lengths_ref[sequence], buffers, sources, stages
        )
        plgpu.barrier_wait(barrier)
        body(block, extra_refs, *refs[len(arguments) :])

    buffer_type = tiles.allocate_shared((TILE, dim), dtype, min(dim, tiles.MAX_SWIZZLE_COLUMNS))
    results = plgpu.kernel(
        kernel,
        out_type=tiles.describe_arrays(output_types),
        scratch_types={
            "buffers": [buffer_type] * len(resident),
            "barrier": plgpu.Barrier(num_arrivals=len(resident)),
            "stages": pipeline.allocate_pipeline(len(streamed), streamed_rows, dim, dtype),
        },
        grid=(batch_size * head_count * tile_count,),
        grid_names=("block",),
        kernel_name=f"{KERNEL_PREFIX}{TILED_ATTENTION_KERNELS[options.alpha]}{body.__name__}",
    )(*arguments)
    return [keep_varying(result, resident[0]) for result in results]


def compute_weights(scores: Scores, threshold: PerRow, options: Options) -> tuple[Scores, Scores]:
    """Return the unnormalized weights and their slopes."""
    return convert_excess(simplex.compute_excess(scores, threshold, 1), options)


def convert_excess(excess: Scores, options: Options) -> tuple[Scores, Scores]:
    """Return the weights and their slopes, from each score's `excess` over the threshold."""
    if options.alpha == 2:
        return excess, jnp.where(excess > 0, 1.0, 0.0).astype(excess.dtype)
    return excess * excess, excess
