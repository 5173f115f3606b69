"""The short attention kernels, against `SparseSelfAttention` on the XLA path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import interpret_if_mosaic, requires_mosaic, set_default_kernel

from jaximpute.layers.attention import SparseSelfAttention
from jaximpute.layers.kernels import support

pytestmark = requires_mosaic


def run_both_passes(layer, variables, x, is_valid):
    output, backward = jax.vjp(lambda variables: layer.apply(variables, x, is_valid), variables)
    cotangent = jnp.broadcast_to(jnp.sin(jnp.arange(x.shape[-1])), x.shape)
    return output, backward(cotangent.astype(output.dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "mask_diagonal"), [(32, True), (16, False)])
def test_attention_kernel_matches_xla_values_and_gradients(dim, mask_diagonal):
    x = np.random.default_rng(0).normal(size=(3, 40, 64)).astype(np.float32)
    is_valid = np.arange(40) < np.array([[40], [23], [1]])
    layer = SparseSelfAttention(64 // dim, -1.0, mask_diagonal, dtype=jnp.bfloat16)
    variables = jax.jit(layer.init)(jax.random.key(0), x)

    def compute_results(layer):
        results = jax.jit(functools.partial(run_both_passes, layer))(variables, x, is_valid)
        return [np.float32(leaf) for leaf in jax.tree.leaves(results)]

    with interpret_if_mosaic("mosaic"):
        kernel_results = compute_results(layer.clone(fused=True, implementation="mosaic"))
    for actual, expected in zip(kernel_results, compute_results(layer), strict=True):
        # The gradient of the key's bias is 0, so biases also need an absolute tolerance.
        absolute_tolerance = 0.5 if actual.ndim == 1 else 0
        tolerance = 0.02 * np.linalg.norm(expected) + absolute_tolerance
        assert np.linalg.norm(actual - expected) < tolerance


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    "dim",
    [
        support.ATTENTION_DIMS[0],
        *(pytest.param(dim, marks=pytest.mark.slow) for dim in support.ATTENTION_DIMS[1:]),
    ],
)
def test_attention_kernel_lowers_for_cuda_only_after_tuning(dim):
    layer = SparseSelfAttention(4, dtype=jnp.bfloat16, fused=True)
    x = jax.ShapeDtypeStruct((2, 48, 4 * dim), jnp.float32)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)

    def count_kernel_calls():
        traced = jax.jit(functools.partial(run_both_passes, layer)).trace(variables, x, None)
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu")

    assert count_kernel_calls() == 0
    set_default_kernel("attention", dim)
    assert count_kernel_calls() == 3
