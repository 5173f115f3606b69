"""Gaps across which a series steps to another level."""

import numpy as np
import pandas as pd
import pytest

from jaximpute import Imputer, impute
from jaximpute.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error::jaximpute.errors.DataWarning")


def make_step():
    """Return a random walk that rises by 60 within the gap at rows 100 to 105."""
    values = np.random.default_rng(0).normal(size=300).cumsum()
    values[103:] += 60
    values[100:106] = np.nan
    return values


def test_transform_uses_an_end_at_a_stock_split(read_case):
    table = read_case("split")
    imputer = Imputer("gaussian").fit(table)
    with pytest.warns(DataWarning, match=r"Filled 1 cells from one end .*1 gap in Close"):
        filled = imputer.transform(table)
    lower, upper = imputer.interval(table)
    assert filled.Close[150] in (373.61, 36.81)
    assert 0 <= lower.Close[150] < 36.81 and upper.Close[150] > 373.61
    expected = [[None, "Close", "2024-07-30", "2024-07-30", "jump"]]
    assert imputer.diagnose(table).to_numpy().tolist() == expected


def test_transform_keeps_the_norm_of_a_quaternion_across_a_sign_change(read_case):
    with pytest.warns(DataWarning, match="4 gaps in qw, qx, qy, qz"):
        filled = impute(read_case("quaternion"), method="linear", time="t")
    np.testing.assert_allclose(np.linalg.norm(filled.drop(columns="t"), axis=1), 1, atol=1e-3)


def test_transform_finds_a_jump_that_the_fit_did_not_see():
    values = make_step()
    imputer = Imputer("linear").fit(np.random.default_rng(1).normal(size=5000).cumsum())
    with pytest.warns(DataWarning, match="jump"):
        filled = imputer.transform(values)
    assert filled[100:106].tolist() == [values[99]] * 3 + [values[106]] * 3


def test_transform_steps_where_an_observed_state_changes():
    table = pd.DataFrame({"flow": make_step(), "pump": (np.arange(300) > 100).astype(int)})
    with pytest.warns(DataWarning, match="jump"):
        filled = impute(table, method="linear")
    assert filled.flow[100:106].tolist() == [table.flow[99]] + [table.flow[106]] * 5


def test_sample_steps_at_a_random_row_of_a_jump():
    values = make_step()
    draws = np.array(Imputer("linear").fit(values).sample(values, 30))[:, 100:106]
    assert set(draws.ravel()) == {values[99], values[106]}
    assert (np.diff(draws) >= 0).all()
    assert len(np.unique(draws, axis=0)) > 3


def test_transform_ignores_a_jump_with_a_causal_method():
    values = make_step()
    np.testing.assert_allclose(impute(values, method="last")[100:106], values[99], atol=1e-3)


def test_diagnose_finds_no_jump_in_a_large_subject():
    rng = np.random.default_rng(0)
    panel = rng.normal(size=(40, 100, 1)).cumsum(axis=1)
    panel[0] = 1000 * (np.arange(100)[:, None] + panel[0] / 10)
    panel[rng.random(panel.shape) < 0.2] = np.nan
    assert Imputer("linear").fit(panel).diagnose(panel).empty


def test_diagnose_finds_no_jump_beside_an_outlier():
    values = np.random.default_rng(0).normal(size=300)
    values[100] = 40
    values[101] = np.nan
    assert Imputer("linear").fit(values).diagnose(values).empty


@pytest.mark.parametrize(
    ("name", "column", "rows", "center", "period", "tolerance"),
    [
        ("dateline", "lon", slice(96, 103), 180, 360, 0.5),
        ("wind_gap_at_seam", "wind_dir", slice(9, 10), 25, 360, 35),
        ("bedtime", "sleep_onset_h", slice(None), 0, 24, 2),
    ],
)
def test_transform_takes_the_shorter_arc_across_a_wrap(
    read_case, name, column, rows, center, period, tolerance
):
    filled = impute(read_case(name), method="linear")[column].loc[rows]
    distances = ((filled - center + period / 2) % period - period / 2).abs()
    assert (distances <= tolerance).all()


def test_diagnose_lists_the_subject_and_times_in_long_format():
    days = pd.date_range("2026-01-01", periods=300)
    table = pd.DataFrame({"site": "A", "day": days, "name": "x", "value": make_step()})
    imputer = Imputer("linear", time="day", id="site", variable="name", value="value").fit(table)
    assert imputer.diagnose(table).to_numpy().tolist() == [["A", "x", days[100], days[105], "jump"]]
