"""A software pipeline that prefetches tiles from global memory into shared memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int

from jaximpute.layers.kernels import tiles
from jaximpute.layers.kernels.tiles import Ref

# The number of tiles that are in shared memory, or being copied to it, at one time.
_STAGE_COUNT = 3


def allocate_pipeline(
    source_count: int, row_count: int, dim: int, dtype: Any
) -> tuple[list[Any], Any]:
    """Describe the buffers and barriers with which `scan_tiles` streams `source_count` arrays."""
    swizzle_columns = min(dim, tiles.MAX_SWIZZLE_COLUMNS)
    buffer = tiles.allocate_shared((_STAGE_COUNT, row_count, dim), dtype, swizzle_columns)
    barriers = plgpu.Barrier(num_arrivals=source_count, num_barriers=_STAGE_COUNT)
    return [buffer] * source_count, barriers


def scan_tiles[Carry](
    body: Callable[..., Carry],
    carry: Carry,
    sources: Sequence[Ref],
    stages: tuple[Sequence[Ref], Ref],
    step_count: Int[Array, ""],
    get_first_row: Callable[[Array], Array],
) -> Carry:
    """Run ``carry = body(carry, first_row, *tiles)`` `step_count` times, prefetching the tiles.

    Args:
      body: Must have finished reading its tiles when it returns.
      carry: The initial carry.
      sources: Arrays in global memory, shaped (rows, dim).
      stages: The refs of the scratch memory that `allocate_pipeline` describes.
      step_count: The number of tiles to visit.
      get_first_row: Maps a step to the index of its tile's first row.

    Returns:
      The final carry.
    """
    buffers, barriers = stages
    row_count = buffers[0].shape[1]

    def prefetch(step: Array, stage: Array | int) -> None:
        @pl.when(step < step_count)
        def copy_tiles() -> None:
            rows = pl.ds(get_first_row(step), row_count)
            for source, buffer in zip(sources, buffers, strict=True):
                plgpu.copy_gmem_to_smem(source.at[rows], buffer.at[stage], barriers.at[stage])

    def run_step(step: Array, carry: Carry) -> Carry:
        stage = lax.rem(step, jnp.int32(_STAGE_COUNT))
        first_row = get_first_row(step)
        plgpu.barrier_wait(barriers.at[stage])
        carry = body(carry, first_row, *(buffer.at[stage] for buffer in buffers))
        prefetch(step + _STAGE_COUNT, stage)
        return carry

    for stage in range(_STAGE_COUNT):
        prefetch(jnp.int32(stage), stage)
    return lax.fori_loop(jnp.int32(0), step_count, run_step, carry)
