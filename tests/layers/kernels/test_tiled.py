"""The tiled attention kernels, in Pallas's interpreter, against dense attention in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import bisect_entmax, interpret_with_race_detector, requires_mosaic, set_default_kernel

from jaximpute.layers.attention import sparse_attention
from jaximpute.layers.kernels import support

pytestmark = requires_mosaic
requires_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="older interpreters cannot multiply from registers"
)


def sample_inputs(shape):
    """Return a query, a key, a value and a cotangent in bfloat16."""
    return list(np.random.default_rng(0).normal(size=(4, *shape)).astype(jnp.bfloat16))


def compute_reference(query, key, value, cotangent, alpha, is_allowed):
    """Return the output and the three gradients, from entmax's Jacobian in closed form."""
    query, key, value, cotangent = (
        np.float64(array).swapaxes(1, 2) for array in (query, key, value, cotangent)
    )
    scale = query.shape[-1] ** -0.5
    weights = bisect_entmax(scale * query @ key.mT, alpha, is_allowed)
    slopes = np.where(weights > 0, weights ** (2 - alpha), 0)
    weight_cotangents = cotangent @ value.mT
    slope_sums = np.maximum(slopes.sum(-1, keepdims=True), 1e-30)
    means = (slopes * weight_cotangents).sum(-1, keepdims=True) / slope_sums
    score_cotangents = scale * slopes * (weight_cotangents - means)
    results = (
        weights @ value,
        score_cotangents @ key,
        score_cotangents.mT @ query,
        weights.mT @ cotangent,
    )
    return [result.swapaxes(1, 2) for result in results]


def run_both_passes(query, key, value, cotangent, **options):
    output, backward = jax.vjp(functools.partial(sparse_attention, **options), query, key, value)
    return output, *backward(cotangent)


def assert_kernels_match(inputs, expected, **options):
    run_kernels = jax.jit(functools.partial(run_both_passes, implementation="mosaic", **options))
    with interpret_with_race_detector():
        actual = run_kernels(*inputs)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        error = np.linalg.norm(np.float64(actual_array) - expected_array)
        assert error < 0.01 * np.linalg.norm(expected_array)


@pytest.mark.slow
@requires_interpreter
def test_tiled_kernels_match_float64_with_causal_and_diagonal_masks():
    inputs = sample_inputs((1, 270, 1, 64))
    expected = compute_reference(*inputs, 1.5, np.tri(270, k=-1, dtype=bool))
    assert_kernels_match(inputs, expected, alpha=1.5, is_causal=True, mask_diagonal=True)


@pytest.mark.slow
@requires_interpreter
def test_tiled_kernels_match_float64_with_nan_beyond_the_lengths():
    inputs = sample_inputs((2, 140, 1, 32))
    lengths = np.array([140, 50])
    is_valid = np.arange(140) < lengths[:, None]
    is_allowed = is_valid[:, None, :, None] & is_valid[:, None, None] & ~np.eye(140, dtype=bool)
    expected = compute_reference(*inputs, 2.0, is_allowed)
    for array in inputs[:3]:
        array[~is_valid] = np.nan
    assert_kernels_match(
        inputs,
        expected,
        mask_diagonal=True,
        query_seq_lengths=lengths,
        key_value_seq_lengths=lengths,
    )


@pytest.mark.slow
@requires_interpreter
def test_tiled_kernels_skip_segments_without_weight(monkeypatch):
    from jaximpute.layers.kernels.tiled import segments

    # With two segments, each holds several tiles, as in a sequence of more than 4,096 steps.
    monkeypatch.setattr(segments, "MAX_SEGMENTS", 2)
    query, key, value, cotangent = sample_inputs((1, 512, 1, 32))
    query = query[:, :128]
    query[..., 0] = 8
    key[:, 256:, :, 0] = -8
    inputs = [query, key, value, cotangent[:, :128]]
    expected = compute_reference(*inputs, 1.5, True)
    # A weight of zero times NaN would be NaN, so these values show that the segment is never read.
    value[:, 256:] = np.nan
    assert_kernels_match(inputs, expected, alpha=1.5)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(
    ("alpha", "dim"), [pytest.param(1.5, 128, marks=pytest.mark.slow), (2.0, 32)]
)
def test_tiled_kernels_lower_only_for_cuda_after_tuning(alpha, dim):
    kernel = support.TILED_ATTENTION_KERNELS[alpha]
    set_default_kernel(kernel, dim)
    query = jax.ShapeDtypeStruct((3, 2, 200, 4, dim), jnp.bfloat16)
    key = jax.ShapeDtypeStruct((3, 2, 300, 2, dim), jnp.bfloat16)

    def compute_loss(*arrays):
        return jax.vmap(functools.partial(sparse_attention, alpha=alpha))(*arrays).sum()

    traced = jax.jit(jax.grad(compute_loss, (0, 1, 2))).trace(query, key, key)
    cuda_program = traced.lower(lowering_platforms=("cuda",))
    assert support.find_kernel_names(cuda_program) == (kernel,)
    assert cuda_program.as_text().count("@mosaic_gpu") == 4
    assert support.find_kernel_names(traced.lower(lowering_platforms=("cpu",))) == ()
