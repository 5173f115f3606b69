"""Statistics of missing data: the gap that contains each missing cell, and a panel's pattern."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse.csgraph import connected_components

from jaximpute.panel import Panel, find_true_cells

# Two variables are co-missing if the correlation of their missingness exceeds `_MIN_CORRELATION`,
# and at least `_MIN_COMMON_STARTS` of their gaps start in the same row.
_MIN_CORRELATION = 0.7
_MIN_COMMON_STARTS = 3
_MAX_SAMPLED_CELLS = 4_000_000
# A row is an outage if it has at most this fraction of the mean number of observations per row.
_MAX_OUTAGE_OBSERVED_FRACTION = 0.1


class GapKind(enum.IntEnum):
    """A single cell, a longer gap in one variable, or a gap that mostly lies in outage rows."""

    POINT = 0
    BLOCK = 1
    OUTAGE = 2


# Intervals are calibrated separately for each `GapKind` and each length bin between these edges.
LENGTH_EDGES = (1.5, 4.5, 12.5, 36.5, 108.5)
BIN_SHAPE = (len(GapKind), len(LENGTH_EDGES) + 1)


class Gaps(NamedTuple):
    """Missing cells in row-major order, each with the properties of the gap that contains it.

    Attributes:
      row: The cell's row index.
      variable: The cell's variable index.
      kind: The `GapKind` of the gap.
      length: The length of the gap, in typical steps. If the gap has an observation on only one
        side, it is computed from twice the cell's `distance`.
      distance: The time to the nearest observation of the variable, in typical steps. It is
        infinite if the subject has none.
      gap_id: An identifier that is equal for all cells of one run, or of one outage.
      is_extrapolated: Whether the cell precedes its subject's first observation of the variable,
        or follows the last.
    """

    row: Int[np.ndarray, "cells"]
    variable: Int[np.ndarray, "cells"]
    kind: Int[np.ndarray, "cells"]
    length: Float[np.ndarray, "cells"]
    distance: Float[np.ndarray, "cells"]
    gap_id: Int[np.ndarray, "cells"]
    is_extrapolated: Bool[np.ndarray, "cells"]

    @classmethod
    def concatenate(cls, parts: Iterable[Gaps]) -> Gaps:
        """Concatenate the cells of `parts`."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, index: np.ndarray | slice) -> Gaps:
        """Return the cells at `index`: a mask, an integer array or a slice."""
        return Gaps(*(field[index] for field in self))

    def group_by_variable(self) -> Iterator[tuple[int, Int[np.ndarray, "group"]]]:
        """Yield each variable that has cells, with the indices of its cells in ascending order."""
        # NumPy's stable sort of 8-bit and 16-bit integers is a radix sort, in linear time.
        narrow_dtype = np.min_scalar_type(self.variable.max(initial=0))
        order = np.argsort(self.variable.astype(narrow_dtype), kind="stable")
        groups = np.split(order, np.bincount(self.variable).cumsum())
        for variable, indices in enumerate(groups):
            if len(indices):
                yield variable, indices

    def count_distinct(self) -> int:
        """Return the number of distinct gaps that contain the cells."""
        if len(self.gap_id) == 0:
            return 0
        return 1 + int(np.count_nonzero(np.diff(np.sort(self.gap_id))))

    def compute_evidence_weights(self) -> Float[np.ndarray, "cells"]:
        """Return the weight ``n ** -0.5`` for each cell in a run of ``n`` cells.

        Errors within a run are strongly correlated, so the run counts as ``sqrt(n)`` samples.
        """
        variable_count = self.variable.max(initial=0) + 1
        run_ids = self.gap_id * variable_count + self.variable
        _, run_indices, run_sizes = np.unique(run_ids, return_inverse=True, return_counts=True)
        return run_sizes[run_indices] ** -0.5

    def compute_bin_indices(
        self, length_edges: tuple[float, ...] = LENGTH_EDGES
    ) -> Int[np.ndarray, "cells"]:
        """Return each cell's flat index into an array of shape (gap kinds, length bins)."""
        length_bin_count = len(length_edges) + 1
        return self.kind * length_bin_count + np.searchsorted(length_edges, self.length)

    def to_mask(self, panel: Panel) -> Bool[np.ndarray, "rows variables"]:
        """Return the mask of the cells, in the shape and memory layout of `panel.values`."""
        mask = np.zeros_like(panel.values, bool)
        mask[self.row, self.variable] = True
        return mask


class Runs(NamedTuple):
    """The first row, the column and the number of rows of each run of missing cells."""

    start: Int[np.ndarray, "runs"]
    column: Int[np.ndarray, "runs"]
    length: Int[np.ndarray, "runs"]


class GapProfile(NamedTuple):
    """A panel's missingness pattern, relative to independent missingness at each subject's rates.

    Attributes:
      burstiness: 0 if cells are missing independently, and close to 1 if they form long runs.
      outage_fraction: The fraction of the missing cells that lie in outage rows.
      run_length_p90: The 90th percentile, over the missing cells, of the length of their run.
    """

    burstiness: float
    outage_fraction: float
    run_length_p90: int


def describe_gaps(panel: Panel, cells: Bool[np.ndarray, "rows variables"]) -> Gaps:
    """Describe the gap that contains each of `cells`.

    Args:
      panel: The data.
      cells: The mask of the cells to describe, which must be missing in `panel`.

    Returns:
      One entry for each cell, in row-major order.
    """
    rows, variables = find_true_cells(cells)
    previous_rows, next_rows = (side[rows, variables] for side in panel.neighbours)
    # A neighbour of -1 indexes the appended element, so its distance is infinite.
    times = panel.times[rows]
    time_since_previous = times - np.append(panel.times, -np.inf).take(previous_rows)
    time_until_next = np.append(panel.times, np.inf).take(next_rows) - times
    is_extrapolated = (previous_rows < 0) | (next_rows < 0)
    distances = np.minimum(time_since_previous, time_until_next)
    spans = np.where(is_extrapolated, 2 * distances, time_since_previous + time_until_next)
    lengths = np.maximum(spans - 1, 1)

    subjects = panel.subject_of_row[rows]
    run_starts = np.maximum(previous_rows + 1, panel.offsets[subjects])
    run_ends = np.where(next_rows >= 0, next_rows, panel.offsets[subjects + 1])
    is_outage_row = find_outage_rows(panel)
    cumulative_outage_rows = np.append(0, is_outage_row.cumsum())
    outage_row_counts = cumulative_outage_rows[run_ends] - cumulative_outage_rows[run_starts]
    # The kind is decided per run, so that one method fills all of a long block that contains a
    # short outage.
    is_outage = 2 * outage_row_counts >= run_ends - run_starts
    kinds = np.where(lengths < 1.5, GapKind.POINT, GapKind.BLOCK)
    kinds = np.where(is_outage, GapKind.OUTAGE, kinds).astype(np.int8)

    # Runs have non-negative identifiers. Outages, which span all variables, have negative ones.
    gap_ids = run_starts * panel.variable_count + variables
    outage_cells = np.flatnonzero(is_outage & is_outage_row[rows])
    outage_starts = _find_outage_starts(is_outage_row, rows[outage_cells])
    gap_ids[outage_cells] = -1 - np.maximum(outage_starts, panel.offsets[subjects[outage_cells]])
    return Gaps(rows, variables, kinds, lengths, distances, gap_ids, is_extrapolated)


def _find_outage_starts(
    is_outage_row: Bool[np.ndarray, "rows"], rows: Int[np.ndarray, "cells"]
) -> Int[np.ndarray, "cells"]:
    """Return the first row of the run of outage rows that contains each of `rows`."""
    outage_rows = np.flatnonzero(is_outage_row)
    starts = outage_rows[np.diff(outage_rows, prepend=-2) > 1]
    return starts[np.searchsorted(starts, rows, side="right") - 1]


def compute_gap_lengths(panel: Panel) -> Float[np.ndarray, "rows variables"]:
    """Return the length in steps of each missing cell's gap, which ends where its subject does."""
    previous_rows, next_rows = panel.neighbours
    subjects = panel.subject_of_row[:, None]
    first_times = panel.times[panel.offsets[subjects]]
    last_times = panel.times[panel.offsets[subjects + 1] - 1]
    previous_times = np.where(previous_rows >= 0, panel.times[previous_rows], first_times - 1)
    next_times = np.where(next_rows >= 0, panel.times[next_rows], last_times + 1)
    return np.round(next_times - previous_times - 1)


def find_outage_rows(panel: Panel) -> Bool[np.ndarray, "rows"]:
    """Return the mask of the rows with almost no observations. A univariate panel has none."""
    observed_counts = panel.observed.sum(axis=1, dtype=np.int32)
    is_sparse = observed_counts <= _MAX_OUTAGE_OBSERVED_FRACTION * observed_counts.mean()
    return is_sparse & (panel.variable_count > 1)


def find_runs(panel: Panel, missing: Bool[np.ndarray, "rows columns"]) -> Runs:
    """Find each run of True in `missing`, in column-major order. Runs end with their subject."""
    is_start = missing.copy("F")
    is_start[1:] &= ~missing[:-1]
    first_rows = panel.offsets[:-1]
    is_start[first_rows] = missing[first_rows]

    is_end = missing.copy("F")
    is_end[:-1] &= ~missing[1:]
    last_rows = panel.offsets[1:] - 1
    is_end[last_rows] = missing[last_rows]

    columns, start_rows = find_true_cells(is_start.T)
    _, end_rows = find_true_cells(is_end.T)
    return Runs(start_rows, columns, end_rows - start_rows + 1)


def find_co_missing_groups(panel: Panel) -> Int[np.ndarray, "variables"]:
    """Group the variables that are missing together, such as the channels of one instrument.

    Outage rows are ignored, since they affect all variables.

    Args:
      panel: The data. If it is large, a strided sample of its rows is used.

    Returns:
      For each variable, the index of the first variable in its group.
    """
    rows = np.flatnonzero(~find_outage_rows(panel))
    stride = 1 + len(rows) * panel.variable_count // _MAX_SAMPLED_CELLS
    missing = ~panel.observed.T.take(rows[::stride], axis=1).T

    centred = missing - missing.mean(axis=0, dtype=np.float32)
    norms = np.linalg.norm(centred, axis=0)
    is_correlated = centred.T @ centred > _MIN_CORRELATION * np.outer(norms, norms)
    is_gap_start = (missing[1:] & ~missing[:-1]).astype(np.float32)
    has_common_starts = is_gap_start.T @ is_gap_start >= _MIN_COMMON_STARTS

    _, group_ids = connected_components(is_correlated & has_common_starts, directed=False)
    _, first_variables = np.unique(group_ids, return_index=True)
    return first_variables[group_ids]


def compute_gap_profile(panel: Panel) -> GapProfile:
    """Summarise the missingness of `panel`, ignoring variables that a subject never observes."""
    missing_counts = panel.lengths[:, None] - panel.subject_sums(panel.observed)
    missing_rates = missing_counts / panel.lengths[:, None]
    missing_counts[missing_rates == 1] = 0
    if not missing_counts.any():
        return GapProfile(burstiness=0.0, outage_fraction=0.0, run_length_p90=1)

    # The transposes give the mask Fortran order, which `find_runs` uses.
    has_observations = (missing_rates < 1).T.repeat(panel.lengths, axis=1).T
    missing = ~panel.observed & has_observations
    run_lengths = np.sort(find_runs(panel, missing).length)
    total_missing = run_lengths.sum()

    # These are the probabilities that a missing cell is followed by another one.
    continuation_rate = 1 - len(run_lengths) / total_missing
    independent_rate = np.average(missing_rates, weights=missing_counts)
    burstiness = (continuation_rate - independent_rate) / (1 - independent_rate)

    outage_cell_count = missing[find_outage_rows(panel)].sum()
    independent_outage_cell_count = missing_rates.prod(axis=1) @ missing_counts.sum(axis=1)
    outage_fraction = (outage_cell_count - independent_outage_cell_count) / total_missing

    p90_index = np.searchsorted(np.cumsum(run_lengths), 0.9 * total_missing)
    return GapProfile(
        burstiness=float(np.clip(burstiness, 0, 1)),
        outage_fraction=float(np.clip(outage_fraction, 0, 1)),
        run_length_p90=int(run_lengths[p90_index]),
    )
