"""The variance-stabilising warp."""

import numpy as np
import pytest

from jaximpute.classical.gaussian.warp import Warp
from jaximpute.panel import Panel


@pytest.fixture(scope="module")
def warp():
    """Return the warp of two variables: the exponential of a random walk, and that walk."""
    walk = np.random.default_rng(0).normal(size=600).cumsum() / 6
    panel = Panel.from_samples(np.column_stack([np.exp(walk), walk])[None])
    return Warp.fit(panel, prefer_linear=False)


def test_fit_warps_only_log_normal_variable(warp):
    assert warp.curvature[0] > 2
    assert abs(warp.curvature[1]) < 0.8


def test_inverse_undoes_forward_beyond_fitted_range(warp):
    values = 30 * np.random.default_rng(1).normal(size=(50, 2))
    np.testing.assert_allclose(warp.inverse(warp.forward(values)), values, atol=1e-8)
