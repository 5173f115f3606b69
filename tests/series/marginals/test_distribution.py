"""`Marginal` on a censored Gaussian process."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special, stats

from jaximpute.panel import Panel
from jaximpute.series.marginals.distribution import Marginal

AUTOCORRELATION = 0.8
LATENT = signal.lfilter([0.6], [1, -AUTOCORRELATION], np.random.default_rng(0).normal(size=20_000))


def fit_marginal(values):
    return Marginal.fit(Panel.from_samples(values[:, None]), 0)


@pytest.mark.parametrize("limits", [(1, None), (None, -1), (-0.5, 0.5)])
def test_fit_recovers_latent_autocorrelation(limits):
    marginal = fit_marginal(LATENT.clip(*limits))
    assert marginal.autocorrelation == pytest.approx(AUTOCORRELATION, abs=0.02)


@pytest.mark.parametrize("values", [LATENT, np.zeros(100), LATENT[:30].clip(0)])
def test_fit_returns_none_without_enough_evidence_of_point_mass(values):
    assert fit_marginal(values) is None


def test_decode_matches_true_quantiles():
    probabilities = np.array([0.1, 0.5, 0.8, 0.9, 0.99])
    actual = fit_marginal(LATENT.clip(1)).decode(special.logit(probabilities))
    assert_allclose(actual, stats.norm.ppf(probabilities).clip(1), atol=0.08)


def test_encode_interval_has_probability_of_each_value():
    marginal = fit_marginal(np.repeat([0.0, 3, 8], [70, 25, 5]))
    probabilities = special.expit(marginal.encode_interval(np.array([0.0, 3, 8])))
    assert_allclose(probabilities, [[0, 0.7, 0.95], [0.7, 0.95, 1]])


def test_snap_to_point_masses_keeps_values_beyond_margin():
    marginal = fit_marginal(np.repeat([0.0, 4, 10], [20, 60, 20]))
    latent = np.array([-2, -1, 0, 1, 2])  # The point masses begin at -1.39 and 1.39.
    values = np.full(5, 5.0)
    assert_array_equal(marginal.snap_to_point_masses(values, latent, 0), [0, 5, 5, 5, 10])
    assert_array_equal(marginal.snap_to_point_masses(values, latent, 1), [0, 0, 5, 10, 10])
