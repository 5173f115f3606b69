"""Cross-validation errors of the observations around each gap, without another linear solve.

Let `Q` be the precision matrix, `x` a completed signal, and `w` a bump in one variable. If the
bump's amplitude is held out and predicted from everything else, the error is ``w'Qx / w'Qw``, with
the variance ``1 / w'Qw``. For a bump of one cell this is the leave-one-out error. A wider bump
tests the low frequencies, on which the fill of a long gap depends.

Linear interpolation is the conditional mean of a random walk, so its errors follow from the same
formula, with the second difference as `Q`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.fft import dct, idct
from scipy.ndimage import convolve1d

from jaximpute.classical.gaussian.prior import Signals
from jaximpute.classical.gaussian.solver import Solver
from jaximpute.classical.gaussian.spectra import compute_laplacian_eigenvalues

# The errors are averaged over at least this many observations on each side of a gap, and over this
# many bump widths.
_MIN_WINDOW_SIZE = 12
_WINDOW_BUMP_COUNT = 3
# The widths of the bumps, in nodes. A gap is validated with the widest that it can contain.
_BUMP_WIDTHS = np.array([1, 6, 24, 96])
# A bump is a normal density, whose width is this many standard deviations.
_STDS_PER_WIDTH = 4
# The mean absolute value of a standard normal variable.
_MEAN_ABSOLUTE_NORMAL = np.sqrt(2 / np.pi)
# A mean error is shrunk towards the expected one, with the weight of this many bumps.
_PRIOR_BUMP_COUNT = 2
# Linear interpolation is exact on a flat period, which may end within the gap. So its error counts
# as at least this fraction of the model's expected error.
_MIN_LINEAR_ERROR = 0.5
# That minimum rises by this over the number of observations of the variable. A line fits few of
# them however poorly it predicts the gap, and without any there is no line.
_FEW_OBSERVATIONS_MARGIN = 4
# Chance seldom takes a window's mean error above this multiple of the expected error.
_MAX_CHANCE_ERROR = 1.5


class LocalErrors(NamedTuple):
    """The model's mean absolute error at the observations around each missing cell.

    Attributes:
      relative: Divided by the error that the model expects. It is about 1 where the model holds.
      excess: Divided by linear interpolation's error at the same observations.
    """

    relative: Float[np.ndarray, "*cells"]
    excess: Float[np.ndarray, "*cells"]

    def compute_std_factors(self, exponent: float) -> Float[np.ndarray, "*cells"]:
        """Return the factors on the posterior standard deviation; all 1 if `exponent` is 0.

        They are ``relative ** exponent`` while `relative` may be sampling error, and grow in
        proportion to it beyond that.
        """
        if exponent == 0:
            return np.ones_like(self.relative)
        plausible = np.minimum(self.relative, _MAX_CHANCE_ERROR)
        return plausible**exponent * self.relative / np.maximum(plausible, 1e-300)


def measure_local_errors(
    solver: Solver,
    completed: Signals,
    interpolated: Signals,
    is_padding: Bool[np.ndarray, "segments steps"],
) -> LocalErrors:
    """Measure the errors of the observations nearest to each missing cell, in its own variable.

    Args:
      solver: The solver of a batch of segments.
      completed: That batch, with the conditional mean in its missing cells.
      interpolated: The same batch, with linear interpolation in its missing cells.
      is_padding: The steps that need no result.

    Returns:
      Arrays shaped like `completed`, whose observed and padding cells are unspecified.
    """
    step_count = completed.shape[-1]
    windows = _Windows(solver.is_missing)
    bump_widths = _BUMP_WIDTHS[np.searchsorted(_BUMP_WIDTHS, windows.gap_lengths, "right") - 1]
    cell_is_padding = np.broadcast_to(is_padding[:, None], solver.is_missing.shape)
    bump_widths[cell_is_padding[solver.is_missing]] = 1

    laplacian = compute_laplacian_eigenvalues(step_count)
    precision = solver.operator.compute_precision_spectra()
    model_gradient = solver.operator.apply_precision(completed)
    linear_gradient = convolve1d(interpolated, [-1, 2, -1], mode="reflect")

    model = np.ones(completed.shape)
    linear = np.ones(completed.shape)
    for width in np.unique(bump_widths).tolist():
        cells = np.flatnonzero(bump_widths == width)
        bump = _compute_bump_spectrum(width, step_count)
        model_precision = (bump**2 * precision).mean(axis=1, keepdims=True)
        linear_precision = (bump**2 * laplacian).mean()
        expected_error = _MEAN_ABSOLUTE_NORMAL / np.sqrt(model_precision)
        for means, gradient, bump_precision in (
            (model, model_gradient, model_precision),
            (linear, linear_gradient, linear_precision),
        ):
            smoothed = gradient if width == 1 else idct(dct(gradient) * bump)
            errors = smoothed / (bump_precision * expected_error)
            means.put(windows.missing_indices[cells], windows.average_errors(errors, cells, width))
    observation_counts = (~solver.is_missing).sum(axis=-1, keepdims=True)
    margins = _FEW_OBSERVATIONS_MARGIN / np.maximum(observation_counts, 1e-9)
    excess = model / np.maximum(linear, _MIN_LINEAR_ERROR + margins)
    # A window holds too few wide bumps to show that the errors are smaller than expected.
    wide_indices = windows.missing_indices[bump_widths > 1]
    model.put(wide_indices, np.maximum(model.take(wide_indices), 1))
    return LocalErrors(model, excess)


def _compute_bump_spectrum(width: int, step_count: int) -> Float[np.ndarray, "frequencies"]:
    """Return the Fourier transform of a bump of height 1, at the frequencies of the DCT."""
    frequencies = np.pi * np.arange(step_count) / step_count
    if width == 1:
        return np.ones(step_count)
    std = width / _STDS_PER_WIDTH
    return np.sqrt(2 * np.pi) * std * np.exp(-((std * frequencies) ** 2) / 2)


class _Windows:
    """The observations on each side of each missing cell, in its own segment and variable.

    Attributes:
      missing_indices: The flat index of each missing cell.
      gap_lengths: The length of its gap, or 1 if the segment has no observation of its variable.
    """

    def __init__(self, is_missing: Bool[np.ndarray, "segments variables steps"]) -> None:
        _, variable_count, step_count = is_missing.shape
        self.missing_indices = np.flatnonzero(is_missing)
        self._observed_indices = np.flatnonzero(~is_missing)
        # The attributes below are indices into `_observed_indices`.
        series_edges = np.arange(0, is_missing.size + 1, step_count)
        series_offsets = np.searchsorted(self._observed_indices, series_edges)
        series = self.missing_indices // step_count
        self._next_observations = self.missing_indices - np.arange(len(series))
        self._series_ranges = np.array([series_offsets[series], series_offsets[series + 1]])
        first_series = series - series % variable_count
        self._segment_ranges = series_offsets[[first_series, first_series + variable_count]]

        padded_indices = np.append(self._observed_indices, 0)
        has_previous = self._next_observations > self._series_ranges[0]
        has_next = self._next_observations < self._series_ranges[1]
        since = has_previous * (self.missing_indices - padded_indices[self._next_observations - 1])
        until = has_next * (padded_indices[self._next_observations] - self.missing_indices)
        # A gap with an open end counts up to the cell, so that the padding does not lengthen it.
        self.gap_lengths = np.maximum(since + until - 1, 1)

    def average_errors(
        self, errors: Signals, cells: Int[np.ndarray, "cells"], bump_width: int
    ) -> Float[np.ndarray, "cells"]:
        """Return the mean absolute value of `errors` around the `cells` of `missing_indices`."""
        window_size = max(_MIN_WINDOW_SIZE, _WINDOW_BUMP_COUNT * bump_width)
        windows = self._next_observations[cells] + np.array([[-window_size], [window_size]])
        cumulative = np.append(0, np.cumsum(np.abs(errors.take(self._observed_indices))))

        def average_over(ranges: Int[np.ndarray, "2 cells"]) -> Float[np.ndarray, "cells"]:
            starts, ends = ranges
            means = (cumulative[ends] - cumulative[starts]) / np.maximum(ends - starts, 1)
            return np.where(starts < ends, means, 1)

        windows = windows.clip(*self._series_ranges[:, cells])
        bump_counts = np.ceil((windows[1] - windows[0]) / bump_width)
        # A variable without observations gets the mean over the segment's other variables.
        prior_means = np.where(bump_counts > 0, 1, average_over(self._segment_ranges[:, cells]))
        sums = bump_counts * average_over(windows) + _PRIOR_BUMP_COUNT * prior_means
        return sums / (bump_counts + _PRIOR_BUMP_COUNT)
