"""The paired z-score, against hand-computed values."""

import numpy as np

from jaximpute.calibration.comparison import compute_paired_z_scores


def test_compute_paired_z_scores_sums_gains_within_clusters():
    # The cluster totals are 3 and 4, so the total of 7 has a null standard deviation of 5.
    z_scores = compute_paired_z_scores(np.array([1.0, 2.0, 4.0]), np.array([0, 0, 1]))
    np.testing.assert_allclose(z_scores, [7 / 5])
