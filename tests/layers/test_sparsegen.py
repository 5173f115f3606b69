"""`sparsegen_lin` and `sparsemax`, against a float64 reference."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from finite_differences import estimate_gradient, estimate_hessian
from helpers import IMPLEMENTATIONS, bisect_sparsegen, interpret_if_mosaic, requires_mosaic
from hypothesis import given
from hypothesis import strategies as st

from jaximpute.errors import OptionError
from jaximpute.layers.sparsegen import sparsegen_lin, sparsemax

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-6)
# For tests that are slow only in Pallas's interpreter.
mark_kernel_slow = pytest.mark.parametrize(
    "project",
    [None, "sort", "newton", pytest.param("mosaic", marks=[requires_mosaic, pytest.mark.slow])],
    indirect=True,
)


@pytest.fixture(params=IMPLEMENTATIONS)
def project(request):
    """Yield `sparsegen_lin` with each implementation."""
    with interpret_if_mosaic(request.param):
        yield functools.partial(sparsegen_lin, implementation=request.param)


def lower_to_text(function, shape, platform):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, jnp.float32))
    return traced.lower(lowering_platforms=(platform,)).as_text()


@mark_kernel_slow
@given(
    seed=st.integers(0, 2**31),
    width=st.sampled_from([1, 13, 300]),
    scale=st.sampled_from([0.0, 1e-3, 0.1, 1.0, 100.0]),
    shift=st.sampled_from([0.0, -1e4]),
    lam=st.floats(-8, 0.875, width=32),
    unmasked_fraction=st.sampled_from([0.05, 0.6, 1.0]),
    has_ties=st.booleans(),
)
def test_sparsegen_lin_matches_float64(
    project, seed, width, scale, shift, lam, unmasked_fraction, has_ties
):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(3, width))
    if has_ties:
        scores = scores.round()
    scores = np.float32(scores * scale + shift)
    mask = rng.random(scores.shape) < unmasked_fraction
    weights = project(np.where(mask, scores, np.nan), lam, where=mask)
    assert_close(weights, bisect_sparsegen(scores, lam, mask))


@pytest.mark.parametrize(
    ("lam", "expected"), [(0, [0.75, 0.25, 0]), (0.5, [1, 0, 0]), (-1, [0.625, 0.375, 0])]
)
def test_sparsegen_lin_matches_hand_computed_weights(project, lam, expected):
    assert_close(project([1, 0.5, -1], lam), expected)


def test_sparsegen_lin_treats_negative_infinity_as_masked(project):
    scores = jnp.array([1, 0.5, -jnp.inf])
    assert_close(project(scores), [0.75, 0.25, 0])
    compute_gradients = jax.grad(lambda scores, lam: project(scores, lam)[0], argnums=(0, 1))
    scores_gradient, lam_gradient = compute_gradients(scores, 0.0)
    assert_close(scores_gradient, [0.5, -0.5, 0])
    assert_close(lam_gradient, 0.25)


def test_sparsegen_lin_gives_zero_weights_and_gradients_in_a_masked_row(project):
    scores = np.float32([[np.nan, 2.0], [1.0, 0.5]])
    weights, backward = jax.vjp(functools.partial(project, where=[[False], [True]]), scores)
    (gradient,) = backward(np.float32([[1, 0], [1, 0]]))
    assert_close(weights, [[0, 0], [0.75, 0.25]])
    assert_close(gradient, [[0, 0], [0.5, -0.5]])


@pytest.mark.parametrize("invalid_score", [np.nan, np.inf])
@pytest.mark.parametrize("lam", [0.0, -1.0])
def test_sparsegen_lin_gives_nan_only_in_the_row_of_an_invalid_score(project, invalid_score, lam):
    scores = np.random.default_rng(0).normal(size=(2, 48)).astype(np.float32)
    scores[0, 17] = invalid_score
    weights = np.asarray(project(scores, lam))
    assert np.isnan(weights[0]).all()
    assert_close(weights[1], bisect_sparsegen(scores[1], lam))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_sparsegen_lin_is_normalized_in_the_dtype_of_large_scores(project, dtype):
    scores = np.random.default_rng(0).normal(1e4, 8, (2, 48)).astype(dtype)
    weights, backward = jax.vjp(project, scores)
    (gradient,) = backward(np.eye(2, 48, dtype=dtype))
    chex.assert_type([weights, gradient], dtype)
    assert np.isfinite(np.float32(gradient)).all()
    assert_close(np.float32(weights).sum(-1), 1, atol=2 * float(jnp.finfo(dtype).eps))


def test_sparsegen_lin_normalizes_a_middle_axis_directly_and_under_vmap(project):
    scores = np.random.default_rng(1).standard_normal((3, 5, 4), np.float32)
    expected = bisect_sparsegen(scores.swapaxes(1, 2), 0.25).swapaxes(1, 2)
    project_sample = functools.partial(project, lam=0.25, axis=0)
    with jax.numpy_rank_promotion("raise"):
        assert_close(project(scores, 0.25, axis=1), expected)
        assert_close(jax.jit(jax.vmap(project_sample))(scores), expected)


def test_sparsegen_lin_accepts_one_lam_per_row(project):
    scores = np.random.default_rng(1).standard_normal((3, 5, 4), np.float32)
    lam = np.linspace(-2, 0.5, 5)[:, None]
    with jax.numpy_rank_promotion("raise"):
        assert_close(project(scores, lam), bisect_sparsegen(scores, lam))


@mark_kernel_slow
def test_sparsegen_lin_derivatives_match_finite_differences(project):
    scores, direction, cotangent = np.random.default_rng(3).normal(size=(3, 7)) * 0.5

    def compute_loss(point, project):
        step, lam = point
        return project(scores + step * direction, lam) ** 2 @ cotangent

    loss_fn = functools.partial(compute_loss, project=project)
    reference_fn = functools.partial(compute_loss, project=bisect_sparsegen)
    point = np.array([0.0, -0.5])
    expected_gradient = estimate_gradient(reference_fn, point)
    expected_hessian = estimate_hessian(reference_fn, point)
    assert_close(jax.jit(jax.grad(loss_fn))(point), expected_gradient, atol=1e-5)
    assert_close(jax.jit(jax.jacfwd(loss_fn))(point), expected_gradient, atol=1e-5)
    assert_close(jax.jit(jax.hessian(loss_fn))(point), expected_hessian, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": 1.0}, "below 1"),
        ({"lam": np.nan}, "below 1"),
        ({"lam": np.zeros(3)}, "lam has shape"),
        ({"axis": 2}, "out of range"),
        ({"where": np.ones(3)}, "where must be boolean"),
        ({"where": np.ones(4, bool)}, "where has shape"),
        ({"implementation": "fast"}, "newton"),
        ({"implementation": "mosaic"}, "cannot run: it needs"),
    ],
)
def test_sparsegen_lin_rejects_an_invalid_option(options, message):
    with pytest.raises(OptionError, match=message):
        sparsegen_lin(jnp.zeros((2, 3)), **options)


def test_sparsegen_lin_gives_nan_for_a_traced_lam_of_one():
    assert np.isnan(jax.jit(sparsegen_lin)(np.arange(3.0), 1.0)).all()


def test_sparsemax_matches_sorting_on_many_rows():
    scores = np.random.default_rng(0).standard_normal((3, 7501, 48), np.float32)
    assert_close(sparsemax(scores), sparsemax(scores, implementation="sort"))


def test_sparsemax_is_accurate_in_float64():
    scores = np.random.default_rng(0).normal(size=(4, 9))
    with jax.enable_x64():
        assert_close(sparsemax(scores), bisect_sparsegen(scores), atol=1e-14, rtol=0)


def test_sparsemax_accepts_integer_scores():
    assert_close(sparsemax([1, 1, 0]), [0.5, 0.5, 0])


def test_sparsemax_accepts_an_empty_axis():
    assert sparsemax(np.zeros((3, 0))).shape == (3, 0)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_sparsemax_has_no_loop_on_an_accelerator(platform):
    assert "while" not in lower_to_text(sparsemax, (64, 48), platform)


@requires_mosaic
@pytest.mark.parametrize("width", [40, 256, 1000, 4096])
def test_sparsemax_kernel_lowers_for_cuda_under_vmap_checkpoint_and_grad(width):
    @jax.checkpoint
    def compute_loss(scores):
        return (sparsemax(scores, implementation="mosaic") ** 2).sum()

    assert "mosaic_gpu" in lower_to_text(jax.vmap(jax.grad(compute_loss)), (2, 70, width), "cuda")
