"""Converts a wide table to a `Panel`."""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError, OptionError, warn
from jaximpute.panel import Panel
from jaximpute.tables.inference import checks
from jaximpute.tables.inference.frequency import is_scheduled
from jaximpute.tables.limits import MAX_ADDED_ROW_RATIO, MIN_ADDED_ROW_LIMIT, check_size
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.labels import parse_labels
from jaximpute.tables.reshape.base import WideTable
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.schema import Schema


def to_panel(
    table: WideTable,
    schema: Schema,
    add_rows: bool | None = None,
    is_context: Bool[np.ndarray, "table_rows"] | None = None,
) -> ParsedTable:
    """Arrange the variables of `schema` by subject and time.

    Args:
      table: The reshaped table.
      schema: A complete schema.
      add_rows: True adds absent timestamps. False also keeps a long table from gaining a row for
        each variable at each time.
      is_context: The rows of the user's table that only serve to fill the others. Neither their
        gaps nor the absent timestamps after them are filled.
    """
    schema = dataclasses.replace(schema, id=table.schema.id)
    layout = table.layout
    row_index = table.row_index
    warnings = [
        *checks.describe_key_doubts(table.columns, table.schema, row_index),
        *checks.describe_time_doubts(table.columns, table.schema, row_index, layout.options),
        *table.warnings,
    ]
    is_context_row = np.zeros(len(table.columns), bool)
    if is_context is not None:
        is_context_row = layout.select_wide_rows(is_context)
    absent_counts = np.zeros(len(row_index.table_row), np.int64)
    if schema.time and schema.is_regular and layout.can_add_times:
        absent_counts = schema.grid.count_absent_rows(row_index.time_axis, row_index.has_next)
        absent_counts[is_context_row[row_index.table_row]] = 0
    if add_rows:
        _check_added_rows(table, schema, absent_counts)
        row_index = row_index.insert_rows(schema.grid, absent_counts)
        warnings += checks.describe_skipped_hours(row_index)
    elif absent_counts.any() and not is_scheduled(schema, row_index, absent_counts):
        absent_counts[:] = 0
    for warning in warnings:
        warn(warning)
    columns = table.values | _parse_label_columns(table, schema)
    panel = _build_panel(schema, row_index, columns)
    target_mask = ~panel.observed
    for index, name in enumerate(schema.variables):
        is_writable = layout.find_writable_rows(name, can_add_rows=add_rows is not False)
        if name in schema.predictors:
            target_mask[:, index] = False
        elif is_writable is not None:
            target_mask[:, index] &= is_writable[row_index.table_row] | row_index.is_added
    if is_context is not None:
        target_mask[is_context_row[row_index.table_row]] = False
    variables = set(schema.variables)
    names = list(dict.fromkeys([*table.columns.names, *columns]))
    return ParsedTable(
        schema=schema,
        panel=panel,
        target_mask=target_mask,
        columns=table.columns,
        row_index=row_index,
        layout=layout,
        present_variables=[name for name in names if name in columns and name in variables],
        passthrough_names=[
            name for name in (*table.other_names, *table.values) if name not in variables
        ],
        absent_row_count=int(absent_counts.sum()),
        notes=(*table.notes, *warnings),
    )


def _build_panel(
    schema: Schema, row_index: RowIndex, columns: dict[str, Float[np.ndarray, "table_rows"]]
) -> Panel:
    row_count = len(row_index.table_row)
    check_size(row_count, len(schema.variables))
    # Undated rows have the index -1, so they go to a spare row at the end.
    values = np.empty((row_count + 1, len(schema.variables)), order="F")
    selector = row_index.selector
    for index, name in enumerate(schema.variables):
        if name not in columns or not isinstance(selector, slice):
            values[:, index] = np.nan
        if name in columns:
            values[selector, index] = columns[name]
    names = tuple(map(str, row_index.subjects.tolist())) if schema.time and schema.id else None
    times = row_index.time_axis.times / schema.step
    return Panel(values[:-1], times, row_index.offsets, periods=schema.periods, names=names)


def _parse_label_columns(
    table: WideTable, schema: Schema
) -> dict[str, Float[np.ndarray, "table_rows"]]:
    """Return the codes of the text variables. An absent predictor is one long gap."""
    absent = [
        name
        for name in schema.predictors
        if name in dict(schema.labels) and name not in table.columns
    ]
    if absent:
        warn(
            f"The table lacks {', '.join(map(repr, absent))}, which the model learnt from. It is "
            "filled without."
        )
    return {
        name: parse_labels(table.columns[name], labels, table.layout.options)[0]
        for name, labels in schema.labels
        if name not in absent
    }


def _check_added_rows(table: WideTable, schema: Schema, counts: Int[np.ndarray, "rows"]) -> None:
    if not table.layout.can_add_times:
        raise OptionError(
            "Absent timestamps cannot be added to a table in which time runs across the headers."
        )
    if not schema.time or not schema.is_regular:
        raise DataError(
            "Absent timestamps can be added only to a table whose times keep to a regular step."
        )
    total = int(counts.sum())
    if total > max(MAX_ADDED_ROW_RATIO * len(counts), MIN_ADDED_ROW_LIMIT):
        rows = table.row_index.table_row[counts.argmax() :][:2]
        start, end = table.columns[schema.time[0]].iloc[rows]
        raise DataError(
            f"Adding absent timestamps would add {total:,} rows, most of them from {start} to "
            f"{end}. Is one of those wrong?"
        )
    check_size(len(counts) + total, len(schema.variables))
