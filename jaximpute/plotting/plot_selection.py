"""Selection of the variables and rows to plot: the longest gaps, or a requested period."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute.gap_statistics import find_runs
from jaximpute.plotting.chart import Chart, Values
from jaximpute.plotting.table_labels import format_subject_ids, format_time, get_time_axis
from jaximpute.tables.encoding import Encoding, Table
from jaximpute.tables.kinds import Angle
from jaximpute.tables.parsed_table import ParsedTable

_DEFAULT_WINDOW_COUNT = 4
# A window extends by the gap's length on each side, and by at least this many rows.
_MIN_CONTEXT_ROWS = 48


class PlotSelection(NamedTuple):
    """The user's restrictions on a plot.

    Attributes:
      variables: The indices of the variables to plot. If empty, they are chosen by their gaps.
      row_mask: The panel rows that may be plotted.
      is_period: Whether to plot all of one subject's rows in `row_mask`, instead of single gaps.
    """

    variables: list[int]
    row_mask: Bool[np.ndarray, "rows"]
    is_period: bool


class PlotWindow(NamedTuple):
    """The panel cells of one chart: consecutive rows of one variable."""

    variable: int
    rows: slice
    title: str

    @property
    def cells(self) -> tuple[slice, int]:
        """The index of this window in a (rows, variables) array."""
        return self.rows, self.variable

    def build_chart(
        self, table: ParsedTable, encoding: Encoding, observed: Table, fills: Mapping[str, Values]
    ) -> Chart:
        """Build the chart of this window.

        Args:
          table, encoding: The source of the times, and of the variable's kind.
          observed: The observed values of the whole panel.
          fills: By legend label, the filled values of this window only.

        Returns:
          A chart without a band or true values.
        """
        times, time_unit = get_time_axis(table, self.rows)
        column_kind = encoding.kinds[self.variable]
        name = table.schema.variables[self.variable]
        return Chart(
            title=self.title,
            times=times,
            time_unit=time_unit,
            observed=observed[self.cells],
            fills=fills,
            angle_period=column_kind.period if isinstance(column_kind, Angle) else None,
            category_labels=dict(table.schema.labels).get(name, ()),
        )


def select_windows(
    table: ParsedTable,
    gap_mask: Bool[np.ndarray, "rows variables"],
    selection: PlotSelection,
    gap_noun: str = "gap",
) -> tuple[list[PlotWindow], str]:
    """Select the windows of a figure: the longest gaps, or else one period of one subject.

    Args:
      table: The parsed table.
      gap_mask: The cells that count as gaps.
      selection: The variables and rows to choose from.
      gap_noun: The word for a gap in titles.

    Returns:
      The windows, and a title for the figure.
    """
    schema = table.schema
    variables = selection.variables or [schema.variables.index(name) for name in schema.targets]
    ranked_gaps = _rank_gaps(table, gap_mask & selection.row_mask[:, None], variables)
    if selection.is_period or ranked_gaps.empty:
        return _select_period_windows(table, selection, ranked_gaps, variables)

    window_count = max(_DEFAULT_WINDOW_COUNT, len(selection.variables))
    plotted_gaps = ranked_gaps.head(window_count).sort_values(["column", "start"])
    windows = [
        _build_gap_window(table, gap.column, gap.start, gap.length, gap_noun)
        for gap in plotted_gaps.itertuples()
    ]
    # A requested variable without a gap is plotted over the rows of the first window.
    plotted_variables = set(plotted_gaps.column)
    first_rows = windows[0].rows
    for variable in selection.variables:
        if variable not in plotted_variables:
            series_name = _format_series_name(table, variable, first_rows.start)
            windows.append(PlotWindow(variable, first_rows, f"{series_name}: no {gap_noun}"))

    title = f"The longest {gap_noun}s"
    incomplete_count = gap_mask[selection.row_mask].any(axis=0).sum()
    if incomplete_count > 1:
        title += f", in {len(plotted_variables)} of the {incomplete_count} columns that have any"
    return windows, title


def _rank_gaps(
    table: ParsedTable, gap_mask: Bool[np.ndarray, "rows variables"], variables: list[int]
) -> pd.DataFrame:
    """Return the `column`, `start` and `length` of each gap in `variables`, in plotting order.

    Every column's longest gap precedes any column's second longest. Gaps with no observation on
    either side come last.
    """
    gaps = pd.DataFrame(find_runs(table.panel, gap_mask)._asdict())
    gaps = gaps[gaps.column.isin(variables)]
    previous_rows, next_rows = table.panel.neighbours
    first_cells = (gaps.start, gaps.column)
    gaps = gaps.assign(is_isolated=(previous_rows[first_cells] < 0) & (next_rows[first_cells] < 0))
    gaps = gaps.sort_values(["is_isolated", "length"], ascending=[True, False], kind="stable")
    gaps = gaps.assign(rank_in_column=gaps.groupby("column").cumcount())
    return gaps.sort_values(["is_isolated", "rank_in_column"], kind="stable")


def _select_period_windows(
    table: ParsedTable, selection: PlotSelection, ranked_gaps: pd.DataFrame, variables: list[int]
) -> tuple[list[PlotWindow], str]:
    """Return windows over all the selected rows of the subject with the top gap, and a title."""
    reference_row = selection.row_mask.argmax()
    if not ranked_gaps.empty:
        reference_row = ranked_gaps.start.iloc[0]
    subject_of_row = table.panel.subject_of_row
    is_plotted = selection.row_mask & (subject_of_row == subject_of_row[reference_row])
    first_row, last_row = np.flatnonzero(is_plotted)[[0, -1]].tolist()

    ranked_variables = list(dict.fromkeys([*ranked_gaps.column, *variables]))
    rows = slice(first_row, last_row + 1)
    windows = [
        PlotWindow(variable, rows, _format_series_name(table, variable, first_row))
        for variable in selection.variables or ranked_variables[:_DEFAULT_WINDOW_COUNT]
    ]
    return windows, f"From {format_time(table, first_row)} to {format_time(table, last_row)}"


def _build_gap_window(
    table: ParsedTable, variable: int, start: int, length: int, gap_noun: str
) -> PlotWindow:
    """Return the window around one gap, clipped to the rows of its subject."""
    subject = table.panel.subject_of_row[start]
    context_length = max(length, _MIN_CONTEXT_ROWS)
    first_row = max(start - context_length, table.panel.offsets[subject])
    end_row = min(start + length + context_length, table.panel.offsets[subject + 1])

    series_name = _format_series_name(table, variable, start)
    extent = "1 row at" if length == 1 else f"{length:,} rows from"
    title = f"{series_name}: a {gap_noun} of {extent} {format_time(table, start)}"
    return PlotWindow(variable, slice(first_row, end_row), title)


def _format_series_name(table: ParsedTable, variable: int, row: int) -> str:
    """Return the variable's name, followed by the id of `row` if there are several subjects."""
    name = table.schema.variables[variable]
    if len(table.row_index.subjects) == 1:
        return name
    (subject_id,) = format_subject_ids(table, table.row_index.subject[[row]])
    return f"{name}, {' '.join(subject_id)}"
