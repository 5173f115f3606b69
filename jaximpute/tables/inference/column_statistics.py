"""The statistics of one column from which its role and kind are inferred."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.panel import Panel


class ColumnStatistics:
    """A column's observed `rows` and `values`, and the pairs that are consecutive in a subject."""

    def __init__(self, column: Panel) -> None:
        self._column = column
        self.rows = np.flatnonzero(column.observed[:, 0])
        self.values = column.values[:, 0][self.rows]

    @functools.cached_property
    def subjects(self) -> Int[np.ndarray, "observations"]:
        """The subject of each observation."""
        return self._column.subject_of_row[self.rows]

    @property
    def times(self) -> Float[np.ndarray, "observations"]:
        """The time of each observation."""
        return self._column.times[self.rows]

    @functools.cached_property
    def has_next(self) -> Bool[np.ndarray, "observations-1"]:
        """Whether the next observation has the same subject."""
        return self.subjects[1:] == self.subjects[:-1]

    @property
    def before(self) -> Float[np.ndarray, "pairs"]:
        """The first value of each pair."""
        return self.values[:-1][self.has_next]

    @property
    def after(self) -> Float[np.ndarray, "pairs"]:
        """The second value of each pair."""
        return self.values[1:][self.has_next]

    @functools.cached_property
    def changes(self) -> Float[np.ndarray, "pairs"]:
        """The difference within each pair."""
        return np.diff(self.values)[self.has_next]

    @functools.cached_property
    def value_counts(self) -> tuple[Float[np.ndarray, "levels"], Int[np.ndarray, "levels"]]:
        """The sorted distinct values, and how often each occurs."""
        return np.unique(self.values, return_counts=True)

    @property
    def levels(self) -> Float[np.ndarray, "levels"]:
        """The sorted distinct values."""
        return self.value_counts[0]

    @property
    def is_integer(self) -> bool:
        """Whether every value is an integer."""
        return bool((self.levels == np.rint(self.levels)).all())
