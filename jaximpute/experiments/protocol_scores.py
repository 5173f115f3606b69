"""Scores fitted methods on the test cells of a `BenchmarkProtocol`, in its published units."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaximpute import gap_statistics, metrics
from jaximpute.calibration.conformal import Calibration, Estimate
from jaximpute.classical.gaussian.model import Gaussian
from jaximpute.datasets.protocols import BenchmarkProtocol
from jaximpute.experiments.series_methods import SeriesImputer
from jaximpute.gap_statistics import GapKind, GapProfile, Gaps
from jaximpute.network import Network
from jaximpute.panel import Panel
from jaximpute.series.ensemble_weights import fit_weights
from jaximpute.series.holdout_masks import draw_gaps

_CRPS_LEVELS = np.arange(1, 20) / 20
_INTERVAL_LEVEL = 0.9
# The number of windows that cover each row, for the reported errors and for random masks.
_SCORING_OVERLAP = 4
_CALIBRATION_OVERLAP = 2
# Calibration repeats random masks on the validation data until it has about this many cells.
_CALIBRATION_CELL_COUNT = 300_000
_MAX_CALIBRATION_MASKS = 8

_Mask = Bool[np.ndarray, "rows variables"]


def compute_classical_mae(imputer: SeriesImputer, protocol: BenchmarkProtocol) -> float:
    """Return the test MAE of a classical method."""
    test = protocol.splits.test
    imputed = imputer.fill(test.hide(protocol.test_mask))
    scale = protocol.error_scale
    return metrics.mae(test.values * scale, imputed * scale, protocol.test_mask)


def compute_network_mae(network: Network, protocol: BenchmarkProtocol) -> float:
    """Return the test MAE of a network, at the same window overlap as `score_network`."""
    test = protocol.splits.test
    estimate, gaps = _estimate_cells(network, test, protocol.test_mask, _SCORING_OVERLAP)
    return _compute_test_mae(estimate.fill, gaps, protocol)


def compute_ensemble_mae(network: Network, protocol: BenchmarkProtocol) -> float:
    """Return the test MAE of an ensemble of `network` and the Gaussian model.

    The weights are fitted on the validation cells as for ``method="auto"``, with a prior that puts
    all weight on the network.
    """
    splits = protocol.splits
    gaussian = Gaussian.fit(splits.train)

    def predict_members(panel: Panel, mask: _Mask) -> tuple[Float[np.ndarray, "2 cells"], Gaps]:
        estimate, gaps = _estimate_cells(network, panel, mask, _SCORING_OVERLAP)
        gaussian_fills = gaussian.estimate(panel.hide(mask), mask)[:, 0]
        return np.array([gaussian_fills, estimate.fill]), gaps

    validation_fills, validation_gaps = predict_members(splits.validation, protocol.validation_mask)
    targets = splits.validation.values[protocol.validation_mask]
    limits = np.array([[-np.inf], [np.inf]]).repeat(splits.train.variable_count, 1)
    prior_weights = np.array([0.0, 1.0])
    weights = fit_weights(validation_fills, targets, validation_gaps, limits, prior_weights)

    test_fills, test_gaps = predict_members(splits.test, protocol.test_mask)
    cell_weights = weights[test_gaps.variable, test_gaps.kind].T
    return _compute_test_mae((cell_weights * test_fills).sum(0), test_gaps, protocol)


def score_network(network: Network, protocol: BenchmarkProtocol) -> dict[str, float]:
    """Score a network that predicts quantiles, after calibrating it on the validation data.

    Returns:
      The MAE, the RMSE, the CRPS and the coverage of 90% intervals on the test cells, and the
      coverage for each kind of gap.
    """
    test = protocol.splits.test
    rng = np.random.default_rng(0)
    profile = gap_statistics.compute_gap_profile(protocol.splits.train)
    calibration = _fit_calibration(network, protocol, profile, rng)

    estimate, gaps = _estimate_cells(network, test, protocol.test_mask, _SCORING_OVERLAP)
    bin_indices = gaps.compute_bin_indices()
    quantiles = calibration.compute_quantiles(estimate, _CRPS_LEVELS, bin_indices)
    lower, upper = calibration.compute_interval(estimate, _INTERVAL_LEVEL, bin_indices)
    targets = test.values[protocol.test_mask]
    scale = protocol.error_scale[gaps.variable]
    scores = {
        "mae": metrics.mae(targets * scale, estimate.fill * scale),
        "rmse": metrics.rmse(targets * scale, estimate.fill * scale),
        "crps": metrics.crps(targets * scale, quantiles * scale[:, None], _CRPS_LEVELS),
        "coverage": metrics.coverage(targets, lower, upper),
    }
    # A protocol's mask lacks some kinds of gap, so those scores use a random mask.
    random_mask = draw_gaps(rng, test, 0.2, profile)
    return scores | _compute_coverage_by_kind(network, calibration, test, random_mask)


def _fit_calibration(
    network: Network, protocol: BenchmarkProtocol, profile: GapProfile, rng: np.random.Generator
) -> Calibration:
    """Calibrate `network` on the protocol's validation mask, and on random masks like `profile`."""
    validation = protocol.splits.validation
    random_mask_count = _CALIBRATION_CELL_COUNT // validation.values.size
    random_mask_count = min(max(random_mask_count, 1), _MAX_CALIBRATION_MASKS)
    masks = [protocol.validation_mask]
    masks += [draw_gaps(rng, validation, 0.15, profile) for _ in range(random_mask_count)]

    nonconformity_by_mask = []
    gaps_by_mask = []
    for mask_index, mask in enumerate(masks):
        estimate, gaps = _estimate_cells(network, validation, mask, _CALIBRATION_OVERLAP)
        nonconformity_by_mask.append(estimate.compute_nonconformity(validation.values[mask]))
        # Make the gap ids unique across masks.
        gaps_by_mask.append(gaps._replace(gap_id=gaps.gap_id * len(masks) + mask_index))

    all_gaps = Gaps.concatenate(gaps_by_mask)
    calibration = Calibration.fit(
        np.concatenate(nonconformity_by_mask),
        all_gaps.gap_id,
        all_gaps.compute_bin_indices(),
        gap_statistics.BIN_SHAPE,
    )
    assert calibration is not None
    return calibration


def _compute_coverage_by_kind(
    network: Network, calibration: Calibration, panel: Panel, mask: _Mask
) -> dict[str, float]:
    """Return the coverage of 90% intervals on the cells of `mask`, for each kind of gap."""
    estimate, gaps = _estimate_cells(network, panel, mask, _CALIBRATION_OVERLAP)
    bin_indices = gaps.compute_bin_indices()
    lower, upper = calibration.compute_interval(estimate, _INTERVAL_LEVEL, bin_indices)
    targets = panel.values[mask]
    return {
        f"coverage_{kind.name.lower()}": metrics.coverage(targets, lower, upper, gaps.kind == kind)
        for kind in GapKind
    }


def _estimate_cells(
    network: Network, panel: Panel, mask: _Mask, overlap: int
) -> tuple[Estimate, Gaps]:
    """Hide the cells of `mask`, and return the network's estimates of them and their gaps."""
    masked = panel.hide(mask)
    quantiles = network.predict(masked, mask, overlap).quantiles
    return Estimate.from_quantiles(quantiles), gap_statistics.describe_gaps(masked, mask)


def _compute_test_mae(
    fills: Float[np.ndarray, "cells"], gaps: Gaps, protocol: BenchmarkProtocol
) -> float:
    """Return the MAE of `fills`, which has one value for each cell of the test mask."""
    targets = protocol.splits.test.values[protocol.test_mask]
    scale = protocol.error_scale[gaps.variable]
    return metrics.mae(targets * scale, fills * scale)
