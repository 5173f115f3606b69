"""A regression of each cell's error scale on the observations around it.

The logarithm of the factor on the spread is linear in a few features. The coefficients maximise the
Laplace likelihood of the held-out errors: first for all variables together, and then for each
variable, with a Gaussian prior centred on the pooled result.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import csr_array

from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel
from jaximpute.series.seasonal_windows import compute_seasonal_mean

# Column indices in the result of `compute_features`.
IS_FLAT_FEATURE = 0
_EXTRAPOLATION_FEATURE = 4
_SEASONAL_FEATURE = 5

# Local volatility is the mean of this many absolute changes on each side of a gap.
_WINDOW_SIZES = (2, 12)
# Seasonal volatility is measured over this many cycles on each side of a cell. It is shrunk
# towards the subject's volatility with the weight of a few cycles, because a table may be short.
_SEASONAL_WINDOW_SIZE = 14
_PRIOR_CYCLE_COUNT = 3
# Added to the ratio of local to subject volatility, because a flat period may end within the gap.
_VOLATILITY_OFFSET = 0.1
# The subject volatility of a variable that never changes.
_DEFAULT_VOLATILITY = 0.5
# The prior precision of the coefficients, in units of independent errors.
_POOLED_PRIOR_PRECISION = 10.0
_VARIABLE_PRIOR_PRECISION = 60.0
# Normalised errors are clipped to this, so that one outlier cannot determine the fit.
_MAX_NORMALISED_ERROR = 8.0
_ITERATION_COUNT = 10
# The future may differ from every held-out trailing gap, so the spread of an extrapolation also
# grows with this power of its distance.
_EXTRAPOLATION_EXPONENT = 0.2
# The spread is at most a multiple of the subject's range, taken as at least _MIN_RANGE standard
# deviations. An extrapolated trend needs the larger multiple.
_MIN_RANGE = 4
_MAX_INTERPOLATION_SPREAD = 0.5
_MAX_EXTRAPOLATION_SPREAD = 2


class VarianceModel(NamedTuple):
    """A log-linear model of the factor on the spread, for each variable.

    Attributes:
      feature_means: The features' means over the held-out cells, which centre them.
      coefficients: The intercept, followed by the coefficient of each feature.
    """

    feature_means: Float[np.ndarray, "variables features"]
    coefficients: Float[np.ndarray, "variables features+1"]

    @classmethod
    def fit(
        cls,
        features: Float[np.ndarray, "cells features"],
        scores: Float[np.ndarray, "cells"],
        gaps: Gaps,
        variable_count: int,
    ) -> VarianceModel:
        """Fit the model to `scores`, the absolute held-out errors in units of the spread."""
        weights = gaps.compute_evidence_weights() ** 2
        weight_sums = np.bincount(gaps.variable, weights, variable_count)[:, None]
        feature_sums = np.array(
            [np.bincount(gaps.variable, weights * column, variable_count) for column in features.T]
        ).T
        # A variable without held-out cells gets the mean over all cells.
        feature_means = (feature_sums + 1e-6 * features.mean(axis=0)) / (weight_sums + 1e-6)
        design = np.column_stack([np.ones(len(scores)), features - feature_means[gaps.variable]])

        # Without evidence, the errors are proportional to the seasonal volatility.
        prior_mean = np.zeros((1, design.shape[1]))
        prior_mean[:, 1 + _SEASONAL_FEATURE] = 1
        pooled_coefficients = _fit_log_scale_regression(
            design,
            scores,
            weights,
            groups=np.zeros_like(gaps.variable),
            prior_mean=prior_mean,
            prior_precision=_POOLED_PRIOR_PRECISION,
        )
        coefficients = _fit_log_scale_regression(
            design,
            scores,
            weights,
            groups=gaps.variable,
            prior_mean=pooled_coefficients.repeat(variable_count, axis=0),
            prior_precision=_VARIABLE_PRIOR_PRECISION,
        )
        # The factor must not decrease with the distance of an extrapolation.
        column = 1 + _EXTRAPOLATION_FEATURE
        coefficients[:, column] = coefficients[:, column].clip(min=0)
        return cls(feature_means, coefficients)

    def add_extrapolation_margin(self) -> VarianceModel:
        """Return a model that widens extrapolations further, for use after calibration."""
        coefficients = self.coefficients.copy()
        coefficients[:, 1 + _EXTRAPOLATION_FEATURE] += _EXTRAPOLATION_EXPONENT
        # The intercept offsets the centring, so that interpolated cells are unchanged.
        feature_mean = self.feature_means[:, _EXTRAPOLATION_FEATURE]
        coefficients[:, 0] += _EXTRAPOLATION_EXPONENT * feature_mean
        return self._replace(coefficients=coefficients)

    def predict_factors(
        self, features: Float[np.ndarray, "cells features"], variables: Int[np.ndarray, "cells"]
    ) -> Float[np.ndarray, "cells"]:
        """Return the factor on each cell's spread."""
        coefficients = self.coefficients[variables]
        centred = features - self.feature_means[variables]
        return np.exp(coefficients[:, 0] + (coefficients[:, 1:] * centred).sum(axis=1))


def compute_features(panel: Panel, gaps: Gaps) -> Float[np.ndarray, "cells features"]:
    """Return the inputs of a `VarianceModel` for the cells of `gaps`.

    The columns are: 1 if the nearest observations are all equal; the log of the subject's
    volatility; the log of the relative local volatility in each window; the log of one plus the
    distance of an extrapolation; and the log of the relative volatility at the cell's time of day.
    """
    volatilities = np.empty((1 + len(_WINDOW_SIZES), len(gaps.row)))
    seasonal_ratios = np.ones(len(gaps.row))
    for variable, cells in gaps.group_by_variable():
        if panel.periods:
            seasonal_ratios[cells] = _compute_seasonal_ratios(panel, variable, gaps.row[cells])
        volatilities[:, cells] = _compute_volatilities(panel, variable, gaps.row[cells])
    subject_volatility = volatilities[0]
    local_volatilities = volatilities[1:]

    is_flat = local_volatilities[0] < 1e-9
    # Local volatility is less informative for a cell that is far from the observations.
    decay = np.array([size / (size + gaps.distance) for size in _WINDOW_SIZES])
    log_ratios = np.log(local_volatilities / subject_volatility + _VOLATILITY_OFFSET) * decay
    has_extrapolation_distance = gaps.is_extrapolated & np.isfinite(gaps.distance)
    log_distance = np.log1p(np.where(has_extrapolation_distance, gaps.distance, 0))
    return np.column_stack(
        [
            is_flat,
            np.log(subject_volatility),
            *log_ratios,
            log_distance,
            np.log(seasonal_ratios + _VOLATILITY_OFFSET),
        ]
    )


def compute_max_spread(panel: Panel, gaps: Gaps) -> Float[np.ndarray, "cells"]:
    """Return an upper bound on each cell's spread, from the range of its subject's observations.

    Without it, the spread of a skewed variable can far exceed every observed value.
    """
    minima, maxima = panel.subject_value_ranges
    ranges = np.fmax(maxima - minima, _MIN_RANGE)[panel.subject_of_row[gaps.row], gaps.variable]
    factors = np.where(gaps.is_extrapolated, _MAX_EXTRAPOLATION_SPREAD, _MAX_INTERPOLATION_SPREAD)
    return factors * ranges


def _compute_volatilities(
    panel: Panel, variable: int, rows: Int[np.ndarray, "cells"]
) -> list[Float[np.ndarray, "cells"]]:
    """Return the mean absolute change in each row's subject, and then in each window around it."""
    change_rows, changes = panel.compute_variable_changes(variable)
    cumulative_changes = np.append(0, np.cumsum(changes))

    def average_changes(
        start: np.ndarray, end: np.ndarray, default: np.ndarray | float
    ) -> np.ndarray:
        sums = cumulative_changes[end] - cumulative_changes[start]
        return np.where(end > start, sums / np.maximum(end - start, 1), default)

    total_change = cumulative_changes[-1]
    overall_volatility = total_change / len(changes) if total_change else _DEFAULT_VOLATILITY
    subjects = panel.subject_of_row[rows]
    subject_offsets = np.searchsorted(change_rows, panel.offsets)
    subject_start = subject_offsets[subjects]
    subject_end = subject_offsets[subjects + 1]
    subject_volatility = average_changes(subject_start, subject_end, overall_volatility) + 1e-6

    volatilities = [subject_volatility]
    positions = np.searchsorted(change_rows, rows)
    for size in _WINDOW_SIZES:
        window_start = np.maximum(positions - size, subject_start)
        window_end = np.minimum(positions + size, subject_end)
        volatilities.append(average_changes(window_start, window_end, subject_volatility))
    return volatilities


def _compute_seasonal_ratios(
    panel: Panel, variable: int, rows: Int[np.ndarray, "cells"]
) -> Float[np.ndarray, "cells"]:
    """Return the volatility at each row's phase of the shortest cycle, relative to all phases.

    It is the mean absolute deviation of the second differences from their own seasonal mean,
    because what recurs in every cycle is predictable. The ratio is 1 where there is no evidence.
    """
    differences = np.diff(panel.values[:, variable], n=2)
    is_within_subject = panel.subject_of_row[2:] == panel.subject_of_row[:-2]
    is_defined = ~np.isnan(differences) & is_within_subject
    differences = differences[is_defined]
    centre_rows = 1 + np.flatnonzero(is_defined)
    average_by_phase = functools.partial(
        compute_seasonal_mean, panel, panel.periods[0], centre_rows
    )
    seasonal_means = average_by_phase(differences, centre_rows, _SEASONAL_WINDOW_SIZE)
    deviations = np.abs(differences - seasonal_means) + 1e-6
    subjects = panel.subject_of_row[centre_rows]
    subject_means = np.bincount(subjects, deviations)[subjects] / np.bincount(subjects)[subjects]
    excess_ratios = deviations / subject_means - 1
    return 1 + average_by_phase(excess_ratios, rows, _SEASONAL_WINDOW_SIZE, _PRIOR_CYCLE_COUNT)


def _fit_log_scale_regression(
    design: Float[np.ndarray, "cells terms"],
    scores: Float[np.ndarray, "cells"],
    weights: Float[np.ndarray, "cells"],
    groups: Int[np.ndarray, "cells"],
    prior_mean: Float[np.ndarray, "groups terms"],
    prior_precision: float,
) -> Float[np.ndarray, "groups terms"]:
    """Fit ``log E[score] = design @ coefficients`` in all groups at once, by Fisher scoring."""
    group_count, term_count = prior_mean.shape
    # A sparse design matrix in which each group has its own block of columns.
    column_indices = groups[:, None] * term_count + np.arange(term_count)
    row_offsets = np.arange(len(design) + 1) * term_count
    block_design = csr_array(
        (design.ravel(), column_indices.ravel(), row_offsets), shape=(len(design), prior_mean.size)
    )
    block_design_transposed = block_design.T
    information = block_design_transposed @ (design * weights[:, None])
    information = information.reshape(group_count, term_count, term_count)
    inverse_information = np.linalg.inv(information + prior_precision * np.eye(term_count))

    coefficients = prior_mean.copy()
    for _ in range(_ITERATION_COUNT):
        log_scales = (block_design @ coefficients.ravel()).clip(-30, 30)
        normalised_errors = (scores * np.exp(-log_scales)).clip(max=_MAX_NORMALISED_ERROR)
        gradient = block_design_transposed @ (weights * (normalised_errors - 1))
        gradient = gradient.reshape(group_count, term_count)
        gradient -= prior_precision * (coefficients - prior_mean)
        update = (inverse_information @ gradient[..., None])[..., 0]
        coefficients += update.clip(-0.5, 0.5)
    return coefficients
