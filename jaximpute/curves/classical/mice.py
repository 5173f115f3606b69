"""Multiple imputation by chained equations over the grid points, fitted by scikit-learn."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaximpute.curves.data import CurveEstimate, CurveProblem, Curves

try:
    from sklearn.impute import IterativeImputer
except ImportError:  # It was experimental before scikit-learn 1.10.
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401
    from sklearn.impute import IterativeImputer

_SWEEP_COUNT = 10
# Every sweep samples every missing cell, and more subjects than this add cost but little accuracy.
_MAX_SUBJECTS = 10_000
# A grid point gets a regression if at least this many training subjects are observed there.
_MIN_COLUMN_OBSERVATIONS = 5
# The candidates for `n_nearest_features`. None regresses each column on all the others.
_NEIGHBOUR_COUNTS = (6, 24, None)


class ChainedEquations(NamedTuple):
    """The regressions of a fitted `IterativeImputer`, as arrays that can be saved.

    They are linear, so applying them without noise gives the mean over all imputations.

    Attributes:
      grid_size: The number of points in the output grid.
      columns: The indices of the grid points that have regressions.
      weights: Each sweep's coefficients, by target column and input column.
      intercepts: Each sweep's intercepts, by target column.
      burn_in: The number of initial sweeps that are excluded from the average.
    """

    grid_size: int
    columns: Int[np.ndarray, "columns"]
    weights: Float[np.ndarray, "sweeps columns columns"]
    intercepts: Float[np.ndarray, "sweeps columns"]
    burn_in: int

    def estimate(self, curves: Curves) -> CurveEstimate:
        """Impute the grid points that have no observation, and keep the others' values."""
        binned = curves.bin_to_grid(self.grid_size)
        observed_columns = binned[:, self.columns].T
        is_missing = np.isnan(observed_columns)
        # The copy makes each column contiguous.
        imputed = np.nan_to_num(observed_columns).copy()
        imputed_sum = np.zeros_like(imputed)
        for sweep, weights in enumerate(self.weights):
            for column, intercept in enumerate(self.intercepts[sweep]):
                predictions = weights[column] @ imputed + intercept
                np.copyto(imputed[column], predictions, where=is_missing[column])
            if sweep >= self.burn_in:
                imputed_sum += imputed

        # The grid points without regressions are interpolated linearly from those with one.
        grid_indices = np.arange(self.grid_size)
        interpolation_matrix = np.array(
            [np.interp(grid_indices, self.columns, row) for row in np.eye(len(self.columns))]
        )
        means = imputed_sum.T @ interpolation_matrix / (len(self.weights) - self.burn_in)
        return CurveEstimate.without_spread(np.where(np.isnan(binned), means, binned))


def fit_mice(problem: CurveProblem) -> ChainedEquations:
    """Fit chained equations, choosing the neighbour count and burn-in on the validation curves."""
    binned = problem.train.take(slice(_MAX_SUBJECTS)).bin_to_grid(problem.grid)
    observation_counts = (~np.isnan(binned)).sum(0)
    min_count = min(_MIN_COLUMN_OBSERVATIONS, observation_counts.max())
    columns = np.flatnonzero(observation_counts >= min_count)

    candidates = []
    for neighbour_count in _NEIGHBOUR_COUNTS:
        weights, intercepts = _fit_regressions(binned[:, columns], neighbour_count, problem.seed)
        for burn_in in (0, _SWEEP_COUNT // 2):
            candidates.append(ChainedEquations(problem.grid, columns, weights, intercepts, burn_in))
    return problem.held_out_points.select_best_model(candidates)


def _fit_regressions(
    table: Float[np.ndarray, "subjects columns"], neighbour_count: int | None, seed: int
) -> tuple[Float[np.ndarray, "sweeps columns columns"], Float[np.ndarray, "sweeps columns"]]:
    """Fit an `IterativeImputer` to `table`, and return its weights and intercepts."""
    imputer = IterativeImputer(
        sample_posterior=True,
        max_iter=_SWEEP_COUNT,
        imputation_order="roman",
        n_nearest_features=neighbour_count,
        random_state=seed % 2**32,
    ).fit(table)
    column_count = table.shape[1]
    weights = np.zeros((_SWEEP_COUNT, column_count, column_count))
    intercepts = np.zeros((_SWEEP_COUNT, column_count))
    regressions = getattr(imputer, "imputation_sequence_", ())
    for index, (column, input_columns, regression) in enumerate(regressions):
        sweep = index // column_count
        weights[sweep, column, input_columns] = regression.coef_
        intercepts[sweep, column] = regression.intercept_
    return weights, intercepts
