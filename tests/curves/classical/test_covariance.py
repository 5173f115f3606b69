"""The estimated covariances, and the prior, against the true model of the simulation."""

import pytest

from jaximpute import metrics
from jaximpute.curves.classical import prior
from jaximpute.curves.classical.covariance import fit_face, fit_mfpca, fit_pace
from jaximpute.curves.data import CurveProblem
from jaximpute.datasets.curves import simulate, simulation_law


def fit_prior(problem):
    return prior.fit_gaussian_prior(problem.all_curves, problem.grid)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fit_method", "max_error_ratio"),
    [
        (fit_prior, 1.04),
        (fit_pace, 1.2),
        (fit_face, 1.2),
        (fit_mfpca, 1.2),
    ],
)
def test_fit_approaches_the_error_of_the_linear_oracle(fit_method, max_error_ratio):
    curves, _ = simulate(1500, "8-12", seed=0)
    test_curves, true_curves = simulate(1000, "8-12", seed=1)
    problem = CurveProblem(curves.take(slice(1200)), curves.take(slice(1200, None)), grid=101)

    model = fit_method(problem)

    error = metrics.mse(true_curves, model.estimate(test_curves).curves)
    oracle_error = metrics.mse(true_curves, simulation_law().estimate(test_curves).curves)
    assert oracle_error == pytest.approx(0.416, rel=0.06)
    assert oracle_error < error < max_error_ratio * oracle_error
