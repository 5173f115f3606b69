"""Moving averages over the observations at one phase of a calendar cycle."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaximpute.panel import Panel


def compute_seasonal_mean(
    panel: Panel,
    period: float,
    source_rows: Int[np.ndarray, "sources"],
    source_values: Float[np.ndarray, "sources"],
    rows: Int[np.ndarray, "cells"],
    window_size: int,
    prior_count: int = 0,
) -> Float[np.ndarray, "cells"]:
    """Average, for each of `rows`, its subject's nearest `source_values` at the same phase.

    Args:
      panel: It gives each row's subject and time.
      period: The length of the cycle, in steps.
      source_rows, source_values: The values to average, and their rows.
      rows: The centres of the windows.
      window_size: The maximum number of values on each side of a centre.
      prior_count: Each mean is shrunk as if its window had this many more values of 0.

    Returns:
      The means, with 0 for an empty window.

    Example:
      >>> panel = Panel.from_samples(np.zeros((8, 1)))
      >>> rows = np.array([0, 1, 2, 3, 6, 7])
      >>> compute_seasonal_mean(panel, 2, rows, 10.0 * rows, np.array([4, 5]), window_size=1)
      array([40., 50.])
    """
    row_count = len(panel.times)

    def sort_rows(selected_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the order by subject, phase and row, with the sorted group keys and row keys."""
        subjects = panel.subject_of_row[selected_rows]
        elapsed = panel.times[selected_rows] - panel.times[panel.offsets[subjects]] + 0.5
        # This is several times faster than the remainder of floats.
        phases = (elapsed - np.floor(elapsed / period) * period).astype(int)
        group_keys = (subjects * (int(period) + 1) + phases) * row_count
        keys = group_keys + selected_rows
        order = np.argsort(keys)
        return order, group_keys[order], keys[order]

    source_order, group_keys, source_keys = sort_rows(source_rows)
    # Sorted queries keep the binary searches in the processor's cache.
    if rows is source_rows:
        order = source_order
        positions = np.arange(len(rows))
    else:
        order, group_keys, keys = sort_rows(rows)
        positions = np.searchsorted(source_keys, keys)
    start = np.maximum(positions - window_size, np.searchsorted(source_keys, group_keys))
    end = np.minimum(positions + window_size, np.searchsorted(source_keys, group_keys + row_count))
    sums = np.append(0, np.cumsum(source_values[source_order]))
    means = np.empty(len(rows))
    means[order] = (sums[end] - sums[start]) / np.maximum(end - start + prior_count, 1)
    return means
