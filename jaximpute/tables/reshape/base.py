"""The wide form of a table, and the interface of the layout that restores the original."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.errors import OptionError
from jaximpute.tables.columns import Columns
from jaximpute.tables.inference import checks
from jaximpute.tables.inference.subjects import check_subjects
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import parse_times
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.schema import Schema
from jaximpute.tables.time_axis import TimeAxis

type CellMask = Bool[np.ndarray, "source_rows source_columns"]


class FilledTable(NamedTuple):
    """A table with its fills, and the original position of each row, or -1 for an added one."""

    frame: pd.DataFrame
    source: Int[np.ndarray, "rows"]


class Fills(NamedTuple):
    """The cells of a panel, with the index of its rows.

    Attributes:
      is_filled: The cells that have a fill.
      is_known: Those cells, and the observed ones.
    """

    schema: Schema
    row_index: RowIndex
    values: Float[np.ndarray, "rows variables"]
    is_filled: Bool[np.ndarray, "rows variables"]
    is_known: Bool[np.ndarray, "rows variables"]


@dataclasses.dataclass(frozen=True, eq=False)
class Layout(abc.ABC):
    """Where the cells of a wide table are in the user's table.

    Attributes:
      source: The user's table.
      read_only: Its cells that must not be filled, such as a workbook's formulas.
    """

    source: Columns
    options: ParseOptions
    read_only: CellMask | None

    @abc.abstractmethod
    def get_output_names(self, schema: Schema) -> tuple[str, ...]:
        """Return the columns of `source` that receive fills."""

    @abc.abstractmethod
    def find_writable_rows(self, name: str, can_add_rows: bool) -> Bool[np.ndarray, "rows"] | None:
        """Return a mask of the wide rows in which a variable can be filled, or None for all."""

    @abc.abstractmethod
    def restore(self, fills: Fills) -> FilledTable:
        """Return a copy of `source` with the fills."""

    @property
    def can_add_times(self) -> bool:
        """Whether `restore` can add the rows of absent timestamps."""
        return True

    def select_wide_rows(self, values: np.ndarray) -> np.ndarray:
        """Return, from an element for each row of `source`, one for each wide row."""
        return values

    def get_read_only_rows(self, name: str) -> Bool[np.ndarray, "source_rows"]:
        """Return the read-only cells of the column `name` of `source`."""
        if self.read_only is None or name not in self.source.names:
            return np.zeros(len(self.source), bool)
        return self.read_only[:, self.source.names.index(name)]


class WideTable(NamedTuple):
    """A parsed table with one row per subject and time, and one column per variable.

    Attributes:
      schema: The schema that it was read by, with the `time` and `id` of `columns`.
      columns: The keys, and any other columns that have a cell in each row.
      values: The numeric variables.
      other_names: The columns or variables that are not numeric, or not modelled.
      warnings: Doubts about the table that may affect its fills.
      notes: Other facts about how it was read.
    """

    schema: Schema
    columns: Columns
    row_index: RowIndex
    values: dict[str, Float[np.ndarray, "table_rows"]]
    other_names: list[str]
    layout: Layout
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


def parse_key_times(
    columns: Columns, schema: Schema, options: ParseOptions, series: Int[np.ndarray, "rows"] | None
) -> TimeAxis | None:
    """Parse the time columns of `schema`, as they were parsed when it was inferred."""
    if schema.time:
        times = [columns[name] for name in schema.time]
        return parse_times(times, options, schema.time_formats, schema.wraps_at_midnight, series)
    for name in ("time_zone", "time_format"):
        if getattr(options, name) is not None:
            raise OptionError(f"`{name}=` would have no effect: the table has no time column.")
    return None


def parse_and_check_keys(
    columns: Columns,
    schema: Schema,
    options: ParseOptions,
    has_observation: Bool[np.ndarray, "rows"],
) -> tuple[TimeAxis | None, list[str]]:
    """Return the time of each row and any doubts, after checking that the keys identify rows."""
    checks.check_no_total_row(columns, schema, has_observation)
    series = columns.group_rows(schema.series_keys)
    axis = parse_key_times(columns, schema, options, series)
    if axis is not None:
        checks.check_rows_are_dated(columns[schema.time[0]], axis, has_observation)
    doubts = check_subjects(columns, schema, axis, series, options)
    if axis is not None and options.time_zone is None:
        checks.check_no_repeated_hour(columns[schema.time[0]], axis, series)
    return axis, doubts


def find_observed_rows(
    values: dict[str, Float[np.ndarray, "rows"]], row_count: int
) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the rows in which any variable is observed."""
    is_observed = np.zeros(row_count, bool)
    for column in values.values():
        is_observed |= ~np.isnan(column)
    return is_observed
