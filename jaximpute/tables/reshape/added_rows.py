"""Builds the rows that are added to a table, and inserts them among the existing rows."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaximpute.errors import DataError
from jaximpute.tables.columns import INDEX, Columns, factorize_column, is_constant_within
from jaximpute.tables.inference.time import parse_numeric_dates
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import looks_like_dates, parse_times
from jaximpute.tables.parsing.number_writing import make_nullable
from jaximpute.tables.parsing.time_writing import format_times
from jaximpute.tables.reshape.base import FilledTable
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.schema import Schema
from jaximpute.tables.time_axis import TimeAxis

type Rows = Int[np.ndarray, "new"]


class AddedRows(NamedTuple):
    """New rows for the table `source`, each at one of `panel_rows`.

    Attributes:
      row_index: The mapping between the rows of `source` and those of the panel.
      variable_rows: In long format, an existing row of each new row's variable, or -1.
    """

    source: Columns
    schema: Schema
    row_index: RowIndex
    panel_rows: Rows
    variable_rows: Rows | None = None

    def extend_columns(
        self, output_names: Collection[str], options: ParseOptions
    ) -> dict[str, pd.Series]:
        """Return each column and index level, with a cell appended for each new row.

        The `output_names` get a copy of the previous row, which keeps their dtype until it is
        replaced by a fill.
        """
        source = self.source
        cells = {name: source[name].reset_index(drop=True) for name in source.all_names}
        if not len(self.panel_rows):
            return cells
        previous_rows = self.row_index.table_row[self.panel_rows]
        copied_names = {*self.schema.keys, *source.levels, *output_names}
        for name, column in cells.items():
            second_time = (
                None if name in copied_names else parse_second_time(column, self.row_index)
            )
            if second_time:
                (new_cells,) = format_times(
                    [column], second_time.take(self.panel_rows), ParseOptions()
                )
                cells[name] = pd.concat(
                    [column.astype(new_cells.dtype), new_cells], ignore_index=True
                )
                continue
            origins = previous_rows if name in copied_names else self._find_origins(column)
            if (origins < 0).any():
                column = make_nullable(column)
            cells[name] = column.reindex(np.append(np.arange(len(source)), origins)).reset_index(
                drop=True
            )
        times = {name: source[name] for name in self.schema.time}
        return cells | write_added_times(times, cells, self.row_index, self.panel_rows, options)

    def assemble(self, cells: dict[str, pd.Series], is_newest_first: bool) -> FilledTable:
        """Build the frame, with each new row beside the existing row that precedes it in time."""
        source = self.source
        original = source.frame
        names = [name for name in cells if name not in source.levels]
        frame = pd.DataFrame({name: cells[name] for name in names}, copy=False)
        extra_names = names[len(source.names) :]
        frame.columns = (
            original.columns.append(pd.Index(extra_names)) if extra_names else original.columns
        )
        frame.attrs = original.attrs
        if not len(self.panel_rows):
            frame.index = original.index
            return FilledTable(frame, np.arange(len(original)))
        anchors = np.append(np.arange(len(original)), self.row_index.table_row[self.panel_rows])
        ranks = np.arange(len(anchors))
        order = np.lexsort((-ranks if is_newest_first else ranks, anchors))
        frame = frame.iloc[order].reset_index(drop=True)
        if set(source.levels) & set(self.schema.keys):
            levels = []
            for name in source.levels:
                is_numbering = name.startswith(INDEX) and name not in self.schema.keys
                levels.append(frame.index if is_numbering else pd.Index(cells[name].iloc[order]))
            level_names = [None if name.startswith(INDEX) else name for name in source.levels]
            frame = frame.set_index(levels).rename_axis(level_names)
        return FilledTable(frame, np.where(order < len(original), order, -1))

    def _find_origins(self, column: pd.Series) -> Rows:
        """Return the rows to copy `column` from, if it describes a subject or a variable, or -1."""
        row_index = self.row_index
        dated_rows = np.flatnonzero(row_index.panel_row >= 0)
        codes = factorize_column(column)[dated_rows]
        if is_constant_within(row_index.subject[row_index.panel_row[dated_rows]], codes):
            return row_index.table_row[self.panel_rows]
        if self.schema.variable and self.variable_rows is not None:
            variable_codes = factorize_column(self.source[self.schema.variable])[dated_rows]
            if is_constant_within(variable_codes, codes):
                return self.variable_rows
        return np.full(len(self.panel_rows), -1)


def write_added_times(
    templates: dict[str, pd.Series],
    cells: dict[str, pd.Series],
    row_index: RowIndex,
    panel_rows: Rows,
    options: ParseOptions,
) -> dict[str, pd.Series]:
    """Return the time columns of `cells`, whose last rows are `panel_rows`, with added times."""
    is_added = row_index.is_added[panel_rows]
    if not is_added.any():
        return {}
    axis = row_index.time_axis.take(panel_rows[is_added])
    columns = {}
    for name, times in zip(
        templates, format_times(list(templates.values()), axis, options), strict=True
    ):
        column = cells[name].astype(times.dtype).copy()
        column.iloc[len(column) - len(panel_rows) + np.flatnonzero(is_added)] = times.array
        columns[name] = column
    return columns


def parse_second_time(column: pd.Series, row_index: RowIndex) -> TimeAxis | None:
    """Return the times of `column` by panel row, if it is a fixed interval from the table's time.

    Such a column is the end of each step, or the same instant in another zone.
    """
    axis = row_index.time_axis
    if axis.kind != "date":
        return None
    other: TimeAxis | None
    try:
        if looks_like_dates(column):
            other = parse_times([column], ParseOptions(), [axis.format])
        else:
            other = parse_numeric_dates(column, ParseOptions())
    except DataError:
        return None
    if other is None or other.kind != "date":
        return None
    dated_rows = np.flatnonzero(row_index.panel_row >= 0)
    panel_rows = row_index.panel_row[dated_rows]
    shifts = other.times[dated_rows] - axis.times[panel_rows]
    if np.ptp(shifts) == 0:
        has_offsets = other.offsets is not None and other.offsets.any()
        return other._replace(
            times=axis.times + shifts[0], offsets=axis.offsets if has_offsets else None
        )
    shifts = other.local_times[dated_rows] - axis.local_times[panel_rows]
    if np.ptp(shifts) == 0:
        return other._replace(times=axis.local_times + shifts[0], offsets=None)
    return None
