"""Widening of the intervals on a table that leaves the fitted range, by its own held-out errors.

Beyond that range a model's errors include a bias, such as reversion to the fitted mean. The
calibration has never measured it, and the errors around a gap understate it in a short subject.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaximpute.calibration.conformal import compute_critical_value
from jaximpute.series.holdout import Holdout, count_rounds

if TYPE_CHECKING:
    from jaximpute.series.ensemble_estimates import EnsembleEstimates

# A table leaves the fitted range if this fraction of one variable's observations lies outside it.
# Of the same distribution, about 2 / n do after a fit to n observations.
_MIN_OUTSIDE_FRACTION = 0.05
# The coverage level at which the intervals are checked.
_LEVEL = 0.9
# A variable's quantile is shrunk towards 1, with the weight of this many gaps.
_PRIOR_GAP_COUNT = 5
# The table size that gets one holdout round, and the maximum number of rounds.
_SINGLE_ROUND_CELLS = 16_000
_MAX_ROUNDS = 4


def measure_spread_factors(estimates: EnsembleEstimates) -> Float[np.ndarray, "variables"]:
    """Return the factor of at least 1 that each variable's spread needs to cover held-out cells.

    It is 1, and nothing is held out, unless the panel leaves `estimates.fitted_range`.
    """
    panel = estimates.panel
    factors = np.ones(panel.variable_count)
    if estimates.fitted_range is None or not estimates.ensemble.is_calibrated:
        return factors
    low, high = estimates.fitted_range
    outside_counts = ((panel.values < low) | (panel.values > high)).sum(axis=0)
    if not (outside_counts > _MIN_OUTSIDE_FRACTION * panel.observed.sum(axis=0)).any():
        return factors

    round_count = count_rounds(panel, _SINGLE_ROUND_CELLS, _MAX_ROUNDS)
    holdout = Holdout.sample(panel, np.arange(panel.variable_count), 0, round_count, _MAX_ROUNDS)
    round_scores = []
    for hidden, training_panel, gaps in holdout.rounds:
        held_out = dataclasses.replace(
            estimates, panel=training_panel, target_mask=hidden, fitted_range=None
        )
        round_scores.append(_compute_scores(held_out, panel.values[gaps.row, gaps.variable]))
    scores = np.concatenate(round_scores)

    has_score = np.isfinite(scores)
    gaps = holdout.gaps.select(has_score)
    for variable, cells in gaps.group_by_variable():
        quantile = np.quantile(scores[has_score][cells], _LEVEL)
        gap_count = gaps.select(cells).count_distinct()
        factors[variable] = max(quantile, 1) ** (gap_count / (gap_count + _PRIOR_GAP_COUNT))
    return factors


def _compute_scores(
    estimates: EnsembleEstimates, truth: Float[np.ndarray, "cells"]
) -> Float[np.ndarray, "cells"]:
    """Return each error divided by the interval's half-width on its side, or NaN without one."""
    normal_scores = compute_critical_value(_LEVEL) * np.array([[-1], [1]])
    lower, upper = estimates.transform_normal_scores(normal_scores)
    half_widths = np.abs(np.where(truth < estimates.fill, lower, upper) - estimates.fill)
    return np.abs(truth - estimates.fill) / np.where(half_widths > 0, half_widths, np.nan)
