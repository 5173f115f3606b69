"""Text whose columns are separated by spaces, as many instruments and agencies write it."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from jaximpute.errors import DataError
from jaximpute.io import formats
from jaximpute.io.column_types import has_digits
from jaximpute.io.table_region import ReadOptions, Records, find_table_region
from jaximpute.io.text import Text
from jaximpute.io.text_file import WORD, WORD_OR_TIMESTAMP, TextFile
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import numbers
from jaximpute.tables.reshape.base import FilledTable
from jaximpute.tables.thresholds import SAMPLE_SIZE

# The start and the end of a cell in its line.
type Span = tuple[int, int]

_HORIZONTAL_RULE = re.compile(r"\s*[-=]{2}[-=\s]*")


class Splitter(NamedTuple):
    """Splits lines into words or, where cells may be blank or contain spaces, at `fixed_spans`."""

    word: re.Pattern[str] = WORD
    fixed_spans: Sequence[Span] = ()

    def find_spans(self, line: str) -> list[Span]:
        """Return the span of each cell's text. A blank cell has the span of its column."""
        if not self.fixed_spans:
            return [match.span() for match in self.word.finditer(line)]
        matches = [re.compile(r"\S(.*\S)?").search(line, *span) for span in self.fixed_spans]
        pairs = zip(matches, self.fixed_spans, strict=True)
        return [match.span() if match else span for match, span in pairs]

    def split(self, line: str) -> list[str]:
        """Return the cells of `line`, without their quotation marks."""
        return [line[start:end].strip().strip('"') for start, end in self.find_spans(line)]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class AlignedFile(TextFile):
    """A file of space-separated columns. Its `lines` have no endings."""

    lines: list[str]
    splitter: Splitter

    @classmethod
    def read(cls, text: Text, options: ReadOptions, parse_options: ParseOptions, name: str) -> Self:
        """Find the table in `text`, and a splitter that gives all its lines the same columns.

        Raises:
          DataError: If there is no such splitter, or the table is too large.
        """
        lines = [line.rstrip("\r\n") for line in text.iterate_lines()]
        formats.check_cell_count((len(lines) - 1) * len(WORD.findall(lines[len(lines) // 2])), name)
        words = [
            [] if _HORIZONTAL_RULE.fullmatch(line) else Splitter().split(line) for line in lines
        ]
        records = _to_records(words, name)
        region = find_table_region(records, options, check_lengths=False)
        first = region.body[0] if region.header is None else region.header
        # A line of words is a remark, unless it has a word for each column.
        body = [
            index
            for index in region.body
            if has_digits(words[index]) or len(words[index]) == len(words[first])
        ]
        splitter = _choose_splitter(lines, [first, *body], records)

        rows: list[list[str]] = [[] for _ in lines]
        for index in [first, *body]:
            rows[index] = splitter.split(lines[index])
        for index in region.descriptions:
            rows[index] = _align_words(lines[index], splitter.find_spans(lines[first]))
        records = _to_records(rows, name)
        header_line = None if region.header is None else region.header + 1
        data_line = body[0] + 1 if body else None
        notes = region.notes
        options = options._replace(header_line=header_line, data_line=data_line)
        region = find_table_region(records, options)._replace(notes=notes)
        return cls.from_records(
            records, region, parse_options, " ", text=text, lines=lines, splitter=splitter
        )

    def write_copy(self, table: FilledTable, path: Path, filled_columns: Sequence[str]) -> None:
        """Write the file. A long fill shifts its neighbours, or widens a fixed-width column."""
        body = self.region.body
        old_cells = self.frame.to_numpy(object)
        new_cells = table.frame.astype("string").fillna("").to_numpy(object)
        width = old_cells.shape[1]
        added_names = list(table.frame.columns[width:])
        sample = [self.lines[index] for index in body[:SAMPLE_SIZE]]
        formatter = _Formatter(self.splitter, sample, new_cells, added_names)

        output = [[line] for line in self.lines]
        if self.region.header is not None:
            for index in [self.region.header, *self.region.descriptions]:
                labels = added_names if index == self.region.header else [""] * len(added_names)
                if len(self.splitter.split(self.lines[index])) == width:
                    changes = dict(enumerate(labels, width))
                    output[index] = [formatter.format_line(self.lines[index], changes)]
        for index in body:
            output[index] = []
        is_changed = np.ones(new_cells.shape, bool)
        is_changed[:, :width] = new_cells[:, :width] != old_cells[table.source]
        is_changed[table.source < 0] = True
        # An added or repeated row follows the previous row. An added one has that row's layout.
        previous = body[np.maximum.accumulate(table.source).clip(0)]
        templates = np.where(table.source < 0, previous, body[table.source])
        for row, cells in enumerate(new_cells):
            changes = {int(column): cells[column] for column in np.flatnonzero(is_changed[row])}
            output[previous[row]].append(formatter.format_line(self.lines[templates[row]], changes))
        self.text.write((line + self.text.newline for lines in output for line in lines), path)


class _Formatter:
    """Formats changed lines like the `sample` rows."""

    def __init__(
        self, splitter: Splitter, sample: list[str], cells: np.ndarray, added_names: list[str]
    ) -> None:
        self._splitter = splitter
        self._is_padded = bool(splitter.fixed_spans) or any(
            "  " in line or line.startswith(" ") for line in sample
        )
        spans = np.array([splitter.find_spans(line) for line in sample])
        self._is_left_aligned = [
            len(set(starts)) < len(set(ends)) for starts, ends in spans.T.swapaxes(0, 1)
        ]
        # The number of characters by which each column grows.
        self._growth = [0] * spans.shape[1]
        for column, (start, end) in enumerate(splitter.fixed_spans):
            self._growth[column] = max(0, max(map(len, cells[:, column])) - (end - start))
        for column, name in enumerate(added_names, spans.shape[1]):
            self._growth.append(1 + max(map(len, [name, *cells[:, column]])))
            self._is_left_aligned.append(False)

    def format_line(self, line: str, changes: dict[int, str]) -> str:
        """Return `line` with new text in the columns that are the keys of `changes`."""
        if not changes and not any(self._growth):
            return line
        spans = self._splitter.find_spans(line)
        line_end = (self._splitter.fixed_spans or spans)[-1][1]
        spans += [(line_end, line_end)] * (len(self._growth) - len(spans))
        result = ""
        shift = 0
        for column, (start, end) in enumerate(spans):
            cell = self._escape(changes[column]) if column in changes else line[start:end].strip()
            if not self._is_left_aligned[column]:
                start = end + self._growth[column] - len(cell)
            min_offset = len(result) + 1 if result else 0
            result = result.ljust(max(start + shift if self._is_padded else 0, min_offset)) + cell
            shift += self._growth[column]
        return result if line.endswith(" ") else result.rstrip()

    def _escape(self, cell: str) -> str:
        """Make `cell` exactly one word, unless the columns have fixed widths."""
        if self._splitter.fixed_spans or self._splitter.word.fullmatch(cell):
            return cell
        return f'"{cell}"' if cell else "NA"


def _to_records(rows: list[list[str]], name: str) -> Records:
    fields = pa.array(rows, pa.large_list(pa.large_string()))
    return Records(fields, np.arange(1, len(rows) + 1), name)


def _choose_splitter(lines: list[str], indices: list[int], records: Records) -> Splitter:
    """Return a splitter that gives the same columns for all the `lines` at `indices`."""
    header, *rows = [lines[index] for index in indices]
    for word in (WORD, WORD_OR_TIMESTAMP):
        if len({len(word.findall(line)) for line in [header, *rows]}) == 1:
            return Splitter(word)
    splitter = Splitter(fixed_spans=_find_fixed_spans(header, rows))
    # The columns are not aligned if a cell has two numbers, or if a number has no name above it.
    names = splitter.split(header)
    max_counts = [1 if name or index == 0 else 0 for index, name in enumerate(names)]
    if len(names) > 1 and all(
        sum(map(numbers.is_number, cell.split())) <= max_count
        for row in rows
        for cell, max_count in zip(splitter.split(row), max_counts, strict=True)
    ):
        return splitter
    width = len(WORD.findall(header))
    irregular = [index for index in indices if len(WORD.findall(lines[index])) != width]
    raise DataError(
        f"{records.source} has {width} space-separated columns on line {indices[0] + 1}, but not "
        f"on {records.format_lines(irregular)}. Write NA for each empty cell and quote text that "
        "has spaces or, if the header is on another line, pass `header_line=`."
    )


def _find_fixed_spans(header: str, rows: list[str]) -> list[Span]:
    """Return the spans between the offsets that are blank in every line."""
    characters = np.array([header, *rows]).view(np.uint32).reshape(len(rows) + 1, -1)
    in_header = characters[0] > ord(" ")
    in_rows = (characters[1:] > ord(" ")).any(axis=0)
    bounds = np.flatnonzero(np.diff(in_header | in_rows, prepend=False, append=False)).tolist()

    def is_column(start: int, end: int) -> bool:
        return bool(in_header[start:end].any() and in_rows[start:end].any())

    spans: list[Span] = []
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        # A single space may lie within a name, or between a date and its time.
        is_adjacent = spans and start == spans[-1][1] + 1
        if is_adjacent and not (is_column(*spans[-1]) and is_column(start, end)):
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _align_words(line: str, header_spans: list[Span]) -> list[str]:
    """Split a line of units. If some are blank, each word goes to the nearest header."""
    matches = list(WORD.finditer(line))
    if len(matches) == len(header_spans):
        return Splitter().split(line)
    centres = np.mean(header_spans, axis=1)
    cells: list[list[str]] = [[] for _ in centres]
    for match in matches:
        cells[np.abs(centres - np.mean(match.span())).argmin()].append(match[0])
    return [" ".join(words) for words in cells]
