"""The sparse layers on inputs that are sharded over eight devices."""

import functools
import re

import jax
import numpy as np
import pytest
from helpers import bisect_sparsegen, requires_mosaic
from jax.sharding import AxisType, NamedSharding

from jaximpute.errors import OptionError
from jaximpute.layers.attention import sparse_attention
from jaximpute.layers.sparsegen import sparsegen_lin
from jaximpute.training.mesh import data_mesh

pytestmark = pytest.mark.slow

SCORES = np.random.default_rng(0).normal(size=(16, 24)).astype(np.float32)
AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
BATCH_SPEC = jax.P("x")
LAST_AXIS_SPEC = jax.P(None, "x")


def shard_array(array, axis_type, spec):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,))
    return jax.device_put(array, NamedSharding(mesh, spec))


def compute_loss(scores, lam=-1.0, implementation=None):
    return (sparsegen_lin(scores, lam, implementation=implementation) ** 2).sum()


@pytest.fixture(scope="module")
def expected_gradients():
    """Return the unsharded gradients of `compute_loss` with respect to the scores and `lam`."""
    return jax.jit(jax.grad(compute_loss, argnums=(0, 1)))(SCORES, -1.0)


def make_shard_map_gradient(implementation):
    loss_function = functools.partial(compute_loss, implementation=implementation)
    compute_gradients = jax.grad(loss_function, argnums=(0, 1))
    specs = (jax.P("data"), jax.P())
    mesh = data_mesh(8)
    return jax.jit(jax.shard_map(compute_gradients, mesh=mesh, in_specs=specs, out_specs=specs))


@pytest.mark.parametrize("implementation", [None, "sort", "newton"])
def test_sparsegen_lin_gradient_in_shard_map_matches_unsharded(implementation, expected_gradients):
    gradients = make_shard_map_gradient(implementation)(SCORES, -1.0)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@requires_mosaic
def test_sparsegen_lin_kernel_gradient_lowers_in_shard_map():
    traced = make_shard_map_gradient("mosaic").trace(SCORES, -1.0)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("spec", [BATCH_SPEC, LAST_AXIS_SPEC], ids=["batch", "last_axis"])
class TestShardedScores:
    @pytest.mark.parametrize("implementation", [None, "sort"])
    def test_sparsegen_lin_matches_bisection(self, axis_type, spec, implementation):
        scores = shard_array(SCORES, axis_type, spec)
        mask = SCORES > -1
        expected = bisect_sparsegen(SCORES, -1.0, mask)
        project = functools.partial(
            sparsegen_lin, lam=-1.0, where=mask, implementation=implementation
        )
        np.testing.assert_allclose(project(scores), expected, atol=1e-5)
        np.testing.assert_allclose(jax.jit(project)(scores), expected, atol=1e-5)

    @pytest.mark.parametrize("implementation", [None, "sort"])
    def test_sparsegen_lin_gradient_matches_unsharded(
        self, axis_type, spec, implementation, expected_gradients
    ):
        scores = shard_array(SCORES, axis_type, spec)
        loss_function = functools.partial(compute_loss, implementation=implementation)
        with jax.set_mesh(scores.sharding.mesh):
            gradient = jax.jit(jax.grad(loss_function))(scores)
        np.testing.assert_allclose(gradient, expected_gradients[0], atol=1e-5)

    def test_sparsegen_lin_kernel_requires_shard_map(self, axis_type, spec):
        with pytest.raises(OptionError, match="shard_map"):
            sparsegen_lin(shard_array(SCORES, axis_type, spec), implementation="mosaic")

    def test_sparsegen_lin_has_collectives_only_for_sharded_last_axis(self, axis_type, spec):
        lowered = jax.jit(sparsegen_lin).lower(shard_array(SCORES, axis_type, spec))
        collectives = re.findall(r" all-[\w-]+\(", lowered.compile().as_text())
        assert bool(collectives) == (spec == LAST_AXIS_SPEC)


@pytest.mark.parametrize("length", [6, 600])
def test_sparse_attention_on_sharded_batch_matches_unsharded(length):
    heads = np.random.default_rng(0).normal(size=(8, length, 1, 4)).astype(np.float32)

    @jax.jit
    def apply_self_attention(heads):
        return sparse_attention(heads, heads, heads, mask_diagonal=True)

    actual = apply_self_attention(shard_array(heads, AxisType.Explicit, BATCH_SPEC))
    np.testing.assert_allclose(actual, apply_self_attention(heads), atol=1e-5)
