"""Sorts the rows of a wide table by subject and time, which gives the rows of its panel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError
from jaximpute.tables.grid import Grid
from jaximpute.tables.parsing.text import describe_cells, is_blank
from jaximpute.tables.time_axis import TimeAxis, is_descending


class RowIndex(NamedTuple):
    """The mapping between the rows of a wide table and those of its panel.

    Attributes:
      panel_row: For each table row, its panel row, or -1 if it has no time or no id.
      table_row: For each panel row, its table row or, if it `is_added`, that of the previous row.
      subject: The index of each panel row in `subjects`, which holds the sorted ids.
    """

    panel_row: Int[np.ndarray, "table_rows"]
    table_row: Int[np.ndarray, "rows"]
    is_added: Bool[np.ndarray, "rows"]
    subject: Int[np.ndarray, "rows"]
    time_axis: TimeAxis
    subjects: pd.Index

    @property
    def offsets(self) -> Int[np.ndarray, "subjects+1"]:
        """The first row of each subject, and the number of rows."""
        return np.searchsorted(self.subject, np.arange(len(self.subjects) + 1))

    @property
    def has_next(self) -> Bool[np.ndarray, "rows"]:
        """Whether the next row has the same subject."""
        return np.append(self.subject[1:] == self.subject[:-1], False)

    @property
    def intervals(self) -> Float[np.ndarray, "steps"]:
        """The intervals between consecutive rows of the same subject."""
        return np.diff(self.time_axis.times)[self.has_next[:-1]]

    @property
    def selector(self) -> Int[np.ndarray, "table_rows"] | slice:
        """`panel_row`, as a slice if it is the identity, since slicing copies nothing."""
        row_count = len(self.table_row)
        is_identity = np.array_equal(self.panel_row, np.arange(row_count))
        return slice(row_count) if is_identity else self.panel_row

    @property
    def is_newest_first(self) -> bool:
        """Whether the table lists each subject's rows in descending order of time."""
        return is_descending(self.subject, self.table_row.astype(float))

    def get_order_of_appearance(self) -> Int[np.ndarray, "subjects"]:
        """Return the subjects' indices in the order of their first table rows."""
        return pd.unique(self.subject[self.panel_row[self.panel_row >= 0]])

    def insert_rows(self, grid: Grid, counts: Int[np.ndarray, "rows"]) -> RowIndex:
        """Return the index with `counts` added rows after each row, at the times of `grid`."""
        parents = np.repeat(np.arange(len(counts)), counts + 1)
        new_rows = np.cumsum(counts + 1) - (counts + 1)
        ranks = np.arange(len(parents)) - new_rows[parents]
        return RowIndex(
            panel_row=np.where(self.panel_row >= 0, new_rows[self.panel_row], -1),
            table_row=self.table_row[parents],
            is_added=ranks > 0,
            subject=self.subject[parents],
            time_axis=grid.insert_times(self.time_axis, parents, ranks),
            subjects=self.subjects,
        )


def build_row_index(
    ids: Sequence[pd.Series], time_axis: TimeAxis | None, has_observation: Bool[np.ndarray, "rows"]
) -> RowIndex:
    """Sort rows by `ids` and time. Without a `time_axis`, a subject's rows are one step apart.

    Raises:
      DataError: If a row has a time and an observation, but no id.
    """
    is_used = np.ones_like(has_observation) if time_axis is None else ~np.isnan(time_axis.times)
    for column in ids:
        lacks_id = is_blank(column)
        is_invalid = lacks_id & is_used & has_observation
        if is_invalid.any():
            raise DataError(
                f"{describe_cells(column, is_invalid)} is empty, but that row has readings."
            )
        is_used &= ~lacks_id
    rows = np.flatnonzero(is_used)
    if not len(rows):
        raise DataError("The table has no rows.")
    subject, subjects = factorize_subjects([column.iloc[rows] for column in ids], len(rows))
    if time_axis is None:
        order = np.argsort(subject, kind="stable")
        row_counts = np.bincount(subject)
        first_rows = (row_counts.cumsum() - row_counts).repeat(row_counts)
        time_axis = TimeAxis(np.arange(len(rows), dtype=np.float64) - first_rows, "number")
    else:
        order = np.lexsort((time_axis.times[rows], subject))
        time_axis = time_axis.take(rows[order])
    panel_row = np.full(len(is_used), -1)
    panel_row[rows[order]] = np.arange(len(rows))
    is_added = np.zeros(len(rows), bool)
    return RowIndex(panel_row, rows[order], is_added, subject[order], time_axis, subjects)


def factorize_subjects(
    ids: Sequence[pd.Series], row_count: int
) -> tuple[Int[np.ndarray, "rows"], pd.Index]:
    """Return each row's index among the sorted distinct ids, and those ids."""
    if not ids:
        return np.zeros(row_count, np.int64), pd.RangeIndex(1)
    ids = [
        column.str.strip() if isinstance(column.dtype, pd.StringDtype) else column for column in ids
    ]
    index = pd.Index(ids[0]) if len(ids) == 1 else pd.MultiIndex.from_arrays(ids)
    codes, subjects = index.factorize(sort=True)
    return codes, subjects.set_names(index.names)
