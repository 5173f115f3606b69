"""The types of a table's columns, which tell its rows from the headers and notes around them."""

import collections
import itertools
import re
import statistics
from collections.abc import Iterable

from jaximpute.tables.parsing import numbers
from jaximpute.tables.thresholds import MAJORITY

# The stripped cells of one record.
type Row = list[str]

NUMBER = "0"


def get_pattern(cell: str) -> str:
    """Return `cell` to just after its first number, with 0 for a number and ``a`` for a word.

    >>> [get_pattern(cell) for cell in ["-1.5e3", "2026-01-31", "9 Jan 2026", "m3/s", "pier"]]
    ['0', '0-0', '0 a', 'a0/a', 'a']
    """
    if numbers.is_number(cell.lstrip("<>")):
        return NUMBER
    without_numbers = re.sub(r"\d+([.,]\d+)?", NUMBER, cell.lstrip("+-"))
    pattern = re.sub(r"[^\W\d]+", "a", without_numbers)
    return pattern[: pattern.find(NUMBER) + 3]


def is_time_pattern(pattern: str) -> bool:
    """Return whether `pattern` has a number and then a separator, as dates and clock times do."""
    return re.fullmatch(r"0[-/.: ].", pattern) is not None


def has_digits(cells: Iterable[str]) -> bool:
    """Return whether any of `cells` contains a digit."""
    return re.search(r"\d", "".join(cells)) is not None


class ColumnTypes:
    """The most frequent pattern in each column of a sample of records.

    A column is *typed* if its pattern has a number: it then holds numbers, times or codes.

    Args:
      sample: Records in file order. Only those with digits count, if there are any.
      missing: The user's tokens for a missing value.

    Attributes:
      patterns: By column index, for the typed columns.
      field_count: The most frequent length of a record.
      occupied_columns: The columns in which any regular row has a cell.
      dense_columns: Those in which most regular rows have one.
    """

    def __init__(self, sample: list[Row], missing: Iterable[object]) -> None:
        self._standard_tokens = numbers.get_missing_tokens(())
        self._user_tokens = {str(token).strip() for token in missing}
        # Reversed, so that a tie for the most frequent goes to the body, and not to the heading.
        rows = [row for row in reversed(sample) if has_digits(row)] or sample
        self.field_count = statistics.mode(map(len, rows))
        self._cell_counts = collections.Counter(
            item for row in set(map(tuple, rows)) for item in enumerate(row)
        )
        self._pattern_counts = []
        self.patterns: dict[int, str] = {}
        for index, column in enumerate(itertools.zip_longest(*rows, fillvalue="")):
            counts = collections.Counter(map(get_pattern, self.get_present_cells(column).values()))
            self._pattern_counts.append(counts)
            for pattern, _ in counts.most_common(1):
                if NUMBER in pattern:
                    self.patterns[index] = pattern
        regular_rows = [row for row in rows if not self.has_mismatch(row)] or rows
        cell_counts = collections.Counter(
            index for row in regular_rows for index, cell in enumerate(row) if cell
        )
        self.occupied_columns = set(cell_counts)
        self.dense_columns = {
            index for index, count in cell_counts.items() if count > MAJORITY * len(regular_rows)
        }

    def get_present_cells(self, cells: Iterable[str]) -> dict[int, str]:
        """Return the cells that are not missing, by index.

        The user's tokens are case-sensitive here: where MM is a missing value, mm is a unit.
        """
        return {
            index: cell
            for index, cell in enumerate(cells)
            if cell not in self._user_tokens and cell.lower() not in self._standard_tokens
        }

    def is_typical(self, index: int, cell: str) -> bool:
        """Return whether `cell` has the pattern of the column `index`, or recurs in it."""
        return get_pattern(cell) == self.patterns.get(index) or self._cell_counts[index, cell] > 1

    def has_mismatch(self, row: Row) -> bool:
        """Return whether `row` has a cell of another pattern in any typed column."""
        cells = self.get_present_cells(row).items()
        return any(
            index in self.patterns and get_pattern(cell) != self.patterns[index]
            for index, cell in cells
        )

    def is_regular(self, row: Row) -> bool:
        """Return whether `row` has an observation, and no cell that contradicts its column."""
        return self.has_observation(row) and not self.has_mismatch(row)

    def starts_with_value(self, row: Row) -> bool:
        """Return whether `row` starts with a number or a time, in a column of such values."""
        pattern = self.patterns.get(0, "")
        return pattern.startswith(NUMBER) and bool(row) and get_pattern(row[0]) == pattern

    def is_footer(self, row: Row) -> bool:
        """Return whether `row` starts with a label, such as Total, that its column lacks."""
        index, label = next(iter(self.get_present_cells(row).items()), (0, ""))
        if not self.patterns or not re.search(r"[^\W\d]", label) or self.is_typical(index, label):
            return False
        if index in self.patterns or index >= len(self._pattern_counts):
            return True
        # In a column of labels, a new label may start a row whose values are all missing.
        if sum(map(bool, row)) == 1:
            return self._pattern_counts[index][get_pattern(label)] <= 1
        return self.has_mismatch(row) and not self.has_observation(row)

    def has_observation(self, row: Row) -> bool:
        """Return whether any cell of `row` shows that it belongs to the table's body."""
        has_times = any(map(is_time_pattern, self.patterns.values()))
        for index, cell in self.get_present_cells(row).items():
            is_dimensionless_unit = index > 0 and cell == "1"
            # Where every row has a time, a remark that is repeated in all records proves nothing.
            is_ignored = is_dimensionless_unit or (has_times and index not in self.patterns)
            if not is_ignored and (self.is_typical(index, cell) or numbers.is_number(cell)):
                return True
        return False
