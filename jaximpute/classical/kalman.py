"""The Kalman smoother of a local linear trend for each variable, as in imputeTS's `na_kalman`.

The model is ``observation = level + noise``, where the level and its slope are random walks, and
the initial state is diffuse. The smoothed states solve one banded linear system, so LAPACK replaces
the forward and backward passes.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.optimize import minimize

from jaximpute.classical.simple import ClassicalMethod, interpolate_linear
from jaximpute.panel import Panel

_MIN_OBSERVATIONS = 3
# The variances are fitted to at most this many observations of each variable. A wide table uses
# fewer, to stay near the total.
_MIN_FIT_OBSERVATIONS = 300
_MAX_FIT_OBSERVATIONS = 3000
_TOTAL_FIT_OBSERVATIONS = 60_000
# With these ratios the smoother is close to linear interpolation.
_DEFAULT_VARIANCE_RATIOS = (1e4, 1e-8)
# Bounds on log10 of the two ratios. Wider bounds would make the system ill-conditioned.
_LOG_RATIO_BOUNDS = ((-6.0, 4.0), (-8.0, 3.0))
# The optimiser starts from whichever of these has the lowest deviance.
_INITIAL_LOG_RATIOS = ((3, -5), (0, -4), (-3, -4), (0, 0), (-4, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class Kalman(ClassicalMethod):
    """A fitted local linear trend model.

    Attributes:
      variance_ratios: The innovation variances of the level and of the slope, divided by the noise
        variance.
      min_observations: A subject with fewer observations of a variable is interpolated linearly.
    """

    variance_ratios: Float[np.ndarray, "variables 2"]
    min_observations: int = _MIN_OBSERVATIONS

    @classmethod
    def fit(cls, panel: Panel) -> Kalman:
        """Fit each variable's `variance_ratios` by maximum likelihood."""
        variance_ratios = np.tile(_DEFAULT_VARIANCE_RATIOS, (panel.variable_count, 1))
        is_usable = _has_enough_observations(panel, _MIN_OBSERVATIONS) & panel.observed
        for variable in range(panel.variable_count):
            rows = _truncate_fit_rows(panel, np.flatnonzero(is_usable[:, variable]))
            if len(rows) and np.ptp(panel.values[rows, variable]) > 0:
                variance_ratios[variable] = _TrendSystem(panel, rows, variable).fit_ratios()
        return cls(variance_ratios)

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        filled = interpolate_linear(panel)
        is_usable = _has_enough_observations(panel, self.min_observations)
        has_usable_gap = (is_usable & ~panel.observed).any(axis=0)
        for variable in np.flatnonzero(has_usable_gap).tolist():
            rows = np.flatnonzero(is_usable[:, variable])
            posterior = _TrendSystem(panel, rows, variable).smooth(self.variance_ratios[variable])
            filled[rows, variable] = posterior.states[::2]
        return np.where(panel.observed, panel.values, filled)


def _has_enough_observations(panel: Panel, min_count: int) -> Bool[np.ndarray, "rows variables"]:
    """Return whether each cell's subject has at least `min_count` observations of its variable."""
    return (panel.subject_sums(panel.observed) >= min_count)[panel.subject_of_row]


def _truncate_fit_rows(panel: Panel, rows: Int[np.ndarray, "rows"]) -> Int[np.ndarray, "fit_rows"]:
    """Return the prefix of `rows` to which one variable's variances are fitted."""
    max_count = min(_MAX_FIT_OBSERVATIONS, _TOTAL_FIT_OBSERVATIONS // panel.variable_count)
    max_count = max(max_count, _MIN_FIT_OBSERVATIONS)
    if len(rows) <= max_count:
        return rows
    # The prefix may end inside a subject, which must keep _MIN_OBSERVATIONS rows.
    subjects = panel.subject_of_row[rows]
    last_subject_start = np.searchsorted(subjects, subjects[max_count - 1])
    return rows[: max(max_count, last_subject_start + _MIN_OBSERVATIONS)]


class _Posterior(NamedTuple):
    """The result of smoothing.

    Attributes:
      states: The posterior mean, with level and slope interleaved.
      innovation_precisions: Of the level and the slope at each transition; 0 between subjects.
      log_determinant: Of the posterior precision matrix.
    """

    states: Float[np.ndarray, "states"]
    innovation_precisions: Float[np.ndarray, "2 transitions"]
    log_determinant: float


class _TrendSystem:
    """The banded normal equations for some rows of one variable. Subjects are independent."""

    def __init__(self, panel: Panel, rows: Int[np.ndarray, "rows"], variable: int) -> None:
        self.observed = panel.observed[rows, variable]
        self.values = np.nan_to_num(panel.values[rows, variable])
        self.is_same_subject = np.diff(panel.subject_of_row[rows]) == 0
        intervals = np.clip(np.diff(panel.times[rows]), 0.02, 1e4)
        self.intervals = np.where(self.is_same_subject, intervals, 1)

        # Over several time steps, the slope's innovation also moves the level. Subtracting that
        # part makes the two innovations independent.
        slope_effect = np.maximum(self.intervals - 1, 0) / 2
        ones = np.ones(len(rows) - 1)
        zeros = np.zeros(len(rows) - 1)
        # Each innovation as a linear function of (level, slope, next level, next slope).
        self.innovation_coefficients = np.array(
            [
                [-ones, slope_effect - self.intervals, ones, -slope_effect],
                [zeros, -ones, zeros, ones],
            ]
        )

    def smooth(self, variance_ratios: Float[np.ndarray, "2"]) -> _Posterior:
        """Solve for the posterior mean of the states, with a noise variance of 1."""
        level_ratio, slope_ratio = variance_ratios
        intervals = self.intervals
        level_rates = level_ratio + slope_ratio * np.maximum(intervals**2 - 1, 0) / 12
        variances = np.array([intervals * level_rates, intervals * slope_ratio])
        precisions = np.where(self.is_same_subject, 1 / variances, 0)

        state_count = 2 * len(self.values)
        right_hand_side = np.zeros(state_count)
        right_hand_side[::2] = self.values
        bands = np.zeros((4, state_count))
        bands[0, ::2] = self.observed
        coefficients = self.innovation_coefficients
        weighted_coefficients = coefficients * precisions[:, None]
        for offset in range(4):
            products = weighted_coefficients[:, offset, None] * coefficients[:, offset:]
            bands[: 4 - offset, offset : offset + state_count - 2 : 2] += products.sum(axis=0)
        # Without this jitter, rounding can make the Cholesky factorisation fail.
        bands[0] *= 1 + 1e-15

        factor = cholesky_banded(bands, lower=True, check_finite=False)
        states = cho_solve_banded((factor, True), right_hand_side, check_finite=False)
        return _Posterior(states, precisions, 2 * np.log(factor[0]).sum())

    def compute_deviance(self, log_ratios: np.ndarray | tuple[float, float]) -> float:
        """Return -2 log likelihood up to a constant, with the noise variance profiled out."""
        states, precisions, log_determinant = self.smooth(10.0 ** np.asarray(log_ratios))
        state_pairs = np.array([states[:-2:2], states[1:-2:2], states[2::2], states[3::2]])
        innovations = (self.innovation_coefficients * state_pairs).sum(axis=1)
        residuals = np.where(self.observed, self.values - states[::2], 0)
        sum_of_squares = (residuals**2).sum() + (precisions * innovations**2).sum()
        subject_count = 1 + np.count_nonzero(~self.is_same_subject)
        degrees_of_freedom = np.count_nonzero(self.observed) - 2 * subject_count
        prior_log_determinant = np.log(precisions[:, self.is_same_subject]).sum()
        return (
            degrees_of_freedom * np.log(sum_of_squares + 1e-300)
            + log_determinant
            - prior_log_determinant
        )

    def fit_ratios(self) -> Float[np.ndarray, "2"]:
        """Return the variance ratios that minimise the deviance."""
        start = min(_INITIAL_LOG_RATIOS, key=self.compute_deviance)
        simplex = np.array(start) + np.array([[0, 0], [-1, 0], [0, -1]])
        result = minimize(
            self.compute_deviance,
            start,
            method="Nelder-Mead",
            bounds=_LOG_RATIO_BOUNDS,
            options={"initial_simplex": simplex, "xatol": 0.05, "fatol": 0.05, "maxfev": 80},
        )
        return 10**result.x
