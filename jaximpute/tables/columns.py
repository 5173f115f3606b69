"""Access to a frame's columns and index levels by name, and grouping of its rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError
from jaximpute.messages import format_truncated_list
from jaximpute.tables.parse_options import as_tuple, normalize_name
from jaximpute.tables.parsing.text import LINE_INDEX, factorize_texts, is_blank, is_text

# The prefix of the name of an index level that has none.
INDEX = "<index"
# The prefix of the name of a column that has no header in its file.
UNNAMED = "unnamed "
# The index level that numbers the samples of an array.
SAMPLE = "<sample>"


class Columns:
    """A frame's columns and index levels, by the text of their labels.

    Attributes:
      names: The columns, in order.
      levels: The position of each index level.
    """

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self.names = [str(label) for label in frame.columns]
        is_duplicate = pd.Index(self.names).duplicated()
        if is_duplicate.any():
            name = self.names[is_duplicate.argmax()]
            raise DataError(f"Two columns are named {name!r}. Rename one.")
        self._positions = {name: position for position, name in enumerate(self.names)}
        self.levels = {}
        for level, label in enumerate(frame.index.names):
            name = f"{INDEX} {level}>" if label is None else str(label)
            if name not in self._positions:
                self.levels[name] = level

    def __len__(self) -> int:
        return len(self.frame)

    def __contains__(self, name: str) -> bool:
        return name in self._positions or name in self.levels

    def __getitem__(self, name: str) -> pd.Series:
        if name in self._positions:
            return self._series[self._positions[name]]
        self.check_present([name])
        index = self.frame.index
        return pd.Series(index.get_level_values(self.levels[name]), index, name=name)

    @property
    def all_names(self) -> list[str]:
        """The index levels and then the columns."""
        return [*self.levels, *self.names]

    @property
    def named_levels(self) -> list[str]:
        """The index levels that do more than number the rows."""
        return [name for name in self.levels if not name.startswith(INDEX) and name != LINE_INDEX]

    def resolve(self, labels: Any) -> tuple[str, ...]:
        """Find the columns that an option names. Case and padding may differ, if one column fits.

        Args:
          labels: A label, several, or None.

        Raises:
          DataError: Listing every label that matches no column, or several.

        Example:
          >>> Columns(pd.DataFrame({"time": [0], "Level": [1]})).resolve(["TIME", "level"])
          ('time', 'Level')
        """
        names = []
        absent = []
        for label in map(str, as_tuple(labels)):
            matches = [label] if label in self else self._find_similar_names(label)
            if len(matches) == 1:
                names += matches
            else:
                absent.append(label)
        self.check_present(absent)
        return tuple(names)

    def check_present(self, names: Sequence[str]) -> None:
        """Raise `DataError`, listing those of `names` that the table does not have."""
        absent = [repr(name) for name in names if name not in self]
        if absent:
            raise DataError(
                f"The table has no column {' or '.join(absent)}. "
                f"Its columns are: {format_truncated_list(self.names, 20)}."
            )

    def get_unused_name(self, name: str) -> str:
        """Return `name`, with underscores appended until the table has no such column."""
        while name in self:
            name += "_"
        return name

    def group_rows(self, names: Sequence[str]) -> Int[np.ndarray, "rows"]:
        """Return a code for each row, which is shared by the rows that agree in these columns."""
        if not names:
            return np.zeros(len(self), np.int64)
        return functools.reduce(combine_codes, (factorize_column(self[name]) for name in names))

    def is_blank_row(self, rows: Int[np.ndarray, "selected"]) -> Bool[np.ndarray, "selected"]:
        """Return a mask of the `rows` in which every column is blank."""
        mask = np.ones(len(rows), bool)
        for name in self.names:
            if mask.any():
                mask[mask] = is_blank(self[name].iloc[rows[mask]])
        return mask

    @functools.cached_property
    def _series(self) -> list[pd.Series]:
        return [column for _, column in self.frame.items()]

    def _find_similar_names(self, label: str) -> list[str]:
        return [name for name in self.all_names if normalize_name(name) == normalize_name(label)]


def factorize_column(column: pd.Series) -> Int[np.ndarray, "rows"]:
    """Return a code for each cell, from 0 in order of appearance, ignoring padding."""
    if isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_nested(column.dtype.pyarrow_dtype):
        column = pd.Series(map(str, column.tolist()))  # Lists are not hashable.
    if not is_text(column):
        return pd.factorize(column, use_na_sentinel=False)[0]
    codes, texts = factorize_texts(column)
    return pd.factorize(texts)[0][codes]


def combine_codes(
    first: Int[np.ndarray, "rows"], second: Int[np.ndarray, "rows"]
) -> Int[np.ndarray, "rows"]:
    """Return a code for each pair of codes, from 0 in order of appearance."""
    return pd.factorize(first * (second.max(initial=0) + 1) + second)[0]


def count_duplicates(first: Int[np.ndarray, "rows"], second: Int[np.ndarray, "rows"]) -> int:
    """Count the rows whose pair of codes equals that of an earlier row."""
    return len(first) - 1 - int(combine_codes(first, second).max(initial=-1))


def is_constant_within(groups: Int[np.ndarray, "rows"], codes: Int[np.ndarray, "rows"]) -> bool:
    """Return whether each group has a single code."""
    return len(groups) - count_duplicates(groups, codes) == len(pd.unique(groups))


def diff_within(
    groups: Int[np.ndarray, "rows"], values: Float[np.ndarray, "rows"]
) -> Float[np.ndarray, "steps"]:
    """Return the difference between each row and the next row of the same group."""
    order = np.argsort(groups, kind="stable")
    return np.diff(values[order])[np.diff(groups[order]) == 0]
