import numpy as np
import pytest
from scipy import stats

from jaximpute.curves.classical.likelihood import Likelihood
from jaximpute.datasets.curves import simulate, simulation_law


def test_evaluate_matches_scipy_between_grid_points():
    factor = simulation_law().factor
    curves, _ = simulate(4, "3-5", seed=0)
    curves = curves._replace(times=curves.times * 0.987)
    grid_times = np.linspace(0, 1, 101)
    expected = 0
    for subject, is_present in enumerate(curves.present):
        times = curves.times[subject, is_present]
        loadings = np.array([np.interp(times, grid_times, column) for column in factor.T])
        distribution = stats.multivariate_normal(
            cov=loadings.T @ loadings + 0.1 * np.eye(len(times))
        )
        log_normalizer = len(times) * np.log(2 * np.pi) / 2
        expected -= distribution.logpdf(curves.values[subject, is_present]) + log_normalizer

    likelihood = Likelihood(curves, grid_size=101)
    terms = likelihood.evaluate(likelihood.values, factor @ factor.T, noise=0.1)

    assert terms.loss == pytest.approx(expected)
