"""Latent vectors with Gaussian priors: their joint MAP estimate, and empirical Bayes priors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.curves.classical.lbfgs import minimize_lbfgs

# The candidate priors of a function: length scales as fractions of the time range, and variances.
_LENGTH_SCALES = (0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5)
_VARIANCES = np.logspace(-5, 3, 33)
# In units of the time resolution. A shorter length scale would oscillate between observed times.
_MIN_LENGTH_SCALE = 2
# A function is set to 0 unless its log evidence exceeds that of 0 by this margin, plus a penalty
# per weight of its prior: a prior with many weights is more likely to fit by chance.
_MIN_LOG_EVIDENCE = 2.0
_PENALTY_PER_WEIGHT = 0.15
_MAX_PRIOR_RANK = 40


class GaussianLatent(NamedTuple):
    """The latent vector ``factor @ weights``, whose weights have a standard normal prior.

    Attributes:
      factor: A factor of the prior covariance, rotated so that the weights are also approximately
        independent under the posterior.
      weights: The current estimate.
      precisions: The weights' posterior precisions.
    """

    factor: Float[np.ndarray, "size weights"]
    weights: Float[np.ndarray, "weights"]
    precisions: Float[np.ndarray, "weights"]

    @classmethod
    def from_value(cls, value: Float[np.ndarray, "size"]) -> GaussianLatent:
        """Wrap an initial value, for which no prior has been selected yet."""
        return cls(value[:, None], np.ones(1), np.ones(1))

    @classmethod
    def from_information(
        cls,
        factor: Float[np.ndarray, "size weights"],
        information: Float[np.ndarray, "size size"],
        weights: Float[np.ndarray, "weights"],
    ) -> GaussianLatent:
        """Rotate `factor` and `weights` to diagonalise the Fisher `information` of the vector."""
        eigenvalues, rotation = np.linalg.eigh(factor.T @ information @ factor)
        return cls(factor @ rotation, rotation.T @ weights, 1 + eigenvalues.clip(min=0))

    @property
    def value(self) -> Float[np.ndarray, "size"]:
        """The current estimate of the vector."""
        return self.factor @ self.weights

    @property
    def posterior_factor(self) -> Float[np.ndarray, "size weights"]:
        """A factor of the posterior covariance."""
        return self.factor / np.sqrt(self.precisions)

    @property
    def complexity(self) -> float:
        """The prior's penalty on the log evidence, by Laplace's approximation."""
        return float(self.weights @ self.weights + np.log(self.precisions).sum()) / 2


def select_smoothness_prior(
    value: Float[np.ndarray, "grid"],
    gradient: Float[np.ndarray, "grid"],
    information: Float[np.ndarray, "grid grid"],
    time_resolution: float,
) -> GaussianLatent:
    """Select the Gaussian process prior of a function that maximises the evidence.

    The negative log likelihood is approximated by a quadratic around `value`.

    Args:
      value: The current estimate of the function.
      gradient: The gradient of the negative log likelihood at `value`.
      information: The Fisher information at `value`.
      time_resolution: The typical interval between observed times, which limits the length scale.

    Returns:
      `value`, shrunk under the selected prior. It has no weights if no prior beats the zero
      function.
    """
    grid_size = len(value)
    linear_term = information @ value - gradient
    best_latent = GaussianLatent(np.zeros((grid_size, 0)), np.zeros(0), np.zeros(0))
    best_log_evidence = _MIN_LOG_EVIDENCE
    for length_scale, factor in _compute_kernel_factors(grid_size):
        if length_scale < _MIN_LENGTH_SCALE * time_resolution:
            continue
        # In the rotated basis the evidence has a closed form for every variance at once.
        rotated = GaussianLatent.from_information(factor, information, factor.T @ linear_term)
        precisions = 1 + _VARIANCES[:, None] * (rotated.precisions - 1)
        data_fit = _VARIANCES[:, None] * rotated.weights**2 / precisions
        log_evidences = (data_fit - np.log(precisions)).sum(1) / 2
        log_evidences -= _PENALTY_PER_WEIGHT * factor.shape[1]
        index = log_evidences.argmax()
        if log_evidences[index] > best_log_evidence:
            scaled_factor = rotated.factor * np.sqrt(_VARIANCES[index])
            weights = scaled_factor.T @ (information @ value) / precisions[index]
            best_latent = GaussianLatent(scaled_factor, weights, precisions[index])
            best_log_evidence = log_evidences[index]
    return best_latent


def maximize_posterior(
    latents: Sequence[GaussianLatent],
    loss_and_gradients: Callable[[list[np.ndarray]], tuple[float, list[np.ndarray]]],
    max_iterations: int,
) -> list[GaussianLatent]:
    """Find the joint maximum a posteriori weights of `latents`.

    Args:
      latents: The initial weights, and the priors.
      loss_and_gradients: Maps the latents' values to the negative log likelihood, and its gradient
        with respect to each value.
      max_iterations: The maximum number of L-BFGS steps.

    Returns:
      `latents`, with new weights.
    """
    # The optimiser works in units of posterior standard deviations. The Hessian is then close to
    # the identity, so few steps are needed.
    posterior_stds = np.concatenate([latent.precisions for latent in latents]) ** -0.5
    split_indices = np.cumsum([len(latent.weights) for latent in latents])[:-1]

    def unpack_latents(point: np.ndarray) -> list[GaussianLatent]:
        weight_vectors = np.split(point * posterior_stds, split_indices)
        pairs = zip(latents, weight_vectors, strict=True)
        return [latent._replace(weights=weights) for latent, weights in pairs]

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradients = loss_and_gradients([latent.value for latent in unpack_latents(point)])
        pairs = zip(latents, gradients, strict=True)
        weight_gradient = np.concatenate([gradient @ latent.factor for latent, gradient in pairs])
        weights = point * posterior_stds
        return loss + weights @ weights / 2, (weight_gradient + weights) * posterior_stds

    initial_point = np.concatenate([latent.weights for latent in latents]) / posterior_stds
    solution = minimize_lbfgs(compute_objective, initial_point, max_iterations, tolerance=1e-6)
    return unpack_latents(solution)


@functools.cache
def _compute_kernel_factors(
    grid_size: int,
) -> list[tuple[float, Float[np.ndarray, "grid weights"]]]:
    """Return the length scale and a low-rank factor of each candidate kernel.

    The kernels are squared-exponential, and Matern 5/2 for functions with abrupt changes of slope.
    """
    grid_times = np.linspace(0, 1, grid_size)
    distances = np.abs(grid_times[:, None] - grid_times)
    kernels = []
    for length_scale in _LENGTH_SCALES:
        kernels.append((length_scale, np.exp(-((distances / length_scale) ** 2) / 2)))
    for length_scale in _LENGTH_SCALES[2::2]:
        scaled = np.sqrt(5) * distances / length_scale
        kernels.append((length_scale, (1 + scaled + scaled**2 / 3) * np.exp(-scaled)))

    factors = []
    for length_scale, kernel in kernels:
        eigenvalues, eigenvectors = np.linalg.eigh(kernel)
        indices = np.flatnonzero(eigenvalues > 1e-9 * eigenvalues[-1])[-_MAX_PRIOR_RANK:]
        factors.append((length_scale, eigenvectors[:, indices] * np.sqrt(eigenvalues[indices])))
    return factors
