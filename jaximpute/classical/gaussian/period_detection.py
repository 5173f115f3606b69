"""Detection of periods from the periodogram, in addition to those that the timestamps imply."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Bool, Float
from scipy.fft import rfft
from scipy.ndimage import median_filter

from jaximpute.classical.simple import interpolate_linear
from jaximpute.panel import Panel

# The periodogram uses a sample of about this many cells, and this many nodes of each subject.
_MAX_SAMPLED_CELLS = 100_000
_MAX_SAMPLED_NODES = 16_384
_MAX_DETECTED_PERIODS = 3
# A period must fit this many times into the sampled length.
_MIN_CYCLE_COUNT = 2.5
# Noise gives a significant peak in about one table in exp(_LOG_SIGNIFICANCE).
_LOG_SIGNIFICANCE = 6.0
# The number of periodogram points per independent frequency.
_OVERSAMPLING = 4
# The width, in independent frequencies, of the median filter that estimates the background.
_BACKGROUND_WINDOW = 21


def find_periods(nodes: Panel, calendar_periods: tuple[float, ...]) -> tuple[float, ...]:
    """Return `calendar_periods` and the periods of the strongest other spectral peaks.

    Args:
      nodes: Data on a regular grid.
      calendar_periods: In nodes. Peaks at their harmonics are ignored.

    Returns:
      The periods in nodes, in ascending order.
    """
    length = int(min(nodes.lengths.max(), _MAX_SAMPLED_NODES))
    power = _compute_periodogram(nodes, length)
    frequencies = np.linspace(0, np.pi, power.shape[1])
    resolution = 2 * np.pi / length
    is_peak = _find_significant_peaks(power) & (frequencies >= _MIN_CYCLE_COUNT * resolution)

    periods = list(reversed(calendar_periods))
    for period in periods:
        is_peak &= _is_outside_harmonics(power, frequencies, resolution, period)
    for _ in range(_MAX_DETECTED_PERIODS):
        if not is_peak.any():
            break
        # Dividing by the squared frequency converts the power of the differences to that of the
        # values, which ranks a fundamental above its harmonics.
        peak_power = np.where(is_peak, power, 0).max(axis=0)
        strength = peak_power / np.maximum(frequencies, resolution) ** 2
        period = _round_period(frequencies[strength.argmax()], resolution, periods)
        periods.append(period)
        is_peak &= _is_outside_harmonics(power, frequencies, resolution, period)
    return tuple(sorted(periods))


def _compute_periodogram(nodes: Panel, length: int) -> Float[np.ndarray, "variables frequencies"]:
    """Return the periodogram of the first differences, averaged over the longest subjects.

    Of a wide table, only a regular subsample of the variables is used.
    """
    variable_stride = math.ceil(nodes.variable_count * length / _MAX_SAMPLED_CELLS)
    variables = np.arange(0, nodes.variable_count, variable_stride)
    subject_count = max(1, _MAX_SAMPLED_CELLS // (length * len(variables)))
    subjects = np.argsort(-nodes.lengths, kind="stable")[:subject_count]
    lengths = np.minimum(nodes.lengths[subjects], length)
    sample = nodes.spans(nodes.offsets[subjects], lengths)
    filled = interpolate_linear(sample.with_values(sample.values[:, variables]))

    # A shorter subject is padded with its last row.
    rows = sample.offsets[:-1, None] + np.minimum(np.arange(length + 1), lengths[:, None] - 1)
    differences = np.diff(filled[rows], axis=1)
    differences -= differences.mean(axis=1, keepdims=True)
    differences /= np.linalg.norm(differences, axis=1, keepdims=True) + 1e-12
    power = np.abs(rfft(differences, _OVERSAMPLING * length, axis=1)) ** 2
    return power.mean(axis=0).T


def _find_significant_peaks(
    power: Float[np.ndarray, "variables frequencies"],
) -> Bool[np.ndarray, "variables frequencies"]:
    """Return a mask of the local maxima of `power` that lie significantly above the background."""
    medians = median_filter(power[:, ::_OVERSAMPLING], (1, _BACKGROUND_WINDOW), mode="mirror")
    # The power of noise is exponentially distributed, so its mean is its median over log(2).
    background = medians.repeat(_OVERSAMPLING, axis=1)[:, : power.shape[1]] / np.log(2)
    background = background + 1e-9 * power.max() + 1e-300
    is_peak = power > background * (np.log(medians.size) + _LOG_SIGNIFICANCE)
    is_peak[:, 1:] &= power[:, 1:] > power[:, :-1]
    is_peak[:, :-1] &= power[:, :-1] > power[:, 1:]
    return is_peak


def _is_outside_harmonics(
    power: Float[np.ndarray, "variables frequencies"],
    frequencies: Float[np.ndarray, "frequencies"],
    resolution: float,
    period: float,
) -> Bool[np.ndarray, "variables frequencies"]:
    """Return where `power` is explained by no harmonic of `period` and by no side lobe of one."""
    fundamental = 2 * np.pi / period
    nearest_harmonic = np.rint(frequencies / fundamental).clip(min=1) * fundamental
    distance = np.abs(frequencies - nearest_harmonic)
    is_distinct = distance > 2 * resolution + nearest_harmonic / 100
    # Side lobes decay with the square of the distance.
    harmonic_index = np.searchsorted(frequencies, nearest_harmonic).clip(max=len(frequencies) - 1)
    is_above_side_lobe = power * distance**2 > power[:, harmonic_index] * resolution**2
    return is_distinct & is_above_side_lobe


def _round_period(frequency: float, resolution: float, other_periods: list[float]) -> float:
    """Return the period of `frequency`, rounded to a multiple of one of `other_periods` or of 1.

    It is rounded only if the periodogram cannot resolve the difference.
    """
    period = 2 * np.pi / frequency
    for base_period in [*other_periods, 1.0]:
        multiple = max(round(period / base_period), 1) * base_period
        if abs(2 * np.pi / multiple - frequency) < resolution / _OVERSAMPLING:
            return float(multiple)
    return float(period)
