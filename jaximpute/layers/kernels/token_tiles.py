"""A persistent kernel that maps a function over tiles of 16 tokens, with weights in shared memory.

In registers a tile is transposed, to (width, tokens). The tensor cores need 64 rows but only 8
columns, so a small batch still occupies most multiprocessors, and a bias or a sum over tokens needs
no communication between warps.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float, Int, UInt32

from jaximpute.layers.kernels import support, tiles
from jaximpute.layers.kernels.tiles import Ref
from jaximpute.ops.varying_axes import keep_varying

TOKENS_PER_TILE = 16
# Beside five weight matrices of width 128, shared memory fits this many warpgroups, each with this
# many buffers of one tile.
_MAX_WARPGROUPS = 3
_BUFFER_COUNT = 5

type Tile = Float[Array, "width tokens_per_tile"]
type Vector = Float[Array, "width"]


class Parameters(NamedTuple):
    """The kernel's inputs that do not depend on the token."""

    matrices: Float[Array, "matrices width width"]
    vectors: Float[Array, "vectors width"]
    seeds: tuple[UInt32[Array, "_words"], ...]


class TileContext:
    """One warpgroup's access to one tile of tokens.

    It tracks, at trace time, which buffers may be overwritten.

    Attributes:
      tile_index: The index of the tile.
      first_token: The index of its first token.
      matrices: The weight matrices, in shared memory.
      vectors: The parameter vectors, in registers.
      seeds: The scalars of `Parameters.seeds`.
    """

    def __init__(
        self,
        tile_index: Int[Array, ""],
        matrices: Sequence[Ref],
        vectors: Sequence[Vector],
        seeds: Sequence[Array],
        get_buffer: Callable[[int], Ref],
        input_count: int,
    ) -> None:
        self.tile_index = tile_index
        self.first_token = tile_index * TOKENS_PER_TILE
        self.matrices = matrices
        self.vectors = vectors
        self.seeds = seeds
        self._get_buffer = get_buffer
        self._free_indices = collections.deque(range(input_count, _BUFFER_COUNT))
        # The buffer index of each copy to global memory so far.
        self._copied_indices: list[int] = []

    def consume_input(self, index: int) -> Ref:
        """Return input `index` as a (width, tokens) operand, which `stage` may later overwrite."""
        self._free_indices.append(index)
        return self._get_buffer(index).T

    def load_input(self, index: int) -> Tile:
        """Return input `index` in registers, in float32."""
        return tiles.load_shared(self.consume_input(index))

    def stage(self, value: Tile, output: Ref | None = None) -> Ref:
        """Round `value` into shared memory, and return it as an operand of `tiles.matmul`.

        If `output` is not None, `value` is also copied to this tile's rows of it. The operand stays
        valid until the second `stage` after this one.
        """
        index = self._free_indices[0]
        self._free_indices.rotate(-1)
        buffer = self._get_buffer(index)
        if index in self._copied_indices:
            later_copy_count = self._copied_indices[::-1].index(index)
            plgpu.wait_smem_to_gmem(later_copy_count, wait_read_only=True)
        buffer.T[...] = value.astype(buffer.dtype)
        plgpu.commit_smem()
        if output is not None:
            plgpu.copy_smem_to_gmem(buffer, output.at[pl.ds(self.first_token, TOKENS_PER_TILE)])
            self._copied_indices.append(index)
        return buffer.T

    def store_token_sum(self, value: Tile, output: Ref) -> None:
        """Write the sum of `value` over the tokens to this tile's row of `output`."""
        output[self.tile_index] = value.sum(1)

    def average_features(self, operand: Ref) -> Tile:
        """Return each token's mean over the width, broadcast to the tile.

        It is a product with a constant matrix, because ``sum(0)`` is incorrect with several
        warpgroups: Mosaic GPU gives them all the same scratch memory for reductions across warps.
        """
        width = operand.shape[0]
        averaging_matrix = tiles.make_constant((support.TILE, width), 1 / width, operand.dtype)
        means = tiles.matmul(averaging_matrix, operand)
        return jnp.concatenate([means] * (width // support.TILE))


def map_token_tiles(
    body: Callable[[TileContext, Any], None],
    inputs: Sequence[tuple[Float[Array, "tokens _columns"], int]],
    output_types: Any,
    parameters: Parameters,
    name: str,
) -> Any:
    """Run ``body(context, output_refs)`` on each tile of tokens.

    Args:
      body: Writes the tile's part of the outputs.
      inputs: Pairs of an array, whose row count is a multiple of `TOKENS_PER_TILE`, and the index
        of the block of `width` columns to read from it.
      output_types: A pytree with the shapes and dtypes of the outputs.
      parameters: The values that `body` reads from its context.
      name: The name of the kernel, without `support.KERNEL_PREFIX`.

    Returns:
      The outputs, with the structure of `output_types`.
    """
    arrays = [array for array, _ in inputs]
    matrix_count, width, _ = parameters.matrices.shape
    tile_count = len(arrays[0]) // TOKENS_PER_TILE
    block_count = min(tile_count, support.get_multiprocessor_count())
    warpgroup_count = min(pl.cdiv(tile_count, block_count), _MAX_WARPGROUPS)
    worker_count = block_count * warpgroup_count
    arguments, argument_tree = jax.tree.flatten((parameters, arrays))
    flat_types, output_tree = jax.tree.flatten(output_types)

    def kernel(
        *refs: Ref, weights: Ref, all_buffers: Ref, weights_barrier: Ref, input_barriers: Ref
    ) -> None:
        (matrices_ref, vectors_ref, seed_refs), input_refs = jax.tree.unflatten(
            argument_tree, refs[: len(arguments)]
        )
        output_refs = jax.tree.unflatten(output_tree, refs[len(arguments) :])
        warpgroup = lax.axis_index("warpgroup")
        worker = warpgroup * block_count + lax.axis_index("block")
        input_barrier = input_barriers.at[warpgroup]
        first_buffer = warpgroup * _BUFFER_COUNT

        def fetch_inputs(tile_index: Array) -> None:
            @pl.when(tile_index < tile_count)
            def copy_inputs() -> None:
                rows = pl.ds(tile_index * TOKENS_PER_TILE, TOKENS_PER_TILE)
                for index, (_, column_block) in enumerate(inputs):
                    source = input_refs[index].at[rows, pl.ds(column_block * width, width)]
                    plgpu.copy_gmem_to_smem(
                        source, all_buffers.at[first_buffer + index], input_barrier
                    )

        @pl.when(warpgroup == 0)
        def copy_weights() -> None:
            plgpu.copy_gmem_to_smem(matrices_ref, weights, weights_barrier)

        fetch_inputs(worker)
        vectors = [
            tiles.load_column_vector(vectors_ref.at[index])
            for index in range(len(parameters.vectors))
        ]
        seeds = []
        for ref in seed_refs:
            seeds += [ref[index] for index in range(ref.shape[0])]
        plgpu.barrier_wait(weights_barrier)

        def process_tile(step: Array) -> None:
            tile_index = worker + step * worker_count
            # The compiler cannot prove that these are 0, or equal. Otherwise it would compute each
            # operand's addresses only once, and spill the registers that hold them.
            zeros = (
                lax.div(tile_index, jnp.int32(divisor)) for divisor in itertools.count(tile_count)
            )
            matrices = [weights.at[next(zeros) + index] for index in range(matrix_count)]

            def get_buffer(index: int) -> Ref:
                return all_buffers.at[first_buffer + next(zeros) + index]

            context = TileContext(tile_index, matrices, vectors, seeds, get_buffer, len(inputs))
            plgpu.barrier_wait(input_barrier)
            body(context, output_refs)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            fetch_inputs(tile_index + worker_count)

        step_count = lax.div(tile_count - worker + (worker_count - 1), jnp.int32(worker_count))
        pl.loop(0, step_count)(process_tile)

    dtype = parameters.matrices.dtype
    results = plgpu.kernel(
        kernel,
        out_type=tiles.describe_arrays(flat_types),
        scratch_types={
            "weights": tiles.allocate_shared(parameters.matrices.shape, dtype),
            "all_buffers": tiles.allocate_shared(
                (warpgroup_count * _BUFFER_COUNT, TOKENS_PER_TILE, width), dtype
            ),
            "weights_barrier": plgpu.Barrier(),
            "input_barriers": plgpu.Barrier(num_arrivals=len(inputs), num_barriers=warpgroup_count),
        },
        grid=(block_count,),
        grid_names=("block",),
        num_threads=warpgroup_count,
        thread_name="warpgroup",
        kernel_name=support.KERNEL_PREFIX + name,
    )(*arguments)
    return jax.tree.unflatten(output_tree, [keep_varying(result, arrays[0]) for result in results])
