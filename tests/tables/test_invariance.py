"""Tests of the changes to a table that must not change its fills."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from table_helpers import impute_linear

from jaximpute import Imputer

NAMES = ["a", "b", "c"]
# The method, the number of subjects, the number of steps, and the factor of a change of unit.
SETTINGS = [
    ("kalman", 2, 8, 1e-3),
    pytest.param("kalman", 1, 70, 37.0, marks=pytest.mark.slow),
    pytest.param("gaussian", 1, 45, 1e4, marks=pytest.mark.slow),
    pytest.param("gaussian", 4, 12, 0.3, marks=pytest.mark.slow),
    pytest.param("auto", 1, 70, 1e-3, marks=pytest.mark.slow),
    pytest.param("auto", 3, 40, 512.7, marks=pytest.mark.slow),
]


def create_table(subject_count, step_count):
    """Return three correlated variables, one of them skewed, with gaps and absent days."""
    rng = np.random.default_rng(step_count)
    shared_walk = rng.normal(size=(subject_count, step_count, 1)).cumsum(1)
    values = (shared_walk + rng.normal(size=(subject_count, step_count, 3))).reshape(-1, 3)
    values[:, 2] = np.exp(values[:, 2] / 3)
    values[rng.random(values.shape) < 0.2] = np.nan
    days = np.sort(rng.permutation(step_count + 3)[:step_count])
    return pd.DataFrame(values, columns=NAMES).assign(
        who=np.arange(subject_count).repeat(step_count),
        when=pd.Timestamp("2025-01-01") + pd.to_timedelta(np.tile(days, subject_count), "D"),
    )


@pytest.mark.parametrize(("method", "subject_count", "step_count", "factor"), SETTINGS)
def test_imputer_is_invariant_to_representation(method, subject_count, step_count, factor):
    table = create_table(subject_count, step_count)

    def fill(frame):
        return Imputer(method, id="who").fit_transform(frame)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * table[NAMES].std().max())

    expected = fill(table)[NAMES]
    shuffled = table.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert_close(fill(shuffled).loc[table.index, NAMES], expected)
    new_names = {"a": "z", "b": "x", "c": "y"}
    assert_close(fill(table.rename(columns=new_names))[list(new_names.values())], expected)
    assert_close(fill(table.assign(b=table.b * factor))[NAMES] / [1, factor, 1], expected)
    assert_close(fill(table.assign(site="north"))[NAMES], expected)

    imputer = Imputer(method, id="who", independent=True).fit(table)
    subject = table[table.who == 0]
    expected = imputer.transform(table).loc[subject.index, NAMES]
    assert_close(imputer.transform(subject)[NAMES], expected)


@pytest.mark.parametrize("seed", range(5))
def test_impute_preserves_shuffled_jittered_and_repeated_rows(seed):
    jitter = np.random.default_rng(seed).integers(-3, 4, 30)
    seconds = np.append(np.arange(30) * 3600 + jitter, 7 * 3600)
    times = pd.Timestamp("2026-01-01") + pd.to_timedelta(seconds, "s")
    complete = pd.DataFrame({"t": times, "x": seconds.astype(float)})
    frame = complete.copy()
    frame.loc[[3, 4, 20], "x"] = np.nan
    frame = frame.sample(frac=1, random_state=seed)
    assert_frame_equal(impute_linear(frame), complete.loc[frame.index], atol=0.1)
