"""In these workbooks Data!B3 is filled, and every formula has the cached value 7."""

import openpyxl
import pytest
from io_helpers import build_workbook, edit_xml, get_values, read_parts, to_path, write_parts
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.table import Table
from openpyxl.xml.constants import SHEET_MAIN_NS

SECOND_SHEET = "xl/worksheets/sheet2.xml"
DEPENDENT_FORMULAS = [
    "=Data!B3",
    "=data!$b$3*2",
    "=SUM(Data!A2:C4)",
    "=SUM(Data!B:B)",
    "=SUM(Data!3:3)",
    "=SUM(Data!B4:B2)",
    "=A1",
    "='Jo''s'!A1",
    "=SUM(xs)",
    "=SUM(twice)",
    "=beside",
    "=SUM(Readings)",
    "=SUM(Readings[X])",
    "=SUM(Readings[[t]:[y '['#']]])",
    "=SUM(Readings[#All])",
    '=INDIRECT("Data!B3")',
    "=OFFSET(Data!A3,0,1)",
    "=SUM(Data:Sums!B3)",
    "=SUM('Data:Jo''s'!B3)",
    "=SUM(Data!A2:INDEX(Data!C:C,4))",
    '="it\'s"&Data!B3',
]
INDEPENDENT_FORMULAS = [
    "=Data!B2",
    "=B3",
    "=SUM(Data!C:C)",
    "=SUM(Data!4:9)",
    "=SUM(Data!B4:B99)",
    "='Jo''s'!B1",
    "=SUM(ts)",
    "=SUM(Readings[t])",
    "=SUM(Readings[y '['#']])",
    '="Data!B3 xs:"',
    "=[1]Data!B3",
    "=LOG10(1E3)",
    "=loop",
]


def define_names(workbook, **formulas):
    for name, formula in formulas.items():
        workbook.defined_names[name] = DefinedName(name, attr_text=formula)


def build_with_formulas(*formulas, **other_sheets):
    rows = [["t", "x", "y [#]"], [0, 1.5, 5.5], [1, None, 6.5], [2, 3.5, 7.5]]
    workbook = build_workbook(rows, Sums=[[formula] for formula in formulas], **other_sheets)
    workbook["Data"].add_table(Table(displayName="Readings", ref="A1:C4"))
    define_names(
        workbook, xs="Data!$B$2:$B$4", ts="Data!$A:$A", twice="2*XS", beside="Data!C1", loop="loop"
    )
    return workbook


def save_calculated(workbook):
    path = to_path(workbook)
    for part, xml in read_parts(path).items():
        if b"</f>" in xml:
            edit_xml(path, ("</f><v ?/>", "</f><v>7</v>"), part=part)
    return path


@pytest.fixture
def get_cached_values(fill):
    """Fill a workbook, and return the cached values of one sheet of the result."""

    def run(source, *options, sheet="Sums"):
        fill(source, "--sheet", "Data", "--time", "t", *options, out="out.xlsx")
        return get_values(openpyxl.load_workbook("out.xlsx", data_only=True)[sheet])

    return run


def test_invalidate_removes_only_dependent_values(get_cached_values):
    formulas = DEPENDENT_FORMULAS + INDEPENDENT_FORMULAS
    workbook = build_with_formulas(*formulas, **{"Jo's": [["=Sums!A7", "=Data!A3"]]})
    actual = dict(zip(formulas, get_cached_values(save_calculated(workbook)), strict=True))
    expected = {formula: [None if formula in DEPENDENT_FORMULAS else 7] for formula in formulas}
    assert actual == expected


def test_invalidate_follows_shared_formulas_and_this_row(get_cached_values):
    workbook = build_with_formulas()
    for row in (2, 3, 4):
        workbook["Data"][f"D{row}"] = f"=D{row - 1}+B{row}"
        workbook["Data"][f"E{row}"] = "=Readings[[#This Row],[x]]"
    source = edit_xml(
        save_calculated(workbook),
        ("<f>D1", '<f t="shared" ref="D2:D4" si="0">D1'),
        ("<f>D[23][^<]*</f>", '<f t="shared" si="0"/>'),
    )
    values = get_cached_values(source, sheet="Data")
    assert [row[3:] for row in values[1:]] == [[7, 7], [None, None], [None, 7]]


def test_invalidate_clears_whole_array_with_its_type(get_cached_values):
    source = save_calculated(build_with_formulas('=Data!B2:B3&""', 7, "=A2", 7))
    edit_xml(source, ('"A1"><f>', '"A1" t="str"><f t="array" ref="A1:A2">'), part=SECOND_SHEET)
    assert get_cached_values(source) == [[None], [None], [None], [7]]
    assert b't="str"' not in read_parts("out.xlsx")[SECOND_SHEET]


def test_invalidate_counts_added_rows_and_columns(get_cached_values):
    rows = [["t", "x"], *([time, time + 0.5] for time in (0, 1, 2, 3, 4, 6, 7))]
    formulas = ["=SUM(Readings[t])", "=COUNTA(spare)", "=SUM(first)", "=SUM(last)"]
    workbook = build_workbook(rows, Sums=[formulas])
    workbook["Data"].add_table(Table(displayName="Readings", ref="A1:B8"))
    define_names(workbook, first="Data!$B$2:$B$6", last="Data!$B$7:$B$8", spare="Data!$C:$C")
    values = get_cached_values(save_calculated(workbook), "--add-rows", "--flags")
    assert values == [[None, None, 7, 7]]


def test_invalidate_keeps_all_values_without_fills(get_cached_values):
    workbook = build_with_formulas('=INDIRECT("Data!B3")')
    workbook["Data"]["B3"] = 2.5
    assert get_cached_values(save_calculated(workbook)) == [[7]]


@pytest.mark.slow
def test_invalidate_follows_long_chain_of_running_totals(get_cached_values):
    formulas = [f"=SUM(A$1:A{row})+Data!B{row + 1}" for row in range(1, 1500)]
    values = get_cached_values(save_calculated(build_with_formulas(0, *formulas)))
    assert values == [[0], [7]] + [[None]] * 1498


def test_invalidate_refreshes_pivot_cache(fill):
    link = '<Relationship Id="p" Type="office/pivotCacheDefinition" Target="pivot.xml"/>'
    substitution = ("(?=</Relationships>)", link)
    source = edit_xml(build_with_formulas(), substitution, part="xl/_rels/workbook.xml.rels")
    cache = (
        f'<pivotCacheDefinition xmlns="{SHEET_MAIN_NS}"><worksheetSource/></pivotCacheDefinition>'
    )
    write_parts(source, read_parts(source) | {"xl/pivot.xml": cache})
    fill(source, out="out.xlsx")
    assert b'refreshOnLoad="1"' in read_parts("out.xlsx")["xl/pivot.xml"]


def test_invalidate_rejects_damaged_sheet(get_error):
    source = edit_xml(build_with_formulas("=Data!B3"), ("</sheetData>", ""), part=SECOND_SHEET)
    assert "The sheet 'Sums' is damaged" in get_error(source, "--sheet", "Data", out="out.xlsx")
