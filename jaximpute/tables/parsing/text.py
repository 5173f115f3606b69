"""Vectorized operations on columns of text, backed by Arrow."""

from __future__ import annotations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

TEXT = pd.StringDtype("pyarrow")
# The name of the index of a table that was read from a file.
LINE_INDEX = "line"

_MAX_DESCRIBED_CELLS = 10
_DIGITS_TO_ONE = bytes.maketrans(b"23456789", b"11111111")


def is_text(column: pd.Series) -> bool:
    """Return whether `column` has a string or object dtype."""
    dtype = column.dtype
    if dtype.kind in "biuf" or isinstance(dtype, pd.CategoricalDtype):
        return False
    return pd.api.types.is_string_dtype(dtype)


def is_blank(column: pd.Series) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the cells that are null or contain only white space."""
    if not is_text(column):
        return column.isna().to_numpy()
    return pc.equal(pc.utf8_trim_whitespace(to_arrow_strings(column)), "").to_numpy(False)


def to_arrow_strings(column: pd.Series) -> pa.Array:
    """Convert each cell to a string, which is empty for a null."""
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.map(str, na_action="ignore")
    if column.dtype != TEXT:
        column = column.astype(TEXT)
    texts = pa.array(column.array)
    if isinstance(texts, pa.ChunkedArray):
        # `combine_chunks` copies even a single chunk.
        texts = texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks()
    return texts.fill_null("") if texts.null_count else texts


def factorize_texts(column: pd.Series) -> tuple[Int[np.ndarray, "rows"], pd.Series]:
    """Return each cell's index among the distinct texts, and those texts without padding."""
    return _factorize(to_arrow_strings(column))


def factorize_patterns(column: pd.Series) -> tuple[Int[np.ndarray, "rows"], pd.Series]:
    """Apply `factorize_texts` after replacing each non-zero digit by 1.

    A million numbers have only a few such patterns, so a regular expression on them is cheap.
    """
    # Concatenation copies a slice, which would otherwise include all the bytes of its parent.
    texts = pa.concat_arrays([to_arrow_strings(column)])
    _, offsets, content = texts.buffers()
    patterns = pa.py_buffer(content.to_pybytes().translate(_DIGITS_TO_ONE))
    return _factorize(pa.LargeStringArray.from_buffers(len(texts), offsets, patterns))


def match_pattern(texts: pd.Series, pattern: str) -> Bool[np.ndarray, "texts"]:
    """Return a mask of the texts that match the regular expression entirely, ignoring case."""
    matches = pc.match_substring_regex(
        to_arrow_strings(texts), f"^(?:{pattern})$", ignore_case=True
    )
    return matches.to_numpy(False)


def extract_groups(texts: pd.Series, pattern: str) -> dict[str, pd.Series]:
    """Return what each named group of `pattern` matches in each text, or an empty string."""
    matches = pc.extract_regex(to_arrow_strings(texts), f"(?i)^{pattern}$")
    return {
        field.name: pd.Series(group.fill_null(""), dtype=TEXT)
        for field, group in zip(matches.type, matches.flatten(), strict=True)
    }


def describe_row(column: pd.Series, position: int) -> str:
    """Name a row for a message, by its line in the file or its index label."""
    unit = "line" if column.index.name == LINE_INDEX else "row"
    return f"{unit} {column.index[position]}"


def describe_cell(column: pd.Series, position: int) -> str:
    """Name a cell's value, column and row for a message."""
    value = str(column.iloc[position])
    return f"{value!r} in column {column.name!r}, {describe_row(column, position)}"


def describe_cells(column: pd.Series, mask: Bool[np.ndarray, "rows"]) -> str:
    """Name the first cells of `mask` for a message, and count the others."""
    positions = np.flatnonzero(mask)
    described = "; ".join(describe_cell(column, row) for row in positions[:_MAX_DESCRIBED_CELLS])
    if len(positions) <= _MAX_DESCRIBED_CELLS:
        return described
    return f"{described} and {len(positions) - _MAX_DESCRIBED_CELLS:,} more"


def _factorize(texts: pa.Array) -> tuple[Int[np.ndarray, "rows"], pd.Series]:
    encoded = texts.dictionary_encode()
    stripped = pd.arrays.ArrowStringArray(pc.utf8_trim_whitespace(encoded.dictionary))
    return encoded.indices.to_numpy().astype(np.int64), pd.Series(stripped, dtype=TEXT)
