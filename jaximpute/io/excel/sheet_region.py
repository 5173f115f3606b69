"""Locating a workbook's table: its sheet, and then its rows and columns."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int, Shaped

from jaximpute.errors import DataError, OptionError
from jaximpute.io import formats
from jaximpute.io.column_types import NUMBER, get_pattern, is_time_pattern
from jaximpute.io.excel import formulas
from jaximpute.io.excel.package import Package
from jaximpute.io.excel.sheet import Area, DefinedTable, Sheet, read_sheet
from jaximpute.io.excel.values import format_value
from jaximpute.io.table_region import ReadOptions, Records, find_table_region
from jaximpute.messages import format_truncated_list
from jaximpute.tables.parse_options import normalize_name
from jaximpute.tables.thresholds import (
    MAJORITY,
    MAX_HEADING_LENGTH,
    MAX_SUMMARY_LENGTH,
    MIN_SERIES_LENGTH,
    SAMPLE_SIZE,
)


class SheetRegion(NamedTuple):
    """The location of a table, in the sheet's row and column numbers.

    Attributes:
      header_row: None if the columns have no names.
      descriptions: The rows of units or types under the header.
      defined_table: The Table that holds the cells, if any does.
    """

    header_row: int | None
    rows: Int[np.ndarray, "rows"]
    columns: Int[np.ndarray, "columns"]
    names: list[str]
    descriptions: list[list[str]]
    notes: list[str]
    defined_table: DefinedTable | None

    @property
    def area(self) -> Area:
        """The cells from the header to the last row."""
        top = self.header_row or self.rows[0]
        return Area(*map(int, (self.columns[0], top, self.columns[-1], self.rows[-1])))

    def get_slices(self, area: Area) -> tuple[slice, slice]:
        """Return the indices of the table's rows and columns that lie in `area`."""
        rows = np.searchsorted(self.rows, [area.top, area.bottom + 1])
        columns = np.searchsorted(self.columns, [area.left, area.right + 1])
        return slice(*rows), slice(*columns)


def build_grid(
    cells: pd.DataFrame, field: str, rows: np.ndarray, columns: np.ndarray, fill_value: object
) -> Shaped[np.ndarray, "rows columns"]:
    """Arrange one `field` of `cells` by the sorted `rows` and `columns`."""
    formats.check_cell_count(len(rows) * len(columns), "The sheet")
    cells = cells[cells.row.isin(rows) & cells.column.isin(columns)]
    grid = np.full((len(rows), len(columns)), fill_value, cells[field].to_numpy().dtype)
    grid[np.searchsorted(rows, cells.row), np.searchsorted(columns, cells.column)] = cells[field]
    return grid


def choose_sheet(package: Package, requested: str | None, path: Path) -> str:
    """Return the `requested` sheet, or else the only visible one that holds a table.

    Raises:
      DataError: If there is no such sheet, or several hold tables.
    """
    names = list(package.sheet_parts)
    if requested in names:
        return requested
    if requested is not None or not names:
        matches = [name for name in names if normalize_name(name) == normalize_name(requested)]
        if len(matches) != 1:
            listing = ", ".join(map(repr, names))
            raise DataError(f"{path} has no sheet {requested!r}. Its sheets are: {listing}.")
        return matches[0]
    candidates = package.visible_sheets or names
    if len(candidates) > 1:
        tops = {
            name: read_sheet(package, name, MAX_HEADING_LENGTH).used_cells for name in candidates
        }
        with_series = [
            name for name, cells in tops.items() if _find_series(cells[~cells.is_formula])
        ]
        candidates = with_series or [name for name in tops if len(tops[name])] or candidates[:1]
    if len(candidates) > 1:
        raise DataError(
            f"{path} has several sheets that may hold the table: "
            f"{', '.join(map(repr, candidates))}. Choose one with `sheet=`."
        )
    return candidates[0]


def find_sheet_region(
    sheet: Sheet, tables: list[DefinedTable], options: ReadOptions, source: str
) -> SheetRegion:
    """Find the table: the user's range, a defined Table, or a contiguous block of cells.

    Args:
      sheet: The sheet's content.
      tables: Its defined Tables.
      options: The user's description of the sheet.
      source: The sheet's name in messages.

    Raises:
      DataError: If there is no table, or its range is ambiguous.
    """
    cells = sheet.used_cells
    cells = cells[cells.row >= (options.header_line or 1)]
    area = _parse_range(options.range) if options.range is not None else None
    table = _choose_defined_table(tables, cells, area, source)
    if table and not area:
        area = table.area._replace(bottom=table.area.bottom - table.totals_row_count)
        if table.has_header and not options.header_line:
            options = options._replace(header_line=area.top)
    if area:
        cells = _select_area(cells, area)
    if cells.empty:
        raise DataError(f"{source} has no table in {area or 'it'}.")
    columns = np.unique(cells.column) if area else _find_columns(cells, source)
    cells = cells[cells.column.isin(columns)]
    totals = _find_total_rows(sheet, cells)
    cells = cells if area else _remove_stray_cells(cells)

    # One blank record stands for each run of blank rows.
    used_rows = np.unique(cells.row)
    rows = np.setdiff1d(np.union1d(used_rows, used_rows[:-1] + 1), totals)
    values = build_grid(cells, "value", rows, columns, None)
    texts = pa.array(list(map(format_value, values.ravel())), pa.large_string())
    fields = pa.LargeListArray.from_arrays(np.arange(len(rows) + 1) * len(columns), texts)
    region = find_table_region(Records(fields, rows, source, unit="row"), options)
    body = region.body[np.isin(rows[region.body], used_rows)]
    if not len(body):
        raise DataError(f"{source} has no rows under its header.")

    width = len(columns) if area else region.width
    notes = list(region.notes)
    if len(totals):
        notes.append(f"Kept row(s) {format_truncated_list(totals)} as totals, not readings.")
    result = SheetRegion(
        header_row=None if region.header is None else int(rows[region.header]),
        rows=rows[body],
        columns=columns[:width],
        names=region.names[:width],
        descriptions=list(region.descriptions.values()),
        notes=notes,
        defined_table=table,
    )
    observations = pd.DataFrame(values[body, :width])
    if not area:
        _check_last_rows(result, observations, source)
    if _has_key_column(observations):
        return result
    # Where no column identifies the rows, a blank row is a time step with only missing values.
    blank_rows = np.setdiff1d(
        np.arange(rows[region.body[0]], result.rows[-1]), [*used_rows, *totals]
    )
    return result._replace(rows=np.union1d(result.rows, blank_rows))


def _parse_range(text: str) -> Area:
    try:
        if ":" in text:
            return Area.parse(text.strip().upper())
    except ValueError:
        pass
    raise OptionError(f"`range={text!r}` is not a range of cells, such as A1:D400.")


def _select_area(cells: pd.DataFrame, area: Area) -> pd.DataFrame:
    return cells[
        cells.row.between(area.top, area.bottom) & cells.column.between(area.left, area.right)
    ]


def _choose_defined_table(
    tables: list[DefinedTable], cells: pd.DataFrame, area: Area | None, source: str
) -> DefinedTable | None:
    """Return the Table at `area`, or else the only one that is not a small part of the sheet."""
    if area:
        return next((table for table in tables if table.area == area), None)
    sizes = [len(_select_area(cells, table.area)) for table in tables]
    if sum(sizes) <= MAJORITY * len(cells):
        return None
    candidates = [table for table, size in zip(tables, sizes, strict=True) if size]
    if len(candidates) > 1:
        raise _build_range_error(
            source, "holds several Tables", [table.area for table in candidates]
        )
    return candidates[0]


def _find_series(cells: pd.DataFrame) -> dict[int, bool]:
    """Return the columns that hold a series of numbers or times, and whether each holds times."""
    top = cells.groupby("column").head(MAX_HEADING_LENGTH)
    patterns = top.value.map(format_value).map(get_pattern)
    time_counts = patterns.map(is_time_pattern).astype(bool).groupby(top.column).sum()
    counts = time_counts + ((patterns == NUMBER) | top.is_formula).groupby(top.column).sum()
    return (time_counts >= MIN_SERIES_LENGTH)[counts >= MIN_SERIES_LENGTH].to_dict()


def _find_columns(cells: pd.DataFrame, source: str) -> Int[np.ndarray, "columns"]:
    """Return the table's columns, among the blocks that empty columns separate."""
    # A title or a note is alone in its row, and may be in a column that the table does not use.
    is_in_fullest = cells.column == cells.column.mode()[0]
    cells = cells[cells.row.duplicated(keep=False) | is_in_fullest]
    columns = np.unique(cells.column)
    blocks = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    if len(blocks) == 1:
        return columns
    has_times = _find_series(cells)
    blocks_with_series = [block for block in blocks if has_times.keys() & set(block)]
    areas = []
    for block in blocks_with_series or [max(blocks, key=len)]:
        rows = cells.row[cells.column.isin(block)]
        areas.append(Area(block[0], rows.min(), block[-1], rows.max()))
    dated = [area for area in areas if any(map(has_times.get, range(area.left, area.right + 1)))]
    main = (dated or areas)[0]

    # A block that ends in the same row, above any labelled totals, is part of the table.
    keys = cells[cells.column == main.left]
    last_key_row = keys.row[keys.value.map(format_value).str.contains(r"\d")].max()
    joined = [area for area in areas if area.bottom in (last_key_row, main.bottom)]
    if len(dated) > 1 or (not dated and joined != areas):
        raise _build_range_error(source, "holds several blocks of cells", areas)
    return np.concatenate([np.arange(area.left, area.right + 1) for area in joined])


def _find_total_rows(sheet: Sheet, cells: pd.DataFrame) -> Int[np.ndarray, "totals"]:
    """Return the rows that total a column by a formula, and have no date and no typed number."""
    cells = cells[cells.row.isin(cells.row[cells.is_formula])]
    types = cells.value.map(type)
    is_number = types.isin([int, float])
    is_time = ~is_number & ~types.isin([str, type(None)])
    data_rows = cells.row[is_time | (is_number & ~cells.is_formula)]
    candidates = cells[cells.is_formula & ~cells.row.isin(data_rows)]
    addresses = zip(candidates.row, candidates.column, strict=True)
    rows = [
        row
        for row, column in addresses
        if formulas.is_column_total(sheet.formulas[row, column], column)
    ]
    return np.unique(np.array(rows, int))


def _remove_stray_cells(cells: pd.DataFrame) -> pd.DataFrame:
    """Remove the last blocks of rows if they are single cells, or have none in the first column."""
    blocks = (cells.row.diff() > 1).cumsum()
    is_stray = (blocks.map(blocks.value_counts()) == 1) & (cells.column.nunique() > 1)
    anchored = blocks[(cells.column == cells.column.min()) & ~is_stray]
    return cells[blocks <= max(anchored.max() if len(anchored) else 0, blocks.mode()[0])]


def _has_key_column(values: pd.DataFrame) -> bool:
    """Return whether a column identifies the rows: by labels, by times, or first, by counting."""
    patterns = values.head(SAMPLE_SIZE).map(format_value).map(get_pattern)
    is_key = (~patterns.isin(["", NUMBER])).mean().gt(MAJORITY) & patterns.ne(NUMBER).all()
    first = pd.to_numeric(values[0], errors="coerce")
    is_counter = first.is_monotonic_increasing and (first % 1 == 0).all()
    return values.shape[1] > 1 and (is_counter or is_key.any())


def _check_last_rows(region: SheetRegion, values: pd.DataFrame, source: str) -> None:
    """Raise `DataError` if the last rows may be statistics that were typed without a label."""
    breaks = np.flatnonzero(np.diff(region.rows) > 1) + 1
    is_detached = len(breaks) and len(values) - breaks[-1] <= MAX_SUMMARY_LENGTH
    if is_detached and values.shape[1] > 1 and not _has_key_column(values):
        row_count = breaks[-1]
    elif _ends_with_sums(values):
        row_count = len(values) - 1
    else:
        return
    areas = [region.area._replace(bottom=region.rows[row_count - 1]), region.area]
    raise _build_range_error(source, "ends in rows that may be totals", areas)


def _ends_with_sums(values: pd.DataFrame) -> bool:
    """Return whether the last row has only numbers, each the sum of a series above it."""
    last = pd.to_numeric(values.iloc[-1].dropna(), errors="coerce")
    if last.empty or last.isna().any() or len(values) <= MIN_SERIES_LENGTH:
        return False
    above = values.iloc[:-1][last.index].apply(pd.to_numeric, errors="coerce").fillna(0)
    return np.allclose(above.sum(), last) and above.ne(0).sum().min() >= MIN_SERIES_LENGTH


def _build_range_error(source: str, problem: str, areas: list[Area]) -> DataError:
    choices = " or ".join(f'`range="{area}"`' for area in areas)
    return DataError(f"{source} {problem}, so the table's range is ambiguous. Pass {choices}.")
