"""Selects the numeric variables of a table, parses them, and rejects invalid cells."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaximpute.errors import DataError, OptionError, warn
from jaximpute.messages import format_options, format_truncated_list
from jaximpute.tables.columns import UNNAMED
from jaximpute.tables.limits import SAMPLE_ROWS
from jaximpute.tables.parse_options import ParseOptions, normalize_name
from jaximpute.tables.parsing.censored import parse_observations
from jaximpute.tables.parsing.numbers import can_parse, find_unit
from jaximpute.tables.parsing.sentinels import check_sentinels
from jaximpute.tables.parsing.text import (
    describe_cell,
    factorize_patterns,
    factorize_texts,
    is_text,
    match_pattern,
)
from jaximpute.tables.schema import Schema
from jaximpute.tables.thresholds import MIN_DISTINCT_VALUES

_MAX_LISTED_TOKENS = 60

type Values = Float[np.ndarray, "rows"]


class ParsedVariables(NamedTuple):
    """The numeric variables by name, and the names of the others.

    The `values` are float64, except that those of a float32 column are a view of that column.
    """

    values: dict[str, Values]
    other_names: list[str]


def parse_variables(
    variables: Iterable[tuple[str, pd.Series]], schema: Schema, options: ParseOptions
) -> ParsedVariables:
    """Parse the numeric variables of `schema` or, if it has none yet, all that hold numbers.

    Args:
      variables: The name and the cells of each possible variable.
      schema: Its `variables` and `excluded_columns` select what is parsed.
      options: How the cells are formatted.

    Raises:
      DataError: If a numeric variable has a word, an infinity or a probable sentinel.
    """
    fitted_names = set(schema.variables) - set(dict(schema.labels))
    excluded_names = dict(schema.excluded_columns)
    parsed = {}
    invalid_cells = {}
    other_names = []
    empty_names = []
    for name, cells in variables:
        if name not in fitted_names and (schema.variables or name in excluded_names):
            other_names.append(name)
            continue
        if name in fitted_names and not can_parse(cells):
            raise DataError(
                f"The column {name!r} held numbers when the model was fitted, but is now "
                f"{cells.dtype}."
            )
        values, is_invalid = parse_observations(
            cells, options.select_column(name), is_numeric=name in fitted_names
        )
        if name not in fitted_names and not _is_numeric(cells, values, is_invalid):
            other_names.append(name)
        elif name not in fitted_names and np.isnan(values).all():
            empty_names.append(name)
        else:
            parsed[name] = values
            is_invalid |= np.isinf(values)
            if is_invalid.any():
                invalid_cells[name] = cells[is_invalid]
    _check_option_names(options, [*parsed, *other_names, *empty_names, *schema.keys])
    check_invalid_cells(invalid_cells)
    empty_names = [name for name in empty_names if not name.startswith(UNNAMED)]
    if empty_names:
        warn(f"No observations in {', '.join(map(repr, empty_names))}: left empty.")
    check_sentinels(parsed, options)
    other_names = [name for name in other_names if not name.startswith(UNNAMED)]
    return ParsedVariables(parsed, other_names + empty_names)


def check_invalid_cells(cells_by_name: Mapping[str, pd.Series]) -> None:
    """Raise `DataError` if there are any of these cells, which are not finite numbers."""
    examples: dict[str, str] = {}
    for cells in cells_by_name.values():
        tokens = cells.map(str).str.strip().reset_index(drop=True).drop_duplicates()
        for position, token in tokens.iloc[:_MAX_LISTED_TOKENS].items():
            examples.setdefault(token, describe_cell(cells, position))
    if not examples:
        return
    if len(examples) == 1:
        problem = "is not a finite number, unlike the rest of its column. Correct it"
    else:
        problem = "are not finite numbers, unlike the rest of their columns. Correct them"
    raise DataError(
        f"{format_truncated_list(examples.values())} {problem}, or pass "
        f"{format_options(missing=list(examples))} for gaps. To leave such columns unchanged, "
        f"pass {format_options(ignore=list(cells_by_name))}."
    )


def _is_numeric(cells: pd.Series, values: Values, is_invalid: Bool[np.ndarray, "rows"]) -> bool:
    """Return whether most cells, or most distinct cells, are numbers that are not names."""
    observed = values[~np.isnan(values)]
    # Among a few words, 5k and 10k are labels too.
    has_unit = is_invalid.any() and is_text(cells) and any(find_unit(factorize_texts(cells)[1]))
    if has_unit or np.count_nonzero(is_invalid) > len(observed):
        distinct_count = len(np.unique(observed))
        if distinct_count < MIN_DISTINCT_VALUES:
            return False
        return distinct_count > cells[is_invalid].map(str).nunique()
    return not is_text(cells) or not _is_padded_name(cells, observed)


def _is_padded_name(cells: pd.Series, observed: Values) -> bool:
    """Return whether leading zeros show that the cells are names, such as postcodes."""
    patterns = factorize_patterns(cells.iloc[:SAMPLE_ROWS])[1]
    is_padded = match_pattern(patterns, r"0\d+").any()
    if not is_padded or match_pattern(patterns, r"-.*\d.*|.*\d[.,]\d.*").any():
        return False
    if match_pattern(patterns, r"0\d{3,}").any() or len(np.unique(observed)) < MIN_DISTINCT_VALUES:
        return True
    # Weather reports pad short measurements: bearings in tens of degrees, and values that move
    # in both directions by steps that are small against their spread.
    if observed.max() <= 360 and not (observed % 10).any():
        return False
    steps = np.diff(observed)
    steps = steps[steps != 0]
    reversal_count = min((steps > 0).sum(), (steps < 0).sum())
    reverses = reversal_count > max(len(steps) / 4, MIN_DISTINCT_VALUES)
    return not (reverses and 2 * np.median(np.abs(steps)) < observed.std())


def _check_option_names(options: ParseOptions, names: list[str]) -> None:
    existing = set(map(normalize_name, names))
    listed = dict(options.column_missing + options.column_not_missing)
    absent = [repr(name) for name in listed if normalize_name(name) not in existing]
    if absent:
        raise OptionError(
            f"`missing=` or `not_missing=` names {', '.join(absent)}, which the table does not "
            "have."
        )
