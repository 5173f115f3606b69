"""Tests that an xarray gets the fills of the equivalent pandas table, in its own structure."""

import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpy import nan
from table_helpers import impute_linear

from jaximpute import CurveImputer, Imputer, impute, inspect, load
from jaximpute.errors import DataError, DataWarning, OptionError

ELAPSED_HOURS = np.delete(np.arange(100.0), [7, 8, 60])
TIMES = pd.Timestamp("2026-01-01") + pd.to_timedelta(ELAPSED_HOURS, "h")
STATIONS = ["pier", "bay", "weir"]


def create_walks(**coords):
    """Return random walks at different levels, whose first and last values are observed."""
    rng = np.random.default_rng(0)
    shape = (len(TIMES), *map(len, coords.values()))
    values = rng.normal(size=shape).cumsum(0) + rng.normal(0, 20, shape[1:])
    values[1:-1][rng.random(values[1:-1].shape) < 0.15] = nan
    return xr.DataArray(values, {"time": TIMES, **coords}, name="level", attrs={"units": "m"})


def remove_time(array):
    return array.drop_vars("time").rename(time="step")


def assert_is_interpolation(filled, data):
    """Compare values with xarray's linear interpolation of `data`, and metadata exactly."""
    expected = data.interpolate_na("time", keep_attrs=True)
    xr.testing.assert_allclose(filled, expected, atol=1e-4)
    xr.testing.assert_identical(filled * 0, expected * 0)


@pytest.fixture
def array():
    return create_walks(station=STATIONS)


@pytest.fixture
def dataset():
    return create_walks(station=STATIONS, variable=["temp", "flow"]).to_dataset("variable")


@pytest.mark.slow
def test_imputer_treats_matrix_as_wide_table(array):
    frame = array.to_pandas()
    imputer = Imputer("gaussian").fit(frame)
    np.testing.assert_array_equal(impute(array.T, method="gaussian"), imputer.transform(frame).T)
    np.testing.assert_array_equal(imputer.interval(array.T)[0], imputer.interval(frame)[0].T)
    np.testing.assert_array_equal(imputer.sample(array, 1)[0], imputer.sample(frame, 1)[0])
    pd.testing.assert_frame_equal(inspect(array), inspect(frame))


@pytest.mark.slow
def test_imputer_treats_dataset_as_table_of_stations(dataset, tmp_path):
    frame = dataset.to_dataframe().reset_index()
    expected = impute(frame, method="gaussian", id="station")
    imputer = Imputer("gaussian")
    filled = imputer.fit_transform(dataset)
    pd.testing.assert_frame_equal(filled.to_dataframe().reset_index(), expected)

    imputer.save(tmp_path)
    imputer = load(tmp_path)
    pd.testing.assert_frame_equal(imputer.transform(frame), expected)
    cube = imputer.transform(dataset.to_dataarray().transpose("station", "time", "variable"))
    unstacked = cube.to_dataset("variable").transpose("time", ...)
    xr.testing.assert_equal(unstacked, imputer.transform(dataset))
    assert imputer.transform(dataset.sel(station="bay")).temp.notnull().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coords", "options", "subjects", "columns"),
    [
        ({"station": ["a", "b"], "variable": ["u", "v"]}, {}, ["station"], ["u", "v"]),
        ({"lat": [50.0, 51.0], "lon": [1.0, 2.0, 3.0]}, {}, ["lat", "lon"], ["level"]),
        ({"station": ["a"], "gas": ["u", "v"]}, {}, [], ["u, a", "v, a"]),
        ({"station": ["a", "b"], "gas": ["u", "v"]}, {"id": "station"}, ["station"], ["u", "v"]),
        ({"station": ["a", "b"]}, {"independent": True}, ["station"], ["level"]),
    ],
)
def test_impute_is_invariant_to_dimension_order(coords, options, subjects, columns):
    data = create_walks(**coords)
    roles = inspect(data, **options).role
    assert roles.index[roles == "subject"].tolist() == subjects
    assert roles.index[roles == "filled"].tolist() == columns
    for dims in itertools.permutations(data.dims):
        transposed = data.transpose(*dims)
        assert_is_interpolation(impute_linear(transposed, **options), transposed)


@pytest.fixture
def mixed_dataset(dataset):
    """Return a dataset whose variables differ in their dimensions, dtypes and metadata."""
    dataset = dataset.assign(
        temp=dataset.temp.astype(np.float32).T.assign_attrs(units="K"),
        tide=create_walks().assign_attrs(units="m"),
        depth=create_walks(layer=[1, 2]),
        height=("station", [1, nan, 3]),
        count=("time", np.arange(len(TIMES), dtype=np.int16)),
        note=("time", ["calm"] * len(TIMES)),
        exported=("time", TIMES),
    ).assign_coords(lat=("station", [1, 2, 3]), hour=("time", TIMES.hour), run=7)
    for item in (dataset, dataset.temp, dataset.time):
        item.encoding["zlib"] = True
    return dataset


def test_impute_preserves_other_variables_and_metadata(mixed_dataset):
    original = mixed_dataset.copy(deep=True)
    with pytest.warns(DataWarning, match="do not lie along the time: height"):
        filled = impute_linear(mixed_dataset)
    xr.testing.assert_identical(mixed_dataset, original)
    filled_names = ["temp", "flow", "tide", "depth"]
    assert_is_interpolation(filled[filled_names], original[filled_names])
    xr.testing.assert_identical(filled.drop_vars(filled_names), original.drop_vars(filled_names))
    assert filled.dtypes == original.dtypes
    assert list(filled.variables) == list(mixed_dataset.variables)
    assert filled.temp.attrs == {"units": "K"}
    assert filled.temp.encoding == filled.time.encoding == filled.encoding == {"zlib": True}


def test_impute_applies_column_options_to_variables(mixed_dataset):
    filled = impute_linear(
        mixed_dataset, columns="temp", ignore=["height", "depth"], kinds={"temp": "amount"}
    )
    assert_is_interpolation(filled.temp, mixed_dataset.temp)
    xr.testing.assert_identical(filled.drop_vars("temp"), mixed_dataset.drop_vars("temp"))


def test_fit_transform_fills_shared_variable_once(dataset):
    dataset["tide"] = create_walks()
    imputer = Imputer("linear", id="station")
    assert_is_interpolation(imputer.fit_transform(dataset), dataset)
    assert imputer.report_.gaps.tide == dataset.tide.isnull().sum()


def test_transform_rejects_new_gaps_in_shared_variable(dataset):
    tide = create_walks()
    imputer = Imputer("linear", id="station").fit(dataset.assign(tide=tide.interpolate_na("time")))
    assert imputer.report_.index.tolist() == ["temp", "flow", "tide"]
    with pytest.raises(DataError, match="'tide' has gaps, but is not given for each 'station'"):
        imputer.transform(dataset.assign(tide=tide))


@pytest.mark.slow
def test_impute_finds_time_in_any_coordinate(array):
    expected = impute_linear(array)
    unindexed = remove_time(array)
    station_times = (("step", "station"), ELAPSED_HOURS[:, None] + [0, 1, 2])
    variants = [
        (array.rename(time="when"), {}),
        (array.assign_coords(time=ELAPSED_HOURS), {}),
        (array.assign_coords(time=TIMES.tz_localize("Asia/Tokyo")), {}),
        (array.assign_coords(time=TIMES - TIMES[0]).rename(time="lead"), {}),
        (unindexed.assign_coords(valid=("step", TIMES), built=("station", TIMES[:3])), {}),
        (unindexed.assign_coords(age=("step", ELAPSED_HOURS)), {"time": "age"}),
        (unindexed.assign_coords(t=station_times), {"time": "t", "id": "station"}),
        (array.assign_coords(code=("station", [7, 8, 9])), {"id": "code"}),
        (array.chunk(time=10), {}),
    ]
    for data, options in variants:
        filled = impute_linear(data, **options)
        np.testing.assert_allclose(filled, expected, atol=1e-4)
        xr.testing.assert_identical(filled, data.copy(data=filled.values))
    xr.testing.assert_identical(impute_linear(array[::-1]), expected[::-1])


def test_impute_spaces_steps_equally_without_time_coordinate(array):
    expected = impute_linear(array.values).T
    np.testing.assert_array_equal(impute_linear(array.T, time=False), expected)
    np.testing.assert_array_equal(impute_linear(remove_time(array).T, time="step"), expected)
    assert impute_linear(xr.DataArray([1, nan, 3])).values.tolist() == [1, 2, 3]


def test_transform_accepts_array_when_fitted_on_unnamed_index(array):
    imputer = Imputer("linear").fit(array.to_pandas().rename_axis(None))
    assert_is_interpolation(imputer.transform(array.T), array.T)


def test_impute_uses_360_day_calendar():
    times = xr.date_range("2001-02-28", periods=5, calendar="360_day", use_cftime=True)
    data = xr.DataArray([0, nan, 4], {"when": times[[0, 1, 4]]})
    xr.testing.assert_identical(impute_linear(data), data.copy(data=[0, 1, 4.0]))


@pytest.mark.parametrize("step", [1, -1])
def test_impute_adds_absent_times(dataset, step):
    order = slice(None, None, step)
    dataset = dataset.assign(height=("station", [1, 2, 3])).isel(time=order)
    dataset.time.attrs["long_name"] = "end of the hour"
    filled = impute_linear(dataset, add_rows=True)
    expected = dataset.reindex(time=pd.date_range(TIMES[0], TIMES[-1], freq="h"))
    assert_is_interpolation(filled.isel(time=order), expected)
    assert filled.time.attrs == dataset.time.attrs
    assert filled.time.dtype == dataset.time.dtype


def test_impute_adds_times_to_non_dimension_coordinate():
    coords = {"time": ("obs", [0, 1, 2, 3, 5]), "obs": list("abcde")}
    filled = impute_linear(xr.DataArray([0, 1, nan, 3, 5], coords, "obs"), add_rows=True)
    assert filled.values.tolist() == filled.time.values.tolist() == [0, 1, 2, 3, 4, 5]
    assert filled.obs.isnull().values.tolist() == [False] * 4 + [True, False]


def test_impute_skips_subject_without_observations():
    grid = create_walks(lat=[50.0, 51.0], lon=[1.0, 2.0])
    grid[:, 0, 1] = nan
    with pytest.warns(DataWarning, match="1 subject.* no reading"):
        filled = impute_linear(grid)
        filled_with_sentinels = impute_linear(grid.fillna(-999).chunk(), missing=-999)
    assert_is_interpolation(filled, grid)
    xr.testing.assert_identical(filled_with_sentinels, filled.fillna(-999))


def test_impute_warns_when_subject_lacks_variable(dataset):
    dataset.flow.loc[{"station": "bay"}] = nan
    with pytest.warns(DataWarning, match="no reading of flow"):
        assert impute_linear(dataset).flow.notnull().all()


def test_impute_requires_id_of_stacked_stations(array):
    stacked = array.stack(obs=["station", "time"])
    tabular = array.to_dataframe().reset_index().to_xarray()
    for data in (stacked, stacked.reset_index("obs"), tabular):
        with pytest.raises(DataError, match="id='station'"):
            impute_linear(data)
    filled = impute_linear(stacked, id="station")
    assert_is_interpolation(filled.unstack().T.sel(station=array.station), array)


@pytest.mark.slow
@pytest.mark.usefixtures("small_networks")
def test_predict_aligns_labels_by_station():
    stations = list("hgfedcba")
    values = np.repeat([[0.0], [1.0]] * 4, 2, axis=1)
    data = xr.DataArray(values, {"station": stations, "time": [0, 1]})
    labels = xr.DataArray(["low", "high"] * 4, {"station": stations})
    imputer = Imputer("gru-d", id="station", task="classification", steps=100)
    imputer.fit(data, labels[::-1])
    xr.testing.assert_equal(imputer.predict(data), labels)
    xr.testing.assert_equal(imputer.predict_proba(data).idxmax("class"), labels)
    frame = pl.from_pandas(data.to_dataframe("0").reset_index())
    assert imputer.predict(frame).tolist() == labels.values.tolist()


@pytest.mark.parametrize(
    ("modify", "options", "message"),
    [
        (remove_time, {}, "No dimension .* `time='step'`"),
        (lambda data: data.isel(time=1), {}, "No dimension can be identified as the time"),
        (lambda data: data.isel(time=1), {"time": "time"}, "does not lie along one dimension"),
        (
            lambda data: data.assign_coords(station=TIMES[:3]),
            {},
            "Several .* `time='time'` or `time='station'`",
        ),
        (xr.DataArray.copy, {"time": "when"}, "or coordinate 'when'. It has: time, station"),
        (lambda data: data.assign_coords(station=list("aab")), {"id": "station"}, "repeated"),
        (xr.DataArray.copy, {"id": "time"}, "is given two roles"),
        (xr.DataArray.copy, {"variable": "station", "value": "level"}, "long format"),
        (
            lambda data: data.expand_dims(member=1000),
            {},
            r"3,000 series .* `id=\['member', 'station'\]`",
        ),
        (lambda data: data[0, 0], {}, "no dimension"),
        (lambda data: data[:0], {}, "empty"),
        (lambda data: data.variable, {}, "xarray.Variable .* dimensions"),
    ],
)
def test_impute_rejects_ambiguous_layout(array, modify, options, message):
    with pytest.raises((DataError, OptionError), match=message):
        impute(modify(array), **options)


def test_curve_imputer_rejects_xarray(array):
    with pytest.raises(DataError, match=r"not a xarray.DataArray. Convert it with .to_dataframe"):
        CurveImputer().fit(array)
