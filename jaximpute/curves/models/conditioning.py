"""Gaussian conditioning in JAX: the counterpart of `GaussianCurves.condition` for networks."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaximpute.curves.interpolation import interpolate_table
from jaximpute.curves.task import CurveBatch


class BatchPosterior(NamedTuple):
    """The Gaussian posterior of each curve's scores.

    Its mean is ``gains.T @ whitener @ residuals``, and its covariance is ``I - gains.T @ gains``.

    Attributes:
      whitener: The inverse Cholesky factor of the observations' covariance.
      gains: The whitened loadings of the observations on the scores.
      residuals: The observations minus their prior means, and 0 in the padding.
    """

    whitener: Float[Array, "batch readings readings"]
    gains: Float[Array, "batch readings rank"]
    residuals: Float[Array, "batch readings"]

    @classmethod
    def from_batch(
        cls,
        batch: CurveBatch,
        mean: Float[Array, "grid"],
        factor: Float[Array, "grid rank"],
        noise: Float[Array, "#grid"],
        effects: Float[Array, "grid covariates"] | None = None,
    ) -> BatchPosterior:
        """Condition a Gaussian prior on the visible observations.

        Args:
          batch: The observations.
          mean: The prior's mean curve.
          factor: A factor of its covariance.
          noise: The noise variance: a scalar, or one per grid point.
          effects: The change in `mean` per unit of each covariate.

        Returns:
          The posterior.
        """
        noise_and_mean = jnp.column_stack([jnp.broadcast_to(noise, mean.shape), mean])
        interpolated = interpolate_table(jnp.column_stack([noise_and_mean, factor]), batch.times)
        means = interpolated[..., 1]
        loadings = interpolated[..., 2:] * batch.visible[..., None]
        if effects is not None and batch.covariates is not None:
            means += (interpolate_table(effects, batch.times) * batch.covariates[:, None]).sum(2)
        signal_covariance = loadings @ loadings.mT
        noise_covariance = interpolated[..., :1] * jnp.eye(batch.times.shape[1])
        whitener = compute_inverse_cholesky(signal_covariance + noise_covariance)
        return cls(whitener, whitener @ loadings, batch.values - means * batch.visible)

    def whiten(self, residuals: Float[Array, "batch readings"]) -> Float[Array, "batch readings"]:
        """Return ``whitener @ residuals``."""
        return (self.whitener * residuals[:, None]).sum(2)

    def compute_scores(
        self, whitened: Float[Array, "batch readings"]
    ) -> Float[Array, "batch rank"]:
        """Return the posterior mean of the scores, given whitened residuals."""
        return (self.gains * whitened[..., None]).sum(1)

    def multiply_covariance(self, vector: Float[Array, "batch rank"]) -> Float[Array, "batch rank"]:
        """Return the product of the posterior covariance and `vector`."""
        return vector - self.compute_scores((self.gains * vector[:, None]).sum(2))

    def compute_variances(
        self, directions: Float[Array, "rank count"]
    ) -> Float[Array, "batch count"]:
        """Return the posterior variance of ``scores @ directions``."""
        prior_variances = (directions**2).sum(0)
        explained_variances = ((self.gains @ directions) ** 2).sum(1)
        return (prior_variances - explained_variances).clip(min=0)


def compute_inverse_cholesky(
    covariance: Float[Array, "batch size size"],
) -> Float[Array, "batch size size"]:
    """Return the inverse of each matrix's Cholesky factor, by Gaussian elimination.

    JAX's own batched factorisations call LAPACK, which can deadlock on a CPU when every core is a
    device.
    """
    size = covariance.shape[-1]
    identity = jnp.broadcast_to(jnp.eye(size, dtype=covariance.dtype), covariance.shape)

    def eliminate_column(rows: Array, index: Array) -> tuple[Array, Array]:
        pivot_row = rows[index] * lax.rsqrt(rows[index, index])
        return rows - pivot_row[:size, None] * pivot_row, pivot_row[size:]

    # The batch axis goes last, so that each step vectorises over it.
    augmented = jnp.moveaxis(jnp.concatenate([covariance, identity], -1), 0, -1)
    _, inverse_rows = lax.scan(eliminate_column, augmented, jnp.arange(size))
    return jnp.moveaxis(inverse_rows, -1, 0)
