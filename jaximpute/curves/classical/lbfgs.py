"""The L-BFGS optimiser that the Gaussian curve models share."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy import optimize

Vector = Float[np.ndarray, "parameters"]

# The loss where a covariance is not positive definite. It makes the line search backtrack.
_INFEASIBLE_LOSS = 1e12


def minimize_lbfgs(
    value_and_grad: Callable[[Vector], tuple[float, Vector]],
    initial_point: Vector,
    max_iterations: int,
    tolerance: float,
) -> Vector:
    """Minimise a loss by L-BFGS.

    Args:
      value_and_grad: Returns the loss and its gradient. It may raise `LinAlgError`.
      initial_point: Where to start.
      max_iterations: The maximum number of steps.
      tolerance: Stop when a step lowers the loss by less than this fraction.

    Returns:
      The last point.
    """

    def evaluate_safely(point: Vector) -> tuple[float, Vector]:
        try:
            return value_and_grad(point)
        except np.linalg.LinAlgError:
            return _INFEASIBLE_LOSS, np.zeros_like(point)

    options = {"maxiter": max_iterations, "ftol": tolerance, "maxcor": 20}
    result = optimize.minimize(
        evaluate_safely, initial_point, jac=True, method="L-BFGS-B", options=options
    )
    return result.x
