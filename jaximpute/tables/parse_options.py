"""The options that say how one table formats its cells.

Unlike the schema, they may differ between the fitted table and a later one.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd

from jaximpute.errors import OptionError
from jaximpute.registry import check_choice

type ColumnTokens = tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class ParseOptions:
    """How numbers, missing values and times are formatted. None means that it is inferred.

    Attributes:
      missing, not_missing: Tokens that do, or do not, mark a gap in any column.
      column_missing, column_not_missing: The same for single columns, as (name, token) pairs.
    """

    missing: tuple[Any, ...] = ()
    not_missing: tuple[Any, ...] = ()
    decimal: str | None = None
    date_order: str | None = None
    time_format: str | None = None
    time_zone: str | None = None
    column_missing: ColumnTokens = ()
    column_not_missing: ColumnTokens = ()

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (None, ".", ","))
        check_choice("date_order", self.date_order, (None, "dmy", "mdy", "ymd"))
        if self.time_format is not None and self.date_order is not None:
            raise OptionError("`date_order=` would have no effect beside `time_format=`.")

    @classmethod
    def from_user(cls, missing: Any, not_missing: Any, **options: Any) -> ParseOptions:
        """Build the options from tokens that are single, listed, or in dicts by column."""
        shared_missing, column_missing = _split_tokens(missing)
        shared_not_missing, column_not_missing = _split_tokens(not_missing)
        return cls(
            missing=shared_missing,
            not_missing=shared_not_missing,
            column_missing=column_missing,
            column_not_missing=column_not_missing,
            **options,
        )

    def select_column(self, name: Any) -> ParseOptions:
        """Return the options for the column `name`, with its tokens among the shared ones."""
        if not self.column_missing and not self.column_not_missing:
            return self
        return dataclasses.replace(
            self,
            missing=self.missing + _select_tokens(self.column_missing, name),
            not_missing=self.not_missing + _select_tokens(self.column_not_missing, name),
            column_missing=(),
            column_not_missing=(),
        )


def normalize_name(name: Any) -> str:
    """Return a column label without case or padding, for comparison."""
    return str(name).strip().casefold()


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Convert an option that takes None, one value or several to a tuple."""
    if value is None:
        return ()
    return tuple(value) if pd.api.types.is_list_like(value) else (value,)


def _select_tokens(pairs: ColumnTokens, name: Any) -> tuple[Any, ...]:
    return tuple(token for column, token in pairs if normalize_name(column) == normalize_name(name))


def _split_tokens(option: Any) -> tuple[tuple[Any, ...], ColumnTokens]:
    """Split an option into the tokens for all columns and those for single columns."""
    shared = []
    by_column = []
    for item in (option,) if isinstance(option, Mapping) else as_tuple(option):
        if not isinstance(item, Mapping):
            shared.append(item)
            continue
        for name, tokens in item.items():
            by_column += [(str(name), token) for token in as_tuple(tokens)]
    return tuple(shared), tuple(by_column)
