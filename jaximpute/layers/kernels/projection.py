"""A kernel for sparsemax and entmax 1.5, which reads and writes global memory once per row."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from jaximpute.layers._solvers import simplex, tsallis
from jaximpute.layers.kernels import tiles
from jaximpute.layers.kernels.support import KERNEL_PREFIX, PROJECTION_KERNELS, TILE
from jaximpute.layers.kernels.tiles import Ref
from jaximpute.ops.varying_axes import keep_varying

# A wider tile of 64 rows does not fit in a warpgroup's registers, so a warpgroup then has one row.
_MAX_TILE_WIDTH = 256


def project_with_kernel(
    scores: Float[Array, "*shape"], axis: int, alpha: float
) -> Float[Array, "*shape"]:
    """Return the entmax weights of float32 `scores` along `axis`, for an `alpha` of 2 or 1.5."""
    compute_weights = _compute_sparsemax if alpha == 2 else _compute_entmax

    def project_tile(scores_ref: Ref, weights_ref: Ref) -> None:
        rows = pl.ds(lax.axis_index("block") * TILE, TILE)
        weights_ref[rows] = compute_weights(tiles.load_tile(scores_ref.at[rows]), 1)

    def project_row(scores_ref: Ref, weights_ref: Ref) -> None:
        index = lax.axis_index("block")
        weights_ref[index] = compute_weights(scores_ref[index], 0)

    transposed = jnp.moveaxis(scores, axis, -1)
    rows = transposed.reshape(-1, transposed.shape[-1])
    row_count, width = rows.shape
    is_tiled = width <= _MAX_TILE_WIDTH
    rows_per_block = TILE if is_tiled else 1
    width_multiple = 8 if is_tiled else 128
    padding = ((0, -row_count % rows_per_block), (0, -width % width_multiple))
    padded = jnp.pad(rows, padding, constant_values=-jnp.inf)
    weights = plgpu.kernel(
        project_tile if is_tiled else project_row,
        out_type=jax.ShapeDtypeStruct(padded.shape, padded.dtype),
        grid=(len(padded) // rows_per_block,),
        grid_names=("block",),
        kernel_name=KERNEL_PREFIX + PROJECTION_KERNELS[alpha],
    )(padded)
    weights = keep_varying(weights, scores)[:row_count, :width]
    return jnp.moveaxis(weights.reshape(transposed.shape), -1, axis)


def _compute_sparsemax(scores: Array, axis: int) -> Array:
    return simplex.project_scores(scores, axis, simplex.find_threshold_by_newton)


def _compute_entmax(scores: Array, axis: int) -> Array:
    half_scores = simplex.subtract_max(scores, axis) * 0.5
    threshold = tsallis.find_unit_norm_threshold(half_scores, axis)
    roots = simplex.compute_excess(half_scores, threshold, axis)
    return roots * roots
