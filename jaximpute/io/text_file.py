"""What the text formats share: the delimiter's detection, and tables of text."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from jaximpute.io import formats
from jaximpute.io.table_file import TableFile
from jaximpute.io.table_region import Records, TableRegion
from jaximpute.io.text import DELIMITERS, Text
from jaximpute.messages import format_truncated_list
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import numbers
from jaximpute.tables.thresholds import MAJORITY, MAX_HEADING_LENGTH, SAMPLE_SIZE

WORD = re.compile(r'"[^"]*"(?!\S)|\S+')
WORD_OR_TIMESTAMP = re.compile(rf"\d+[-/.]\d+[-/.]\d+ \d+:\S+|{WORD.pattern}")

_QUOTED_FIELD = re.compile(rf'(?<![^{DELIMITERS}\s])"(?:[^"]|"")*+(?:"|\Z)')
_FIRST_FIELDS = re.compile(
    rf"(?:[^{DELIMITERS}]*[{DELIMITERS}]){{0,{SAMPLE_SIZE}}}[^{DELIMITERS}]*"
)
# By an output's suffix, the delimiters that it contradicts.
_CONFLICTING_DELIMITERS = {".csv": "\t ", ".tsv": ",;| "}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TextFile(TableFile):
    """A text file. Every cell of its `frame` is text, and the index holds line numbers."""

    text: Text
    delimiter: str
    region: TableRegion

    @classmethod
    def from_records(
        cls,
        records: Records,
        region: TableRegion,
        parse_options: ParseOptions,
        delimiter: str,
        **fields: object,
    ) -> Self:
        """Build the file from its parsed `records`, and the other `fields` of the subclass."""
        frame = region.build_frame(records)
        notes = list(region.notes)
        read_only_mask = None
        if frame.iloc[:, region.width :].ne("").any(axis=None):
            is_note = np.arange(frame.shape[1]) >= region.width
            read_only_mask = np.broadcast_to(is_note, frame.shape)
            names = format_truncated_list(map(repr, region.names[region.width :]))
            notes.append(f"Kept {names} as notes: a column needs a header to be filled.")
        columns = (column for _, column in frame.items())
        return cls(
            frame=frame,
            parse_options=numbers.infer_decimal_separator(parse_options, columns, delimiter),
            descriptions=list(region.descriptions.values()),
            notes=notes,
            read_only_mask=read_only_mask,
            delimiter=delimiter,
            region=region,
            **fields,  # type: ignore[arg-type]
        )

    def has_format(self, suffix: str) -> bool:
        if suffix in formats.PARQUET_SUFFIXES + formats.WORKBOOK_SUFFIXES:
            return False
        is_conflicting = self.delimiter in _CONFLICTING_DELIMITERS.get(suffix, "")
        return suffix == self.text.suffix or not is_conflicting

    def convert_types(
        self, frame: pd.DataFrame, path: Path, filled_columns: Sequence[str]
    ) -> pd.DataFrame:
        if path.suffix.lower() in formats.PARQUET_SUFFIXES + formats.WORKBOOK_SUFFIXES:
            frame = super().convert_types(frame, path, filled_columns)
        if formats.is_workbook(path):
            from jaximpute.io.excel.new_workbook import parse_plain_columns

            return parse_plain_columns(frame, self.parse_options.decimal)
        return frame


def detect_delimiter(text: Text, header_line: int | None) -> str:
    """Return the delimiter of `text`: one of `DELIMITERS`, or a space for aligned columns."""
    start = (header_line or 1) - 1
    top = "".join(itertools.islice(text.iterate_lines(), start, start + MAX_HEADING_LENGTH))
    lines = [line for line in _QUOTED_FIELD.sub("text", top).splitlines() if line.strip(" ")]
    lines = [line for line in lines if not line.startswith("#")] or lines or [""]
    rows = lines[len(lines) // 2 :]
    candidates = [
        delimiter
        for delimiter in DELIMITERS
        if sum(delimiter in row for row in rows) >= MAJORITY * len(rows)
    ]
    if len(candidates) > 1:
        import clevercsv  # Slow to import, and most files have one candidate.

        # The detector is slow, and the first fields show the delimiter as well as all of them.
        sample = "\n".join(_FIRST_FIELDS.findall(line[:1000])[0] for line in lines)
        dialect = clevercsv.Detector().detect(sample, delimiters=candidates)
        return (dialect and dialect.delimiter) or candidates[-1]

    heading = [line for line in lines if not any(map(numbers.is_number, line.split()))]
    has_words = statistics.median(len(WORD_OR_TIMESTAMP.findall(row)) for row in rows) > 1
    comma_words = [word for row in rows for word in row.split() if "," in word]
    has_decimal_commas = (
        all(word[-1].isdigit() and numbers.is_number(word) for word in comma_words)
        and not any("," in line for line in heading)
        and (has_words or lines[0] in heading)
    )
    if candidates and (candidates != [","] or not has_decimal_commas):
        return candidates[0]
    # Under a header of one word, the spaces in "21.6 °C" do not separate columns.
    if has_words and max((len(line.split()) for line in heading), default=2) > 1:
        return " "
    return ";" if comma_words and has_decimal_commas else ","
