"""Cells that give a detection limit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from numpy.testing import assert_allclose

import jaximpute
from jaximpute.errors import DataError
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.censored import parse_observations

CASE_PATH = Path(__file__).parents[1] / "cases" / "below_limit.csv"
TABLE = pd.read_csv(CASE_PATH)


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["3", "< 2", "<=2", "≤2", ">10", "≥ 10"], ".", [3, 1.41, 1.41, 1.41, 10, 10]),
        (["1,5", "<0,2", None], ",", [1.5, 0.141, np.nan]),
        (["3 mg/l", "<2 mg/l"], ".", [3, 1.41]),
        ([3.5, "<-40"], ".", [3.5, -40]),
    ],
)
def test_parse_observations_substitutes_limits(cells, decimal, expected):
    values, is_invalid = parse_observations(pd.Series(cells), ParseOptions(decimal=decimal))
    assert_allclose(values, expected)
    assert not is_invalid.any()


def test_fill_command_keeps_censored_cells_and_fills_blanks(tmp_path):
    output_path = tmp_path / "output.csv"
    run_command("fill", str(CASE_PATH), "-o", str(output_path))
    filled = pd.read_csv(output_path).ammonia
    is_blank = TABLE.ammonia.isna()
    assert filled[~is_blank].equals(TABLE.ammonia[~is_blank])
    assert filled[is_blank].astype(float).between(0.03, 0.4).all()


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_impute_fills_below_limit_between_censored_cells(layout):
    cells = ["0.9", "0.4", "<0.05", None, "<0.05", "0.3", "0.8"]
    table = pd.DataFrame({"time": range(7), "value": cells})
    options = {}
    if layout == "long":
        table["name"] = "ammonia"
        options = {"variable": "name", "value": "value"}
    filled = jaximpute.impute(table, time="time", **options).value
    assert 0 < float(filled[3]) < 0.05
    assert filled[2] == filled[4] == "<0.05"


def test_impute_fills_censored_cells_listed_as_missing():
    filled = jaximpute.impute(TABLE, method="linear", missing=["<0.05"])
    assert filled.ammonia.astype(float).min() >= 0.05


def test_impute_leaves_column_of_bands_unchanged():
    table = pd.DataFrame({"age": ["<18", ">65", None, "<18"], "weight": [1.5, 2, np.nan, 4]})
    assert jaximpute.impute(table, time=False).age.equals(table.age)


def test_transform_accepts_column_with_only_censored_cells():
    imputer = jaximpute.Imputer("linear").fit(TABLE)
    filled = imputer.transform(TABLE[:3].assign(ammonia=["<0.05", None, "<0.05"]))
    assert filled.ammonia.tolist() == ["<0.05", "0.0354", "<0.05"]


def test_impute_rejects_limit_that_is_not_a_number():
    with pytest.raises(DataError, match="'<LOD' in column 'ammonia'"):
        jaximpute.impute(TABLE.replace("<0.05", "<LOD"), method="linear")
