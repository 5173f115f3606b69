"""Tests of which columns are filled, are predictors, or are excluded."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from pandas.testing import assert_frame_equal, assert_series_equal
from table_helpers import DAYS, impute_linear, parse_csv, read_case

from jaximpute import Imputer, impute, inspect, load
from jaximpute.errors import DataWarning


def create_shifts():
    """Return a table whose `output` depends only on `crew`, complete and with gaps in `output`."""
    rng = np.random.default_rng(0)
    crews = pd.Series(rng.choice(["red", "green", "blue"], 400))
    outputs = crews.map({"red": 10.0, "green": 30.0, "blue": 20.0}) + rng.normal(size=400)
    truth = pd.DataFrame({"crew": crews, "output": outputs})
    return truth, truth.assign(output=outputs.mask(truth.index % 10 == 3))


@pytest.mark.parametrize(
    ("name", "flags", "filled_name", "excluded_names"),
    [
        ("ids.csv", [], "flow", ["flow_flag", "work_order"]),
        (
            "dexcom_trimmed.csv",
            ["--missing", "Low"],
            "Glucose Value (mg/dL)",
            ["Insulin Value (u)", "Carb Value (grams)"],
        ),
        (
            "lcd.csv",
            ["--missing", "44s", "T", "VRB"],
            "HourlyWindDirection",
            ["DailyPrecipitation"],
        ),
    ],
)
def test_fill_excludes_and_reports_events(
    fill_case, capsys, name, flags, filled_name, excluded_names
):
    filled = parse_csv(fill_case(name, *flags), dtype=str)
    assert_frame_equal(filled[excluded_names], read_case(name, dtype=str)[excluded_names])
    assert filled[filled_name].notna().all()
    summary_line = re.search("Left alone: .*", capsys.readouterr().out)[0]
    assert all(f"{column} (a record of events)" in summary_line for column in excluded_names)


def test_impute_reports_gap_count_of_excluded_column():
    frame = read_case("ids.csv")
    description = rf"work_order \(a record of events; {frame.work_order.isna().sum()} gaps\)"
    with pytest.warns(DataWarning, match=f"Left alone.*{description}.*`kinds="):
        impute_linear(frame)


@pytest.mark.filterwarnings("ignore:Left alone")
def test_impute_fills_repeated_serial_number_with_its_own_values():
    assert impute_linear(read_case("ids.csv")).probe_serial.isin([551207, 893340]).all()


@pytest.mark.filterwarnings("ignore:Left alone")
@pytest.mark.parametrize("options", [{"columns": "flow_flag"}, {"kinds": {"flow_flag": "state"}}])
def test_impute_fills_excluded_column_when_named(options):
    filled = impute_linear(read_case("ids.csv"), **options)
    assert filled.flow_flag.eq(3).all()


@pytest.mark.parametrize("first_price", [12_990, 12_995, 1_299_995])
def test_impute_fills_price_of_any_digits(first_price):
    prices = pd.Series(first_price + 500.0 * (np.arange(100) // 34))
    frame = pd.DataFrame({"t": DAYS, "price": prices.mask(prices.index % 30 == 10), "x": 1.0})
    assert impute_linear(frame).price.tolist() == prices.tolist()


def test_inspect_excludes_only_date_parts_and_identifiers():
    rng = np.random.default_rng(0)
    rows = np.arange(1200)
    hours = pd.date_range("2025-12-20", periods=1200, freq="h")
    columns = {
        "x": rng.normal(size=1200),
        "hour": hours.hour,
        "year": hours.year,
        "daily_sample": np.where(rows % 24, nan, np.sin(rows / 150)),
        "late_sensor": np.where(rows < 1150, nan, rng.normal(size=1200)),
        "order_number": rng.integers(10**8, 10**9, 1200),
        "population": (10**7 + rng.integers(1, 10**4, 1200).cumsum()),
    }
    frame = pd.DataFrame(columns, hours)
    roles = inspect(frame.mask(rng.random(frame.shape) < 0.02)).role
    assert roles.index[roles == "left alone"].tolist() == ["hour", "year", "order_number"]


def test_inspect_includes_sparse_variable_of_many_subjects():
    rng = np.random.default_rng(0)
    visits = pd.DataFrame({"id": np.arange(40).repeat(30), "x": rng.normal(size=1200)})
    visits["lab"] = np.where(rng.random(1200) < 0.04, visits.x**2, nan)
    assert inspect(visits, id="id").role["lab"] == "filled"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_imputer_uses_text_as_predictor(dtype):
    truth, frame = create_shifts()
    frame = frame.astype({"crew": dtype})
    imputer = Imputer()
    filled = imputer.fit_transform(frame)
    assert_series_equal(filled.crew, frame.crew)
    assert (filled.output - truth.output).abs().max() < 4
    assert imputer.report_.index.tolist() == ["output"]
    with pytest.warns(DataWarning, match="lacks 'crew'"):
        assert imputer.transform(frame[["output"]]).notna().all(axis=None)


def test_impute_does_not_use_ignored_predictor():
    truth, frame = create_shifts()
    assert (impute(frame, ignore="crew").output - truth.output).abs().max() > 8


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [object, "string", "category", "boolean"])
def test_imputer_fills_named_text_column(dtype, tmp_path):
    truth, frame = create_shifts()
    labels = (truth.output > 15 if dtype == "boolean" else truth.crew).astype(dtype)
    frame["crew"] = labels.mask(labels.index % 10 == 7)
    Imputer(columns=["crew"]).fit(frame).save(tmp_path)
    filled = load(tmp_path).transform(frame)
    assert filled.crew.dtype == labels.dtype
    assert filled.crew.notna().all()
    assert (filled.crew == labels).mean() > 0.96
    assert_series_equal(filled.output, frame.output)
