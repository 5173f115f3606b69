"""The layout with one row per observation, in which a column names the variable."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError, warn
from jaximpute.tables.columns import Columns, combine_codes
from jaximpute.tables.limits import check_size
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.number_writing import write_numbers
from jaximpute.tables.parsing.numbers import can_parse
from jaximpute.tables.parsing.text import describe_cell, factorize_texts, is_blank
from jaximpute.tables.parsing.variables import parse_variables
from jaximpute.tables.reshape.added_rows import AddedRows
from jaximpute.tables.reshape.base import (
    CellMask,
    FilledTable,
    Fills,
    Layout,
    WideTable,
    find_observed_rows,
    parse_and_check_keys,
)
from jaximpute.tables.row_index import build_row_index
from jaximpute.tables.schema import Schema

type Rows = Int[np.ndarray, "cells"]


def read_long(
    source: Columns, schema: Schema, options: ParseOptions, read_only: CellMask | None
) -> WideTable:
    """Pivot a long table. Observations of one subject, time and variable are averaged."""
    assert schema.variable and schema.value
    cells = source[schema.value]
    if not can_parse(cells):
        raise DataError(f"The value column {schema.value!r} is {cells.dtype}, not numbers.")
    variable_rows = _group_by_variable(source[schema.variable], cells)
    if not schema.variables:
        check_size(1, len(variable_rows))
    variables = ((name, cells.iloc[rows]) for name, rows in variable_rows.items())
    long_values, other_names = parse_variables(variables, schema, options)
    has_observation = np.zeros(len(source), bool)
    for name, values in long_values.items():
        has_observation[variable_rows[name]] = ~np.isnan(values)
    axis, doubts = parse_and_check_keys(source, schema, options, has_observation)
    assert axis is not None
    # Each undated row stays separate, so that it is counted.
    time_codes = pd.factorize(axis.times)[0]
    is_undated = time_codes < 0
    time_codes[is_undated] = time_codes.max() + 1 + np.arange(np.count_nonzero(is_undated))
    wide_row = combine_codes(source.group_rows(schema.id), time_codes) if schema.id else time_codes
    last_rows = np.zeros(wide_row.max() + 1, np.int64)
    last_rows[wide_row] = np.arange(len(source))
    check_size(len(last_rows), len(long_values))
    wide_values = {
        name: _average_by_row(wide_row[variable_rows[name]], values, len(last_rows))
        for name, values in long_values.items()
    }
    keys = {name: source[name].iloc[last_rows] for name in (*schema.id, *schema.time)}
    index = source.frame.index.to_flat_index()[last_rows].rename(source.frame.index.name)
    columns = Columns(pd.DataFrame({name: key.array for name, key in keys.items()}, index))
    row_index = build_row_index(
        [columns[name] for name in schema.id],
        axis.take(last_rows),
        find_observed_rows(wide_values, len(last_rows)),
    )
    layout = LongLayout(
        source,
        options,
        read_only,
        schema.value,
        variable_rows,
        wide_row,
        last_rows,
        has_observation,
    )
    return WideTable(schema, columns, row_index, wide_values, other_names, layout, doubts)


@dataclasses.dataclass(frozen=True, eq=False)
class LongLayout(Layout):
    """A variable gains a row at each of its subject's times, and a column marks the fills.

    Attributes:
      value_name: The column that holds the observations.
      variable_rows: The source rows of each variable.
      wide_row: The wide row of each source row.
      last_rows: The last source row of each wide row.
    """

    value_name: str
    variable_rows: dict[str, Rows]
    wide_row: Int[np.ndarray, "source_rows"]
    last_rows: Int[np.ndarray, "rows"]
    has_observation: Bool[np.ndarray, "source_rows"]

    def get_output_names(self, schema: Schema) -> tuple[str, ...]:
        return (self.value_name,)

    def select_wide_rows(self, values: np.ndarray) -> np.ndarray:
        return values[self.last_rows]

    def find_writable_rows(self, name: str, can_add_rows: bool) -> Bool[np.ndarray, "rows"] | None:
        if can_add_rows and self.read_only is None:
            return None
        rows = self._get_rows(name)
        is_writable = np.full(len(self.last_rows), can_add_rows)
        is_writable[self.wide_row[rows]] = False
        is_writable[self.wide_row[rows[~self.get_read_only_rows(self.value_name)[rows]]]] = True
        return is_writable

    def restore(self, fills: Fills) -> FilledTable:
        schema = fills.schema
        assert schema.variable
        row_index = fills.row_index._replace(
            panel_row=fills.row_index.panel_row[self.wide_row],
            table_row=self.last_rows[fills.row_index.table_row],
        )
        is_gap = ~self.has_observation & ~self.get_read_only_rows(self.value_name)
        is_gap &= row_index.panel_row >= 0
        needs_row = fills.is_filled.copy()
        positions = []
        values = []
        for index, name in enumerate(schema.variables):
            rows = self._get_rows(name)
            rows = rows[is_gap[rows]]
            # A gap that shares its time with an observation takes that value.
            rows = rows[fills.is_known[row_index.panel_row[rows], index]]
            positions.append(rows)
            values.append(fills.values[row_index.panel_row[rows], index])
            needs_row[row_index.panel_row[rows], index] = False
        new_rows, new_variables = np.nonzero(needs_row)
        first_rows = np.array([next(iter(self._get_rows(name)), -1) for name in schema.variables])
        added_rows = AddedRows(self.source, schema, row_index, new_rows, first_rows[new_variables])
        cells = added_rows.extend_columns([self.value_name], self.options)
        if len(new_rows):
            names = _cast_names(self.source[schema.variable], schema.variables)
            existing = self.source[schema.variable].astype(names.dtype)
            cells[schema.variable] = pd.concat(
                [existing, names.iloc[new_variables]], ignore_index=True
            )
        all_positions = np.concatenate([*positions, len(self.source) + np.arange(len(new_rows))])
        all_values = np.concatenate([*values, fills.values[needs_row]])
        separator = self.options.decimal or "."
        cells[self.value_name] = write_numbers(
            cells[self.value_name], all_positions, all_values, separator
        )
        is_written = np.zeros(len(self.source) + len(new_rows), bool)
        is_written[all_positions] = True
        cells[self.source.get_unused_name("filled")] = pd.Series(is_written)
        return added_rows.assemble(cells, is_newest_first=False)

    def _get_rows(self, name: str) -> Rows:
        return self.variable_rows.get(name, np.zeros(0, np.int64))


def _group_by_variable(names: pd.Series, cells: pd.Series) -> dict[str, Rows]:
    codes, texts = factorize_texts(names)
    text_codes, variables = pd.factorize(texts, sort=True)  # Texts may differ only in padding.
    codes = text_codes.astype(np.min_scalar_type(len(variables)))[codes]
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    variable_rows = dict(zip(variables, groups, strict=True))
    unnamed_rows = variable_rows.pop("", np.zeros(0, np.int64))
    unnamed_rows = unnamed_rows[~is_blank(cells.iloc[unnamed_rows])]
    if len(unnamed_rows):
        warn(f"{describe_cell(cells, unnamed_rows[0])} names no variable: not used.")
    return variable_rows


def _average_by_row(
    rows: Rows, values: Float[np.ndarray, "cells"], row_count: int
) -> Float[np.ndarray, "rows"]:
    is_observed = ~np.isnan(values)
    totals = np.bincount(rows[is_observed], values[is_observed], row_count)
    counts = np.bincount(rows[is_observed], minlength=row_count)
    return np.divide(totals, counts, out=np.full(row_count, np.nan), where=counts > 0)


def _cast_names(column: pd.Series, names: tuple[str, ...]) -> pd.Series:
    """Return the `names` of variables in the dtype of the `column` that lists them."""
    labels = {str(label).strip(): label for label in column.unique()}
    cells = pd.Series([labels.get(name, name) for name in names], dtype=object)
    if not isinstance(column.dtype, pd.CategoricalDtype) or labels.keys() >= set(names):
        return cells.astype(column.dtype)
    categories = column.cat.categories.union(pd.Index(cells.tolist()), sort=False)
    return cells.astype(pd.CategoricalDtype(categories))
