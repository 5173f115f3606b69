"""Pooling of information across subjects.

A pooling transforms a panel so that the other subjects' observations appear as extra variables. Any
method can then use them, without knowing about subjects.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError
from jaximpute.panel import Panel

# Consecutive times that differ by at most this many steps are one timestamp.
_TIME_TOLERANCE = 0.25
_MAX_POOLED_VARIABLES = 2000
# Pooling needs at least this many rows per timestamp on average.
_MIN_ROWS_PER_TIMESTAMP = 1.5
# Pooling is evaluated only if the subjects' changes agree in sign with this z-score.
_MIN_CO_MOVEMENT_Z_SCORE = 3.0
# `SubjectsAsColumns` may multiply the number of cells by at most this.
_MAX_GROWTH_FACTOR = 3
# With fewer distinct rows per variable, the mixing matrix of a rotated model is nearly singular.
MIN_ROWS_PER_ROTATED_VARIABLE = 4


class PooledPanel(NamedTuple):
    """The output of a pooling, with the map from the original cells to its own.

    Attributes:
      rows: For each original row, its row in `panel`.
      column_offsets: For each original row, the column of its first variable in `panel`.
    """

    panel: Panel
    rows: Int[np.ndarray, "rows"]
    column_offsets: Int[np.ndarray, "rows"]

    def locate_cells(
        self, rows: Int[np.ndarray, "cells"], variables: Int[np.ndarray, "cells"]
    ) -> tuple[Bool[np.ndarray, "pooled_rows pooled_variables"], Int[np.ndarray, "cells"]]:
        """Return a mask of some original cells in `panel`, and their row-major indices in it."""
        columns = self.column_offsets[rows] + variables
        flat_indices = self.rows[rows] * self.panel.variable_count + columns
        mask = np.zeros(self.panel.values.shape, bool)
        mask.flat[flat_indices] = True
        _, indices = np.unique(flat_indices, return_inverse=True)
        return mask, indices


class SubjectsAsColumns(NamedTuple):
    """One series, with a column for each variable of each fitted subject. It suits stations.

    Attributes:
      names: The ids of the fitted subjects, in column order.
    """

    names: tuple[str, ...]

    @classmethod
    def fit(cls, panel: Panel) -> SubjectsAsColumns:
        """Record the subjects of `panel`, which must have names."""
        assert panel.names
        return cls(panel.names)

    @property
    def has_subject_columns(self) -> bool:
        """True: every subject's rows at a time are needed to fill any one of them."""
        return True

    def count_variables(self, variable_count: int) -> int:
        """Return the number of output variables for `variable_count` input variables."""
        return len(self.names) * variable_count

    def find_supported_subjects(self, panel: Panel) -> Bool[np.ndarray, "subjects"]:
        """Return a mask of the subjects of `panel` that were fitted."""
        return self._get_subject_indices(panel) >= 0

    def find_underdetermined_subjects(self, panel: Panel) -> Bool[np.ndarray, "subjects"]:
        """Return an all-False mask, because each row of the pivot is a sample of its own."""
        return np.zeros(len(panel.lengths), bool)

    def check_warm_start(self, panel: Panel) -> None:
        """Raise `DataError` unless `panel` has exactly the fitted subjects."""
        if set(self.names) != set(panel.names or ()):
            raise DataError(
                f"warm_start needs the {len(self.names)} subjects that were fitted, and no others: "
                "they were pooled, so each is an input of the network. A model that was first "
                "fitted with independent=True accepts any subjects."
            )

    def apply(self, panel: Panel) -> PooledPanel:
        """Pivot `panel` to one row per timestamp. Subjects that were not fitted are dropped."""
        timestamps, time_indices = _merge_times(panel.times)
        subject_indices = self._get_subject_indices(panel)[panel.subject_of_row]
        is_fitted = subject_indices >= 0
        row_count = len(timestamps)
        values = np.full((row_count, len(self.names), panel.variable_count), np.nan)
        values[time_indices[is_fitted], subject_indices[is_fitted]] = panel.values[is_fitted]
        offsets = np.array([0, row_count])
        pivoted = Panel(values.reshape(row_count, -1), timestamps, offsets, periods=panel.periods)
        return PooledPanel(pivoted, time_indices, subject_indices * panel.variable_count)

    def _get_subject_indices(self, panel: Panel) -> Int[np.ndarray, "subjects"]:
        """Return each subject's index in `names`, or -1 if it was not fitted."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        names = panel.names or [""] * len(panel.lengths)
        return np.array([index_by_name.get(name, -1) for name in names])


class SharedTrend(NamedTuple):
    """Adds the subjects' common trend as a covariate of each variable. It suits short subjects.

    The trend is the cumulative sum of the mean changes. A mean of the values would jump wherever a
    subject has a gap. The changes at the fitted times are saved, so a subject's fills do not depend
    on the other subjects in its table. At other times, they are computed from that table.

    Attributes:
      times: The fitted timestamps.
      mean_changes: The mean change from the previous timestamp to each of `times`.
    """

    times: Float[np.ndarray, "timestamps"]
    mean_changes: Float[np.ndarray, "timestamps variables"]

    @classmethod
    def fit(cls, panel: Panel) -> SharedTrend:
        """Compute the mean changes of `panel`."""
        timestamps, time_indices = _merge_times(panel.times)
        return cls(timestamps, _compute_mean_changes(panel, time_indices))

    @property
    def has_subject_columns(self) -> bool:
        """False: each subject remains a series of its own."""
        return False

    def count_variables(self, variable_count: int) -> int:
        """Return the number of output variables for `variable_count` input variables."""
        return 2 * variable_count

    def find_supported_subjects(self, panel: Panel) -> Bool[np.ndarray, "subjects"]:
        """Return a mask of all subjects of `panel`."""
        return np.ones(len(panel.lengths), bool)

    def find_underdetermined_subjects(self, panel: Panel) -> Bool[np.ndarray, "subjects"]:
        """Return a mask of the subjects in which the trend's fitted linear relations may not hold.

        All subjects share the trend, so its sample size is the number of timestamps. With few of
        them its covariance is nearly singular by chance, which is harmless only at those times.
        """
        if len(self.times) >= MIN_ROWS_PER_ROTATED_VARIABLE * panel.variable_count:
            return np.zeros(len(panel.lengths), bool)
        starts_earlier = panel.times[panel.offsets[:-1]] < self.times[0] - _TIME_TOLERANCE
        ends_later = panel.times[panel.offsets[1:] - 1] > self.times[-1] + _TIME_TOLERANCE
        return starts_earlier | ends_later

    def check_warm_start(self, panel: Panel) -> None:
        """Accept any `panel`, because the trend does not depend on the subjects' ids."""

    def apply(self, panel: Panel) -> PooledPanel:
        """Append the trend, centred within each subject, to the variables of `panel`."""
        timestamps, all_indices = _merge_times(np.append(self.times, panel.times))
        fitted_indices, time_indices = np.split(all_indices, [len(self.times)])
        changes = np.zeros((len(timestamps), panel.variable_count))
        if not np.isin(time_indices, fitted_indices).all():
            changes[: time_indices.max() + 1] = _compute_mean_changes(panel, time_indices)
        # Within the fitted range of times, only the saved changes apply.
        is_after_start = timestamps > self.times[0] + _TIME_TOLERANCE
        changes[is_after_start & (timestamps <= self.times[-1])] = 0
        changes[fitted_indices[1:]] = self.mean_changes[1:]

        trend = np.cumsum(changes, axis=0)[time_indices]
        subject_means = panel.subject_sums(trend) / panel.lengths[:, None]
        trend -= subject_means[panel.subject_of_row]
        rows = np.arange(len(trend))
        extended = panel.with_values(np.hstack([panel.values, trend]))
        return PooledPanel(extended, rows, np.zeros_like(rows))


Pooling = SubjectsAsColumns | SharedTrend


def list_pooling_types(panel: Panel) -> list[type[Pooling]]:
    """Return the poolings that are worth evaluating on `panel`, with the weaker one first."""
    subject_count = len(panel.lengths)
    if subject_count < 2:
        return []
    timestamps, time_indices = _merge_times(panel.times)
    time_count = len(timestamps)
    row_count = len(panel.times)
    has_distinct_times = time_count >= panel.lengths.max() / 2
    has_shared_times = time_count <= row_count / _MIN_ROWS_PER_TIMESTAMP
    if not (has_distinct_times and has_shared_times and _has_co_movement(panel, time_indices)):
        return []

    pooling_types: list[type[Pooling]] = []
    if subject_count > 2 and 2 * panel.variable_count <= _MAX_POOLED_VARIABLES:
        pooling_types.append(SharedTrend)
    is_dense = subject_count * time_count <= _MAX_GROWTH_FACTOR * row_count
    is_narrow = subject_count * panel.variable_count <= _MAX_POOLED_VARIABLES
    # With fewer timestamps than subjects, their correlations cannot be estimated.
    if panel.names and is_dense and is_narrow and time_count > subject_count:
        pooling_types.append(SubjectsAsColumns)
    return pooling_types


def _has_co_movement(panel: Panel, time_indices: Int[np.ndarray, "rows"]) -> bool:
    """Return whether simultaneous changes of some variable agree in sign more than by chance."""
    signs = np.nan_to_num(np.sign(np.diff(panel.values, axis=0)))
    signs[np.diff(panel.subject_of_row) != 0] = 0
    for variable_signs in signs.T:
        sums = np.bincount(time_indices[1:], variable_signs)
        counts = np.bincount(time_indices[1:], variable_signs**2)
        # The sum of the products of signs over all pairs of subjects, and its null deviation.
        agreement = (sums**2 - counts).sum()
        null_std = np.sqrt(2 * (counts * (counts - 1)).sum())
        if agreement > _MIN_CO_MOVEMENT_Z_SCORE * null_std:
            return True
    return False


def _merge_times(
    times: Float[np.ndarray, "rows"],
) -> tuple[Float[np.ndarray, "timestamps"], Int[np.ndarray, "rows"]]:
    """Return the sorted timestamps, distinct within `_TIME_TOLERANCE`, and each row's index."""
    unique_times, inverse = np.unique(times, return_inverse=True)
    is_new_timestamp = np.diff(unique_times, prepend=-np.inf) > _TIME_TOLERANCE
    timestamp_indices = np.cumsum(is_new_timestamp) - 1
    return unique_times[is_new_timestamp], timestamp_indices[inverse]


def _compute_mean_changes(
    panel: Panel, time_indices: Int[np.ndarray, "rows"]
) -> Float[np.ndarray, "timestamps variables"]:
    """Return the weighted mean over subjects of the change into each timestamp.

    A change across a gap is spread evenly over it, with a weight that falls steeply with its span.
    """
    previous_rows, next_rows = panel.neighbours
    time_count = int(time_indices.max()) + 1
    mean_changes = np.zeros((time_count, panel.variable_count))
    non_first_rows = np.flatnonzero(np.diff(panel.subject_of_row) == 0) + 1
    for variable in range(panel.variable_count):
        start_rows = previous_rows[non_first_rows - 1, variable]
        end_rows = next_rows[non_first_rows, variable]
        is_bracketed = (start_rows >= 0) & (end_rows >= 0)
        start_rows = start_rows[is_bracketed]
        end_rows = end_rows[is_bracketed]
        change_times = time_indices[non_first_rows[is_bracketed]]

        spans = np.maximum(time_indices[end_rows] - time_indices[start_rows], 1.0)
        slopes = (panel.values[end_rows, variable] - panel.values[start_rows, variable]) / spans
        weights = spans**-4
        weight_sums = np.bincount(change_times, weights, time_count)
        slope_sums = np.bincount(change_times, slopes * weights, time_count)
        mean_changes[:, variable] = slope_sums / np.where(weight_sums > 0, weight_sums, 1)
    return mean_changes
