"""Writing a filled table over the one that was read from a sheet."""

from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from jaximpute.io import formats
from jaximpute.io.excel.cached_values import invalidate_cached_values
from jaximpute.io.excel.package import Package, find_elements
from jaximpute.io.excel.row_insertion import RowInsertion
from jaximpute.io.excel.sheet import Address, Area, Sheet
from jaximpute.io.excel.sheet_editor import SheetEditor
from jaximpute.io.excel.sheet_region import SheetRegion, build_grid
from jaximpute.io.excel.styles import Styles
from jaximpute.io.excel.values import serialize_column, serialize_value


class TableWriter:
    """Edits the table in `region`, beginning with the insertion of its new rows.

    Args:
      package: The workbook, which receives the edits.
      sheet: The sheet as it was read.
      region: The location of the table.
      source: For each row of the new table, its index in the old one, or -1.
    """

    def __init__(
        self, package: Package, sheet: Sheet, region: SheetRegion, source: Int[np.ndarray, "rows"]
    ) -> None:
        self._package = package
        self._sheet = sheet
        self._region = region
        self._source = source
        self._styles = Styles(package)
        self._editor = SheetEditor(package, sheet.name)
        self._changed_cells: list[Address] = []
        self._old_styles = build_grid(sheet.cells, "style", region.rows, region.columns, 0)

        # A row stays in place when it first occurs. An added or repeated one follows the previous.
        latest = np.maximum.accumulate(source)
        is_new = source <= np.append(-1, latest[:-1])
        preceding_rows = np.append(region.rows, region.rows[0] - 1)[latest]
        self._rows = preceding_rows + is_new.cumsum()
        if is_new.any():
            insertion = RowInsertion(
                sheet.name, preceding_rows[is_new].tolist(), region.area.bottom
            )
            self._insert_rows(insertion, is_new & (source >= 0))

    def update_column(
        self, index: int, is_changed: Bool[np.ndarray, "rows"], cells: pd.Series
    ) -> None:
        """Write the changed `cells` of a column, in its number format and their own colours."""
        column = int(self._region.columns[index])
        used = self._sheet.used_cells
        used = used[(used.column == column) & used.row.isin(self._region.rows)]
        is_text = used.value.map(type).eq(str)
        template = int(np.bincount(used["style"][is_text.all() | ~is_text], minlength=1).argmax())
        old_styles = np.append(self._old_styles[:, index], 0)[self._source[is_changed]]
        styles = [self._styles.derive_style(style, template) for style in old_styles.tolist()]
        self._set_cells(self._rows[is_changed], column, styles, cells)

    def append_columns(self, frame: pd.DataFrame) -> None:
        """Write the columns of `frame` after the last cell in the table's rows."""
        if not frame.shape[1]:
            return
        area = self._region.area
        cells = self._sheet.used_cells
        spans = [*self._sheet.merged_areas, *self._sheet.arrays.values()]
        occupied = [*cells.column[cells.row.between(area.top, area.bottom)].unique()]
        occupied += [
            span.right for span in spans if span.top <= area.bottom and span.bottom >= area.top
        ]
        first_column = int(max(area.right, *occupied)) + 1
        formats.check_fits_sheet(0, first_column + frame.shape[1] - 1)
        header_style = cells["style"][(cells.row == area.top) & (cells.column == area.right)].sum()
        for column, (name, values) in enumerate(frame.items(), first_column):
            self._set_cells(self._rows, column, [0] * len(values), values)
            if self._region.header_row:
                xml = serialize_value(name, self._package.epoch)
                self._editor.set_cell(area.top, column, header_style, xml)
        table = self._region.defined_table
        if table and first_column == table.area.right + 1:
            self._extend_defined_table(table.part, list(frame.columns))

    def save(self, path: Path) -> None:
        """Write the edited workbook to `path`."""
        right = max([self._sheet.cells.column.max(), *(cell[1] for cell in self._changed_cells)])
        if right > self._sheet.cells.column.max() or len(self._rows) > len(self._region.rows):
            with self._editor.edit_outline() as document:
                for element in find_elements(document, "dimension"):
                    element.setAttribute("ref", str(Area(1, 1, right, max(self._editor.rows))))
        self._editor.save()
        self._styles.save()
        invalidate_cached_values(self._package, self._sheet, self._changed_cells)
        self._package.save(path)

    def _insert_rows(self, insertion: RowInsertion, is_repeated: Bool[np.ndarray, "rows"]) -> None:
        self._editor.move_rows(insertion.get_new_number)
        with self._editor.edit_outline() as document:
            insertion.update_references(document, is_local=True)
        insertion.update_related_parts(self._package)
        columns = set(self._region.columns.tolist())
        originals = self._region.rows[self._source[is_repeated]].tolist()
        for number, original in zip(self._rows[is_repeated].tolist(), originals, strict=True):
            row = self._editor.get_row(insertion.get_new_number(original))
            cells = {column: xml for column, xml in row.cells.items() if column in columns}
            self._editor.rows[number] = row._replace(cells=cells)

    def _set_cells(
        self, rows: Int[np.ndarray, "cells"], column: int, styles: list[int], cells: pd.Series
    ) -> None:
        contents = serialize_column(cells, self._package.epoch)
        for row, style, content in zip(rows.tolist(), styles, contents, strict=True):
            self._editor.set_cell(row, column, style, content)
            self._changed_cells.append((row, column))

    def _extend_defined_table(self, part: str, names: list[str]) -> None:
        """Add the columns `names` to the Table in `part`, and to its filter."""
        with self._package.edit_part(part) as document:
            for element in find_elements(document, "table") + find_elements(document, "autoFilter"):
                area = Area.parse(element.getAttribute("ref"))
                element.setAttribute("ref", str(area._replace(right=area.right + len(names))))
            parent = find_elements(document, "tableColumns")[0]
            ids = [
                int(column.getAttribute("id")) for column in find_elements(parent, "tableColumn")
            ]
            parent.setAttribute("count", str(len(ids) + len(names)))
            for column_id, name in enumerate(names, max(ids) + 1):
                element = document.createElementNS(
                    parent.namespaceURI, parent.tagName.removesuffix("s")
                )
                element.setAttribute("id", str(column_id))
                element.setAttribute("name", name)
                parent.appendChild(element)
