"""The step counts of the simplex projections, on the rows that converge most slowly."""

import jax
import numpy as np
import pytest
from helpers import bisect_sparsegen

from jaximpute.layers._solvers import simplex


@pytest.mark.parametrize(
    "scores",
    [
        np.linspace(0, 9, 48),
        -(1 - 0.5 ** np.arange(300) ** 0.3),
        np.full(4, -np.inf),
        np.zeros(1),
        np.zeros(4001),
    ],
)
def test_project_as_rows_is_exact_after_a_fixed_number_of_steps(scores):
    weights = jax.jit(simplex.project_as_rows, static_argnums=1)(np.float32(scores), 0)
    np.testing.assert_allclose(weights, bisect_sparsegen(scores), atol=2e-7)


@pytest.fixture(scope="module", params=[8, 48, pytest.param(1024, marks=pytest.mark.slow)])
def worst_case(request):
    """Return scores that decay geometrically towards the threshold, and their exact weights."""
    width = request.param
    rng = np.random.default_rng(0)
    decay_rates = rng.uniform(0, 30, (4000, 1))
    positions = rng.random((4000, width)) ** rng.uniform(0.1, 3, (4000, 1))
    tails = -0.5 - 0.5 * np.exp(-decay_rates * positions)
    scores = np.float32(np.where(np.arange(width) < 2, 0, tails))
    return scores, bisect_sparsegen(scores)


@pytest.mark.parametrize("project", [simplex.project_as_rows, simplex.project_in_rounds])
def test_projection_converges_on_worst_case_rows(project, worst_case):
    scores, expected = worst_case
    np.testing.assert_allclose(jax.jit(project, static_argnums=1)(scores, 1), expected, atol=1e-6)
