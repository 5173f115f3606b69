import jax
import numpy as np
import pytest

from jaximpute.ops.lookup import select_along

SHAPE = (5, 6, 7)
VALUES = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
VALUES[0, 0, 0] = np.nan
INDICES = np.random.default_rng(1).integers(min(SHAPE), size=SHAPE)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_select_along_matches_take_along_axis(axis):
    actual = jax.jit(select_along, static_argnums=2)(VALUES, INDICES, axis)
    np.testing.assert_array_equal(actual, np.take_along_axis(VALUES, INDICES, axis))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_select_along_gradient_counts_selections(axis):
    gradient = jax.jit(jax.grad(lambda values: select_along(values, INDICES, axis).sum()))(VALUES)
    expected = np.apply_along_axis(np.bincount, axis, INDICES, minlength=SHAPE[axis])
    np.testing.assert_array_equal(gradient, expected)
