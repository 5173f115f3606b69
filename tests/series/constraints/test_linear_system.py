"""The solver of identities, against general optimisers."""

import itertools

import numpy as np
import pytest
from scipy import optimize, sparse

from jaximpute.series.constraints.linear_system import LinearSystem


def make_system(matrix, targets, equation_count):
    is_equation = np.arange(len(targets)) < equation_count
    matrix = sparse.csr_array(np.array(matrix, float))
    return LinearSystem(matrix, np.array(targets, float), np.zeros(len(targets)), is_equation)


@pytest.mark.parametrize("seed", range(5))
def test_solve_matches_sequential_quadratic_programming(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(6, 6))
    targets = matrix @ rng.normal(size=6) + [0, 0, 0.1, 0.1, 0.1, 0.1]
    scales = rng.uniform(0.5, 2, 6)
    lower_limits = np.where(np.arange(6) < 2, targets, -np.inf)
    expected = optimize.minimize(
        lambda shifts: np.sum((shifts / scales) ** 2),
        np.zeros(6),
        method="SLSQP",
        constraints=[
            optimize.LinearConstraint(matrix[rows], lower_limits[rows], targets[rows])
            for rows in (slice(2), slice(2, None))
        ],
        tol=1e-12,
    )
    np.testing.assert_allclose(make_system(matrix, targets, 2).solve(scales), expected.x, atol=1e-5)


def test_solve_does_not_shift_cells_connected_to_a_contradiction():
    system = make_system([[1, 0], [0, 1], [1, 0]], [2, 3, 1], equation_count=2)
    np.testing.assert_allclose(system.solve(np.ones(2)), [0, 3])


def test_round_shifts_keeps_both_margins_of_a_table():
    margins = np.vstack([np.kron(np.eye(3), np.ones(3)), np.kron(np.ones(3), np.eye(3))])
    shifts = np.array([0.4, 0.3, 0.3, 0.35, 0.4, 0.25, 0.25, 0.3, 0.45])
    rounded = make_system(margins, np.ones(6), 6).round_shifts(shifts, np.ones(9, bool))
    permutations = [np.eye(3)[list(order)].ravel() for order in itertools.permutations(range(3))]
    expected = min(permutations, key=lambda cells: np.sum((cells - shifts) ** 2))
    np.testing.assert_array_equal(rounded, expected)


def test_tighten_bounds_matches_linear_programming():
    lower = np.array([-1.0, -5, -2])
    upper = np.array([2.0, 9, 0.5])
    matrix = [[1, -2, 1]]
    bounds = np.column_stack([lower, upper])
    expected = [
        [
            sign * optimize.linprog(sign * unit, A_eq=matrix, b_eq=[0], bounds=bounds).fun
            for unit in np.eye(3)
        ]
        for sign in (1, -1)
    ]
    actual = make_system(matrix, [0], 1).tighten_bounds(lower, upper, np.ones(3))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
