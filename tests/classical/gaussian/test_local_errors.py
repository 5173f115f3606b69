"""The errors around a gap, against dense leave-one-out predictions."""

import numpy as np
import pytest

from jaximpute.classical.gaussian.local_errors import measure_local_errors
from jaximpute.classical.gaussian.model import Gaussian
from jaximpute.classical.gaussian.operator import Operator
from jaximpute.classical.gaussian.solver import Solver
from jaximpute.panel import Panel


def test_measure_local_errors_matches_dense_leave_one_out_errors():
    length = 200
    gap = 100
    steps = np.arange(length)
    values = np.sin(steps / 5) + np.random.default_rng(0).normal(size=length) / 10
    operator = Operator(Gaussian.fit(Panel.from_samples(values[:, None])).prior, length)
    solver = Solver(operator, (steps == gap)[None, None])
    # The scale keeps both errors above their lower limits.
    interpolated = 5 * values
    interpolated[gap] = interpolated[[gap - 1, gap + 1]].mean()
    completed = solver.complete(interpolated.reshape(1, 1, 1, -1).copy(), 1e-8)

    actual = measure_local_errors(
        solver, completed, interpolated.reshape(completed.shape), np.zeros((1, length), bool)
    )

    covariance = np.linalg.inv(operator.apply_precision(np.eye(length)[:, None])[:, 0])
    signal = completed.ravel()
    rows = np.setdiff1d(np.arange(gap - 12, gap + 13), gap)
    model_errors = []
    for row in rows:
        others = steps != row
        weights = np.linalg.solve(covariance[np.ix_(others, others)], covariance[others, row])
        model_errors.append(signal[row] - weights @ signal[others])
    linear_errors = interpolated[rows] - (interpolated[rows - 1] + interpolated[rows + 1]) / 2
    expected = np.abs(model_errors).mean() / np.abs(linear_errors).mean()
    assert actual.excess.ravel()[gap] == pytest.approx(expected, rel=0.02)
