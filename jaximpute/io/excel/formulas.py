"""The references in formulas, and the formulas that total a column or read a missing cell."""

import collections
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from jaximpute.io import formats
from jaximpute.io.excel.package import Package
from jaximpute.io.excel.sheet import (
    Address,
    Area,
    DefinedTable,
    Sheet,
    read_defined_tables,
    read_sheet,
)

# The name of a sheet in lower case, and an address on it.
type _SheetAddress = tuple[str, Address]

_CELL = r"\$?[a-z]{1,3}\$?\d+"
_COLUMN = r"\$?[a-z]{1,3}"
_ROW = r"\$?\d+"
# Between square brackets, an apostrophe escapes the next character.
_HEADER = r"(?:'.|[^]['])*"
TERM = re.compile(
    rf"""
    "[^"]*"
    | (?: (?P<sheet> '(?:[^']|'')*' | (?:\[\d+\])?[\w.]* ) ! )?
      (?: (?P<cells> {_CELL}(?::{_CELL})? | {_COLUMN}:{_COLUMN} | {_ROW}:{_ROW} )
          (?![\w.(!\[])  # LOG10( is a function.
        | (?P<name> [\w.\\?]+ | [:\[] ) (?P<selection> \[ (?:'.|[^]['] | \[{_HEADER}\])* \] )? )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# These functions skip a blank cell, where arithmetic and SUM take it for 0.
_SKIPS_BLANKS = re.compile(
    r"\b(?:AVERAGE|MEDIAN|MIN|MAX|COUNT\w*|(?:STDEV|VAR)[\w.]*)\([^-+*/^()]*\)"
)
_TABLE_TOTAL = re.compile(r"SUBTOTAL\(\d+,[^,\[]*\[")


class Term(NamedTuple):
    """A range or a name in a formula, in lower case. An absent component is empty.

    Attributes:
      cells: Such as ``$b2``, ``b2:c9`` or ``b:b``.
      name: That of a function, a Table or a defined name. A number counts as one.
      selection: What follows a Table's name, such as ``[[#this row],[level]]``.
    """

    sheet: str
    cells: str
    name: str
    selection: str

    def resolve(
        self, sheet: str, origin: Area | None, tables: dict[str, DefinedTable]
    ) -> tuple[str, Area] | None:
        """Return the sheet, in lower case, and the area that this term reads from `origin`."""
        if self.cells:
            return self.sheet or sheet.lower(), Area.parse(self.cells)
        if self.name not in tables:
            return None
        table = tables[self.name]
        area = table.area
        selected = re.findall(rf"\[(?!#)({_HEADER})\]", self.selection)
        headers = [re.sub("'(.)", r"\1", header) for header in selected]
        if headers and set(headers) <= set(table.headers):
            columns = [area.left + table.headers.index(header) for header in headers]
            area = area._replace(left=min(columns), right=max(columns))
        if origin and "#this row" in self.selection:
            area = area._replace(top=origin.top, bottom=origin.bottom)
        return table.sheet.lower(), area


def parse_terms(formula: str) -> Iterator[Term]:
    """Yield the ranges and names in `formula`, apart from any in its string literals.

    >>> [term.cells for term in parse_terms('=LOG10($B2)+Other!C2:C9&"E5"') if term.cells]
    ['$b2', 'c2:c9']
    """
    for sheet, cells, name, selection in TERM.findall(formula.lower()):
        if cells or name:
            yield Term(normalize_sheet_name(sheet), cells, name, selection)


def normalize_sheet_name(reference: str) -> str:
    """Return the sheet name in a formula's `reference`, unquoted and in lower case."""
    return reference.lower().strip("'").replace("''", "'")


def read_all_tables(package: Package) -> dict[str, DefinedTable]:
    """Return the workbook's Tables, by name."""
    return {
        table.name: table
        for sheet_name in package.sheet_parts
        for table in read_defined_tables(package, sheet_name)
    }


def is_column_total(formula: str, column: int) -> bool:
    """Return whether `formula` aggregates several cells of its own `column`."""
    areas = (
        Area.parse(term.cells) for term in parse_terms(formula) if term.cells and not term.sheet
    )
    return _TABLE_TOTAL.search(formula) is not None or any(
        area.left == area.right == column and area.top < area.bottom < formats.MAX_SHEET_ROWS
        for area in areas
    )


def find_formulas_of_gaps(
    package: Package, sheet: Sheet, missing_tokens: Collection[str]
) -> set[Address]:
    """Return the formulas of `sheet` whose cached value depends on a missing cell, on any sheet.

    Excel takes a blank for 0, so beside a blank B7 the value of ``=B7*1.8+32`` is 32. A missing
    cell is a blank or a token in a column that has numbers. A range of several rows does not
    count, and nor does a fixed row, which holds a parameter.
    """
    sheets = {sheet.name.lower(): sheet}
    readers = _trace_precedents(package, sheets)
    pending: list[_SheetAddress] = []
    for name, other in sheets.items():
        cells = other.cells.dropna()
        cells = cells[~cells.value.astype(str).str.strip().str.lower().isin(missing_tokens)]
        observed = set(zip(cells.row, cells.column, strict=True))
        numeric_columns = set(cells.column[cells.value.map(type).isin([int, float])])
        pending += [
            (name, address)
            for sheet_name, address in readers
            if sheet_name == name and address[1] in numeric_columns and address not in observed
        ]
    affected = set()
    while pending:
        new_readers = readers.pop(pending.pop(), [])
        affected.update(new_readers)
        pending += new_readers
    return {address for name, address in affected if name == sheet.name.lower()}


def _trace_precedents(
    package: Package, sheets: dict[str, Sheet]
) -> dict[_SheetAddress, list[_SheetAddress]]:
    """Return the readers of each cell that the formulas of `sheets` use, directly or indirectly.

    The other sheets that they refer to are read, and added to `sheets`.
    """
    tables = read_all_tables(package)
    sheet_names = {name.lower(): name for name in package.sheet_parts}
    readers = collections.defaultdict(list)
    pending = [(name, address) for name, sheet in sheets.items() for address in sheet.formulas]
    visited = set(pending)
    while pending:
        name, (row, column) = pending.pop()
        formula = _SKIPS_BLANKS.sub("", sheets[name].formulas.get((row, column), ""))
        for term in parse_terms(formula):
            reference = term.resolve(name, Area(column, row, column, row), tables)
            if not reference or re.search(r"\$\d", term.cells):
                continue
            target, area = reference
            is_in_one_row = area.top == area.bottom and area.right < formats.MAX_SHEET_COLUMNS
            if target not in sheet_names or not is_in_one_row:
                continue
            if target not in sheets:
                sheets[target] = read_sheet(package, sheet_names[target])
            cells = {(target, (area.top, index)) for index in range(area.left, area.right + 1)}
            for cell in cells:
                readers[cell].append((name, (row, column)))
            pending += cells - visited
            visited |= cells
    return readers
