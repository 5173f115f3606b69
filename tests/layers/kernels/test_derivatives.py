"""Which derivatives come from the backward kernel, and which from the reference function."""

import jax
import jax.numpy as jnp
import pytest

from jaximpute.layers.kernels.derivatives import attach_reference_derivatives

# The backward kernel multiplies its result by this, so that its use can be detected.
KERNEL_FACTOR = 10
X = 2.0


def compute_cube(x):
    def run_reference(inputs, constants):
        return inputs[0] ** 3

    def run_forward(inputs, constants, save_residuals):
        return inputs[0] ** 3, 3 * inputs[0] ** 2

    def run_backward(inputs, constants, residuals, cotangent):
        return [constants * residuals * cotangent]

    apply_kernel = attach_reference_derivatives(run_reference, run_forward, run_backward)
    return apply_kernel([x], jnp.int32(KERNEL_FACTOR))


def test_attach_reference_derivatives_uses_the_kernels_for_value_and_gradient():
    assert compute_cube(jnp.float32(X)) == 8
    assert jax.grad(compute_cube)(jnp.float32(X)) == 12 * KERNEL_FACTOR


def test_attach_reference_derivatives_uses_the_backward_kernel_under_vmap():
    gradient = jax.grad(lambda x: jax.vmap(compute_cube)(x).sum())(jnp.full(2, X, jnp.float32))
    assert gradient.tolist() == [12 * KERNEL_FACTOR] * 2


@pytest.mark.parametrize(
    "derivative_fn",
    [
        pytest.param(jax.jit(jax.jacfwd(compute_cube)), id="forward"),
        pytest.param(jax.jacfwd(jax.grad(compute_cube)), id="forward-over-reverse"),
        pytest.param(jax.grad(jax.grad(compute_cube)), id="reverse-over-reverse"),
        pytest.param(jax.jacfwd(jax.jacfwd(compute_cube)), id="forward-over-forward"),
    ],
)
def test_attach_reference_derivatives_uses_the_reference_for_other_derivatives(derivative_fn):
    # At 2, both the first and the second derivative of the cube are 12.
    assert derivative_fn(jnp.float32(X)) == 12
