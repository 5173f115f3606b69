"""What a fit has learnt about the gaps that its model cannot explain."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.panel import Panel
from jaximpute.panel_sampling import MAX_SAMPLE_CELLS, select_segments
from jaximpute.series.diagnostics import absence
from jaximpute.series.diagnostics.backlog import has_backlog
from jaximpute.series.diagnostics.jumps import fit_change_scales
from jaximpute.series.diagnostics.reasons import CellMask, GapReason
from jaximpute.series.diagnostics.resets import ResetSchedule
from jaximpute.tables.encoding import Encoding, split_columns
from jaximpute.tables.kinds import Angle, Categorical, Cumulative
from jaximpute.tables.parsed_table import ParsedTable


class GapRules(NamedTuple):
    """The fitted state of the tests for gaps without support.

    Attributes:
      change_scales: For `jumps.find_jumps`.
      flag_values: The single value of each column that is otherwise mostly blank, or NaN.
      backlog_columns: The columns in which the observation after a gap includes that gap.
    """

    change_scales: Float[np.ndarray, "columns lags"]
    flag_values: Float[np.ndarray, "columns"]
    unobserved_levels: tuple[absence.UnobservedLevels, ...]
    backlog_columns: tuple[int, ...]
    reset_schedules: tuple[ResetSchedule, ...]

    @classmethod
    def fit(cls, table: ParsedTable, encoding: Encoding) -> GapRules:
        """Run every test on the observations of `table`."""
        sample = table.panel
        if sample.values.size > MAX_SAMPLE_CELLS:
            sample = sample.spans(*select_segments(sample))
        change_scales = fit_change_scales(sample)
        backlog_columns = []
        reset_schedules = []
        columns = zip(split_columns(table.panel), split_columns(sample), strict=True)
        for index, (column, column_sample) in enumerate(columns):
            kind = encoding.kinds[index]
            if isinstance(kind, Angle | Categorical):
                change_scales[index] = np.inf  # The difference between two values is no distance.
            elif isinstance(kind, Cumulative):
                reset_schedules.append(ResetSchedule.fit(index, column, table.row_index.time_axis))
            elif has_backlog(column_sample):
                backlog_columns.append(index)
        return cls(
            change_scales=change_scales,
            flag_values=absence.find_flag_values(table),
            unobserved_levels=tuple(absence.find_unobserved_levels(table, encoding)),
            backlog_columns=tuple(backlog_columns),
            reset_schedules=tuple(filter(None, reset_schedules)),
        )


def find_unsupported_cells(
    table: ParsedTable, encoding: Encoding, rules: GapRules | None
) -> Iterator[tuple[GapReason, CellMask]]:
    """Yield each applicable reason to leave cells missing, with a mask that contains those cells.

    Args:
      table: The table to fill.
      encoding: The kind of each column.
      rules: None for a model of format 1 or 2. That leaves only the resets that are visible, and
        the empty subjects of an xarray.
    """
    panel = table.panel
    if rules is not None or table.subject_variables is not None:
        is_in_empty_subject = absence.find_empty_subject_cells(table)
        if is_in_empty_subject is not None:
            yield GapReason.EMPTY_SUBJECT, is_in_empty_subject
    is_reset = encoding.find_unfillable_cells(panel)
    if rules is not None:
        yield from _find_blank_cells(panel, rules)
        for schedule in rules.reset_schedules:
            column = panel.with_values(panel.values[:, schedule.column, None])
            reset_rows = schedule.find_reset_rows(column, table.row_index.time_axis)
            is_reset[:, schedule.column] |= reset_rows
    yield GapReason.RESET, is_reset


def _find_blank_cells(panel: Panel, rules: GapRules) -> Iterator[tuple[GapReason, CellMask]]:
    """Yield masks of the cells that the table's author left blank on purpose."""
    if rules.unobserved_levels:
        mask = np.zeros_like(panel.observed)
        for column, factor, levels in rules.unobserved_levels:
            mask[:, column] |= np.isin(panel.values[:, factor], levels)
        yield GapReason.UNOBSERVED_LEVEL, mask
    # A column is no flag in a table in which it has a second value.
    minimum, maximum = panel.value_range
    has_other_value = (minimum < rules.flag_values) | (maximum > rules.flag_values)
    is_flag = ~np.isnan(rules.flag_values) & ~has_other_value
    if is_flag.any():
        yield GapReason.BLANK_FLAG, is_flag[None]
    if rules.backlog_columns:
        has_backlogs = np.isin(np.arange(panel.variable_count), rules.backlog_columns)
        yield GapReason.BACKLOG, has_backlogs[None]
