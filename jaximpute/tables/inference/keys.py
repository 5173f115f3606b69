"""Resolves the options that name columns, and infers the keys that they leave open."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd

from jaximpute.errors import OptionError
from jaximpute.registry import check_choice
from jaximpute.tables.columns import INDEX, SAMPLE, Columns
from jaximpute.tables.inference import headers
from jaximpute.tables.inference.time import infer_time
from jaximpute.tables.kinds import KINDS
from jaximpute.tables.parse_options import ParseOptions, as_tuple
from jaximpute.tables.parsing.text import factorize_texts
from jaximpute.tables.schema import Schema

# The value of `time` which says that the headers are the times.
ACROSS = "across"
# The names of the headers and of the cells of such a table.
HEADER_TIME = "time"
HEADER_VALUE = "value"
# The reason for excluding a column that the user listed in `ignore`.
IGNORED = "ignored"


class TableOptions(NamedTuple):
    """The options of `Imputer` that describe a table or, once it is fitted, its `schema`.

    Attributes:
      names: The fitted columns other than keys, in order, for data that has no column names.
    """

    time: Any = None
    id: Any = None
    variable: Any = None
    value: Any = None
    columns: Any = None
    ignore: Any = None
    kinds: Any = None
    independent: bool = False
    schema: Schema | None = None
    names: tuple[str, ...] = ()

    def get_series_name(self, name: Any) -> Any:
        """Return the column name for a single series: the fitted one, whatever its own is."""
        if len(self.names) == 1:
            return self.names[0]
        return 0 if name is None else name


class ColumnOptions(NamedTuple):
    """The options `columns` (None for all) and `kinds`, under the table's own names."""

    targets: tuple[str, ...] | None = None
    kinds: Mapping[str, str] = {}

    @property
    def named(self) -> set[str]:
        """The variables that the user named, which are therefore never excluded."""
        return {*(self.targets or ()), *self.kinds}


def infer_keys(columns: Columns, options: TableOptions, parse_options: ParseOptions) -> Schema:
    """Return a schema with only the key columns, as `options` name them or the table shows.

    Raises:
      DataError: If a named column is absent, or several columns could be the time.
      OptionError: If the options contradict each other.
    """
    if SAMPLE in columns:  # An array has neither times nor labels.
        return Schema(id=(SAMPLE,), check_subjects=False)
    keys = _resolve_keys(columns, options)
    if keys.check_time or keys.across:
        named = (*keys.keys, keys.value, *as_tuple(options.ignore))
        unavailable = {
            str(name) for name in (*named, *as_tuple(options.columns), *as_tuple(options.kinds))
        }
        names = [name for name in columns.all_names if name not in unavailable]
        if keys.across:
            time_headers = headers.find_time_headers(columns.names)
            names = [name for name in names if name not in time_headers]
        time = infer_time(columns, names, columns.group_rows(keys.series_keys), parse_options)
        if keys.across or (
            not keys.variable and headers.is_time_across(columns, time, parse_options)
        ):
            row_time = headers.find_row_time(columns, time, parse_options)
            time = (*row_time, HEADER_TIME + "_" * (HEADER_TIME in row_time))
            return dataclasses.replace(keys, time=time, across=True, check_time=False)
        keys = dataclasses.replace(keys, time=time)
    if options.id is None and set(keys.time) & set(columns.levels):
        levels = [name for name in columns.levels if name not in keys.keys]
        ids = tuple(name for name in levels if _is_subject_level(columns, name, keys))
        keys = dataclasses.replace(keys, id=ids)
    if keys.variable and not keys.time:
        raise OptionError("Long format needs a time column: name it with `time=`.")
    return keys


def resolve_column_options(
    columns: Columns, keys: Schema, options: TableOptions
) -> tuple[Schema, ColumnOptions]:
    """Return `keys` without the columns of `ignore`, and the options `columns` and `kinds`."""
    if options.columns is None and options.ignore is None and options.kinds is None:
        return keys, ColumnOptions()
    kinds = {} if options.kinds is None else options.kinds
    if not isinstance(kinds, Mapping):
        raise OptionError(f"kinds must be a dict from columns to kinds, not {kinds!r}.")
    for kind in kinds.values():
        check_choice("kind", kind, KINDS)
    if options.columns is not None and not as_tuple(options.columns):
        raise OptionError("columns is empty, so nothing would be filled. None fills all.")
    if keys.across and (options.columns is not None or options.ignore is not None):
        raise OptionError(
            "Time runs across this table's headers, so its columns are filled together or not at "
            "all."
        )
    variables = [HEADER_VALUE] if keys.across else []
    if keys.variable:
        variables = factorize_texts(columns[keys.variable])[1].tolist()
    names = Columns(pd.DataFrame(columns=list(dict.fromkeys([*variables, *columns.all_names]))))
    ignored = names.resolve(options.ignore)
    column_options = ColumnOptions(
        targets=None if options.columns is None else names.resolve(options.columns),
        kinds=dict(zip(names.resolve(list(kinds)), kinds.values(), strict=True)),
    )
    _check_distinct([*column_options.named, *set(ignored), *keys.keys])
    excluded_columns = tuple((name, IGNORED) for name in ignored)
    return dataclasses.replace(keys, excluded_columns=excluded_columns), column_options


def _resolve_keys(columns: Columns, options: TableOptions) -> Schema:
    if (options.variable is None) != (options.value is None):
        raise OptionError("Long format needs both `variable=` and `value=`.")
    is_across = as_tuple(options.time) == (ACROSS,) and ACROSS not in columns
    time = None if options.time is False or is_across else options.time
    ids = None if options.id is False else options.id
    labels = [
        *as_tuple(time),
        *as_tuple(ids),
        *as_tuple(options.variable),
        *as_tuple(options.value),
    ]
    _check_distinct(list(columns.resolve(labels)))
    return Schema(
        time=columns.resolve(time),
        id=columns.resolve(ids),
        variable=next(iter(columns.resolve(options.variable)), None),
        value=next(iter(columns.resolve(options.value)), None),
        across=is_across,
        check_subjects=options.id is not False,
        check_time=not as_tuple(options.time),
    )


def _check_distinct(names: list[str]) -> None:
    repeated = sorted({name for name in names if names.count(name) > 1})
    if repeated:
        raise OptionError(f"{', '.join(map(repr, repeated))}: a column cannot be given two roles.")


def _is_subject_level(columns: Columns, level: str, keys: Schema) -> bool:
    """Return whether an index level beside the time does more than number the rows."""
    labels = columns[level]
    if labels.is_unique:
        return False
    is_numbering = level.startswith(INDEX) and labels.dtype.kind in "iu"
    return not is_numbering or columns.group_rows(keys.keys).max() + 1 < len(labels)
