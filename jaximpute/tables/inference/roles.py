"""Decides whether each column that is not a key is filled, is a predictor, or is excluded."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute.errors import DataError
from jaximpute.tables.inference.column_statistics import ColumnStatistics
from jaximpute.tables.inference.holdout import is_significantly_lower, predict_from_neighbors
from jaximpute.tables.inference.keys import ColumnOptions
from jaximpute.tables.limits import MAX_FILLED_LABELS, MAX_PREDICTOR_LABELS, SAMPLE_ROWS
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.labels import has_labels, parse_labels
from jaximpute.tables.row_index import RowIndex
from jaximpute.tables.thresholds import (
    DOMINANT_FRACTION,
    MAX_LEVELS,
    MIN_DISTINCT_VALUES,
    MIN_IDENTIFIER_DIGITS,
    MIN_OBSERVATIONS,
    SPARSE_FRACTION,
    YEAR_RANGE,
)
from jaximpute.tables.time_axis import YEAR, TimeAxis, is_regular, to_timestamps

type Labels = dict[str, tuple[str, ...]]


def find_exclusion_reason(
    statistics: ColumnStatistics, is_sampled: Bool[np.ndarray, "rows"], axis: TimeAxis
) -> str | None:
    """Return why a numeric column has no values between its observations, or None if it has.

    Args:
      statistics: Those of the column.
      is_sampled: The rows in which a varying, mostly observed column has an observation.
      axis: The time of each row.
    """
    if _is_event_record(statistics, is_sampled):
        return "a record of events"
    if _is_identifier(statistics):
        return "an identifier"
    if axis.kind == "date" and _is_date_part(statistics, axis):
        return "a part of the date"
    return None


def select_label_columns(
    columns: dict[str, pd.Series],
    row_index: RowIndex,
    column_options: ColumnOptions,
    parse_options: ParseOptions,
) -> Labels:
    """Return the labels of the text columns that the user named, and of useful predictors.

    Labels are in order of time, so that the order of the table's rows has no effect.
    """
    named = {}
    predictors = {}
    for name, column in columns.items():
        if not has_labels(column):
            continue
        codes, labels = parse_labels(column, (), parse_options)
        codes = codes[row_index.table_row]
        observed = codes[~np.isnan(codes)].astype(int)
        present = pd.unique(observed)
        if name in column_options.named and len(present) > MAX_FILLED_LABELS:
            raise DataError(
                f"{name!r} has {len(present):,} labels, and a state has at most "
                f"{MAX_FILLED_LABELS}."
            )
        if name in column_options.named and len(present):
            named[name] = tuple(labels[code] for code in present)
        elif len(present) <= MAX_LEVELS and len(observed) >= MIN_OBSERVATIONS:
            has_next = np.diff(row_index.subject[~np.isnan(codes)]) == 0
            frequent = present[np.bincount(observed)[present] >= MIN_DISTINCT_VALUES]
            if np.diff(observed)[has_next].any() and len(frequent) > 1:
                predictors[name] = tuple(labels[code] for code in frequent)
    label_count = 0
    for name, labels in sorted(predictors.items(), key=lambda item: (len(item[1]), item[1])):
        label_count += len(labels)
        if label_count <= MAX_PREDICTOR_LABELS:
            named[name] = labels
    return named


def _is_event_record(statistics: ColumnStatistics, is_sampled: Bool[np.ndarray, "rows"]) -> bool:
    """Return whether isolated values, in a table that is otherwise sampled, are single events."""
    rows = statistics.rows
    is_isolated = 2 * np.count_nonzero(np.diff(rows) == 1) < len(rows)
    if len(rows) >= SPARSE_FRACTION * len(is_sampled) or not is_isolated or is_sampled.mean() < 0.5:
        return False
    has_own_rows = np.mean(~is_sampled[rows]) >= DOMINANT_FRACTION
    # A laboratory value is occasional too, but many subjects have it.
    if len(np.unique(statistics.subjects)) >= MIN_DISTINCT_VALUES:
        has_pairs = len(statistics.changes) >= MIN_DISTINCT_VALUES
        return bool(has_own_rows and has_pairs and not _is_predictable(statistics))
    intervals = np.diff(statistics.times)[statistics.has_next]
    is_scheduled = len(intervals) > 1 and is_regular(intervals) and len(statistics.levels) > 1
    return bool(has_own_rows or not (is_scheduled or _is_predictable(statistics)))


def _is_identifier(statistics: ColumnStatistics) -> bool:
    """Return whether the values are distinct, unrelated integers with one number of digits."""
    values = statistics.values
    if len(values) < MIN_OBSERVATIONS or values.min() < 10 ** (MIN_IDENTIFIER_DIGITS - 1):
        return False
    magnitude = 10 ** np.floor(np.log10(values.min()))
    spans_digits = (
        values.max() < 10 * magnitude and np.ptp(values) > DOMINANT_FRACTION * 9 * magnitude
    )
    is_distinct = len(statistics.levels) == len(values)
    return (
        spans_digits and is_distinct and statistics.is_integer and not _is_predictable(statistics)
    )


def _is_predictable(statistics: ColumnStatistics) -> bool:
    """Return whether adjacent observations predict a value better than distant ones do."""
    values = statistics.values
    predictions = predict_from_neighbors(statistics.subjects, statistics.times, values)
    distant_predictions = np.roll(predictions, len(values) // 2)
    return is_significantly_lower(
        np.abs(predictions - values), np.abs(distant_predictions - values)
    )


def _is_date_part(statistics: ColumnStatistics, axis: TimeAxis) -> bool:
    """Return whether the values equal a calendar field of their times."""
    values = statistics.values
    if len(values) < MIN_OBSERVATIONS or values.min() < 0 or values.max() > YEAR_RANGE[1]:
        return False
    sample = slice(None, None, 1 + len(values) // SAMPLE_ROWS)
    values = values[sample]
    times = axis.take(statistics.rows[sample]).local_times
    if np.abs(values - 1970 - times / YEAR).max() < 1.01:  # A year, with or without a fraction.
        return bool(np.ptp(values))
    # Until it wraps, a field looks like any count. Each is a whole number of sixtieths.
    if not (np.diff(values) < 0).any() or not np.allclose(values, np.rint(values * 60) / 60):
        return False
    dates = to_timestamps(times).dt
    weekday = dates.day_of_week
    fields = [
        *(dates.quarter, dates.month, dates.isocalendar().week, dates.day, dates.day_of_year),
        *(weekday, weekday + 1, (weekday + 1) % 7, (weekday + 1) % 7 + 1),
        *(dates.hour, dates.minute, dates.hour + dates.minute / 60),
    ]
    return any(np.allclose(values, field.to_numpy(float)) for field in fields)
