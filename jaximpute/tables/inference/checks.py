"""Checks on a table's keys. A fault raises an error, and a doubt becomes a note."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from jaxtyping import Bool

from jaximpute.errors import DataError
from jaximpute.messages import format_options, format_truncated_list
from jaximpute.tables.columns import Columns
from jaximpute.tables.inference.time import are_years, find_counter
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.labels import has_labels
from jaximpute.tables.parsing.numbers import find_unit, is_number
from jaximpute.tables.parsing.text import (
    TEXT,
    describe_cells,
    describe_row,
    factorize_patterns,
    factorize_texts,
    is_text,
    match_pattern,
    to_arrow_strings,
)
from jaximpute.tables.parsing.time_fields import MONTH_NAMES
from jaximpute.tables.parsing.time_zones import is_in_transition
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.schema import Schema
from jaximpute.tables.thresholds import DOMINANT_FRACTION, MIN_DISTINCT_VALUES, MIN_OBSERVATIONS
from jaximpute.tables.time_axis import HOUR, TimeAxis, is_regular, to_timestamps

type Mask = Bool[np.ndarray, "rows"]

_TOTAL = r"((grand |sub-?)?totals?( for .*)?|totale|totaal|gesamt|summe|sum) ?:?"
# These can also be a grade or a state, so they count only in the last row that has observations.
_AVERAGE = "(average|mean) ?:?"
_MONTH = "|".join(name[:3] for name in MONTH_NAMES)
_DATE_FRAGMENT = (
    rf"(.*\D)?(19|20)\d\d.*|\d\d/\d\d|\dq\d\d|q\d\W\d\d|({_MONTH})\w* \d+|\d+\W({_MONTH})\w*"
)


def check_no_total_row(columns: Columns, schema: Schema, has_observation: Mask) -> None:
    """Raise `DataError` for a row of totals, which would pass for another subject or time."""
    rows = np.flatnonzero(has_observation)
    if len(has_observation) < 3 or not len(rows):
        return
    # Rows are labelled in their keys, or in the first column that varies.
    first_name = next((name for name in columns.names if _varies(columns[name], rows)), None)
    for name in dict.fromkeys([*schema.id, *schema.time, *columns.levels, first_name]):
        if name is None or name == schema.variable or not has_labels(columns[name]):
            continue
        codes, patterns = factorize_patterns(columns[name])
        is_total = match_pattern(patterns, _TOTAL)[codes]
        is_total[rows[-1]] |= match_pattern(patterns, _AVERAGE)[codes[rows[-1]]]
        if is_total.any():
            codes = factorize_texts(columns[name])[0]
            is_total &= (np.bincount(codes) == 1)[codes]  # A label with a series is a subject.
        if (is_total & has_observation).any():
            raise DataError(
                f"{describe_cells(columns[name], is_total & has_observation)} looks like a row of "
                "totals. Remove it, or rename it."
            )


def check_rows_are_dated(column: pd.Series, axis: TimeAxis, has_observation: Mask) -> None:
    """Raise `DataError` if most rows that have observations have no time."""
    is_undated = has_observation & np.isnan(axis.times)
    if 2 * np.count_nonzero(is_undated) > np.count_nonzero(has_observation):
        raise DataError(
            f"Most rows with readings have no time: {describe_cells(column, is_undated)}. Give "
            "each its time or, if the rows are equally spaced, pass `time=False`."
        )


def check_no_repeated_hour(column: pd.Series, axis: TimeAxis, series: np.ndarray) -> None:
    """Raise `DataError` if naive times repeat where clocks go back, and seldom elsewhere."""
    if axis.kind != "date" or axis.offsets is not None:
        return
    # Only a few times can be in such an hour, early on a Sunday: 1970 began on a Thursday.
    hours = axis.times / HOUR % (7 * 24) - 3 * 24
    rows = np.flatnonzero((hours >= 0) & (hours < 24))
    keys = pd.DataFrame({"series": series[rows], "time": axis.times[rows]})
    repeated_rows = rows[keys.duplicated().to_numpy()]
    if not len(repeated_rows):
        return
    is_repeated = np.zeros(len(column), bool)
    is_repeated[repeated_rows] = is_in_transition(axis.times[repeated_rows], is_repeated=True)
    if np.count_nonzero(is_repeated) >= DOMINANT_FRACTION * len(repeated_rows):
        raise DataError(
            f"{describe_cells(column, is_repeated)} occurs twice, as when clocks go back. Name "
            "the zone, as in `time_zone='Europe/Berlin'`, or pass `time_zone='UTC'` if both rows "
            "have the same time."
        )


def describe_key_doubts(columns: Columns, schema: Schema, row_index: RowIndex) -> Iterator[str]:
    """Yield a note on undated rows, and on ids that may belong to one subject."""
    unused_rows = np.flatnonzero(row_index.panel_row < 0)
    undated_rows = unused_rows[~columns.is_blank_row(unused_rows)]
    if schema.time and len(undated_rows):
        keys = "time or no id" if schema.id else "time"
        first = describe_row(columns[schema.time[0]], undated_rows[0])
        yield (
            f"{len(undated_rows):,} undated row(s) passed through unchanged: they have no {keys}. "
            f"The first is {first}."
        )
    for level, name in enumerate(schema.id):
        ids = row_index.subjects.get_level_values(level).unique()
        if ids.dtype.kind != "O":
            continue
        texts = pd.Series(ids.astype(str), dtype=TEXT)
        normalized = texts.str.lower().str.strip().str.replace(r"[\s_]+", " ", regex=True)
        is_similar = normalized.duplicated(keep=False)
        groups = texts[is_similar].groupby(normalized[is_similar])
        if is_similar.any():
            listed = format_truncated_list(" and ".join(map(repr, group)) for _, group in groups)
            yield (
                f"Ids in {name!r} that differ only in case or spacing were taken as separate "
                f"subjects: {listed}."
            )


def describe_time_doubts(
    columns: Columns, schema: Schema, row_index: RowIndex, options: ParseOptions
) -> Iterator[str]:
    """Yield a note on repeated times, and on an inferred time that may be wrong."""
    intervals = row_index.intervals
    repeat_count = np.count_nonzero(intervals == 0)
    if schema.check_subjects and repeat_count > (1 - DOMINANT_FRACTION) * len(row_index.table_row):
        yield (
            f"{repeat_count:,} row(s) repeat the time of another, and were taken as readings of "
            "one subject."
        )
    if not schema.check_time:
        return
    axis = row_index.time_axis
    if not schema.time:
        names = [name for name in columns.names if name not in schema.keys]
        counter = find_counter(columns, names, columns.group_rows(schema.id), options)
        if counter:
            advice = format_options(time=counter.name)
            yield f"Rows were taken as equally spaced. If they are not, pass {advice}."
            return
        text_name = next((name for name in names if _may_be_unparsed_times(columns[name])), None)
        if text_name:
            yield (
                f"Rows were taken as equally spaced, since {text_name!r} is in no known date "
                "format. If it holds times, pass `time_format=`. Otherwise pass `time=False`."
            )
    elif axis.kind == "number" and are_years(axis.times) and not is_regular(intervals):
        yield (
            f"{schema.time[0]!r} was taken as the time, in years at uneven steps. Confirm that "
            f"with {format_options(time=schema.time)} or, if it holds readings, pass `time=False`."
        )


def describe_skipped_hours(row_index: RowIndex) -> Iterator[str]:
    """Yield a note if the only added rows of a gap lie in an hour that clocks skip."""
    axis = row_index.time_axis
    if axis.kind != "date" or axis.offsets is not None:
        return
    edges = np.flatnonzero(np.diff(row_index.is_added)) + 1
    starts, ends = axis.times[edges].reshape(-1, 2).T
    starts = starts[ends - starts == HOUR]
    starts = starts[is_in_transition(starts, is_repeated=False)]
    if len(starts):
        yield (
            f"Added the hour from {to_timestamps(starts)[0]}. If the clocks went forward then, "
            "name the zone with `time_zone=`."
        )


def _may_be_unparsed_times(column: pd.Series) -> bool:
    """Return whether `column` is distinct texts, each with a year or a day and a month."""
    if not is_text(column) or len(column) < MIN_DISTINCT_VALUES:
        return False
    sample = column.iloc[:MIN_OBSERVATIONS]
    texts = factorize_texts(sample)[1]
    if len(texts) < len(sample) or any(map(is_number, texts)) or any(find_unit(texts)):
        return False
    return bool(match_pattern(texts, _DATE_FRAGMENT).all())


def _varies(column: pd.Series, rows: np.ndarray) -> bool:
    if not is_text(column):
        return True
    texts = to_arrow_strings(column)
    return bool(pc.not_equal(texts, texts[rows[0]]).to_numpy(False)[rows].any())
