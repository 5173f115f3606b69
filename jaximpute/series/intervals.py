"""Calibrating the candidates' spreads to prediction intervals, with the held-out errors."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.calibration.conformal import MIN_CALIBRATION_GAPS, Calibration
from jaximpute.gap_statistics import BIN_SHAPE, LENGTH_EDGES, Gaps
from jaximpute.panel import Panel
from jaximpute.series.holdout import Holdout
from jaximpute.series.variance_model import IS_FLAT_FEATURE, VarianceModel, compute_features

# A variable's horizon is this multiple of the time span of its observations.
_HORIZON_FACTOR = 2
# A fill with a nonconformity score of at most this counts as exact.
_EXACT_SCORE = 0.01
# A spread scale is shrunk towards 1, as if there were this many more cells with that scale.
_PRIOR_CELL_COUNT = 5
# The geometric centre of each class of gap length. Each edge is about three times the previous one.
_CLASS_LENGTHS = np.sqrt(3) * np.array([0, *LENGTH_EDGES])


def fit_spread_scale(
    errors: Float[np.ndarray, "cells"],
    spread: Float[np.ndarray, "2 cells"],
    gaps: Gaps,
    variable_count: int,
) -> Float[np.ndarray, "variables"]:
    """Return the factor that makes each variable's mean `spread` equal its mean absolute error."""
    error_sums = np.bincount(gaps.variable, np.abs(errors), variable_count)
    spread_sums = np.bincount(gaps.variable, spread.mean(axis=0), variable_count)
    cell_counts = np.bincount(gaps.variable, minlength=variable_count)
    prior_sums = _PRIOR_CELL_COUNT * spread_sums / np.maximum(cell_counts, 1) + 1e-12
    return (error_sums + prior_sums) / (spread_sums + prior_sums)


def calibrate_intervals(
    scores: Float[np.ndarray, "cells"], holdout: Holdout, is_constant: Bool[np.ndarray, "variables"]
) -> tuple[VarianceModel | None, Calibration | None]:
    """Fit a variance model to the nonconformity scores, and a calibration to its residuals.

    Args:
      scores: The held-out errors, in units of the spread.
      holdout: The cells of `scores`.
      is_constant: The variables whose cells are ignored.

    Returns:
      Both models, or None twice if there are too few gaps or a fold is empty.
    """
    is_usable = ~is_constant[holdout.gaps.variable]
    gaps = holdout.gaps.select(is_usable)
    scores = scores[is_usable]
    folds = [fold[is_usable] for fold in holdout.folds]
    if gaps.count_distinct() < MIN_CALIBRATION_GAPS or not all(fold.any() for fold in folds):
        return None, None
    round_features = [
        compute_features(holdout_round.training_panel, holdout_round.gaps)
        for holdout_round in holdout.rounds
    ]
    features = np.vstack(round_features)[is_usable]

    def fit_model_on(cells: np.ndarray | slice) -> VarianceModel:
        variable_count = len(is_constant)
        return VarianceModel.fit(features[cells], scores[cells], gaps.select(cells), variable_count)

    # Two-fold cross-fitting: each fold's scores are divided by the other fold's predictions.
    residual_scores = np.empty_like(scores)
    for fold in folds:
        factors = fit_model_on(~fold).predict_factors(features[fold], gaps.variable[fold])
        residual_scores[fold] = scores[fold] / factors

    # A fill that is exact at a limit or between equal observations, such as zero power at night,
    # would shrink the intervals of the cells that are uncertain.
    is_informative = scores > np.where(features[:, IS_FLAT_FEATURE], _EXACT_SCORE, 0)
    calibration = _fit_calibration(residual_scores[is_informative], gaps.select(is_informative))
    if calibration is not None:
        calibration = _add_estimation_margin(calibration, holdout.rounds[0].training_panel)
    return fit_model_on(slice(None)).add_extrapolation_margin(), calibration


def compute_horizon(panel: Panel) -> Float[np.ndarray, "variables"]:
    """Return the maximum distance from an observation at which a cell gets an interval.

    With several subjects it is infinite, because they show the error of a subject that has no
    observations at all.
    """
    if len(panel.lengths) > 1:
        return np.full(panel.variable_count, np.inf)
    start_rows, end_rows = panel.observed_spans[:, 0]
    return _HORIZON_FACTOR * (panel.times[end_rows - 1] - panel.times[start_rows] + 1)


def _add_estimation_margin(calibration: Calibration, panel: Panel) -> Calibration:
    """Widen the intervals of gaps that are long compared with the fitted data.

    The data has only ``n = observations / length`` independent spans of a gap's length. The level
    and the variance at that time scale are both estimated from them, and each adds about ``1 / n``
    to the predictive variance. The held-out gaps are too few to measure this.
    """
    observation_count = np.count_nonzero(panel.observed) / panel.variable_count
    span_counts = np.maximum(observation_count / np.maximum(_CLASS_LENGTHS, 1), 2)
    margins = np.sqrt(1 + 2 / span_counts)
    return calibration._replace(factors=calibration.factors * margins[:, None])


def _fit_calibration(scores: Float[np.ndarray, "cells"], gaps: Gaps) -> Calibration | None:
    """Fit a calibration, adding pseudo-observations if there are too few gaps.

    Their scores are quantiles of the exponential distribution, which the variance model assumes.
    """
    pseudo_count = max(MIN_CALIBRATION_GAPS - gaps.count_distinct(), 0)
    pseudo_indices = np.arange(pseudo_count)
    pseudo_scores = -np.log((pseudo_indices + 0.5) / max(pseudo_count, 1))
    pseudo_gap_ids = gaps.gap_id.max(initial=0) + 1 + pseudo_indices
    return Calibration.fit(
        np.append(scores, pseudo_scores),
        np.append(gaps.gap_id, pseudo_gap_ids),
        np.pad(gaps.compute_bin_indices(), (0, pseudo_count)),
        BIN_SHAPE,
        by_gap=True,
    )
