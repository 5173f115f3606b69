import chex
import jax
import numpy as np
import pytest

from jaximpute.training.muon import orthogonalise_matrices, orthogonalise_padded


@pytest.mark.parametrize("magnitude", [0.0, 1e-30, 1e12])
def test_orthogonalise_matrices_is_bounded_for_extreme_inputs(magnitude):
    result = jax.jit(orthogonalise_matrices)(np.full((1, 4, 6), magnitude, np.float32))
    assert np.abs(result).max() < 1


def test_orthogonalise_padded_matches_separate_stacks():
    rng = np.random.default_rng(0)
    shapes = [(2, 8, 8), (3, 4, 24), (1, 1, 8)]
    stacks = [rng.standard_normal(shape, np.float32) for shape in shapes]
    expected = [jax.jit(orthogonalise_matrices)(stack) for stack in stacks]
    chex.assert_trees_all_close(jax.jit(orthogonalise_padded)(stacks), expected, atol=1e-3)
