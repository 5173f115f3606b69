"""Fitting an `Ensemble`: weighting the evaluated candidates, and calibrating their intervals."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute import registry
from jaximpute.calibration.conformal import Estimate
from jaximpute.gap_statistics import LENGTH_EDGES, GapKind, Gaps
from jaximpute.panel import Panel
from jaximpute.registry import FitOptions
from jaximpute.series.candidate_selection import evaluate_candidates
from jaximpute.series.candidates import Candidate
from jaximpute.series.ensemble import BASELINE_INDEX, Ensemble
from jaximpute.series.ensemble_weights import fit_weights
from jaximpute.series.intervals import calibrate_intervals, compute_horizon, fit_spread_scale
from jaximpute.series.marginals.model import fit_marginal_models
from jaximpute.series.variogram import compute_variogram

# `auto` uses a short-range method for gaps up to this multiple of the longest held-out gap.
_MAX_LENGTH_FACTOR = 1.5
# Above an excess error of 1, a model predicts the nearby observations worse than the baseline.
_EXCESS_ERROR_RANGE = (1.0, 2.0)


class HeldOutFills(NamedTuple):
    """The held-out cells, with their true values and two estimates, clipped to the limits."""

    gaps: Gaps
    truth: Float[np.ndarray, "cells"]
    ensemble_fill: Float[np.ndarray, "cells"]
    baseline_fill: Float[np.ndarray, "cells"]


def fit_ensemble(
    panel: Panel,
    limits: Float[np.ndarray, "2 variables"],
    mask_sources: Int[np.ndarray, "variables"],
    options: FitOptions,
    label_output_count: int = 0,
    warm_start: Candidate | None = None,
    is_ordinal: Bool[np.ndarray, "variables"] | None = None,
) -> tuple[Ensemble, HeldOutFills]:
    """Evaluate the candidates on held-out gaps, weight them, and calibrate their intervals.

    Args:
      panel: The standardised data.
      limits: Fills are clipped to these before they are scored. They are equal for a constant.
      mask_sources: As for `Holdout.sample`.
      options: The method and its training options.
      label_output_count: The number of outputs of the network's label head, or 0 for none.
      warm_start: A fitted network to fine-tune, with the pooling that it was trained on.
      is_ordinal: The variables that may have a point mass. By default all.

    Returns:
      The ensemble, and its out-of-fold fills of the held-out cells.
    """
    holdout, evaluations = evaluate_candidates(
        panel, mask_sources, options, label_output_count, warm_start
    )
    gaps = holdout.gaps
    truth = holdout.truth
    candidates = [evaluation.final_candidate for evaluation in evaluations]
    fills = np.array([evaluation.fill for evaluation in evaluations])

    def fit_weights_on(cells: np.ndarray | slice) -> Float[np.ndarray, "variables kinds methods"]:
        return _fit_candidate_weights(
            candidates, options.method, fills[:, cells], truth[cells], gaps.select(cells), limits
        )

    # Two-fold cross-fitting: each fold gets the other's weights, so that its errors are unbiased.
    cell_weights = np.empty_like(fills)
    for fold in holdout.folds:
        cell_weights[:, fold] = fit_weights_on(~fold)[gaps.variable[fold], gaps.kind[fold]].T
    fill = (cell_weights * fills).sum(axis=0)
    lower_limits, upper_limits = limits[:, gaps.variable]
    held_out_fills = HeldOutFills(
        gaps,
        truth,
        ensemble_fill=fill.clip(lower_limits, upper_limits),
        baseline_fill=fills[BASELINE_INDEX].clip(lower_limits, upper_limits),
    )

    variogram = compute_variogram(panel)
    spreads = np.array(
        [evaluation.compute_spread(holdout, variogram) for evaluation in evaluations]
    )
    spread_scales = [
        fit_spread_scale(candidate_fill - truth, candidate_spread, gaps, panel.variable_count)
        for candidate_fill, candidate_spread in zip(fills, spreads, strict=True)
    ]
    scaled_spreads = spreads * np.array(spread_scales)[:, None, gaps.variable]
    lower_spread, upper_spread = (scaled_spreads ** cell_weights[:, None]).prod(axis=0)
    scores = Estimate(fill, lower_spread, upper_spread).compute_nonconformity(truth)
    # If the truth is at a limit, a fill beyond that limit is exact after clipping.
    scores[held_out_fills.ensemble_fill == truth] = 0
    variance_model, calibration = calibrate_intervals(scores, holdout, _is_constant(limits))

    # Any other method keeps the fills that define it.
    may_adjust_fill = options.method in (registry.AUTO_METHOD, registry.GAUSSIAN_METHOD)
    estimate = Estimate(held_out_fills.ensemble_fill, lower_spread, upper_spread)
    marginal_models, adjusted_fill = fit_marginal_models(
        panel, holdout, estimate, is_ordinal, may_adjust_fill
    )

    calibrated_candidates = [
        dataclasses.replace(candidate, spread_scale=spread_scale, calibration=calibration)
        for candidate, spread_scale in zip(candidates, spread_scales, strict=True)
    ]
    ensemble = Ensemble(
        candidates=tuple(calibrated_candidates),
        weights=fit_weights_on(slice(None)),
        max_gap_lengths=_compute_max_gap_lengths(candidates, options.method, gaps, panel),
        variogram=variogram,
        length_edges=LENGTH_EDGES,
        variance_model=variance_model,
        horizon=compute_horizon(panel),
        marginal_models=marginal_models,
        excess_error_range=_EXCESS_ERROR_RANGE,
    )
    return ensemble, held_out_fills._replace(ensemble_fill=adjusted_fill)


def get_network_name(method: str) -> str:
    """Return the name of the network that `method` trains, if it trains one."""
    return registry.AUTO_NETWORK if method == registry.AUTO_METHOD else method


def _is_constant(limits: Float[np.ndarray, "2 variables"]) -> Bool[np.ndarray, "variables"]:
    return limits[0] == limits[1]


def _fit_candidate_weights(
    candidates: list[Candidate],
    method: str,
    fills: Float[np.ndarray, "candidates cells"],
    truth: Float[np.ndarray, "cells"],
    gaps: Gaps,
    limits: Float[np.ndarray, "2 variables"],
) -> Float[np.ndarray, "variables kinds candidates"]:
    """Fit the weights of all `candidates` for `auto`, and otherwise of the variants of `method`.

    A constant variable is always filled by the baseline.
    """
    is_eligible = np.ones(len(candidates), bool)
    if method != registry.AUTO_METHOD:
        is_eligible = np.array([candidate.name == method for candidate in candidates])

    weights = np.zeros((limits.shape[1], len(GapKind), len(candidates)))
    if np.count_nonzero(is_eligible) > 1:
        prior = _compute_prior_weights(candidates)[is_eligible]
        weights[..., is_eligible] = fit_weights(fills[is_eligible], truth, gaps, limits, prior)
    else:
        weights[..., is_eligible] = 1
    weights[_is_constant(limits)] = np.eye(len(candidates))[BASELINE_INDEX]
    return weights


def _compute_prior_weights(candidates: list[Candidate]) -> Float[np.ndarray, "candidates"]:
    """Return equal weights on the Gaussian candidates that are pooled as the last candidate is."""
    is_gaussian = np.array([candidate.spec.is_gaussian for candidate in candidates])
    is_pooled = np.array([candidate.pooling is not None for candidate in candidates])
    is_preferred = is_gaussian & (is_pooled == is_pooled[-1])
    return np.where(is_preferred, 1 / np.count_nonzero(is_preferred), 0)


def _compute_max_gap_lengths(
    candidates: list[Candidate], method: str, gaps: Gaps, panel: Panel
) -> Float[np.ndarray, "candidates variables"]:
    """Return the length of the longest gap that each candidate may fill."""
    max_lengths = np.full((len(candidates), panel.variable_count), np.inf)
    if method == registry.AUTO_METHOD:
        max_held_out_lengths = np.zeros(panel.variable_count)
        np.maximum.at(max_held_out_lengths, gaps.variable, gaps.length)
        is_short_range = [candidate.spec.is_short_range for candidate in candidates]
        max_lengths[is_short_range] = _MAX_LENGTH_FACTOR * max_held_out_lengths
    return max_lengths
