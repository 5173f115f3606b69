"""`inspect`: report a table's inferred schema without fitting a model."""

from __future__ import annotations

import collections
from typing import Any

import pandas as pd

from jaximpute.estimators.imputer import Imputer
from jaximpute.estimators.pipeline import infer_table
from jaximpute.series.constraints.search import learn_constraints
from jaximpute.tables.summary import summarize_columns


def inspect(data: Any, **options: Any) -> pd.DataFrame:
    """Return the role and kind that an `Imputer` would infer for each column of `data`.

    Args:
      data: A table, a series, an xarray or an array, as for `Imputer.fit`.
      options: Any parameters of `Imputer`.

    Returns:
      A pandas DataFrame with a row per column: its `role` (time, subject, filled, predictor or
      left alone), its `kind`, the counts of its `readings` and `gaps`, its `longest_gap` in rows,
      and a `note`, which includes the constraints on that column.

    Raises:
      DataError: If `fit` would reject the table, with the same message.

    Example:
      >>> days = pd.date_range("2026-01-01", periods=6)
      >>> table = pd.DataFrame({"day": days, "pump": [0, 1, None, 1, 0, 0], "site": "A"})
      >>> inspect(table).iloc[:, :4]  # doctest: +NORMALIZE_WHITESPACE
                    role   kind  readings  gaps
      column
      day           time                6     0
      pump        filled  state         5     1
      site    left alone                6     0
    """
    imputer = Imputer(**options)
    table, encoding = infer_table(imputer, data)
    summary = summarize_columns(table, encoding)
    if not imputer.constraints:
        return summary

    names = table.schema.variables
    formulas_by_name = collections.defaultdict(list)
    for relation in learn_constraints(table, encoding).relations:
        for column in set(relation.columns):
            formulas_by_name[names[column]].append(relation.describe(names))
    summary["note"] = [
        "; ".join(filter(None, [note, *formulas_by_name[name]]))
        for name, note in summary.note.items()
    ]
    return summary
