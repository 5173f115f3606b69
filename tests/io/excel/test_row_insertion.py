import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from io_helpers import build_series, build_workbook, get_values, read_source
from openpyxl.drawing.image import Image
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.datavalidation import DataValidation
from openpyxl.worksheet.hyperlink import Hyperlink
from openpyxl.worksheet.table import Table
from PIL import Image as PillowImage

from jaximpute.errors import DataError

ROWS = build_series(1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5)


def build_without_fourth_row(**other_sheets):
    return build_workbook([*ROWS[:3], *ROWS[4:], [], ["Source: us"]], **other_sheets)


def test_fill_moves_references_with_their_cells(fill_sheet):
    workbook = build_without_fourth_row()
    sheet = workbook["Data"]
    sheet.add_table(Table(displayName="readings", ref="A1:B7"))
    sheet.add_data_validation(DataValidation("custom", formula1="B5>0", sqref="B5:B7"))
    sheet.merge_cells("A9:B9")
    sheet["A9"].hyperlink = Hyperlink("A9", location="Data!B6")
    picture = io.BytesIO()
    PillowImage.new("RGB", (1, 1)).save(picture, "png")
    sheet.add_image(Image(picture), "D6")
    workbook.defined_names["late"] = DefinedName("late", attr_text="Data!$B$3:$B$6")
    workbook.defined_names["rows"] = DefinedName("rows", attr_text="Data!$5:$6")

    result = fill_sheet(workbook, "--add-rows")
    assert get_values(result) == [*ROWS, [None, None], ["Source: us", None]]
    assert result.tables["readings"].ref == "A1:B8"
    (rule,) = result.data_validations.dataValidation
    assert (str(rule.sqref), rule.formula1) == ("B6:B8", "B6>0")
    assert str(result.merged_cells) == "A10:B10"
    assert result["A10"].hyperlink.location == "Data!B7"
    assert result._images[0].anchor._from.row == 6
    assert result.parent.defined_names["late"].value == "Data!$B$3:$B$7"
    assert result.parent.defined_names["rows"].value == "Data!$6:$7"


def test_fill_inserts_rows_of_long_format(fill_sheet):
    body = [[time, name, time + 0.5] for time in range(3) for name in "ab"]
    options = ["--time", "t", "--variable", "name", "--value", "x"]
    sheet = fill_sheet([["t", "name", "x"], *body[:3], *body[4:]], *options)
    assert get_values(sheet)[1:] == [[*row, row == body[3]] for row in body]


@pytest.mark.slow
def test_fill_stacks_draws(fill):
    values = np.random.default_rng(0).normal(size=400).cumsum().round(3)
    frame = pd.DataFrame({"id": "007", "x": values})
    frame.loc[5::10, "x"] = np.nan
    frame.to_excel("in.xlsx", index=False)
    fill(Path("in.xlsx"), "--draws", "2", out="out.xlsx")
    result = pd.read_excel("out.xlsx", dtype={"id": object})
    assert result.draw.tolist() == [1] * 400 + [2] * 400
    assert set(result.id) == {"007"}
    assert result.x.notna().all()
    first, second = result.x.to_numpy().reshape(2, -1)
    assert ((first == second) == frame.x.notna()).all()


def test_fill_rejects_reference_from_other_sheet_before_fit(get_error, monkeypatch):
    monkeypatch.setattr("jaximpute.estimators.pipeline.fit_and_impute", None)
    workbook = build_without_fourth_row(Sums=[["=Data!B6"]])
    assert "another sheet refers to" in get_error(workbook, "--add-rows", out="out.xlsx")


def test_check_fits_workbook_rejects_rows_beside_formula():
    workbook = build_without_fourth_row()
    workbook["Data"]["D1"] = "=B6"
    with pytest.raises(DataError, match="because it has formulas, as in D1"):
        read_source(workbook).check_fits_workbook(12, Path("out.xlsx"))
