"""Tests that pandas data is returned unchanged, apart from its gaps."""

import numpy as np
import pandas as pd
from numpy import nan
from pandas.testing import assert_frame_equal, assert_series_equal

from jaximpute import Imputer, impute


def test_impute_preserves_observations_index_and_dtypes():
    dates = ["2026-01-03", "2026-01-01", "2026-01-01", "2026-01-02", "2026-01-02"]
    frame = pd.DataFrame(
        {
            "id": pd.Categorical(list("babab")),
            "time": pd.to_datetime(dates, utc=True),
            "001001": [0.1, 16777217, 1e12 + 0.5, nan, nan],
            "float32": np.array([3, 7, 1, nan, nan], np.float32),
            "count": pd.array([4, 2**60 + 1, 1, 2, None], "Int64"),
            "objects": np.array([3, 1.5, 1, "2", None], object),
            "texts": ["3.0", "1", "1", "", "n/a"],
            "note": ["x", None, "NA", "y", "5"],
            "zip": ["01234", None, "00501", "99999", "12345"],
            "flag": [True, False, True, True, False],
        },
        index=[9, 9, 3, 1, 0],
    )
    original = frame.copy()
    filled = impute(frame, id="id")
    assert_frame_equal(frame, original)
    assert_series_equal(filled.dtypes, frame.dtypes)
    assert_frame_equal(filled.iloc[:3], frame.iloc[:3], check_exact=True)
    assert_frame_equal(filled[["note", "zip", "flag"]], frame[["note", "zip", "flag"]])
    assert filled.iloc[4][["float32", "objects", "texts"]].tolist() == [2, 2, "2"]
    assert filled[["001001", "count"]].notna().all(axis=None)


def test_impute_accepts_sparse_huge_and_object_columns():
    frame = pd.DataFrame(
        {
            "sparse": pd.arrays.SparseArray([1, nan, 3]),
            "huge": [1e200, nan, 3e200],
            "objects": [b"\xff", None, {}],
            "names": ["May 1", "June 2", "x"],
        }
    )
    expected = frame.assign(sparse=pd.arrays.SparseArray([1.0, 2, 3]), huge=[1e200, 2e200, 3e200])
    assert_frame_equal(impute(frame), expected)


def test_impute_uses_duration_index_of_series():
    series = pd.Series([0, nan, 10], pd.to_timedelta([0, 1, 10], "h"), name="x")
    assert_series_equal(impute(series), series.fillna(1))


def test_fit_transform_returns_complete_frame_unchanged():
    frame = pd.DataFrame({"a": np.sin(np.arange(200) / 9), "b": np.arange(200) % 7})
    imputer = Imputer()
    assert_frame_equal(imputer.fit_transform(frame), frame)
    assert (imputer.report_.linear_mae > 0).all()


def test_transform_matches_columns_by_name():
    frame = pd.DataFrame({"a": [1, nan, 3, 4], "b": [2, 4, nan, 8]})
    filled = Imputer("linear").fit(frame).transform(frame[["b", "a"]])
    assert filled.b.tolist() == [2, 4, 6, 8]
