"""Invalidating the cached values that a fill has made obsolete.

Excel can be told to recalculate everything. Other programs trust a cached value, and LibreOffice
calculates only the formulas that have none.
"""

import collections
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from jaximpute.io.excel import formulas
from jaximpute.io.excel.package import Package, find_elements
from jaximpute.io.excel.sheet import UNKNOWN_FORMULA, Address, Area, Sheet, read_sheet
from jaximpute.io.excel.sheet_editor import SheetEditor

_FORMULA_TAG = re.compile(rb"[<:]f[\s>/]")
_TYPE_ATTRIBUTE = re.compile(r"""^([^>]*?)\st\s*=\s*["']\w*["']""")
_VALUE_ELEMENT = re.compile(r"<((?:[\w.-]+:)?(?:v|is))\b(?:[^>]*/>|.*?</\1\s*>)", re.DOTALL)
_ABSOLUTE_RANGE = re.compile(r"(?:\$\w+:?)+")
# A leftover colon spans sheets or ends at a computed cell, and a bracket belongs to no Table.
_UNTRACEABLE_NAMES = ("indirect", "offset", ":", "[")
# The children of `workbook` that the schema puts after `calcPr`.
_AFTER_CALCULATION = (
    *("oleSize", "customWorkbookViews", "pivotCaches", "smartTagPr", "smartTagTypes"),
    *("webPublishing", "fileRecoveryPr", "webPublishObjects", "extLst"),
)


class _Formula(NamedTuple):
    """A formula in the cells of `area`."""

    sheet: str
    area: Area


# A formula in cells, or a defined name.
type _Reader = _Formula | str


class _DependencyGraph:
    """The readers of each cell and name in a workbook.

    A range is indexed by the few aligned blocks that tile it, whose sides are powers of two. A cell
    lies in one block of each size, so its readers are found without scanning the other ranges.
    """

    def __init__(self, package: Package) -> None:
        self._tables = formulas.read_all_tables(package)
        self._block_sizes: dict[str, set[tuple[int, int]]] = collections.defaultdict(set)
        # The keys are blocks, defined names, and None for formulas that may read any cell.
        self._readers: dict[object, list[_Reader]] = collections.defaultdict(list)

    def add(self, reader: _Reader, formula: str) -> None:
        """Record the cells and names that `formula` reads."""
        sheet, origin = reader if isinstance(reader, _Formula) else ("", None)
        if formula == UNKNOWN_FORMULA:
            self._readers[None].append(reader)
        for term in formulas.parse_terms(formula):
            # In a defined name, a relative range depends on the cell that uses the name.
            is_absolute = term.sheet and _ABSOLUTE_RANGE.fullmatch(term.cells)
            is_floating = not origin and term.cells and not is_absolute
            reference = term.resolve(sheet, origin, self._tables)
            if is_floating or term.name in _UNTRACEABLE_NAMES or ":" in term.sheet:
                self._readers[None].append(reader)
            elif reference:
                self._add_range(reader, *reference)
            else:
                self._readers[term.name].append(reader)

    def pop_dependents(self, sheet: str, changed: Iterable[Address]) -> dict[str, list[Address]]:
        """Return the cells, by sheet, whose formulas depend on the `changed` cells of `sheet`."""
        pending = [*self._readers[None], *self._pop_readers(sheet, changed)]
        visited = set()
        dependents: dict[str, list[Address]] = collections.defaultdict(list)
        while pending:
            reader = pending.pop()
            if isinstance(reader, str):
                pending += self._readers.pop(reader, [])
            elif reader not in visited:
                visited.add(reader)
                left, top, right, bottom = reader.area
                addresses = list(itertools.product(range(top, bottom + 1), range(left, right + 1)))
                dependents[reader.sheet] += addresses
                pending += self._pop_readers(reader.sheet, addresses)
        return dependents

    def _add_range(self, reader: _Reader, sheet: str, area: Area) -> None:
        blocks = itertools.product(_tile(area.top, area.bottom), _tile(area.left, area.right))
        for (height, row_block), (width, column_block) in blocks:
            self._block_sizes[sheet].add((height, width))
            self._readers[sheet, height, width, row_block, column_block].append(reader)

    def _pop_readers(self, sheet: str, addresses: Iterable[Address]) -> Iterator[_Reader]:
        sheet = sheet.lower()
        for (row, column), (height, width) in itertools.product(
            addresses, self._block_sizes[sheet]
        ):
            yield from self._readers.pop((sheet, height, width, row >> height, column >> width), ())


def invalidate_cached_values(package: Package, sheet: Sheet, changed: Collection[Address]) -> None:
    """Edit `package`, so that no program shows a value computed before the cells `changed`."""
    _request_recalculation(package)
    if not changed:
        return
    graph = _DependencyGraph(package)
    for element in package.find_elements(package.main_part, "definedName"):
        graph.add(element.getAttribute("name").lower(), getattr(element.firstChild, "data", ""))
    for name, part in package.sheet_parts.items():
        if _FORMULA_TAG.search(package.read_part(part)):
            other = sheet if name == sheet.name else read_sheet(package, name)
            for (row, column), formula in other.formulas.items():
                area = other.arrays.get((row, column)) or Area(column, row, column, row)
                graph.add(_Formula(name, area), formula)

    for name, addresses in graph.pop_dependents(sheet.name, changed).items():
        editor = SheetEditor(package, name)
        for row, column in addresses:
            cells = editor.get_row(row).cells
            # With its type, a formula that returned text would seem to have returned "".
            untyped = _TYPE_ATTRIBUTE.sub(r"\1", cells.get(column, "/>"))
            cells[column] = _VALUE_ELEMENT.sub("", untyped)
        editor.save()


def _request_recalculation(package: Package) -> None:
    """Make Excel recalculate the formulas and refresh the pivot tables when it opens the file."""
    with package.edit_part(package.main_part) as document:
        root = find_elements(document, "workbook")[0]
        if not find_elements(root, "calcPr"):
            tag = root.tagName.replace("workbook", "calcPr")
            following = (node for node in root.childNodes if node.localName in _AFTER_CALCULATION)
            root.insertBefore(
                document.createElementNS(root.namespaceURI, tag), next(following, None)
            )
        find_elements(root, "calcPr")[0].setAttribute("fullCalcOnLoad", "1")
    for part in package.get_related_parts(package.main_part, "pivotCacheDefinition"):
        with package.edit_part(part) as document:
            if find_elements(document, "worksheetSource"):
                find_elements(document, "pivotCacheDefinition")[0].setAttribute(
                    "refreshOnLoad", "1"
                )


def _tile(first: int, last: int) -> Iterator[tuple[int, int]]:
    """Tile a range of rows or columns. Block ``(k, n)`` holds each `i` with ``i >> k == n``.

    >>> list(_tile(3, 9))  # 3, then 4 to 7, then 8 and 9
    [(0, 3), (2, 1), (1, 4)]
    """
    while first <= last:
        exponent = min(first & -first, last - first + 1).bit_length() - 1
        yield exponent, first >> exponent
        first += 1 << exponent
