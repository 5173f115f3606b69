"""The Kalman smoother, against the local linear trend model of statsmodels."""

import numpy as np
import pytest
from statsmodels.tsa.statespace.structural import UnobservedComponents

from jaximpute.classical.kalman import Kalman
from jaximpute.classical.simple import interpolate_linear
from jaximpute.panel import Panel


def simulate_trend(seed, length=300):
    """Return a noisy local linear trend with point, block, leading and trailing gaps."""
    rng = np.random.default_rng(seed)
    slope = np.cumsum(rng.normal(0, 0.1, length))
    level = np.cumsum(slope + rng.normal(0, 0.5, length))
    is_missing = rng.random(length) < 0.3
    is_missing[np.r_[:3, 40:70, length - 5 : length]] = True
    return np.where(is_missing, np.nan, level + rng.normal(size=length))


def build_reference_model(series):
    return UnobservedComponents(series, "local linear trend", use_exact_diffuse=True)


@pytest.mark.parametrize("variances", [(1.0, 0.25, 0.01), (1e-3, 1.0, 1e-6), (2.0, 1e-4, 0.5)])
def test_fill_matches_statsmodels_for_each_subject(variances):
    noise_variance, *innovation_variances = variances
    model = Kalman(np.array([innovation_variances]) / noise_variance)
    subjects = np.array([simulate_trend(0), simulate_trend(1)])
    filled = model.fill(Panel.from_samples(subjects[..., None])).reshape(subjects.shape)
    for actual, series in zip(filled, subjects, strict=True):
        level = build_reference_model(series).smooth(variances).smoothed_state[0]
        np.testing.assert_allclose(actual, np.where(np.isnan(series), level, series), atol=1e-5)


def test_fit_matches_statsmodels_maximum_likelihood():
    series = simulate_trend(2, length=1000)
    noise_variance, *innovation_variances = build_reference_model(series).fit(disp=False).params
    model = Kalman.fit(Panel.from_samples(series[None, :, None]))
    expected = np.array(innovation_variances) / noise_variance
    np.testing.assert_allclose(model.variance_ratios[0], expected, rtol=0.15)


def test_fill_interpolates_short_and_constant_variables():
    panel = Panel.from_samples(np.array([[[1, 5], [np.nan, 5], [3, np.nan], [np.nan, 5]]]))
    np.testing.assert_allclose(Kalman.fit(panel).fill(panel), interpolate_linear(panel), atol=1e-3)
