"""A Gaussian process on the grid, and its posterior given a subject's observations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaximpute.curves.data import CurveEstimate, Curves
from jaximpute.curves.interpolation import interpolate_table

MIN_NOISE_VARIANCE = 1e-4
# The noise depends on the curve's level up to this many standard deviations from the mean. There
# are too few observations beyond that to support extrapolation.
_MAX_LEVEL = 3
# The approximate number of observations in a batch of subjects, so that it fits in the CPU cache.
_OBSERVATIONS_PER_BATCH = 4000


class SubjectBatch(NamedTuple):
    """Subjects with the same number of observations, without padding."""

    subjects: Int[np.ndarray, "subjects"]
    times: Float[np.ndarray, "subjects observations"]
    values: Float[np.ndarray, "subjects observations"]


class _ObservationModel(NamedTuple):
    """The distribution of one batch's observations under a `GaussianCurves`.

    Attributes:
      subjects: The rows of the curves that are in the batch.
      residuals: The observations minus their prior means.
      loadings: The model's `factor` at the observed times.
      noise: The noise variance of each observation.
      covariance: The covariance of each subject's observations, including the noise.
    """

    subjects: Int[np.ndarray, "subjects"]
    residuals: Float[np.ndarray, "subjects observations 1"]
    loadings: Float[np.ndarray, "subjects observations rank"]
    noise: Float[np.ndarray, "subjects observations"]
    covariance: Float[np.ndarray, "subjects observations observations"]


class ScorePosterior(NamedTuple):
    """The Gaussian posterior of one batch of subjects' scores.

    Attributes:
      subjects: The rows of the curves that are in the batch.
      scores: The posterior mean.
      gains: The whitened loadings. The posterior covariance is ``I - gains.T @ gains``.
      noise_gains: Maps standard normal noise on the observations to whitened residuals.
    """

    subjects: Int[np.ndarray, "subjects"]
    scores: Float[np.ndarray, "subjects rank"]
    gains: Float[np.ndarray, "subjects observations rank"]
    noise_gains: Float[np.ndarray, "subjects observations observations"]

    def compute_covariance(
        self, left: Float[np.ndarray, "count rank"], right: Float[np.ndarray, "count rank"]
    ) -> Float[np.ndarray, "subjects count"]:
        """Return the covariance of ``left[i] @ scores`` and ``right[i] @ scores``, for each i."""
        left_gains = self._project_gains(left)
        right_gains = left_gains if right is left else self._project_gains(right)
        return (left * right).sum(1) - np.einsum("snm,snm->sm", left_gains, right_gains)

    def sample_deviations(
        self, rng: np.random.Generator, draw_count: int
    ) -> Float[np.ndarray, "subjects draws rank"]:
        """Sample the scores minus their posterior mean, by Matheron's rule.

        Each sample is a draw from the prior, minus its posterior mean given noisy observations
        that are simulated from it.
        """
        subject_count, observation_count, rank = self.gains.shape
        prior_draws = rng.standard_normal((subject_count, draw_count, rank))
        noise = rng.standard_normal((subject_count, draw_count, observation_count))
        whitened_residuals = prior_draws @ self.gains.mT + noise @ self.noise_gains.mT
        return prior_draws - whitened_residuals @ self.gains

    def _project_gains(
        self, directions: Float[np.ndarray, "count rank"]
    ) -> Float[np.ndarray, "subjects observations count"]:
        """Return ``gains @ directions.T`` by one large product, which beats a batched one."""
        *batch_shape, rank = self.gains.shape
        projected = self.gains.reshape(-1, rank) @ directions.T
        return projected.reshape(*batch_shape, len(directions))


class GaussianCurves(NamedTuple):
    """The model ``curve = mean + effects @ covariates + factor @ scores``, observed with noise.

    The scores are standard normal. An observation's noise has the variance
    ``noise * noise_shape[time] * exp(noise_growth * level)``, where `level` is the curve's value.

    Attributes:
      mean: The mean curve.
      factor: A factor of the curves' covariance.
      noise: The noise variance, averaged over time.
      effects: The change in the mean curve per unit of each covariate.
      noise_shape: The relative noise variance at each grid point. None means constant.
      noise_growth: The slope of the noise's log variance against the level.
    """

    mean: Float[np.ndarray, "grid"]
    factor: Float[np.ndarray, "grid _rank"]
    noise: float
    effects: Float[np.ndarray, "grid covariates"] | None = None
    noise_shape: Float[np.ndarray, "grid"] | None = None
    noise_growth: float = 0.0

    @classmethod
    def from_covariance(
        cls,
        mean: Float[np.ndarray, "grid"],
        covariance: Float[np.ndarray, "grid grid"],
        noise: float,
        variance_fraction: float = 0.99,
    ) -> GaussianCurves:
        """Create a model from the leading principal components of a covariance.

        Args:
          mean: The mean curve.
          covariance: It is symmetrised, and its negative eigenvalues are dropped.
          noise: The noise variance. It is raised to at least `MIN_NOISE_VARIANCE`.
          variance_fraction: The components that are kept explain this fraction of the variance.

        Returns:
          A model without covariates, and with constant noise.
        """
        eigenvalues, eigenvectors = np.linalg.eigh((covariance + covariance.T) / 2)
        variances = eigenvalues[::-1].clip(min=0)
        components = eigenvectors[:, ::-1]
        rank = count_leading_components(variances, variance_fraction)
        factor = components[:, :rank] * np.sqrt(variances[:rank])
        return cls(mean, factor, max(float(noise), MIN_NOISE_VARIANCE))

    @property
    def noise_by_time(self) -> Float[np.ndarray, "grid"]:
        """The noise variance at each grid point, at level 0."""
        if self.noise_shape is None:
            return self.noise * np.ones(len(self.mean))
        return self.noise * self.noise_shape

    def estimate(self, curves: Curves) -> CurveEstimate:
        """Return the posterior means, and the standard deviation of a new observation."""
        means, variances = self.compute_moments(curves)
        noise = self.noise_by_time * compute_noise_factors(means, self.noise_growth)
        return CurveEstimate(means, np.sqrt(variances + noise))

    def compute_prior_means(self, curves: Curves) -> Float[np.ndarray, "subjects grid"]:
        """Return the mean curve for each subject's covariates, ignoring its observations."""
        if self.effects is None or curves.covariates is None:
            return np.tile(self.mean, (len(curves.times), 1))
        return self.mean + curves.covariates @ self.effects.T

    def compute_moments(
        self, curves: Curves
    ) -> tuple[Float[np.ndarray, "subjects grid"], Float[np.ndarray, "subjects grid"]]:
        """Return the posterior mean and variance of each subject's curve."""
        means = self.compute_prior_means(curves)
        variances = np.empty_like(means)
        for posterior in self.condition(curves):
            means[posterior.subjects] += posterior.scores @ self.factor.T
            variances[posterior.subjects] = posterior.compute_covariance(self.factor, self.factor)
        return means, variances.clip(min=0)

    def compute_means(self, curves: Curves) -> Float[np.ndarray, "subjects grid"]:
        """Return the posterior means. Unlike `compute_moments`, this inverts no matrix."""
        means = self.compute_prior_means(curves)
        for batch in self._iterate_observation_models(curves):
            scores = np.linalg.solve(batch.covariance, batch.residuals).mT @ batch.loadings
            means[batch.subjects] += scores[:, 0] @ self.factor.T
        return means

    def condition(self, curves: Curves) -> Iterator[ScorePosterior]:
        """Yield the posterior of every subject's scores, in batches."""
        for batch in self._iterate_observation_models(curves):
            whitener = np.linalg.inv(np.linalg.cholesky(batch.covariance))
            gains = whitener @ batch.loadings
            scores = ((whitener @ batch.residuals).mT @ gains)[:, 0]
            noise_gains = whitener * np.sqrt(batch.noise)[:, None]
            yield ScorePosterior(batch.subjects, scores, gains, noise_gains)

    def _iterate_observation_models(self, curves: Curves) -> Iterator[_ObservationModel]:
        """Yield the model's distribution at the observed times, for each batch of subjects."""
        table = np.column_stack([self.mean, self.noise_by_time, self.factor])
        for subjects, times, values in iterate_subject_batches(curves, min_observations=0):
            interpolated = interpolate_table(table, times)
            residuals = values - interpolated[..., 0]
            noise = interpolated[..., 1]
            loadings = interpolated[..., 2:]
            if self.effects is not None and curves.covariates is not None:
                effects = interpolate_table(self.effects, times)
                residuals -= (effects @ curves.covariates[subjects, :, None])[..., 0]

            signal_covariance = loadings @ loadings.mT
            identity = np.eye(times.shape[1])
            if self.noise_growth:
                # An observation's level is its leave-one-out prediction, so that its own noise
                # does not determine its weight.
                precision = np.linalg.inv(signal_covariance + noise[..., None] * identity)
                errors = (precision @ residuals[..., None])[..., 0] / precision.diagonal(0, 1, 2)
                noise = noise * compute_noise_factors(values - errors, self.noise_growth)
            covariance = signal_covariance + noise[..., None] * identity
            yield _ObservationModel(subjects, residuals[..., None], loadings, noise, covariance)


def count_leading_components(
    variances: Float[np.ndarray, "components"], variance_fraction: float
) -> int:
    """Return how many of the descending `variances` make up `variance_fraction` of their sum."""
    last_index = np.searchsorted(np.cumsum(variances), variance_fraction * variances.sum())
    return min(int(last_index) + 1, len(variances))


def compute_noise_factors(
    levels: Float[np.ndarray, "*shape"], noise_growth: float
) -> Float[np.ndarray, "*shape"]:
    """Return the factor on the noise variance where a standardised curve has these `levels`."""
    return np.exp(noise_growth * levels.clip(-_MAX_LEVEL, _MAX_LEVEL))


def iterate_subject_batches(curves: Curves, min_observations: int = 1) -> Iterator[SubjectBatch]:
    """Yield the subjects with at least `min_observations`, batched by their observation count."""
    counts = curves.present.sum(1)
    for count in np.unique(counts[counts >= min_observations]):
        group = np.flatnonzero(counts == count)
        batch_count = 1 + len(group) * max(count, 1) // _OBSERVATIONS_PER_BATCH
        for subjects in np.array_split(group, batch_count):
            times = curves.times[subjects, :count]
            values = curves.values[subjects, :count]
            yield SubjectBatch(subjects, times, values)
