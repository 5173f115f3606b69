"""Functional principal components, in the user's units of time and value."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.curves.axes import Axes
from jaximpute.curves.classical.gaussian import count_leading_components
from jaximpute.curves.posterior import Posterior

# The covariance is estimated from about this many posterior draws, over all subjects.
_TOTAL_DRAW_COUNT = 10_000
_VARIANCE_FRACTION = 0.99


class Components(NamedTuple):
    """The decomposition ``curve = mean + scores @ functions.T``, up to the unexplained variance.

    Attributes:
      mean: The mean curve, by time.
      functions: The eigenfunctions, by time, in the columns ``PC1``, ``PC2`` and so on. The square
        of each integrates to 1.
      explained: Each component's fraction of the curves' variance, which excludes the noise.
      scores: One row per subject: the expectation of its scores, given its readings.
    """

    mean: pd.Series
    functions: pd.DataFrame
    explained: pd.Series
    scores: pd.DataFrame


class ComponentBasis(NamedTuple):
    """The fitted mean and eigenfunctions on the grid, and their fractions of the variance."""

    mean: Float[np.ndarray, "grid"]
    functions: Float[np.ndarray, "grid components"]
    explained: Float[np.ndarray, "components"]

    @classmethod
    def fit(cls, posterior: Posterior, axes: Axes) -> ComponentBasis:
        """Compute the principal components of draws from `posterior`.

        The posterior means alone would have too little variance, and be too smooth.
        """
        identity = np.eye(axes.grid_size)
        subject_means = posterior.compute_means(identity)
        draws_per_subject = math.ceil(_TOTAL_DRAW_COUNT / len(subject_means))
        draws = posterior.sample(identity, draws_per_subject, seed=0).reshape(-1, axes.grid_size)
        mean = subject_means.mean(0)

        quadrature_weights = _compute_trapezoid_weights(axes)
        sqrt_weights = np.sqrt(quadrature_weights)
        deviations = (draws - mean) * sqrt_weights
        # Normalised so that their squares neither overflow nor underflow.
        deviations /= np.abs(deviations).max() or 1
        eigenvalues, eigenvectors = np.linalg.eigh(deviations.T @ deviations)
        variances = eigenvalues[::-1]
        explained = variances / (variances.sum() or 1)
        count = count_leading_components(explained, _VARIANCE_FRACTION)
        functions = eigenvectors[:, ::-1][:, :count] / sqrt_weights[:, None]
        # An eigenvector's sign is arbitrary, so each is flipped to be mostly positive.
        signs = np.where(quadrature_weights @ functions**3 < 0, -1, 1)
        return cls(mean, functions * signs, explained[:count])

    def compute_scores(
        self, posterior: Posterior, axes: Axes
    ) -> Float[np.ndarray, "subjects components"]:
        """Project the posterior mean of each subject's curve onto the eigenfunctions."""
        deviations = posterior.compute_means(np.eye(axes.grid_size)) - self.mean
        return deviations * _compute_trapezoid_weights(axes) @ self.functions


def _compute_trapezoid_weights(axes: Axes) -> Float[np.ndarray, "grid"]:
    """Return the weights that integrate a function on the grid over the user's time."""
    intervals = np.diff(axes.grid_times) / axes.time_unit
    return (np.append(intervals, 0) + np.append(0, intervals)) / 2
