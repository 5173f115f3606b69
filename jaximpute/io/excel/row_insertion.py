"""Inserting rows into a sheet: the references that move with them, and those that cannot."""

import bisect
import re
from typing import NamedTuple
from xml.dom import minidom
from xml.sax.saxutils import escape

from jaximpute.io import formats
from jaximpute.io.excel import formulas
from jaximpute.io.excel.package import Package, find_elements
from jaximpute.io.excel.sheet import Area, Sheet, format_address

_REFERENCE_ATTRIBUTES = ("ref", "sqref", "location")
_REFERENCE_ELEMENTS = ("definedName", "formula", "formula1", "formula2", "f", "sqref")
# By a substring of its path, the parts whose references to the sheet are not updated.
_REFERRING_PARTS = {
    "chart": "a chart",
    "pivotCache": "a pivot table",
    "worksheets": "another sheet",
}


class RowInsertion(NamedTuple):
    """New rows on the sheet `sheet_name`.

    Attributes:
      preceding_rows: For each new row, the old row that it follows, in ascending order.
      last_row: The table's last old row. A range that ends there includes the rows added after it.
    """

    sheet_name: str
    preceding_rows: list[int]
    last_row: int

    def get_new_number(self, row: int) -> int:
        """Return the number of the old `row` after the insertion."""
        return min(row + bisect.bisect_left(self.preceding_rows, row), formats.MAX_SHEET_ROWS)

    def update_related_parts(self, package: Package) -> None:
        """Move the defined names, and the sheet's Tables and pictures."""
        with package.edit_part(package.main_part) as document:
            self.update_references(document, is_local=False)
        for relationship in ("table", "drawing"):
            for part in package.get_related_parts(
                package.sheet_parts[self.sheet_name], relationship
            ):
                with package.edit_part(part) as document:
                    self.update_references(document, is_local=True)

    def update_references(self, document: minidom.Document, is_local: bool) -> None:
        """Move the merged cells, filters, rules, links, names and anchors in `document`.

        Args:
          document: A part of the workbook, without any sheet's rows.
          is_local: Whether a range that names no sheet is on this one.
        """
        for element in find_elements(document, "*"):
            for name in filter(element.hasAttribute, _REFERENCE_ATTRIBUTES):
                element.setAttribute(name, self._move_ranges(element.getAttribute(name), is_local))
            text = element.firstChild
            if isinstance(text, minidom.Text) and element.localName in _REFERENCE_ELEMENTS:
                text.data = self._move_ranges(text.data, is_local)
            elif isinstance(text, minidom.Text) and element.localName == "row":
                text.data = str(
                    self.get_new_number(int(text.data) + 1) - 1
                )  # Anchors count from 0.

    def _move_ranges(self, formula: str, is_local: bool) -> str:
        def move_range(match: re.Match[str]) -> str:
            sheet = formulas.normalize_sheet_name(match["sheet"] or "")
            is_on_sheet = sheet == self.sheet_name.lower() if sheet else is_local
            if not match["cells"] or not is_on_sheet:
                return match[0]
            # The odd pieces are row numbers: none for whole columns, and two for a range.
            pieces = re.split(r"(\d+)", match["cells"])
            rows = list(map(int, pieces[1::2]))
            pieces[1::2] = [str(self.get_new_number(row)) for row in rows]
            if rows[1:] == [self.last_row]:
                pieces[3] = str(self.get_new_number(self.last_row + 1) - 1)
            return match[0].removesuffix(match["cells"]) + "".join(pieces)

        return formulas.TERM.sub(move_range, formula)


def get_insertion_blocker(package: Package, sheet: Sheet, area: Area) -> str | None:
    """Return why rows cannot be inserted into the table in `area`, or None if they can."""
    part = package.sheet_parts[sheet.name]
    if sheet.formulas:
        return f"it has formulas, as in {format_address(*next(iter(sheet.formulas)))}"
    if package.get_related_parts(part, "comments"):
        return "its cells have comments"
    for merged in sheet.merged_areas:
        if merged.top <= area.bottom and merged.bottom >= area.top and merged.left <= area.right:
            return f"the table has merged cells, as in {merged}"
    name = escape(sheet.name)
    references = [f'sheet="{name}"', f"{name}!", "'" + name.replace("'", "''") + "'!"]
    pattern = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, references))})".encode())
    for other in package.archive.namelist():
        kinds = [kind for substring, kind in _REFERRING_PARTS.items() if substring in other]
        if (
            kinds
            and other != part
            and pattern.search(package.read_part(other).replace(b"&apos;", b"'"))
        ):
            return f"{kinds[0]} refers to its cells"
    return None
