"""`Panel`, the host-side container of series data, and the array helpers that go with it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaximpute.lazy_arrays import StepTimes, flatten_samples, is_out_of_core


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    """Multivariate series of any lengths, with the rows of all subjects concatenated, in float64.

    Attributes:
      values: The data, with NaN for missing values. Any memory layout works. Fortran order is the
        fastest, because most operations process one variable at a time.
      times: The time of each row, in units of the typical step, non-decreasing within a subject.
        ``times % period`` is the position in a calendar cycle.
      offsets: Subject ``i`` has the rows ``offsets[i]:offsets[i + 1]``, and at least one.
      labels: A class index or a regression target for each subject, or NaN if it is unknown.
      periods: The lengths of the calendar cycles, in the unit of `times`, in ascending order.
      names: The subjects' names, if they share a time axis and can be identified in a later table.

    Example:
      >>> values = np.array([[1.0], [np.nan], [3.0], [7.0]])
      >>> panel = Panel(values, times=np.array([0.0, 1, 2, 0]), offsets=np.array([0, 3, 4]))
      >>> panel.lengths, panel.subject_of_row
      (array([3, 1]), array([0, 0, 0, 1]))
    """

    values: Float[np.ndarray, "rows variables"]
    times: Float[np.ndarray, "rows"]
    offsets: Int[np.ndarray, "subjects+1"]
    labels: Float[np.ndarray, "subjects"] | None = None
    periods: tuple[float, ...] = ()
    names: tuple[str, ...] | None = None

    @classmethod
    def from_samples(
        cls,
        values: Float[np.ndarray, "subjects time variables"],
        times: Float[np.ndarray, "subjects time"] | None = None,
        labels: Float[np.ndarray, "subjects"] | None = None,
    ) -> Panel:
        """Create a panel from series of equal length.

        A memory-mapped array of more than 2**24 cells is neither read nor copied: the panel is a
        view of it, and `fit_networks` streams its windows.

        Args:
          values: The data, with NaN for missing values. An array of shape (time, variables) is
            treated as one series.
          times: The time of each row, in units of the typical step. The default is 0, 1, 2, ...
          labels: A class index or a regression target for each subject, or NaN if it is unknown.

        Returns:
          A panel with one subject per sample and no calendar periods.

        Example:
          >>> panel = Panel.from_samples(np.zeros((2, 3, 5)))
          >>> panel.values.shape, panel.offsets
          ((6, 5), array([0, 3, 6]))
        """
        shape = (1, *values.shape) if values.ndim == 2 else values.shape
        subject_count, length, variable_count = shape
        offsets = np.arange(subject_count + 1) * length
        if labels is not None:
            labels = np.asarray(labels, np.float64)

        row_times: Any = StepTimes(subject_count, length)
        if times is not None:
            row_times = flatten_samples(np.broadcast_to(times, (subject_count, length)))

        if is_out_of_core(values):
            return cls(flatten_samples(values.reshape(shape)), row_times, offsets, labels)
        row_values = np.asarray(values, np.float64).reshape(-1, variable_count)
        return cls(row_values, np.array(row_times, np.float64), offsets, labels)

    @property
    def variable_count(self) -> int:
        """The number of variables."""
        return self.values.shape[1]

    @property
    def lengths(self) -> Int[np.ndarray, "subjects"]:
        """The number of rows of each subject."""
        return np.diff(self.offsets)

    @functools.cached_property
    def subject_of_row(self) -> Int[np.ndarray, "rows"]:
        """The subject index of each row."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def observed(self) -> Bool[np.ndarray, "rows variables"]:
        """The mask of the cells that are not NaN."""
        return ~np.isnan(self.values)

    @functools.cached_property
    def neighbours(
        self,
    ) -> tuple[Int[np.ndarray, "rows variables"], Int[np.ndarray, "rows variables"]]:
        """The rows of the nearest observations at or before, and at or after, each cell.

        The row is -1 if the cell's subject has no observation of the variable on that side.
        """
        row_count = len(self.values)
        rows = np.arange(row_count, dtype=np.int32)[:, None]
        # Multiplying by the mask is faster than `np.where`, which branches at every cell.
        previous_rows = (rows + 1) * self.observed - 1
        next_rows = (rows - row_count) * self.observed + row_count
        np.maximum.accumulate(previous_rows, out=previous_rows)
        np.minimum.accumulate(next_rows[::-1], out=next_rows[::-1])

        offsets = self.offsets.astype(np.int32)[:, None]
        subject_starts = offsets[:-1].repeat(self.lengths, axis=0)
        subject_ends = offsets[1:].repeat(self.lengths, axis=0)
        previous_rows[previous_rows < subject_starts] = -1
        next_rows[next_rows >= subject_ends] = -1
        return previous_rows, next_rows

    @functools.cached_property
    def observed_spans(self) -> Int[np.ndarray, "2 subjects variables"]:
        """The row of each subject's first observation, and the row after its last.

        Both are the subject's first row if it has no observation of the variable.
        """
        spans = np.empty((2, len(self.lengths), self.variable_count), np.int64)
        for variable, observed in enumerate(self.observed.T):
            observed_rows = np.flatnonzero(observed)
            boundaries = np.searchsorted(observed_rows, self.offsets)
            # The extra element keeps the indices of subjects without observations in bounds.
            padded_rows = np.append(observed_rows, -1)
            start_rows = padded_rows[boundaries[:-1]]
            end_rows = padded_rows[boundaries[1:] - 1] + 1
            has_observations = np.diff(boundaries) > 0
            spans[..., variable] = np.where(
                has_observations, (start_rows, end_rows), self.offsets[:-1]
            )
        return spans

    @functools.cached_property
    def value_range(self) -> Float[np.ndarray, "2 variables"]:
        """The minimum and maximum of each variable, or NaN if it has no observation."""
        return find_value_range(self.values)

    @property
    def subject_value_ranges(
        self,
    ) -> tuple[Float[np.ndarray, "subjects variables"], Float[np.ndarray, "subjects variables"]]:
        """The minimum and maximum of each variable within each subject, or NaN if it has none."""
        minima = np.fmin.reduceat(self.values, self.offsets[:-1])
        maxima = np.fmax.reduceat(self.values, self.offsets[:-1])
        return minima, maxima

    def find_subjects(self, rows: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Return the subject index of each of `rows`, without computing `subject_of_row`."""
        return np.searchsorted(self.offsets, rows, side="right") - 1

    def with_values(self, values: Float[np.ndarray, "rows any"]) -> Panel:
        """Return a copy of this panel with `values` replaced.

        Args:
          values: One row for each row of this panel, with any number of variables.

        Returns:
          A panel with the same times, subjects and labels.

        Example:
          >>> panel = Panel.from_samples(np.arange(6).reshape(2, 3, 1))
          >>> panel.with_values(2 * panel.values).values.ravel()
          array([ 0.,  2.,  4.,  6.,  8., 10.])
        """
        panel = Panel(values, self.times, self.offsets, self.labels, self.periods, self.names)
        # Sharing the cached property avoids recomputing it for each column or copy.
        vars(panel)["subject_of_row"] = self.subject_of_row
        return panel

    def hide(self, hidden: Bool[np.ndarray, "rows variables"]) -> Panel:
        """Return a copy of this panel in which the `hidden` cells are missing.

        Args:
          hidden: The mask of the cells to hide, for example from `jaximpute.masks`.

        Returns:
          A panel with NaN in those cells.

        Example:
          >>> panel = Panel.from_samples(np.arange(6).reshape(2, 3, 1))
          >>> panel.hide(panel.values == 4).values.ravel()
          array([ 0.,  1.,  2.,  3., nan,  5.])
        """
        return self.with_values(np.where(hidden, np.nan, self.values))

    def spans(self, starts: Int[np.ndarray, "spans"], lengths: Int[np.ndarray, "spans"]) -> Panel:
        """Return a panel that has one subject for each span of consecutive rows.

        Args:
          starts: The first row of each span.
          lengths: The number of rows in each span.

        Returns:
          A panel in which each span has the label of the subject that contains its first row.

        Example:
          >>> panel = Panel.from_samples(np.arange(6).reshape(2, 3, 1))
          >>> panel.spans(np.array([1, 3]), np.array([2, 1])).values.ravel()
          array([1., 2., 3.])
        """
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        rows = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        values = np.asarray(self.values[rows], np.float64)
        times = np.asarray(self.times[rows], np.float64)
        labels = None if self.labels is None else self.labels[self.find_subjects(starts)]
        return Panel(values, times, offsets, labels, self.periods)

    def take(self, subjects: Int[np.ndarray, "selected"] | Sequence[int]) -> Panel:
        """Select subjects by index.

        Args:
          subjects: The subject indices, in output order. They may repeat.

        Returns:
          A panel of those subjects.

        Example:
          >>> panel = Panel.from_samples(np.arange(6).reshape(2, 3, 1))
          >>> panel.take([1]).values.ravel()
          array([3., 4., 5.])
        """
        indices = np.asarray(subjects)
        return self.spans(self.offsets[indices], self.lengths[indices])

    def rows_at(self, shift: float) -> Int[np.ndarray, "rows"]:
        """Find, for each row, the row of the same subject at ``time + shift``.

        Args:
          shift: The time difference, in the unit of `times`. A negative value looks backwards.

        Returns:
          The index of the row whose time matches to within half a step, or -1 if there is none.

        Example:
          >>> panel = Panel.from_samples(np.arange(6).reshape(2, 3, 1))
          >>> panel.rows_at(1)
          array([ 1,  2, -1,  4,  5, -1])
        """
        elapsed = self.times - self.times[self.offsets[self.subject_of_row]]
        # All subjects share one sorted axis, separated by more than `shift`, so that a single
        # search cannot match a row of another subject.
        padded_durations = elapsed[self.offsets[1:] - 1] + abs(shift) + 1
        subject_origins = np.cumsum(padded_durations) - padded_durations
        positions = elapsed + subject_origins[self.subject_of_row]

        candidate_rows = np.searchsorted(positions, positions + shift - 0.5, side="right")
        candidate_rows = np.minimum(candidate_rows, len(positions) - 1)
        is_match = np.abs(positions[candidate_rows] - positions - shift) < 0.5
        return np.where(is_match, candidate_rows, -1)

    def changes(self) -> Float[np.ndarray, "rows variables"]:
        """Compute the absolute difference of each observation from its subject's previous one.

        Returns:
          The differences, with NaN at missing cells and at each subject's first observation.

        Example:
          >>> Panel.from_samples(np.array([[[5], [np.nan], [2], [3]]])).changes().ravel()
          array([nan, nan,  3.,  1.])
        """
        changes = np.full_like(self.values, np.nan, np.float64)
        for variable in range(self.variable_count):
            rows, differences = self.compute_variable_changes(variable)
            changes[:, variable][rows] = differences
        return changes

    def compute_variable_changes(
        self, variable: int
    ) -> tuple[Int[np.ndarray, "changes"], Float[np.ndarray, "changes"]]:
        """Compute `changes` for one variable, in sparse form.

        Args:
          variable: The index of the variable.

        Returns:
          The rows of the observations that are not their subject's first, and the absolute
          difference of each from the previous observation.

        Example:
          >>> panel = Panel.from_samples(np.array([[[5], [np.nan], [2], [3]]]))
          >>> panel.compute_variable_changes(0)
          (array([2, 3]), array([3., 1.]))
        """
        rows = np.flatnonzero(self.observed[:, variable])
        has_predecessor = np.ones(len(rows) + 1, bool)
        has_predecessor[np.searchsorted(rows, self.offsets)] = False
        differences = np.abs(np.diff(self.values[:, variable][rows]))
        return rows[has_predecessor[:-1]], differences[has_predecessor[1:-1]]

    def subject_sums(
        self, cells: Shaped[np.ndarray, "rows variables"]
    ) -> Float[np.ndarray, "subjects variables"]:
        """Sum `cells` over the rows of each subject.

        Args:
          cells: A numeric or boolean array with one row for each row of this panel.

        Returns:
          The sums, in float64.

        Example:
          >>> panel = Panel.from_samples(np.arange(6).reshape(2, 3, 1))
          >>> panel.subject_sums(panel.values).ravel()
          array([ 3., 12.])
        """
        # `reduceat` casts its whole input first, so a mask is summed in a narrower type.
        dtype = np.int32 if cells.dtype == bool else np.float64
        return np.add.reduceat(cells, self.offsets[:-1], dtype=dtype).astype(np.float64, copy=False)


def find_true_cells(
    mask: Bool[np.ndarray, "rows columns"],
) -> tuple[Int[np.ndarray, "cells"], Int[np.ndarray, "cells"]]:
    """Return the same indices as ``np.nonzero(mask)``, several times faster.

    Args:
      mask: A two-dimensional boolean array.

    Returns:
      The row and column indices of the True cells, in row-major order.

    Example:
      >>> find_true_cells(np.array([[False, True], [True, False]]))
      (array([0, 1]), array([1, 0]))
    """
    column_count = mask.shape[1]
    flat_indices = np.flatnonzero(mask)
    # NumPy vectorises floor division, but not `np.divmod`.
    rows = flat_indices // column_count
    return rows, flat_indices - rows * column_count


def find_value_range(
    values: Float[np.ndarray, "rows *variables"],
) -> Float[np.ndarray, "2 *variables"]:
    """Return the minimum and maximum along the first axis, ignoring NaN.

    Args:
      values: The data, with NaN for missing values.

    Returns:
      The minima and the maxima, stacked. Both are NaN for a variable without an observation.

    Example:
      >>> find_value_range(np.array([3.0, np.nan, 1.0]))
      array([1., 3.])
    """
    minima = np.fmin.reduce(values, initial=np.nan)
    maxima = np.fmax.reduce(values, initial=np.nan)
    return np.array([minima, maxima])


def compute_sorted_median(sorted_values: Float[np.ndarray, "values"]) -> float:
    """Return the median of a sorted array. `np.sort` followed by this is faster than `np.median`.

    Args:
      sorted_values: At least one number, in ascending order.

    Returns:
      The middle element, or the mean of the two middle elements.

    Example:
      >>> compute_sorted_median(np.array([1.0, 2.0, 4.0, 9.0]))
      3.0
    """
    count = len(sorted_values)
    return float(sorted_values[(count - 1) // 2 : count // 2 + 1].mean())


def compute_mean_and_std(
    values: Float[np.ndarray, "rows variables"],
) -> tuple[Float[np.ndarray, "variables"], Float[np.ndarray, "variables"]]:
    """Compute the mean and standard deviation of each variable, for standardisation.

    Args:
      values: The data, with NaN for missing values.

    Returns:
      The means, with 0 for a variable without an observation, and the standard deviations, with 1
      for a constant variable.

    Example:
      >>> compute_mean_and_std(np.array([[1, 5], [np.nan, 5], [5, 5]]))
      (array([3., 5.]), array([2., 1.]))
    """
    observed_counts = np.maximum((~np.isnan(values)).sum(axis=0), 1)
    mean = np.nansum(values, axis=0) / observed_counts
    std = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / observed_counts)
    return mean, np.where(std > 0, std, 1.0)
