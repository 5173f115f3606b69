"""Completes the schema of a reshaped table."""

from __future__ import annotations

import dataclasses

import numpy as np

from jaximpute.errors import DataError, OptionError
from jaximpute.messages import format_truncated_list
from jaximpute.panel import Panel
from jaximpute.tables.inference.column_statistics import ColumnStatistics
from jaximpute.tables.inference.frequency import infer_frequency
from jaximpute.tables.inference.keys import ColumnOptions
from jaximpute.tables.inference.roles import find_exclusion_reason, select_label_columns
from jaximpute.tables.limits import check_size
from jaximpute.tables.reshape.added_rows import parse_second_time
from jaximpute.tables.reshape.base import WideTable
from jaximpute.tables.schema import Schema
from jaximpute.tables.thresholds import MAJORITY


def infer_schema(table: WideTable, column_options: ColumnOptions) -> Schema:
    """Return the keys of `table`, with its frequency and the role of each column.

    Raises:
      DataError: If the table has no observations, or its time never changes.
      OptionError: If `column_options` name a column that has no observations.
    """
    schema = table.schema
    row_index = table.row_index
    if schema.time and row_index.has_next.any() and np.ptp(row_index.time_axis.times) == 0:
        raise DataError(
            f"The time in {', '.join(map(repr, schema.time))} never changes. Name another column "
            "with `time=` or, if the rows are equally spaced, pass `time=False`."
        )
    if table.layout.options.time_format and row_index.time_axis.format:
        raise OptionError(f"`time_format=` would have no effect: {schema.time[0]!r} is not text.")
    check_size(len(row_index.table_row), len(table.values))
    numeric_names = _select_numeric_names(table)
    excluded = _find_excluded_columns(table, numeric_names, column_options)
    ignored = dict(schema.excluded_columns)
    text_names = [name for name in table.other_names if name not in ignored]
    text_columns = {name: table.columns[name] for name in text_names if name in table.columns}
    labels = select_label_columns(text_columns, row_index, column_options, table.layout.options)
    if not numeric_names and not column_options.targets:
        detail = f" These hold text: {format_truncated_list(text_names)}." if text_names else ""
        raise DataError(f"The table has no observations: no column holds numbers.{detail}")
    variables = sorted({*numeric_names, *labels} - set(excluded))
    absent = sorted(column_options.named - set(variables))
    if absent:
        raise OptionError(
            f"{', '.join(map(repr, absent))} cannot be filled: there are no readings of that name."
        )
    targets = column_options.targets or (*numeric_names, *column_options.kinds)
    return dataclasses.replace(
        infer_frequency(schema, row_index),
        variables=tuple(variables),
        predictors=tuple(name for name in variables if name not in targets),
        named_variables=tuple(sorted(column_options.named)),
        labels=tuple(sorted(labels.items())),
        excluded_columns=(*schema.excluded_columns, *excluded.items()),
    )


def _select_numeric_names(table: WideTable) -> list[str]:
    """Return the variables that have a dated observation, and are not a copy of the time."""
    is_dated = table.row_index.panel_row >= 0
    names = []
    for name, values in table.values.items():
        may_be_time = len(table.values) > 1 and name in table.columns
        if may_be_time and parse_second_time(table.columns[name], table.row_index):
            continue
        if (is_dated & ~np.isnan(values)).any():
            names.append(name)
    return names


def _find_excluded_columns(
    table: WideTable, names: list[str], column_options: ColumnOptions
) -> dict[str, str]:
    row_index = table.row_index
    rows = row_index.table_row
    is_sampled = np.zeros(len(rows), bool)
    for name in names:
        values = table.values[name][rows]
        is_observed = ~np.isnan(values)
        # A station's number is in every row, including those that only record an event.
        has_next = np.diff(row_index.subject[is_observed]) == 0
        if is_observed.mean() >= MAJORITY and np.diff(values[is_observed])[has_next].any():
            is_sampled |= is_observed
    empty_panel = Panel(np.zeros((len(rows), 0)), row_index.time_axis.times, row_index.offsets)
    excluded = {}
    for name in names:
        column = empty_panel.with_values(table.values[name][rows, None].astype(float, copy=False))
        reason = find_exclusion_reason(ColumnStatistics(column), is_sampled, row_index.time_axis)
        if reason and name not in column_options.named:
            excluded[name] = reason
    # A table's only numbers are its observations, whatever they resemble.
    return excluded if len(excluded) < len(names) else {}
