"""`SparseSelfAttention` on the XLA path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaximpute.errors import OptionError
from jaximpute.layers.attention import SparseSelfAttention

TOKENS = np.random.default_rng(0).normal(size=(7, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def variables():
    """Initialize a layer with two heads and a learned alpha that starts at 1.5."""
    layer = SparseSelfAttention(heads=2, alpha=1.5, learn_alpha=True)
    return jax.jit(layer.init)(jax.random.key(0), TOKENS)


def compute_loss(variables, layer):
    return (layer.apply(variables, TOKENS) * jnp.sin(jnp.arange(8))).sum()


def test_sparse_self_attention_with_is_causal_ignores_later_steps(variables):
    apply = jax.jit(SparseSelfAttention(heads=2, alpha=1.5, is_causal=True).apply)
    np.testing.assert_allclose(
        apply(variables, TOKENS)[:4], apply(variables, TOKENS[:4]), atol=1e-5
    )


def test_sparse_self_attention_ignores_nan_in_the_padding(variables):
    apply = jax.jit(SparseSelfAttention(heads=2).apply)
    is_valid = np.arange(7) < 5
    output = apply(variables, np.where(is_valid[:, None], TOKENS, np.nan), is_valid)
    np.testing.assert_allclose(output[:5], apply(variables, TOKENS[:5]), atol=1e-5)


def test_sparse_self_attention_with_learn_alpha_starts_at_alpha(variables):
    layer = SparseSelfAttention(heads=2, alpha=1.5)
    compiled_loss = jax.jit(compute_loss, static_argnums=1)
    actual = compiled_loss(variables, layer.clone(learn_alpha=True))
    np.testing.assert_allclose(actual, compiled_loss(variables, layer), atol=1e-4)


def test_sparse_self_attention_with_learn_alpha_has_a_gradient_per_head(variables):
    layer = SparseSelfAttention(heads=2, alpha=1.5, learn_alpha=True)
    gradients = jax.jit(jax.grad(compute_loss), static_argnums=1)(variables, layer)
    alpha_gradient = gradients["params"]["raw_alpha"]
    assert alpha_gradient.shape == (2,)
    assert np.all(np.abs(alpha_gradient) > 1e-3)


def test_sparse_self_attention_rejects_heads_that_do_not_divide_the_width():
    with pytest.raises(OptionError, match="heads=3 must divide the width of x, which is 8"):
        SparseSelfAttention(heads=3).init(jax.random.key(0), TOKENS)
