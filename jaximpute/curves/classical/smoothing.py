"""Kernel smoothers: of all subjects' observations pooled, and of each subject's alone."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.curves.classical.gaussian import iterate_subject_batches
from jaximpute.curves.data import CurveEstimate, CurveProblem, Curves
from jaximpute.curves.interpolation import create_interpolation_matrix

# The candidate standard deviations of the Gaussian kernel, as fractions of the time range.
BANDWIDTHS = (0.007, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.2, 0.4)
# The ridge penalty on a local linear fit's slope, relative to the total kernel weight. It flattens
# the fit where the observations do not determine a slope.
SLOPE_RIDGE = 0.01
_SHRINKAGES = (1e-6, 0.01, 0.1, 0.4)
_FOLD_COUNT = 5


def compute_time_resolution(curves: Curves) -> float:
    """Return the length-weighted median interval between the distinct observed times.

    The data cannot resolve finer detail, so a model that allowed it would show spurious steps or
    oscillations between those times.
    """
    intervals = np.sort(np.diff(np.unique(curves.times[curves.present])))
    if not len(intervals):
        return 1.0
    median_index = np.searchsorted(np.cumsum(intervals), intervals.sum() / 2)
    return float(intervals[median_index])


def list_bandwidths(curves: Curves) -> list[float]:
    """Return the `BANDWIDTHS` that are at least half the time resolution of `curves`."""
    min_bandwidth = min(compute_time_resolution(curves) / 2, BANDWIDTHS[-1])
    return [bandwidth for bandwidth in BANDWIDTHS if bandwidth >= min_bandwidth]


@functools.lru_cache(maxsize=len(BANDWIDTHS))
def compute_kernel_moments(grid_size: int, bandwidth: float) -> Float[np.ndarray, "3 grid grid"]:
    """Return the Gaussian weights between grid points, times their offset to powers 0, 1 and 2."""
    grid_times = np.linspace(0, 1, grid_size)
    offsets = (grid_times - grid_times[:, None]) / bandwidth
    # The polynomial tail keeps the weights from underflowing far from every observation.
    weights = np.exp(-(offsets**2) / 2) + 1e-9 / (1 + offsets**2) ** 2
    moments = np.array([weights, weights * offsets, weights * offsets**2])
    moments.flags.writeable = False  # The cache returns this same array to every caller.
    return moments


def fit_mean_curve(
    curves: Curves, grid_size: int, tolerance: float = 0.0
) -> Float[np.ndarray, "grid"]:
    """Fit a local linear regression to all observations, with a cross-validated bandwidth.

    Args:
      curves: The observations. The folds are sets of subjects.
      grid_size: The number of grid points.
      tolerance: The widest bandwidth whose error exceeds the lowest by at most this fraction wins.

    Returns:
      The regression's values on the grid.
    """
    fold_indices = np.arange(len(curves.times)) % _FOLD_COUNT
    folds = []
    for fold_index in range(_FOLD_COUNT):
        train = curves.take(fold_indices != fold_index)
        test = curves.take(fold_indices == fold_index)
        if train.present.any():
            test_matrix = create_interpolation_matrix(test.times[test.present], grid_size)
            folds.append((train, test_matrix, test.values[test.present]))

    def cross_validate(bandwidth: float) -> float:
        squared_error = 0.0
        for train, test_matrix, test_values in folds:
            predictions = test_matrix @ _fit_local_linear(train, grid_size, bandwidth)
            squared_error += ((predictions - test_values) ** 2).sum()
        return squared_error

    errors = {bandwidth: cross_validate(bandwidth) for bandwidth in list_bandwidths(curves)}
    max_error = (1 + tolerance) * min(errors.values())
    best_bandwidth = max(bandwidth for bandwidth, error in errors.items() if error <= max_error)
    return _fit_local_linear(curves, grid_size, best_bandwidth)


def _fit_local_linear(
    curves: Curves, grid_size: int, bandwidth: float
) -> Float[np.ndarray, "grid"]:
    """Return the intercept of a kernel-weighted linear regression at each grid point."""
    binning_matrix = create_interpolation_matrix(curves.times[curves.present], grid_size).T
    kernel_moments = compute_kernel_moments(grid_size, bandwidth)
    # The normal equations are [[s0, s1], [s1, s2]] @ [intercept, slope] = [t0, t1].
    s0, s1, s2 = kernel_moments @ binning_matrix.sum(1)
    t0, t1, _ = kernel_moments @ (binning_matrix @ curves.values[curves.present])
    s2 = s2 + SLOPE_RIDGE * s0
    return (s2 * t0 - s1 * t1) / (s0 * s2 - s1**2)


class KernelSmoother(NamedTuple):
    """Nadaraya-Watson regression on each curve alone: "1DS" in SAND's results.

    Attributes:
      bandwidth: The standard deviation of the Gaussian kernel.
      shrinkage: The weight of a pseudo-observation at the overall mean, 0. A curve reverts to that
        mean far from its observations.
      grid_size: The number of points in the output grid.
    """

    bandwidth: float
    shrinkage: float
    grid_size: int

    def estimate(self, curves: Curves) -> CurveEstimate:
        """Smooth each subject's observations onto the grid."""
        grid_times = np.linspace(0, 1, self.grid_size)
        smoothed = np.zeros((len(curves.times), self.grid_size))
        for subjects, times, values in iterate_subject_batches(curves):
            offsets = (times[..., None] - grid_times) / self.bandwidth
            weights = np.exp(-(offsets**2) / 2)
            weighted_sums = (values[:, None] @ weights)[:, 0]
            smoothed[subjects] = weighted_sums / (weights.sum(1) + self.shrinkage)
        return CurveEstimate.without_spread(smoothed)


def fit_kernel(problem: CurveProblem) -> KernelSmoother:
    """Return the `KernelSmoother` with the lowest leave-one-out error on the validation curves."""
    settings = itertools.product(list_bandwidths(problem.train), _SHRINKAGES)
    candidates = [
        KernelSmoother(bandwidth, shrinkage, problem.grid) for bandwidth, shrinkage in settings
    ]
    return problem.held_out_points.select_best_model(candidates)
