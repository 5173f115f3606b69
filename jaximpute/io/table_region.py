"""Locating a table among a file's records: below titles and units, and above totals and notes."""

import itertools
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from jaximpute.errors import DataError, OptionError
from jaximpute.io.column_types import ColumnTypes, Row
from jaximpute.messages import format_truncated_list
from jaximpute.tables.columns import UNNAMED
from jaximpute.tables.parsing import numbers
from jaximpute.tables.parsing.text import TEXT
from jaximpute.tables.thresholds import MAJORITY, MAX_HEADING_LENGTH, SAMPLE_SIZE


class ReadOptions(NamedTuple):
    """The user's description of a file. Lines count from 1, and are a sheet's row numbers."""

    encoding: str | None = None
    header_line: int | None = None
    data_line: int | None = None
    sheet: str | None = None
    range: str | None = None
    missing: tuple[object, ...] = ()


class Records(NamedTuple):
    """The lines of a text file or the rows of a sheet, split into fields of text.

    Attributes:
      line_numbers: The line on which each record starts.
      source: The file or the sheet, for messages.
      unit: What messages call a line.
    """

    fields: pa.LargeListArray
    line_numbers: Int[np.ndarray, "records"]
    source: str
    unit: str = "line"

    def get_row(self, index: int) -> Row:
        """Return the stripped fields of one record."""
        return [field.strip() for field in self.fields[index].as_py()]

    def get_column(self, column_index: int, indices: Int[np.ndarray, "rows"]) -> pa.Array:
        """Return one field of the records at `indices`. It is empty where a record is too short."""
        offsets = self.fields.offsets.to_numpy()
        field_indices = offsets[indices] + column_index
        is_absent = field_indices >= offsets[indices + 1]
        return self.fields.values.take(pa.array(field_indices, mask=is_absent)).fill_null("")

    def match_column(
        self, column_index: int, indices: Int[np.ndarray, "rows"], pattern: str
    ) -> Bool[np.ndarray, "rows"]:
        """Return whether one field of each record at `indices` starts with the regex `pattern`."""
        column = self.get_column(column_index, indices)
        return pc.match_substring_regex(column, rf"^\s*(?:{pattern})").to_numpy(False)

    def format_lines(self, indices: list[int]) -> str:
        """Name the records at `indices` in a message."""
        plural = "s" if len(indices) > 1 else ""
        return f"{self.unit}{plural} {format_truncated_list(self.line_numbers[indices])}"


class TableRegion(NamedTuple):
    """The location of a table, as indices of records.

    Attributes:
      header: None if the columns have no names.
      descriptions: The records of units or types under the header, with their cells.
      body: The table's rows.
      width: The number of columns, without sparse and unnamed ones at the right, which hold notes.
      notes: What the user may want to overrule.
    """

    header: int | None
    names: list[str]
    descriptions: dict[int, Row]
    body: Int[np.ndarray, "rows"]
    width: int
    notes: list[str]

    def build_frame(self, records: Records) -> pd.DataFrame:
        """Return the table as text, indexed by line number."""
        columns = [records.get_column(index, self.body) for index in range(len(self.names))]
        frame = pa.table(columns, self.names).to_pandas(types_mapper=lambda _: TEXT)
        frame.index = pd.Index(records.line_numbers[self.body], name="line")
        return frame


def find_table_region(
    records: Records, options: ReadOptions, check_lengths: bool = True
) -> TableRegion:
    """Find the table among `records`, by comparing them with the types of its columns.

    Raises:
      DataError: If there is no table or there are several; or, with `check_lengths`, if a row is
        longer than the header.
      OptionError: If `data_line` is not below `header_line`.
    """
    if options.data_line and options.data_line <= (options.header_line or 0):
        raise OptionError("`data_line=` must be greater than `header_line=`.")
    indices = np.flatnonzero(records.line_numbers >= (options.header_line or 1))
    body = _remove_comments(records, indices)
    sample = [row for row in map(records.get_row, _sample_indices(body)) if any(row)]
    if not sample:
        raise DataError(f"{records.source} has no table in it.")
    types = ColumnTypes(sample, options.missing)

    is_above_data = records.line_numbers[body] < (options.data_line or np.inf)
    header = (
        int(indices[0])
        if options.header_line
        else _find_header(records, body[is_above_data], types)
    )
    if header is not None:
        body = body[body > header]
    body = body[_count_leading_records(records, body, types, header, options.data_line) :]
    names = [str(index + 1) for index in range(types.field_count)]
    region = TableRegion(header, names, {}, body, len(names), [])
    if header is not None:
        region = _parse_heading(records, header, body, types)

    region = _trim_end(records, region, types, options)
    if not check_lengths:
        return region
    return region._replace(body=_check_record_lengths(records, region.body, len(region.names)))


def _parse_heading(
    records: Records, header: int, body: Int[np.ndarray, "rows"], types: ColumnTypes
) -> TableRegion:
    """Return the region with the names and the units from the records above `body`."""
    stop = int(body[0]) if len(body) else len(records.fields)
    heading = {index: records.get_row(index) for index in range(stop)}
    descriptions = {index: row for index, row in heading.items() if index > header and any(row)}
    note = (
        f"Kept {records.format_lines(list(descriptions))} as units or types, not readings; "
        "`data_line=` says where those start."
    )
    return TableRegion(
        header=header,
        names=_build_names(heading, header, types.field_count),
        descriptions=descriptions,
        body=_remove_repeated_headings(records, body, heading, header),
        width=_count_table_columns(heading[header], types),
        notes=[note] if descriptions else [],
    )


def _trim_end(
    records: Records, region: TableRegion, types: ColumnTypes, options: ReadOptions
) -> TableRegion:
    """Remove a footer from `region`, and a second table if `options` have chosen the first."""
    notes = list(region.notes)
    body, footer = _split_footer(records, region.body, types)
    second_header = _find_second_header(records, body, types)
    if second_header is not None:
        if not (options.header_line or options.data_line):
            raise DataError(
                f"{records.source} holds several tables. Pass "
                f"`header_line={records.line_numbers[region.header or 0]}` for the first, or "
                f"`header_line={records.line_numbers[second_header]}` for the second."
            )
        body, footer = _split_footer(records, body[body < second_header], types)
        notes.append(f"Kept the second table, from {records.format_lines([second_header])}.")
    if footer:
        notes.append(f"Kept {records.format_lines(footer)} as totals or notes, not readings.")
    return region._replace(body=body, notes=notes)


def _remove_comments(
    records: Records, indices: Int[np.ndarray, "all"]
) -> Int[np.ndarray, "uncommented"]:
    """Remove the records that start with #, apart from numbers and Excel's error values."""
    comments = indices[records.match_column(0, indices, r"#(\D|$)")]
    if len(comments) >= len(indices) - 1:  # The first column holds such text.
        return indices
    is_error_value = records.match_column(0, comments, r"#(N/?A|[A-Z0/]+[!?])\s*$")
    return indices[~np.isin(indices, comments[~is_error_value])]


def _sample_indices(indices: Int[np.ndarray, "all"]) -> list[int]:
    # An odd stride does not alias with files in which every second line is blank.
    stride = len(indices) // SAMPLE_SIZE | 1
    return sorted({*indices[:SAMPLE_SIZE], *indices[::stride], *indices[-SAMPLE_SIZE:]})


def _find_header(
    records: Records, indices: Int[np.ndarray, "candidates"], types: ColumnTypes
) -> int | None:
    """Return the record down to the first regular row that names the most columns, if any does."""
    min_cell_count = MAJORITY * len(types.dense_columns)
    # The ranks are compared in order. On a tie the first record wins, and the others are units.
    ranks = {}
    first_row = None
    section = 0
    is_preamble = len(types.occupied_columns) <= 2
    for index in indices[:MAX_HEADING_LENGTH].tolist():
        row = records.get_row(index)
        cells = types.get_present_cells(row)
        is_regular = bool(types.patterns) and types.is_regular(row)
        # A title with a serial number, as loggers write it, can be as long as the header.
        number_count = sum(map(numbers.is_number, row))
        is_title = 0 < number_count <= MAJORITY * len(cells)
        # The header is below any preamble: key-value pairs, or a table of other numbers.
        is_preamble = is_preamble or number_count > 0
        if is_title or (is_preamble and not any(row)):
            section += 1

        # The first column counts as named, since an index has no name.
        named = {0, *np.flatnonzero([bool(cell) for cell in row])} & types.occupied_columns
        is_full = len(named) > max(min_cell_count, 1) or len(types.occupied_columns) == 1
        is_data = types.starts_with_value(row) or (is_regular and not _are_increasing_integers(row))
        if cells and is_full and not is_data:
            ranks[index] = (
                len(named & types.dense_columns),
                not is_title and not is_regular,
                len(row) == types.field_count,
                len(cells.keys() & types.occupied_columns),
                section if types.patterns and not types.has_observation(row) else 0,
            )
        if is_regular and sum(map(bool, row)) > min_cell_count:
            first_row = index
            break
    if ranks:
        return max(ranks, key=ranks.__getitem__)
    return None if first_row is None else _find_fallback_header(records, first_row, types)


def _find_fallback_header(records: Records, first_row: int, types: ColumnTypes) -> int | None:
    """Return a header that starts with #, or else `first_row` if its cells can be names."""
    for index in range(first_row):
        row = records.get_row(index)
        is_full = len(row) == types.field_count and all(row)
        if is_full and re.match(r"#(\w|$)", row[0]) and not any(map(numbers.is_number, row)):
            return index
    row = records.get_row(first_row)
    is_typical = all(itertools.starmap(types.is_typical, types.get_present_cells(row).items()))
    has_unique_word = not is_typical and not types.starts_with_value(row)
    is_numbered = all(map(str.isdecimal, row)) and _are_increasing_integers(row)
    return first_row if has_unique_word or is_numbered else None


def _are_increasing_integers(cells: Row) -> bool:
    """Return whether the numbers in `cells` can be names: years, codes, or pandas' 0, 1, 2."""
    texts = list(filter(numbers.is_number, cells))
    if not all(text.removeprefix("-").isdecimal() for text in texts):
        return False
    values = list(map(int, texts))
    return values == [0] or (len(values) > 1 and values == sorted(set(values)))


def _count_leading_records(
    records: Records,
    indices: Int[np.ndarray, "records"],
    types: ColumnTypes,
    header: int | None,
    data_line: int | None,
) -> int:
    """Count the records at `indices` that precede the body: units, or else titles."""
    if data_line:
        return int(np.searchsorted(records.line_numbers[indices], data_line))
    count = 0
    for offset, row in enumerate(map(records.get_row, indices[:MAX_HEADING_LENGTH])):
        if types.has_observation(row):
            return count
        is_title = header is None and (types.get_present_cells(row) or not any(row))
        if is_title or types.has_mismatch(row):
            count = offset + 1
    return 0


def _build_names(heading: dict[int, Row], header: int, field_count: int) -> list[str]:
    """Return the column names. Repeated names are qualified by the record above or below."""
    names = heading[header] + [""] * (field_count - len(heading[header]))
    for upper, lower in [(header - 1, header), (header, header + 1)]:
        if _has_duplicates(names) and upper in heading and lower in heading:
            # A group's name is in the first of the cells that it spans.
            groups = pd.Series(heading[upper], dtype=TEXT).replace("", pd.NA).ffill().fillna("")
            pairs = itertools.zip_longest(groups, heading[lower], fillvalue="")
            qualified = [" ".join(dict.fromkeys(pair)).strip() for pair in pairs]
            if len(qualified) == len(names) and not _has_duplicates(qualified):
                names = qualified
    return [name or f"{UNNAMED}{index + 1}" for index, name in enumerate(names)]


def _has_duplicates(names: Row) -> bool:
    return len(set(names) - {""}) < sum(map(bool, names))


def _count_table_columns(names: Row, types: ColumnTypes) -> int:
    """Count the columns up to the last that is dense or named."""
    # A number that follows a word is a labelled statistic, not one of several years.
    named_columns = {
        index
        for index, (previous, name) in enumerate(itertools.pairwise(["0", *names]))
        if name and (numbers.is_number(previous) or not numbers.is_number(name))
    }
    return max(named_columns | types.dense_columns) + 1


def _remove_repeated_headings(
    records: Records, body: Int[np.ndarray, "rows"], heading: dict[int, Row], header: int
) -> Int[np.ndarray, "remaining"]:
    """Remove the copies of the header, titles and units that concatenated files contain."""

    def find_copies(row: Row) -> Int[np.ndarray, "copies"]:
        matches = body
        for column_index, cell in enumerate(row):
            column = pc.utf8_trim_whitespace(records.get_column(column_index, matches))
            matches = matches[pc.equal(column, cell).to_numpy(False)]
        return matches

    if not len(find_copies(heading[header])):
        return body
    return np.setdiff1d(
        body, np.concatenate([find_copies(row) for row in heading.values() if any(row)])
    )


def _split_footer(
    records: Records, body: Int[np.ndarray, "rows"], types: ColumnTypes
) -> tuple[Int[np.ndarray, "remaining"], list[int]]:
    """Split off the last records of `body` that are totals or notes, and any blanks above them."""
    footer: list[int] = []
    stop = len(body)
    for offset in reversed(range(len(body))):
        row = records.get_row(body[offset])
        if any(row):
            if not types.is_footer(row):
                break
            footer.insert(0, int(body[offset]))
        if footer:
            stop = offset
    return body[:stop], footer


def _find_second_header(
    records: Records, body: Int[np.ndarray, "rows"], types: ColumnTypes
) -> int | None:
    """Return the first record of `body` that has distinct names where the table has values."""
    if not types.patterns:
        return None
    candidates = body[records.match_column(min(types.patterns), body, r"\pL")]
    # A column may have many words, such as NA or the names of months, so each is tried once.
    words = records.get_column(min(types.patterns), candidates).to_numpy(False)
    for index in candidates[~pd.Series(words).duplicated()][:MAX_HEADING_LENGTH].tolist():
        row = records.get_row(index)
        cells = types.get_present_cells(row)
        follows_break = index > 0 and sum(map(bool, records.get_row(index - 1))) <= 1
        names = {
            cell for column, cell in cells.items() if follows_break or column in types.patterns
        }
        if len(names) > 1 and not types.has_observation(row):
            return index
    return None


def _check_record_lengths(
    records: Records, body: Int[np.ndarray, "rows"], field_count: int
) -> Int[np.ndarray, "remaining"]:
    """Reject records with more than `field_count` fields, and remove blank lines and remarks."""
    lengths = pc.list_value_length(records.fields).to_numpy()[body]
    too_long = [
        index for index in body[lengths > field_count] if any(records.get_row(index)[field_count:])
    ]
    if too_long:
        raise DataError(
            f"{records.source}, {records.format_lines(too_long[:1])} has "
            f"{len(records.fields[too_long[0]])} fields, but the header has {field_count}. "
            + (f"Also too long: {records.format_lines(too_long[1:])}. " if too_long[1:] else "")
            + "Correct the file or, if the header is on another line, pass `header_line=`."
        )
    # In a table of one column, a blank line is a missing value.
    is_remark = (lengths <= 1) & (field_count > 1)
    is_remark[is_remark] = ~records.match_column(0, body[is_remark], r"[-+.]?\d")
    return body[~is_remark]
