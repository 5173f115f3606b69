"""`CensoredRegression` on samples from a known logistic model."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

from jaximpute.calibration.censored_regression import CensoredRegression, Features

CELL_COUNT = 4000
RNG = np.random.default_rng(0)
DESIGN = np.column_stack([np.ones(CELL_COUNT), RNG.normal(size=(CELL_COUNT, 2))])
LATENT = RNG.logistic(DESIGN @ [-0.5, 1.5, 0], np.exp(DESIGN @ [0.2, -0.4, 0]))
IS_CENSORED = LATENT < 0
INTERVALS = np.where(IS_CENSORED, [[-np.inf], [0]], [LATENT - 1e-3, LATENT + 1e-3])


def fit_regression(term_counts):
    features = Features(DESIGN, DESIGN)
    return CensoredRegression.fit(features, INTERVALS, np.ones(CELL_COUNT), term_counts)


def test_fit_selects_true_terms_and_recovers_coefficients():
    regression = fit_regression((1, 2, None))
    assert_allclose(regression.location_coefficients, [-0.5, 1.5], atol=0.12)
    assert_allclose(regression.scale_coefficients, [0.2, -0.4], atol=0.06)


def test_fit_without_predictors_matches_scipy():
    data = stats.CensoredData(uncensored=LATENT[~IS_CENSORED], left=np.zeros(IS_CENSORED.sum()))
    expected_location, expected_scale = stats.logistic.fit(data)
    location, scale = fit_regression((1,)).predict(Features(DESIGN, DESIGN))
    assert_allclose(location, expected_location, atol=0.01)
    assert_allclose(scale, expected_scale, atol=0.01)
