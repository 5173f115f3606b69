"""A prior's covariance as a matrix-free linear operator, applied through the DCT."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float
from scipy.fft import dct, idct

from jaximpute.classical.gaussian.prior import Prior, Signals
from jaximpute.classical.gaussian.spectra import BAND_COUNT


class Operator:
    """The precision, the square root and the autocovariance of `prior` on `length` nodes."""

    def __init__(self, prior: Prior, length: int) -> None:
        self.prior = prior
        self.length = length

        # With the frequencies sorted by band, each band takes one matrix product.
        bands = prior.dictionary.assign_bands(length)
        self._order = np.argsort(bands, kind="stable")
        self._inverse_order = np.argsort(self._order)
        band_edges = np.searchsorted(bands[self._order], np.arange(BAND_COUNT + 1))
        self._band_slices = {
            band: slice(band_edges[band], band_edges[band + 1])
            for band in np.unique(bands).tolist()
        }

        spectra = prior.weights @ prior.dictionary.compute_atoms(length)
        self._stds = np.sqrt(spectra)[:, self._order]
        self._inverse_stds = 1 / self._stds
        self._unmixing = None if prior.mixing is None else np.linalg.inv(prior.mixing)
        self._inverse_correlations = np.linalg.inv(prior.correlations)

    def apply_precision(self, signals: Signals) -> Signals:
        """Multiply `signals` by the inverse of the covariance."""
        if self._unmixing is not None:
            signals = self._unmixing @ signals
        coefficients = dct(signals, norm="ortho").take(self._order, axis=-1)
        coefficients *= self._inverse_stds
        coefficients = self._multiply_bands(
            coefficients, self._inverse_correlations, 1 / self.prior.residual_variance
        )
        coefficients *= self._inverse_stds
        coefficients = coefficients.take(self._inverse_order, axis=-1)
        product = idct(coefficients, norm="ortho", overwrite_x=True)
        if self._unmixing is None:
            return product
        return self._unmixing.T @ product

    def colour_noise(self, noise: Signals) -> Signals:
        """Transform independent standard normal `noise` to samples from the prior."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.prior.correlations)
        square_roots = eigenvectors * np.sqrt(eigenvalues)[:, None] @ eigenvectors.mT
        residual_stds = np.sqrt(self.prior.residual_variance)
        coefficients = self._multiply_bands(noise, square_roots, residual_stds) * self._stds
        samples = idct(coefficients.take(self._inverse_order, axis=-1), norm="ortho")
        if self.prior.mixing is None:
            return samples
        return self.prior.mixing @ samples

    def compute_autocovariance(
        self, lag_count: int, is_joint: bool
    ) -> Float[np.ndarray, "groups lags group_size group_size"]:
        """Return the autocovariance at lags 0 to ``lag_count - 1``, without the constant level.

        If `is_joint`, all variables form one group. Otherwise each variable is its own group, and
        is conditioned on all the others.
        """
        cosines = np.cos(np.pi * np.arange(lag_count)[:, None] * self._order / self.length)
        cosines = np.where(self._order > 0, cosines, 0) / self.length
        if not is_joint:
            conditional_spectra = 1 / self.compute_precision_diagonal()
            return (conditional_spectra @ cosines.T)[..., None, None]

        variable_count = len(self._stds)
        autocovariance = np.zeros((lag_count, variable_count, variable_count))
        for band, band_slice in self._band_slices.items():
            stds = self._stds[:, band_slice]
            std_products = (stds * cosines[:, None, band_slice]) @ stds.T
            autocovariance += std_products * self.prior.correlations[band]
        if self.prior.mixing is not None:
            autocovariance = self.prior.mixing @ autocovariance @ self.prior.mixing.T
        return autocovariance[None]

    def compute_precision_diagonal(self) -> Float[np.ndarray, "variables frequencies"]:
        """Return the diagonal of each frequency's precision matrix, sorted by band."""
        basis = self.prior.basis
        diagonal = np.empty_like(self._stds)
        for band, band_slice in self._band_slices.items():
            inverse_correlation = self._inverse_correlations[band]
            inverse_stds = self._inverse_stds[:, band_slice]
            if self._unmixing is not None:
                whitening = inverse_stds.T[:, :, None] * self._unmixing
                diagonal[:, band_slice] = (inverse_correlation @ whitening * whitening).sum(1).T
            elif basis is None:
                diagonal[:, band_slice] = np.diag(inverse_correlation)[:, None] * inverse_stds**2
            else:
                factor_term = (basis @ inverse_correlation * basis).sum(axis=1)
                residual_term = (1 - (basis**2).sum(axis=1)) / self.prior.residual_variance[band]
                diagonal[:, band_slice] = (factor_term + residual_term)[:, None] * inverse_stds**2
        return diagonal

    def compute_precision_spectra(self) -> Float[np.ndarray, "variables frequencies"]:
        """Return `compute_precision_diagonal` in ascending order of frequency."""
        return self.compute_precision_diagonal()[:, self._inverse_order]

    def _multiply_bands(
        self,
        coefficients: Signals,
        matrices: Float[np.ndarray, "bands factors factors"],
        residual_scales: Float[np.ndarray, "bands"],
    ) -> Signals:
        """Multiply each band by its matrix in the span of the factors, and by a scalar outside."""
        basis = self.prior.basis
        product = np.empty_like(coefficients)
        for band, band_slice in self._band_slices.items():
            block = coefficients[..., band_slice]
            if basis is None:
                np.matmul(matrices[band], block, out=product[..., band_slice])
            else:
                factors = basis.T @ block
                correction = matrices[band] @ factors - residual_scales[band] * factors
                product[..., band_slice] = residual_scales[band] * block + basis @ correction
        return product
