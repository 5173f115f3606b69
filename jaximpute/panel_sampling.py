"""Bounded samples of a panel, for statistics and validation on data that exceeds memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaximpute.panel import Panel

MAX_SAMPLE_CELLS = 2**21
# Long subjects are sampled in about `_SEGMENT_COUNT` segments, or in fewer if those would have
# less than `_MIN_SEGMENT_LENGTH` rows.
_SEGMENT_COUNT = 64
_MIN_SEGMENT_LENGTH = 256


class Segments(NamedTuple):
    """Disjoint row ranges in ascending order, each within one subject, for `Panel.spans`."""

    starts: Int[np.ndarray, "segments"]
    lengths: Int[np.ndarray, "segments"]

    @property
    def rows(self) -> Int[np.ndarray, "rows"]:
        """The index of every row in the segments."""
        offsets = np.cumsum(self.lengths) - self.lengths
        return np.repeat(self.starts - offsets, self.lengths) + np.arange(self.lengths.sum())


def select_segments(
    panel: Panel, mask: Bool[np.ndarray, "rows variables"] | None = None
) -> Segments:
    """Select a stratified sample of segments, with about `MAX_SAMPLE_CELLS` cells in total.

    The selection is deterministic, and does not read `panel.values`.

    Args:
      panel: The data to sample.
      mask: If given, only segments in which it has a True cell are selected.

    Returns:
      The segments. A short subject is never split.
    """
    row_count = len(panel.values)
    subject_count = len(panel.offsets) - 1
    max_rows = max(1, MAX_SAMPLE_CELLS // panel.variable_count)
    max_length = max(max_rows // _SEGMENT_COUNT, _MIN_SEGMENT_LENGTH)
    typical_length = min(max_length, row_count // subject_count)
    segment_count = math.ceil(max_rows / typical_length)

    if mask is None:
        sampled_rows = _draw_stratified_indices(row_count, segment_count)
    else:
        candidate_rows = _find_masked_rows(mask, typical_length)
        sampled_rows = candidate_rows[_draw_stratified_indices(len(candidate_rows), segment_count)]

    # Aligning the starts to multiples of `max_length` within a subject makes segments disjoint.
    subjects = panel.find_subjects(sampled_rows)
    starts = sampled_rows - (sampled_rows - panel.offsets[subjects]) % max_length
    starts, first_indices = np.unique(starts, return_index=True)
    subject_ends = panel.offsets[subjects[first_indices] + 1]
    return Segments(starts, np.minimum(subject_ends - starts, max_length))


def _draw_stratified_indices(population_size: int, count: int) -> Int[np.ndarray, "count"]:
    """Draw one index from each of `count` equal strata of ``range(population_size)``.

    A fixed stride could alias with a period of the data.
    """
    if population_size <= count:
        return np.arange(population_size)
    edges = np.linspace(0, population_size, count + 1).astype(np.int64)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def _find_masked_rows(
    mask: Bool[np.ndarray, "rows variables"], block_length: int
) -> Int[np.ndarray, "blocks"]:
    """Return the first row with a True cell in each block of `block_length` rows that has one."""
    variable_count = mask.shape[1]
    chunk_length = block_length * math.ceil(MAX_SAMPLE_CELLS / variable_count / block_length)
    rows_by_chunk = []
    for start in range(0, len(mask), chunk_length):
        rows = np.flatnonzero(mask[start : start + chunk_length]) // variable_count
        is_first_in_block = np.diff(rows // block_length, prepend=-1) > 0
        rows_by_chunk.append(start + rows[is_first_in_block])
    return np.concatenate(rows_by_chunk)
