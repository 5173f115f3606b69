import jax
import numpy as np

from jaximpute.curves.models.conditioning import BatchPosterior
from jaximpute.curves.task import CurveData
from jaximpute.datasets.curves import simulate, simulation_law

MODEL = simulation_law()
CURVES, _ = simulate(4, "3-5", seed=0)
ARGUMENTS = (CurveData.from_curves(CURVES).curves, MODEL.mean, MODEL.factor, MODEL.noise)


def test_from_batch_matches_the_float64_posterior():
    @jax.jit
    def compute_moments(*arguments):
        posterior = BatchPosterior.from_batch(*arguments)
        scores = posterior.compute_scores(posterior.whiten(posterior.residuals))
        return scores @ MODEL.factor.T, posterior.compute_variances(MODEL.factor.T)

    means, variances = compute_moments(*ARGUMENTS)

    expected = MODEL.estimate(CURVES)
    np.testing.assert_allclose(means, expected.curves, atol=1e-4)
    np.testing.assert_allclose(variances + MODEL.noise, expected.spread**2, atol=1e-4)


def test_from_batch_calls_no_lapack():
    """LAPACK can deadlock when the CPU is split into several devices."""
    program = jax.jit(BatchPosterior.from_batch).lower(*ARGUMENTS).as_text()
    control_program = jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2)).as_text()

    assert "lapack" in control_program
    assert "lapack" not in program
