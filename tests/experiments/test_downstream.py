import numpy as np
from scipy.stats import norm

from jaximpute.experiments.downstream import compute_normal_scores


def test_compute_normal_scores_returns_quantiles_of_midranks():
    reference = np.array([[1], [2], [2], [900], [np.nan]])

    scores = compute_normal_scores(np.array([[1], [2], [3], [np.nan], [1e9]]), reference)

    np.testing.assert_allclose(norm.cdf(scores[:, 0]), [1 / 8, 1 / 2, 3 / 4, 1 / 2, 0.998])


def test_compute_normal_scores_returns_zero_without_reference_values():
    scores = compute_normal_scores(np.full((2, 1), 5.0), np.full((3, 1), np.nan))
    np.testing.assert_array_equal(scores, [[0], [0]])
