"""The matrix-free solver, against the conditional distribution from dense linear algebra."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy.fft import dct

from jaximpute.classical.gaussian import prior as prior_module
from jaximpute.classical.gaussian.operator import Operator
from jaximpute.classical.gaussian.prior import Prior
from jaximpute.classical.gaussian.solver import Solver
from jaximpute.classical.gaussian.spectra import SpectralDictionary

STEP_COUNT = 40


class ConditioningProblem(NamedTuple):
    """One segment with missing cells, and their conditional mean and covariance."""

    solver: Solver
    signals: np.ndarray
    mean: np.ndarray
    covariance: np.ndarray


def build_dense_covariance(prior):
    """Return the covariance over (variable, step), summed over frequencies from its definition."""
    identity = np.eye(len(prior.weights))
    mixing = identity if prior.mixing is None else prior.mixing
    basis = identity if prior.basis is None else prior.basis
    spectra = prior.weights @ prior.dictionary.compute_atoms(STEP_COUNT)
    cosines = dct(np.eye(STEP_COUNT), norm="ortho", axis=0)

    covariance = 0
    for frequency, band in enumerate(prior.dictionary.assign_bands(STEP_COUNT)):
        residual = prior.residual_variance[band] * (identity - basis @ basis.T)
        correlation = basis @ prior.correlations[band] @ basis.T + residual
        factor = mixing * np.sqrt(spectra[:, frequency])
        time_covariance = np.outer(cosines[frequency], cosines[frequency])
        covariance = covariance + np.kron(factor @ correlation @ factor.T, time_covariance)
    return covariance


@pytest.fixture(
    scope="module",
    params=[(1, False, 64), (3, False, 64), (3, True, 64), (26, False, 4)],
    ids=["univariate", "multivariate", "rotated", "low rank"],
)
def problem(request):
    variable_count, is_rotated, max_rank = request.param
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(1, 6, variable_count, STEP_COUNT)).cumsum(axis=-1)
    signals = walks + rng.normal(size=(1, 6, 1, STEP_COUNT))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prior_module, "MAX_RANK", max_rank)
        prior = Prior.fit(SpectralDictionary(STEP_COUNT, (8.0,)), [signals], is_rotated, None)
    is_missing = rng.random((1, variable_count, STEP_COUNT)) < 0.2
    is_missing[0, 0, 10:20] = True

    covariance = build_dense_covariance(prior)
    missing = np.flatnonzero(is_missing)
    observed = np.flatnonzero(~is_missing)
    cross_covariance = covariance[np.ix_(observed, missing)]
    gain = np.linalg.solve(covariance[np.ix_(observed, observed)], cross_covariance).T
    return ConditioningProblem(
        solver=Solver(Operator(prior, STEP_COUNT), is_missing),
        signals=np.where(is_missing, 0, signals[:, :1]),
        mean=gain @ signals[0, 0].ravel()[observed],
        covariance=covariance[np.ix_(missing, missing)] - gain @ cross_covariance,
    )


def test_complete_matches_dense_conditional_mean(problem):
    completed = problem.solver.complete(problem.signals.copy(), tolerance=1e-8)
    np.testing.assert_allclose(completed[0, problem.solver.is_missing], problem.mean, atol=1e-5)


def test_sample_errors_matches_dense_conditional_covariance(problem):
    is_missing = problem.solver.is_missing
    noise = np.random.default_rng(1).normal(size=(1500, *is_missing.shape))
    errors = problem.solver.sample_errors(noise, tolerance=1e-3)[:, is_missing]
    sample_covariance = errors.T @ errors / len(errors)
    std = np.sqrt(np.diag(problem.covariance))
    assert np.abs((sample_covariance - problem.covariance) / np.outer(std, std)).max() < 0.15


def test_estimate_std_matches_dense_conditional_std(problem):
    std = problem.solver.estimate_std(400)[0, problem.solver.is_missing]
    np.testing.assert_allclose(std, np.sqrt(np.diag(problem.covariance)), rtol=0.25)
