"""Builders of the files that the tests of `jaximpute.io` read."""

import datetime
import re
import zipfile
from pathlib import Path

import openpyxl

from jaximpute.io.inputs import read_file
from jaximpute.io.table_region import ReadOptions
from jaximpute.tables.parse_options import ParseOptions

CASES = Path(__file__).parent / "cases"
FIRST_SHEET = "xl/worksheets/sheet1.xml"


def to_path(source):
    """Return a path as it is, and save text, bytes, rows or a workbook in the current directory."""
    if isinstance(source, Path):
        return source
    if isinstance(source, str | bytes):
        Path("in.txt").write_bytes(source if isinstance(source, bytes) else source.encode())
        return Path("in.txt")
    workbook = source if isinstance(source, openpyxl.Workbook) else build_workbook(source)
    workbook.save("in.xlsx")
    return Path("in.xlsx")


def read_source(source, **options):
    """Read anything that `to_path` takes, with these `ReadOptions`."""
    return read_file(to_path(source), ReadOptions(**options), ParseOptions())


def get_day(number):
    return datetime.datetime(2026, 1, number)


def build_series(*values):
    """Return the rows of a daily series, with a header."""
    return [["day", "x"], *([get_day(number), value] for number, value in enumerate(values, 1))]


def build_workbook(rows, **other_sheets):
    """Return a workbook whose first sheet, Data, has `rows`."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, sheet_rows in {"Data": rows, **other_sheets}.items():
        sheet = workbook.create_sheet(name)
        for row in sheet_rows:
            sheet.append(row)
    return workbook


def get_values(sheet):
    return [list(row) for row in sheet.values]


def read_parts(path):
    with zipfile.ZipFile(path) as archive:
        return {part: archive.read(part) for part in archive.namelist()}


def write_parts(path, parts):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def edit_xml(source, *substitutions, part=FIRST_SHEET):
    """Apply regex `substitutions` to a workbook's part, as if another program had written it."""
    path = to_path(source)
    parts = read_parts(path)
    for pattern, replacement in substitutions:
        parts[part], count = re.subn(pattern.encode(), replacement.encode(), parts[part])
        assert count
    write_parts(path, parts)
    return path


def set_cached_values(source, **values):
    """Give formulas, by address, the cached values that openpyxl does not write."""
    substitutions = [
        (rf'(r="{address}".*?</f>)<v ?/>', rf"\1<v>{value}</v>")
        for address, value in values.items()
    ]
    return edit_xml(source, *substitutions)
