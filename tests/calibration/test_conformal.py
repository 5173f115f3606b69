"""Conformal calibration of linear interpolation on random walks, with a constant spread."""

import numpy as np
import pytest

from jaximpute import gap_statistics, metrics
from jaximpute.calibration.conformal import Calibration, Estimate
from jaximpute.classical.simple import interpolate_linear
from jaximpute.gap_statistics import GapKind, GapProfile
from jaximpute.panel import Panel
from jaximpute.series.holdout_masks import draw_gaps


def simulate_held_out_cells(seed, row_count=40_000):
    """Return the true values, the estimate and the gaps of a fifth of the cells."""
    rng = np.random.default_rng(seed)
    panel = Panel.from_samples(rng.normal(size=(1, row_count, 4)).cumsum(axis=1))
    hidden = draw_gaps(rng, panel, 0.2, GapProfile(0, 0, 30))
    incomplete = panel.hide(hidden)
    fill = interpolate_linear(incomplete)[hidden]
    estimate = Estimate(fill, np.ones_like(fill), np.ones_like(fill))
    return panel.values[hidden], estimate, gap_statistics.describe_gaps(incomplete, hidden)


def fit_calibration(truth, estimate, gaps):
    scores = estimate.compute_nonconformity(truth)
    bins = gaps.compute_bin_indices()
    return Calibration.fit(scores, gaps.gap_id, bins, gap_statistics.BIN_SHAPE)


@pytest.fixture(scope="module")
def calibration():
    return fit_calibration(*simulate_held_out_cells(seed=0))


@pytest.fixture(scope="module")
def new_cells():
    return simulate_held_out_cells(seed=1)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_compute_interval_has_nominal_coverage_in_each_gap_class(level, calibration, new_cells):
    truth, estimate, gaps = new_cells
    lower, upper = calibration.compute_interval(estimate, level, gaps.compute_bin_indices())
    kind_masks = [gaps.kind == kind for kind in GapKind]
    for mask in [*kind_masks, gaps.length > 12]:
        assert metrics.coverage(truth, lower, upper, mask) == pytest.approx(level, abs=0.04)


def test_compute_quantiles_is_monotonic(calibration, new_cells):
    _, estimate, gaps = new_cells
    levels = np.arange(1, 20) / 20
    quantiles = calibration.compute_quantiles(estimate, levels, gaps.compute_bin_indices())
    assert (np.diff(quantiles) >= 0).all()


def test_fit_returns_none_with_too_few_gaps():
    assert fit_calibration(*simulate_held_out_cells(seed=0, row_count=20)) is None
