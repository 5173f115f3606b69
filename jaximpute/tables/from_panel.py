"""Writes the fills of a panel into the user's table."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.tables.columns import Columns
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.text import TEXT, is_blank
from jaximpute.tables.reshape.base import FilledTable, Fills


def from_panel(
    table: ParsedTable,
    values: Float[np.ndarray, "rows variables"],
    is_filled: Bool[np.ndarray, "rows variables"],
) -> FilledTable:
    """Return a copy of the user's table, in its own layout, with `values` where `is_filled`.

    `values` must also hold the observations of `table.panel`.
    """
    is_known = is_filled | table.panel.observed
    return table.layout.restore(Fills(table.schema, table.row_index, values, is_filled, is_known))


def add_fill_flags(table: ParsedTable, result: FilledTable) -> FilledTable:
    """Add a boolean column ``<name>_filled`` for each column that can receive fills."""
    before = table.layout.source
    after = Columns(result.frame)
    frame = result.frame.copy()
    for name in before.names:
        if name not in table.output_names or table.layout.get_read_only_rows(name).all():
            continue
        old_texts = before[name].astype(TEXT).fillna("").to_numpy(object)[result.source]
        new_texts = after[name].astype(TEXT).fillna("").to_numpy(object)
        is_changed = (new_texts != old_texts) | (result.source < 0)
        frame[Columns(frame).get_unused_name(f"{name}_filled")] = is_changed & ~is_blank(
            after[name]
        )
    return result._replace(frame=frame)
