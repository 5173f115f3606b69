"""The first-order variogram, which gives a spread to methods that estimate none themselves."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Float

from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel, compute_sorted_median

# The variogram is tabulated at distances of 2**octave steps.
_OCTAVES = np.arange(14)
# The mean absolute difference of two independent standard normal values.
_SILL = 1.13
_MAX_OBSERVATIONS = 50_000


def compute_variogram(panel: Panel) -> Float[np.ndarray, "variables octaves"]:
    """Return each standardised variable's mean absolute change, non-decreasing in distance."""
    variogram = np.ones((panel.variable_count, len(_OCTAVES)))
    for variable in range(panel.variable_count):
        points = _compute_empirical_points(panel, variable)
        if not points:
            continue
        octaves, changes = np.array(points).T
        interpolated = np.interp(_OCTAVES, octaves, changes)
        # Beyond the longest measured distance, it grows like a random walk's, up to the sill.
        excess_octaves = _OCTAVES - octaves[-1]
        random_walk = changes.max() * np.exp2(excess_octaves / 2)
        extrapolated = np.minimum(random_walk, max(changes.max(), _SILL))
        combined = np.where(excess_octaves > 0, extrapolated, interpolated)
        variogram[variable] = np.maximum.accumulate(combined)
    variogram[:, -1] = np.maximum(variogram[:, -1], _SILL)
    return np.maximum(variogram, 1e-6)


def interpolate_variogram(
    variogram: Float[np.ndarray, "variables octaves"], gaps: Gaps
) -> Float[np.ndarray, "cells"]:
    """Evaluate `variogram` at each cell's distance from its nearest observation."""
    max_distance = 2 ** (variogram.shape[1] - 1) - 1
    octave = np.log2(np.clip(gaps.distance, 1, max_distance))
    index = octave.astype(int)
    left = variogram[gaps.variable, index]
    right = variogram[gaps.variable, index + 1]
    return left + (octave - index) * (right - left)


def _compute_empirical_points(panel: Panel, variable: int) -> list[tuple[float, float]]:
    """Return sorted pairs (log2 of the median distance, mean absolute change).

    There is one pair for each lag of 1, 2, 4, ... observations within a subject.
    """
    rows = np.flatnonzero(panel.observed[:, variable])[:_MAX_OBSERVATIONS]
    values = panel.values[rows, variable]
    times = panel.times[rows]
    subjects = panel.subject_of_row[rows]
    max_lag = max(1, len(rows) // 3)

    points = []
    for exponent in range(max_lag.bit_length()):
        lag = 2**exponent
        is_same_subject = subjects[lag:] == subjects[:-lag]
        if not is_same_subject.any():
            continue
        distances = (times[lag:] - times[:-lag])[is_same_subject]
        differences = (values[lag:] - values[:-lag])[is_same_subject]
        median_distance = compute_sorted_median(np.sort(distances))
        points.append((math.log2(max(median_distance, 0.5)), float(np.abs(differences).mean())))
    return sorted(points)
