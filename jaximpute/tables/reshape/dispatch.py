"""Selects the layout that a schema describes."""

from __future__ import annotations

from jaximpute.errors import DataError
from jaximpute.tables.columns import Columns
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.reshape.across import read_across
from jaximpute.tables.reshape.base import CellMask, WideTable
from jaximpute.tables.reshape.long import read_long
from jaximpute.tables.reshape.wide import read_wide
from jaximpute.tables.schema import Schema


def reshape(
    source: Columns, schema: Schema, options: ParseOptions, read_only: CellMask | None = None
) -> WideTable:
    """Parse a table, and give it one row per subject and time and one column per variable.

    Args:
      source: The user's table.
      schema: A fitted schema, or the result of `infer_keys`.
      options: How the table formats its cells.
      read_only: The cells of `source` that must not be filled.

    Raises:
      DataError: If a cell is invalid, or the keys do not identify the rows.
    """
    if not len(source):
        raise DataError("The table has no rows.")
    if schema.across:
        return read_across(source, schema, options, read_only)
    if schema.variable:
        return read_long(source, schema, options, read_only)
    return read_wide(source, schema, options, read_only)
