"""Describes how a table was interpreted, by column and in a few lines."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaximpute.gap_statistics import find_runs
from jaximpute.messages import format_options, format_truncated_list
from jaximpute.tables.columns import INDEX, SAMPLE
from jaximpute.tables.encoding import Encoding, split_columns
from jaximpute.tables.inference.column_statistics import ColumnStatistics
from jaximpute.tables.inference.keys import IGNORED
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.datetimes import get_date_order
from jaximpute.tables.parsing.numbers import is_missing_token, parse_numbers
from jaximpute.tables.parsing.text import factorize_texts, is_blank, is_text
from jaximpute.tables.parsing.time_formats import describe_format
from jaximpute.tables.schema import Schema
from jaximpute.tables.thresholds import MIN_OBSERVATIONS, STUCK_PROBABILITY
from jaximpute.tables.time_axis import DAY, HOUR, WEEK

_UNITS = {"week": WEEK, "day": DAY, "hour": HOUR, "minute": 60.0, "second": 1.0}
_COUNT_COLUMNS = ["readings", "gaps", "longest_gap"]


def summarize_columns(table: ParsedTable, encoding: Encoding) -> pd.DataFrame:
    """Return the table that `jaximpute.inspect` documents."""
    schema = table.schema
    panel = table.panel
    time_note = _describe_time(table)
    if table.absent_row_count and not table.row_index.is_added.any():
        time_note += f"; {table.absent_row_count:,} absent"
    subject_note = f"{len(table.row_index.subjects):,}"
    rows: dict[str, dict[str, Any]] = {
        name: {"role": "time", "note": time_note} for name in schema.time
    }
    rows |= {
        name: {"role": "subject", "note": subject_note} for name in schema.id if name != SAMPLE
    }
    if schema.variable and schema.value:
        rows |= {schema.variable: {"role": "variable"}, schema.value: {"role": "value"}}
    runs = find_runs(panel, ~panel.observed)
    max_lengths = np.zeros(panel.variable_count, int)
    np.maximum.at(max_lengths, runs.column, runs.length)
    stuck_notes = describe_stuck_sensors(table, encoding)
    for index, column in enumerate(split_columns(panel)):
        name = schema.variables[index]
        kind = encoding.kinds[index]
        labels = dict(schema.labels).get(name)
        notes = [format_truncated_list(labels) if labels else kind.describe()]
        if np.any(kind.find_unfillable_rows(column)):
            notes.append("a gap with a reset is left")
        rows[name] = {
            "role": "predictor" if name in schema.predictors else "filled",
            "kind": kind.name,
            "readings": column.observed.sum(),
            "gaps": (~column.observed).sum(),
            "longest_gap": max_lengths[index],
            "note": "; ".join(filter(None, [*notes, stuck_notes[index]])),
        }
    reasons = dict(schema.excluded_columns)
    rows |= {
        name: {"role": "left alone", "note": reasons.get(name, "")}
        for name in table.passthrough_names
    }
    source = table.layout.source
    for name, row in rows.items():
        if "readings" not in row and name in source.names:
            gap_count = is_blank(source[name]).sum()
            row |= {"readings": len(source) - gap_count, "gaps": gap_count}
    order = [name for name in dict.fromkeys([*source.all_names, *rows]) if name in rows]
    frame = pd.DataFrame.from_dict(rows, "index").reindex(
        order, columns=["role", "kind", *_COUNT_COLUMNS, "note"]
    )
    frame = frame.astype(dict.fromkeys(_COUNT_COLUMNS, "Int64") | {"kind": object, "note": object})
    return frame.fillna({"kind": "", "note": ""}).rename_axis("column")


def summarize_schema(table: ParsedTable, encoding: Encoding) -> list[str]:
    """Return one line each for the time, the subjects and the three roles that are present."""
    schema = table.schema
    kinds = dict(zip(schema.variables, encoding.kinds, strict=True))
    reasons = dict(schema.excluded_columns)
    if schema.across:
        lines = [f"Time: across the headers, {_describe_time(table)}."]
    elif schema.time:
        lines = [f"Time: {_format_keys(schema.time)}, {_describe_time(table)}."]
    else:
        lines = ["Time: none, so rows are equally spaced."]
    if schema.id:
        lines.append(f"Subjects: {len(table.row_index.subjects):,}, by {_format_keys(schema.id)}.")
    roles = {
        "Filled": [
            name if kinds[name].name == "amount" else f"{name} ({kinds[name].name})"
            for name in table.present_variables
            if name not in schema.predictors
        ],
        "Predictors": list(schema.predictors),
        "Left alone": [
            f"{name} ({reasons[name]})" if name in reasons else name
            for name in table.passthrough_names
        ],
    }
    return lines + [
        f"{role}: {format_truncated_list(names)}." for role, names in roles.items() if names
    ]


def describe_unfilled_columns(table: ParsedTable) -> list[str]:
    """Return a note on the columns that keep their gaps although the user did not ask for that.

    They are the excluded columns, and text columns that contain numbers.
    """
    reasons = dict(table.schema.excluded_columns)
    source = table.layout.source
    descriptions = []
    for name in table.passthrough_names:
        reason = reasons.get(name)
        if reason == IGNORED or (
            not reason and not _has_digits(source[name] if name in source else None)
        ):
            continue
        if name not in source:
            descriptions.append(f"{name} ({reason})")
            continue
        gap_count = _count_gaps(source[name], table.layout.options)
        if gap_count:
            gaps = f"{gap_count:,} gap" + ("s" if gap_count > 1 else "")
            descriptions.append(f"{name} ({reason or 'not read as numbers'}; {gaps})")
    if not descriptions:
        return []
    return [
        f"Left alone, with their gaps: {format_truncated_list(descriptions)}. To fill a column of "
        f"numbers, give its kind: {format_options(kinds={'COL': 'amount'})}."
    ]


def describe_stuck_sensors(table: ParsedTable, encoding: Encoding) -> list[str]:
    """Return, for each variable, a note on an improbable run of equal values, or an empty text."""
    return [
        _describe_longest_run(ColumnStatistics(column)) if kind.is_identity else ""
        for column, kind in zip(split_columns(table.panel), encoding.kinds, strict=True)
    ]


def compute_missing_fractions(
    is_missing: Bool[np.ndarray, "rows variables"], max_segment_count: int
) -> Float[np.ndarray, "segments variables"]:
    """Return the fraction of each variable that is missing in each equal segment of the rows."""
    starts = np.unique(np.arange(max_segment_count) * len(is_missing) // max_segment_count)
    lengths = np.diff(starts, append=len(is_missing))
    return np.add.reduceat(is_missing, starts, dtype=float) / lengths[:, None]


def _has_digits(column: pd.Series | None) -> bool:
    """Return whether `column` is numeric, or most of its distinct texts begin with a number."""
    if column is None or not is_text(column):
        return column is not None and column.dtype.kind in "iuf" and bool(column.notna().any())
    texts = factorize_texts(column.iloc[: MIN_OBSERVATIONS**2])[1]
    texts = texts[texts != ""]
    return 2 * texts.str.fullmatch(r"(\W|[A-Z]{3} )?\d+([.,]\d+)?\D*").sum() > len(texts)


def _count_gaps(column: pd.Series, options: ParseOptions) -> int:
    if is_text(column):
        codes, texts = factorize_texts(column)
        return int(is_missing_token(texts, options)[codes].sum())
    return int(np.isnan(parse_numbers(column, options)[0]).sum())


def _describe_longest_run(statistics: ColumnStatistics) -> str:
    """Describe the longest run of equal values if it is improbable. Zero and limits may last."""
    is_repeat = statistics.changes == 0
    if np.count_nonzero(is_repeat) < MIN_OBSERVATIONS // 2:
        return ""
    values = statistics.values
    is_suspect = is_repeat & ~np.isin(statistics.after, [0, values.min(), values.max()])
    starts, ends = np.flatnonzero(np.diff(is_suspect, prepend=False, append=False)).reshape(-1, 2).T
    length = (ends - starts).max(initial=0)
    repeat_rate = (is_repeat.sum() - length + 1) / (len(is_repeat) - length + 1)
    if 2 * length <= MIN_OBSERVATIONS or len(is_repeat) * repeat_rate**length > STUCK_PROBABILITY:
        return ""
    start = starts[(ends - starts).argmax()]
    first, last = np.flatnonzero(statistics.has_next)[[start, start + length - 1]]
    row_count = statistics.rows[last + 1] - statistics.rows[first] + 1
    return (
        f"{length + 1} equal readings ({values[first]:.7g}) in a run of {row_count} rows: was it "
        "stuck?"
    )


def _format_keys(names: Collection[str]) -> str:
    return format_truncated_list("the index" if name.startswith(INDEX) else name for name in names)


def _describe_time(table: ParsedTable) -> str:
    """Describe the step and, unless the cells show it plainly, the format that was chosen."""
    schema = table.schema
    time_format = table.row_index.time_axis.format
    is_inferred = schema.time_kind == "date" and not time_format.startswith(("Y m d", "D"))
    is_plain = len(schema.time) == 1 and "b" in time_format and not get_date_order(time_format)
    if not time_format or not is_inferred or is_plain:
        return _describe_step(schema)
    return f"{_describe_step(schema)}, read as {describe_format(time_format)}"


def _describe_step(schema: Schema) -> str:
    step = schema.step
    unit = ""
    months = schema.grid.months
    if months and months % 12 == 0:
        step = months // 12
        unit = "year"
    elif months:
        step = months
        unit = "month"
    elif schema.time_kind != "number":
        unit = next((name for name, size in _UNITS.items() if step % size == 0), "second")
        step /= _UNITS[unit]
    text = f"{step:.6g}"
    if unit:
        text = unit if step == 1 else f"{text} {unit}s"
    return f"every {text}" if schema.is_regular else f"irregular, typically every {text}"
