"""Error metrics over selected cells, in float64. Cells whose truth is NaN are ignored."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from jaximpute.errors import DataError

Values = Float[np.ndarray, "*shape"]
Mask = Bool[np.ndarray, "*shape"]


def mae(truth: Values, guess: Values, where: Mask | None = None) -> float:
    """Compute the mean absolute error.

    Args:
      truth: The true values. Cells that are NaN here are never scored.
      guess: The estimates, in the shape of `truth`.
      where: The mask of the cells to score, such as the hidden ones. The default is all cells.

    Returns:
      ``mean(abs(guess - truth))``, in the data's units.

    Raises:
      DataError: If the shapes differ, or there is no cell to score.

    Example:
      >>> mae([1, np.nan, 3], [2, 9, 3])
      0.5
    """
    true_values, estimates = _select_scored_cells(truth, where, guess)
    return float(np.abs(estimates - true_values).mean())


def mse(truth: Values, guess: Values, where: Mask | None = None) -> float:
    """Compute the mean squared error.

    Args:
      truth: The true values. Cells that are NaN here are never scored.
      guess: The estimates, in the shape of `truth`.
      where: The mask of the cells to score, such as the hidden ones. The default is all cells.

    Returns:
      ``mean((guess - truth) ** 2)``.

    Raises:
      DataError: If the shapes differ, or there is no cell to score.

    Example:
      >>> mse([1, 2], [1, 5])
      4.5
    """
    true_values, estimates = _select_scored_cells(truth, where, guess)
    return float(np.square(estimates - true_values).mean())


def rmse(truth: Values, guess: Values, where: Mask | None = None) -> float:
    """Compute the root mean squared error.

    Args:
      truth: The true values. Cells that are NaN here are never scored.
      guess: The estimates, in the shape of `truth`.
      where: The mask of the cells to score, such as the hidden ones. The default is all cells.

    Returns:
      The square root of `mse`, in the data's units.

    Raises:
      DataError: If the shapes differ, or there is no cell to score.

    Example:
      >>> rmse([1, 2], [1, 5], where=[False, True])
      3.0
    """
    return mse(truth, guess, where) ** 0.5


def coverage(truth: Values, lower: Values, upper: Values, where: Mask | None = None) -> float:
    """Compute the empirical coverage of intervals.

    Args:
      truth: The true values. Cells that are NaN here are never scored.
      lower: The lower bounds, inclusive.
      upper: The upper bounds, inclusive.
      where: The mask of the cells to score, such as the hidden ones. The default is all cells.

    Returns:
      The fraction of the cells that lie within their bounds. A NaN bound counts as not covered.

    Raises:
      DataError: If the shapes differ, or there is no cell to score.

    Example:
      >>> coverage([1, 2, 3, 4], lower=[0, 0, 0, 0], upper=[3, 3, 3, 3])
      0.75
    """
    true_values, lower_bounds, upper_bounds = _select_scored_cells(truth, where, lower, upper)
    is_covered = (lower_bounds <= true_values) & (true_values <= upper_bounds)
    return float(is_covered.mean())


def crps(
    truth: Values,
    quantiles: Float[np.ndarray, "*shape levels"],
    levels: Float[np.ndarray, "levels"],
    where: Mask | None = None,
) -> float:
    """Approximate the continuous ranked probability score from quantiles.

    Args:
      truth: The true values. Cells that are NaN here are never scored.
      quantiles: The estimated quantiles of each cell, along the last axis.
      levels: The quantile levels, which should be evenly spaced over (0, 1).
      where: The mask of the cells to score, such as the hidden ones. The default is all cells.

    Returns:
      Twice the mean pinball loss, in the data's units. For the median alone it equals `mae`.

    Raises:
      DataError: If the shapes differ, or there is no cell to score.

    Example:
      >>> crps([2], quantiles=[[1, 3]], levels=[0.25, 0.75])
      0.5
    """
    quantiles_by_level = np.moveaxis(np.asarray(quantiles), -1, 0)
    true_values, *estimates = _select_scored_cells(truth, where, *quantiles_by_level)
    residuals = true_values[:, None] - np.stack(estimates, axis=-1)
    pinball_losses = residuals * np.where(residuals < 0, np.subtract(levels, 1), levels)
    return float(2 * pinball_losses.mean())


def _select_scored_cells(
    truth: ArrayLike, where: ArrayLike | None, *estimates: ArrayLike
) -> list[np.ndarray]:
    """Return `truth` and each of `estimates` at the cells to score, as float64 vectors."""
    true_values = np.asarray(truth)
    arrays = [true_values, *map(np.asarray, estimates)]
    mask = np.ones(true_values.shape, bool) if where is None else np.asarray(where, bool)
    shapes = {array.shape for array in (mask, *arrays)}
    if len(shapes) > 1:
        raise DataError(
            f"truth, the estimates and where must have one shape, not {sorted(shapes)}."
        )
    mask = mask & ~np.isnan(true_values)
    if not mask.any():
        raise DataError("There is no cell to score: where selects no cell whose truth is not NaN.")
    return [array[mask].astype(np.float64) for array in arrays]
