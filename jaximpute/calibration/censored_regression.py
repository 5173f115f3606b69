"""Regression of a logistic latent variable that is only known to lie within an interval."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import expit, log_expit

# The precision of the zero-mean Gaussian prior on each coefficient. It only keeps the coefficients
# finite where a feature separates the censored cells from the others.
_PRIOR_PRECISION = 2.0
# The log scale is clipped to this magnitude, so that a line search cannot overflow.
_MAX_LOG_SCALE = 10.0


class Features(NamedTuple):
    """The design matrices of the location and of the log scale, in descending importance."""

    location: Float[np.ndarray, "cells terms"]
    scale: Float[np.ndarray, "cells terms"]


class CensoredRegression(NamedTuple):
    """A logistic distribution whose location and log scale are linear in `Features`.

    It uses only as many leading columns of the features as it has coefficients.
    """

    location_coefficients: Float[np.ndarray, "_terms"]
    scale_coefficients: Float[np.ndarray, "_terms"]

    @classmethod
    def fit(
        cls,
        features: Features,
        intervals: Float[np.ndarray, "2 cells"],
        weights: Float[np.ndarray, "cells"],
        term_counts: tuple[int | None, ...],
    ) -> CensoredRegression:
        """Fit nested regressions, and select one by the Bayesian information criterion.

        Args:
          features: The predictors of each cell.
          intervals: The lower and upper bound of each latent value. Either may be infinite.
          weights: The factor on each cell's log likelihood.
          term_counts: For each regression, the number of leading columns of `features` to use,
            or None for all.

        Returns:
          The selected regression, at the posterior mode of its coefficients.
        """
        # A finite substitute for infinity keeps the products in the gradient finite.
        intervals = np.nan_to_num(intervals, posinf=1e30, neginf=-1e30)
        sample_size = weights.sum()

        def compute_mean_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
            regression = cls(*coefficients.reshape(2, -1))
            log_likelihood, gradient = regression._compute_score(features, intervals, weights)
            loss = _PRIOR_PRECISION * coefficients @ coefficients / 2 - log_likelihood
            return loss / sample_size, (_PRIOR_PRECISION * coefficients - gradient) / sample_size

        results = []
        for term_count in term_counts:
            initial_coefficients = np.zeros(2 * (term_count or features.location.shape[1]))
            results.append(minimize(compute_mean_loss, initial_coefficients, jac=True))
        penalty = np.log1p(sample_size) / (2 * sample_size)
        best_result = min(results, key=lambda result: result.fun + penalty * len(result.x))
        return cls(*best_result.x.reshape(2, -1))

    def predict(
        self, features: Features
    ) -> tuple[Float[np.ndarray, "cells"], Float[np.ndarray, "cells"]]:
        """Return the location and the scale of each cell's latent value."""
        term_count = len(self.location_coefficients)
        location = features.location[:, :term_count] @ self.location_coefficients
        log_scale = features.scale[:, :term_count] @ self.scale_coefficients
        return location, np.exp(log_scale.clip(-_MAX_LOG_SCALE, _MAX_LOG_SCALE))

    def _compute_score(
        self,
        features: Features,
        intervals: Float[np.ndarray, "2 cells"],
        weights: Float[np.ndarray, "cells"],
    ) -> tuple[float, Float[np.ndarray, "coefficients"]]:
        """Return the weighted log likelihood of `intervals`, and its gradient."""
        location, scale = self.predict(features)
        start, end = (intervals - location) / scale
        # expit(end) - expit(start) is expit(end) * expit(-start) * width_factor. The product does
        # not lose precision in the tails.
        width = end - start
        width_factor = -np.expm1(-width)
        log_likelihood = log_expit(end) + log_expit(-start) + np.log(width_factor)

        probability_below = expit(start)
        probability_above = expit(-end)
        location_gradient = (probability_below - probability_above) / scale
        scale_gradient = start * probability_below - end * probability_above
        scale_gradient -= width * np.exp(-width) / width_factor
        term_count = len(self.location_coefficients)
        gradient = np.append(
            (weights * location_gradient) @ features.location[:, :term_count],
            (weights * scale_gradient) @ features.scale[:, :term_count],
        )
        return float(weights @ log_likelihood), gradient
