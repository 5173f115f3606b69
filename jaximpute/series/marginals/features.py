"""The predictors of a missing cell's latent value: its fill, and the observations around it."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaximpute.calibration.censored_regression import Features
from jaximpute.calibration.conformal import Estimate
from jaximpute.gap_statistics import GapKind, Gaps
from jaximpute.panel import Panel
from jaximpute.series.marginals.distribution import Marginal
from jaximpute.series.seasonal_windows import compute_seasonal_mean

# The sizes of the nested regressions. The first uses only the two nearest observations, and gives
# the marginal itself far from them. The second adds an intercept and the ensemble's estimate. The
# third adds the calendar cycles, which the simple methods do not model.
TERM_COUNTS = (1, 4, None)

# A cell's seasonal mean is that of this many observations at its phase, on each side.
_SEASONAL_WINDOW_SIZE = 4
# Only the shortest cycles, such as the day and the week, have enough repetitions near a gap.
_CYCLE_COUNT = 2
# Added to the ensemble's spread, which is almost 0 wherever its fill is at a periodic floor.
_SPREAD_OFFSET = 0.01


def compute_features(marginal: Marginal, panel: Panel, gaps: Gaps, estimate: Estimate) -> Features:
    """Return the features of `gaps`, which are in one variable and have this `estimate`."""
    variable = gaps.variable[0]
    observed_rows = np.flatnonzero(panel.observed[:, variable])
    scores = np.zeros(len(panel.values))
    scores[observed_rows] = marginal.encode_score(panel.values[observed_rows, variable])
    fill, lower_spread, upper_spread = estimate
    fill_scores = marginal.encode_score(fill)
    spread_scores = np.log((lower_spread + upper_spread) / 2 + _SPREAD_OFFSET)
    bridge_mean, bridge_std = _condition_on_neighbours(
        panel, gaps, scores, marginal.autocorrelation
    )
    ones = np.ones(len(fill))
    is_outage = gaps.kind == GapKind.OUTAGE
    # In an outage the fill has no other variable to use, so it is less reliable.
    location_terms = [bridge_mean, ones, fill_scores, is_outage * (fill_scores - bridge_mean)]
    scale_terms = [np.log(bridge_std), ones, fill_scores, spread_scores]
    for period in panel.periods[:_CYCLE_COUNT]:
        seasonal_mean = compute_seasonal_mean(
            panel, period, observed_rows, scores[observed_rows], gaps.row, _SEASONAL_WINDOW_SIZE
        )
        location_terms.append(seasonal_mean)
        scale_terms.append(seasonal_mean)
    return Features(np.column_stack(location_terms), np.column_stack(scale_terms))


def _condition_on_neighbours(
    panel: Panel, gaps: Gaps, scores: Float[np.ndarray, "rows"], autocorrelation: float
) -> tuple[Float[np.ndarray, "cells"], Float[np.ndarray, "cells"]]:
    """Return the mean and standard deviation of an AR(1) process, given its nearest `scores`."""
    rows = np.array([side[gaps.row, gaps.variable] for side in panel.neighbours])
    # Irregular rows can share a time, and would then have a standard deviation of 0.
    distances = np.abs(panel.times[rows] - panel.times[gaps.row]).clip(min=0.5)
    correlations = np.where(rows >= 0, autocorrelation**distances, 0)
    residual_variances = 1 - correlations**2
    determinant = 1 - correlations.prod(axis=0) ** 2
    weights = correlations * residual_variances[::-1] / determinant
    mean = (weights * scores[rows]).sum(axis=0)
    return mean, np.sqrt(residual_variances.prod(axis=0) / determinant)
