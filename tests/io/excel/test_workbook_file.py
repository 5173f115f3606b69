"""A workbook gives the fills of the same table in pandas, and its copy differs only in them."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from io_helpers import (
    FIRST_SHEET,
    build_series,
    build_workbook,
    edit_xml,
    get_day,
    get_values,
    read_parts,
    read_source,
)
from openpyxl.chart import LineChart, Reference
from openpyxl.comments import Comment
from openpyxl.styles import PatternFill
from openpyxl.utils.datetime import MAC_EPOCH
from openpyxl.worksheet.table import Table

import jaximpute
from jaximpute.errors import DataError

SERIES = build_series(1.5, None, 3.5)


def test_fill_agrees_with_pandas_table(fill):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(120, 2)).cumsum(0).round(3), columns=["a", "b"])
    frame = frame.assign(count=rng.poisson(9, 120)).mask(rng.random((120, 3)) < 0.15)
    times = pd.date_range("2026-01-01", periods=120, freq="10min")
    frame = frame.assign(when=times, on=frame.a > 0, site="pier")
    frame.to_excel("in.xlsx", index=False)
    fill(Path("in.xlsx"), out="out.xlsx")
    expected = jaximpute.impute(frame, method="linear")
    pd.testing.assert_frame_equal(
        pd.read_excel("out.xlsx"), expected, check_dtype=False, rtol=1e-12
    )


def test_fill_changes_only_sheet_and_calculation_settings(fill_sheet):
    workbook = build_workbook(SERIES)
    chart = LineChart()
    chart.add_data(Reference(workbook["Data"], 2, 1, 2, 4))
    workbook["Data"].add_chart(chart, "E2")
    workbook["Data"]["B2"].comment = Comment("checked", "me")
    workbook["Data"].column_dimensions["A"].width = 33
    sheet = fill_sheet(workbook)
    before = read_parts("in.xlsx")
    after = read_parts("out.xlsx")
    assert list(before) == list(after)
    assert {part for part in before if before[part] != after[part]} == {
        FIRST_SHEET,
        "xl/workbook.xml",
    }
    assert get_values(sheet) == build_series(1.5, 2.5, 3.5)
    assert sheet.column_dimensions["A"].width == 33


def test_fill_uses_format_of_column_and_colour_of_cell(fill_sheet):
    workbook = build_workbook(build_series(1.5, None, None, 4.5))
    for address in ("B2", "B5"):
        workbook["Data"][address].number_format = '0.00" mm"'
    workbook["Data"]["B3"].fill = PatternFill("solid", fgColor="FFFF00")
    cells = fill_sheet(workbook)["B"][1:]
    assert [cell.number_format for cell in cells] == ['0.00" mm"'] * 4
    assert [cell.fill.fill_type for cell in cells] == [None, "solid", None, None]


def test_fill_keeps_text_as_text(fill_sheet):
    def build_rows(*values):
        remarks = ["=A1", "1e5", "a", "b"]
        return [["id", "remark", "x"], *map(list, zip(["007"] * 4, remarks, values, strict=True))]

    workbook = build_workbook(build_rows("1,5", "NA", "#DIV/0!", 4.5))
    workbook["Data"]["B2"].data_type = "s"
    sheet = fill_sheet(workbook)
    assert get_values(sheet) == build_rows("1,5", 2.5, 3.5, 4.5)
    assert sheet["B2"].data_type == "s"


def test_fill_handles_prefixed_cells_without_addresses(fill_sheet):
    source = edit_xml(
        [["t", "x"], [0, 1.5], [1], [2, 3.5]],
        (r' r="\w+"', ""),
        (r"<(/?)(?=[a-z])", r"<\1x:"),
        ("xmlns=", "xmlns:x="),
        ("><x:c", ">\n <x:c"),
    )
    assert get_values(fill_sheet(source, "--time", "t"))[2] == [1, 2.5]


def test_fill_extends_defined_table_with_flags(fill_sheet):
    workbook = build_workbook(SERIES)
    workbook["Data"].add_table(Table(displayName="readings", ref="A1:B4"))
    table = fill_sheet(workbook, "--flags").tables["readings"]
    assert table.ref == table.autoFilter.ref == "A1:C4"
    assert table.column_names == ["day", "x", "x_filled"]


@pytest.mark.parametrize("settings", [{}, {"epoch": MAC_EPOCH}, {"iso_dates": True}])
def test_fill_adds_date_in_any_storage(fill_sheet, settings):
    rows = build_series(1.5, 2.5, 3.5, 4.5, 5.5, 6.5)
    workbook = build_workbook(rows[:3] + rows[4:])
    for name, value in settings.items():
        setattr(workbook, name, value)
    assert get_values(fill_sheet(workbook, "--add-rows")) == rows


def test_fill_adds_date_with_clock_time(fill_sheet):
    body = [[get_day(1), datetime.time(hour, 30), hour + 0.5] for hour in range(8)]
    rows = [["day", "at", "x"], *body]
    assert get_values(fill_sheet(rows[:4] + rows[5:], "--add-rows")) == rows


def test_fill_converts_workbook_with_types(fill):
    rows = build_series(1.5, "NA", 3.5)
    assert fill(rows, out="out.csv").splitlines()[1:3] == [b"2026-01-01,1.5", b"2026-01-02,2.5"]
    fill(rows, out="out.parquet")
    assert pd.read_parquet("out.parquet").to_numpy().tolist() == build_series(1.5, 2.5, 3.5)[1:]


def test_fill_keeps_macros_only_in_xlsm(fill, get_error):
    link = '<Relationship Id="m" Type="office/vbaProject" Target="vbaProject.bin"/>'
    source = edit_xml(SERIES, ("(?=</Relationships>)", link), part="xl/_rels/workbook.xml.rels")
    source = source.rename("in.xlsm")
    assert "has macros, which out.xlsx cannot hold" in get_error(source, out="out.xlsx")
    fill(source, out="out.xlsm")
    assert b"macroEnabled" in read_parts("out.xlsm")["[Content_Types].xml"]
    assert pd.read_excel("out.xlsm").x[1] == 2.5


def test_read_repeats_merged_cell_in_its_rows():
    body = [[site, value] for site in "ab" for value in (1.5, None, 3.5)]
    workbook = build_workbook([["site", "x"], *body])
    workbook["Data"].merge_cells("A2:A4")
    workbook["Data"].merge_cells("A5:A7")
    assert read_source(workbook).frame.site.tolist() == list("aaabbb")


@pytest.mark.parametrize(
    ("content", "message"), [(b"\xd0\xcf\x11\xe0", "has a password"), (b"a,b\n1,2\n", "is damaged")]
)
def test_read_rejects_other_file(content, message):
    Path("in.xlsx").write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_source(Path("in.xlsx"))


def test_read_rejects_damaged_sheet():
    with pytest.raises(DataError, match="is damaged"):
        read_source(edit_xml(SERIES, ("</sheetData>", "")))


def test_read_names_strict_open_xml():
    namespaces = (r"http://schemas\S*?/officeDocument/2006/", "http://purl.oclc.org/ooxml/")
    with pytest.raises(DataError, match="Strict Open XML"):
        read_source(edit_xml(SERIES, namespaces, part="_rels/.rels"))
