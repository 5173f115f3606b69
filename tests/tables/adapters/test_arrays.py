"""Tests of the adapter for arrays."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from table_helpers import impute_linear

from jaximpute import Imputer, impute
from jaximpute.errors import DataError

MATRIX = np.array([[1, 2], [nan, 4], [3, nan], [4, 8]])


@pytest.mark.parametrize("shape", [(3,), (3, 1), (1, 3, 1)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_impute_preserves_shape_and_dtype(shape, dtype):
    data = np.array([1000, nan, 1002], dtype).reshape(shape)
    data.flags.writeable = False
    expected = np.array([1000, 1001, 1002], dtype).reshape(shape)
    np.testing.assert_array_equal(impute(data), expected, strict=True)


def test_impute_fills_masked_cells():
    assert impute(np.ma.masked_equal([1, 7, 3], 7)).tolist() == [1, 2, 3]


def test_impute_accepts_single_row():
    assert impute(np.array([[1.0, 2.0]])).tolist() == [[1, 2]]


def test_impute_rejects_array_beyond_size_limit():
    with pytest.raises(DataError, match="beyond the limit"):
        impute_linear(np.broadcast_to(1.0, (10**9, 10)))


def test_imputer_works_in_cloned_pipeline():
    pipeline = clone(make_pipeline(Imputer("linear"), LinearRegression()))
    pipeline.set_output(transform="pandas").fit(MATRIX, [1, 2, 3, 4])
    np.testing.assert_allclose(pipeline.predict(MATRIX), [1, 2, 3, 4])
    assert isinstance(pipeline[0].transform(MATRIX), pd.DataFrame)
    assert pipeline[0].n_features_in_ == 2


def test_transform_raises_before_fit():
    with pytest.raises(ValueError, match="not fitted"):
        Imputer().transform(MATRIX)
