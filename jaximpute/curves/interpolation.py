"""Linear interpolation on a uniform grid from 0 to 1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

# A NumPy or JAX array. The classical methods import this module, so it must not import JAX.
AnyArray = Any


def locate_grid_cells(
    times: Float[AnyArray, "*shape"], grid_size: int
) -> tuple[Int[AnyArray, "*shape"], Float[AnyArray, "*shape"]]:
    """Find the grid cell that contains each time.

    Args:
      times: From 0 to 1.
      grid_size: The number of grid points.

    Returns:
      The index of the cell's left grid point, and the time's offset from it, from 0 to 1.
    """
    positions = times * (grid_size - 1)
    left_indices = positions.astype("int32").clip(0, grid_size - 2)
    return left_indices, positions - left_indices


def interpolate_curves(
    curves: Float[AnyArray, "subjects grid"],
    times: Float[AnyArray, "subjects times"],
    take_along: Callable[[AnyArray, AnyArray, int], AnyArray] = np.take_along_axis,
) -> Float[AnyArray, "subjects times"]:
    """Interpolate each subject's curve at that subject's times.

    Args:
      curves: Values on the grid.
      times: From 0 to 1.
      take_along: The gather function. For JAX arrays, pass `ops.lookup.take_along`.

    Returns:
      The curves' values at `times`.
    """
    left_indices, offsets = locate_grid_cells(times, curves.shape[1])
    left_terms = take_along(curves, left_indices, 1) * (1 - offsets)
    right_terms = take_along(curves, left_indices + 1, 1) * offsets
    return left_terms + right_terms


def interpolate_table(
    table: Float[AnyArray, "grid columns"], times: Float[AnyArray, "*shape"]
) -> Float[AnyArray, "*shape columns"]:
    """Interpolate every column of `table` at every time.

    Args:
      table: One function on the grid per column.
      times: From 0 to 1.

    Returns:
      The functions' values at `times`.
    """
    left_indices, offsets = locate_grid_cells(times, len(table))
    left_terms = table[left_indices] * (1 - offsets[..., None])
    right_terms = table[left_indices + 1] * offsets[..., None]
    return left_terms + right_terms


def create_interpolation_matrix(
    times: Float[np.ndarray, "*shape"], grid_size: int
) -> sparse.csr_array:
    """Create the matrix that maps a function on the grid to its values at `times`.

    Args:
      times: From 0 to 1. They are flattened.
      grid_size: The number of grid points.

    Returns:
      A sparse matrix of shape ``(times.size, grid_size)``.
    """
    left_indices, offsets = locate_grid_cells(times.ravel(), grid_size)
    weights = np.column_stack([1 - offsets, offsets]).ravel()
    column_indices = np.column_stack([left_indices, left_indices + 1]).ravel()
    row_pointers = 2 * np.arange(times.size + 1)
    return sparse.csr_array((weights, column_indices, row_pointers), (times.size, grid_size))


def create_bilinear_matrix(
    row_times: Float[np.ndarray, "pairs"], column_times: Float[np.ndarray, "pairs"], grid_size: int
) -> sparse.csr_array:
    """Create the matrix that maps a flattened surface on the grid to its values at pairs of times.

    Args:
      row_times: Each pair's time along the surface's first axis, from 0 to 1.
      column_times: Each pair's time along its second axis.
      grid_size: The number of grid points along each axis.

    Returns:
      A sparse matrix of shape ``(pairs, grid_size**2)``.
    """
    pair_count = len(row_times)
    rows, row_offsets = locate_grid_cells(row_times, grid_size)
    columns, column_offsets = locate_grid_cells(column_times, grid_size)
    weights = np.column_stack(
        [
            (1 - row_offsets) * (1 - column_offsets),
            (1 - row_offsets) * column_offsets,
            row_offsets * (1 - column_offsets),
            row_offsets * column_offsets,
        ]
    )
    corner_offsets = np.array([0, 1, grid_size, grid_size + 1], np.int32)
    corner_indices = (rows * grid_size + columns)[:, None] + corner_offsets
    row_pointers = 4 * np.arange(pair_count + 1, dtype=np.int32)
    matrix = sparse.csr_array(
        (weights.ravel(), corner_indices.ravel(), row_pointers), (pair_count, grid_size**2)
    )
    # A pair of times on grid points needs only one of its four weights.
    matrix.data[np.abs(matrix.data) < 1e-12] = 0
    matrix.eliminate_zeros()
    return matrix
