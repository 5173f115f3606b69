"""The conditional distribution of the missing cells of a variable that has a `Marginal`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.signal import lfilter
from scipy.special import log_ndtr

from jaximpute.calibration.censored_regression import CensoredRegression, Features
from jaximpute.calibration.conformal import Estimate
from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel
from jaximpute.series.holdout import Holdout
from jaximpute.series.marginals.distribution import Marginal
from jaximpute.series.marginals.features import TERM_COUNTS, compute_features

# The median minimises the absolute error, which a margin of 0 gives. Near a point mass the median
# is itself uncertain, so a wider margin can have a lower error.
_SNAP_MARGINS = (1.0, 0.0)


class MarginalModel(NamedTuple):
    """One variable's marginal, and a regression of its latent values.

    Attributes:
      snap_margin: A fill is replaced by a point mass that lies within this distance of the cell's
        latent median. None keeps every fill.
    """

    variable: int
    marginal: Marginal
    regression: CensoredRegression
    snap_margin: float | None

    def predict(self, panel: Panel, gaps: Gaps, estimate: Estimate) -> CellDistributions:
        """Return the distributions of those cells of `gaps` that are in this variable.

        The marginal says nothing about values beyond its range, so a cell is omitted if its fill
        or an adjacent observation lies there.
        """
        cells = np.flatnonzero(gaps.variable == self.variable)
        rows = np.array([side[gaps.row[cells], self.variable] for side in panel.neighbours])
        adjacent_values = np.where(rows >= 0, panel.values[rows, self.variable], np.nan)
        fill = self.marginal.clip_to_point_masses(estimate.fill[cells])
        values = np.vstack([adjacent_values, fill])
        minimum, maximum = self.marginal.extremes
        cells = cells[~((values < minimum) | (values > maximum)).any(axis=0)]
        if len(cells) == 0:
            return CellDistributions(self, cells, np.zeros(0), np.zeros(0))
        features = compute_features(
            self.marginal, panel, gaps.select(cells), estimate.select(cells)
        )
        return CellDistributions(self, cells, *self.regression.predict(features))


class CellDistributions(NamedTuple):
    """The logistic distributions of some cells' latent values.

    Attributes:
      cells: The indices of those cells, among all that are estimated.
    """

    model: MarginalModel
    cells: Int[np.ndarray, "cells"]
    location: Float[np.ndarray, "cells"]
    scale: Float[np.ndarray, "cells"]

    def adjust_fill(self, fill: Float[np.ndarray, "cells"]) -> Float[np.ndarray, "cells"]:
        """Return `fill`, with a point mass wherever that is within the model's `snap_margin`."""
        if self.model.snap_margin is None:
            return fill
        return self.model.marginal.snap_to_point_masses(fill, self.location, self.model.snap_margin)

    def transform_normal_scores(
        self, normal_scores: Float[np.ndarray, "count cells"]
    ) -> Float[np.ndarray, "count cells"]:
        """Map standard normal values to each cell's quantiles of the same probability."""
        logistic_scores = log_ndtr(normal_scores) - log_ndtr(-normal_scores)
        return self.model.marginal.decode(self.location + self.scale * logistic_scores)

    def add_latent_dependence(
        self,
        normal_scores: Float[np.ndarray, "draws cells"],
        gap_ids: Int[np.ndarray, "cells"],
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "draws cells"]:
        """Mix a Gaussian model's `normal_scores` with the dependence that censoring hides from it.

        The censored fraction of the variance comes from the latent AR(1) process. A further term is
        common to all cells, and represents the sampling error of the marginal. The results are
        standard normal too.
        """
        marginal = self.model.marginal
        latent_scores = _sample_ar1(marginal.autocorrelation, gap_ids, len(normal_scores), rng)
        mixed_scores = _mix_scores(normal_scores, latent_scores, marginal.point_masses.sum())
        common_scores = rng.standard_normal((len(normal_scores), 1))
        return _mix_scores(mixed_scores, common_scores, 1 / marginal.run_count)


def fit_marginal_models(
    panel: Panel,
    holdout: Holdout,
    estimate: Estimate,
    is_ordinal: Bool[np.ndarray, "variables"] | None,
    may_adjust_fill: bool,
) -> tuple[tuple[MarginalModel, ...], Float[np.ndarray, "cells"]]:
    """Fit a model for each variable that has a point mass and held-out cells.

    Args:
      panel: The standardised data.
      holdout: Its held-out cells.
      estimate: The ensemble's fills of those cells, clipped to their limits, and its spreads.
      is_ordinal: The variables that may get a model, or None for all.
      may_adjust_fill: Whether a model may adjust the fills, if that lowers the held-out error.

    Returns:
      The models, and the fills with their adjustments.
    """
    round_sizes = [len(holdout_round.gaps.row) for holdout_round in holdout.rounds]
    round_indices = np.repeat(np.arange(len(round_sizes)), round_sizes)
    fill = estimate.fill
    models = []
    adjusted_fill = fill.copy()
    for variable, cells in holdout.gaps.group_by_variable():
        if is_ordinal is not None and not is_ordinal[variable]:
            continue
        marginal = Marginal.fit(panel, variable)
        if marginal is None:
            continue
        round_features = []
        for index in np.unique(round_indices[cells]):
            round_cells = cells[round_indices[cells] == index]
            training_panel = holdout.rounds[index].training_panel
            gaps = holdout.gaps.select(round_cells)
            round_features.append(
                compute_features(marginal, training_panel, gaps, estimate.select(round_cells))
            )
        features = Features(*map(np.vstack, zip(*round_features, strict=True)))
        truth = holdout.truth[cells]
        # The full discount for the correlation within a gap would select too few features.
        weights = np.sqrt(holdout.gaps.select(cells).compute_evidence_weights())
        regression = CensoredRegression.fit(
            features, marginal.encode_interval(truth), weights, TERM_COUNTS
        )

        location, _ = regression.predict(features)
        # Decoding rounds a binary variable anyway, and its unrounded fill ranks it among others.
        is_binary = marginal.is_point_mass(marginal.quantiles).all()
        margin = None
        if may_adjust_fill and not is_binary:
            margin = _select_snap_margin(marginal, fill[cells], location, truth)
        if margin is not None:
            adjusted_fill[cells] = marginal.snap_to_point_masses(fill[cells], location, margin)
        models.append(MarginalModel(variable, marginal, regression, margin))
    return tuple(models), adjusted_fill


def _select_snap_margin(
    marginal: Marginal,
    fill: Float[np.ndarray, "cells"],
    location: Float[np.ndarray, "cells"],
    truth: Float[np.ndarray, "cells"],
) -> float | None:
    """Return the margin with the lowest held-out error, or None if none improves on `fill`."""
    fills: dict[float | None, np.ndarray] = {None: fill}
    for margin in _SNAP_MARGINS:
        fills[margin] = marginal.snap_to_point_masses(fill, location, margin)
    return min(fills, key=lambda margin: np.abs(fills[margin] - truth).sum())


def _sample_ar1(
    autocorrelation: float,
    gap_ids: Int[np.ndarray, "cells"],
    draw_count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, "draws cells"]:
    """Sample a standard normal AR(1) process, independently in each run of equal `gap_ids`."""
    noise = rng.standard_normal((draw_count, len(gap_ids)))
    process = lfilter([np.sqrt(1 - autocorrelation**2)], [1, -autocorrelation], noise)
    indices = np.arange(len(gap_ids))
    is_start = np.diff(gap_ids, prepend=gap_ids[:1] - 1) != 0
    starts = np.maximum.accumulate(np.where(is_start, indices, 0))
    # Replace each run's first value by that cell's own noise, which no earlier run depends on.
    return process + autocorrelation ** (indices - starts) * (noise - process)[:, starts]


def _mix_scores(first: np.ndarray, second: np.ndarray, second_weight: float) -> np.ndarray:
    """Return the sum of two independent scores in which `second` has this share of the variance."""
    return np.sqrt(max(1 - second_weight, 0)) * first + np.sqrt(second_weight) * second
