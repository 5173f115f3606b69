"""Detects subjects that no id distinguishes. As one series, each would be filled from the others.

A grouping of the rows is proposed by an exact property: it makes repeated times unique, or its
labels alternate or come in blocks. It is accepted if it reduces the held-out error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import pdtr

from jaximpute.errors import DataError
from jaximpute.messages import format_options
from jaximpute.tables.columns import (
    INDEX,
    Columns,
    combine_codes,
    count_duplicates,
    diff_within,
    is_constant_within,
)
from jaximpute.tables.inference.groupings import Grouping, find_groupings, iterate_with_pairs
from jaximpute.tables.inference.holdout import is_significantly_lower, predict_from_neighbors
from jaximpute.tables.inference.time import parse_numeric_dates
from jaximpute.tables.limits import SAMPLE_COLUMNS, SAMPLE_ROWS
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.numbers import parse_numbers
from jaximpute.tables.parsing.text import is_blank
from jaximpute.tables.schema import Schema
from jaximpute.tables.thresholds import (
    DOMINANT_FRACTION,
    MAJORITY,
    SIGNIFICANCE,
    STEP_TOLERANCE,
    SUBJECT_ERROR_RATIO,
)
from jaximpute.tables.time_axis import TimeAxis, compute_median_step, is_regular, to_timestamps

type Codes = Int[np.ndarray, "rows"]
type Values = Float[np.ndarray, "rows"]

_REPEATED_TIMES = "Times repeat, once for each value of"
_SMOOTHER = "The readings are far smoother within each value of"


class _Rows(NamedTuple):
    """A table's rows, in order of time within each of its known `series`."""

    series: Codes
    times: Values
    get_variables: Callable[[], dict[str, Values]]
    table_rows: Codes

    @property
    def timestamps(self) -> Codes:
        """A code that is shared by the rows of one series and time."""
        return combine_codes(self.series, pd.factorize(self.times)[0])

    def take(self, rows: Codes) -> _Rows:
        return _Rows(self.series[rows], self.times[rows], self.get_variables, self.table_rows[rows])


class _Detection(NamedTuple):
    """A grouping into subjects, the evidence, and the time if that had to be found too."""

    grouping: Grouping
    evidence: str
    time: tuple[str, ...] = ()
    is_certain: bool = True


def check_subjects(
    columns: Columns, schema: Schema, axis: TimeAxis | None, series: Codes, options: ParseOptions
) -> list[str]:
    """Raise `DataError` if the table has more subjects than `schema` distinguishes.

    Once the user has named an id or a model is fitted, only repeated times are evidence.

    Args:
      columns: The table, before it is reshaped.
      schema: Its keys.
      axis: The time of each row, if it has one.
      series: A code for each row, by `schema.series_keys`.
      options: How the table formats its cells.

    Returns:
      A note, if the evidence could equally come from the parts of a date.
    """
    names = [name for name in columns.all_names if name not in (*schema.keys, schema.value)]
    if columns.frame.index.nlevels == 1 and columns.frame.index.is_unique:
        names = [name for name in names if name not in columns.levels]
    is_settled = bool(schema.id or schema.variables)
    if not schema.check_subjects or not names or (is_settled and axis is None):
        return []
    rows = _sort_rows(columns, schema, axis, series, options)
    if len(rows.times) < 2 or (is_settled and not _do_times_repeat(rows.timestamps)):
        return []
    groupings = find_groupings(columns, names, rows.table_rows, options)
    if axis is None:
        detection = _detect_without_times(columns, rows, groupings, options)
    else:
        detection = _detect_key(rows, groupings)
        if not detection and not is_settled:
            is_proposed = functools.partial(_is_proposed, rows, axis.take(rows.table_rows))
            detection = _detect_smoother(rows, groupings, is_proposed)
    if not detection:
        return []
    message = _format_advice(columns, schema, detection, rows)
    if detection.is_certain:
        raise DataError(message)
    return [f"The table was read as one series. {message}"]


def _sort_rows(
    columns: Columns, schema: Schema, axis: TimeAxis | None, series: Codes, options: ParseOptions
) -> _Rows:
    @functools.cache
    def get_variables() -> dict[str, Values]:
        variables: dict[str, Values] = {}
        for name in [schema.value] if schema.value else columns.names:
            if name not in schema.keys and len(variables) <= SAMPLE_COLUMNS:
                values = parse_numbers(columns[name], options)[0]
                if np.isfinite(values).any():
                    variables[name] = values
        return variables

    times = np.arange(len(columns), dtype=float) if axis is None else axis.times
    rows = np.flatnonzero(~np.isnan(times))
    if axis is None:
        rows = rows[~columns.is_blank_row(rows)]
    rows = rows[np.lexsort((times[rows], series[rows]))]
    return _Rows(series[rows], times[rows], get_variables, rows)


def _do_times_repeat(timestamps: Codes) -> bool:
    """Return whether most rows share their time with another."""
    return bool(np.mean(np.bincount(timestamps)[timestamps] > 1) > MAJORITY)


def _is_key(timestamps: Codes, codes: Codes) -> bool:
    """Return whether `codes` distinguish nearly all the rows that share a time."""
    duplicate_count = len(timestamps) - 1 - timestamps.max()
    return count_duplicates(timestamps, codes) < (1 - DOMINANT_FRACTION) * duplicate_count


def _is_full_panel(timestamps: Codes, grouping: Grouping) -> bool:
    """Return whether `grouping` is a key, and most of its subjects have a row at most times."""
    is_dense = 2 * len(timestamps) >= (timestamps.max() + 1) * grouping.group_count
    return is_dense and _do_times_repeat(timestamps) and _is_key(timestamps, grouping.codes)


def _detect_key(rows: _Rows, groupings: Sequence[Grouping]) -> _Detection | None:
    """Find a minimal set of columns that makes repeated times unique."""
    timestamps = rows.timestamps
    sizes = np.bincount(timestamps)
    if not groupings or np.mean(sizes[timestamps] == 1) >= DOMINANT_FRACTION:
        return None
    selected = list(groupings)
    for candidate in reversed(groupings):
        others = [other for other in selected if other is not candidate]
        if others and _is_key(timestamps, functools.reduce(Grouping.join, others).codes):
            selected = others
    key = functools.reduce(Grouping.join, selected)
    if not _is_key(timestamps, key.codes):
        return None
    # Any column with many values is a key by chance. Random labels would leave this many ties.
    match_probability = np.square(np.bincount(key.codes) / len(timestamps)).sum()
    expected_count = match_probability * (sizes * (sizes - 1) / 2).sum()
    p_value = pdtr(count_duplicates(timestamps, key.codes), expected_count)
    is_beyond_chance = p_value < SIGNIFICANCE / len(groupings) ** len(key.names)
    if (
        is_beyond_chance
        or _is_full_panel(timestamps, key)
        or _is_smoother(rows, key, None, ratio=1)
    ):
        return _Detection(key, _REPEATED_TIMES)
    return None


def _detect_smoother(
    rows: _Rows,
    groupings: Sequence[Grouping],
    is_proposed: Callable[[Grouping], bool],
    excluded_names: Sequence[str] = (),
) -> _Detection | None:
    """Find the proposed grouping that predicts far better than one series, and than any other."""
    best = None
    for grouping in iterate_with_pairs(groupings):
        if _is_staggered_panel(rows, grouping):
            return _Detection(grouping, "Times nearly repeat, once for each value of")
        if is_proposed(grouping) and _is_smoother(
            rows, grouping, best, SUBJECT_ERROR_RATIO, excluded_names
        ):
            best = grouping
    return None if best is None else _Detection(best, _SMOOTHER)


def _is_staggered_panel(rows: _Rows, grouping: Grouping) -> bool:
    """Return whether the subjects are read one after another, in short and regular rounds."""
    if not grouping.is_round_robin:
        return False
    steps = diff_within(combine_codes(rows.series, grouping.codes), rows.times)
    max_duration = STEP_TOLERANCE * compute_median_step(steps)
    intervals = np.abs(np.diff(rows.times))
    rounds = np.append(0, np.cumsum(intervals > max_duration))
    mean_duration = intervals[intervals <= max_duration].sum() / (rounds[-1] + 1)
    return is_regular(steps) and mean_duration <= max_duration and _is_full_panel(rounds, grouping)


def _is_proposed(rows: _Rows, axis: TimeAxis, grouping: Grouping) -> bool:
    """Return whether the times permit `grouping` to be subjects, and not a state of one series."""
    if axis.kind == "date" and _follows_calendar(axis, grouping):
        return False
    steps = np.diff(rows.times)
    if not is_regular(steps[np.diff(rows.series) == 0]):
        return True
    # On one regular clock, subjects share times, alternate, or are separated by interruptions.
    steps_between = steps[np.diff(grouping.codes) != 0]
    is_interrupted = (steps_between > compute_median_step(steps) * (1 + STEP_TOLERANCE)).all()
    return (
        _is_key(rows.timestamps, grouping.codes)
        or grouping.is_round_robin
        or bool(grouping.is_contiguous and is_interrupted)
    )


def _follows_calendar(axis: TimeAxis, grouping: Grouping) -> bool:
    """Return whether the label is a function of the hour, the weekday, the month or the year."""
    rows = np.arange(0, len(axis.times), max(1, len(axis.times) // SAMPLE_ROWS))
    dates = to_timestamps(axis.local_times[rows]).dt
    for field in (dates.hour, dates.day_of_week, dates.day, dates.month, dates.year):
        # Subjects that alternate every hour, or have a month each, are such functions too.
        is_arranged = grouping.is_round_robin or grouping.is_contiguous
        is_cycle = not is_arranged or field.nunique() == grouping.group_count
        if is_cycle and is_constant_within(field.to_numpy(np.int64), grouping.codes[rows]):
            return True
    return False


def _detect_without_times(
    columns: Columns, rows: _Rows, groupings: Sequence[Grouping], options: ParseOptions
) -> _Detection | None:
    """Find a column that is a time within each subject, or subjects in blocks or in turn."""
    doubt = None
    counter_names: list[str] = []
    for counter in sorted(groupings, key=lambda other: not _is_date(columns, other, options)):
        if counter.values is None:
            continue
        is_date = _is_date(columns, counter, options)
        labels = [other for other in groupings if other is not counter]
        if not is_date:
            labels = [other for other in labels if _increases_within(other, counter.values)]
        if labels:
            counter_names += counter.names
        order = np.lexsort((counter.values, rows.series))
        sorted_rows = rows._replace(times=counter.values).take(order)
        detection = _detect_key(sorted_rows, [label.take(order) for label in labels])
        if not detection:
            continue
        detection = detection._replace(time=counter.names)
        key = detection.grouping
        is_contiguous = key.take(np.argsort(order)).is_contiguous
        # A month beside a year, or an hour beside a day, also makes the times unique.
        if key.is_text and not key.is_calendar:
            return detection
        may_be_id = not key.is_calendar or (is_contiguous and not _is_date(columns, key, options))
        if may_be_id and _is_smoother(sorted_rows, key, None, SUBJECT_ERROR_RATIO, counter.names):
            return detection
        if not key.is_calendar and is_contiguous and (is_date or not counter.is_calendar):
            doubt = detection._replace(is_certain=False)

    def is_proposed(grouping: Grouping) -> bool:
        if grouping.is_calendar:  # Ids can be 1 to 12 too, but their blocks do not recur.
            is_numbered = grouping.values is not None and not _is_date(columns, grouping, options)
            return is_numbered and grouping.is_contiguous
        return grouping.is_contiguous or grouping.is_round_robin

    candidates = [other for other in groupings if is_proposed(other)]
    smoother = _detect_smoother(rows, groupings, is_proposed, counter_names)
    return _detect_restarts(rows, candidates) or smoother or doubt


def _detect_restarts(rows: _Rows, groupings: Sequence[Grouping]) -> _Detection | None:
    """Find blocks in each of which a column increases anew, as a subject's time does."""
    for grouping in groupings:
        is_boundary = np.diff(grouping.codes) != 0
        for name, values in rows.get_variables().items() if grouping.is_contiguous else ():
            steps = np.diff(values[rows.table_rows])
            restarts = (steps[is_boundary] < 0).all() and (steps[~is_boundary] > 0).all()
            # The hours of each day restart too, but they are regular and the values continue.
            if restarts and (
                not is_regular(steps) or _is_smoother(rows, grouping, None, 1, [name])
            ):
                return _Detection(grouping, "A time restarts at each value of", (name,))
    return None


def _is_date(columns: Columns, grouping: Grouping, options: ParseOptions) -> bool:
    return any(parse_numeric_dates(columns[name], options) for name in grouping.names)


def _increases_within(grouping: Grouping, values: Values) -> bool:
    steps = diff_within(grouping.codes, values)
    return bool((steps > 0).all()) and is_regular(steps)


def _is_smoother(
    rows: _Rows,
    grouping: Grouping,
    baseline: Grouping | None,
    ratio: float,
    excluded_names: Sequence[str] = (),
) -> bool:
    """Return whether `grouping` reduces the error of `baseline` in at least half the variables."""
    # The predictions differ only near a change of label, so the other rows are omitted.
    changes = np.flatnonzero(np.diff(grouping.codes))[: SAMPLE_ROWS + 2 * grouping.group_count]
    sample = np.unique((changes[:, None] + np.arange(-1, 3)).clip(0, len(rows.times) - 1))
    rows = rows.take(sample)
    if grouping.is_contiguous:
        # In elapsed time, an interruption between two blocks would hide the jump across it.
        rows = rows._replace(times=sample.astype(float))
    groups = combine_codes(rows.series, grouping.codes[sample])
    baseline_groups = (
        combine_codes(rows.series, baseline.codes[sample]) if baseline else rows.series
    )
    results = []
    for name, all_values in rows.get_variables().items():
        values = all_values[rows.table_rows]
        errors = np.abs(predict_from_neighbors(groups, rows.times, values) - values)
        # A variable that is constant within each label only restates it.
        if name not in excluded_names and (errors > 0).any():
            predictions = predict_from_neighbors(baseline_groups, rows.times, values)
            results.append(is_significantly_lower(errors, np.abs(predictions - values), ratio))
    return bool(results) and 2 * sum(results) >= len(results)


def _format_advice(columns: Columns, schema: Schema, detection: _Detection, rows: _Rows) -> str:
    grouping = detection.grouping
    names = sorted(grouping.names, key=columns.all_names.index)
    time_option = {"time": detection.time} if detection.time else {}
    verb = "fit a new model with" if schema.variables else "pass"
    sentences = [
        f"{detection.evidence} {' and '.join(map(repr, names))}. If those are separate subjects, "
        f"{verb} {format_options(id=[*schema.id, *names], **time_option)}."
    ]
    for name in names:
        if is_blank(columns[name].iloc[rows.table_rows]).any():
            sentences.append(f"Every row will then need its {name!r}, which some lack.")
    if len(names) == 1 and schema.time and not schema.variables and detection.evidence != _SMOOTHER:
        variables = [name for name in rows.get_variables() if name not in names]
        are_hours = grouping.values is not None and (np.abs(grouping.values - 12) <= 12).all()
        if grouping.is_text and len(variables) == 1 and not schema.variable:
            options = format_options(variable=names, value=variables)
            sentences.append(f"If they are variables, pass {options} instead.")
        elif are_hours and len(schema.time) == 1 and not names[0].startswith(INDEX):
            options = format_options(time=[*schema.time, *names])
            sentences.append(f"If they are hours, pass {options} instead.")
    if not schema.id and not schema.variables:
        sentences.append("If the table is one series, pass `id=False`.")
    return " ".join(sentences)
