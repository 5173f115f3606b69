"""Observations that are hidden from the methods, so that their errors can be measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute import gap_statistics
from jaximpute.classical.blas import limit_blas_threads
from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel
from jaximpute.series.holdout_masks import copy_gaps, draw_gaps

# The entry of `mask_sources` for a variable that is never held out.
NEVER_HELD_OUT = -1

# The fraction of the observations that a round holds out. A tiny table gives up to twice that, to
# reach _MIN_ROUND_CELLS.
_HOLDOUT_FRACTION = 0.1
_MIN_ROUND_CELLS = 8
# Rounds are added, up to the maximum, until there are this many distinct gaps.
_TARGET_GAP_COUNT = 30
# A round holds out at most about this many cells per variable, with the total clipped to the range.
_CELL_BUDGET_PER_VARIABLE = 2400
_TOTAL_CELL_BUDGET_RANGE = (30_000, 200_000)
# A variable is not held out if it would have fewer observations than this afterwards.
_MIN_REMAINING_OBSERVATIONS = 2
_MIN_BLOCK_LENGTH = 256


class HoldoutRound(NamedTuple):
    """One split of a panel.

    Attributes:
      hidden: The held-out cells.
      training_panel: The panel without them.
      gaps: The same cells, described as gaps of `training_panel`.
    """

    hidden: Bool[np.ndarray, "rows variables"]
    training_panel: Panel
    gaps: Gaps


class Holdout(NamedTuple):
    """Several splits of a panel, with their held-out cells concatenated.

    Attributes:
      gaps: A gap that occurs in two rounds has one id, so it counts once as evidence.
      truth: The observed value of each cell.
      is_first_fold: Assigns each cell to one of two folds, for cross-fitting.
    """

    rounds: list[HoldoutRound]
    gaps: Gaps
    truth: Float[np.ndarray, "cells"]
    is_first_fold: Bool[np.ndarray, "cells"]

    @property
    def folds(self) -> tuple[Bool[np.ndarray, "cells"], Bool[np.ndarray, "cells"]]:
        """The masks of the two folds."""
        return self.is_first_fold, ~self.is_first_fold

    @classmethod
    def sample(
        cls,
        panel: Panel,
        mask_sources: Int[np.ndarray, "variables"],
        seed: int,
        min_rounds: int,
        max_rounds: int,
    ) -> Holdout:
        """Sample held-out gaps.

        Up to half of each round's cells are in copies of the panel's own gaps. The others are in
        random gaps of every kind, which later tables may have.

        Args:
          panel: The data.
          mask_sources: For each variable, the variable whose mask it gets, or `NEVER_HELD_OUT`. The
            sine and cosine of an angle have the same source, for example.
          seed: The seed of the random generator.
          min_rounds, max_rounds: The range of the number of rounds. It exceeds `min_rounds` only
            while there are too few gaps for calibration.

        Returns:
          The holdout.
        """
        rng = np.random.default_rng(seed % 2**32)
        profile = gap_statistics.compute_gap_profile(panel)
        # Variables that are missing together are held out together. Otherwise each would be
        # predicted from the others, which understates its error.
        with limit_blas_threads():
            groups = gap_statistics.find_co_missing_groups(panel)
        observation_count = int(np.count_nonzero(panel.observed))
        is_eligible_row = _select_eligible_rows(panel, observation_count)
        min_fraction = _MIN_ROUND_CELLS / max(observation_count, 1)
        fraction = float(np.clip(min_fraction, _HOLDOUT_FRACTION, 2 * _HOLDOUT_FRACTION))

        def sample_round() -> HoldoutRound:
            hidden = copy_gaps(rng, panel, fraction / 2)
            copied_fraction = np.count_nonzero(hidden) / max(observation_count, 1)
            remaining_fraction = fraction - min(copied_fraction, fraction / 2)
            hidden = hidden | draw_gaps(rng, panel, remaining_fraction, profile, groups)
            hidden = hidden & is_eligible_row[:, None]
            hidden = hidden[:, mask_sources] & (mask_sources != NEVER_HELD_OUT)
            hidden &= (panel.observed & ~hidden).sum(axis=0) >= _MIN_REMAINING_OBSERVATIONS
            training_panel = panel.hide(hidden)
            gaps = gap_statistics.describe_gaps(training_panel, hidden)
            return HoldoutRound(hidden, training_panel, gaps)

        rounds: list[HoldoutRound] = []
        gap_ids: set[int] = set()
        while len(rounds) < max_rounds:
            rounds.append(sample_round())
            # A prefix of the cells is enough to reach the target, and bounds the cost of counting.
            gap_ids.update(rounds[-1].gaps.gap_id[: 100 * _TARGET_GAP_COUNT].tolist())
            if len(rounds) >= min_rounds and len(gap_ids) >= _TARGET_GAP_COUNT:
                break

        gaps = Gaps.concatenate(holdout_round.gaps for holdout_round in rounds)
        truth = panel.values[gaps.row, gaps.variable]
        return cls(rounds, gaps, truth, _assign_folds(rng, gaps, len(panel.values)))


def count_rounds(panel: Panel, single_round_cells: int, max_rounds: int) -> int:
    """Return a number of rounds that is 1 at `single_round_cells`, and larger for a small panel."""
    round_count = np.rint(np.sqrt(single_round_cells / panel.values.size))
    return int(np.clip(round_count, 1, max_rounds))


def subsample_blocks(
    row_mask: Bool[np.ndarray, "rows"], factor: float, block_length: int = _MIN_BLOCK_LENGTH
) -> Bool[np.ndarray, "rows"]:
    """Restrict `row_mask` to one in `factor` of its non-empty blocks of rows, evenly spaced."""
    block_starts = np.arange(0, len(row_mask), block_length)
    non_empty_blocks = np.flatnonzero(np.logical_or.reduceat(row_mask, block_starts))
    is_selected = np.zeros(len(block_starts), bool)
    is_selected[non_empty_blocks[:: max(1, int(factor))]] = True
    return row_mask & is_selected.repeat(block_length)[: len(row_mask)]


def _select_eligible_rows(panel: Panel, observation_count: int) -> Bool[np.ndarray, "rows"]:
    """Return the rows in which cells may be held out.

    Of a large panel these are about four blocks, so that the methods need not process all of it.
    """
    row_count = len(panel.values)
    cell_budget = _CELL_BUDGET_PER_VARIABLE * panel.variable_count
    cell_budget = np.clip(cell_budget, *_TOTAL_CELL_BUDGET_RANGE)
    excess_factor = _HOLDOUT_FRACTION * observation_count / cell_budget
    block_length = max(_MIN_BLOCK_LENGTH, int(row_count / (4 * max(excess_factor, 1))))
    return subsample_blocks(np.ones(row_count, bool), excess_factor, block_length)


def _assign_folds(
    rng: np.random.Generator, gaps: Gaps, row_count: int
) -> Bool[np.ndarray, "cells"]:
    """Return whether each cell is in the first fold.

    The fold depends on the block of rows in which a gap starts, so correlated errors share a fold.
    """
    block_length = int(np.clip(row_count // 32, 2, 96))
    # Each pair of blocks is split at random, so that no calendar cycle aligns with a fold.
    block_pairs = np.tile([True, False], (row_count // block_length // 2 + 1, 1))
    is_first_fold_block = rng.permuted(block_pairs, axis=1).ravel()
    _, first_cells, gap_index = np.unique(gaps.gap_id, return_index=True, return_inverse=True)
    return is_first_fold_block[gaps.row[first_cells] // block_length][gap_index]
