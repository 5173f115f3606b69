"""Running a solver on each batch of overlapping segments, and gathering the results by node."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.classical.gaussian.operator import Operator
from jaximpute.classical.gaussian.prior import Prior, Signals
from jaximpute.classical.gaussian.segments import OverlappingSegments, SegmentBatch
from jaximpute.classical.gaussian.solver import Solver
from jaximpute.classical.simple import interpolate_linear
from jaximpute.panel import Panel

# A subject with fewer nodes has no distant rows, so its empty rows are not solved separately.
_MIN_TRIMMED_LENGTH = 128
# With shorter segments, the overlaps and the padding would cost nearly as much as the data.
_MIN_ANCHORED_LENGTH = 512


class Tiling:
    """Scaled nodes, split into overlapping segments.

    Attributes:
      initial_values: The linear interpolation of `nodes`, which is the solver's initial iterate.
      is_fixed: The observed cells, and the cells at segment boundaries that keep their initial
        value.
    """

    def __init__(self, nodes: Panel, max_segment_length: int) -> None:
        self.nodes = nodes
        self.initial_values = interpolate_linear(nodes)
        self._set_segments(OverlappingSegments.from_nodes(nodes, max_segment_length))

    def get_missing_mask(self, batch: SegmentBatch) -> Bool[np.ndarray, "segments variables steps"]:
        """Return a mask of the cells of `batch` to solve for, including its padding."""
        is_missing = ~batch.gather(self.nodes.observed) | batch.is_padding[:, None]
        batch_indices = np.arange(len(batch.segments))
        first_nodes = self.segments.start[batch.segments]
        last_nodes = first_nodes + self.segments.length[batch.segments] - 1
        for boundary in (first_nodes, last_nodes):
            is_missing[batch_indices, :, boundary - batch.origin] = ~self.is_fixed[boundary]
        return is_missing

    def select_batches(self, cell_count: int) -> list[SegmentBatch]:
        """Return batches of evenly spaced segments, with about `cell_count` cells in total."""
        variable_count = self.nodes.variable_count
        segment_count = len(self.segments.start)
        total_cell_count = self.segments.length.sum() * variable_count
        sample_size = int(np.clip(segment_count * cell_count / total_cell_count, 1, segment_count))
        selected = ((np.arange(sample_size) + 0.5) * segment_count / sample_size).astype(int)
        return list(self.segments.iterate_batches(selected, variable_count))

    def map_batches(
        self,
        function: Callable[[Solver, SegmentBatch], Signals],
        prior: Prior,
        node: Int[np.ndarray, "cells"],
        variable: Int[np.ndarray, "cells"],
        output_count: int = 1,
    ) -> Float[np.ndarray, "outputs cells"]:
        """Apply `function` to the segments that contain some cells, and gather those cells.

        Args:
          function: Maps a batch and its solver to an array (outputs, segments, variables, steps).
          prior: The prior of the solvers.
          node, variable: The indices of the cells. `node` is in ascending order.
          output_count: The length of the first axis of the result of `function`.

        Returns:
          The outputs at each cell, from the segment whose core contains it.
        """
        segment = self.segments.find_owners(node)
        return self._map_segments(function, prior, segment, node, variable, output_count)

    def _map_segments(
        self,
        function: Callable[[Solver, SegmentBatch], Signals],
        prior: Prior,
        segment: Int[np.ndarray, "cells"],
        node: Int[np.ndarray, "cells"],
        variable: Int[np.ndarray, "cells"],
        output_count: int,
    ) -> Float[np.ndarray, "outputs cells"]:
        """Implement `map_batches`, given each cell's `segment` in ascending order."""
        results = np.empty((output_count, len(node)))
        # Batches of one padded length are consecutive, so caching one operator is enough.
        get_operator = functools.lru_cache(maxsize=1)(functools.partial(Operator, prior))
        for batch in self.segments.iterate_batches(np.unique(segment), self.nodes.variable_count):
            solver = Solver(get_operator(batch.node.shape[1]), self.get_missing_mask(batch))
            outputs = function(solver, batch)

            start, end = np.searchsorted(segment, [batch.segments[0], batch.segments[-1] + 1])
            cells = np.arange(start, end)
            batch_indices = np.searchsorted(batch.segments, segment[cells])
            is_in_batch = batch.segments[batch_indices] == segment[cells]
            cells = cells[is_in_batch]
            batch_indices = batch_indices[is_in_batch]
            steps = node[cells] - batch.origin[batch_indices]
            results[:, cells] = outputs[:, batch_indices, variable[cells], steps]
        return results

    def _set_segments(self, segments: OverlappingSegments) -> None:
        """Set `segments`, and `is_fixed`, which depends on them."""
        self.segments = segments
        self.is_fixed = self.nodes.observed.copy("K")
        self._fix_boundaries_in_long_gaps()

    def _fix_boundaries_in_long_gaps(self) -> None:
        """Fix both ends of each overlap that lies entirely within a gap.

        The two segments share no observation there, so their solutions would not agree otherwise.
        """
        starts = self.segments.start
        ends = starts + self.segments.length
        overlapping = np.flatnonzero(starts[1:] < ends[:-1])
        if len(overlapping) == 0:
            return
        first_nodes = starts[overlapping + 1]
        last_nodes = ends[overlapping] - 1
        previous_observed = self.nodes.neighbours[0][first_nodes]
        next_observed = self.nodes.neighbours[1][first_nodes]
        is_trailing_gap = (next_observed < 0) & (previous_observed >= 0)
        is_within_gap = (next_observed > last_nodes[:, None]) | is_trailing_gap
        self.is_fixed[first_nodes] |= is_within_gap
        self.is_fixed[last_nodes] |= is_within_gap


class AnchoredTiling(Tiling):
    """A tiling in which appending rows to a subject leaves its earlier segments unchanged.

    A segment's covariance depends on its length, which sets the frequencies of the DCT. So the
    segments have the fitted length, start at the subject's first observation, and end at its last.
    The empty rows beyond those, and gaps too long for a segment, are solved in a plain `Tiling`.
    """

    def __init__(self, nodes: Panel, max_segment_length: int, fitted_length: int) -> None:
        self._outer_tiling = Tiling(nodes, max_segment_length)
        self.nodes = nodes
        self.initial_values = self._outer_tiling.initial_values
        self._starts, self._ends = _find_observed_ranges(nodes)
        length = max_segment_length
        if fitted_length >= _MIN_ANCHORED_LENGTH:
            length = min(fitted_length, max_segment_length)
        self._has_short_segments = length < max_segment_length // 2
        lengths = self._ends - self._starts
        self._set_segments(OverlappingSegments.from_ranges(self._starts, lengths, length))

    def map_batches(
        self,
        function: Callable[[Solver, SegmentBatch], Signals],
        prior: Prior,
        node: Int[np.ndarray, "cells"],
        variable: Int[np.ndarray, "cells"],
        output_count: int = 1,
    ) -> Float[np.ndarray, "outputs cells"]:
        subject = self.nodes.subject_of_row[node]
        is_inner = (self._starts[subject] <= node) & (node < self._ends[subject])
        segment = self.segments.find_owners(node)
        if self._has_short_segments:
            # One segment solves a whole gap, so that its fill has no seam and its draws are joint.
            previous_node, next_node = (side[node, variable] for side in self.nodes.neighbours)
            segment = self.segments.find_owners(np.where(previous_node < 0, node, previous_node))
            segment_end = (self.segments.start + self.segments.length)[segment]
            is_inner &= np.maximum(node, next_node) < segment_end

        results = np.empty((output_count, len(node)))
        inner = np.flatnonzero(is_inner)
        inner = inner[np.argsort(segment[inner], kind="stable")]
        results[:, inner] = self._map_segments(
            function, prior, segment[inner], node[inner], variable[inner], output_count
        )
        results[:, ~is_inner] = self._outer_tiling.map_batches(
            function, prior, node[~is_inner], variable[~is_inner], output_count
        )
        return results


def _find_observed_ranges(nodes: Panel) -> Int[np.ndarray, "2 subjects"]:
    """Return each subject's range of nodes, without the empty nodes at the ends of a long one."""
    is_occupied = nodes.observed.any(axis=1, keepdims=True)
    ranges = nodes.with_values(np.where(is_occupied, 0, np.nan)).observed_spans[..., 0]
    is_trimmed = ranges[1] - ranges[0] >= _MIN_TRIMMED_LENGTH
    return np.where(is_trimmed, ranges, [nodes.offsets[:-1], nodes.offsets[1:]])
