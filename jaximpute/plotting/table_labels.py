"""The times and subject ids of a parsed table, as a figure shows them."""

from __future__ import annotations

import numpy as np
from jaxtyping import Int, Shaped

from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.time_axis import HOUR, to_timestamps


def get_time_axis(table: ParsedTable, rows: slice) -> tuple[Shaped[np.ndarray, "rows"], str]:
    """Return the x coordinates of `rows` and their unit. Without times, rows count from 1."""
    time_axis = table.row_index.time_axis
    if not table.schema.time:
        return time_axis.times[rows] + 1, "row"
    unit = "hours" if time_axis.kind == "duration" else ""
    return time_axis.to_plot_units(time_axis.local_times[rows]), unit


def format_time(table: ParsedTable, row: int) -> str:
    """Format the time of a panel row for a title or a message."""
    time_axis = table.row_index.time_axis
    if not table.schema.time:
        return f"row {time_axis.times[row] + 1:.0f}"
    if time_axis.kind == "date":
        timestamp = to_timestamps(time_axis.local_times[[row]]).iloc[0]
        return str(timestamp).removesuffix(" 00:00:00")
    if time_axis.kind == "duration":
        return f"{time_axis.times[row] / HOUR:g} hours"
    return f"{time_axis.times[row]:.10g}"


def format_subject_ids(
    table: ParsedTable, subjects: Int[np.ndarray, "subjects"] | slice
) -> list[tuple[str, ...]]:
    """Return the id of each of `subjects`, as a string for each id column."""
    formatted_ids = []
    for subject_id in table.row_index.subjects[subjects].tolist():
        components = subject_id if isinstance(subject_id, tuple) else (subject_id,)
        formatted_ids.append(tuple(map(str, components)))
    return formatted_ids
