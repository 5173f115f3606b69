"""The search for linear identities among columns and their first differences.

A feature is a column or its first difference. A pivoted Cholesky factorisation of the features'
covariance, in units of their rounding error, reveals those that the others determine. Each such
regression is pruned, given round coefficients if possible, and verified on all rows.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import linalg

from jaximpute.panel import Panel
from jaximpute.series.constraints.relations import (
    MAX_RELATIONS_PER_COLUMN,
    MIN_COMPLETE_ROWS,
    Identity,
    compute_intervals,
)
from jaximpute.tables.thresholds import MIN_OBSERVATIONS, STEP_TOLERANCE

type Indices = Int[np.ndarray, "selected"]

# In a wider table only totals have their differences searched, since the cost is cubic.
_MAX_DIFFERENCED_COLUMNS = 256
# The noise of an exact feature, as a fraction of its standard deviation. A covariance matrix in
# float64 cannot resolve much less.
_MIN_RELATIVE_NOISE = 2.5e-6
# A residual with at most this variance, in units of rounding error, proposes an identity.
_MAX_RESIDUAL_VARIANCE = 16.0
# A term is kept if its coefficient is this many standard errors from 0.
_MIN_T_STATISTIC = 6
# With more terms, and coefficients other than 1, an identity is only a fit to collinear columns.
_MAX_WEIGHTED_TERMS = 8
# Values, coefficients and constants are round if they have at most this many decimals.
_MAX_DECIMALS = 6
# Where few rows are complete, each feature is searched with this many related ones. The search
# ends after this many features in a row have no identity.
_MAX_GROUP_SIZE = 64
_MAX_FAILED_GROUPS = 32
# The ridge that makes a correlation matrix invertible, even with more columns than rows.
_RIDGE = 0.05


def find_identities(
    panel: Panel, columns: Indices, sample_rows: Indices, totals: Collection[int]
) -> list[Identity]:
    """Return linearly independent identities among `columns`.

    Args:
      panel: The observations.
      columns: The columns to search.
      sample_rows: The rows from which identities are proposed.
      totals: The cumulative columns.
    """
    level_search = _Search.create(panel, sample_rows, columns, columns[:0], [])
    level_search.run()
    # The differences of a determined column would only repeat its identity.
    columns = columns[~level_search.is_determined]
    differenced_columns = columns
    if len(columns) > _MAX_DIFFERENCED_COLUMNS:
        differenced_columns = columns[np.isin(columns, list(totals))][:_MAX_DIFFERENCED_COLUMNS]
    identities = level_search.identities
    if len(differenced_columns):
        _Search.create(panel, sample_rows, columns, differenced_columns, identities).run()
    return identities


@dataclasses.dataclass(frozen=True, eq=False)
class _Search:
    """The state of a search among one set of features.

    Attributes:
      columns, is_difference: The definition of each feature.
      sample, previous_sample: The features at the sampled rows, and at the rows before those.
      float_errors, rounding_errors: The largest error of each feature from its floating-point
        type, and from its number of decimals.
      is_determined: The features that an identity has eliminated from the search.
      identities: The results so far.
      identity_counts: The number of those that contain each column.
    """

    panel: Panel
    columns: Int[np.ndarray, "features"]
    is_difference: Bool[np.ndarray, "features"]
    sample: Float[np.ndarray, "sample features"]
    previous_sample: Float[np.ndarray, "sample features"]
    float_errors: Float[np.ndarray, "features"]
    rounding_errors: Float[np.ndarray, "features"]
    is_determined: Bool[np.ndarray, "features"]
    identities: list[Identity]
    identity_counts: Counter[int]

    @classmethod
    def create(
        cls,
        panel: Panel,
        sample_rows: Indices,
        level_columns: Indices,
        differenced_columns: Indices,
        identities: list[Identity],
    ) -> _Search:
        """Sample the features of a search that appends to `identities`."""
        columns = np.concatenate([level_columns, differenced_columns])
        is_difference = np.arange(len(columns)) >= len(level_columns)
        is_consecutive = compute_intervals(panel) <= 1 + STEP_TOLERANCE

        def sample_features(rows: Indices) -> Float[np.ndarray, "sample features"]:
            features = panel.values[np.ix_(rows, columns)]
            features[:, is_difference] -= panel.values[np.ix_(rows - 1, differenced_columns)]
            features[np.ix_(~is_consecutive[rows], is_difference)] = np.nan
            return features

        errors = _find_storage_errors(panel.values[np.ix_(sample_rows, columns)])
        float_errors, rounding_errors = np.where(is_difference, 2 * errors, errors)
        return cls(
            panel=panel,
            columns=columns,
            is_difference=is_difference,
            sample=sample_features(sample_rows),
            previous_sample=sample_features(sample_rows - 1),
            float_errors=float_errors,
            rounding_errors=rounding_errors,
            is_determined=np.zeros(len(columns), bool),
            identities=identities,
            identity_counts=Counter(column for each in identities for column in each.columns),
        )

    def run(self) -> None:
        """Search all features at once or, if too few rows are complete, in related groups."""
        is_observed = ~np.isnan(self.sample)
        features = np.flatnonzero(is_observed.sum(axis=0) >= MIN_COMPLETE_ROWS)
        if len(features) < 2:
            return
        if _count_searchable_features(is_observed[:, features]) == len(features):
            self._search_group(features)
            return

        changes = (self.sample - self.previous_sample)[:, features]
        strengths = _compute_partial_correlations(changes)
        failure_count = 0
        for seed in np.argsort(-strengths.max(axis=1), kind="stable"):
            ranking = np.argsort(-strengths[seed], kind="stable")
            group = features[np.append(seed, ranking[ranking != seed])]
            group = group[~self.is_determined[group]][:_MAX_GROUP_SIZE]
            self._search_group(group[: _count_searchable_features(is_observed[:, group])])
            has_identity = self.identity_counts[self.columns[features[seed]]] > 0
            failure_count = 0 if has_identity else failure_count + 1
            if failure_count == _MAX_FAILED_GROUPS:
                return

    def _search_group(self, group: Indices) -> None:
        """Record the exact identities within `group`, and then those that hold up to rounding."""
        if len(group) < 2:
            return
        sample = self.sample[:, group]
        sample = sample[~np.isnan(sample).any(axis=1)]
        sample -= sample.mean(axis=0)
        covariance = sample.T @ sample / len(sample)
        std = np.sqrt(np.diag(covariance))

        for errors in (self.float_errors, self.float_errors + self.rounding_errors):
            positions = np.flatnonzero(~self.is_determined[group] & (std > errors[group]))
            features = group[positions]
            # A uniform error has a standard deviation of its bound divided by the root of 3.
            noise = np.maximum(errors[features] / np.sqrt(3), _MIN_RELATIVE_NOISE * std[positions])
            scaled_covariance = covariance[np.ix_(positions, positions)] / np.outer(noise, noise)
            for support in _propose_supports(scaled_covariance, len(sample)):
                self._try_support(features[support], errors)

    def _try_support(self, features: Indices, errors: Float[np.ndarray, "features"]) -> None:
        """Record an identity by which the others of `features` determine the first, if any does."""
        columns = self.columns[features].tolist()
        if max(self.identity_counts[column] for column in columns) >= MAX_RELATIONS_PER_COLUMN:
            return
        sample = self.sample[:, features]
        sample = sample[~np.isnan(sample).any(axis=1)]
        equation = _fit_equation(sample, errors[features])
        if equation is None:
            return

        coefficients, constant, tolerance = equation
        identity = Identity(
            columns=tuple(columns),
            is_difference=tuple(self.is_difference[features].tolist()),
            coefficients=tuple(coefficients.tolist()),
            constant=constant,
            tolerance=tolerance,
            max_interval=np.inf,
        )
        violations = identity.compute_violations(self.panel)
        if any(identity.is_difference):
            # A meter's difference includes the usage at absent timestamps. A ledger's does not.
            intervals = compute_intervals(self.panel)
            is_long = (intervals > 1 + STEP_TOLERANCE) & ~np.isnan(violations)
            holds_at_any_interval = is_long.any() and not (violations[is_long] > 0).any()
            if not holds_at_any_interval:
                identity = identity._replace(max_interval=1 + STEP_TOLERANCE)
                violations = violations[~is_long]
        if not (violations > 0).any():
            self.identities.append(identity)
            self.identity_counts.update(set(columns))
            self.is_determined[features[0]] = True


def _find_storage_errors(
    sample: Float[np.ndarray, "rows columns"],
) -> Float[np.ndarray, "2 columns"]:
    """Return each column's largest error from its floating-point type, and from its decimals."""
    sample = np.nan_to_num(sample)
    with np.errstate(over="ignore"):
        is_float32 = (sample.astype(np.float32) == sample).all(axis=0)
    is_float32 &= (sample != np.rint(sample)).any(axis=0)  # Integers are exact in any type.
    # A float64 column has usually been through a text file or some arithmetic.
    float_errors = np.where(is_float32, 2.0**-22, 1e-10) * np.abs(sample).max(axis=0)
    rounding_errors = np.zeros(len(float_errors))
    head = sample[: MIN_COMPLETE_ROWS * 4]
    for decimals in range(_MAX_DECIMALS, -1, -1):
        is_rounded = (np.abs(head.round(decimals) - head) <= float_errors).all(axis=0)
        rounding_errors[is_rounded] = 0.5 * 10.0**-decimals
    return np.array([float_errors, rounding_errors])


def _count_searchable_features(is_observed: Bool[np.ndarray, "rows features"]) -> int:
    """Return the largest number of leading features that have enough complete rows together."""
    complete_counts = np.logical_and.accumulate(is_observed, axis=1).sum(axis=0)
    feature_counts = np.arange(1, len(complete_counts) + 1)
    min_counts = np.maximum(feature_counts + MIN_OBSERVATIONS, MIN_COMPLETE_ROWS)
    return int(np.count_nonzero(complete_counts >= min_counts))


def _compute_partial_correlations(
    changes: Float[np.ndarray, "rows features"],
) -> Float[np.ndarray, "features features"]:
    """Return the absolute partial correlations, with a zero diagonal. A gap counts as no change.

    Changes are used because unrelated trends are correlated too.
    """
    changes = np.nan_to_num(changes)
    norms = np.linalg.norm(changes, axis=0)
    changes = (changes / np.where(norms > 0, norms, 1)).astype(np.float32)
    correlations = changes.T @ changes
    np.fill_diagonal(correlations, 1 + _RIDGE)
    precision = linalg.inv(correlations, check_finite=False)
    scales = np.sqrt(np.diag(precision))
    np.fill_diagonal(precision, 0)
    return np.abs(precision) / np.outer(scales, scales)


def _propose_supports(
    covariance: Float[np.ndarray, "features features"], row_count: int
) -> Iterator[Indices]:
    """Yield each feature that the others determine, followed by those that it depends on.

    Args:
      covariance: Of features whose errors have unit variance.
      row_count: The number of rows from which it was computed.
    """
    if len(covariance) < 2:
        return
    factor, pivots, rank, _ = linalg.lapack.dpstrf(covariance, tol=_MAX_RESIDUAL_VARIANCE)
    if rank in (0, len(covariance)):
        return
    pivots -= 1
    inverse_factor = linalg.solve_triangular(factor[:rank, :rank], np.eye(rank))
    coefficients = inverse_factor @ factor[:rank, rank:]
    standard_errors = np.linalg.norm(inverse_factor, axis=1) / np.sqrt(row_count)
    for feature, column in zip(pivots[rank:], coefficients.T, strict=True):
        # The residual includes the errors of all terms.
        residual_std = np.sqrt(1 + column @ column)
        is_significant = np.abs(column) > _MIN_T_STATISTIC * residual_std * standard_errors
        if is_significant.any():
            yield np.append(feature, np.sort(pivots[:rank][is_significant]))


def _fit_equation(
    sample: Float[np.ndarray, "rows terms"], errors: Float[np.ndarray, "terms"]
) -> tuple[Float[np.ndarray, "terms"], float, float] | None:
    """Return the roundest coefficients and constant that fit within `errors`, and the tolerance."""
    centred = sample - sample.mean(axis=0)
    std = centred.std(axis=0)
    weights = np.linalg.lstsq(centred[:, 1:] / std[1:], centred[:, 0])[0] / std[1:]
    fitted = np.append(1, -weights)
    # The first term with the largest contribution is positive, so a total is on the left.
    fitted *= np.sign(fitted[np.argmax(np.abs(fitted) * std)])
    has_enough_evidence = (
        len(fitted) <= _MAX_WEIGHTED_TERMS and len(np.unique(sample, axis=0)) >= MIN_OBSERVATIONS
    )
    units = np.sort(np.abs(fitted))[[0, -1]]
    for decimals, unit in itertools.product([*range(_MAX_DECIMALS), 15], units):
        coefficients = (fitted / unit).round(decimals)
        is_unweighted = (np.abs(coefficients) == 1).all()
        if not coefficients.all() or not (is_unweighted or has_enough_evidence):
            continue
        sums = sample @ coefficients
        tolerance = float(np.abs(coefficients) @ errors)
        is_informative = 2 * tolerance < (np.abs(coefficients) * std).max()
        if not is_informative or np.ptp(sums) > 2 * tolerance:
            continue
        constant = _round_within(float(sums.mean()), tolerance / 10)
        # Rounding that always goes one way leaves the sums off centre.
        return coefficients, constant, max(tolerance, float(np.abs(sums - constant).max()))
    return None


def _round_within(number: float, max_error: float) -> float:
    """Round `number` to the fewest decimals that change it by at most `max_error`."""
    for decimals in range(_MAX_DECIMALS + 1):
        rounded = round(number, decimals)
        if abs(rounded - number) <= max_error:
            return rounded + 0.0
    return number
