"""A test for amounts that accumulate during a gap, and are reported with the next observation."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy.special import bdtrc

from jaximpute.panel import Panel
from jaximpute.tables.thresholds import MAX_CHANCE_PROBABILITY, MIN_OBSERVATIONS

# The offsets of the observations whose mean is the level around another observation.
_NEIGHBOUR_OFFSETS = np.array([-2, -1, 1, 2])


def has_backlog(column: Panel) -> bool:
    """Return whether the observation after a gap grows with the gap's length.

    After a gap of n rows, a backlog is n + 1 times the level around it. The geometric mean of that
    factor and 1 separates the two hypotheses. Most gaps must exceed it, and far more often than
    the column's other observations do.
    """
    rows = np.flatnonzero(column.observed[:, 0])
    values = column.values[:, 0][rows]
    margin = _NEIGHBOUR_OFFSETS.max()
    if len(rows) < MIN_OBSERVATIONS or values.min() < 0:
        return False
    subjects = column.subject_of_row[rows]
    positions = margin + np.flatnonzero(subjects[: -2 * margin] == subjects[2 * margin :])
    gap_lengths = rows[positions] - rows[positions - 1] - 1
    follows_gap = gap_lengths > 0

    ratios = _compute_level_ratios(values, positions[follows_gap])
    is_defined = ~np.isnan(ratios)
    thresholds = np.sqrt(gap_lengths[follows_gap][is_defined] + 1)
    excess_count = np.count_nonzero(ratios[is_defined] > thresholds)
    if 2 * excess_count <= len(thresholds):
        return False

    ordinary_ratios = _compute_level_ratios(values, positions[~follows_gap])
    ordinary_ratios = np.sort(ordinary_ratios[~np.isnan(ordinary_ratios)])
    ordinary_counts = len(ordinary_ratios) - np.searchsorted(ordinary_ratios, thresholds, "right")
    chance_rate = (ordinary_counts.mean() + 1) / (len(ordinary_ratios) + 1)
    return bool(bdtrc(excess_count - 1, len(thresholds), chance_rate) < MAX_CHANCE_PROBABILITY)


def _compute_level_ratios(
    values: Float[np.ndarray, "observations"], positions: Int[np.ndarray, "selected"]
) -> Float[np.ndarray, "selected"]:
    """Divide the values at `positions` by the mean of their neighbours. 0 / 0 is NaN."""
    levels = values[positions + _NEIGHBOUR_OFFSETS[:, None]].mean(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        return values[positions] / levels
