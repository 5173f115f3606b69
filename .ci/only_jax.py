"""Check that the sparse layers run in an environment where only JAX is installed."""

import importlib.util

import jax
import jax.numpy as jnp
from numpy.testing import assert_allclose

from jaximpute.layers.attention import flax_attention_fn, sparse_attention
from jaximpute.layers.sparsegen import entmax, sparsegen_lin, sparsemax, sparsemax_loss

for package in ("flax", "jaxtyping", "optax", "pandas"):
    is_installed = importlib.util.find_spec(package) is not None
    assert not is_installed, f"{package} must not be installed in the environment of this check."

scores = jnp.array([1.0, 0.5, -1.0])
assert_allclose(sparsemax(scores), [0.75, 0.25, 0])
assert_allclose(sparsegen_lin(scores, -1.0), [0.625, 0.375, 0])
assert_allclose(entmax(jnp.array([1.6, 1.2, -1.0])), [0.64, 0.36, 0], atol=1e-6)
assert_allclose(jax.grad(sparsemax_loss)(scores, 0), [-0.25, 0.25, 0])

x = jnp.arange(2.0).reshape(2, 1, 1)
assert_allclose(sparse_attention(x, x, x, is_causal=True, scale=0.5).ravel(), [0, 0.75])
assert_allclose(flax_attention_fn(mask_diagonal=True)(x, x, x).ravel(), [1, 0])
