"""A workbook's table: read from one sheet, and written into a copy of the workbook."""

import copy
import dataclasses
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Shaped

from jaximpute.errors import DataError
from jaximpute.io import formats
from jaximpute.io.excel import formulas
from jaximpute.io.excel.package import Package, open_package
from jaximpute.io.excel.row_insertion import get_insertion_blocker
from jaximpute.io.excel.sheet import (
    ERROR_VALUE,
    Area,
    Sheet,
    format_address,
    read_defined_tables,
    read_sheet,
)
from jaximpute.io.excel.sheet_region import SheetRegion, build_grid, choose_sheet, find_sheet_region
from jaximpute.io.excel.table_writer import TableWriter
from jaximpute.io.excel.values import build_column
from jaximpute.io.table_file import TableFile
from jaximpute.io.table_region import ReadOptions
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing import numbers
from jaximpute.tables.parsing.text import TEXT
from jaximpute.tables.reshape.base import FilledTable

_CHUNK_BYTES = 2**22


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class WorkbookFile(TableFile):
    """A workbook. Its `frame` is indexed by the sheet's row numbers.

    Attributes:
      values: The Python value of each cell of the table.
    """

    package: Package
    sheet: Sheet
    region: SheetRegion
    values: Shaped[np.ndarray, "rows columns"]

    @classmethod
    def read(cls, path: Path, options: ReadOptions, parse_options: ParseOptions) -> Self:
        """Read the table of the sheet that `options` names, or of the only one that has a table."""
        package = open_package(path)
        name = choose_sheet(package, options.sheet, path)
        source = f"The sheet {name!r} of {path}"
        with package.archive.open(package.sheet_parts[name]) as file:
            chunks = iter(functools.partial(file.read, _CHUNK_BYTES), b"")
            formats.check_cell_count(sum(chunk.count(b"</c>") for chunk in chunks), source)
        sheet = read_sheet(package, name)
        region = find_sheet_region(sheet, read_defined_tables(package, name), options, source)
        values = build_grid(sheet.cells, "value", region.rows, region.columns, None)
        alternatives = (
            "`sheet=` and `range=` choose" if len(package.sheet_parts) > 1 else "`range=` chooses"
        )
        notes = [
            f"Read {region.area} of the sheet {name!r}; {alternatives} other cells.",
            *region.notes,
        ]

        read_only_mask = build_grid(
            sheet.used_cells, "is_formula", region.rows, region.columns, False
        )
        for area in sheet.arrays.values():
            read_only_mask[region.get_slices(area)] = True
        if read_only_mask.any():
            notes += _clear_invalid_formulas(
                package, sheet, region, values, read_only_mask, options
            )
        for area in sheet.merged_areas:
            read_only_mask[region.get_slices(area)] = True

        # Only the numbers that are stored as text have a decimal separator.
        index = pd.Index(region.rows, name="line")
        texts = (
            pd.Series([cell if isinstance(cell, str) else "" for cell in column], index, TEXT, name)
            for name, column in zip(region.names, values.T, strict=True)
            if str in map(type, column)
        )
        parse_options = numbers.infer_decimal_separator(parse_options, texts)
        frame = pd.concat(
            [build_column(column, parse_options.decimal or ".") for column in values.T], axis=1
        )
        return cls(
            frame=frame.set_axis(region.names, axis=1).set_axis(index),
            parse_options=parse_options,
            descriptions=region.descriptions,
            notes=notes,
            read_only_mask=read_only_mask,
            package=package,
            sheet=sheet,
            region=region,
            values=values,
        )

    def has_format(self, suffix: str) -> bool:
        return suffix in formats.WORKBOOK_SUFFIXES

    def check_fits_workbook(self, row_count: int, path: Path) -> None:
        has_macros = self.package.get_related_parts(self.package.main_part, "vbaProject")
        if has_macros and path.suffix.lower() == ".xlsx":
            raise DataError(f"The workbook has macros, which {path.name} cannot hold. Use .xlsm.")
        added_count = row_count - len(self.frame)
        if not added_count:
            return
        formats.check_fits_sheet(self.sheet.cells.row.max() + added_count)
        body = self.region.area._replace(top=self.region.rows[0])
        blocker = get_insertion_blocker(self.package, self.sheet, body)
        if blocker:
            raise DataError(
                f"{added_count:,} row(s) cannot be added to the sheet {self.sheet.name!r}, because "
                f"{blocker}. Write CSV or Parquet, or pass `add_rows=False` and no `draws=`."
            )

    def write_copy(self, table: FilledTable, path: Path, filled_columns: Sequence[str]) -> None:
        self.check_fits_workbook(len(table.frame), path)
        package = copy.copy(self.package)
        package.edits = {}
        writer = TableWriter(package, self.sheet, self.region, table.source)
        for index, (name, column) in enumerate(table.frame.iloc[:, : self.frame.shape[1]].items()):
            is_changed = _find_changes(column, self.frame.iloc[table.source, index]) | (
                table.source < 0
            )
            if is_changed.any():
                cells = self._restore_types(column[is_changed], index, name in filled_columns)
                writer.update_column(index, is_changed, cells)
        writer.append_columns(table.frame.iloc[:, self.frame.shape[1] :])
        writer.save(path)

    def _restore_types(self, cells: pd.Series, index: int, is_filled: bool) -> pd.Series:
        """Give the new `cells` of a column that was read as text the type of its other cells."""
        if cells.dtype != TEXT:
            return cells
        values = [value for value in self.values[:, index] if value not in (None, ERROR_VALUE)]
        type_names = [type(value).__name__.replace("int", "float") for value in values]
        type_name = statistics.mode(type_names or ["str"])
        has_leading_zeros = self.frame.iloc[:, index].str.fullmatch(r"0\d+").any()
        if type_name in ("datetime", "date"):
            typed = pd.to_datetime(cells, format="ISO8601", errors="coerce")
        elif type_name in ("timedelta", "time"):
            typed = pd.to_timedelta(cells.astype(object), errors="coerce")
        elif type_name == "bool":
            typed = cells.map({"True": True, "False": False})
        elif type_name == "float" or (is_filled and not has_leading_zeros):
            options = ParseOptions(decimal=self.parse_options.decimal)
            typed = pd.Series(numbers.parse_numbers(cells, options)[0], cells.index)
        else:
            return cells
        return pd.Series(
            np.where(typed.isna(), cells.astype(object), typed.astype(object)), dtype=object
        )


def _clear_invalid_formulas(
    package: Package,
    sheet: Sheet,
    region: SheetRegion,
    values: Shaped[np.ndarray, "rows columns"],
    is_formula: Bool[np.ndarray, "rows columns"],
    options: ReadOptions,
) -> list[str]:
    """Clear the cached `values` that are not observations, and return notes about them."""
    # Some programs cache 0 for every formula, and leave the calculation to Excel.
    settings = package.find_elements(package.main_part, "calcPr")
    recalculates = any(
        element.getAttribute("fullCalcOnLoad") in ("1", "true") for element in settings
    )
    if recalculates and not sheet.used_cells.value[sheet.used_cells.is_formula].dropna().any():
        values[is_formula] = None
    has_no_value = is_formula & (pd.isna(values) | (values == ERROR_VALUE))

    reads_gap = np.zeros_like(is_formula)
    missing_tokens = numbers.get_missing_tokens(options.missing)
    for row, column in formulas.find_formulas_of_gaps(package, sheet, missing_tokens):
        reads_gap[region.get_slices(Area(column, row, column, row))] = True
    reads_gap[reads_gap] = [type(value) in (int, float) for value in values[reads_gap]]
    values[reads_gap] = None

    notes = []
    for mask, cause in [(has_no_value, "have no value, or an error"), (reads_gap, "read a gap")]:
        if mask.any():
            row, column = np.argwhere(mask)[0]
            example = format_address(region.rows[row], int(region.columns[column]))
            notes.append(
                f"{mask.sum():,} formula(s), such as {example}, {cause}. They are kept, and are "
                "neither filled nor learnt from. Excel recalculates them when it opens the result."
            )
    return notes


def _find_changes(new: pd.Series, old: pd.Series) -> Bool[np.ndarray, "rows"]:
    old = old.set_axis(new.index)
    return ~((new == old).fillna(False).to_numpy(bool) | (new.isna() & old.isna()).to_numpy())
