"""Lists the columns whose labels could identify subjects."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.tables.columns import Columns, combine_codes, factorize_column
from jaximpute.tables.inference.time import are_years
from jaximpute.tables.limits import SAMPLE_COLUMNS, SAMPLE_ROWS
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.numbers import parse_numbers
from jaximpute.tables.parsing.text import factorize_texts, is_blank, match_pattern
from jaximpute.tables.parsing.time_fields import CLOCK, MONTH_NAMES, WEEKDAY_NAMES
from jaximpute.tables.thresholds import DOMINANT_FRACTION

_CALENDAR_WORD = "|".join(
    [
        *(f"{name[:3]}(t|s|rs?|{name[3:]})?" for name in (*MONTH_NAMES, *WEEKDAY_NAMES)),
        "week(day|end)|q[1-4]|spring|summer|autumn|fall|winter",
        "[ap]m|morning|noon|afternoon|evening|day|night",
        CLOCK,
    ]
)
# Quarters, weekdays, months, hours, days of a month, half hours, weeks, minutes, days of a year.
_CYCLE_LENGTHS = {4, 7, 12, 24, 28, 29, 30, 31, 48, 52, 53, 60, 365, 366}


class Grouping(NamedTuple):
    """A code for each row, by its labels in one column or more.

    Attributes:
      values: The labels, if they are one column of numbers.
      is_text: Whether the labels are words in every column.
      is_calendar: Whether the labels resemble weekdays, months, hours or years.
    """

    names: tuple[str, ...]
    codes: Int[np.ndarray, "rows"]
    values: Float[np.ndarray, "rows"] | None = None
    is_text: bool = False
    is_calendar: bool = False

    @property
    def group_count(self) -> int:
        """The number of distinct labels."""
        return int(self.codes.max()) + 1

    @property
    def is_contiguous(self) -> bool:
        """Whether each label has one run of rows."""
        return np.count_nonzero(np.diff(self.codes)) == self.group_count - 1

    @property
    def is_round_robin(self) -> bool:
        """Whether the labels follow one another in a fixed order."""
        repeats = self.codes[self.group_count :] == self.codes[: -self.group_count]
        return bool(min(repeats.mean(), np.mean(np.diff(self.codes) != 0)) >= DOMINANT_FRACTION)

    def take(self, rows: Int[np.ndarray, "selected"]) -> Grouping:
        """Return the grouping of these rows."""
        values = None if self.values is None else self.values[rows]
        return self._replace(codes=self.codes[rows], values=values)

    def join(self, other: Grouping) -> Grouping:
        """Return the grouping by both sets of columns."""
        return Grouping(
            names=self.names + other.names,
            codes=combine_codes(self.codes, other.codes),
            is_text=self.is_text and other.is_text,
            is_calendar=self.is_calendar or other.is_calendar,
        )


def find_groupings(
    columns: Columns, names: Sequence[str], rows: Int[np.ndarray, "rows"], options: ParseOptions
) -> list[Grouping]:
    """Return the columns that have a repeated label in these rows, the most like an id first.

    Ids are more often text than numbers, and subjects have similar numbers of rows.
    """
    groupings = []
    for name in names:
        column = columns[name]
        values, is_word = parse_numbers(column.iloc[rows[:SAMPLE_ROWS]], options)
        if column.dtype.kind == "b" or (np.isnan(values).any() and not is_word.any()):
            continue  # Numbers with gaps are observations.
        codes = pd.factorize(factorize_column(column)[rows])[0]
        # Years are kept even if few repeat, since they can be the time of an unbalanced panel.
        max_count = len(rows) - 1 if are_years(values) else len(rows) / 2
        if not 2 <= codes.max() + 1 <= max_count:
            continue
        labels = column.iloc[rows[np.unique(codes, return_index=True)[1]]]
        values, is_word = parse_numbers(labels, options)
        if np.isfinite(values).all():
            groupings.append(Grouping((name,), codes, values[codes], False, _is_calendar(values)))
        elif is_word.any() and np.mean(~is_blank(labels)[codes]) >= DOMINANT_FRACTION:
            is_calendar = match_pattern(factorize_texts(labels)[1], _CALENDAR_WORD).all()
            groupings.append(Grouping((name,), codes, None, True, bool(is_calendar)))
    groupings.sort(key=_compute_sort_key)
    return groupings[: 2 * SAMPLE_COLUMNS]


def iterate_with_pairs(groupings: Sequence[Grouping]) -> Iterator[Grouping]:
    """Yield the first groupings, and then their pairs that have more groups than either part."""
    yield from groupings[:SAMPLE_COLUMNS]
    for first, second in itertools.combinations(groupings[:SAMPLE_COLUMNS], 2):
        pair = first.join(second)
        if max(first.group_count, second.group_count) < pair.group_count <= len(pair.codes) / 2:
            yield pair


def _compute_sort_key(grouping: Grouping) -> tuple[bool, bool, float]:
    sizes = np.bincount(grouping.codes)
    return not grouping.is_text, grouping.is_calendar, round(sizes.max() / sizes.mean(), 1)


def _is_calendar(labels: Float[np.ndarray, "labels"]) -> bool:
    labels = np.sort(labels)
    is_count = labels[0] in (0, 1) and (np.diff(labels) == 1).all()
    are_hours = np.allclose(labels, np.linspace(0, 24, len(labels), endpoint=False))
    return bool((is_count and len(labels) in _CYCLE_LENGTHS) or are_hours or are_years(labels))
