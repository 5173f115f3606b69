import jax
import numpy as np
import pytest

from jaximpute.models.gp_vae import sample_posterior

LENGTH = 5
LENGTH_SCALE = 2.0
MEAN = np.random.default_rng(0).normal(size=LENGTH)
DIAGONAL = 1 + np.random.default_rng(1).random(LENGTH)
SUPERDIAGONAL = np.random.default_rng(2).random(LENGTH)
PRECISION_FACTOR = np.diag(DIAGONAL) + np.diag(SUPERDIAGONAL[:-1], 1)
COVARIANCE = np.linalg.inv(PRECISION_FACTOR @ PRECISION_FACTOR.T)


@pytest.fixture(scope="module")
def samples_and_divergences():
    """Draw `LENGTH` posterior samples, from noise whose second moment is exactly the identity."""
    noise = np.sqrt(LENGTH) * np.eye(LENGTH)[..., None]
    parameters = [np.tile(x[:, None], (LENGTH, 1, 1)) for x in (MEAN, DIAGONAL, SUPERDIAGONAL)]
    sample = jax.jit(sample_posterior, static_argnames="length_scale")
    return jax.device_get(sample(*parameters, noise, length_scale=LENGTH_SCALE))


def test_sample_posterior_has_dense_covariance(samples_and_divergences):
    samples, _ = samples_and_divergences
    deviations = samples[..., 0] - MEAN
    np.testing.assert_allclose(deviations.T @ deviations / LENGTH, COVARIANCE, atol=1e-5)


def test_sample_posterior_divergence_matches_closed_form(samples_and_divergences):
    _, divergences = samples_and_divergences
    times = np.arange(LENGTH) / LENGTH_SCALE
    prior_covariance = 1.005 / (1 + (times[:, None] - times) ** 2) + 0.001 * np.eye(LENGTH)
    ratio = np.linalg.solve(prior_covariance, COVARIANCE)
    mahalanobis = MEAN @ np.linalg.solve(prior_covariance, MEAN)
    expected = (np.trace(ratio) + mahalanobis - LENGTH - np.linalg.slogdet(ratio).logabsdet) / 2

    assert divergences.mean() == pytest.approx(expected, rel=1e-4)
