"""Resampling of rows at arbitrary times to the nodes of a regular grid."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaximpute.classical.gaussian.segments import MAX_BATCH_CELLS
from jaximpute.panel import Panel

# Rows are regular if this fraction of their intervals is within _JITTER of a whole number of steps.
_MIN_REGULAR_FRACTION = 0.9
_JITTER = 0.2
# Only intervals shorter than this many steps determine the spacing.
_MAX_SPACING_INTERVAL = 10
# Irregular rows get 2 to this many nodes per step.
_MAX_NODES_PER_STEP = 4
# Long intervals are shortened until the grid is at most this many times as long as the table.
_MAX_GROWTH_FACTOR = 4
_MAX_INTERVAL_CHOICES = (1000.0, 100.0, 10.0)
_MIN_SEGMENT_LENGTH = 1024
_MAX_SEGMENT_LENGTH = 32_768


class Grid(NamedTuple):
    """The map from times to node indices.

    Attributes:
      spacing: The time between nodes, in typical steps.
      max_interval: A longer interval between rows is shortened to about this many nodes.
      period: An interval is shortened by a multiple of this many nodes, to preserve the phase.
      max_segment_length: The maximum number of consecutive nodes in one linear system.
    """

    spacing: float
    max_interval: float
    period: float
    max_segment_length: int

    @classmethod
    def fit(cls, panel: Panel) -> Grid:
        """Choose the longest `period`, and then `max_interval`, that keep the grid small enough."""
        intervals = np.diff(panel.times)[np.diff(panel.subject_of_row) == 0]
        spacing = _estimate_spacing(intervals[intervals > 0])
        node_intervals = intervals / spacing
        segment_length = MAX_BATCH_CELLS // panel.variable_count
        segment_length = int(np.clip(segment_length, _MIN_SEGMENT_LENGTH, _MAX_SEGMENT_LENGTH))
        max_node_count = _MAX_GROWTH_FACTOR * len(panel.values) * max(1, 1 / spacing)

        periods = [period / spacing for period in reversed(panel.periods)]
        for period in [*periods, 1.0]:
            for max_interval in _MAX_INTERVAL_CHOICES:
                grid = cls(spacing, max_interval, period, segment_length)
                node_count = (node_intervals - grid._count_skipped_nodes(node_intervals)).sum()
                if node_count <= max_node_count:
                    return grid
        return grid

    def resample(self, panel: Panel) -> tuple[Panel, Int[np.ndarray, "rows"]]:
        """Assign each row to its nearest node, and average the rows that share a node.

        Returns:
          A panel with one row per node, and the node of each row of `panel`. If rows and nodes
          correspond one to one, the new panel shares the array `panel.values`.
        """
        subjects = panel.subject_of_row
        first_rows = panel.offsets[:-1]
        elapsed = (panel.times - panel.times[first_rows][subjects]) / self.spacing
        skipped = np.cumsum(self._count_skipped_nodes(np.diff(elapsed, prepend=0)))
        skipped -= skipped[first_rows][subjects]
        positions = np.rint(elapsed - skipped).astype(np.int64)

        lengths = positions[panel.offsets[1:] - 1] + 1
        offsets = np.append(0, np.cumsum(lengths))
        node_count = offsets[-1]
        node_of_row = offsets[subjects] + positions
        times = np.arange(node_count) - np.repeat(offsets[:-1], lengths).astype(float)
        if np.array_equal(node_of_row, np.arange(node_count)):
            return Panel(panel.values, times, offsets), node_of_row

        occupied_nodes, start_rows = np.unique(node_of_row, return_index=True)
        sums = np.add.reduceat(np.nan_to_num(panel.values), start_rows)
        counts = np.add.reduceat(panel.observed, start_rows, dtype=float)
        values = np.full((node_count, panel.variable_count), np.nan)
        values[occupied_nodes] = sums / np.where(counts > 0, counts, np.nan)
        return Panel(values, times, offsets), node_of_row

    def _count_skipped_nodes(
        self, node_intervals: Float[np.ndarray, "intervals"]
    ) -> Float[np.ndarray, "intervals"]:
        """Return the number of nodes by which each interval is shortened."""
        return np.maximum(node_intervals - self.max_interval, 0) // self.period * self.period


def _estimate_spacing(intervals: Float[np.ndarray, "intervals"]) -> float:
    """Return the node spacing for rows at these positive `intervals`.

    For regular rows it is the mean step, such as 30.4 days for months. Irregular rows get a finer
    grid, so that few of them share a node.
    """
    short_intervals = intervals[intervals < _MAX_SPACING_INTERVAL]
    if len(short_intervals) == 0:
        return 1.0
    step_counts = np.maximum(np.rint(short_intervals), 1)
    is_regular = np.abs(short_intervals / step_counts - 1) < _JITTER / np.sqrt(step_counts)
    if is_regular.mean() >= _MIN_REGULAR_FRACTION:
        return float(short_intervals[is_regular].sum() / step_counts[is_regular].sum())
    nodes_per_step = np.ceil(1 / np.quantile(short_intervals, 0.1))
    return 1 / float(np.clip(nodes_per_step, 2, _MAX_NODES_PER_STEP))
