"""Tests that Polars and Arrow data gets the same fills as pandas data, in its own types."""

import datetime
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import run_python
from numpy import nan
from polars.testing import assert_frame_equal, assert_series_equal
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from table_helpers import impute_linear, parse_frame

from jaximpute import CurveImputer, Imputer, inspect, load
from jaximpute.errors import DataError
from jaximpute.series.labels import LabelEncoder
from jaximpute.tables.adapters import to_pandas_values

# 29 March is absent.
DATES = [datetime.date(2026, 3, day) for day in (26, 27, 28, 30, 31)]
NUMERIC_DTYPES = [
    pl.Int8,
    pl.UInt64,
    pl.Int128,
    pl.Float16,
    pl.Float32,
    pl.Decimal(10, 2),
    pl.String,
]
CONVERTERS = {
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "table": pa.Table.from_pandas,
    "batch": pa.RecordBatch.from_pandas,
}


def assert_cells_equal(table, expected):
    if isinstance(table, pl.LazyFrame):
        table = table.collect()
    pd.testing.assert_frame_equal(table.to_pandas(), expected, check_dtype=False, check_exact=True)


def create_frame_of_all_dtypes():
    """Return a Polars frame of `DATES`, with a gap in the second row."""
    numbers = pl.Series([10, None, 30, 50, 60])
    labels = ["u"] * 5
    numeric_columns = {str(dtype): numbers.cast(dtype) for dtype in NUMERIC_DTYPES}
    other_columns = {
        "large": pl.Series([2**60 + 1, None, *[2**60 + 1] * 3]),
        "enum": pl.Series(labels, dtype=pl.Enum(["v", "u"])),
        "category": pl.Series(labels, dtype=pl.Categorical),
        "flag": [True, None, False, True, True],
        "list": [[1.0, nan], None, [], [None], [2.0]],
        "struct": pl.Series([{"a": "u"}] * 5, dtype=pl.Struct({"a": pl.Enum(["u"])})),
        "bytes": [b"\xff", None, b"a", b"b", b"c"],
        "clock": [datetime.time(1, 2, 3, 4)] * 5,
        "duration": [datetime.timedelta(1)] * 5,
        "export": pl.Series([2**60 + 1] * 5).cast(pl.Datetime("ns", "Asia/Tokyo")),
    }
    return pl.DataFrame({"day": DATES, **numeric_columns, **other_columns})


@pytest.fixture(scope="module")
def stations():
    rng = np.random.default_rng(0)
    hours = np.delete(np.arange(150), [7, 8, 90])
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(hours, "h")
    frame = pd.DataFrame({"site": np.repeat(["b", "a"], len(times)), "when": np.tile(times, 2)})
    walks = rng.normal(size=(len(frame), 2)).cumsum(0)
    frame[["x", "y"]] = np.where(rng.random(walks.shape) < 0.1, nan, walks)
    return frame.sample(frac=1, random_state=0, ignore_index=True)


@pytest.fixture(scope="module")
def fitted_imputer(stations):
    return Imputer("linear", id="site").fit(stations)


@pytest.mark.slow
@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_imputer_results_match_pandas(convert, stations, fitted_imputer):
    def compute_results(data):
        return [
            fitted_imputer.transform(data),
            *fitted_imputer.interval(data),
            *fitted_imputer.sample(data, 1),
        ]

    data = convert(stations)
    for table, expected in zip(compute_results(data), compute_results(stations), strict=True):
        assert type(table) is type(data)
        assert_cells_equal(table, expected)
    pd.testing.assert_frame_equal(inspect(data, id="site"), inspect(stations, id="site"))


def test_fit_on_polars_matches_pandas(stations, fitted_imputer, tmp_path):
    imputer = Imputer("linear", id="site").fit(pl.from_pandas(stations))
    assert imputer.feature_names_in_.tolist() == list(stations)
    imputer.save(tmp_path)
    expected = fitted_imputer.transform(stations)
    pd.testing.assert_frame_equal(load(tmp_path).transform(stations), expected)


def test_impute_detects_subjects_in_polars(stations):
    with pytest.raises(DataError, match="id='site'"):
        impute_linear(pl.from_pandas(stations))


@pytest.mark.parametrize("is_long", [False, True])
def test_impute_adds_same_rows_as_for_pandas(stations, is_long):
    frame = stations
    options = {"id": "site", "time": "when", "add_rows": True}
    if is_long:
        frame = stations.melt(["site", "when"]).dropna(ignore_index=True)
        options |= {"variable": "variable", "value": "value"}
    expected = impute_linear(frame, **options)
    for convert in (pl.from_pandas, pa.Table.from_pandas):
        assert_cells_equal(impute_linear(convert(frame), **options), expected)


@pytest.mark.parametrize("add_rows", [False, True])
def test_impute_preserves_polars_dtypes(add_rows):
    frame = create_frame_of_all_dtypes()
    python_object = object()
    objects = pl.Series([python_object] * 5, dtype=pl.Object)
    filled = impute_linear(frame.with_columns(objects=objects), add_rows=add_rows)

    assert filled["objects"].to_list() == [python_object] * (6 if add_rows else 5)
    filled = filled.drop("objects")
    assert filled.schema == frame.schema
    fills = [pl.col(str(dtype)).fill_null(pl.lit(20).cast(dtype)) for dtype in NUMERIC_DTYPES]
    expected = frame.with_columns(fills, large=2**60 + 1)
    assert_frame_equal(filled.filter(pl.col("day").is_in(DATES)), expected, check_exact=True)
    if add_rows:
        added_row = filled.row(3, named=True)
        assert {float(added_row[str(dtype)]) for dtype in NUMERIC_DTYPES} == {40}
        assert added_row["day"] == datetime.date(2026, 3, 29)
        assert added_row["enum"] == "u"
        assert added_row["list"] is None


@pytest.mark.parametrize("add_rows", [False, True])
def test_impute_preserves_arrow_schema(add_rows):
    times = pd.DatetimeIndex(DATES).tz_localize("Europe/Berlin")
    columns = {
        "when": pa.array(times, pa.timestamp("s", "Europe/Berlin")),
        "x": pa.chunked_array([[1, None], [3, 3, 3]], pa.int16()),
        "price": pa.array([Decimal("1.10"), None, *[Decimal("1.30")] * 3], pa.decimal128(4, 2)),
        "site": pa.array(["a"] * 5).dictionary_encode(),
        "note": pa.array(["b", None, "c", "d", "e"]),
        "key": pa.array([b"\xff\xfe"] * 5, pa.binary(2)),
        "tags": pa.array([[("k", 1)]] * 5, pa.map_(pa.string(), pa.int8())),
        "nulls": pa.nulls(5),
        "clock": pa.array([1] * 5, pa.time64("ns")),
        "born": pa.array([DATES[0]] * 5, pa.date64()),
    }
    fields = [
        pa.field(name, column.type, nullable=name != "when", metadata={"unit": name})
        for name, column in columns.items()
    ]
    table = pa.table(columns, pa.schema(fields, {"source": "pier"}))
    filled = impute_linear(table, ignore="nulls", add_rows=add_rows)

    assert filled.schema.equals(table.schema, check_metadata=True)
    assert len(filled) == (6 if add_rows else 5)
    # Python's `time` cannot represent a nanosecond, so that column is compared as integers.
    assert filled["clock"].cast(pa.int64()).to_pylist() == [1] * len(filled)
    rows = table.drop_columns("clock").to_pylist()
    filled_rows = filled.drop_columns("clock").to_pylist()
    assert filled_rows[1] == rows[1] | {"x": 2, "price": Decimal("1.20")}
    assert filled_rows[2] == rows[2]
    if not add_rows:  # An unfilled column is not copied.
        assert filled["note"].chunk(0).buffers()[2].address == columns["note"].buffers()[2].address


def test_impute_preserves_pandas_index_of_arrow_table(stations):
    indexed = stations.set_index(["site", "when"])
    filled = impute_linear(pa.Table.from_pandas(indexed), add_rows=True)
    pd.testing.assert_frame_equal(filled.to_pandas(), impute_linear(indexed, add_rows=True))


def test_impute_adds_years_to_pandas_index_of_arrow_table():
    frame = pd.DataFrame({"x": [0, 1, 2, 4]}, pd.Index([2000, 2001, 2002, 2004], name="year"))
    filled = impute_linear(pa.Table.from_pandas(frame), add_rows=True)
    assert filled["year"].to_pylist() == list(range(2000, 2005))


def test_transform_uses_time_column_when_fitted_on_time_index():
    indexed = pd.DataFrame({"x": [0, nan, 2, 4, 5]}, pd.DatetimeIndex(DATES))
    imputer = Imputer("linear", add_rows=True).fit(indexed)
    filled_table = imputer.transform(pa.Table.from_pandas(indexed))
    assert filled_table.to_pandas().equals(imputer.transform(indexed))

    frame = pl.DataFrame({"": DATES, "x": [0, None, 2, 4, 5]})
    expected_rows = [(datetime.date(2026, 3, 26 + step), step) for step in range(6)]
    assert imputer.transform(frame).rows() == expected_rows
    with pytest.raises(DataError, match="one column of times"):
        imputer.transform(frame.select("x"))


def test_impute_preserves_null_or_nan_of_unfilled_gap():
    frame = pl.DataFrame({"x": [0, nan, 2, None, 4, nan, None, 7]}, strict=False)
    expected = pl.DataFrame({"x": [0, 1, 2, 3, 4, nan, None, 7]}, strict=False)
    assert_frame_equal(impute_linear(frame, max_gap=1), expected)


def test_fit_transform_preserves_dtype_of_labels():
    states = ["on"] * 15 + [None] + ["on"] * 4 + ["off"] * 20
    frame = pl.DataFrame({"state": pl.Series(states, dtype=pl.Enum(["off", "on"]))})
    frame = frame.with_columns(flag=pl.col("state") == "on", text=pl.col("state").cast(pl.String))
    imputer = Imputer("last", columns=frame.columns)
    assert_frame_equal(imputer.fit_transform(frame), frame.fill_null(strategy="forward"))


def test_transform_rejects_enum_that_lacks_label():
    frame = pl.DataFrame({"t": [0, 1] * 2, "name": list("aabb"), "x": [1, 2, 3, 4]})
    imputer = Imputer("linear", time="t", variable="name", value="x").fit(frame)
    with pytest.raises(DataError, match="label 'b', which its Enum lacks"):
        imputer.transform(frame[:2].cast({"name": pl.Enum(["a"])}))


def test_impute_preserves_type_of_single_column():
    series = pl.Series("x", [1, None, 3], pl.Int32)
    assert_series_equal(impute_linear(series), pl.Series("x", [1, 2, 3], pl.Int32))
    assert not hasattr(Imputer("linear").fit(series), "feature_names_in_")
    assert impute_linear(pa.array([1, None, 3], pa.int8())).equals(pa.array([1, 2, 3], pa.int8()))
    chunked = pa.chunked_array([[1.0, None], [3.0]])
    assert impute_linear(chunked).equals(pa.chunked_array([[1.0, 2.0, 3.0]]))


def test_set_output_selects_library():
    frame = pl.DataFrame({"x": [1.0, None, 3.0]})
    expected = pl.DataFrame({"x": [1.0, 2.0, 3.0]})
    imputer = Imputer("linear").set_output(transform="polars")
    for data in (frame, frame.lazy(), frame["x"], frame.to_pandas(), frame.to_arrow()):
        assert_frame_equal(imputer.fit_transform(data), expected)
    assert imputer.fit_transform(frame.to_numpy()).to_dict(as_series=False) == {"0": [1, 2, 3]}
    assert imputer.set_output(transform="pandas").fit_transform(frame).equals(expected.to_pandas())


def test_set_output_works_in_polars_pipeline():
    frame = pl.DataFrame({"x": [1.0, None, 3.0]})
    pipeline = make_pipeline(Imputer("linear"), LinearRegression()).set_output(transform="polars")
    pipeline.fit(frame, pl.Series([2, 4, 6]))
    np.testing.assert_allclose(pipeline.predict(frame), [2, 4, 6])
    assert_frame_equal(pipeline[:-1].transform(frame), frame.fill_null(2.0))


@pytest.mark.parametrize(
    "labels", [pl.Series([3, None, 5]), pl.DataFrame({"y": [3, None, 5]}), pa.array([3, None, 5])]
)
def test_to_pandas_values_preserves_type_and_order_of_labels(labels):
    table = parse_frame(pl.DataFrame({"id": [2, 2, 1, 1, 0, 0], "x": range(6)}), id="id")
    encoder, codes = LabelEncoder.fit("classification", to_pandas_values(labels), table.row_index)
    assert repr(encoder.classes) == "(3, 5)"
    np.testing.assert_array_equal(codes, [1, nan, 0])


@pytest.mark.slow
@pytest.mark.parametrize("convert", [pl.DataFrame, pl.DataFrame.to_arrow], ids=["polars", "arrow"])
def test_curve_imputer_returns_table_of_same_library(convert):
    subjects, steps = np.divmod(np.arange(100), 5)
    visits = pl.DataFrame(
        {
            "id": pl.Series(subjects).cast(pl.UInt8),
            "time": pl.Series(20_000 + steps).cast(pl.Date),
            "value": subjects % 7 * steps,
        }
    )
    data = convert(visits)
    imputer = CurveImputer("pace").fit(data)
    times = visits["time"][:2]

    curves = imputer.predict(data, times)
    assert type(curves) is type(data)
    curves = pl.DataFrame(curves)
    assert curves.dtypes == [pl.UInt8, pl.Date, *[pl.Float64] * 3]
    expected = imputer.predict(visits.to_pandas(), times.to_list())
    assert_cells_equal(curves.drop("time"), expected.drop(columns="time"))

    draws = pl.DataFrame(imputer.sample(data, draws=1))
    assert draws.columns == ["draw", "id", "time", "value"]
    assert not draws.select("id", "time").is_duplicated().any()


def test_impute_names_extra_when_narwhals_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "narwhals.stable.v2", None)
    with pytest.raises(ImportError, match=r"pip install 'jaximpute\[frames\]'"):
        impute_linear(pl.Series([1, None, 3]))


@pytest.mark.slow
def test_impute_imports_no_optional_library_for_list():
    script = "import sys, jaximpute; jaximpute.impute([1, None, 3]); print(*sys.modules)"
    modules = set(run_python("-c", script).stdout.split())
    assert "jaximpute" in modules
    assert not modules & {"polars", "xarray"}
