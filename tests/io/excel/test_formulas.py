"""Formulas are never filled, and their cached values count only if they are observations."""

import pandas as pd
import pytest
from io_helpers import (
    CASES,
    build_series,
    edit_xml,
    get_day,
    get_values,
    read_parts,
    read_source,
    set_cached_values,
)


def test_fill_skips_formula_without_value(fill_sheet, capsys):
    rows = build_series(1.5, "=1/0", None, 4.5)
    sheet = fill_sheet(rows, "--flags", "--intervals", "bands.xlsx")
    expected = [[1.5, False], ["=1/0", False], [3.5, True], [4.5, False]]
    assert [row[1:] for row in get_values(sheet)[1:]] == expected
    assert pd.read_excel("bands.xlsx")[["day", "fill"]].to_numpy().tolist() == [[get_day(3), 3.5]]
    summary = capsys.readouterr().out
    assert "Filled 1 cells" in summary
    assert "1 formula(s), such as B3, have no value" in summary


def test_fill_skips_formula_at_repeated_time(fill_sheet):
    rows = [*build_series(1.5, 2.5, 3.5, 4.5, 5.5), [get_day(2), "=Z9"], [get_day(2), None]]
    assert [row[1] for row in get_values(fill_sheet(rows, "--no-id"))[-2:]] == ["=Z9", 2.5]


def test_fill_skips_formulas_with_time_across(fill_sheet):
    header = ["land", 2001, 2002, 2003, 2004]
    rows = [header, ["a", 1.5, None, 3.5, "=Z9"], ["b", 11.5, "=Z9", 13.5, "=Z9"]]
    values = get_values(fill_sheet(rows, "--flags"))
    assert [row[1:5] for row in values[1:]] == [[1.5, 2.5, 3.5, "=Z9"], [11.5, "=Z9", 13.5, "=Z9"]]
    assert values[0][5:] == ["2001_filled", "2002_filled", "2003_filled"]


def test_fill_skips_formula_in_long_format(fill_sheet):
    body = [[day, "a", value] for day, value in build_series(1.5, "=Z9", None, 4.5)[1:]]
    options = ["--time", "day", "--variable", "name", "--value", "x"]
    values = get_values(fill_sheet([["day", "name", "x"], *body], *options))
    assert [row[2:] for row in values[2:4]] == [["=Z9", False], [3.5, True]]


def test_fill_skips_cells_of_array_formula(fill_sheet):
    rows = build_series(1.5, "=Z1:Z2", None, None, 5.5)
    sheet = fill_sheet(edit_xml(rows, ("<f>", '<f t="array" ref="B3:B4">')))
    assert [cell.value for cell in sheet["B"][3:5]] == [None, 4.5]


def test_fill_adds_no_flags_for_column_of_formulas(fill_sheet):
    body = [[row, value, f"=A{row}^2"] for row, value in enumerate([1.5, None, 3.5], 2)]
    source = set_cached_values([["t", "x", "f"], *body], C2=4.5, C3=9.5, C4=16.5)
    assert get_values(fill_sheet(source, "--time", "t", "--flags"))[0][3:] == ["x_filled"]


def test_fill_uses_and_keeps_cached_value(fill_sheet):
    sheet = fill_sheet(set_cached_values(build_series(1.5, "=5+0.5", None, 3.5), B3=5.5))
    assert get_values(sheet) == build_series(1.5, "=5+0.5", 4.5, 3.5)
    assert pd.read_excel("out.xlsx").x.tolist() == [1.5, 5.5, 4.5, 3.5]
    assert b'fullCalcOnLoad="1"' in read_parts("out.xlsx")["xl/workbook.xml"]


def test_read_ignores_zero_that_was_never_calculated():
    source = set_cached_values(build_series(1.5, "=5+0.5", 4.5), B3=0)
    assert read_source(source).frame.x.isna().tolist() == [False, True, False]


def test_read_ignores_shared_formulas_that_read_gap():
    body = [[value, f"=A{row}*1.8+32", f"=B{row}"] for row, value in enumerate([10, None, 30], 2)]
    source = edit_xml(
        set_cached_values([["c", "f", "g"], *body], B2=50, B3=32, B4=86, C2=50, C3=32, C4=86),
        ("<f>A2", '<f t="shared" ref="B2:B4" si="0">A2'),
        ("<f>A[34][^<]*</f>", '<f t="shared" si="0"/>'),
    )
    assert read_source(source).frame.isna().sum(axis=1).tolist() == [0, 3, 0]


def test_read_ignores_formula_that_reads_gap_on_other_sheet():
    file = read_source(CASES / "cross_sheet.xlsx", sheet="Data")
    raw = pd.read_excel(CASES / "cross_sheet.xlsx", "Raw")
    assert file.frame.temp.isna().tolist() == raw.temp.isna().tolist()
    assert "such as B12, read a gap" in file.notes[-1]


@pytest.mark.parametrize(
    ("formula", "is_missing"),
    [("=AVERAGE(A3:B3)", False), ("=MAX(A3,B3)", False), ("=SUM(A3:B3)", True), ("=B3+A$3", False)],
)
def test_read_ignores_formula_only_if_it_takes_blank_for_zero(formula, is_missing):
    rows = [["a", "b", "c"], [1.5, 2.5, 2], [None, 3.5, formula], [3.5, 4.5, 4]]
    assert pd.isna(read_source(set_cached_values(rows, C3=3.5)).frame.c[3]) == is_missing
