import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers import run_command
from io_helpers import get_day, get_values

from jaximpute.io import formats
from jaximpute.io.table_file import write_frame

CURVES_COMMAND = ["curves", "in.csv", "-o", "out.xlsx", "--method", "pace"]


def write_curves():
    rows = [f"0{subject},{time},{subject * time}\n" for subject in range(9) for time in range(4)]
    Path("in.csv").write_text("id,time,value\n" + "".join(rows))


def read_values(path):
    return get_values(openpyxl.load_workbook(path).active)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Timestamp("2026-01-01", tz="UTC"), "2026-01-01 00:00:00+00:00"),
        (pd.Timestamp("1850-01-01"), "1850-01-01 00:00:00"),
        (2**60, str(2**60)),
        (np.inf, "inf"),
        ([1, 2], "[1, 2]"),
        (np.float32(0.1), 0.1),
        (0.1 + 0.2, 0.1 + 0.2),
        (Decimal("1.25"), 1.25),
        (datetime.date(2026, 1, 2), get_day(2)),
        (pd.Timedelta(hours=30), datetime.timedelta(hours=30)),
        (True, True),
    ],
)
def test_write_workbook_preserves_value(value, expected):
    write_frame(pd.DataFrame({"x": [value]}), Path("new.xlsx"))
    assert read_values("new.xlsx") == [["x"], [expected]]


def test_fill_converts_text_without_creating_formulas(fill_sheet):
    text = (
        "day,id,v,remark,x\n,,,,mm\n"
        "2026-01-01,007,1.1,=A1,1.5\n2026-01-02,007,1.10,1e5,\n2026-01-03,007,2,<&,3.5\n"
    )
    sheet = fill_sheet(text, "--ignore", "v")
    assert get_values(sheet)[1:] == [
        [None, None, None, None, "mm"],
        [get_day(1), "007", "1.1", "=A1", 1.5],
        [get_day(2), "007", "1.10", "1e5", 2.5],
        [get_day(3), "007", "2", "<&", 3.5],
    ]
    assert sheet["D3"].data_type == "s"


@pytest.mark.parametrize("option", ["-o", "--intervals"])
def test_fill_checks_row_limit_before_fit(get_error, monkeypatch, option):
    monkeypatch.setattr(formats, "MAX_SHEET_ROWS", 3)
    monkeypatch.setattr("jaximpute.estimators.pipeline.fit_and_impute", None)
    message = get_error("x\n1.5\nNA\nNA\nNA\n5.5\n", option, "big.xlsx")
    assert "rows, but an Excel sheet holds 3" in message


@pytest.mark.slow
def test_curves_writes_ids_as_text_and_times_as_numbers():
    write_curves()
    run_command(*CURVES_COMMAND, "--scores", "scores.xlsx")
    assert read_values("out.xlsx")[2][:2] == ["00", 1]
    assert read_values("scores.xlsx")[2][0] == "01"


def test_curves_checks_row_limit_before_fit(monkeypatch, capsys):
    write_curves()
    monkeypatch.setattr(formats, "MAX_SHEET_ROWS", 36)
    monkeypatch.setattr("jaximpute.CurveImputer.fit", None)
    run_command(*CURVES_COMMAND, status=1)
    assert "would have 37 rows" in capsys.readouterr().err
