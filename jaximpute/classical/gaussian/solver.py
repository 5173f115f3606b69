"""The conditional distribution of the missing cells, by preconditioned conjugate gradients.

With the precision matrix `Q`, the conditional mean of the missing cells `m` given the observed
cells `o` solves ``Q_mm x_m = -Q_mo x_o``.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.classical.gaussian.operator import Operator
from jaximpute.classical.gaussian.preconditioner import Preconditioner

# Convergence tolerances, as fractions of a cell's conditional standard deviation.
FILL_TOLERANCE = 0.01
DRAW_TOLERANCE = 0.05
_STD_TOLERANCE = 0.15
_MAX_ITERATIONS = 300
# `estimate_std` solves for about this many cells at a time, to bound its memory.
_MAX_CHUNK_CELLS = 2**18

BatchSignals = Float[np.ndarray, "count segments variables steps"]
MissingValues = Float[np.ndarray, "count cells"]


class Solver:
    """The linear systems of a batch of segments.

    Each segment has its own step sizes and stopping test, so no segment affects another's result.
    """

    def __init__(
        self, operator: Operator, is_missing: Bool[np.ndarray, "segments variables steps"]
    ) -> None:
        self.operator = operator
        self.is_missing = is_missing
        self._preconditioner = Preconditioner(operator, is_missing)
        segment, variable, step = self._preconditioner.cell_indices
        _, variable_count, step_count = is_missing.shape
        self._flat_indices = (segment * variable_count + variable) * step_count + step
        # No count is 0, because the padding is missing.
        self._cell_counts = np.bincount(segment)
        self._segment_starts = np.cumsum(self._cell_counts) - self._cell_counts

    def complete(self, signals: BatchSignals, tolerance: float) -> BatchSignals:
        """Replace the missing cells of `signals` by their conditional mean, in place.

        Args:
          signals: A contiguous array, with the initial iterate in the missing cells.
          tolerance: The approximate error at which to stop, in conditional standard deviations.

        Returns:
          `signals`.
        """
        flat_signals = signals.reshape(len(signals), -1)
        dense_direction = np.zeros(signals.shape)
        solution = flat_signals[:, self._flat_indices]
        residual = -self._apply_precision(signals)
        direction = self._preconditioner.solve(residual)
        squared_norm = self._dot_per_segment(residual, direction)
        for _ in range(_MAX_ITERATIONS):
            is_active = squared_norm > tolerance**2 * self._cell_counts
            if not is_active.any():
                break
            dense_direction.reshape(flat_signals.shape)[:, self._flat_indices] = direction
            product = self._apply_precision(dense_direction)
            curvature = self._dot_per_segment(direction, product)
            step_size = self._divide_per_segment(squared_norm, curvature, is_active)
            solution += step_size * direction
            residual -= step_size * product

            preconditioned = self._preconditioner.solve(residual)
            previous_squared_norm = squared_norm
            squared_norm = self._dot_per_segment(residual, preconditioned)
            momentum = self._divide_per_segment(squared_norm, previous_squared_norm, is_active)
            direction = preconditioned + momentum * direction
        flat_signals[:, self._flat_indices] = solution
        return signals

    def sample_errors(
        self, noise: Float[np.ndarray, "count #segments variables steps"], tolerance: float
    ) -> BatchSignals:
        """Transform standard normal `noise` to joint samples of the conditional mean's error.

        Each sample is a draw from the prior minus its own conditional mean (Matheron's rule).
        """
        draws = self.operator.colour_noise(noise)
        draws = np.broadcast_to(draws, (len(noise), *self.is_missing.shape))
        return (draws - self.complete(draws.copy(), tolerance)) * self.is_missing

    def estimate_std(self, draw_count: int) -> Float[np.ndarray, "1 segments variables steps"]:
        """Estimate each cell's conditional standard deviation from `draw_count` samples.

        A cell's variance given all other cells is known analytically, so the samples estimate only
        the variance that the other missing cells add (Rao-Blackwellisation).
        """
        precision = self.operator.compute_precision_diagonal().mean(axis=1, keepdims=True)
        # All segments get the same noise, so a subject's result is independent of the others.
        rng = np.random.default_rng(0)
        segment_shape = self.is_missing.shape[1:]
        chunk_size = int(np.clip(_MAX_CHUNK_CELLS // self.is_missing.size, 1, draw_count))
        sum_of_squares = np.zeros(self.is_missing.shape)
        for start in range(0, draw_count, chunk_size):
            noise = rng.standard_normal((min(chunk_size, draw_count - start), 1, *segment_shape))
            errors = self.sample_errors(noise, _STD_TOLERANCE)
            conditional_means = errors - self.operator.apply_precision(errors) / precision
            sum_of_squares += (conditional_means**2).sum(axis=0)
        return np.sqrt(1 / precision + self.is_missing * sum_of_squares / draw_count)[None]

    def _apply_precision(self, signals: BatchSignals) -> MissingValues:
        """Return the product of the precision matrix and `signals`, at the missing cells."""
        product = self.operator.apply_precision(signals)
        return product.reshape(len(product), -1).take(self._flat_indices, axis=1)

    def _dot_per_segment(
        self, left: MissingValues, right: MissingValues
    ) -> Float[np.ndarray, "count segments"]:
        return np.add.reduceat(left * right, self._segment_starts, axis=1)

    def _divide_per_segment(
        self,
        numerator: Float[np.ndarray, "count segments"],
        denominator: Float[np.ndarray, "count segments"],
        is_active: Bool[np.ndarray, "count segments"],
    ) -> Float[np.ndarray, "count #cells"]:
        """Return each active segment's ratio, and 0 for the others, broadcastable to the cells."""
        ratio = np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=is_active)
        if len(self._cell_counts) == 1:
            return ratio
        return ratio.repeat(self._cell_counts, axis=1)
