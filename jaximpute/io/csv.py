"""Delimited text: split by the rules of Python's `csv` module, but in whole arrays.

Arrow's reader requires records of one length, and does not keep a field's original text.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Int, UInt8

from jaximpute.errors import DataError
from jaximpute.io import formats
from jaximpute.io.table_region import ReadOptions, Records, find_table_region
from jaximpute.io.text import Text
from jaximpute.io.text_file import TextFile
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.text import to_arrow_strings
from jaximpute.tables.reshape.base import FilledTable

_QUOTE = '"'
_BLOCK_BYTES = 2**18
_BATCH_CELLS = 2**17


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CsvFile(TextFile):
    """A delimited text file.

    Attributes:
      lines: Every record with its line ending, as a view of `text.content`.
    """

    lines: pa.LargeStringArray

    @classmethod
    def read(
        cls,
        text: Text,
        delimiter: str,
        options: ReadOptions,
        parse_options: ParseOptions,
        name: str,
    ) -> Self:
        """Find the table in `text`. `name` is the file's name in messages."""
        records, lines = parse_records(text.content, delimiter, name)
        region = find_table_region(records, options)
        formats.check_cell_count(len(region.body) * len(region.names), name)
        return cls.from_records(records, region, parse_options, delimiter, text=text, lines=lines)

    def write_copy(self, table: FilledTable, path: Path, filled_columns: Sequence[str]) -> None:
        self.text.write(self._format_batches(table), path)

    def _format_batches(self, table: FilledTable) -> Iterator[str]:
        """Yield the text of the new file, a batch of records at a time."""
        body = self.region.body
        old_columns = [_format_column(column) for _, column in self.frame.items()]
        new_columns = [_format_column(column) for _, column in table.frame.items()]
        lines = self._extend_heading(list(table.frame.columns[len(old_columns) :]))
        # A row replaces its record, or follows the previous row. Other records keep their order.
        other_records = np.delete(np.arange(len(lines)), body)
        sort_keys = np.append(body[np.maximum.accumulate(table.source).clip(0)], other_records)
        record_indices = np.append(np.append(body, -1)[table.source], other_records)
        order = np.argsort(sort_keys, kind="stable")
        batch_size = max(1, _BATCH_CELLS // len(new_columns))
        for batch in np.split(order, range(batch_size, len(order), batch_size)):
            indices = record_indices[batch]
            batch_lines = lines.take(pa.array(indices, mask=indices < 0))
            line_indices = np.flatnonzero(batch < len(table.source))
            rows = batch[line_indices]
            source = pa.array(table.source[rows], mask=table.source[rows] < 0)

            # The cells are in column-major order. All those of an added row or column are changed.
            new_cells = pa.concat_arrays([column.take(rows) for column in new_columns])
            old_cells = pa.concat_arrays([column.take(source) for column in old_columns])
            is_changed = np.ones(len(new_cells), bool)
            is_different = pc.not_equal(new_cells[: len(old_cells)], old_cells).fill_null(True)
            is_changed[: len(old_cells)] = is_different.to_numpy(False)
            changed_columns, changed_rows = np.nonzero(is_changed.reshape(len(new_columns), -1))
            yield _replace_fields(
                batch_lines.fill_null(self.text.newline),
                line_indices[changed_rows],
                changed_columns,
                _quote_if_needed(new_cells.filter(pa.array(is_changed)), self.delimiter),
                self.delimiter,
            )

    def _extend_heading(self, added_names: list[str]) -> pa.LargeStringArray:
        """Return `lines`, with a field for each added column in the header and the units."""
        if not added_names or self.region.header is None:
            return self.lines
        heading = [self.region.header, *self.region.descriptions]
        fields = added_names + [""] * (len(heading) - 1) * len(added_names)
        line_indices, column_offsets = np.divmod(np.arange(len(fields)), len(added_names))
        extended = _replace_fields(
            self.lines.take(heading),
            line_indices,
            self.frame.shape[1] + column_offsets,
            _quote_if_needed(pa.array(fields, pa.large_string()), self.delimiter),
            self.delimiter,
        )
        extended_lines = parse_records(extended.encode(), self.delimiter, "The header")[1]
        is_heading = np.isin(np.arange(len(self.lines)), heading)
        return pc.replace_with_mask(self.lines, is_heading, extended_lines)


def parse_records(content: bytes, delimiter: str, name: str) -> tuple[Records, pa.Array]:
    """Split `content`, which ends in a newline, into records and fields.

    Returns:
      The records, without quotation marks, leading spaces and the file's trailing blank lines; and
      the original text of every record.

    Raises:
      DataError: If a quotation mark is misplaced.
    """
    data = np.frombuffer(content, np.uint8)
    fields, offsets, line_bounds = _split_fields(data, delimiter)
    line_numbers = np.arange(1, len(offsets))
    if pc.any(pc.starts_with(fields, " ")).as_py():
        fields = pc.ascii_ltrim(fields, " ")
    if _QUOTE.encode() in content:
        line_numbers = np.searchsorted(_find_bounds(data, "\n"), line_bounds[:-1]) + 1
        is_quoted = pc.starts_with(fields, _QUOTE)
        quoted = fields.filter(is_quoted)
        is_valid = pc.match_substring_regex(quoted, '^"(?:[^"]|"")*"$').to_numpy(False)
        if not is_valid.all():
            field_index = pc.indices_nonzero(is_quoted)[is_valid.argmin()].as_py()
            line_number = line_numbers[np.searchsorted(offsets, field_index, side="right") - 1]
            raise DataError(
                f"{name}, line {line_number}: a quotation mark is misplaced, or is never closed."
            )
        unquoted = pc.replace_substring(pc.utf8_slice_codeunits(quoted, 1, -1), 2 * _QUOTE, _QUOTE)
        fields = pc.replace_with_mask(fields, is_quoted, unquoted)
    is_blank = np.isin(data[line_bounds[:-1]], list(b"\r\n"))
    record_count = len(np.trim_zeros(~is_blank, "b"))
    records = pa.LargeListArray.from_arrays(offsets[: record_count + 1], fields)
    return Records(records, line_numbers[:record_count], name), _view_strings(data, line_bounds)


def _split_fields(
    data: UInt8[np.ndarray, "bytes"], delimiter: str
) -> tuple[pa.Array, Int[np.ndarray, "records+1"], Int[np.ndarray, "records+1"]]:
    """Return the verbatim fields, and each record's offset among them and among the bytes."""
    bounds = _find_bounds(data, delimiter)
    pieces = _view_strings(data, bounds)
    if (data == ord(_QUOTE)).any():
        bounds = np.delete(bounds, _find_quoted_bounds(pieces))
        pieces = _view_strings(data, bounds)
    # The index -1, for the first bound, selects the final newline.
    offsets = np.flatnonzero(data[bounds - 1] != ord(delimiter))
    return pc.ascii_rtrim(pieces, f"{delimiter}\r\n"), offsets, bounds[offsets]


def _find_bounds(data: UInt8[np.ndarray, "bytes"], delimiter: str) -> Int[np.ndarray, "bounds"]:
    """Return 0, and the offset after each delimiter, LF and lone CR."""
    bounds = [np.zeros(1, np.int64)]
    # A block's masks stay in the processor's cache, where those of a whole file would not.
    for start in range(0, len(data), _BLOCK_BYTES):
        block = data[start : start + _BLOCK_BYTES]
        is_end = (block == ord(delimiter)) | (block == ord("\n"))
        returns = np.flatnonzero(block == ord("\r"))
        is_end[returns] = data.take(start + returns + 1, mode="clip") != ord("\n")
        bounds.append(start + 1 + np.flatnonzero(is_end))
    return np.concatenate(bounds)


def _find_quoted_bounds(pieces: pa.Array) -> Int[np.ndarray, "bounds"]:
    """Return the indices of the bounds between `pieces` that lie inside a quoted field."""
    with_quotes = np.flatnonzero(pc.match_substring(pieces, _QUOTE).to_numpy(False))
    quote_counts = pc.count_substring(pieces.take(with_quotes), _QUOTE).to_numpy()
    unpaired = with_quotes[quote_counts % 2 == 1]
    # An unpaired quote closes an open field. It opens one only at its start, unlike in 5" pipe.
    can_open = pc.starts_with(pc.ascii_ltrim(pieces.take(unpaired), " "), _QUOTE).to_numpy(False)
    toggle_counts = can_open.cumsum()
    toggle_counts -= np.maximum.accumulate(np.where(can_open, 0, toggle_counts))
    run_lengths = np.diff(unpaired, prepend=0, append=len(pieces))
    is_open = np.repeat(np.append(False, toggle_counts % 2 == 1), run_lengths)
    return np.flatnonzero(is_open[:-1]) + 1


def _replace_fields(
    lines: pa.Array,
    line_indices: Int[np.ndarray, "changes"],
    column_indices: Int[np.ndarray, "changes"],
    new_fields: pa.Array,
    delimiter: str,
) -> str:
    """Join `lines`, with `new_fields` at these indices. Short lines are padded as needed."""
    # With one kind of ending, a line that ends in CR cannot merge with a blank one after it.
    stripped = pc.ascii_rtrim(lines, "\r\n")
    terminated = pc.binary_join_element_wise(stripped, _to_scalar("\n"), _to_scalar(""))
    data = np.frombuffer(_join_strings(terminated).as_buffer(), np.uint8)
    old_fields, old_offsets, _ = _split_fields(data, delimiter)
    old_lengths = np.diff(old_offsets)
    lengths = old_lengths.copy()
    np.maximum.at(lengths, line_indices, column_indices + 1)
    offsets = np.append(0, lengths.cumsum())

    # Each field is taken from one pool: the old fields, the new ones, and an empty one.
    pool = pa.concat_arrays([old_fields, new_fields, pa.array([""], pa.large_string())])
    pool_indices = np.arange(offsets[-1]) + np.repeat(old_offsets[:-1] - offsets[:-1], lengths)
    pool_indices[pool_indices >= np.repeat(old_offsets[1:], lengths)] = len(pool) - 1
    new_indices = len(old_fields) + np.arange(len(new_fields))
    pool_indices[offsets[line_indices] + column_indices] = new_indices
    records = pa.LargeListArray.from_arrays(offsets, pool.take(pool_indices))
    endings = pc.utf8_slice_codeunits(lines, -1)
    endings = pc.if_else(pc.ends_with(lines, "\r\n"), _to_scalar("\r\n"), endings)
    joined = pc.binary_join(records, _to_scalar(delimiter))
    return _join_strings(pc.binary_join_element_wise(joined, endings, _to_scalar(""))).as_py()


def _format_column(column: pd.Series) -> pa.Array:
    """Return `column` as text, with booleans in lower case."""
    texts = to_arrow_strings(column)
    return pc.utf8_lower(texts) if column.dtype == bool else texts


def _quote_if_needed(cells: pa.Array, delimiter: str) -> pa.Array:
    needs_quotes = pc.match_substring_regex(cells, f'["\r\n{delimiter}]')
    escaped = pc.replace_substring(cells.filter(needs_quotes), _QUOTE, 2 * _QUOTE)
    quote = _to_scalar(_QUOTE)
    quoted = pc.binary_join_element_wise(quote, escaped, quote, _to_scalar(""))
    return pc.replace_with_mask(cells, needs_quotes, quoted)


def _view_strings(data: UInt8[np.ndarray, "bytes"], bounds: Int[np.ndarray, "bounds"]) -> pa.Array:
    return pa.LargeStringArray.from_buffers(
        len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(data)
    )


def _join_strings(strings: pa.Array) -> pa.Scalar:
    return pc.binary_join(
        pa.LargeListArray.from_arrays([0, len(strings)], strings), _to_scalar("")
    )[0]


def _to_scalar(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.large_string())
