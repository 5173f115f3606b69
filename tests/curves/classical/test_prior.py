import numpy as np
import pytest

from jaximpute.curves.classical.prior import PriorFitter
from jaximpute.datasets.curves import simulate


def test_compute_loss_and_gradients_matches_finite_differences():
    rng = np.random.default_rng(0)
    curves, _ = simulate(30, "3-5", seed=0)
    fitter = PriorFitter(curves._replace(covariates=rng.normal(size=(30, 2))), grid_size=101)
    state = fitter.create_initial_state()
    state = state._replace(noise_growth=0.5, levels=fitter.likelihood.values)
    values = state.values.flatten()

    loss, gradients = fitter.compute_loss_and_gradients(state, values)

    assert len(gradients) == len(values)
    for index, gradient in enumerate(gradients):
        step = 1e-7 * rng.normal(size=gradient.shape)
        perturbed_values = list(values)
        perturbed_values[index] = values[index] + step
        perturbed_loss, _ = fitter.compute_loss_and_gradients(state, perturbed_values)
        assert perturbed_loss - loss == pytest.approx(gradient @ step, rel=1e-3)
