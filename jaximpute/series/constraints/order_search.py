"""The search for pairs of columns of which one never exceeds the other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from jaximpute.panel import Panel
from jaximpute.series.constraints.relations import (
    MAX_RELATIONS_PER_COLUMN,
    MIN_COMPLETE_ROWS,
    Order,
)

# All pairs are screened with this many comparisons in total: 67 rows at 2,000 columns.
_SCREENING_COMPARISONS = 2**28


def find_orders(
    panel: Panel, columns: Int[np.ndarray, "columns"], sample_rows: Int[np.ndarray, "sample"]
) -> Iterator[Order]:
    """Yield the ordered pairs among `columns`, in ascending order of their lower column's maximum.

    A pair whose ranges do not overlap is omitted: it is more likely in different units than
    related. So is a pair that is always equal, which is an identity.

    Args:
      panel: The observations.
      columns: The columns to search.
      sample_rows: Rows in random order, of which the first ones screen the pairs.
    """
    screening_rows = sample_rows[: _SCREENING_COMPARISONS // len(columns) ** 2]
    sample = panel.values[np.ix_(screening_rows, columns)]
    minimum, maximum = panel.value_range[:, columns]
    midranges = (minimum + maximum) / 2
    for position in np.argsort(maximum, kind="stable"):
        is_candidate = ~(sample[:, position, None] > sample).any(axis=0)
        is_candidate &= minimum < maximum[position]
        is_candidate[position] = False
        # The nearest columns above are the ones that constrain a fill.
        candidates = np.flatnonzero(is_candidate)
        candidates = candidates[np.argsort(midranges[candidates], kind="stable")]
        for candidate in candidates[:MAX_RELATIONS_PER_COLUMN]:
            order = Order(int(columns[position]), int(columns[candidate]))
            violations = order.compute_violations(panel)
            if (violations > 0).any() or not (violations < 0).any():
                continue
            if np.count_nonzero(violations <= 0) >= MIN_COMPLETE_ROWS:
                yield order
