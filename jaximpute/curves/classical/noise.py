"""The noise variance of an observation, as a function of its time and of the curve's level."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from numpy.polynomial import legendre

from jaximpute.curves.classical.gaussian import compute_noise_factors
from jaximpute.curves.classical.latent import GaussianLatent
from jaximpute.curves.classical.lbfgs import minimize_lbfgs

# The prior standard deviations of the log noise variance's coefficients: on a constant, a linear
# and a quadratic term in time, and on the log variance of the observations.
_PRIOR_STDS = np.array([5.0, 0.7, 0.3, 0.5])
_MAX_LOG_VARIANCE = 5
# This fraction of the mean noise variance is added at every time. Otherwise a time at which all
# observations are equal would dominate the likelihood.
_VARIANCE_FLOOR_FRACTION = 0.15
# The gain in log likelihood that level-dependent noise must achieve. It is high because the
# leave-one-out errors are not independent: each observation also enters its neighbours' errors.
_MIN_LOG_LIKELIHOOD_GAIN = 6


def create_log_noise_latent(
    initial_variance: float, total_variance: Float[np.ndarray, "grid"]
) -> GaussianLatent:
    """Create the latent log noise variance on the grid.

    Args:
      initial_variance: The initial noise variance, at every time.
      total_variance: The variance of the observations, which the noise may be proportional to.

    Returns:
      The latent at its initial value.
    """
    polynomials = legendre.legvander(np.linspace(-1, 1, len(total_variance)), 2)
    log_relative_variance = np.log(total_variance / total_variance.mean())
    factor = np.column_stack([polynomials, log_relative_variance]) * _PRIOR_STDS
    weights = np.zeros(len(_PRIOR_STDS))
    weights[0] = np.log(initial_variance) / _PRIOR_STDS[0]
    return GaussianLatent(factor, weights, np.ones(len(weights)))


def compute_noise_variance(log_noise: Float[np.ndarray, "grid"]) -> Float[np.ndarray, "grid"]:
    """Return the noise variance at each grid point, including its floor."""
    variance = np.exp(log_noise.clip(max=_MAX_LOG_VARIANCE))
    return variance + _VARIANCE_FLOOR_FRACTION * variance.mean()


def compute_noise_variance_vjp(
    log_noise: Float[np.ndarray, "grid"], cotangent: Float[np.ndarray, "grid"]
) -> Float[np.ndarray, "grid"]:
    """Return the vector-Jacobian product of `compute_noise_variance` at `log_noise`."""
    variance = np.exp(log_noise.clip(max=_MAX_LOG_VARIANCE))
    return variance * (cotangent + _VARIANCE_FLOOR_FRACTION * cotangent.mean())


def estimate_noise_growth(
    errors: Float[np.ndarray, "observations"],
    variances: Float[np.ndarray, "observations"],
    noise: Float[np.ndarray, "observations"],
    levels: Float[np.ndarray, "observations"],
) -> float:
    """Estimate the slope of the log noise variance against the curve's level.

    Args:
      errors: The leave-one-out errors.
      variances: Their variances, under noise that does not depend on the level.
      noise: The noise's part of `variances`.
      levels: The leave-one-out predictions.

    Returns:
      The slope, or 0 if it does not raise the errors' likelihood significantly.
    """
    clipped_levels = np.log(compute_noise_factors(levels, 1.0))
    design_matrix = np.column_stack([np.ones(len(levels)), clipped_levels])
    curve_variances = (variances - noise).clip(min=1e-12)

    def compute_objective(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        scaled_noise = noise * np.exp((design_matrix @ coefficients).clip(-20, 20))
        error_variances = curve_variances + scaled_noise
        squared_z_scores = errors**2 / error_variances
        loss = (np.log(error_variances) + squared_z_scores).sum() / 2
        gradient = (scaled_noise * (1 - squared_z_scores) / error_variances) @ design_matrix / 2
        # The intercept and the slope have standard normal priors.
        return loss + coefficients @ coefficients / 2, gradient + coefficients

    null_coefficients = np.zeros(2)
    coefficients = minimize_lbfgs(
        compute_objective, null_coefficients, max_iterations=20, tolerance=1e-7
    )
    null_loss, _ = compute_objective(null_coefficients)
    fitted_loss, _ = compute_objective(coefficients)
    if null_loss - fitted_loss > _MIN_LOG_LIKELIHOOD_GAIN:
        return float(coefficients[1])
    return 0.0
