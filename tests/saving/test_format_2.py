"""Models that commit 95775aa saved, and its output for them. The fixtures are never regenerated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaximpute

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format-2"
TABLE_BY_MODEL = {
    "gaussian": "hourly.csv",
    "auto-network": "nonlinear.csv",
    "st-impute": "hourly.csv",
    "kinds": "kinds.csv",
    "side-by-side": "stations.csv",
    "common-course": "cohort.csv",
}
SLOW_MODELS = ("auto-network", "st-impute", "kinds")
# A value that lies between two levels can round to the other one.
DISCRETE_COLUMNS = ("count", "mode")


def assert_frames_match(actual, expected):
    """Compare to 0.5% of each column's standard deviation.

    Where the iterative solvers stop depends on the CPU and on the version of NumPy.
    """
    assert list(actual) == list(expected)
    for name, column in expected.items():
        if name in DISCRETE_COLUMNS:
            assert (actual[name] != column).sum() <= 1, name
        else:
            np.testing.assert_allclose(actual[name], column, atol=5e-3 * column.std(), err_msg=name)


@pytest.mark.filterwarnings("ignore:Left 1 cells")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in SLOW_MODELS else ())
        for name in TABLE_BY_MODEL
    ],
)
def test_load_reproduces_recorded_series_output(name):
    imputer = jaximpute.load(FIXTURES / "series" / name)
    table = pd.read_csv(FIXTURES / TABLE_BY_MODEL[name])
    recorded = pd.read_csv(FIXTURES / "series" / f"{name}.csv", index_col=["output", "row"])

    lower, upper = imputer.interval(table)
    (draw,) = imputer.sample(table, draws=1, seed=0)
    outputs = {"fill": imputer.transform(table), "lower": lower, "upper": upper, "draw": draw}

    for output_name, output in outputs.items():
        expected = recorded.loc[output_name]
        actual = output.loc[expected.index, expected.columns]
        assert_frames_match(actual, expected)


@pytest.mark.parametrize("name", ["pace", "sand"])
def test_load_reproduces_recorded_curves_with_covariates(name):
    imputer = jaximpute.load(FIXTURES / "curves" / name)
    visits = pd.read_csv(FIXTURES / "visits.csv")
    expected = pd.read_csv(FIXTURES / "curves" / f"{name}.csv")

    actual = imputer.predict(visits, times=[0, 2.5, 7, 10])

    assert_frames_match(actual, expected)
