"""Runs the steps from a frame to a panel: `reshape`, `infer_schema` and `to_panel`."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool

from jaximpute.tables.columns import Columns
from jaximpute.tables.infer_schema import infer_schema
from jaximpute.tables.inference.frequency import check_frequency
from jaximpute.tables.inference.keys import ColumnOptions
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.numbers import infer_decimal_separator
from jaximpute.tables.reshape.base import CellMask
from jaximpute.tables.reshape.dispatch import reshape
from jaximpute.tables.schema import Schema
from jaximpute.tables.to_panel import to_panel


def read_table(
    columns: Columns,
    schema: Schema,
    options: ParseOptions,
    column_options: ColumnOptions | None = None,
    add_rows: bool | None = None,
    read_only: CellMask | None = None,
    is_context: Bool[np.ndarray, "rows"] | None = None,
) -> ParsedTable:
    """Convert a table to a panel.

    Args:
      columns: The user's table.
      schema: A fitted schema, or one from `infer_keys`, which is then completed from the table.
      options: How the table formats its cells.
      column_options: The user's options, for completing `schema`.
      add_rows, is_context: See `to_panel`.
      read_only: The cells that must not be filled.
    """
    excluded = dict(schema.excluded_columns)
    parsed_columns = (columns[name] for name in columns.names if name not in excluded)
    table = reshape(columns, schema, infer_decimal_separator(options, parsed_columns), read_only)
    if schema.variables:
        check_frequency(schema, table.row_index)
    else:
        schema = infer_schema(table, column_options or ColumnOptions())
    return to_panel(table, schema, add_rows, is_context)
