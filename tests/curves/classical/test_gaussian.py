"""`GaussianCurves` against the dense formulas for a conditional normal distribution."""

import numpy as np

from jaximpute.datasets.curves import simulate, simulation_law

MODEL = simulation_law()
COVARIANCE = MODEL.factor @ MODEL.factor.T
CURVES, _ = simulate(4, "3-5", seed=0)


def condition_densely(model, subject):
    """Return the posterior mean and covariance of a subject whose times are grid points."""
    is_present = CURVES.present[subject]
    indices = np.rint(CURVES.times[subject, is_present] * 100).astype(int)
    noise_covariance = np.diag(model.noise_by_time[indices])
    observed_covariance = COVARIANCE[np.ix_(indices, indices)] + noise_covariance
    gain = np.linalg.solve(observed_covariance, COVARIANCE[indices])
    mean = CURVES.values[subject, is_present] @ gain
    return mean, COVARIANCE - COVARIANCE[indices].T @ gain


def test_estimate_matches_the_conditional_normal():
    estimate = MODEL.estimate(CURVES)

    for subject in range(4):
        mean, covariance = condition_densely(MODEL, subject)
        np.testing.assert_allclose(estimate.curves[subject], mean, atol=1e-9)
        np.testing.assert_allclose(estimate.spread[subject] ** 2, covariance.diagonal() + 0.1)


def test_compute_means_matches_estimate():
    expected = MODEL.estimate(CURVES).curves

    np.testing.assert_allclose(MODEL.compute_means(CURVES), expected, atol=1e-9)


def test_sample_deviations_has_the_conditional_covariance_under_heteroscedastic_noise():
    model = MODEL._replace(noise_shape=np.linspace(0.2, 5, 101))
    _, expected = condition_densely(model, subject=0)
    (posterior,) = model.condition(CURVES.take(slice(1)))

    samples = posterior.sample_deviations(np.random.default_rng(0), 40_000)[0] @ model.factor.T

    np.testing.assert_allclose(np.cov(samples.T), expected, atol=0.04)


def test_compute_covariance_matches_the_conditional_normal_between_adjacent_times():
    model = MODEL._replace(noise_shape=np.linspace(0.2, 5, 101))
    _, expected = condition_densely(model, subject=0)
    (posterior,) = model.condition(CURVES.take(slice(1)))

    actual = posterior.compute_covariance(model.factor[1:], model.factor[:-1])[0]

    np.testing.assert_allclose(actual, expected.diagonal(1))
