"""Tests that data whose labels could not be restored is rejected."""

import collections

import dask.array
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy import nan

from jaximpute import impute
from jaximpute.errors import DataError


class Quantity(np.ndarray):
    units = "m"


class Relation:
    @property
    def columns(self):
        raise AssertionError("A query was run.")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1, nan, 3]}, r"dict .* pandas.DataFrame\(data\)"),
        (np.zeros(3, [("t", int), ("x", float)]), "numpy.ndarray .* named columns"),
        (np.zeros(3).view(Quantity), "Quantity .* units"),
        (Relation(), "Relation .* Convert it"),
        (dask.array.zeros(3), "dask.Array .* .compute"),
        (pa.table({"x": [1.0]}).to_reader(), "pyarrow.RecordBatchReader"),
        ([pd.DataFrame({"x": [1, nan, 3]})] * 2, "list of pandas.DataFrame .* one table"),
        ([pd.Series([1, nan, 3])] * 2, "list of pandas.Series"),
        ([collections.namedtuple("Row", "t x")(0, 1)], "list of .*Row"),
        (pa.table([[1], [2]], ["x", "x"]), "Two columns are named 'x'"),
        (pl.DataFrame(), "no rows"),
        ([[1, 2], [3]], "parts differ in shape"),
    ],
)
def test_impute_rejects_unsupported_data(data, message):
    with pytest.raises(DataError, match=message):
        impute(data)
