"""Reading a worksheet's XML.

openpyxl gives a cell's formula or its cached value, but not both, and is several times slower.
"""

import contextlib
import dataclasses
import functools
from typing import NamedTuple, Self
from xml.etree import ElementTree

import pandas as pd
from openpyxl.formula.tokenizer import TokenizerError
from openpyxl.formula.translate import Translator, TranslatorError
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.datetime import from_excel, from_ISO8601
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHEET_MAIN_NS

from jaximpute.io import formats
from jaximpute.io.excel.package import Package, report_damage
from jaximpute.io.excel.styles import Styles
from jaximpute.tables.thresholds import MAX_DURATION_DAYS

# A row and a column, counted from 1.
type Address = tuple[int, int]
# An address, a style and a value.
type _Cell = tuple[int, int, int, object]

# Stands for a formula whose text is unavailable, such as that of a what-if table.
UNKNOWN_FORMULA = "="
# Stands for every error value.
ERROR_VALUE = "#N/A"

_MAX_DATE_SERIAL = 2_958_465  # 9999-12-31
_ROW_TAG, _CELL_TAG, _VALUE_TAG, _FORMULA_TAG, _MERGE_TAG = (
    f"{{{SHEET_MAIN_NS}}}{name}" for name in ("row", "c", "v", "f", "mergeCell")
)


class Area(NamedTuple):
    """A rectangle of cells, counted from 1, with both ends included."""

    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def parse(cls, reference: str) -> Self:
        """Parse a reference such as ``B2``, ``$B$2:C9``, ``B:C`` or ``2:9``."""
        left, top, right, bottom = range_boundaries(reference)
        left, right = sorted([left or 1, right or formats.MAX_SHEET_COLUMNS])
        top, bottom = sorted([top or 1, bottom or formats.MAX_SHEET_ROWS])
        return cls(left, top, right, bottom)

    def __str__(self) -> str:
        return f"{format_address(self.top, self.left)}:{format_address(self.bottom, self.right)}"


class DefinedTable(NamedTuple):
    """What Excel calls a Table. Its `name` and its `headers` are in lower case."""

    part: str
    sheet: str
    name: str
    area: Area
    headers: list[str]
    has_header: bool
    totals_row_count: int


@dataclasses.dataclass(eq=False)
class Sheet:
    """The content of a worksheet.

    Attributes:
      cells: The `row`, `column`, `style` and `value` of each listed cell. A blank one has None.
      arrays: The area that each array formula fills, by the address of its first cell.
    """

    name: str
    cells: pd.DataFrame = dataclasses.field(init=False)
    formulas: dict[Address, str] = dataclasses.field(default_factory=dict)
    arrays: dict[Address, Area] = dataclasses.field(default_factory=dict)
    merged_areas: list[Area] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def used_cells(self) -> pd.DataFrame:
        """The cells that have a value or a formula, with the column `is_formula`."""
        addresses = pd.MultiIndex.from_frame(self.cells[["row", "column"]])
        cells = self.cells.assign(is_formula=addresses.isin(list(self.formulas)))
        return cells[cells.value.notna() | cells.is_formula]


def format_address(row: int, column: int) -> str:
    """Return a cell's name, such as ``B7``."""
    return f"{get_column_letter(column)}{row}"


def read_sheet(package: Package, name: str, max_row: int | None = None) -> Sheet:
    """Read the worksheet `name`, or its rows up to `max_row`.

    Raises:
      DataError: If it is damaged.
    """
    sheet = Sheet(name)
    styles = Styles(package)
    translators: dict[str | None, Translator] = {}
    cells = []
    row = 0
    with (
        report_damage(f"The sheet {name!r}"),
        package.archive.open(package.sheet_parts[name]) as file,
    ):
        for _, element in ElementTree.iterparse(file):
            if element.tag == _MERGE_TAG:
                sheet.merged_areas.append(Area.parse(element.attrib["ref"]))
            if element.tag != _ROW_TAG:
                continue
            # A row or a cell without an address follows the previous one.
            row = int(element.get("r", row + 1))
            column = 0
            for cell in element.findall(_CELL_TAG):
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                style = int(cell.get("s") or 0)
                cells.append((row, column, style, _parse_value(cell, style, package, styles)))
                formula = cell.find(_FORMULA_TAG)
                if formula is not None:
                    _add_formula(sheet, (row, column), formula, translators)
            element.clear()
            if max_row and row >= max_row:
                break
    cells = _repeat_merged_values(cells, sheet.merged_areas)
    frame = pd.DataFrame(cells, columns=["row", "column", "style", "value"], dtype=object)
    sheet.cells = frame.astype({"row": int, "column": int, "style": int})
    return sheet


def read_defined_tables(package: Package, sheet_name: str) -> list[DefinedTable]:
    """Return the Tables on the sheet `sheet_name`."""
    tables = []
    for part in package.get_related_parts(package.sheet_parts[sheet_name], "table"):
        with report_damage(f"A Table of the sheet {sheet_name!r}"):
            root = ElementTree.fromstring(package.read_part(part))
            columns = root.findall(".//{*}tableColumn")
            table = DefinedTable(
                part=part,
                sheet=sheet_name,
                name=root.attrib["displayName"].lower(),
                area=Area.parse(root.attrib["ref"]),
                headers=[unescape(column.attrib["name"]).lower() for column in columns],
                has_header=root.get("headerRowCount") != "0",
                totals_row_count=int(root.get("totalsRowCount", 0)),
            )
        tables.append(table)
    return tables


def _repeat_merged_values(cells: list[_Cell], merged_areas: list[Area]) -> list[_Cell]:
    """Repeat the value of each merged cell, such as a station's name, in the rows that it spans."""
    if all(area.top == area.bottom for area in merged_areas):
        return cells
    cells_by_address = {cell[:2]: cell for cell in cells}
    for left, top, _, bottom in merged_areas:
        first = cells_by_address.get((top, left), (top, left, 0, None))
        for row in range(top + 1, min(bottom, cells[-1][0]) + 1):
            cells_by_address[row, left] = (row, *first[1:])
    return [cells_by_address[address] for address in sorted(cells_by_address)]


def _parse_value(cell: ElementTree.Element, style: int, package: Package, styles: Styles) -> object:
    """Return the value of `cell` as a Python number, text, date or duration, or None."""
    cell_type = cell.get("t", "n")
    text = cell.findtext(_VALUE_TAG)
    if cell_type == "n" and text:
        number = int(text) if text.lstrip("-").isdecimal() else float(text)
        # Only its style distinguishes a date from any other number.
        if style not in styles.date_styles or not 0 <= number <= _MAX_DATE_SERIAL:
            return number
        is_duration = number < (MAX_DURATION_DAYS if style in styles.clock_styles else 1)
        return from_excel(number, package.epoch, timedelta=is_duration)
    if cell_type == "inlineStr":
        # Text in `rPh` is a pronunciation guide, and is not part of the value.
        runs = cell.findall("{*}is/{*}t") + cell.findall("{*}is/{*}r/{*}t")
        text = "".join(run.text or "" for run in runs)
    elif cell_type == "s" and text:
        text = package.shared_strings[int(text)]
    if not text or text.isspace():
        return None
    if cell_type == "b":
        return text in ("1", "true")
    if cell_type == "d":
        return from_ISO8601(text)
    return ERROR_VALUE if cell_type == "e" else unescape(text)


def _add_formula(
    sheet: Sheet,
    address: Address,
    element: ElementTree.Element,
    translators: dict[str | None, Translator],
) -> None:
    """Record a formula. A shared one has its text only in the first cell of its group."""
    formula = sheet.formulas[address] = f"={element.text or ''}"
    group = element.get("si")
    if element.get("t") in ("array", "dataTable"):
        sheet.arrays[address] = Area.parse(element.attrib["ref"])
    with contextlib.suppress(TokenizerError, TranslatorError):
        if group and formula != UNKNOWN_FORMULA:
            translators[group] = Translator(formula, format_address(*address))
        elif group in translators:
            sheet.formulas[address] = translators[group].translate_formula(format_address(*address))
