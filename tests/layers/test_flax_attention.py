"""`flax_attention_fn` inside the attention modules of Linen and NNX."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaximpute.layers.attention import flax_attention_fn

LENGTH = 6
TOKENS = np.random.default_rng(0).standard_normal((2, LENGTH, 8), np.float32)
CAUSAL_MASK = np.tri(LENGTH, dtype=np.float32)[None, None]  # Flax's masks are floats.
DECODING_OPTIONS = [
    pytest.param({}, id="default", marks=pytest.mark.slow),
    pytest.param({"mask_diagonal": True}, id="mask_diagonal"),
    pytest.param({"is_causal": True, "local_window_size": 2}, id="window", marks=pytest.mark.slow),
]


@pytest.fixture(scope="module")
def linen_variables():
    """Initialize the parameters and the KV cache of a Linen attention module with two heads."""
    layer = nn.MultiHeadDotProductAttention(2, decode=True)
    return jax.jit(layer.init)(jax.random.key(0), TOKENS)


def test_flax_attention_fn_with_a_linen_mask_sows_masked_weights(linen_variables):
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=flax_attention_fn(mask_diagonal=True))
    apply = functools.partial(layer.apply, sow_weights=True, mutable="intermediates")
    _, state = jax.jit(apply)(linen_variables, TOKENS, mask=CAUSAL_MASK)
    (weights,) = jax.device_get(state["intermediates"]["attention_weights"])
    assert not np.triu(weights).any()
    np.testing.assert_allclose(weights[..., 1:, :].sum(-1), 1, atol=1e-6)


def test_flax_attention_fn_with_dropout_is_unbiased(linen_variables):
    attention_fn = flax_attention_fn(mask_diagonal=True)
    layer = nn.MultiHeadDotProductAttention(2, dropout_rate=0.5, attention_fn=attention_fn)
    apply = functools.partial(layer.apply, linen_variables, TOKENS[:1], mask=CAUSAL_MASK)

    def sample_output(key):
        return apply(deterministic=False, rngs={"dropout": key})

    expected = jax.jit(functools.partial(apply, deterministic=True))()
    keys = jax.random.split(jax.random.key(1), 4000)
    outputs = np.asarray(jax.jit(jax.vmap(sample_output))(keys))
    assert not np.allclose(outputs[0], expected)
    np.testing.assert_allclose(outputs.mean(0), expected, atol=0.15)


@pytest.mark.parametrize("options", DECODING_OPTIONS)
def test_flax_attention_fn_with_linen_decoding_matches_the_full_causal_pass(
    options, linen_variables
):
    attention_fn = flax_attention_fn(alpha=1.5, **options)
    layer = nn.MultiHeadDotProductAttention(2, attention_fn=attention_fn)
    expected = jax.jit(layer.apply)(linen_variables, TOKENS, mask=CAUSAL_MASK)

    def decode_step(cache, token):
        variables = {**linen_variables, "cache": cache}
        output, state = layer.clone(decode=True).apply(variables, token[:, None], mutable="cache")
        return state["cache"], output[:, 0]

    _, decoded = jax.lax.scan(decode_step, linen_variables["cache"], TOKENS.swapaxes(0, 1))
    np.testing.assert_allclose(decoded.swapaxes(0, 1), expected, atol=1e-5)


@pytest.mark.parametrize("options", DECODING_OPTIONS)
def test_flax_attention_fn_with_nnx_decoding_matches_the_full_causal_pass(options):
    attention_fn = flax_attention_fn(alpha=1.5, **options)
    layer = nnx.MultiHeadAttention(2, 8, attention_fn=attention_fn, rngs=nnx.Rngs(0))
    expected = nnx.jit(lambda layer: layer(TOKENS, mask=CAUSAL_MASK, decode=False))(layer)

    layer.init_cache(TOKENS.shape)
    decode_step = nnx.jit(lambda layer, token: layer(token, decode=True))
    decoded = [decode_step(layer, token) for token in np.split(TOKENS, LENGTH, axis=1)]
    np.testing.assert_allclose(jnp.concatenate(decoded, axis=1), expected, atol=1e-5)


def test_flax_attention_fn_with_nnx_is_causal_sows_lower_triangular_weights():
    layer = nnx.MultiHeadAttention(
        2, 8, attention_fn=flax_attention_fn(), decode=False, rngs=nnx.Rngs(0)
    )
    layer(TOKENS, is_causal=True, sow_weights=True)
    (weights,) = jax.tree.leaves(nnx.pop(layer, nnx.Intermediate))
    assert not np.triu(weights, 1).any()
    np.testing.assert_allclose(np.sum(weights, -1), 1, atol=1e-6)
