"""`sparse_attention`, against float64 references and `jax.nn.dot_product_attention`."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import IMPLEMENTATIONS, bisect_entmax, interpret_if_mosaic, run_python

from jaximpute.errors import OptionError
from jaximpute.layers._attention import blockwise, dense, thresholds
from jaximpute.layers.attention import sparse_attention

assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)


def sample_arrays(*shape):
    """Return three arrays of `shape`, stacked."""
    return np.random.default_rng(0).normal(size=(3, *shape)).astype(np.float32)


def compute_reference(query, key, value, *, alpha=2, lam=0, mask=True):
    scores = np.einsum("...qhd,...khd->...hqk", query, key) / np.sqrt(query.shape[-1])
    weights = bisect_entmax(scores / (1 - lam), alpha, mask)
    return np.einsum("...hqk,...khd->...qhd", weights, value)


def fill_padding_with_nan(array, is_valid):
    return np.where(is_valid[..., None, None], array, np.nan)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_sparse_attention_ignores_nan_in_masked_keys(implementation):
    query, key, value = sample_arrays(2, 6, 2, 4)
    is_valid = np.arange(6) < np.array([[6], [4]])
    mask = is_valid[:, None, None, :]
    attend = functools.partial(
        sparse_attention, lam=-1, mask=mask, mask_diagonal=True, implementation=implementation
    )
    with interpret_if_mosaic(implementation):
        output = jax.jit(attend)(
            query, fill_padding_with_nan(key, is_valid), fill_padding_with_nan(value, is_valid)
        )
    expected = compute_reference(query, key, value, lam=-1, mask=mask & ~np.eye(6, dtype=bool))
    assert_close(output, expected)


def replace_sparsegen_with_softmax(monkeypatch):
    def compute_dense_weights(scores, where, implementation):
        return jax.nn.softmax(scores, where=where)

    def compute_block_weights(scores, alpha):
        return jax.nn.softmax(scores, where=scores > -jnp.inf)

    monkeypatch.setattr(dense, "sparsegen_lin", compute_dense_weights)
    monkeypatch.setattr(thresholds, "compute_weights", compute_block_weights)


GROUPED_OPTIONS = {
    "scale": 0.3,
    "is_causal": True,
    "local_window_size": 3,
    "key_value_seq_lengths": np.int32([9, 5]),
}
MULTI_QUERY_OPTIONS = {"local_window_size": (1, 4), "query_seq_lengths": np.int32([4, 7])}
UNBATCHED_OPTIONS = {
    "query_seq_lengths": np.int32([5]),
    "key_value_seq_lengths": np.int32([6]),
    "implementation": "xla",
}


@pytest.mark.parametrize(
    ("batch_shape", "key_heads", "block_size", "options"),
    [
        pytest.param((2,), 2, 2, GROUPED_OPTIONS, id="grouped", marks=pytest.mark.slow),
        pytest.param((2,), 1, 256, MULTI_QUERY_OPTIONS, id="multi-query"),
        pytest.param((), 4, 256, UNBATCHED_OPTIONS, id="unbatched"),
    ],
)
def test_sparse_attention_with_softmax_matches_jax(
    batch_shape, key_heads, block_size, options, monkeypatch
):
    query, _, _ = sample_arrays(*batch_shape, 7, 4, 3)
    _, key, value = sample_arrays(*batch_shape, 9, key_heads, 3)
    bias, mask_noise, _ = sample_arrays(1, 4, 7, 9)
    # No query is fully masked, because JAX would then average all the values.
    mask = (mask_noise > -0.5) | np.eye(7, 9, dtype=bool) | (np.arange(9) == 4)

    @functools.partial(jax.jit, static_argnums=0)
    def run_both_passes(attention_fn):
        attend = functools.partial(attention_fn, mask=mask, **options)
        output, backward = jax.vjp(attend, query, key, value, bias)
        return output, backward(jnp.cos(query))

    replace_sparsegen_with_softmax(monkeypatch)
    monkeypatch.setattr(blockwise, "get_block_config", lambda: blockwise.BlockConfig(block_size, 8))
    monkeypatch.setattr(blockwise, "MAX_DENSE_QUERIES", 2 * block_size)
    with jax.numpy_rank_promotion("raise"):
        actual = run_both_passes(sparse_attention)
    expected = run_both_passes(jax.nn.dot_product_attention)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-7, atol=1e-5)


def test_sparse_attention_ignores_nan_beyond_the_sequence_lengths():
    query, _, _ = sample_arrays(3, 6, 4, 4)
    _, key, value = sample_arrays(3, 6, 2, 4)
    lengths = np.array([6, 4, 0])
    lam = np.array([-2, -1, 0, 0.5])[:, None, None]
    is_valid = np.arange(6) < lengths[:, None]
    attend = functools.partial(
        sparse_attention,
        is_causal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
        lam=lam,
    )

    @jax.jit
    def run_both_passes(*arrays):
        output, backward = jax.vjp(attend, *arrays)
        return output, backward(jnp.ones_like(output))

    padded_inputs = [fill_padding_with_nan(array, is_valid) for array in (query, key, value)]
    output, gradients = jax.device_get(run_both_passes(*padded_inputs))
    mask = is_valid[:, None, :, None] & np.tri(6, dtype=bool)
    expected = compute_reference(query, key.repeat(2, 2), value.repeat(2, 2), lam=lam, mask=mask)
    assert_close(output, expected)
    for gradient in gradients:
        assert np.isfinite(gradient).all()
        assert not gradient[~is_valid].any()


def test_sparse_attention_of_one_step_with_mask_diagonal_is_zero():
    def compute_loss(x):
        return sparse_attention(x, x, x, mask_diagonal=True).sum()

    loss, gradient = jax.jit(jax.value_and_grad(compute_loss))(np.ones((1, 2, 4)))
    np.testing.assert_array_equal(loss, 0)
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    "alpha", [1.5, 3, np.array([1.2, 2.5]), np.array([1.2, 1.7])[:, None, None]]
)
def test_sparse_attention_with_alpha_matches_entmax(alpha):
    inputs = sample_arrays(6, 2, 4)
    output = jax.jit(functools.partial(sparse_attention, alpha=alpha, lam=-1))(*inputs)
    assert_close(output, compute_reference(*inputs, alpha=np.reshape(alpha, (-1, 1, 1)), lam=-1))


def test_sparse_attention_lam_gradient_treats_an_infinite_bias_as_a_mask():
    inputs = sample_arrays(6, 2, 4)
    mask = np.tri(6, dtype=bool)

    @jax.jit
    @jax.grad
    def compute_gradient(lam, **options):
        return sparse_attention(*inputs, lam=lam, **options).sum()

    actual = compute_gradient(-1.0, bias=np.where(mask, 0, -np.inf))
    np.testing.assert_allclose(actual, compute_gradient(-1.0, mask=mask), rtol=1e-5)


@pytest.mark.parametrize(
    ("static_argnames", "chunk_size"),
    [((), 1), pytest.param("query_offset", 3, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("mask_diagonal", [False, True])
def test_sparse_attention_with_query_offset_matches_the_full_causal_pass(
    static_argnames, chunk_size, mask_diagonal
):
    query, key, value = sample_arrays(6, 2, 4)
    mask = np.tri(6, k=-1 if mask_diagonal else 0, dtype=bool)
    expected = compute_reference(query, key, value, alpha=1.5, mask=mask)

    options = {"alpha": 1.5, "is_causal": True, "mask_diagonal": mask_diagonal}
    attend = jax.jit(
        functools.partial(sparse_attention, **options), static_argnames=static_argnames
    )
    cache = np.full((2, 6, 2, 4), np.nan, np.float32)
    for start in range(0, 6, chunk_size):
        chunk = slice(start, start + chunk_size)
        cache[:, chunk] = [key[chunk], value[chunk]]
        assert_close(attend(query[chunk], *cache, query_offset=start), expected[chunk])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alpha": 1}, "alpha must be finite and above 1"),
        ({"alpha": np.full(3, 1.5)}, "alpha has shape"),
        ({"lam": 1}, "lam must be finite and below 1"),
        ({"query_offset": 0.5}, "query_offset must be an integer"),
        ({"query_offset": np.arange(2)}, "query_offset must be an integer"),
        ({"alpha": 1.5, "implementation": "cudnn"}, "implementation must be"),
        ({"query": np.ones((3, 2, 4)), "mask_diagonal": True}, "as many queries as keys"),
        ({"query": np.ones((5, 1, 4))}, "multiple of the key heads"),
        ({"mask": np.ones((5, 5))}, "mask must be boolean"),
        ({"query_seq_lengths": np.array([2, 3])}, "query_seq_lengths has shape"),
        ({"key_value_seq_lengths": np.array([2.5])}, "key_value_seq_lengths must be integers"),
        ({"local_window_size": (1, 2, 3)}, "local_window_size must be"),
    ],
)
def test_sparse_attention_rejects_an_invalid_argument(arguments, message):
    query, key, value = sample_arrays(5, 2, 4)
    with pytest.raises(OptionError, match=message):
        sparse_attention(**{"query": query, "key": key, "value": value, **arguments})


def test_import_loads_only_jax_and_prints_nothing():
    modules = {"flax", "pandas", "optax", "orbax", "sklearn", "jaxtyping"}
    modules.add("jax.experimental.pallas")
    script = f"import sys, jaximpute.layers.attention; print({modules} & set(sys.modules))"
    result = run_python("-c", script)
    assert result.stdout == "set()\n"
    assert result.stderr == ""
