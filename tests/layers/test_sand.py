"""SAND's derivative and integrals, against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np

from jaximpute.layers.sand import (
    Derivative,
    Integral,
    derivative,
    integrate,
    integrate_between_anchors,
)

TIMES = np.linspace(0, 1, 2001)
SLOPES = np.cos(5 * TIMES)
CURVE = np.sin(5 * TIMES) / 5


def test_derivative_matches_the_quadratic_formula():
    query, key, value = np.random.default_rng(0).normal(size=(3, 2, 11, 3, 4))
    scores = np.einsum("bmhd,bjhd->bhmj", query, key) / (2 * 11)
    expected = np.einsum("bhmj,bjhe->bmhe", scores, value)
    np.testing.assert_allclose(derivative(query, key, value), expected, atol=1e-5)


def test_derivative_layer_cost_is_linear_in_the_grid_size():
    def measure_flops_and_memory(grid_size):
        layer = Derivative(heads=2, dim=8)
        tokens = jax.ShapeDtypeStruct((grid_size, 5), jnp.float32)
        variables = jax.eval_shape(layer.init, jax.random.key(0), tokens)
        compiled = jax.jit(layer.apply).lower(variables, tokens).compile()
        flops = compiled.cost_analysis()["flops"]
        return np.array([flops, compiled.memory_analysis().temp_size_in_bytes])

    assert np.all(measure_flops_and_memory(8000) <= 8.5 * measure_flops_and_memory(1000))


def test_integrate_maps_a_cosine_to_a_sine():
    np.testing.assert_allclose(integrate(SLOPES, 2.0), 2 + CURVE, atol=1e-3)


def test_integral_layer_takes_its_constant_from_the_coarse_curve():
    np.testing.assert_allclose(Integral().apply({}, SLOPES, CURVE + 7), CURVE + 7, atol=1e-3)


def test_integrate_between_anchors_matches_explicit_sums():
    slopes, coarse = np.random.default_rng(0).normal(size=(2, 21))
    anchors = np.array([0, 4, 5, 13, 20])
    expected = coarse.copy()
    for index in np.setdiff1d(np.arange(21), anchors):
        left = anchors[anchors < index].max()
        right = anchors[anchors > index].min()
        from_left = coarse[left] + slopes[left + 1 : index + 1].sum() / 20
        from_right = coarse[right] - slopes[index:right].sum() / 20
        weights = np.exp([left - index, index - right])
        expected[index] = np.average([from_left, from_right], weights=weights)

    is_inner_anchor = np.isin(np.arange(21), anchors[1:-1])
    actual = jax.jit(integrate_between_anchors)(slopes, coarse, is_inner_anchor)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
