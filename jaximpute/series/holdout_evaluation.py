"""Fitting one method without the held-out observations, and estimating them with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Float

from jaximpute import registry
from jaximpute.calibration.comparison import compute_paired_z_scores
from jaximpute.calibration.conformal import Estimate
from jaximpute.classical.gaussian.model import Gaussian
from jaximpute.classical.gaussian.warp import STRONG_CURVATURE
from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel
from jaximpute.series.candidates import Candidate
from jaximpute.series.holdout import Holdout
from jaximpute.series.pooling import MIN_ROWS_PER_ROTATED_VARIABLE, Pooling

if TYPE_CHECKING:
    from jaximpute.series.network_training import NetworkTrainer

# A pooling is accepted if it reduces the error by _MIN_RELATIVE_GAIN with a z-score above
# _MIN_Z_SCORE, either on all gaps or on those longer than _LONG_GAP_LENGTH.
_MIN_RELATIVE_GAIN = 0.02
_MIN_Z_SCORE = 2.2
_LONG_GAP_LENGTH = 4.5
# Long gaps can be too few for that test, so it is also accepted below this error ratio.
_DECISIVE_ERROR_RATIO = 0.85
# The maximum error ratio at which `SubjectsAsColumns` replaces `SharedTrend`. With calendar periods
# the subjects are known to share a time axis, and the reciprocal applies.
_REPLACEMENT_ERROR_RATIO = 0.9
# The final fit of a table with at most this many cells runs twice the EM iterations.
_MAX_EXTENDED_FIT_CELLS = 2**12
# The mixing matrix of the rotated model is estimated for at most this many variables.
_MAX_ROTATED_VARIABLES = 64


class Evaluation(NamedTuple):
    """One method's estimates of the held-out cells.

    Attributes:
      candidates: The method as it was fitted for each round.
      quantiles: Its estimates in each round.
      fit_function: Fits the same method to another panel; None if it is never refitted.
      refitted: The method as it was fitted to all observations, if it was.
    """

    candidates: list[Candidate]
    quantiles: list[Float[np.ndarray, "_cells _levels"]]
    fit_function: Callable[..., Candidate] | None = None
    refitted: Candidate | None = None

    @classmethod
    def run(cls, candidates: list[Candidate], holdout: Holdout) -> Evaluation:
        """Estimate each round's held-out cells with the corresponding one of `candidates`."""
        quantiles = []
        for candidate, (_, panel, gaps) in zip(candidates, holdout.rounds, strict=True):
            quantiles.append(candidate.estimate(panel, gaps.to_mask(panel)).quantiles)
        return cls(candidates, quantiles)

    @property
    def fill(self) -> Float[np.ndarray, "cells"]:
        """The point estimates of all rounds, concatenated."""
        return Estimate.from_quantiles(np.concatenate(self.quantiles)).fill

    @property
    def pooling(self) -> Pooling | None:
        """The pooling as it was fitted in the first round."""
        return self.candidates[0].pooling

    @property
    def final_candidate(self) -> Candidate:
        """The candidate that goes into the ensemble."""
        return self.refitted or self.candidates[0]

    def compute_spread(
        self, holdout: Holdout, variogram: Float[np.ndarray, "variables octaves"]
    ) -> Float[np.ndarray, "2 cells"]:
        """Return the uncalibrated spreads of all rounds, concatenated."""
        rounds = zip(self.candidates, holdout.rounds, self.quantiles, strict=True)
        spreads = [
            candidate.compute_spread(panel, gaps, quantiles, variogram, is_approximate=True)
            for candidate, (_, panel, gaps), quantiles in rounds
        ]
        return np.hstack(spreads)

    def refit_on(self, panel: Panel) -> Evaluation:
        """Return a copy with `refitted` fitted to `panel`, if there is a `fit_function`."""
        if self.fit_function is None:
            return self
        iteration_factor = 2 if panel.values.size <= _MAX_EXTENDED_FIT_CELLS else 1
        return self._replace(refitted=self.fit_function(panel, iteration_factor=iteration_factor))


def evaluate_simple_method(name: str, holdout: Holdout) -> Evaluation:
    """Evaluate a classical method with so few parameters that one fit serves every round."""
    panel = holdout.rounds[0].training_panel
    fit_method = registry.load_method(name, registry.CLASSICAL_METHODS)
    candidate = Candidate(name, fit_method(panel), np.ones(panel.variable_count))
    return Evaluation.run([candidate] * len(holdout.rounds), holdout)


def evaluate_gaussian(
    holdout: Holdout, pooling_type: type[Pooling] | None = None, is_rotated: bool = False
) -> Evaluation:
    """Evaluate a Gaussian model, which is fitted separately for each round."""
    fit_function = functools.partial(
        _fit_gaussian, pooling_type=pooling_type, is_rotated=is_rotated
    )
    candidates = [fit_function(holdout_round.training_panel) for holdout_round in holdout.rounds]
    return Evaluation.run(candidates, holdout)._replace(fit_function=fit_function)


def evaluate_rotated_gaussian(holdout: Holdout, unrotated: Evaluation) -> Evaluation | None:
    """Evaluate the rotated variant of a Gaussian model, with the same pooling.

    Returns:
      None if that variant would be the same model, or there are too many variables to fit it.
    """
    panel = holdout.rounds[0].training_panel
    pooling_type = None
    if unrotated.pooling is not None:
        panel = unrotated.pooling.apply(panel).panel
        pooling_type = type(unrotated.pooling)

    row_count, variable_count = panel.values.shape
    if variable_count > min(_MAX_ROTATED_VARIABLES, row_count / MIN_ROWS_PER_ROTATED_VARIABLE):
        return None
    if variable_count == 1:
        # The variants then differ only in that the rotated one drops a weak warp.
        model = cast(Gaussian, unrotated.candidates[0].method)
        has_weak_warp = 0 < abs(model.scaler.warp.curvature[0]) < STRONG_CURVATURE
        if not has_weak_warp:
            return None
    return evaluate_gaussian(holdout, pooling_type, is_rotated=True)


def evaluate_best_pooling(
    holdout: Holdout, unpooled: Evaluation, pooling_types: list[type[Pooling]]
) -> Evaluation | None:
    """Evaluate a Gaussian model with each of `pooling_types`.

    Returns:
      The best evaluation, or None if none is significantly better than `unpooled`.
    """
    unpooled_errors = np.abs(unpooled.fill - holdout.truth)
    has_periods = bool(holdout.rounds[0].training_panel.periods)
    replacement_factor = 1 / _REPLACEMENT_ERROR_RATIO if has_periods else _REPLACEMENT_ERROR_RATIO

    best_evaluation = None
    max_ratio = np.inf
    for pooling_type in pooling_types:
        evaluation = evaluate_gaussian(holdout, pooling_type)
        errors = np.abs(evaluation.fill - holdout.truth)
        ratio = _compute_error_ratio(errors, unpooled_errors, holdout.gaps)
        z_score = _compute_gain_z_score(errors, unpooled_errors, holdout.gaps)
        is_significant = ratio < _DECISIVE_ERROR_RATIO or z_score > _MIN_Z_SCORE
        if is_significant and ratio < max_ratio:
            best_evaluation = evaluation
            max_ratio = ratio * replacement_factor
    return best_evaluation


def evaluate_network(
    trainer: NetworkTrainer, panel: Panel, holdout: Holdout, pooling: Pooling | None
) -> Evaluation:
    """Train a network without the cells of the single round of `holdout`, and evaluate it."""
    network = trainer.train(panel, holdout, pooling)
    candidate = Candidate(trainer.name, network, np.ones(panel.variable_count), pooling=pooling)
    return Evaluation.run([candidate], holdout)


def _fit_gaussian(
    panel: Panel, pooling_type: type[Pooling] | None, is_rotated: bool, iteration_factor: int = 1
) -> Candidate:
    """Fit a pooling of `pooling_type`, if that is not None, and a Gaussian model to its output."""
    spread_scale = np.ones(panel.variable_count)
    pooling = None
    if pooling_type is not None:
        pooling = pooling_type.fit(panel)
        panel = pooling.apply(panel).panel
    model = Gaussian.fit(panel, is_rotated, iteration_factor)
    return Candidate(registry.GAUSSIAN_METHOD, model, spread_scale, pooling=pooling)


def _compute_error_ratio(
    errors: Float[np.ndarray, "cells"], reference_errors: Float[np.ndarray, "cells"], gaps: Gaps
) -> float:
    """Return the ratio of total errors, averaged over variables so that each counts equally."""
    totals = np.bincount(gaps.variable, errors)
    reference_totals = np.bincount(gaps.variable, reference_errors)
    return float(np.mean((totals + 1e-9) / (reference_totals + 1e-9)))


def _compute_gain_z_score(
    errors: Float[np.ndarray, "cells"], reference_errors: Float[np.ndarray, "cells"], gaps: Gaps
) -> float:
    """Return the z-score of the relative gain, with equal weight for each gap.

    It is the larger of those on all gaps and on long gaps, where pooling helps most.
    """
    gains = (1 - _MIN_RELATIVE_GAIN) * reference_errors - errors
    relative_gains = gains / (reference_errors + errors + 1e-9)
    weighted_gains = relative_gains * gaps.compute_evidence_weights() ** 2
    long_gap_gains = np.where(gaps.length > _LONG_GAP_LENGTH, weighted_gains, 0)
    (overall_z_score,) = compute_paired_z_scores(weighted_gains, gaps.gap_id)
    (long_gap_z_score,) = compute_paired_z_scores(long_gap_gains, gaps.gap_id)
    return max(overall_z_score, long_gap_z_score)
