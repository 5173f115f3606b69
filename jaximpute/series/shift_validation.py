"""Validation of a fitted ensemble on a table whose values leave the fitted distribution.

Leaving that distribution is no fault in itself, because every trend does. It only triggers a
measurement: some of the table's observations are held out, and the ensemble must predict them about
as well as linear interpolation does.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.errors import warn
from jaximpute.panel import Panel
from jaximpute.series.ensemble import BASELINE_INDEX, Ensemble
from jaximpute.series.ensemble_estimates import EnsembleEstimates
from jaximpute.series.holdout import NEVER_HELD_OUT, Holdout
from jaximpute.series.variogram import compute_variogram
from jaximpute.tables.scaling import Scaling
from jaximpute.tables.thresholds import MAX_SPREAD_RATIO

# The ensemble fails if its held-out error exceeds this multiple of linear interpolation's. On a
# random walk the two are equal, and the margin covers the sampling error.
_MAX_ERROR_RATIO = 1.25
# A short table is split up to this many times, to hold out enough gaps.
_MAX_ROUNDS = 8


class ShiftValidation(NamedTuple):
    """The result of `validate_shifted_variables`.

    Attributes:
      is_rejected: The variables to interpolate linearly, and to hide from the other methods.
      is_discontinuous: The variables that start far from the fitted range, unlike a trend.
      change_ratios: For a shifted variable, its typical change divided by the fitted one. For the
        others, 1.
    """

    is_rejected: Bool[np.ndarray, "variables"]
    is_discontinuous: Bool[np.ndarray, "variables"]
    change_ratios: Float[np.ndarray, "variables"]

    def warn_of_other_units(self, names: list[str]) -> None:
        """Warn of the variables that may be in other units. `names` has each one's column."""
        outcomes = [
            (self.is_rejected, "They are filled by linear interpolation."),
            (
                self.is_discontinuous & ~self.is_rejected,
                "The model still fills them, because it predicts them well.",
            ),
        ]
        for mask, outcome in outcomes:
            columns = sorted({names[index] for index in np.flatnonzero(mask)})
            if columns:
                warn(
                    f"{', '.join(map(repr, columns))}: the readings are far from those the model "
                    f"was fitted on, and may be in other units. {outcome}"
                )


def validate_shifted_variables(
    ensemble: Ensemble, scaling: Scaling, panel: Panel, is_shifted: Bool[np.ndarray, "variables"]
) -> ShiftValidation:
    """Decide by held-out error whether `ensemble` can fill the variables in `is_shifted`.

    Args:
      ensemble, scaling: The fitted state.
      panel: The standardised data.
      is_shifted: The result of `Scaling.find_shifted_variables`. If it is all False, the function
        does not read `panel`.

    Returns:
      The decision for each variable.
    """
    change_ratios = np.ones(panel.variable_count)
    if not is_shifted.any():
        return ShiftValidation(is_shifted, is_shifted, change_ratios)

    variogram = compute_variogram(panel.with_values(panel.values[:, is_shifted]))
    change_ratios[is_shifted] = variogram[:, 0] / ensemble.variogram[is_shifted, 0]
    # Changes of another order of magnitude corrupt the fills of every correlated variable.
    is_rejected = np.abs(np.log(change_ratios)) > np.log(MAX_SPREAD_RATIO)
    is_discontinuous = is_shifted & ~scaling.is_near_range(_get_initial_values(panel, scaling))
    is_pending = is_shifted & ~is_rejected
    if is_pending.any():
        errors, baseline_errors = _sum_held_out_errors(ensemble, panel, is_shifted, is_rejected)
        # A discontinuity suggests other units, so the ensemble gets no margin there.
        max_ratios = np.where(is_discontinuous, 1, _MAX_ERROR_RATIO)
        is_inaccurate = errors >= max_ratios * baseline_errors
        harms_others = errors[~is_shifted].sum() > baseline_errors[~is_shifted].sum()
        is_rejected |= is_pending & (is_inaccurate | (is_discontinuous & harms_others))
    return ShiftValidation(is_rejected, is_discontinuous, change_ratios)


def _get_initial_values(panel: Panel, scaling: Scaling) -> Float[np.ndarray, "variables"]:
    """Return the median over subjects of each variable's first observation, in its own units."""
    variables = np.arange(panel.variable_count)
    first_values = np.ma.masked_invalid(panel.values[panel.observed_spans[0], variables])
    return scaling.restore(np.ma.median(first_values, axis=0).filled(0), variables)


def _sum_held_out_errors(
    ensemble: Ensemble,
    panel: Panel,
    is_shifted: Bool[np.ndarray, "variables"],
    is_rejected: Bool[np.ndarray, "variables"],
) -> Float[np.ndarray, "2 variables"]:
    """Return the total absolute errors of `ensemble` and of its baseline, on a new holdout."""
    variable_count = panel.variable_count
    mask_sources = np.where(is_rejected, NEVER_HELD_OUT, np.arange(variable_count))
    holdout = Holdout.sample(panel, mask_sources, seed=0, min_rounds=1, max_rounds=_MAX_ROUNDS)
    baseline = ensemble.candidates[BASELINE_INDEX]
    sums = np.zeros((2, variable_count))
    for hidden, training_panel, gaps in holdout.rounds:
        truth = panel.values[gaps.row, gaps.variable]
        estimates = EnsembleEstimates(
            ensemble,
            training_panel,
            hidden,
            is_shifted,
            is_rejected,
            change_ratios=np.ones(variable_count),
            outlier_threshold=np.full(variable_count, np.inf),
        )
        baseline_fill = baseline.estimate(training_panel, hidden).quantiles[:, 0]
        for index, fill in enumerate([estimates.fill, baseline_fill]):
            sums[index] += np.bincount(gaps.variable, np.abs(fill - truth), variable_count)
    return sums
