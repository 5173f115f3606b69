"""The interface of a file that holds a table, and the writer of new files."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool
from pyarrow import csv

from jaximpute.io import formats
from jaximpute.io.text import open_output
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import numbers
from jaximpute.tables.parsing.text import TEXT
from jaximpute.tables.reshape.base import FilledTable


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TableFile(abc.ABC):
    """A file's table. Each format's subclass adds what it needs to write the file back.

    Attributes:
      parse_options: The user's options, with the decimal separator that the file uses.
      descriptions: The rows of units or types under the header.
      notes: The decisions about the file that the user may want to overrule.
      read_only_mask: The cells that must not be filled, if there are any.
    """

    frame: pd.DataFrame
    parse_options: ParseOptions
    descriptions: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    read_only_mask: Bool[np.ndarray, "rows columns"] | None = None

    @abc.abstractmethod
    def has_format(self, suffix: str) -> bool:
        """Return whether an output with this `suffix` has the format of this file."""

    @abc.abstractmethod
    def write_copy(self, table: FilledTable, path: Path, filled_columns: Sequence[str]) -> None:
        """Write a copy of this file in which `table` replaces `frame`."""

    def check_fits_workbook(self, row_count: int, path: Path) -> None:
        """Raise `DataError` unless the workbook `path` can hold the table with `row_count` rows."""
        formats.check_fits_sheet(1 + len(self.descriptions) + row_count, self.frame.shape[1])

    def write(self, table: FilledTable, path: Path, filled_columns: Sequence[str]) -> None:
        """Write the filled `table`, in this file's format unless `path` names another.

        Args:
          table: This file's `frame`, with its fills.
          path: The output.
          filled_columns: The names of the columns that may have changed.
        """
        if self.has_format(formats.get_format_suffix(path)):
            self.write_copy(table, path, filled_columns)
        else:
            frame = self.convert_types(table.frame, path, filled_columns)
            write_frame(frame, path, self.descriptions)

    def write_derived(self, frame: pd.DataFrame, path: Path) -> None:
        """Write a new table, such as one of intervals, that has this file's ids and times."""
        write_frame(self.convert_types(frame, path, ()), path)

    def convert_types(
        self, frame: pd.DataFrame, path: Path, filled_columns: Sequence[str]
    ) -> pd.DataFrame:
        """Return `frame` with the types for `path`: filled columns of text become numbers."""
        columns = {
            name: numbers.convert_to_numeric(frame[name], self.parse_options)
            for name in filled_columns
            if frame[name].dtype == TEXT
        }
        return frame.assign(**columns)


def write_frame(
    frame: pd.DataFrame, path: Path, descriptions: Sequence[Sequence[str]] = ()
) -> None:
    """Write `frame`, without its index, to a new file.

    Args:
      frame: The table.
      path: Its suffixes select Parquet, a workbook or TSV, and the compression. The default is CSV.
      descriptions: Rows of units or types to go under the header, or into Parquet's metadata.
    """
    suffix = formats.get_format_suffix(path)
    heading = [dict(zip(frame.columns, row, strict=False)) for row in descriptions]
    if suffix in formats.PARQUET_SUFFIXES:
        frame = frame.copy(deep=False)
        frame.attrs |= {"descriptions": heading} if heading else {}
        frame.to_parquet(path, index=False)
    elif suffix in formats.WORKBOOK_SUFFIXES:
        from jaximpute.io.excel.new_workbook import write_workbook  # openpyxl is slow to import.

        write_workbook(frame, path, descriptions)
    else:
        delimiter = "\t" if suffix == ".tsv" else ","
        _write_delimited(frame, path, pd.DataFrame(heading, columns=frame.columns), delimiter)


def _write_delimited(
    frame: pd.DataFrame, path: Path, heading: pd.DataFrame, delimiter: str
) -> None:
    # Arrow formats numbers several times faster than pandas, but quotes all text or none.
    columns = [_format_unless_numeric(column) for _, column in frame.items()]
    needs_quotes = any(
        pc.any(pc.match_substring_regex(column, f'["\r\n{delimiter}]')).as_py()
        for column in columns
        if pa.types.is_large_string(column.type)
    )
    options = csv.WriteOptions(
        include_header=False,
        delimiter=delimiter,
        quoting_style="needed" if needs_quotes else "none",
    )
    with open_output(path) as file:
        file.write(heading.to_csv(index=False, sep=delimiter, lineterminator="\n").encode())
        csv.write_csv(pa.table(columns, list(map(str, frame.columns))), file, options)


def _format_unless_numeric(column: pd.Series) -> pa.Array:
    """Return numbers unchanged, and any other values as pandas formats them."""
    if column.dtype.kind in "iuf":
        return pa.array(column)
    if column.dtype == object:  # Lists, for one, are not hashable.
        column = column.map(str, na_action="ignore")
    codes, distinct_values = pd.factorize(column)
    texts = pa.array(distinct_values.astype(str).tolist(), pa.large_string())
    return texts.take(pa.array(codes, mask=codes < 0))
