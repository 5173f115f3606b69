"""Tests of the rows that are added for absent timestamps."""

import itertools

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from table_helpers import impute_linear, read_case

from jaximpute import Imputer


@pytest.mark.parametrize("zone", [None, "Europe/Rome"])
def test_absent_timestamps_are_reported_or_added(zone):
    index = pd.date_range("2026-03-28 22:00", periods=9, freq="h", tz=zone, name="t")
    complete = pd.DataFrame({"x": np.arange(9.0), "n": np.arange(9), "s": "a"}, index)
    frame = complete.assign(x=complete.x.mask(complete.x == 3)).drop(index[4:7])
    imputer = Imputer("linear")
    assert imputer.fit_transform(frame).x.iloc[3] == 3
    assert "3 absent timestamps" in imputer.report_.note["x"]
    assert_frame_equal(impute_linear(frame, add_rows=True), complete, check_freq=False)


def test_add_rows_preserves_unnamed_index():
    complete = pd.DataFrame({"x": np.arange(6.0)}, pd.date_range("2026-01-01", periods=6))
    filled = impute_linear(complete.drop(complete.index[2]), add_rows=True)
    assert_frame_equal(filled, complete, check_freq=False)


def test_add_rows_copies_only_attributes_of_subject():
    frame = pd.DataFrame(
        {"id": list("aaaabbb"), "t": [0, 1, 2, 4, 0, 1, 3], "x": 1.0, "note": list("pqrstuv")}
    )
    filled = impute_linear(frame.assign(town=frame.id * 2), id="id", time="t", add_rows=True)
    assert (filled.town == filled.id * 2).all()
    assert filled.note.isna().sum() == 2


@pytest.mark.parametrize("max_gap", [None, 1])
def test_add_rows_preserves_large_integers(max_gap):
    integers = 2**60 + 1 + 2**40 * np.array([1, 1001, 2003, 5005, 6007])
    frame = pd.DataFrame({"t": [0, 1, 2, 5, 6], "x": integers})
    imputer = Imputer("linear", time="t", add_rows=True, max_gap=max_gap).fit(frame)
    filled = imputer.transform(frame.assign(unfitted=integers))
    assert filled.x[frame.t].tolist() == integers.tolist()
    assert filled.unfitted[frame.t].tolist() == integers.tolist()


def test_fill_writes_start_and_end_of_added_rows(fill_case):
    flags = ["--missing", "-9999", "--time", "TIMESTAMP_START", "--add-rows"]
    lines = fill_case("ameriflux.csv", *flags).splitlines()[3:]
    timestamps = pd.date_range("2025-05-14", periods=97, freq="30min").strftime("%Y%m%d%H%M")
    assert [tuple(line.split(",")[:2]) for line in lines] == list(itertools.pairwise(timestamps))
    assert len(lines) == len(read_case("ameriflux.csv", comment="#")) + 2
