"""Random masks that simulate missing data. Each hides an exact fraction of the observed cells."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool

from jaximpute.errors import OptionError

# The draw order of a cell that no block covers.
_UNCOVERED = np.iinfo(np.int64).max
_MIN_BLOCKS_PER_DRAW = 16


def hide_points(
    rng: np.random.Generator, observed: Bool[np.ndarray, "*shape"], rate: float
) -> Bool[np.ndarray, "*shape"]:
    """Select single cells to hide, uniformly and without replacement.

    Args:
      rng: The random number generator.
      observed: The mask of the observed cells. No other cell is hidden.
      rate: The fraction of the observed cells to hide, from 0 to 1.

    Returns:
      The mask of the ``round(rate * observed.sum())`` cells to hide.

    Raises:
      OptionError: If `rate` is outside [0, 1].

    Example:
      >>> int(hide_points(np.random.default_rng(0), np.arange(100) >= 20, 0.1).sum())
      8
    """
    hidden_count = _count_hidden_cells(observed, rate)
    hidden_indices = rng.choice(np.flatnonzero(observed), hidden_count, replace=False)
    hidden = np.zeros(observed.shape, bool)
    hidden.flat[hidden_indices] = True
    return hidden


def hide_blocks(
    rng: np.random.Generator,
    observed: Bool[np.ndarray, "*samples time variables"],
    rate: float,
    length: int | tuple[int, int],
    *,
    whole_rows: bool = False,
) -> Bool[np.ndarray, "*samples time variables"]:
    """Select blocks of consecutive steps to hide, each in one variable.

    Blocks may overlap. The last one is truncated so that `rate` is met exactly.

    Args:
      rng: The random number generator.
      observed: The mask of the observed cells. No other cell is hidden.
      rate: The fraction of the observed cells to hide, from 0 to 1.
      length: The number of steps in a block, or an inclusive range to draw it from.
      whole_rows: Whether each block covers all variables, as in `hide_outages`.

    Returns:
      The mask of the ``round(rate * observed.sum())`` cells to hide.

    Raises:
      OptionError: If `rate` is outside [0, 1], or `length` is below 1 or exceeds the series.

    Example:
      >>> rng = np.random.default_rng(0)
      >>> hide_blocks(rng, np.ones((8, 2), bool), 0.25, length=4).T.astype(int)
      array([[0, 0, 0, 0, 0, 0, 0, 0],
             [0, 0, 0, 1, 1, 1, 1, 0]])
    """
    step_count, variable_count = observed.shape[-2:]
    min_length, max_length = (length, length) if isinstance(length, int) else length
    if not 1 <= min_length <= max_length <= step_count:
        raise OptionError(
            f"length must be between 1 and the series' {step_count} steps, not {length}."
        )
    hidden_count = _count_hidden_cells(observed, rate)
    observed_by_variable = np.swapaxes(observed, -1, -2).reshape(-1, variable_count, step_count)

    # Each cell records when a block first covered it, so that the earliest cells can be selected.
    channel_count = 1 if whole_rows else variable_count
    draw_order = np.full((len(observed_by_variable), channel_count, step_count), _UNCOVERED)
    # This is a view, so it reflects the updates of `draw_order`.
    cell_order = np.broadcast_to(draw_order, observed_by_variable.shape)
    blocks_per_draw = max(_MIN_BLOCKS_PER_DRAW, draw_order.size // max_length // 2)
    block_count = 0
    covered_cells = np.empty(0, int)
    while len(covered_cells) < hidden_count:
        lengths = rng.integers(min_length, max_length + 1, blocks_per_draw)
        channels = rng.integers(draw_order.size // step_count, size=blocks_per_draw)
        starts = channels * step_count + rng.integers(step_count - lengths + 1)
        blocks, offsets = np.nonzero(np.arange(max_length) < lengths[:, None])
        order = (block_count + blocks) * max_length + offsets
        np.minimum.at(draw_order.reshape(-1), starts[blocks] + offsets, order)
        block_count += blocks_per_draw
        covered_cells = np.flatnonzero(observed_by_variable & (cell_order < _UNCOVERED))

    earliest_indices = np.argsort(cell_order.flat[covered_cells], kind="stable")[:hidden_count]
    hidden = np.zeros(observed_by_variable.shape, bool)
    hidden.flat[covered_cells[earliest_indices]] = True
    return np.swapaxes(hidden, -1, -2).reshape(observed.shape)


def hide_outages(
    rng: np.random.Generator,
    observed: Bool[np.ndarray, "*samples time variables"],
    rate: float,
    length: int | tuple[int, int],
) -> Bool[np.ndarray, "*samples time variables"]:
    """Select blocks of consecutive steps to hide in all variables at once.

    Blocks may overlap. The last one is truncated so that `rate` is met exactly.

    Args:
      rng: The random number generator.
      observed: The mask of the observed cells. No other cell is hidden.
      rate: The fraction of the observed cells to hide, from 0 to 1.
      length: The number of steps in a block, or an inclusive range to draw it from.

    Returns:
      The mask of the ``round(rate * observed.sum())`` cells to hide.

    Raises:
      OptionError: If `rate` is outside [0, 1], or `length` is below 1 or exceeds the series.

    Example:
      >>> rng = np.random.default_rng(0)
      >>> hide_outages(rng, np.ones((8, 2), bool), 0.25, length=2).T.astype(int)
      array([[0, 0, 0, 0, 0, 1, 1, 0],
             [0, 0, 0, 0, 0, 1, 1, 0]])
    """
    return hide_blocks(rng, observed, rate, length, whole_rows=True)


def _count_hidden_cells(observed: Bool[np.ndarray, "*shape"], rate: float) -> int:
    if not 0 <= rate <= 1:
        raise OptionError(f"rate must be between 0 and 1, not {rate}.")
    return round(rate * np.count_nonzero(observed))
