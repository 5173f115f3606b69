"""Editing a worksheet's XML. The rows that are not edited keep their bytes.

openpyxl's `save` would drop shapes, and the cached value of every formula.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple
from xml.dom import minidom

from openpyxl.utils import column_index_from_string, get_column_letter

from jaximpute.io.excel.package import Package

_PREFIX = r"([\w.-]+:|)"
_SHEET_DATA = re.compile(rf"<{_PREFIX}sheetData\s*(?:/>|>(.*)</\1sheetData\s*>)", re.DOTALL)
_ROW = re.compile(rf"<{_PREFIX}row\b([^>]*?)(?:/>|>(.*?)</\1row\s*>)", re.DOTALL)
_CELL = re.compile(rf"<{_PREFIX}c\b([^>]*?)(/>|>.*?</\1c\s*>)", re.DOTALL)
_ADDRESS = re.compile(r"""\sr\s*=\s*["']([A-Z]*)(\d+)["']""")
_SPANS = re.compile(r"""\sspans\s*=\s*["'][^"']*["']""")
_ROWS_PLACEHOLDER = "<!--rows-->"


class RowElement(NamedTuple):
    """A parsed row, without any address, so that it can be moved.

    Attributes:
      cells: By column, each cell's XML after ``<c``.
    """

    attributes: str
    cells: dict[int, str]


class SheetEditor:
    """The XML of the worksheet `name`, of which a row is parsed only if it is edited."""

    def __init__(self, package: Package, name: str) -> None:
        self._package = package
        self._part = package.sheet_parts[name]
        head, self._prefix, rows, tail = _SHEET_DATA.split(package.read_part(self._part).decode())
        tag = f"{self._prefix}sheetData"
        self._outline = f"{head}<{tag}>{_ROWS_PLACEHOLDER}</{tag}>{tail}"
        self.rows: dict[int, RowElement | str] = {}
        number = 0
        for match in _ROW.finditer(rows or ""):
            address = _ADDRESS.search(match[2])
            number = int(address[2]) if address else number + 1
            self.rows[number] = match[0]

    def get_row(self, number: int) -> RowElement:
        """Return the row `number` for editing. It is created if it does not exist."""
        row = self.rows.setdefault(number, RowElement("", {}))
        if isinstance(row, RowElement):
            return row
        _, attributes, content = _ROW.findall(row)[0]
        # `spans` is a hint, which may no longer be true.
        element = self.rows[number] = RowElement(_SPANS.sub("", _ADDRESS.sub("", attributes)), {})
        column = 0
        for _, cell_attributes, remainder in _CELL.findall(content):
            address = _ADDRESS.search(cell_attributes)
            column = column_index_from_string(address[1]) if address else column + 1
            element.cells[column] = _ADDRESS.sub("", cell_attributes) + remainder
        return element

    def set_cell(self, row: int, column: int, style: int, content: str) -> None:
        """Replace a cell. Its `content` is from `values.serialize_column`."""
        if self._prefix:
            content = re.sub("</?", rf"\g<0>{self._prefix}", content)
        self.get_row(row).cells[column] = f' s="{style}"{content or "/>"}'

    def move_rows(self, get_new_number: Callable[[int], int]) -> None:
        """Renumber the rows."""
        moves = {number: get_new_number(number) for number in self.rows}
        self.rows = {
            new: self.rows[old] if new == old else self.get_row(old) for old, new in moves.items()
        }

    @contextlib.contextmanager
    def edit_outline(self) -> Iterator[minidom.Document]:
        """Edit the elements before and after the rows."""
        document = minidom.parseString(self._outline)
        yield document
        self._outline = document.toxml("UTF-8", standalone=True).decode()

    def save(self) -> None:
        """Add the sheet to the package's edits."""
        rows = "".join(map(self._serialize_row, sorted(self.rows)))
        self._package.edits[self._part] = self._outline.replace(_ROWS_PLACEHOLDER, rows).encode()

    def _serialize_row(self, number: int) -> str:
        row = self.rows[number]
        if isinstance(row, str):
            return row
        cells = "".join(
            f'<{self._prefix}c r="{get_column_letter(column)}{number}"{xml}'
            for column, xml in sorted(row.cells.items())
        )
        return f'<{self._prefix}row r="{number}"{row.attributes}>{cells}</{self._prefix}row>'
