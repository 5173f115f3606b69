"""Reading a command's input, in any format."""

import dataclasses
from pathlib import Path

import pandas as pd

from jaximpute.errors import DataError, OptionError
from jaximpute.io import formats
from jaximpute.io.aligned import AlignedFile
from jaximpute.io.csv import CsvFile
from jaximpute.io.parquet import ParquetFile
from jaximpute.io.table_file import TableFile
from jaximpute.io.table_region import ReadOptions
from jaximpute.io.text import read_text
from jaximpute.io.text_file import detect_delimiter
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import looks_like_dates
from jaximpute.tables.parsing.text import TEXT, match_pattern


def read_file(path: Path, options: ReadOptions, parse_options: ParseOptions) -> TableFile:
    """Read a table, in the format that the suffix of `path` names.

    Args:
      path: A workbook, a Parquet file, text that may be compressed, or ``-`` for standard input.
      options: The file's layout, as far as the user has given it.
      parse_options: The format of its cells. The decimal separator is inferred unless it is given.

    Raises:
      DataError: If the file is missing, damaged, ambiguous or too large.
      OptionError: If an option does not apply to its format.
    """
    if path.is_dir():
        raise DataError(f"{path} is a directory, which only jaximpute fill takes. Name a file.")
    if path != Path("-") and not path.exists():
        raise DataError(f"There is no file {path}.")
    formats.check_suffix(path)
    if path.suffix.lower() in formats.PARQUET_SUFFIXES:
        _reject_options(
            options, "Parquet", "encoding", "header_line", "data_line", "sheet", "range"
        )
        return ParquetFile.read(path, parse_options)

    file: TableFile
    if formats.is_workbook(path):
        from jaximpute.io.excel.workbook_file import WorkbookFile  # openpyxl is slow to import.

        _reject_options(options, "a workbook", "encoding")
        file = WorkbookFile.read(path, options, parse_options)
    else:
        _reject_options(options, "a text file", "sheet", "range")
        name = "standard input" if path == Path("-") else str(path)
        text = read_text(path, options.encoding, name)
        delimiter = detect_delimiter(text, options.header_line)
        if delimiter == " ":
            file = AlignedFile.read(text, options, parse_options, name)
        else:
            file = CsvFile.read(text, delimiter, options, parse_options, name)
    return dataclasses.replace(file, frame=_repeat_omitted_dates(file.frame))


def _reject_options(options: ReadOptions, format_name: str, *names: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise OptionError(f"`{name}=` does not apply to {format_name}.")


def _repeat_omitted_dates(frame: pd.DataFrame) -> pd.DataFrame:
    """Repeat each date down its rows, in a log that has it only beside the day's first time."""
    first_row = pd.Series(frame.iloc[:1].to_numpy(object).ravel().astype(str), dtype=TEXT)
    precedes_clock = match_pattern(first_row, r"\d\d?:\d\d.*")[1:]
    if not precedes_clock.any():
        return frame
    index = int(precedes_clock.argmax())
    dates = frame.iloc[:, index]
    dates = dates.mask(dates == "") if dates.dtype == TEXT else dates
    is_omitted = dates.isna() & (frame.iloc[:, index + 1] != "")
    # If a date is ever repeated in the next row, a blank one is missing, and not omitted.
    if is_omitted.any() and not dates.eq(dates.shift()).any() and looks_like_dates(dates.dropna()):
        frame = frame.copy(deep=False)
        frame.isetitem(index, frame.iloc[:, index].mask(is_omitted, dates.ffill()))
    return frame
