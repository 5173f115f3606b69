"""Sparse curves as NumPy arrays: a few observations per subject, at times from 0 to 1."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.curves.interpolation import interpolate_curves
from jaximpute.registry import FittedMethod

# Per subject. Beyond this count, consecutive observations are averaged.
MAX_OBSERVATIONS = 128
# Per subject. Up to this count, Gaussian conditioning is cheap despite its cubic cost.
MAX_SPARSE_OBSERVATIONS = 32


class Curves(NamedTuple):
    """Each subject's observations in time order, padded on the right with zeros.

    Attributes:
      times: From 0 to 1.
      values: The observed values.
      present: False in the padding.
      covariates: The subjects' standardised covariates, if there are any.
    """

    times: Float[np.ndarray, "subjects observations"]
    values: Float[np.ndarray, "subjects observations"]
    present: Bool[np.ndarray, "subjects observations"]
    covariates: Float[np.ndarray, "subjects covariates"] | None = None

    @classmethod
    def from_points(
        cls,
        subject: Int[np.ndarray, "points"],
        times: Float[np.ndarray, "points"],
        values: Float[np.ndarray, "points"],
        subject_count: int,
        max_observations: int = MAX_OBSERVATIONS,
    ) -> Curves:
        """Group observations by subject.

        Args:
          subject: Each observation's subject index.
          times: Each observation's time, in any order.
          values: Each observation's value.
          subject_count: The number of subjects, including those without observations.
          max_observations: For a subject with more, consecutive observations are averaged.

        Returns:
          One row per subject, without covariates.
        """
        order = np.lexsort((values, times, subject))
        subject = subject[order]
        counts = np.bincount(subject, minlength=subject_count)
        start_indices = np.cumsum(counts) - counts
        ranks = np.arange(len(subject)) - start_indices[subject]
        width = int(np.clip(counts.max(), 1, max_observations))
        columns = ranks * np.minimum(counts, width)[subject] // counts[subject]

        shape = (subject_count, width)
        mean_times, present = _average_by_cell(times[order], subject, columns, shape)
        mean_values, _ = _average_by_cell(values[order], subject, columns, shape)
        return cls(mean_times, mean_values, present)

    def take(self, subjects: np.ndarray | slice) -> Curves:
        """Return the rows that `subjects` selects: indices, a boolean mask or a slice."""
        return Curves._make(None if field is None else field[subjects] for field in self)

    def bin_to_grid(self, grid_size: int) -> Float[np.ndarray, "subjects grid"]:
        """Return the mean of the observations nearest to each grid point, or NaN if none is."""
        subject = np.nonzero(self.present)[0]
        columns = np.rint(self.times[self.present] * (grid_size - 1)).astype(int)
        shape = (len(self.times), grid_size)
        means, is_observed = _average_by_cell(self.values[self.present], subject, columns, shape)
        return np.where(is_observed, means, np.nan)


class CurveEstimate(NamedTuple):
    """A method's prediction on a uniform grid from 0 to 1.

    Attributes:
      curves: The predicted curves.
      spread: The uncalibrated scale of a new observation's error around them.
    """

    curves: Float[np.ndarray, "subjects grid"]
    spread: Float[np.ndarray, "subjects grid"]

    @classmethod
    def without_spread(cls, curves: Float[np.ndarray, "subjects grid"]) -> CurveEstimate:
        """Create an estimate with a constant spread, for a method that predicts none."""
        return cls(curves, np.ones_like(curves))


CurveModel = FittedMethod[[Curves], CurveEstimate]


class HeldOutPoints(NamedTuple):
    """Leave-one-out examples: each is one observation, and the rest of its subject's curve.

    Attributes:
      context: For each held-out observation, its subject's other observations.
      subject: Each one's row in the original curves.
      times: Each one's time.
      values: Each one's value.
    """

    context: Curves
    subject: Int[np.ndarray, "points"]
    times: Float[np.ndarray, "points 1"]
    values: Float[np.ndarray, "points"]

    @classmethod
    def from_curves(cls, curves: Curves, max_count: int = 6000) -> HeldOutPoints:
        """Hold out a random sample of the observations, one at a time.

        Args:
          curves: The curves to sample from. The sample is the same on every call.
          max_count: The sample size for sparse curves. Dense curves cost more to predict, so the
            size falls with the square of their number of observations.

        Returns:
          The leave-one-out examples.
        """
        cells = np.argwhere(curves.present)
        observation_counts = curves.present.sum(1)[cells[:, 0]]
        relative_cost = np.mean((observation_counts / MAX_SPARSE_OBSERVATIONS) ** 2)
        count = round(max_count / max(1, relative_cost))
        sample_indices = np.random.default_rng(0).permutation(len(cells))[:count]
        subject, held_out_columns = cells[sample_indices].T

        # The columns after the held-out one shift left, and a column of padding is appended.
        columns = np.arange(curves.times.shape[1])
        context_columns = np.where(columns < held_out_columns[:, None], columns, columns + 1)

        def gather_context(array: np.ndarray) -> np.ndarray:
            return np.pad(array, ((0, 0), (0, 1)))[subject[:, None], context_columns]

        context = Curves(
            times=gather_context(curves.times),
            values=gather_context(curves.values),
            present=gather_context(curves.present),
            covariates=curves.take(subject).covariates,
        )
        times = curves.times[subject, held_out_columns, None]
        values = curves.values[subject, held_out_columns]
        return cls(context, subject, times, values)

    def interpolate(self, curves: Float[np.ndarray, "points grid"]) -> Float[np.ndarray, "points"]:
        """Return the value of each example's curve at its held-out time."""
        return interpolate_curves(curves, self.times)[:, 0]

    def compute_squared_errors(
        self, curves: Float[np.ndarray, "points grid"]
    ) -> Float[np.ndarray, "points"]:
        """Return the squared errors of `curves`, which were predicted from `context`."""
        return (self.interpolate(curves) - self.values) ** 2

    def compute_mse(self, curves: Float[np.ndarray, "points grid"]) -> float:
        """Return the mean squared error of `curves`, which were predicted from `context`."""
        return float(np.mean(self.compute_squared_errors(curves)))

    def select_best_model[Model: CurveModel](self, models: Iterable[Model]) -> Model:
        """Return the first of the `models` with the lowest mean squared error."""
        return min(models, key=lambda model: self.compute_mse(model.estimate(self.context).curves))


class CurveProblem(NamedTuple):
    """The data that a curve method is designed for and fitted to.

    Attributes:
      train: Standardised curves to fit the parameters to.
      validation: Standardised curves for tuning and early stopping.
      grid: The number of points in the output grid.
      seed: For a classical method that is stochastic.
    """

    train: Curves
    validation: Curves
    grid: int
    seed: int = 0

    @property
    def held_out_points(self) -> HeldOutPoints:
        """The leave-one-out examples of the validation curves."""
        return HeldOutPoints.from_curves(self.validation)

    @property
    def all_curves(self) -> Curves:
        """The training curves, followed by the validation curves."""
        pairs: Iterable[tuple] = zip(self.train, self.validation, strict=True)
        return Curves._make(None if pair[0] is None else np.concatenate(pair) for pair in pairs)


def _average_by_cell(
    values: Float[np.ndarray, "points"],
    rows: Int[np.ndarray, "points"],
    columns: Int[np.ndarray, "points"],
    shape: tuple[int, int],
) -> tuple[Float[np.ndarray, "rows columns"], Bool[np.ndarray, "rows columns"]]:
    """Return the mean of the `values` in each cell (0 if none), and a mask of non-empty cells."""
    row_count, column_count = shape
    flat_indices = rows * column_count + columns
    sums = np.bincount(flat_indices, values, row_count * column_count).reshape(shape)
    counts = np.bincount(flat_indices, minlength=row_count * column_count).reshape(shape)
    return sums / np.maximum(counts, 1), counts > 0
