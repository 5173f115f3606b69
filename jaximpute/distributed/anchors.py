"""Selection of each block's anchors: the nearest observations beyond its halo, however distant.

With them, a gap that spans several blocks still has an observation at each end.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaximpute.distributed.blocks import BlockLayout
from jaximpute.distributed.row_keys import TIME, PartitionParser, Rows, rank_subjects


def select_candidates(
    rows: Rows, keys: pd.DataFrame, parser: PartitionParser, layout: BlockLayout
) -> Rows:
    """Select the rows of one partition that may be anchors.

    Args:
      rows, keys: The partition and its key frame.
      parser: The parser of the table.
      layout: The blocks.

    Returns:
      For each split subject and block, its first and last row, and its first and last observation
      of each variable.
    """
    keys = keys[layout.is_subject_split(keys)].sort_values(TIME, kind="stable")
    rows = rows.take(keys.index.to_numpy())
    groups = rank_subjects(keys) * layout.block_count + layout.find_blocks(keys).owner
    order = np.argsort(groups, kind="stable")
    is_candidate = np.zeros(len(order), bool)
    for row_mask in _compute_anchor_masks(rows, parser):
        indices = order[row_mask[order]]
        is_candidate[indices[_is_group_edge(groups[indices])]] = True
    return rows.take(is_candidate)


def select_anchors(candidates: Rows, parser: PartitionParser, layout: BlockLayout) -> list[Rows]:
    """Select each block's anchors.

    Args:
      candidates: The merged results of `select_candidates` for all partitions.
      parser: The parser of the table.
      layout: The blocks.

    Returns:
      For each block, the nearest candidates on each side, except those already in its halo.
    """
    keys = parser.parse_keys(candidates).sort_values(TIME, kind="stable")
    candidates = candidates.take(keys.index.to_numpy())
    blocks = layout.find_blocks(keys)

    # A column for each mask, holding a candidate's index where the mask is true, and otherwise NaN.
    masks = np.transpose(_compute_anchor_masks(candidates, parser))
    masked_indices = pd.DataFrame(np.where(masks, np.arange(len(masks))[:, None], np.nan))
    by_subject_and_block = masked_indices.groupby([rank_subjects(keys), blocks.owner])
    # Within each subject (level 0), the nearest index in any earlier block and in any later one.
    last_indices = by_subject_and_block.max().groupby(level=0).ffill()
    first_indices = by_subject_and_block.min().groupby(level=0).bfill()
    previous_indices = last_indices.groupby(level=0).shift(1)
    next_indices = first_indices.groupby(level=0).shift(-1)

    anchors = [candidates.take(np.zeros(0, int))] * layout.block_count
    for block, nearest in pd.concat([previous_indices, next_indices]).groupby(level=1):
        indices = np.unique(nearest.to_numpy()[nearest.notna()]).astype(int)
        is_beyond_halo = (blocks.last[indices] < block) | (blocks.first[indices] > block)
        anchors[block] = candidates.take(indices[is_beyond_halo])
    return anchors


def _compute_anchor_masks(rows: Rows, parser: PartitionParser) -> list[Bool[np.ndarray, "rows"]]:
    """Return a mask of all rows, followed by a mask of the observations of each variable.

    The nearest row, even without an observation, determines which timestamps are absent.
    """
    row_count = len(rows.row_numbers)
    masks = [np.ones(row_count, bool)]
    if row_count:
        masks += [is_observed for _, is_observed in parser.iter_observed_masks(rows.frame)]
    return masks


def _is_group_edge(groups: Int[np.ndarray, "rows"]) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the first and last element of each run of equal, non-negative `groups`."""
    is_first = np.diff(groups, prepend=-1) != 0
    is_last = np.diff(groups, append=-1) != 0
    return is_first | is_last
