"""The layout in which the headers are times, or the last part of a time."""

from __future__ import annotations

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaximpute.tables.columns import UNNAMED, Columns
from jaximpute.tables.inference.headers import find_time_headers
from jaximpute.tables.inference.keys import HEADER_VALUE
from jaximpute.tables.limits import check_size
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.number_writing import write_numbers
from jaximpute.tables.parsing.numbers import parse_numbers
from jaximpute.tables.parsing.text import TEXT, is_blank, is_text
from jaximpute.tables.parsing.variables import parse_variables
from jaximpute.tables.reshape.base import (
    CellMask,
    FilledTable,
    Fills,
    Layout,
    WideTable,
    parse_key_times,
)
from jaximpute.tables.row_index import build_row_index
from jaximpute.tables.schema import Schema
from jaximpute.tables.time_axis import TimeAxis, to_seconds, to_timestamps

# The id that numbers the rows, if no labels distinguish them.
_ROW_NUMBER = "row"


def read_across(
    source: Columns, schema: Schema, options: ParseOptions, read_only: CellMask | None
) -> WideTable:
    """Stack the columns whose headers are times into one variable."""
    check_size(source.frame.size, 1)
    headers = find_time_headers(source.names, has_row_time=len(schema.time) > 1)
    *row_time, header_time = schema.time
    blocks = [source[name] for name in headers]
    if len({block.dtype for block in blocks}) > 1:
        is_numeric = all(block.dtype.kind in "iuf" for block in blocks)
        blocks = [block.astype(np.float64 if is_numeric else TEXT) for block in blocks]
    cells = pd.concat(blocks, ignore_index=True)
    values, is_invalid = parse_numbers(cells, options)
    # A subject without observations could only be filled from the others, so it is omitted.
    is_used = (np.isfinite(values) | is_invalid).reshape(len(headers), -1).any(0)
    used_rows = np.flatnonzero(~is_blank(source[row_time[0]]) if row_time else is_used)
    rows = np.tile(used_rows, len(headers))
    header_indices = np.repeat(np.arange(len(headers)), len(used_rows))
    ids = _select_ids(source, schema, used_rows, list(headers))
    keys = ids | {name: source[name] for name in row_time}
    stacked = {name: column.array.take(rows) for name, column in keys.items()}
    stacked[header_time] = pd.array(list(headers.values()), TEXT).take(header_indices)
    stacked[HEADER_VALUE] = cells.array.take(header_indices * len(source) + rows)
    columns = Columns(pd.DataFrame(stacked, source.frame.index.to_flat_index()[rows]))
    schema = dataclasses.replace(schema, id=tuple(ids), check_subjects=False)
    parsed = parse_variables([(HEADER_VALUE, columns[HEADER_VALUE])], schema, options)
    axis = parse_key_times(columns, schema, options, columns.group_rows(schema.id))
    assert axis is not None
    axis = _unwrap_headers(axis, len(headers), bool(row_time))
    row_index = build_row_index([columns[name] for name in ids], axis, np.ones(len(rows), bool))
    first, *_, last = [*headers, *headers]
    meaning = f"within each {row_time[0]!r}" if row_time else "and each row is a subject"
    notes = [f"Time runs across the headers, from {first} to {last}, {meaning}."]
    empty_count = np.count_nonzero(
        ~source.is_blank_row(np.setdiff1d(np.arange(len(source)), used_rows))
    )
    if empty_count:
        notes.append(
            f"{empty_count:,} row(s) have no reading at any time, and were left as they are."
        )
    used_names = {*headers, *keys}
    other_names = [
        name for name in source.names if name not in used_names and not name.startswith(UNNAMED)
    ]
    layout = AcrossLayout(source, options, read_only, tuple(headers), used_rows)
    return WideTable(schema, columns, row_index, parsed.values, other_names, layout, notes=notes)


@dataclasses.dataclass(frozen=True, eq=False)
class AcrossLayout(Layout):
    """The wide table lists the `used_rows` of each of the `headers` in turn."""

    headers: tuple[str, ...]
    used_rows: Int[np.ndarray, "used"]

    @property
    def can_add_times(self) -> bool:
        return False

    def get_output_names(self, schema: Schema) -> tuple[str, ...]:
        return self.headers

    def select_wide_rows(self, values: np.ndarray) -> np.ndarray:
        return np.tile(values[self.used_rows], len(self.headers))

    def find_writable_rows(self, name: str, can_add_rows: bool) -> Bool[np.ndarray, "rows"] | None:
        masks = [self.get_read_only_rows(header)[self.used_rows] for header in self.headers]
        return ~np.concatenate(masks)

    def restore(self, fills: Fills) -> FilledTable:
        frame = self.source.frame.copy()
        panel_rows = fills.row_index.panel_row.reshape(len(self.headers), -1)
        separator = self.options.decimal or "."
        for name, rows in zip(self.headers, panel_rows, strict=True):
            is_filled = fills.is_filled[rows, 0] & (rows >= 0)
            if is_filled.any():
                values = fills.values[rows[is_filled], 0]
                column = write_numbers(
                    self.source[name], self.used_rows[is_filled], values, separator
                )
                frame.isetitem(self.source.names.index(name), column)
        return FilledTable(frame, np.arange(len(frame)))


def _unwrap_headers(axis: TimeAxis, header_count: int, has_row_time: bool) -> TimeAxis:
    """Move the headers that follow December or midnight, as in Jul to Jun, to the next cycle."""
    has_month_headers = axis.format in ("b", "Y b")
    if not has_month_headers and not has_row_time:
        return axis
    times = axis.times.reshape(header_count, -1).copy()
    steps = np.diff(times[:, 0])
    wraps_once = np.count_nonzero(steps < 0) == 1 and times[-1, 0] < times[0, 0]
    if header_count < 3 or not wraps_once:
        return axis
    wrapped = times[steps.argmin() + 1 :].reshape(-1)
    cycle = pd.DateOffset(years=1) if has_month_headers else pd.Timedelta(days=1)
    wrapped[:] = to_seconds(to_timestamps(wrapped) + cycle)
    return axis._replace(times=times.ravel())


def _select_ids(
    source: Columns, schema: Schema, rows: Int[np.ndarray, "used"], headers: list[str]
) -> dict[str, pd.Series]:
    """Select the labels that distinguish `rows`, and number the rows if they are not enough."""
    row_time = schema.time[:-1]
    labels = [name for name in source.names if source[name].dtype.kind not in "fb"]
    unavailable = {*headers, *schema.time, HEADER_VALUE, _ROW_NUMBER}
    names: list[str] = []
    distinct_count = len(np.unique(source.group_rows(row_time)[rows])) if row_time else 0
    for name in dict.fromkeys([*schema.id, *source.named_levels, *labels]):
        if name in unavailable or name not in source or is_blank(source[name])[rows].any():
            continue
        count = len(np.unique(source.group_rows([*row_time, *names, name])[rows]))
        if count > distinct_count:
            names.append(name)
            distinct_count = count
    ids = {
        name: source[name].astype(TEXT) if is_text(source[name]) else source[name] for name in names
    }
    if distinct_count < len(rows):
        ids[_ROW_NUMBER] = pd.Series(np.arange(1, len(source) + 1))
    return ids
