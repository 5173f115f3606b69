"""File formats, as named by suffixes, and the limits on a table's size."""

from pathlib import Path

from jaximpute.errors import DataError
from jaximpute.tables.limits import MAX_CELLS

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_SHEET_ROWS = 1_048_576
MAX_SHEET_COLUMNS = 16_384

_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsb", ".xltx", ".xltm", ".ods", ".numbers"),
    *(".json", ".tar", ".tgz", ".7z", ".rar"),
)


def get_format_suffix(path: Path) -> str:
    """Return the suffix of `path` that names its format, in lower case.

    >>> get_format_suffix(Path("week.TSV.gz"))
    '.tsv'
    """
    is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def is_workbook(path: Path | None) -> bool:
    """Return whether `path` is given, and names an Excel workbook."""
    return path is not None and path.suffix.lower() in WORKBOOK_SUFFIXES


def check_suffix(path: Path, suffix: str | None = None) -> None:
    """Raise `DataError` unless the format of `path`, or that of its content, is supported."""
    suffix = suffix or get_format_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise DataError(
            f"{path}: {suffix} files are not supported. Use CSV, TSV, Excel (.xlsx) or Parquet."
        )
    if suffix != path.suffix.lower() and suffix in PARQUET_SUFFIXES + WORKBOOK_SUFFIXES:
        raise DataError(f"{path}: only text can be compressed. Use the {suffix} file itself.")


def check_cell_count(cell_count: int, name: object) -> None:
    """Raise `DataError` if the table `name` has too many cells, counted over all its columns."""
    if cell_count > MAX_CELLS:
        raise DataError(
            f"{name} has at least {cell_count:,} cells, beyond the limit of {MAX_CELLS:,}. Every "
            "column counts. Save it as a directory of Parquet files, which is filled part by part "
            "after pip install 'jaximpute[dask]'."
        )


def check_fits_sheet(row_count: int, column_count: int = 0) -> None:
    """Raise `DataError` if a sheet cannot hold a result. `row_count` includes the header."""
    dimensions = [(row_count, MAX_SHEET_ROWS, "rows"), (column_count, MAX_SHEET_COLUMNS, "columns")]
    for count, limit, unit in dimensions:
        if count > limit:
            raise DataError(
                f"The result would have {count:,} {unit}, but an Excel sheet holds {limit:,}. "
                "Write CSV or Parquet."
            )
