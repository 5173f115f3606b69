import jax
import numpy as np

from jaximpute.models.cell_features import _compute_arcsinh


def test_compute_arcsinh_matches_numpy_in_value_and_derivative():
    x = np.float32([-1e18, -1e4, -1, -1e-3, 0, 1e-6, 0.5, 30, 1e18])

    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(_compute_arcsinh)))(x)

    np.testing.assert_allclose(values, np.arcsinh(np.float64(x)), rtol=1e-6, atol=2e-7)
    np.testing.assert_allclose(derivatives, 1 / np.hypot(np.float64(x), 1), rtol=1e-5, atol=1e-12)
