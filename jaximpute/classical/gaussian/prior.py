"""The covariance of a table's DCT coefficients, and its fit to complete data.

Coefficients at different frequencies are independent. At each frequency, the vector over variables
has the covariance ``M D^1/2 R D^1/2 M'``. The diagonal `D` holds the spectra, `R` is the
correlation matrix of the frequency's band, and `M` is the mixing matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.fft import dct
from scipy.linalg import eigh
from sklearn.utils.extmath import randomized_svd

from jaximpute.classical.gaussian import spectra
from jaximpute.classical.gaussian.spectra import BAND_COUNT, SpectralDictionary

# With more variables than this, the correlation matrices are low rank plus isotropic.
MAX_RANK = 64
# Added to the power at every frequency, so that the precision matrix is well conditioned.
_NOISE_FLOOR = 1e-8
# The number of multiplicative updates from the previous weights. A cold start takes twice as many.
_UPDATE_COUNT = 15
# With gaps and fitted spectra, the squared correlation of independent variables is about this
# multiple of its theoretical value.
_NULL_CORRELATION_FACTOR = 2.0

Signals = Float[np.ndarray, "*batch variables steps"]
# Arrays whose outer products, summed over the first axis, give the expected second moments.
MomentTerms = Float[np.ndarray, "terms segments variables steps"]


class Prior(NamedTuple):
    """The parameters of the Gaussian process.

    Attributes:
      weights: The weight of each atom of `dictionary` in each spectrum.
      basis: Orthonormal factors, or None if each variable is its own factor.
      correlations: Between the factors, in each band.
      residual_variance: In each band, the variance of every direction orthogonal to `basis`.
      mixing: The map from the components that have the spectra to the variables, or None for the
        identity.
    """

    dictionary: SpectralDictionary
    weights: Float[np.ndarray, "_variables _atoms"]
    basis: Float[np.ndarray, "_variables _factors"] | None
    correlations: Float[np.ndarray, "bands _factors _factors"]
    residual_variance: Float[np.ndarray, "bands"]
    mixing: Float[np.ndarray, "_variables _variables"] | None

    @classmethod
    def fit(
        cls,
        dictionary: SpectralDictionary,
        batches: Sequence[MomentTerms],
        is_rotated: bool,
        initial_prior: Prior | None,
    ) -> Prior:
        """Fit the parameters to complete data, which is the M step of EM.

        Args:
          dictionary: The atoms of which each spectrum is a weighted sum.
          batches: One array for each batch of segments. Their lengths may differ.
          is_rotated: Whether to fit a mixing matrix.
          initial_prior: A prior whose `weights` initialise the fit of the spectra.

        Returns:
          The fitted prior.
        """
        coefficients = [dct(batch, norm="ortho") for batch in batches]
        mixing = None
        if is_rotated:
            mixing = _fit_mixing(coefficients)
            unmixing = np.linalg.inv(mixing)
            coefficients = [unmixing @ batch for batch in coefficients]

        initial_weights = initial_prior.weights if initial_prior else None
        weights = _fit_spectra(dictionary, coefficients, initial_weights)
        whitened = [
            batch / np.sqrt(weights @ dictionary.compute_atoms(batch.shape[-1]))
            for batch in coefficients
        ]
        basis, correlations, residual_variance = _fit_correlations(dictionary, whitened)
        return cls(dictionary, weights, basis, correlations, residual_variance, mixing)


def _fit_mixing(coefficients: Sequence[MomentTerms]) -> Float[np.ndarray, "variables variables"]:
    """Return the mixing matrix of components with uncorrelated values and first differences.

    An exact linear relation between variables becomes a component that is always zero.
    """
    variable_count = coefficients[0].shape[2]
    value_scatter = np.zeros((variable_count, variable_count))
    difference_scatter = np.zeros((variable_count, variable_count))
    for batch in coefficients:
        laplacian = spectra.compute_laplacian_eigenvalues(batch.shape[-1])
        centred = batch[..., 1:]
        value_scatter += (centred @ centred.mT).sum(axis=(0, 1))
        difference_scatter += ((batch * laplacian) @ batch.mT).sum(axis=(0, 1))

    difference_variances = np.diag(difference_scatter)
    ridge = np.diag(difference_variances) * 1e-6 + 1e-9 * np.eye(variable_count)
    _, eigenvectors = eigh(value_scatter + ridge, difference_scatter + ridge)
    return np.linalg.inv(eigenvectors.T * np.sqrt(difference_variances.mean() + 1e-9))


def _fit_spectra(
    dictionary: SpectralDictionary,
    coefficients: Sequence[MomentTerms],
    initial_weights: Float[np.ndarray, "variables atoms"] | None,
) -> Float[np.ndarray, "variables atoms"]:
    """Fit the atoms' weights to each variable's mean power in each frequency bin."""
    batch_atoms = []
    batch_power_sums = []
    batch_counts = []
    for batch in coefficients:
        _, segment_count, _, length = batch.shape
        bin_starts, binned_atoms = dictionary.compute_binned_atoms(length)
        batch_atoms.append(binned_atoms)
        batch_power_sums.append(np.add.reduceat((batch**2).sum(axis=(0, 1)), bin_starts, axis=1))
        batch_counts.append(segment_count * np.diff(bin_starts, append=length))
    atoms = np.hstack(batch_atoms)
    counts = np.concatenate(batch_counts).astype(float)
    power = np.hstack(batch_power_sums) / counts + _NOISE_FLOOR

    update_count = _UPDATE_COUNT
    if initial_weights is None:
        # Each atom's least-squares weight on its own, divided by the number of atoms.
        initial_weights = (power * counts @ atoms.T) / (atoms**2 @ counts) / len(atoms)
        update_count = 2 * _UPDATE_COUNT
    weights = spectra.fit_atom_weights(initial_weights, atoms, power, counts, update_count)

    # A single series gives no estimate of the variance of the level between subjects.
    min_level_weights = 0.01 * np.average(power, axis=1, weights=counts)
    weights[:, spectra.LEVEL_ATOM] = np.maximum(weights[:, spectra.LEVEL_ATOM], min_level_weights)
    return weights


def _fit_correlations(
    dictionary: SpectralDictionary, whitened: Sequence[MomentTerms]
) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
    """Return the `basis`, `correlations` and `residual_variance` of whitened DCT coefficients."""
    term_count, _, variable_count, _ = whitened[0].shape
    samples = np.vstack([batch.swapaxes(2, 3).reshape(-1, variable_count) for batch in whitened])
    batch_bands = [
        np.tile(dictionary.assign_bands(batch.shape[-1]), term_count * batch.shape[1])
        for batch in whitened
    ]
    sample_bands = np.concatenate(batch_bands)
    counts = np.bincount(sample_bands, minlength=BAND_COUNT) / term_count

    basis = _fit_basis(samples)
    factors = samples if basis is None else samples @ basis
    rank = factors.shape[1]
    scatter = np.empty((BAND_COUNT, rank, rank))
    for band in range(BAND_COUNT):
        band_factors = factors[sample_bands == band]
        scatter[band] = band_factors.T @ band_factors
    total_scatter = np.bincount(sample_bands, (samples**2).sum(axis=1), BAND_COUNT)
    residual_scatter = total_scatter - np.trace(scatter, axis1=1, axis2=2)
    residual_scatter = residual_scatter.clip(0) / max(variable_count - MAX_RANK, 1)

    # The estimate pooled over all bands is shrunk towards the identity.
    total_count = counts.sum()
    shrinkage = 0.1 * variable_count / (total_count + variable_count)
    pooled = (1 - shrinkage) * scatter.sum(axis=0) / total_count + shrinkage * np.eye(rank)
    pooled_residual = (1 - shrinkage) * residual_scatter.sum() / total_count + shrinkage

    # Each band is shrunk towards the pooled estimate.
    pseudo_count = 2 * rank + 4
    correlations = (scatter + pseudo_count * pooled) / (counts + pseudo_count)[:, None, None]
    residual_variance = (residual_scatter + pseudo_count * pooled_residual) / (
        counts + pseudo_count
    )
    if basis is None and variable_count > 1:
        null_weight = _compute_null_weight(scatter.sum(axis=0), total_count)
        correlations = (1 - null_weight) * correlations + null_weight * correlations * np.eye(rank)
    return basis, correlations, residual_variance


def _fit_basis(
    samples: Float[np.ndarray, "samples variables"],
) -> Float[np.ndarray, "variables factors"] | None:
    """Return the `MAX_RANK` principal directions, or None unless there are more variables."""
    variable_count = samples.shape[1]
    if variable_count <= MAX_RANK:
        return None
    _, _, directions = randomized_svd(samples, MAX_RANK, n_iter=2, random_state=0)
    if len(directions) == MAX_RANK:
        return directions.T
    # There are fewer samples than factors, so complete the basis with arbitrary directions.
    padding = np.eye(variable_count, MAX_RANK - len(directions))
    return np.linalg.qr(np.hstack([directions.T, padding])).Q


def _compute_null_weight(
    scatter: Float[np.ndarray, "variables variables"], sample_count: float
) -> float:
    """Return the weight of the hypothesis that the variables are independent.

    It is 1 if the correlations are no larger than chance explains, and decays quickly beyond that.
    """
    variable_count = len(scatter)
    variances = np.diag(scatter)
    squared_correlations = scatter**2 / (np.outer(variances, variances) + 1e-300)
    off_diagonal_sum = squared_correlations.sum() - variable_count + 1e-12
    null_sum = _NULL_CORRELATION_FACTOR * variable_count * (variable_count - 1) / sample_count
    return float(min(null_sum / off_diagonal_sum, 1) ** 4)
