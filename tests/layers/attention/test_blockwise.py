"""Attention over blocks of queries, against a dense float64 reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bisect_entmax

from jaximpute.layers._attention import blockwise, thresholds
from jaximpute.layers._attention.visibility import Band
from jaximpute.layers.attention import sparse_attention

LENGTH = 22
DIAGONALS = np.arange(LENGTH) - np.arange(LENGTH)[:, None]
MASKS = {
    "unmasked": ({}, True),
    "causal": ({"is_causal": True, "mask_diagonal": True}, DIAGONALS < 0),
    "local": ({"local_window_size": (5, 2)}, (DIAGONALS >= -5) & (DIAGONALS <= 2)),
    "offset": (
        {"is_causal": True, "local_window_size": 6, "query_offset": 3},
        (DIAGONALS >= -3) & (DIAGONALS <= 3),
    ),
}


@pytest.fixture
def small_blocks(monkeypatch):
    """Use blocks of 4 queries, so that `LENGTH` needs several and a partial one."""
    monkeypatch.setattr(blockwise, "get_block_config", lambda: blockwise.BlockConfig(4, 8))
    monkeypatch.setattr(blockwise, "MAX_DENSE_QUERIES", 8)


def sample_inputs(seed):
    rng = np.random.default_rng(seed)
    shapes = {
        "query": (LENGTH, 2, 4),
        "key": (LENGTH, 1, 4),
        "value": (LENGTH, 1, 3),
        "bias": (2, LENGTH, LENGTH),
    }
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def compute_reference(query, key, value, bias, alpha, lam, mask):
    scores = np.einsum("qhd,kd->hqk", np.float64(query), key[:, 0]) / 2 + bias
    alpha = np.reshape(np.float64(alpha), (-1, 1, 1))
    lam = np.reshape(np.float64(lam), (-1, 1, 1))
    weights = bisect_entmax(scores / (1 - lam), alpha, mask)
    return np.einsum("hqk,kd->qhd", weights, value[:, 0])


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("mask_name", "alpha"),
    [
        ("unmasked", 1.01),
        ("causal", 1.5),
        ("offset", 2),
        pytest.param("local", 3, marks=pytest.mark.slow),
        pytest.param("causal", [1.1, 2], marks=pytest.mark.slow),
        pytest.param("local", [1.3, 2.5], marks=pytest.mark.slow),
    ],
)
def test_sparse_attention_in_blocks_matches_float64_values_and_gradients(mask_name, alpha):
    options, mask = MASKS[mask_name]
    inputs = sample_inputs(0)
    constants = {"alpha": alpha, "lam": -1.0}
    if isinstance(alpha, list):
        inputs |= {"alpha": np.float32(alpha), "lam": np.float32([-1, 0.2])}
        constants = {}
    cotangent = np.random.default_rng(1).standard_normal((LENGTH, 2, 3), np.float32)

    @jax.jit
    def run_both_passes(inputs):
        output, backward = jax.vjp(
            lambda inputs: sparse_attention(**inputs, **constants, **options), inputs
        )
        return output, *backward(cotangent)

    output, gradients = run_both_passes(inputs)
    reference_fn = functools.partial(compute_reference, **inputs, **constants, mask=mask)
    np.testing.assert_allclose(output, reference_fn(), atol=1e-5)
    for name, array in inputs.items():
        step = 1e-6 * np.random.default_rng(2).standard_normal(array.shape)
        difference = reference_fn(**{name: array + step}) - reference_fn(**{name: array - step})
        expected = np.vdot(difference / 2, cotangent)
        actual = np.vdot(gradients[name], step)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-10, err_msg=name)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("static_name", ["local_window_size", "query_offset"])
def test_sparse_attention_in_blocks_accepts_a_traced_offset_or_window(static_name):
    inputs = sample_inputs(0)
    _, mask = MASKS["offset"]
    expected = compute_reference(**inputs, alpha=2, lam=0, mask=mask)
    attend = functools.partial(sparse_attention, **inputs, is_causal=True)
    attend = jax.jit(attend, static_argnames=static_name)
    np.testing.assert_allclose(attend(query_offset=3, local_window_size=6), expected, atol=1e-5)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "differentiate", [jax.grad, pytest.param(jax.jacfwd, marks=pytest.mark.slow)]
)
def test_sparse_attention_in_blocks_has_second_derivatives(differentiate):
    inputs = sample_inputs(0)
    query = inputs.pop("query")
    direction = sample_inputs(1)["query"]
    options, mask = MASKS["local"]

    def compute_loss(step):
        output = sparse_attention(query + step * direction, **inputs, alpha=1.5, **options)
        return (output**2).sum()

    def compute_reference_loss(step):
        output = compute_reference(query + step * direction, **inputs, alpha=1.5, lam=0, mask=mask)
        return (output**2).sum()

    step_size = np.float64(1e-4)
    losses = [compute_reference_loss(multiple * step_size) for multiple in (-1, 0, 1)]
    (expected,) = np.diff(losses, 2) / step_size**2
    actual = jax.jit(differentiate(jax.grad(compute_loss)))(0.0)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("alpha", [1.5, 2])
def test_compute_weights_sums_to_one_at_any_scale_of_the_scores(alpha):
    row_scales = np.logspace(-8, 4, 25)[:, None]
    scores = np.float32(np.random.default_rng(0).standard_normal((25, 4096)) * row_scales)
    weights = jax.jit(thresholds.compute_weights, static_argnums=1)(scores, float(alpha))
    np.testing.assert_allclose(np.float64(weights).sum(-1), 1, atol=3e-6)


@pytest.mark.parametrize("order", [1, 2])
def test_sparse_attention_derivatives_need_less_memory_than_the_scores(order):
    def compute_loss(x):
        return jnp.square(sparse_attention(x, x, x, alpha=1.5)).sum()

    def compute_gradient_norm(x):
        return jnp.square(jax.grad(compute_loss)(x)).sum()

    length = 16_384
    gradient_fn = jax.jit(jax.grad(compute_loss if order == 1 else compute_gradient_norm))
    compiled = gradient_fn.lower(jax.ShapeDtypeStruct((length, 1, 8), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length**2


@pytest.mark.parametrize(
    ("band", "max_fraction", "max_width_count"),
    [(Band(0, None, 0), 0.57, 8), (Band(0, 128, 128), 0.05, 1), (Band(None, 128, 0), 0.04, 1)],
)
def test_compute_key_widths_skips_masked_blocks(band, max_fraction, max_width_count):
    query_starts = np.arange(0, 8192, blockwise.get_block_config().size)
    widths = blockwise.compute_key_widths(query_starts, 8192, band)
    assert np.mean(widths) / 8192 < max_fraction
    assert len(set(widths)) <= max_width_count


def test_sparse_attention_gradient_does_not_repeat_the_threshold_search():
    def compute_loss(x):
        return sparse_attention(x, x, x, alpha=1.5).sum()

    x = jax.ShapeDtypeStruct((1024, 1, 8), jnp.float32)
    lowered = jax.jit(jax.value_and_grad(compute_loss)).lower(x)
    # The forward scan, the search inside it, and the backward scan.
    assert lowered.as_text().count("stablehlo.while") == 3
