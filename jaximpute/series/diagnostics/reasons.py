"""The reasons for which a gap is left or treated specially, as messages and as a table."""

from __future__ import annotations

import enum
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaximpute.gap_statistics import find_runs
from jaximpute.messages import format_options, format_truncated_list
from jaximpute.tables.parsed_table import ParsedTable

CellMask = Bool[np.ndarray, "rows columns"]


class GapReason(enum.Enum):
    """Why a gap gets no fill, or not the model's. The value is its `reason` in `diagnose`."""

    MAX_GAP = "longer than max_gap"
    EXTRAPOLATE = "outside the readings"
    LEADING_GAP = "no earlier reading"
    EMPTY_SUBJECT = "subject has no readings"
    UNOBSERVED_LEVEL = "never observed at this level"
    BLANK_FLAG = "single value, mostly blank"
    BACKLOG = "next reading includes the gap"
    RESET = "total was reset"
    JUMP = "jump"


_GAP_DESCRIPTIONS = {
    GapReason.LEADING_GAP: "in gaps that have no earlier reading to carry forward",
    GapReason.EMPTY_SUBJECT: "of {subject_count:,} subject(s) that have no reading in any column",
    GapReason.UNOBSERVED_LEVEL: "at a level of another column at which there is never a reading",
    GapReason.BLANK_FLAG: "in columns that have a single value and are mostly blank",
    GapReason.BACKLOG: "in gaps that the next reading includes",
    GapReason.RESET: "in gaps in which a total was reset",
}


def describe_unfilled_cells(table: ParsedTable, reason: GapReason, mask: CellMask) -> str:
    """Return a message that counts the cells of `mask`, which are left missing for `reason`."""
    subject_count = len(np.unique(table.panel.subject_of_row[mask.any(axis=1)]))
    description = _GAP_DESCRIPTIONS[reason].format(subject_count=subject_count)
    message = f"Left {np.count_nonzero(mask):,} cells {description} {_count_gaps(table, mask)}."
    if reason is GapReason.LEADING_GAP:
        return message
    return f"{message} {format_options(unsupported='fill')} fills them."


def describe_jumps(table: ParsedTable, mask: CellMask) -> str:
    """Return a message that counts the cells of `mask`, which lie in gaps with a jump."""
    return (
        f"Filled {np.count_nonzero(mask):,} cells from one end of their gap, because the readings "
        f"jump across it {_count_gaps(table, mask)}. Their intervals span both levels."
    )


def list_gaps(table: ParsedTable, masks: Mapping[GapReason, CellMask]) -> pd.DataFrame:
    """Return the table that `Imputer.diagnose` documents, with a row for each run in `masks`."""
    reasons: list[str] = []
    runs = [np.zeros((3, 0), int)]
    for reason, mask in masks.items():
        runs.append(np.array(find_runs(table.panel, mask)))
        reasons += [reason.value] * runs[-1].shape[1]
    start_rows, columns, lengths = np.hstack(runs)
    order = np.lexsort((columns, start_rows))
    start_rows = start_rows[order]

    ids = [None] * len(start_rows)
    if table.schema.id:
        ids = table.row_index.subjects[table.panel.subject_of_row[start_rows]].to_flat_index()
    gaps = {
        "id": ids,
        "column": np.array(table.schema.variables)[columns[order]],
        "start": _get_time_labels(table, start_rows),
        "end": _get_time_labels(table, start_rows + lengths[order] - 1),
        "reason": np.array(reasons, str)[order],
    }
    return pd.DataFrame(gaps)


def _count_gaps(table: ParsedTable, mask: CellMask) -> str:
    """Format the number of gaps in `mask`, and their columns."""
    gap_count = len(find_runs(table.panel, mask).start)
    names = [table.schema.variables[index] for index in np.flatnonzero(mask.any(axis=0))]
    gaps = "1 gap" if gap_count == 1 else f"{gap_count:,} gaps"
    return f"({gaps} in {format_truncated_list(names)})"


def _get_time_labels(table: ParsedTable, rows: Int[np.ndarray, "gaps"]) -> pd.Series:
    """Return the times of `rows` in the table's format, or their positions within the subject."""
    if not table.schema.time or len(rows) == 0:
        return pd.Series(table.row_index.time_axis.times[rows].astype(int))
    keys = table.get_keys(rows)
    time_columns = [keys[name] for name in table.schema.time]
    if len(time_columns) == 1:
        return time_columns[0]
    return pd.Series(list(zip(*time_columns, strict=True)))
