"""Tests for cells that are blank by design, and not because an observation was lost."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.tables.columns import is_constant_within
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.kinds import Categorical
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.thresholds import (
    MAX_CHANCE_PROBABILITY,
    MIN_DISTINCT_VALUES,
    MIN_OBSERVATIONS,
)
from jaximpute.tables.time_axis import to_timestamps


class UnobservedLevels(NamedTuple):
    """The `levels` of the categorical variable `factor` at which `column` was never observed."""

    column: int
    factor: int
    levels: tuple[float, ...]


def find_empty_subject_cells(table: ParsedTable) -> Bool[np.ndarray, "rows columns"] | None:
    """Return a mask of the cells of the subjects that have no observation, or None if all have.

    A table without ids has no subjects. A text predictor is no observation, and a variable that a
    container repeats for all subjects belongs to none of them.
    """
    schema = table.schema
    panel = table.panel
    names = set(schema.variables) - (set(schema.predictors) & set(dict(schema.labels)))
    if table.subject_variables is not None:
        names &= set(table.subject_variables)
    is_own_variable = np.array([name in names for name in schema.variables])
    if not schema.id or not is_own_variable.any():
        return None
    is_empty = np.ones(len(panel.lengths), bool)
    for index in np.flatnonzero(is_own_variable):
        is_empty &= ~np.logical_or.reduceat(panel.observed[:, index], panel.offsets[:-1])
        if not is_empty.any():
            return None
    return is_empty[panel.subject_of_row, None] & is_own_variable


def find_flag_values(table: ParsedTable) -> Float[np.ndarray, "columns"]:
    """Return the single value of each column that is otherwise mostly blank; NaN for the others.

    The blanks of such a column stand for a second value. In a sparse panel they do not, since most
    cells of the columns that vary are blank too. A column that the user named is always filled.
    """
    minimum, maximum = table.panel.value_range
    schema = table.schema
    is_constant = (minimum == maximum) & ~np.isin(schema.variables, schema.named_variables)
    if not is_constant.any():
        return np.full(len(minimum), np.nan)
    row_count = np.count_nonzero(~table.row_index.is_added)
    blank_counts = row_count - np.count_nonzero(table.panel.observed, axis=0)
    is_mostly_blank = (2 * blank_counts > row_count) & (blank_counts >= MIN_DISTINCT_VALUES)
    varies = minimum < maximum
    is_sparse_panel = 2 * np.count_nonzero(is_mostly_blank[varies]) > np.count_nonzero(varies)
    return np.where(is_constant & is_mostly_blank & (not is_sparse_panel), minimum, np.nan)


def find_unobserved_levels(table: ParsedTable, encoding: Encoding) -> Iterator[UnobservedLevels]:
    """Yield the levels of each fully observed categorical variable that exclude another column."""
    panel = table.panel
    factors = [index for index, kind in enumerate(encoding.kinds) if isinstance(kind, Categorical)]
    if not factors:
        return
    # An added row, or an outage of all columns, says nothing about any level.
    rows = np.flatnonzero(panel.observed.any(axis=1))
    observed = panel.observed[rows]
    is_complete = observed.all(axis=0)
    columns = np.flatnonzero(~is_complete)
    observed = observed[:, columns]
    subjects = panel.subject_of_row[rows]

    for factor in factors:
        if not is_complete[factor]:
            continue
        levels, codes = np.unique(panel.values[rows, factor], return_inverse=True)
        is_unobserved = np.array(
            [~observed[codes == code].any(axis=0) for code in range(len(levels))]
        )
        is_unobserved[np.bincount(codes) < MIN_OBSERVATIONS] = False
        if not is_unobserved.any():
            continue
        if is_constant_within(subjects, codes) or _is_calendar_field(table, rows, codes):
            continue
        for position in np.flatnonzero(is_unobserved.any(axis=0)):
            is_excluded = is_unobserved[:, position]
            if _explains_gaps(is_excluded[codes], observed[:, position], subjects):
                excluded_levels = tuple(levels[is_excluded].tolist())
                yield UnobservedLevels(int(columns[position]), factor, excluded_levels)


def _explains_gaps(
    is_at_level: Bool[np.ndarray, "rows"],
    is_observed: Bool[np.ndarray, "rows"],
    subjects: Int[np.ndarray, "rows"],
) -> bool:
    """Return whether it is no coincidence that none of the rows `is_at_level` is observed."""
    # A subject that lacks the variable altogether is no evidence.
    has_variable = np.bincount(subjects, is_observed)[subjects] > 0
    is_at_level = is_at_level[has_variable]
    is_observed = is_observed[has_variable]
    level_count = np.count_nonzero(is_at_level)
    if level_count < MIN_OBSERVATIONS:
        return False
    missing_rate = 1 - is_observed[~is_at_level].mean()
    if missing_rate**level_count > MAX_CHANCE_PROBABILITY:
        return False
    # One long outage can cover a level by chance. It then has many rows of other levels too.
    gap_ids = np.cumsum(is_observed) + subjects[has_variable]
    level_gap_ids = np.unique(gap_ids[is_at_level])
    gap_row_count = np.count_nonzero(np.isin(gap_ids[~is_observed], level_gap_ids))
    return bool(len(level_gap_ids) >= MIN_DISTINCT_VALUES or 2 * level_count > gap_row_count)


def _is_calendar_field(
    table: ParsedTable, rows: Int[np.ndarray, "rows"], codes: Int[np.ndarray, "rows"]
) -> bool:
    """Return whether `codes` only rename a field of the date, as the names of weekdays do."""
    axis = table.row_index.time_axis
    if axis.kind != "date":
        return False
    dates = to_timestamps(axis.local_times[rows]).dt
    fields = (dates.year, dates.quarter, dates.month, dates.day_of_week, dates.hour, dates.minute)
    for field in fields:
        field_codes = field.to_numpy(np.int64)
        if is_constant_within(field_codes, codes) and is_constant_within(codes, field_codes):
            return True
    return False
