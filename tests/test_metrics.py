import numpy as np
import pytest
from scipy import stats

from jaximpute import metrics
from jaximpute.errors import DataError

TRUTH = [1, np.nan, 3]
ESTIMATES = [2, 9, 3]


@pytest.mark.parametrize("metric", [metrics.mae, metrics.mse])
def test_metric_ignores_nan_truth(metric):
    assert metric(TRUTH, ESTIMATES) == 0.5


def test_rmse_scores_only_selected_cells():
    assert metrics.rmse(TRUTH, ESTIMATES, where=[True, True, False]) == 1


def test_coverage_ignores_nan_truth():
    assert metrics.coverage(TRUTH, lower=[0, 0, 0], upper=[2, 2, 2]) == 0.5


def test_mae_rejects_empty_selection():
    with pytest.raises(DataError, match="no cell to score"):
        metrics.mae(TRUTH, ESTIMATES, where=[False, True, False])


def test_mae_rejects_mismatched_shapes():
    with pytest.raises(DataError, match="one shape"):
        metrics.mae(TRUTH, [ESTIMATES])


def test_crps_matches_closed_form_for_normal_distribution():
    levels = (np.arange(999) + 0.5) / 999
    truth = 0.7
    expected = truth * (2 * stats.norm.cdf(truth) - 1) + 2 * stats.norm.pdf(truth) - np.pi**-0.5
    actual = metrics.crps([truth], stats.norm.ppf(levels)[None], levels)
    assert actual == pytest.approx(expected, rel=1e-3)
