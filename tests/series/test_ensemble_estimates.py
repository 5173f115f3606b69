"""The dense path of `EnsembleEstimates`, and its handling of shifted columns."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from jaximpute import Imputer, gap_statistics
from jaximpute.errors import DataError, DataWarning
from jaximpute.estimators.pipeline import fit_and_impute
from jaximpute.tables.scaling import Scaling


def make_frame(dtype="float64"):
    """Return two random walks and a constant column, with 30% of the cells missing."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(120, 2)).cumsum(axis=0), columns=["a", "b"])
    frame["constant"] = 3.0
    return frame.mask(rng.random(frame.shape) < 0.3).astype(dtype)


@pytest.mark.parametrize("method", ["linear", "mean", "gaussian", "auto"])
def test_dense_fill_equals_per_cell_fill(method):
    estimates = fit_and_impute(Imputer(method), make_frame()).estimates
    dense = np.column_stack(estimates.dense_fill)
    np.testing.assert_array_equal(dense[estimates.target_mask], estimates.fill)


def test_transform_with_fixed_weights_skips_gap_description(monkeypatch):
    frame = make_frame()
    imputer = Imputer("mean").fit(frame)
    monkeypatch.setattr(
        gap_statistics, "describe_gaps", lambda *_: pytest.fail("describe_gaps was called.")
    )
    assert_frame_equal(imputer.transform(frame), frame.fillna(frame.mean()), atol=1e-5)


def test_transform_interpolates_shifted_column():
    frame = make_frame()
    shifted = frame.assign(a=frame.a + 1000)
    expected = shifted.assign(a=shifted.a.interpolate(limit_direction="both")).fillna(frame.mean())
    with pytest.warns(DataWarning, match="other units"):
        actual = Imputer("mean").fit(frame).transform(shifted)
    assert_frame_equal(actual, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_transform_keeps_missing_code_in_unfilled_cell(dtype):
    values = np.array([0.1, -999.9, 0.3, 0.4, 0.7, -999.9], dtype)
    frame = pd.DataFrame({"t": [5, 4, 3, 2, 1, 0], "x": values})
    actual = Imputer("linear", time="t", missing=-999.9, extrapolate=False).fit_transform(frame)
    assert actual.x.dtype == dtype
    assert actual.x[1] == pytest.approx(0.2, abs=1e-6)
    assert_frame_equal(actual.drop(1), frame.drop(1), check_exact=True)


def test_transform_rejects_missing_code_in_float32_column():
    frame = make_frame("float32")
    with pytest.raises(DataError, match="-9999 in 'a'"):
        Imputer("linear").fit(frame).transform(frame.fillna({"a": -9999}))


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        pytest.param(lambda x: x, False, id="same"),
        pytest.param(lambda x: np.append(x, 1e6), False, id="spike"),
        pytest.param(lambda x: x[:4] + 100, False, id="few observations"),
        pytest.param(lambda x: x * np.nan, False, id="no observations"),
        pytest.param(lambda x: x + 100, True, id="offset"),
        pytest.param(lambda x: x * 100 - np.median(x * 100), True, id="scaled up"),
        pytest.param(lambda x: x / 1000, True, id="scaled down"),
    ],
)
def test_scaling_detects_distribution_shift(transform, expected):
    values = np.random.default_rng(0).normal(size=200)
    scaling = Scaling.fit(values[:, None])
    assert scaling.find_shifted_variables(transform(values)[:, None]).tolist() == [expected]
