"""A table as a `Panel`, with what is needed to find each cell in the table again."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaximpute.panel import Panel
from jaximpute.tables.columns import Columns
from jaximpute.tables.reshape.added_rows import write_added_times
from jaximpute.tables.reshape.base import Layout
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.schema import Schema


@dataclasses.dataclass(frozen=True, eq=False)
class ParsedTable:
    """The result of `to_panel`.

    Attributes:
      target_mask: The gaps that can receive a fill in the user's table.
      columns: The keys of the wide table, whose rows `row_index` maps to the panel's.
      layout: It restores the user's table.
      present_variables: The variables that this table has, in its own order.
      passthrough_names: The columns, or variables of a long table, that are not modelled.
      absent_row_count: The number of timestamps that a regular series lacks.
      notes: What the user should know about how the table was read.
      subject_variables: For an xarray with dimensions of subjects, the variables that have all of
        those. Its other variables are repeated for each subject.
    """

    schema: Schema
    panel: Panel
    target_mask: Bool[np.ndarray, "rows variables"]
    columns: Columns
    row_index: RowIndex
    layout: Layout
    present_variables: list[str]
    passthrough_names: list[str]
    absent_row_count: int
    notes: tuple[str, ...]
    subject_variables: tuple[str, ...] | None = None

    @property
    def output_names(self) -> tuple[str, ...]:
        """The columns of the user's table that receive fills."""
        return self.layout.get_output_names(self.schema)

    def get_keys(self, rows: Int[np.ndarray, "selected"]) -> dict[str, pd.Series]:
        """Return the id and time columns at these panel rows, in the table's own format."""
        table_rows = self.row_index.table_row[rows]
        keys = {
            name: self.columns[name].iloc[table_rows].reset_index(drop=True)
            for name in (*self.schema.id, *self.schema.time)
        }
        times = {name: self.columns[name] for name in self.schema.time}
        return keys | write_added_times(times, keys, self.row_index, rows, self.layout.options)
