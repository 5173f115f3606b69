"""Choosing a workbook's sheet, and the table's cells on it."""

import datetime

import openpyxl
import pytest
from io_helpers import (
    CASES,
    build_series,
    build_workbook,
    get_day,
    get_values,
    read_source,
    set_cached_values,
)
from openpyxl.worksheet.table import Table

from jaximpute.errors import DataError, OptionError

SERIES = build_series(1.5, None, 3.5, 4.5)
NUMBERS = [["a", "b"], [6.5, 1.5], [4.5, None], [5.5, 3.5], [3.5, 4.5]]


def get_area(source, **options):
    return str(read_source(source, **options).region.area)


def join_blocks(left, right, separator=(None,)):
    """Return the rows of two blocks of two columns each, side by side."""
    row_count = max(len(left), len(right))
    left, right = (rows + [[None, None]] * (row_count - len(rows)) for rows in (left, right))
    return [[*first, *separator, *second] for first, second in zip(left, right, strict=True)]


@pytest.mark.parametrize(
    ("name", "area"),
    [
        ("lookup_beside.xlsx", "A1:C31"),
        ("stats_adjacent.xlsx", "A1:C31"),
        ("typed_max.xlsx", "A1:C31"),
        ("date_once.xlsx", "A1:C31"),
        ("two_row_header.xlsx", "A2:E32"),
    ],
)
def test_fill_changes_only_gaps_of_table(fill_sheet, name, area):
    original = openpyxl.load_workbook(CASES / name).worksheets[0]
    expected = {cell.coordinate for row in original[area] for cell in row[1:] if cell.value is None}
    result = fill_sheet(CASES / name)
    cells = [cell for row in result for cell in row]
    changed = {cell.coordinate for cell in cells if cell.value != original[cell.coordinate].value}
    assert changed == expected != set()


def test_fill_asks_for_range_above_typed_sums(fill_sheet):
    with pytest.raises(DataError, match='Pass `range="A1:B21"`'):
        read_source(CASES / "typed_sums.xlsx")
    sheet = fill_sheet(CASES / "typed_sums.xlsx", "--range", "A1:B21")
    assert sheet["B21"].value is not None
    assert get_values(sheet)[21:] == [[None, None], [101.3, 950.2]]


def test_fill_keeps_cells_around_table(fill_sheet, capsys):
    heading = [[None, "day", "x", "y", None, "Limit", 9.5], [None, None, "mm", "K"]]
    values = [1.5, None, 3.5, 4.5, 5.5, None]
    body = [[None, get_day(day), value, day + 0.5] for day, value in enumerate(values, 1)]
    footer = [[None, "Total", "=SUM(C6:C11)"], [], [None, "Gauge height", 2.5], ["Source: us"]]
    workbook = build_workbook([[], ["Harbour gauge"], [], *heading, *body, *footer])
    workbook["Data"].merge_cells("A2:D2")
    expected = get_values(workbook["Data"])
    expected[6][2] = 2.5
    expected[10][2] = 5.5
    assert get_values(fill_sheet(set_cached_values(workbook, C12=15))) == expected
    summary = capsys.readouterr().out
    assert all(note in summary for note in ["Read B4:D11 of", "row 5 as units", "12 as totals"])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (join_blocks(SERIES, NUMBERS[:4]), "A1:B5"),
        (join_blocks(NUMBERS + NUMBERS[1:], SERIES), "D1:E5"),
        (join_blocks(SERIES, NUMBERS), "A1:E5"),
        (join_blocks(SERIES + SERIES[1:], [["mean", 3.2], ["max", 4.5]], ()), "A1:C9"),
        ([*SERIES, [], [None, 9.5]], "A1:B5"),
        ([*SERIES, [], [], [0]], "A1:B5"),
        ([*SERIES, ["Total", 9.5]], "A1:B5"),
        ([*SERIES[:3], [], *SERIES[3:]], "A1:B6"),
        ([["plot", "x"], ["no. 8", 1.5], ["no. 9", 2.5], ["no. 10"], ["Source: us"]], "A1:B4"),
        ([["id", "x"], *([key, x] for key in (1, 2, "2b") for x in (1.5, None, 3.5))], "A1:B10"),
    ],
)
def test_find_sheet_region_finds_contiguous_table(rows, expected):
    assert get_area(rows) == expected


@pytest.mark.parametrize(
    "rows",
    [
        join_blocks(SERIES, SERIES),
        join_blocks(NUMBERS, NUMBERS + NUMBERS[1:]),
        [*NUMBERS, [], [5.0, 3.2]],
        [*NUMBERS, [20, 9.5]],
    ],
)
def test_find_sheet_region_suggests_range_that_works(rows):
    with pytest.raises(DataError, match=r'ambiguous\. Pass `range="A1:B5"`'):
        read_source(rows)
    assert get_area(rows, range="A1:B5") == "A1:B5"


def test_find_sheet_region_prefers_defined_table():
    workbook = build_workbook([*join_blocks(NUMBERS, [["limit", 9]], ()), [1.5, 2.5]])
    workbook["Data"].add_table(Table(displayName="readings", ref="A1:B5"))
    assert get_area(workbook) == "A1:B5"


def test_find_sheet_region_rejects_two_defined_tables():
    workbook = build_workbook(join_blocks(SERIES, NUMBERS))
    workbook["Data"].add_table(Table(displayName="first", ref="A1:B5"))
    workbook["Data"].add_table(Table(displayName="second", ref="D1:E5"))
    with pytest.raises(DataError, match='`range="A1:B5"` or `range="D1:E5"`'):
        read_source(workbook)


@pytest.mark.parametrize("text", ["B2", "first:last", ""])
def test_find_sheet_region_rejects_invalid_range(text):
    with pytest.raises(OptionError, match="is not a range of cells"):
        read_source(SERIES, range=text)


def test_find_sheet_region_takes_lines_for_rows():
    rows = [["a", "b"], *build_series(99.5, None, 1.5, 2.5)]
    assert read_source(rows, header_line=2, data_line=4).frame.index.tolist() == [4, 5, 6]


def test_find_sheet_region_takes_blank_row_for_gap_without_key():
    frame = read_source([["x"], [1.5], [], [], [3.5], ["Read by hand"]]).frame
    assert frame.x.fillna(0).to_dict() == {2: 1.5, 3: 0, 4: 0, 5: 3.5}


@pytest.mark.parametrize("rows", [[], [["day", "x"]]])
def test_find_sheet_region_rejects_sheet_without_rows(rows):
    with pytest.raises(DataError, match=r"The sheet 'Data' of in\.xlsx has no "):
        read_source(rows)


def test_read_keeps_month_names_as_text():
    assert list(read_source(CASES / "months_across.xlsx").frame)[:3] == ["item", "Jan", "Feb"]


def test_read_keeps_clock_headers_as_text():
    header = ["day", datetime.time(0, 0), datetime.time(0, 30)]
    rows = [header, *([get_day(day), 1.5, 2.5] for day in (1, 2, 3))]
    assert list(read_source(rows).frame) == ["day", "00:00:00", "00:30:00"]


def test_choose_sheet_finds_only_visible_table():
    workbook = build_workbook(SERIES, Notes=[["Read at", "noon"], ["Gauge", 4]], Old=SERIES)
    workbook["Old"].sheet_state = "hidden"
    workbook.move_sheet("Notes", -1)
    assert read_source(workbook).sheet.name == "Data"


def test_choose_sheet_rejects_two_tables():
    with pytest.raises(DataError, match=r"'Data', 'North'\. Choose one with `sheet=`"):
        read_source(build_workbook(SERIES, North=SERIES))


def test_choose_sheet_ignores_case():
    assert read_source(build_workbook(SERIES, North=SERIES), sheet="north").sheet.name == "North"


def test_choose_sheet_lists_names_for_unknown_sheet():
    with pytest.raises(DataError, match=r"no sheet 'South'\. Its sheets are: 'Data', 'North'"):
        read_source(build_workbook(SERIES, North=SERIES), sheet="South")
