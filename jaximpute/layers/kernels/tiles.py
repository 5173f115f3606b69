"""Loads, layouts and tensor-core products that the kernels share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaximpute.layers.kernels.support import TILE

# A Pallas reference to global memory, shared memory or a barrier. Pallas exports no common type.
type Ref = Any

# The widest swizzle, 128 bytes, in 16-bit elements.
MAX_SWIZZLE_COLUMNS = 64


def describe_arrays(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """Return the shape and the dtype of each of `arrays`, as the output types of a kernel."""
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def load_tile(ref: Ref) -> Array:
    """Load a tile from global memory into registers."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)


def load_shared(ref: Ref) -> Array:
    """Load a tile from shared memory into registers, in float32."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA).astype(jnp.float32)


def load_row_vector(ref: Ref) -> Float[Array, "tile columns"]:
    """Load a vector with one value per column, and broadcast it to a float32 tile."""
    vector = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(vector.astype(jnp.float32), (TILE, len(vector)), (1,))


def load_column_vector(ref: Ref) -> Float[Array, "rows"]:
    """Load a vector with one value per row of a tile."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def make_constant(shape: tuple[int, ...], value: float, dtype: DTypeLike = jnp.float32) -> Array:
    """Return a constant tile, or a constant vector with one value per row of a tile."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, dtype), layout)


def make_indices(
    shape: tuple[int, ...],
) -> tuple[Int[Array, "rows columns"], Int[Array, "rows columns"]]:
    """Return the row index and the column index of each element of a tile."""
    rows = plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=plgpu.Layout.WGMMA)
    columns = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=plgpu.Layout.WGMMA)
    return rows, columns


def allocate_shared(
    shape: tuple[int, ...], dtype: DTypeLike, swizzle_columns: int = MAX_SWIZZLE_COLUMNS
) -> Any:
    """Describe shared memory for an operand of `matmul`. Both need the same `swizzle_columns`."""
    tiling = plgpu.TilingTransform((8, swizzle_columns))  # type: ignore[abstract]
    swizzle_bytes = swizzle_columns * jnp.dtype(dtype).itemsize
    swizzle = plgpu.SwizzleTransform(swizzle_bytes)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzle))


def matmul(left: Array | Ref, right: Ref) -> Float[Array, "rows columns"]:
    """Return ``left @ right`` in float32, from the tensor cores. `right` is in shared memory."""
    return sum_products([(left, right)])


def sum_products(operands: Sequence[tuple[Array | Ref, Ref]]) -> Float[Array, "rows columns"]:
    """Return the sum of ``left @ right`` over the pairs in `operands`."""

    def add_products(accumulator: Ref) -> None:
        for left, right in operands:
            plgpu.wgmma(accumulator, left, right)

    first_left, first_right = operands[0]
    shape = (first_left.shape[0], first_right.shape[1])
    _, (total,) = run_with_accumulators(add_products, shape, count=1)
    return total


def run_with_accumulators[Result](
    body: Callable[..., Result], shape: tuple[int, int], count: int
) -> tuple[Result, list[Array]]:
    """Call `body` on `count` zeroed accumulators, and return its result and their final values."""

    def run_body(*accumulators: Ref) -> tuple[Result, list[Array]]:
        result = body(*accumulators)
        return result, [accumulator[...] for accumulator in accumulators]

    return pl.run_scoped(run_body, *[plgpu.ACC(shape, jnp.float32)] * count)
