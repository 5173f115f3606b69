"""Applying an ensemble to a standardised panel: fills, spreads and calibrated quantiles."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute import gap_statistics
from jaximpute.calibration.conformal import Estimate
from jaximpute.gap_statistics import GapKind, Gaps
from jaximpute.panel import Panel
from jaximpute.series.ensemble import BASELINE_INDEX, Ensemble
from jaximpute.series.marginals.model import CellDistributions
from jaximpute.series.protocols import CellEstimates
from jaximpute.series.recalibration import measure_spread_factors
from jaximpute.series.variance_model import compute_features, compute_max_spread


@dataclasses.dataclass(frozen=True, eq=False)
class EnsembleEstimates:
    """An ensemble's estimates of some cells. Each property is computed when it is first read.

    Per-cell arrays are in row-major order. If one candidate has all the weight of each variable,
    `dense_fill` does not compute `gaps` or `weights`, which cost more than the fill itself.

    Attributes:
      panel: The standardised data.
      target_mask: The cells to estimate.
      is_shifted: The variables whose distribution differs from the fitted one.
      is_rejected: Those of them that failed validation. They are interpolated linearly, and are
        hidden from the other candidates.
      change_ratios: The scale of each variable's changes, relative to the fitted scale.
      outlier_threshold: For each variable, the absolute value above which it is an outlier.
      fitted_range: The range of the fitted values, or None to skip `measure_spread_factors`.
    """

    ensemble: Ensemble
    panel: Panel
    target_mask: Bool[np.ndarray, "rows variables"]
    is_shifted: Bool[np.ndarray, "variables"]
    is_rejected: Bool[np.ndarray, "variables"]
    change_ratios: Float[np.ndarray, "variables"]
    outlier_threshold: Float[np.ndarray, "variables"]
    fitted_range: Float[np.ndarray, "2 variables"] | None = None

    @functools.cached_property
    def gaps(self) -> Gaps:
        """The target cells, and the gaps that contain them."""
        return gap_statistics.describe_gaps(self.panel, self.target_mask)

    @functools.cached_property
    def model_input(self) -> Panel:
        """The input of the candidates after the baseline, without the rejected variables."""
        if len(self.ensemble.candidates) > 1 and self.is_rejected.any():
            return self.panel.hide(self.is_rejected)
        return self.panel

    @functools.cached_property
    def weights(self) -> Float[np.ndarray, "candidates cells"]:
        """Each candidate's weight at each cell, after validation on the nearby observations.

        The weight that a Gaussian candidate loses goes to the other candidates. If even the best
        Gaussian candidate loses weight, the data is unlike any that was fitted, so that fraction of
        all the weights goes to the baseline.
        """
        weights = self._fitted_weights.copy()
        best_factors = np.full(len(self.gaps.row), np.nan)
        for index, (_, excess_errors) in self._gaussian_estimates.items():
            has_weight = weights[index] > 0
            factors = np.interp(excess_errors, self.ensemble.excess_error_range, (1, 0))
            weights[index, has_weight] *= factors
            best_factors[has_weight] = np.fmax(best_factors[has_weight], factors)
        best_factors = np.nan_to_num(best_factors, nan=1)
        weights *= best_factors / np.maximum(weights.sum(axis=0), 1e-300)
        weights[BASELINE_INDEX] += 1 - best_factors
        return weights

    @functools.cached_property
    def _fitted_weights(self) -> Float[np.ndarray, "candidates cells"]:
        """The weights before validation. `_sole_candidates` must agree with these rules."""
        ensemble = self.ensemble
        gaps = self.gaps
        # A contiguous row for each candidate makes sums over the candidates several times as fast.
        weight_table = ensemble.weights.reshape(-1, len(ensemble.candidates)).T
        weights = weight_table.take(gaps.variable * len(GapKind) + gaps.kind, axis=1)
        is_within_range = gaps.length <= ensemble.max_gap_lengths.take(gaps.variable, axis=1)
        weights *= is_within_range

        if ensemble.pooling is not None:
            # A subject that the pooling does not support goes to the last unpooled candidate.
            is_supported = ensemble.pooling.find_supported_subjects(self.panel)
            is_new_subject = ~is_supported[self.panel.subject_of_row[gaps.row]]
            is_unpooled = [candidate.pooling is None for candidate in ensemble.candidates]
            weights[:, is_new_subject] = 0
            weights[np.flatnonzero(is_unpooled)[-1], is_new_subject] = 1

            # A rotated model would impose relations that held only at the fitted times.
            is_unreliable = ensemble.pooling.find_underdetermined_subjects(self.panel)
            is_rotated = [candidate.is_rotated for candidate in ensemble.candidates]
            weights[np.ix_(is_rotated, is_unreliable[self.panel.subject_of_row[gaps.row]])] = 0

        # The baseline fills each cell at which no candidate has any weight.
        if self._has_gaussian_outliers:
            weights[:, self._find_cells_between_outliers()] = 0
        weights[:, self.is_rejected[gaps.variable]] = 0
        weights[BASELINE_INDEX, ~weights.any(axis=0)] = 1
        return weights / weights.sum(axis=0)

    @functools.cached_property
    def fill(self) -> Float[np.ndarray, "cells"]:
        """The candidates' blended fills, as adjusted by the marginal models."""
        if not self._adjusts_fill:
            return self._blended_fill
        fill = self._blended_fill.copy()
        # A median does not depend on the spread, which costs more than the fill.
        for distributions in self._predict_marginals(np.ones((2, len(fill)))):
            fill[distributions.cells] = distributions.adjust_fill(fill[distributions.cells])
        return fill

    @functools.cached_property
    def marginal_distributions(self) -> list[CellDistributions]:
        """The distributions of the cells of each variable that has a point mass."""
        return self._predict_marginals(self._blended_spread)

    def _predict_marginals(self, spread: Float[np.ndarray, "2 cells"]) -> list[CellDistributions]:
        estimate = Estimate(self._blended_fill, *spread)
        return [
            model.predict(self.panel, self.gaps, estimate)
            for model in self.ensemble.marginal_models
            if not self.is_shifted[model.variable]
        ]

    @property
    def _adjusts_fill(self) -> bool:
        return any(model.snap_margin is not None for model in self.ensemble.marginal_models)

    @functools.cached_property
    def _blended_fill(self) -> Float[np.ndarray, "cells"]:
        """The weighted mean of the candidates' fills."""
        fill = np.zeros(len(self.gaps.row))
        for index, quantiles in self._quantiles_by_candidate.items():
            weights = self.weights[index]
            has_weight = weights > 0
            fill[has_weight] += weights[has_weight] * Estimate.from_quantiles(quantiles).fill
        return fill

    @property
    def dense_fill(self) -> list[Float[np.ndarray, "rows"]]:
        """`fill` as one column for each variable. Cells outside `target_mask` are unspecified."""
        if self._sole_candidates is None or self._adjusts_fill:
            return self.scatter_cells(self.fill)
        columns = [np.zeros(len(self.target_mask))] * self.panel.variable_count
        for index, estimates in self._sole_estimates.items():
            dense = estimates.dense_fill
            variables = np.flatnonzero(self._sole_candidates == index)
            for position, variable in enumerate(variables):
                # The baseline was given only its own variables.
                columns[variable] = dense[:, position if index == BASELINE_INDEX else variable]
        return columns

    @property
    def is_unsupported(self) -> Bool[np.ndarray, "cells"]:
        """Whether each cell lies beyond the ensemble's horizon, and so gets no interval."""
        return self.gaps.distance > self.ensemble.horizon[self.gaps.variable]

    @functools.cached_property
    def spread(self) -> Float[np.ndarray, "2 cells"]:
        """The blended spread, rescaled by the variance model; NaN at cells without an interval."""
        ensemble = self.ensemble
        gaps = self.gaps
        spread = self._blended_spread.copy()
        if ensemble.variance_model is not None:
            rescaled_panel = self.panel.with_values(self.panel.values / self.change_ratios)
            features = compute_features(rescaled_panel, gaps)
            spread *= ensemble.variance_model.predict_factors(features, gaps.variable)
            spread *= measure_spread_factors(self)[gaps.variable]
            spread = np.minimum(spread, compute_max_spread(self.panel, gaps))
        spread[:, self.is_unsupported] = np.nan
        return spread

    @functools.cached_property
    def _blended_spread(self) -> Float[np.ndarray, "2 cells"]:
        """The weighted geometric mean of the candidates' spreads."""
        ensemble = self.ensemble
        gaps = self.gaps
        spread = np.ones((2, len(gaps.row)))
        for index, quantiles in self._quantiles_by_candidate.items():
            weights = self.weights[index]
            has_weight = weights > 0
            candidate = ensemble.candidates[index]
            candidate_spread = candidate.compute_spread(
                self._get_input(index), gaps.select(has_weight), quantiles, ensemble.variogram
            )
            if not candidate.spec.is_gaussian:
                # A Gaussian candidate measures the scale of its errors itself.
                candidate_spread *= self.change_ratios[gaps.variable[has_weight]]
            spread[:, has_weight] *= candidate_spread ** weights[has_weight]
        return spread

    def transform_normal_scores(
        self, normal_scores: Float[np.ndarray, "count #cells"]
    ) -> Float[np.ndarray, "count cells"]:
        """Map standard normal values to each cell's calibrated quantiles of the same probability.

        The result is NaN at the cells that have no calibration or no spread.
        """
        quantiles = np.full((len(normal_scores), len(self.fill)), np.nan)
        normal_scores = np.broadcast_to(normal_scores, quantiles.shape)
        bins = self.gaps.compute_bin_indices(self.ensemble.length_edges)
        dominant_candidates = self.weights.argmax(axis=0)
        for index, candidate in enumerate(self.ensemble.candidates):
            is_dominant = dominant_candidates == index
            if candidate.calibration is None or not is_dominant.any():
                continue
            lower_spread, upper_spread = self.spread
            estimate = Estimate(
                self.fill[is_dominant], lower_spread[is_dominant], upper_spread[is_dominant]
            )
            quantiles[:, is_dominant] = candidate.calibration.transform_normal_scores(
                estimate, normal_scores[:, is_dominant], bins[is_dominant]
            )
        for distributions in self.marginal_distributions:
            cells = distributions.cells
            marginal_quantiles = distributions.transform_normal_scores(normal_scores[:, cells])
            quantiles[:, cells] = np.where(
                np.isnan(quantiles[:, cells]), np.nan, marginal_quantiles
            )
        return quantiles

    def scatter_cells(self, values: Float[np.ndarray, "cells"]) -> list[Float[np.ndarray, "rows"]]:
        """Convert per-cell `values` to the layout of `dense_fill`."""
        dense = np.zeros(self.target_mask.shape[::-1])
        dense[self.gaps.variable, self.gaps.row] = values
        return list(dense)

    def _get_input(self, index: int) -> Panel:
        """Return the panel that candidate `index` is given."""
        return self.panel if index == BASELINE_INDEX else self.model_input

    @property
    def _has_gaussian_outliers(self) -> bool:
        """Whether there is a Gaussian candidate, and a value that is too extreme for it."""
        if not any(candidate.spec.is_gaussian for candidate in self.ensemble.candidates):
            return False
        return bool((np.abs(self.panel.value_range) > self.outlier_threshold).any())

    def _find_cells_between_outliers(self) -> Bool[np.ndarray, "cells"]:
        """Return a mask of the cells whose neighbours on both sides exceed `outlier_threshold`.

        A Gaussian model is unreliable there, and too few such cells are held out for the weights
        to reflect that. Validation misses it, because the few outliers share their windows with
        the jumps at both ends, which no method predicts.
        """
        gaps = self.gaps
        thresholds = self.outlier_threshold[gaps.variable]
        is_between_outliers = np.ones(len(gaps.row), bool)
        for neighbours in self.panel.neighbours:
            rows = neighbours[gaps.row, gaps.variable]
            is_outlier = np.abs(self.panel.values[rows, gaps.variable]) > thresholds
            is_between_outliers &= is_outlier & (rows >= 0)
        return is_between_outliers

    @functools.cached_property
    def _gaussian_estimates(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each Gaussian candidate's quantiles and excess errors, where it has a fitted weight."""
        estimates = {}
        for index, candidate in enumerate(self.ensemble.candidates):
            has_weight = self._fitted_weights[index] > 0
            if candidate.spec.is_gaussian and has_weight.any():
                gaps = self.gaps.select(has_weight)
                estimates[index] = candidate.estimate_and_validate(self.model_input, gaps)
        return estimates

    @functools.cached_property
    def _quantiles_by_candidate(self) -> dict[int, Float[np.ndarray, "_cells _levels"]]:
        """For each candidate that has any weight, its quantiles at the cells where it does."""
        if self._sole_candidates is not None:
            return {index: estimates.quantiles for index, estimates in self._sole_estimates.items()}
        quantiles = {}
        for index, candidate in enumerate(self.ensemble.candidates):
            has_weight = self.weights[index] > 0
            if not has_weight.any():
                continue
            if index in self._gaussian_estimates:
                all_quantiles, _ = self._gaussian_estimates[index]
                quantiles[index] = all_quantiles[has_weight[self._fitted_weights[index] > 0]]
            else:
                mask = np.zeros_like(self.target_mask)
                mask[self.gaps.row, self.gaps.variable] = has_weight
                quantiles[index] = candidate.estimate(self._get_input(index), mask).quantiles
        return quantiles

    @functools.cached_property
    def _sole_candidates(self) -> Int[np.ndarray, "variables"] | None:
        """The index of the candidate that has all of each variable's weight, in every gap.

        It is None unless every variable has such a candidate, and no Gaussian one needs validation.
        """
        ensemble = self.ensemble
        is_gaussian = [candidate.spec.is_gaussian for candidate in ensemble.candidates]
        if ensemble.weights[..., is_gaussian].any():
            return None
        pooling = ensemble.pooling
        if pooling is not None and not pooling.find_supported_subjects(self.panel).all():
            return None
        indices = ensemble.weights[:, 0].argmax(axis=1)
        is_selected = np.arange(len(ensemble.candidates)) == indices[:, None]
        has_all_weight = ((ensemble.weights > 0) == is_selected[:, None]).all(axis=(1, 2))
        has_unlimited_range = np.isinf(ensemble.max_gap_lengths.T[is_selected])
        if not ((has_all_weight & has_unlimited_range) | self.is_rejected).all():
            return None
        return np.where(self.is_rejected, BASELINE_INDEX, indices)

    @functools.cached_property
    def _sole_estimates(self) -> dict[int, CellEstimates]:
        """The estimates of each of the `_sole_candidates` that has a cell to fill, by index."""
        estimates = {}
        for index, candidate in enumerate(self.ensemble.candidates):
            is_assigned = self._sole_candidates == index
            mask = self.target_mask.copy("K")
            mask[:, ~is_assigned] = False
            if not mask.any():
                continue
            panel = self._get_input(index)
            if index == BASELINE_INDEX and not np.all(is_assigned):
                # Interpolation needs no other variable, so a constant column does not cost a pass
                # over the whole panel.
                panel = panel.with_values(panel.values[:, is_assigned])
                mask = mask[:, is_assigned]
            estimates[index] = candidate.estimate(panel, mask)
        return estimates
