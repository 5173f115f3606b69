"""Estimating each variable's error on its real gaps, from the errors on held-out gaps."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaximpute import gap_statistics
from jaximpute.gap_statistics import BIN_SHAPE, GapKind, Gaps
from jaximpute.panel import Panel

# A variable with fewer held-out cells gets no error estimate.
MIN_SCORED_CELLS = 5
# The distribution of the real gaps is measured on a subsample of rows with about this many cells.
_MAX_SAMPLED_CELLS = 1_000_000
# A cell's stratum is its gap kind, its length class, and whether it is extrapolated.
_STRATUM_SHAPE = (*BIN_SHAPE, 2)
_STRATUM_COUNT = math.prod(_STRATUM_SHAPE)
# The distance between strata, in length classes, for a different kind and extrapolation flag.
_KIND_DISTANCE = 0.6
_EXTRAPOLATION_DISTANCE = 0.7
# Importance weights are clipped, so that a few cells cannot dominate the estimate.
_IMPORTANCE_WEIGHT_RANGE = (0.02, 10)


class ErrorEstimates(NamedTuple):
    """Mean absolute errors, weighted to match the distribution of each variable's real gaps.

    The errors are NaN for a variable with fewer than `MIN_SCORED_CELLS` held-out cells.

    Attributes:
      cell_counts: The number of held-out cells.
      mae, standard_error: The ensemble's error, and the standard error of that estimate.
      baseline_mae: The error of linear interpolation.
      kind_fractions: The fraction of the weight in each gap kind.
    """

    cell_counts: Int[np.ndarray, "variables"]
    mae: Float[np.ndarray, "variables"]
    standard_error: Float[np.ndarray, "variables"]
    baseline_mae: Float[np.ndarray, "variables"]
    kind_fractions: Float[np.ndarray, "variables kinds"]

    @classmethod
    def from_errors(
        cls,
        errors: Float[np.ndarray, "cells"],
        baseline_errors: Float[np.ndarray, "cells"],
        gaps: Gaps,
        panel: Panel,
    ) -> ErrorEstimates:
        """Aggregate the absolute errors at the held-out cells `gaps` of `panel`."""
        variable_count = panel.variable_count
        weights = compute_importance_weights(gaps, panel)
        cell_counts = np.bincount(gaps.variable, minlength=variable_count)
        weight_sums = np.bincount(gaps.variable, weights, variable_count)
        weight_sums = np.where(cell_counts >= MIN_SCORED_CELLS, weight_sums, np.nan)
        mae = np.bincount(gaps.variable, weights * errors, variable_count) / weight_sums
        baseline_sums = np.bincount(gaps.variable, weights * baseline_errors, variable_count)

        kind_weights = np.full((variable_count, len(GapKind)), 1e-9)
        np.add.at(kind_weights, (gaps.variable, gaps.kind), weights)
        return cls(
            cell_counts=cell_counts,
            mae=mae,
            standard_error=_compute_standard_error(errors, weights, gaps, mae, weight_sums),
            baseline_mae=baseline_sums / weight_sums,
            kind_fractions=kind_weights / kind_weights.sum(axis=1, keepdims=True),
        )


def compute_importance_weights(gaps: Gaps, panel: Panel) -> Float[np.ndarray, "cells"]:
    """Return weights under which the held-out `gaps` are distributed like the panel's real gaps."""
    row_stride = max(1, panel.values.size // _MAX_SAMPLED_CELLS)
    is_sampled_row = np.arange(len(panel.values)) % row_stride == 0
    real_gaps = gap_statistics.describe_gaps(panel, ~panel.observed & is_sampled_row[:, None])
    real_fractions = _compute_stratum_fractions(real_gaps, panel.variable_count)
    held_out_fractions = _compute_stratum_fractions(gaps, panel.variable_count)

    # A stratum without held-out cells is represented by the nearest one that has some.
    has_cells = held_out_fractions[:, None] > 0
    nearest_strata = np.where(has_cells, _compute_stratum_distances(), np.inf).argmin(axis=2)
    target_fractions = np.zeros_like(real_fractions)
    variables = np.arange(panel.variable_count)[:, None]
    np.add.at(target_fractions, (variables, nearest_strata), real_fractions)

    weights = target_fractions / np.maximum(held_out_fractions, 1e-9)
    return weights.clip(*_IMPORTANCE_WEIGHT_RANGE)[gaps.variable, _assign_strata(gaps)]


def _compute_standard_error(
    errors: Float[np.ndarray, "cells"],
    weights: Float[np.ndarray, "cells"],
    gaps: Gaps,
    mae: Float[np.ndarray, "variables"],
    weight_sums: Float[np.ndarray, "variables"],
) -> Float[np.ndarray, "variables"]:
    """Return the cluster-robust standard error of `mae`. A cluster is a gap in one variable."""
    variable_count = len(mae)
    cell_keys = gaps.gap_id * variable_count + gaps.variable
    cluster_keys, cluster_index = np.unique(cell_keys, return_inverse=True)
    cluster_variables = cluster_keys % variable_count

    relative_residuals = errors / np.fmax(mae, 1e-300)[gaps.variable] - 1
    cluster_residuals = np.bincount(cluster_index, weights * relative_residuals)
    # A cluster with high leverage pulls the mean towards itself, which shrinks its residual.
    leverages = np.bincount(cluster_index, weights) / weight_sums[cluster_variables]
    cluster_residuals = cluster_residuals / np.maximum(1 - leverages, 0.1)
    sums_of_squares = np.bincount(cluster_variables, cluster_residuals**2, variable_count)
    return mae * np.sqrt(sums_of_squares) / weight_sums


def _assign_strata(gaps: Gaps) -> Int[np.ndarray, "cells"]:
    """Return each cell's flat index into `_STRATUM_SHAPE`."""
    return 2 * gaps.compute_bin_indices() + gaps.is_extrapolated.astype(int)


def _compute_stratum_fractions(
    gaps: Gaps, variable_count: int
) -> Float[np.ndarray, "variables strata"]:
    """Return the fraction of each variable's cells that lies in each stratum."""
    keys = gaps.variable * _STRATUM_COUNT + _assign_strata(gaps)
    flat_counts = np.bincount(keys, minlength=variable_count * _STRATUM_COUNT)
    counts = flat_counts.reshape(variable_count, _STRATUM_COUNT)
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _compute_stratum_distances() -> Float[np.ndarray, "strata strata"]:
    """Return the dissimilarity of each pair of strata."""
    kinds, length_classes, flags = np.unravel_index(np.arange(_STRATUM_COUNT), _STRATUM_SHAPE)
    length_distances = np.abs(length_classes - length_classes[:, None])
    kind_distances = np.where(kinds != kinds[:, None], _KIND_DISTANCE, 0)
    extrapolation_distances = np.where(flags != flags[:, None], _EXTRAPOLATION_DISTANCE, 0)
    return length_distances + kind_distances + extrapolation_distances
