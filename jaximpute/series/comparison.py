"""Comparison of several methods on the same held-out gaps.

Each method is fitted from scratch, with the held-out observations hidden.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.calibration.conformal import MIN_CALIBRATION_GAPS
from jaximpute.errors import DataError
from jaximpute.panel import Panel
from jaximpute.registry import BASELINE_METHOD, FitOptions
from jaximpute.series.error_estimates import compute_importance_weights
from jaximpute.series.fitted_series import fit_table
from jaximpute.series.holdout import NEVER_HELD_OUT, Holdout, count_rounds
from jaximpute.series.result import TransformOptions
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.scaling import Scaling

# A table of this many cells gets one round, and a smaller one up to _MAX_ROUNDS. Twice that many
# are allowed while there are too few gaps. Each round fits every method again.
_SINGLE_ROUND_CELLS = 16_000
_MAX_ROUNDS = 4


class MethodResult(NamedTuple):
    """One method's fills and intervals at the held-out cells.

    Attributes:
      seconds: The mean wall time of one fit and fill.
    """

    fill: Float[np.ndarray, "cells"]
    lower: Float[np.ndarray, "cells"]
    upper: Float[np.ndarray, "cells"]
    seconds: float


class MethodComparison(NamedTuple):
    """The results of several methods on one holdout.

    Attributes:
      results: By method name.
      baseline: The result of linear interpolation, to which errors are relative.
    """

    table: ParsedTable
    encoding: Encoding
    holdout: Holdout
    results: dict[str, MethodResult]
    baseline: MethodResult

    @classmethod
    def run(
        cls,
        table: ParsedTable,
        encoding: Encoding,
        methods: Mapping[str, FitOptions],
        transform_options: TransformOptions,
        level: float,
    ) -> MethodComparison:
        """Hold out observations of `table`, and fit and apply each method without them.

        Args:
          table, encoding: The data, and the kind of each column.
          methods: The options of each method, by name. The first one's seed selects the holdout.
          transform_options: Applied to every method's fills.
          level: The coverage of the intervals.

        Returns:
          The comparison.

        Raises:
          DataError: If too few gaps can be held out.
        """
        seed = next(iter(methods.values())).seed
        holdout = _sample_holdout(table, encoding, seed)
        # A held-out cell was observed, so it has a value, even if its gap appears to have none.
        transform_options = transform_options._replace(unsupported="fill")

        def run_method(options: FitOptions) -> MethodResult:
            return _run_method(table, encoding, holdout, options, transform_options, level)

        results = {name: run_method(options) for name, options in methods.items()}
        baseline = results.get(BASELINE_METHOD)
        if baseline is None:
            baseline = run_method(FitOptions(method=BASELINE_METHOD, seed=seed))
        return cls(table, encoding, holdout, results, baseline)

    def compute_scores(self) -> pd.DataFrame:
        """Return one row per method, with the columns that `jaximpute.compare` describes."""
        gaps = self.holdout.gaps
        truth = self.holdout.truth
        weights = self._compute_cell_weights()
        error_weights = weights / self._compute_column_scales()[gaps.variable]
        _, gap_index = np.unique(gaps.gap_id, return_inverse=True)

        def sum_errors_by_gap(result: MethodResult) -> Float[np.ndarray, "gaps"]:
            return np.bincount(gap_index, error_weights * self._compute_errors(result.fill))

        baseline_errors = sum_errors_by_gap(self.baseline)
        rows = {}
        for name, result in self.results.items():
            ratio, standard_error = _compute_error_ratio(sum_errors_by_gap(result), baseline_errors)
            coverage = _compute_coverage(result, truth, weights)
            rows[name] = (ratio, standard_error, coverage, result.seconds)
        columns = ["mae", "mae_error", "coverage", "seconds"]
        return pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis("method")

    def _compute_cell_weights(self) -> Float[np.ndarray, "cells"]:
        """Return importance weights that sum to 1 in each column.

        A cell that any method leaves missing, as `last` does in a leading gap, has weight 0.
        """
        gaps = self.holdout.gaps
        fills = np.array([result.fill for result in (self.baseline, *self.results.values())])
        weights = compute_importance_weights(gaps, self.table.panel)
        weights[np.isnan(fills).any(axis=0)] = 0
        column_totals = np.maximum(np.bincount(gaps.variable, weights), 1e-300)
        return weights / column_totals[gaps.variable]

    def _compute_errors(self, fill: Float[np.ndarray, "cells"]) -> Float[np.ndarray, "cells"]:
        """Return each error as its column's kind defines it, and 0 where `fill` is NaN."""
        errors = np.zeros(len(fill))
        for column, cells in self._group_cells_by_column().items():
            column_kind = self.encoding.kinds[column]
            column_fill = fill[cells, None]
            column_truth = self.holdout.truth[cells, None]
            if column_kind.channel_count > 1:
                column_fill = column_kind.encode(Panel.from_samples(column_fill[None]))
                column_truth = column_kind.encode(Panel.from_samples(column_truth[None]))
            errors[cells] = column_kind.compute_error(column_fill, column_truth)
        return np.where(np.isnan(fill), 0, errors)

    def _compute_column_scales(self) -> Float[np.ndarray, "columns"]:
        """Return the mean distance between two random observations of each column.

        A constant column gets infinity, which removes it from the scores.
        """
        rng = np.random.default_rng(0)
        truth = self.holdout.truth
        shuffled = truth.copy()
        for cells in self._group_cells_by_column().values():
            shuffled[cells] = rng.permutation(truth[cells])
        columns = self.holdout.gaps.variable
        distance_sums = np.bincount(columns, self._compute_errors(shuffled))
        scales = distance_sums / np.maximum(np.bincount(columns), 1)
        return np.where(scales > 0, scales, np.inf)

    def _group_cells_by_column(self) -> dict[int, Int[np.ndarray, "_cells"]]:
        return pd.Series(self.holdout.truth).groupby(self.holdout.gaps.variable).indices


def _sample_holdout(table: ParsedTable, encoding: Encoding, seed: int) -> Holdout:
    """Sample a holdout from the filled columns of `table`.

    Spikes are never held out: no method can predict one, and its error would dominate the score.
    """
    channels = encoding.encode(table.panel)
    standardised = Scaling.fit_panel(channels, encoding.is_identity).standardise(channels)
    without_spikes = table.panel.hide(~standardised.observed[:, encoding.first_channels])
    is_predictor = np.isin(table.schema.variables, table.schema.predictors)
    mask_sources = np.where(is_predictor, NEVER_HELD_OUT, np.arange(table.panel.variable_count))
    min_rounds = count_rounds(table.panel, _SINGLE_ROUND_CELLS, _MAX_ROUNDS)
    # With the same seed, each fit's own holdout would largely repeat this one, and so be smaller.
    holdout = Holdout.sample(without_spikes, mask_sources, seed + 1, min_rounds, 2 * _MAX_ROUNDS)

    gap_count = holdout.gaps.count_distinct()
    if gap_count < MIN_CALIBRATION_GAPS:
        raise DataError(
            f"The table has too few readings to compare methods: {gap_count} gaps could be held "
            f"out, and at least {MIN_CALIBRATION_GAPS} are required."
        )
    return holdout


def _run_method(
    table: ParsedTable,
    encoding: Encoding,
    holdout: Holdout,
    options: FitOptions,
    transform_options: TransformOptions,
    level: float,
) -> MethodResult:
    """Fit and apply one method in each round of `holdout`."""
    round_outputs = []
    total_seconds = 0.0
    for hidden, _, gaps in holdout.rounds:
        training_table = dataclasses.replace(
            table, panel=table.panel.hide(hidden), target_mask=table.target_mask | hidden
        )
        start_time = time.perf_counter()
        fitted = fit_table(training_table, encoding, options, transform_options.bounds)
        result = fitted.impute(training_table, transform_options)
        values = result.compute_values()
        total_seconds += time.perf_counter() - start_time

        if result.ensemble.is_calibrated:
            lower, upper = result.compute_intervals(level)
        else:
            lower = upper = np.full_like(values, np.nan)
        round_outputs.append([array[gaps.row, gaps.variable] for array in (values, lower, upper)])
    fill, lower, upper = np.hstack(round_outputs)
    return MethodResult(fill, lower, upper, total_seconds / len(holdout.rounds))


def _compute_error_ratio(
    errors: Float[np.ndarray, "gaps"], baseline_errors: Float[np.ndarray, "gaps"]
) -> tuple[float, float]:
    """Return the ratio of the total errors, and its standard error by the delta method.

    The samples are gaps instead of cells, because the errors within a gap are correlated.
    """
    total = errors.sum()
    baseline_total = baseline_errors.sum()
    if baseline_total == 0:
        return (1.0 if total == 0 else np.inf), np.nan
    ratio = total / baseline_total
    return ratio, float(np.linalg.norm(errors - ratio * baseline_errors) / baseline_total)


def _compute_coverage(
    result: MethodResult, truth: Float[np.ndarray, "cells"], weights: Float[np.ndarray, "cells"]
) -> float:
    """Return the weighted fraction of `truth` within the intervals, or NaN if there are none."""
    weights = np.where(np.isnan(result.lower), 0, weights)
    if not weights.any():
        return np.nan
    is_above_lower = truth >= result.lower
    is_below_upper = truth <= result.upper
    # An angle's interval can wrap around the end of its range.
    is_wrapped = result.lower > result.upper
    is_covered = np.where(
        is_wrapped, is_above_lower | is_below_upper, is_above_lower & is_below_upper
    )
    return float(np.average(is_covered, weights=weights))
