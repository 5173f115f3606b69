"""`entmax`, against a float64 reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from finite_differences import estimate_gradient, estimate_hessian
from helpers import bisect_entmax, interpret_with_race_detector, requires_mosaic

from jaximpute.errors import OptionError
from jaximpute.layers.sparsegen import entmax

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-6)


def sample_extreme_scores(width):
    """Return rows from uniform to one-hot, with ties, large offsets and geometric tails.

    The tails are the worst case of Newton's method.
    """
    rng = np.random.default_rng(0)
    scales = np.geomspace(1e-30, 1e30, 40) ** np.linspace(-1, 1, 40) ** 2
    normal_rows = rng.normal(size=(40, width)) * scales[:, None]
    tied_rows = normal_rows[15:25].round()
    offset_rows = normal_rows[15:25] - 1e4

    decay_rates = rng.uniform(0, 30, (40, 1))
    positions = rng.random((40, width)) ** rng.uniform(0.1, 3, (40, 1))
    tails = -rng.uniform(0.3, 1.5, (40, 1)) * (1 + np.exp(-decay_rates * positions))
    tail_rows = np.where(np.arange(width) < 2, 0, tails)
    return np.float32(np.concatenate([normal_rows, tied_rows, offset_rows, tail_rows]))


def sample_mask(shape):
    """Return a mask whose rows cycle from unmasked to fully masked."""
    unmasked_fractions = np.resize([1, 1, 0.5, 0.02, 0], (shape[0], 1))
    return np.random.default_rng(1).random(shape) < unmasked_fractions


@pytest.mark.parametrize("alpha", [1.00001, 1.5, 1.9, 2, 3])
def test_entmax_matches_float64_with_non_finite_scores(alpha):
    scores = sample_extreme_scores(300)
    scores[0, 5] = -np.inf
    mask = sample_mask(scores.shape)
    expected = bisect_entmax(scores, alpha, mask)

    padding = np.resize(np.float32([np.nan, np.inf]), scores.shape)
    scores = np.where(mask, scores, padding)
    # These two rows are unmasked, so their invalid scores must propagate.
    scores[-4, 7] = np.nan
    scores[-5, 7] = np.inf
    expected[-5:-3] = np.nan
    assert_close(jax.jit(functools.partial(entmax, alpha=alpha, where=mask))(scores), expected)


@requires_mosaic
@pytest.mark.parametrize("width", [45, 300])
def test_entmax_kernel_matches_float64(width):
    scores = sample_extreme_scores(width)[::3]
    mask = sample_mask(scores.shape)
    project = jax.jit(functools.partial(entmax, where=mask, implementation="mosaic"))
    with interpret_with_race_detector():
        assert_close(project(scores), bisect_entmax(scores, 1.5, mask))


@requires_mosaic
@pytest.mark.parametrize("width", [45, 300])
def test_entmax_kernel_lowers_for_cuda(width):
    project = jax.jit(functools.partial(entmax, implementation="mosaic"))
    traced = project.trace(jax.ShapeDtypeStruct((70, width), jnp.float32))
    assert "jaximpute_entmax" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("alpha", "implementation"), [(1.3, "mosaic"), (1.5, "sort")])
def test_entmax_rejects_an_implementation_that_does_not_support_alpha(alpha, implementation):
    with pytest.raises(OptionError, match=f"does not support alpha={alpha}"):
        entmax(jnp.zeros(3), alpha, implementation=implementation)


def test_entmax_with_a_large_alpha_is_accurate_for_small_weights():
    # The score of the smallest weight is 1e-18 above the threshold, and its slope is 1e16.
    expected_weights = np.array([0.6, 0.39, 0.01])
    scores = np.float32(expected_weights**9 / 9)
    cotangent = np.array([0.3, -1.7, 0.9])
    weights, backward = jax.vjp(jax.jit(functools.partial(entmax, alpha=10)), scores)
    (gradient,) = backward(np.float32(cotangent))

    slopes = expected_weights**-8
    expected_gradient = slopes * ((cotangent[:, None] - cotangent) @ slopes) / slopes.sum()
    assert_close(weights, expected_weights)
    assert_close(gradient, expected_gradient, rtol=1e-4)


@pytest.mark.parametrize("is_alpha_traced", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_entmax_derivatives_match_finite_differences(is_alpha_traced):
    row_scales = np.array([[1], [1], [1], [0.2], [1]])
    scores, direction, cotangent = np.random.default_rng(3).normal(size=(3, 5, 7)) * row_scales
    mask = (np.arange(7) < 6) & (np.arange(5) < 4)[:, None]
    row_alphas = np.array([[1.01], [1.5], [1.9], [3.0], [1.5]])

    def compute_loss(point, project, padding):
        scores_step, alpha_step = point
        alpha = row_alphas + alpha_step if is_alpha_traced else 1.5
        padded_scores = scores + scores_step * direction + np.where(mask, 0, padding)
        return (project(padded_scores, alpha, where=mask) ** 2 * cotangent).sum()

    loss_fn = functools.partial(compute_loss, project=entmax, padding=np.nan)
    reference_fn = functools.partial(compute_loss, project=bisect_entmax, padding=0)

    @jax.jit
    def compute_derivatives(point):
        return jax.grad(loss_fn)(point), jax.hessian(loss_fn)(point)

    point = np.zeros(2)
    gradient, hessian = compute_derivatives(point)
    assert_close(gradient, estimate_gradient(reference_fn, point), atol=1e-5)
    assert_close(hessian, estimate_hessian(reference_fn, point), atol=1e-4, rtol=1e-4)


def test_entmax_normalizes_the_first_axis_in_bfloat16():
    scores = np.random.default_rng(0).normal(100, 1, (5, 3)).astype(jnp.bfloat16)
    with jax.numpy_rank_promotion("raise"):
        weights = entmax(scores, axis=0)
    assert weights.dtype == jnp.bfloat16
    assert_close(np.float32(weights), bisect_entmax(np.float32(scores).T, 1.5).T, atol=0.004)


def test_entmax_is_accurate_in_float64():
    scores = np.random.default_rng(0).normal(size=(4, 9))
    with jax.enable_x64():
        assert_close(entmax(scores), bisect_entmax(scores, 1.5), atol=1e-14, rtol=0)


def test_entmax_accepts_an_empty_axis():
    assert entmax(np.zeros((3, 0))).shape == (3, 0)


@pytest.mark.parametrize("alpha", [1, 0.5, np.nan, np.inf, np.array([[1.5], [1.0]])])
def test_entmax_rejects_an_alpha_out_of_range(alpha):
    with pytest.raises(OptionError, match="above 1"):
        entmax(np.zeros((2, 3)), alpha)


def test_entmax_gives_nan_only_in_the_row_of_a_traced_alpha_of_one():
    weights = jax.jit(entmax)(np.zeros((2, 2)), np.array([[1.0], [2.0]]))
    assert_close(weights, [[np.nan, np.nan], [0.5, 0.5]])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_entmax_at_the_default_alpha_has_no_loop_on_an_accelerator(platform):
    traced = jax.jit(entmax).trace(np.zeros((64, 48)))
    assert "while" not in traced.lower(lowering_platforms=(platform,)).as_text()
