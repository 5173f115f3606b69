"""Central finite differences, as a reference for derivatives."""

import numpy as np

_STEP_SIZE = 1e-4


def estimate_gradient(function, point):
    """Return the derivatives of `function` at the vector `point`, along the first axis."""
    steps = _STEP_SIZE * np.eye(len(point))
    differences = [function(point + step) - function(point - step) for step in steps]
    return np.array(differences) / (2 * _STEP_SIZE)


def estimate_hessian(function, point):
    """Return the second derivatives of the scalar `function` at the vector `point`."""
    return estimate_gradient(lambda point: estimate_gradient(function, point), point)
