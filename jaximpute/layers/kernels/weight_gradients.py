"""The weight gradients of several dense layers in one launch. XLA takes two or more per layer."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from jaximpute.layers.kernels import pipeline, support, tiles
from jaximpute.layers.kernels.support import TILE
from jaximpute.layers.kernels.tiles import Ref
from jaximpute.ops.varying_axes import keep_varying

_TOKENS_PER_STEP = 128
# Splitting the tokens among blocks costs a launch to add results, so short inputs are not split.
_MIN_STEPS_PER_SPLIT = 16


def compute_weight_gradients(
    layers: Sequence[tuple[Float[Array, "tokens _inputs"], Float[Array, "tokens _outputs"]]],
    with_bias: bool,
    name: str,
) -> list[Float[Array, "_rows _outputs"]]:
    """Return ``inputs.T @ cotangents`` in float32, for each pair in `layers`.

    Args:
      layers: Each layer's inputs and the cotangents of its outputs, in bfloat16. Their widths must
        be multiples of 64.
      with_bias: Append the gradient of the bias, which is the sum of the cotangents, as a last row.
      name: The name of the kernel, without `support.KERNEL_PREFIX`.

    Returns:
      The gradient of each layer.
    """
    first_inputs = layers[0][0]
    step_count = pl.cdiv(len(first_inputs), _TOKENS_PER_STEP)
    padding = ((0, -len(first_inputs) % _TOKENS_PER_STEP), (0, 0))
    arrays = [jnp.pad(array, padding) for array in itertools.chain.from_iterable(layers)]
    # Each block computes a 64 x 64 tile of one gradient, over its split of the tokens.
    tile_counts = [
        inputs.shape[1] * cotangents.shape[1] // TILE**2 for inputs, cotangents in layers
    ]
    tile_offsets = list(itertools.accumulate(tile_counts, initial=0))
    max_split_count = 2 * support.get_multiprocessor_count() // tile_offsets[-1]
    split_count = max(1, min(max_split_count, step_count // _MIN_STEPS_PER_SPLIT))

    def sum_tile(
        inputs_ref: Ref, cotangents_ref: Ref, gradient_ref: Ref, tile_index: Array, stages: Any
    ) -> None:
        split = lax.axis_index("split")
        column_tile_count = jnp.int32(cotangents_ref.shape[1] // TILE)
        row_tile = lax.div(tile_index, column_tile_count)
        rows = pl.ds(row_tile * TILE, TILE)
        columns = pl.ds(lax.rem(tile_index, column_tile_count) * TILE, TILE)

        def sum_tokens(*accumulators: Ref) -> None:
            def add_step(_: None, _first_token: Array, inputs: Ref, cotangents: Ref) -> None:
                plgpu.wgmma(accumulators[0], inputs.T, cotangents)
                if with_bias:
                    ones = tiles.make_constant((TILE, _TOKENS_PER_STEP), 1, inputs.dtype)
                    plgpu.wgmma(accumulators[1], ones, cotangents)
                plgpu.wgmma_wait(0)

            def get_first_token(step: Array) -> Array:
                return (split + step * split_count) * _TOKENS_PER_STEP

            split_steps = lax.div(step_count - split + (split_count - 1), jnp.int32(split_count))
            sources = [inputs_ref.at[:, rows], cotangents_ref.at[:, columns]]
            pipeline.scan_tiles(add_step, None, sources, stages, split_steps, get_first_token)

        _, sums = tiles.run_with_accumulators(sum_tokens, (TILE, TILE), count=2 if with_bias else 1)
        gradient_ref[split, rows, columns] = sums[0]
        if with_bias:

            @pl.when(row_tile == 0)
            def store_bias() -> None:
                gradient_ref[split, pl.ds(inputs_ref.shape[1], TILE), columns] = sums[1]

    def kernel(*refs: Ref, stages: Any) -> None:
        tile_index = lax.axis_index("tile")
        for index, (start, end) in enumerate(itertools.pairwise(tile_offsets)):
            layer_refs = (refs[2 * index], refs[2 * index + 1], refs[len(arrays) + index])
            is_in_layer = (tile_index >= start) & (tile_index < end)
            pl.when(is_in_layer)(
                functools.partial(sum_tile, *layer_refs, tile_index - start, stages)
            )

    # The bias gradient is stored as a full tile, all of whose rows are equal.
    extra_rows = TILE if with_bias else 0
    shapes = [
        (split_count, inputs.shape[1] + extra_rows, cotangents.shape[1])
        for inputs, cotangents in layers
    ]
    partial_sums = plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        scratch_types={
            "stages": pipeline.allocate_pipeline(2, _TOKENS_PER_STEP, TILE, first_inputs.dtype)
        },
        grid=(split_count, tile_offsets[-1]),
        grid_names=("split", "tile"),
        kernel_name=support.KERNEL_PREFIX + name,
    )(*arrays)
    gradients = [keep_varying(split_sums, first_inputs).sum(0) for split_sums in partial_sums]
    if not with_bias:
        return gradients
    return [gradient[: 1 - TILE] for gradient in gradients]
