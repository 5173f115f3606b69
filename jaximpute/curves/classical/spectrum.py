"""A stationary process with a time-varying amplitude, parametrised by its log spectrum."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaximpute.curves.classical.latent import GaussianLatent

# The penalty on the log probability per unit of the log variance of the process's slope. Where the
# data cannot distinguish high frequencies from noise, it attributes them to noise.
_ROUGHNESS_WEIGHT = 1.2
# Below this mean squared frequency, the process counts as constant and the penalty levels off.
_ROUGHNESS_OFFSET = 0.01


class SpectralProcess:
    """A sum of cosine waves, whose frequencies are 0, 1, 2, ... half-cycles over the time range.

    The methods take `log_spectrum`: the log ratio of each wave's variance to a base spectrum,
    which is an inverse-square law that sums to about 1.
    """

    def __init__(self, variance: Float[np.ndarray, "grid"], time_resolution: float) -> None:
        """Set up the waves.

        Args:
          variance: The process is scaled by the square root of this at each grid point.
          time_resolution: The typical interval between observed times. Frequencies that it cannot
            resolve are excluded, and so count as noise.
        """
        grid_size = len(variance)
        max_frequency = round(min(grid_size - 1, 1 / time_resolution) / 2)
        grid_indices = np.arange(grid_size)
        grid_times = np.linspace(0, 1, grid_size)
        self._amplitude_products = np.sqrt(np.outer(variance, variance))
        self._frequencies = np.arange(max_frequency + 1)
        self._base_spectrum = 0.6 / (1 + self._frequencies) ** 2
        self._lags = np.abs(grid_indices[:, None] - grid_indices)
        self._cosines = np.cos(np.pi * grid_times[:, None] * self._frequencies)

    def create_latent(self) -> GaussianLatent:
        """Create `log_spectrum` at 0. Its prior is a curved power law plus independent terms."""
        log_frequencies = np.log1p(self._frequencies)
        trend_features = np.column_stack(
            [
                np.ones_like(log_frequencies),
                log_frequencies / 2,
                log_frequencies**2 / 8,
                self._frequencies / 12,
            ]
        )
        independent_factor = 2 * np.eye(len(self._frequencies))
        trend_factor = 2 * np.sqrt(10) * trend_features
        factor = np.column_stack([independent_factor, trend_factor])
        weight_count = factor.shape[1]
        return GaussianLatent(factor, np.zeros(weight_count), np.ones(weight_count))

    def compute_covariance(
        self, log_spectrum: Float[np.ndarray, "waves"]
    ) -> Float[np.ndarray, "grid grid"]:
        """Return the process's covariance on the grid."""
        autocovariance = self._cosines @ self._compute_variances(log_spectrum)
        return autocovariance[self._lags] * self._amplitude_products

    def compute_covariance_vjp(
        self, log_spectrum: Float[np.ndarray, "waves"], cotangent: Float[np.ndarray, "grid grid"]
    ) -> Float[np.ndarray, "waves"]:
        """Return the vector-Jacobian product of `compute_covariance` at `log_spectrum`."""
        scaled_cotangent = cotangent * self._amplitude_products
        lag_cotangent = np.bincount(self._lags.ravel(), scaled_cotangent.ravel())
        return lag_cotangent @ self._cosines * self._compute_variances(log_spectrum)

    def compute_roughness_penalty(
        self, log_spectrum: Float[np.ndarray, "waves"]
    ) -> tuple[float, Float[np.ndarray, "waves"]]:
        """Return a penalty on the variance of the process's slope, and its gradient."""
        variances = self._compute_variances(log_spectrum)
        slope_variances = variances * self._frequencies**2 / self._base_spectrum.sum()
        roughness = slope_variances.sum()
        penalty = _ROUGHNESS_WEIGHT * np.log1p(roughness / _ROUGHNESS_OFFSET)
        gradient = _ROUGHNESS_WEIGHT * slope_variances / (_ROUGHNESS_OFFSET + roughness)
        return penalty, gradient

    def update_precisions(
        self,
        latent: GaussianLatent,
        mean_information: Float[np.ndarray, "grid grid"],
        subject_count: int,
    ) -> GaussianLatent:
        """Return `latent` with precisions approximated from the mean curve's Fisher information."""
        signal_fractions = (
            self.compute_covariance_vjp(latent.value, mean_information) / subject_count
        )
        information = np.diag(subject_count * signal_fractions**2 / 2)
        return GaussianLatent.from_information(latent.factor, information, latent.weights)

    def _compute_variances(
        self, log_spectrum: Float[np.ndarray, "waves"]
    ) -> Float[np.ndarray, "waves"]:
        """Return the variance of each wave."""
        return self._base_spectrum * np.exp(log_spectrum.clip(-40, 12))
