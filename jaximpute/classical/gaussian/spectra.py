"""Power spectra as non-negative combinations of the atoms of a fixed dictionary."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

# The index of the atom that models a subject's constant level.
LEVEL_ATOM = 0

# The frequency bands are: zero frequency, the harmonics of the periods, and one band per octave.
_LEVEL_BAND = 0
_HARMONIC_BAND = 1
_FIRST_OCTAVE_BAND = 2
_OCTAVE_COUNT = 9
BAND_COUNT = _FIRST_OCTAVE_BAND + _OCTAVE_COUNT

_MAX_HARMONICS = 24
# The first harmonics of a period have an atom each. Two further atoms span all harmonics.
_SEPARATE_HARMONIC_COUNT = 3
# Within a frequency bin, the logarithm of every atom changes by less than this.
_MAX_LOG_CHANGE_PER_BIN = 0.3


class SpectralDictionary(NamedTuple):
    """Atoms for a constant level, white noise, drift at each time scale, and periodic peaks.

    Attributes:
      span: The length of the fitted segments, in nodes. It bounds the time scale of a drift and the
        sharpness of a peak.
      periods: In nodes.
    """

    span: int
    periods: tuple[float, ...]

    def compute_atoms(self, length: int) -> Float[np.ndarray, "atoms frequencies"]:
        """Return the variance that each atom gives each DCT coefficient of `length` nodes."""
        return _compute_atoms(self, length)

    def compute_binned_atoms(
        self, length: int
    ) -> tuple[Int[np.ndarray, "bins"], Float[np.ndarray, "atoms bins"]]:
        """Group the frequencies into bins in which every atom is nearly constant.

        Returns:
          The index of each bin's first frequency, and each atom's mean in each bin.
        """
        return _compute_binned_atoms(self, length)

    def assign_bands(self, length: int) -> Int[np.ndarray, "frequencies"]:
        """Return each frequency's band. The frequencies of a band share one correlation matrix."""
        frequencies = _compute_frequencies(length)
        octaves = np.log2(length / np.maximum(np.arange(length), 1))
        bands = _FIRST_OCTAVE_BAND + np.minimum(octaves, _OCTAVE_COUNT - 1).astype(int)
        for period in self.periods:
            if period < length / 2:
                harmonics = _compute_harmonics(period)
                distances = np.abs(frequencies - harmonics[:, None]).min(axis=0)
                half_width = max(1.5 * np.pi / length, harmonics[0] / 100)
                bands[distances <= half_width] = _HARMONIC_BAND
        bands[0] = _LEVEL_BAND
        return bands


def fit_atom_weights(
    initial_weights: Float[np.ndarray, "variables atoms"],
    atoms: Float[np.ndarray, "atoms bins"],
    power: Float[np.ndarray, "variables bins"],
    counts: Float[np.ndarray, "bins"],
    update_count: int,
) -> Float[np.ndarray, "variables atoms"]:
    """Increase the Whittle likelihood of `power` by Itakura-Saito multiplicative updates.

    Args:
      initial_weights: Positive weights to start from.
      atoms: Each atom's variance in each frequency bin.
      power: The mean squared DCT coefficient in each bin.
      counts: The number of coefficients in each of those means.
      update_count: The number of updates.

    Returns:
      Positive weights, such that ``weights @ atoms`` approximates `power`.
    """
    weights = initial_weights
    weighted_atoms = (atoms * counts).T
    for _ in range(update_count):
        precision = 1 / (weights @ atoms)
        numerator = (power * precision * precision) @ weighted_atoms
        denominator = precision @ weighted_atoms
        weights = np.maximum(weights * numerator / denominator, 1e-14)
    return weights


def compute_laplacian_eigenvalues(length: int) -> Float[np.ndarray, "frequencies"]:
    """Return the factor by which first differencing multiplies the power at each DCT frequency."""
    return 2 - 2 * np.cos(_compute_frequencies(length))


def _compute_frequencies(length: int) -> Float[np.ndarray, "frequencies"]:
    """Return the angular frequencies of the DCT of `length` nodes."""
    return np.pi * np.arange(length) / length


def _compute_harmonics(period: float) -> Float[np.ndarray, "harmonics"]:
    """Return the angular frequencies of the harmonics of `period`, up to the Nyquist frequency."""
    harmonic_count = np.clip(int(period / 2 + 0.01), 1, _MAX_HARMONICS)
    return 2 * np.pi / period * np.arange(1, harmonic_count + 1)


@functools.lru_cache(maxsize=16)
def _compute_atoms(
    dictionary: SpectralDictionary, length: int
) -> Float[np.ndarray, "atoms frequencies"]:
    """Implement `SpectralDictionary.compute_atoms`, with a cache."""
    level_atom = np.zeros(length)
    level_atom[0] = length
    atoms = [level_atom, np.ones(length)]

    laplacian = compute_laplacian_eigenvalues(length)
    time_scales = 3.0 ** np.arange(np.log(dictionary.span) / np.log(3))
    for time_scale in time_scales:
        for order in (1.0, 2.0):
            # A Matern spectrum, normalised to about unit variance.
            atoms.append(2 * time_scale * (1 + laplacian * time_scale**2) ** -order)

    # A peak narrower than the spacing of the frequencies would fall between them.
    min_width = 0.5 * np.pi / min(length, dictionary.span)
    for period in dictionary.periods:
        for width in (1 / (2 * period), 1 / (10 * period), 0):
            atoms += _compute_peak_atoms(period, max(width, min_width), length)
    return np.array(atoms)


def _compute_peak_atoms(
    period: float, width: float, length: int
) -> list[Float[np.ndarray, "frequencies"]]:
    """Return atoms with Lorentzian peaks of half-width `width` at the harmonics of `period`."""
    harmonics = _compute_harmonics(period)
    distances = _compute_frequencies(length) - harmonics[:, None]
    peaks = width / (width**2 + distances**2)
    if width > 1 / (5 * period):
        # Squaring shortens the tails of a broad peak, which would add noise to a smooth series.
        peaks = 2 * width * peaks**2
    decaying_weights = 1 / np.arange(1, len(harmonics) + 1) ** 2
    return [*peaks[:_SEPARATE_HARMONIC_COUNT], peaks.mean(axis=0), decaying_weights @ peaks]


@functools.lru_cache(maxsize=16)
def _compute_binned_atoms(
    dictionary: SpectralDictionary, length: int
) -> tuple[Int[np.ndarray, "bins"], Float[np.ndarray, "atoms bins"]]:
    """Implement `SpectralDictionary.compute_binned_atoms`, with a cache."""
    atoms = dictionary.compute_atoms(length)
    log_changes = np.abs(np.diff(np.log(atoms + 1e-300), prepend=0)).max(axis=0)
    _, bin_starts = np.unique(np.cumsum(log_changes) // _MAX_LOG_CHANGE_PER_BIN, return_index=True)
    bin_sizes = np.diff(bin_starts, append=length)
    return bin_starts, np.add.reduceat(atoms, bin_starts, axis=1) / bin_sizes
