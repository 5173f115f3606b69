"""Converts text, boolean and categorical columns to numeric codes, and back."""

from __future__ import annotations

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.text import factorize_texts, is_text

# Fewer than for numbers, because a token such as "-" or "missing" can be a label.
_MISSING_TOKENS = ("", "NA", "N/A", "NaN", "nan", "#N/A", "<NA>", "NULL")


def has_labels(column: pd.Series) -> bool:
    """Return whether `column` is text, boolean or categorical."""
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    return is_text(column) or is_categorical or column.dtype.kind == "b"


def parse_labels(
    column: pd.Series, fitted_labels: tuple[str, ...], options: ParseOptions
) -> tuple[Float[np.ndarray, "rows"], tuple[str, ...]]:
    """Return each cell's code, NaN for a gap, and the labels: `fitted_labels`, then new ones."""
    text_indices, texts = factorize_texts(column)
    user_tokens = [str(token).strip() for token in options.select_column(column.name).missing]
    is_missing = texts.isin([*_MISSING_TOKENS, *user_tokens])
    labels = pd.Index([*fitted_labels, *texts[~is_missing]], dtype=object).unique()
    codes = labels.get_indexer(texts.astype(object))[text_indices]
    return np.where(codes >= 0, codes, np.nan), tuple(labels)


def write_labels(
    column: pd.Series,
    positions: Int[np.ndarray, "fills"],
    fills: Float[np.ndarray, "fills"],
    fitted_labels: tuple[str, ...],
    options: ParseOptions,
) -> pd.Series:
    """Return a copy of `column` with the labels whose codes are `fills` at `positions`."""
    codes, rows = np.unique(parse_labels(column, fitted_labels, options)[0], return_index=True)
    # Copying a label from a cell that has it preserves its Python type.
    cells = dict(zip(codes.tolist(), column.iloc[rows], strict=True))
    is_boolean = set(fitted_labels) <= {"True", "False"}
    is_boolean &= pd.api.types.infer_dtype(column.dropna()) != "string"
    for code, label in enumerate(fitted_labels):
        cells.setdefault(code, label == "True" if is_boolean else label)
    new_cells = pd.Series([cells.get(code) for code in fills.tolist()], dtype=object)
    if isinstance(column.dtype, pd.CategoricalDtype):
        new_labels = pd.Index(new_cells.dropna().unique()).difference(column.cat.categories)
        column = column.cat.add_categories(new_labels)
    elif isinstance(column.dtype, np.dtype) and (column.dtype != bool or new_cells.isna().any()):
        # NumPy's booleans cannot hold a gap, and a column that arrived empty is float.
        column = column.astype(object)
    result = column.copy()
    result.iloc[positions] = new_cells.astype(column.dtype).array
    return result
