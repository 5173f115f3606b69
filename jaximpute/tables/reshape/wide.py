"""The layout with one column per variable, which needs no reshaping."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute.tables.columns import Columns
from jaximpute.tables.limits import check_size
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.labels import write_labels
from jaximpute.tables.parsing.number_writing import write_numbers
from jaximpute.tables.parsing.numbers import is_numpy_float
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


def read_wide(
    source: Columns, schema: Schema, options: ParseOptions, read_only: CellMask | None
) -> WideTable:
    """Parse a table that has one column per variable."""
    unmodelled = {*schema.keys, *dict(schema.excluded_columns)}
    check_size(len(source), len(set(source.names) - unmodelled))
    source.check_present([name for name in schema.variables if name not in dict(schema.labels)])
    variables = ((name, source[name]) for name in source.names if name not in schema.keys)
    values, other_names = parse_variables(variables, schema, options)
    has_observation = find_observed_rows(values, len(source))
    axis, doubts = parse_and_check_keys(source, schema, options, has_observation)
    row_index = build_row_index([source[name] for name in schema.id], axis, has_observation)
    layout = WideLayout(source, options, read_only)
    return WideTable(schema, source, row_index, values, other_names, layout, doubts)


class WideLayout(Layout):
    """The wide table is the user's table."""

    def get_output_names(self, schema: Schema) -> tuple[str, ...]:
        return schema.targets

    def find_writable_rows(self, name: str, can_add_rows: bool) -> Bool[np.ndarray, "rows"] | None:
        return None if self.read_only is None else ~self.get_read_only_rows(name)

    def restore(self, fills: Fills) -> FilledTable:
        schema = fills.schema
        row_index = fills.row_index
        new_rows = np.flatnonzero(row_index.is_added)
        added_rows = AddedRows(self.source, schema, row_index, new_rows)
        cells = added_rows.extend_columns(schema.targets, self.options)
        selector = row_index.selector
        is_dated = row_index.panel_row >= 0
        labels = dict(schema.labels)
        for index, name in enumerate(schema.variables):
            if name in schema.predictors:
                continue
            column = cells[name]
            if not len(new_rows) and name not in labels and is_numpy_float(column):
                # The panel holds such a column exactly, so it is copied without an index of gaps.
                values = fills.values[selector, index].astype(column.dtype)
                is_known = fills.is_known[selector, index] & is_dated
                if not is_known.all():
                    np.copyto(values, column.to_numpy(), where=~is_known)
                cells[name] = pd.Series(values, copy=False)
                continue
            positions = np.flatnonzero(fills.is_filled[selector, index] & is_dated)
            rows = np.append(row_index.panel_row[positions], new_rows)
            positions = np.append(positions, len(self.source) + np.arange(len(new_rows)))
            values = np.where(fills.is_filled[rows, index], fills.values[rows, index], np.nan)
            if len(rows) and name in labels:
                cells[name] = write_labels(column, positions, values, labels[name], self.options)
            elif len(rows):
                cells[name] = write_numbers(column, positions, values, self.options.decimal or ".")
        return added_rows.assemble(cells, row_index.is_newest_first if len(new_rows) else False)
