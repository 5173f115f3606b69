import chex
import jax
import numpy as np
import optax
import pytest

from jaximpute.errors import OptionError
from jaximpute.training.optimizers import Optimizer

KERNEL_SHAPES = {
    "square_1": (2, 8, 8),
    "square_2": (2, 8, 8),
    "wide": (2, 8, 24),
    "tall": (2, 24, 8),
    "column": (3, 8, 1),
    "unstacked": (5, 8),
}


def draw_tree(seed):
    """Return a random kernel and bias for each of `KERNEL_SHAPES`."""
    rng = np.random.default_rng(seed)
    tree = {}
    for name, shape in KERNEL_SHAPES.items():
        kernel = rng.standard_normal(shape, np.float32)
        bias = rng.standard_normal(shape[-1], np.float32)
        tree[name] = {"kernel": kernel, "bias": bias}
    return tree


def run_three_steps(transformation):
    @jax.jit
    def run_step(params, state, gradient):
        updates, state = transformation.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    params = draw_tree(0)
    state = jax.jit(transformation.init)(params)
    for seed in (1, 2, 3):
        params, state = run_step(params, state, draw_tree(seed))
    return params


def compute_first_updates(transformation, gradient):
    """Return the leaves of the first update, as NumPy arrays."""

    @jax.jit
    def compute_updates(gradient):
        return transformation.update(gradient, transformation.init(gradient), gradient)[0]

    return jax.tree.leaves(jax.device_get(compute_updates(gradient)))


def test_build_adam_matches_optax_adamw():
    adam = Optimizer("adam", 0.1, weight_decay=0.2, clip=1.0).build()
    reference = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.2))
    chex.assert_trees_all_close(run_three_steps(adam), run_three_steps(reference), atol=1e-5)


@pytest.fixture(scope="module")
def muon_updates():
    return compute_first_updates(Optimizer("muon", 1.0).build(), draw_tree(1))


def test_build_muon_updates_stacked_kernels_along_polar_factor(muon_updates):
    for update, gradient in zip(muon_updates, jax.tree.leaves(draw_tree(1)), strict=True):
        if gradient.ndim < 3:
            continue
        left, singular_values, right = np.linalg.svd(gradient, full_matrices=False)
        scale = 0.2 * max(gradient.shape[1:]) ** 0.5
        rotated_update = -left.mT @ update @ right.mT / scale
        gains = np.diagonal(rotated_update, axis1=1, axis2=2)
        norms = np.linalg.norm(singular_values, axis=1, keepdims=True)
        np.testing.assert_allclose(gains[singular_values > 0.0025 * norms], 1, atol=0.3)
        diagonal_matrices = gains[..., None] * np.eye(gains.shape[1])
        np.testing.assert_allclose(rotated_update, diagonal_matrices, atol=1e-3)


def test_build_muon_updates_other_leaves_as_nadam(muon_updates):
    nadam_updates = compute_first_updates(optax.nadam(1.0, b2=0.99), draw_tree(1))
    for actual, expected in zip(muon_updates, nadam_updates, strict=True):
        if actual.ndim < 3:
            np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_optimizer_rejects_unknown_kind():
    with pytest.raises(OptionError, match=r"Unknown optimizer 'adamw'. Choose from: adam .* muon"):
        Optimizer("adamw")
