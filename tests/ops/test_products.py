"""`contract_arrays` with its custom VJP, against NumPy."""

import functools

import chex
import jax
import numpy as np
import pytest

from jaximpute.layers.reverse import reverse_only
from jaximpute.ops.products import contract_arrays, has_bfloat16_matmul


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_contract_arrays_matches_einsum_of_operands_rounded_to_the_precision(precision):
    rng = np.random.default_rng(0)
    left = rng.standard_normal((2, 3, 4), np.float32)
    right = rng.standard_normal((5, 2, 4), np.float32)
    cotangent = rng.standard_normal((2, 5, 3), np.float32)
    contract = functools.partial(contract_arrays, "...ik,j...k->...ji")
    with reverse_only(), jax.default_matmul_precision(precision):
        result, backward = jax.vjp(contract, left, right)
    left_cotangent, right_cotangent = backward(cotangent)

    dtype = precision if precision and has_bfloat16_matmul() else "float32"
    left, right, cotangent = (np.float64(array.astype(dtype)) for array in (left, right, cotangent))
    assert_close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    chex.assert_type([result, left_cotangent, right_cotangent], np.float32)
    assert_close(result, np.einsum("bik,jbk->bji", left, right))
    assert_close(left_cotangent, np.einsum("bji,jbk->bik", cotangent, right))
    assert_close(right_cotangent, np.einsum("bji,bik->jbk", cotangent, left))


def test_contract_arrays_accepts_bfloat16_at_a_shape_where_older_jax_fails():
    query = np.ones((2, 4, 12, 3), np.float32)
    key = np.ones((2, 8, 12, 3), np.float32)

    def compute_loss(query):
        return (contract_arrays("bqhd,bkhd->bhqk", query, key) ** 2).sum()

    with reverse_only(), jax.default_matmul_precision("bfloat16"):
        gradient = jax.jit(jax.grad(compute_loss))(query)
    np.testing.assert_array_equal(gradient, 2 * 3 * 8)
