"""Tests of the scaling of variables, and of the outliers that it omits."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_allclose

from jaximpute import Imputer, impute
from jaximpute.errors import DataWarning


def test_impute_ignores_isolated_spike_but_not_flood():
    levels = np.random.default_rng(0).random(2000)
    levels[500:512] = np.arange(200, 212)
    levels[900] = 1e4
    levels[[505, 901]] = nan
    with pytest.warns(DataWarning, match="Kept 1 spike"):
        filled = impute(levels)
    assert filled[505] == pytest.approx(205, abs=3)
    assert filled[900] == 1e4
    assert filled[901] < 1.5


@pytest.mark.filterwarnings("error::jaximpute.errors.DataWarning")
def test_transform_scales_one_subject_like_whole_panel():
    rng = np.random.default_rng(0)
    values = 1.5 ** np.arange(20)[:, None] * (10 + rng.normal(size=(20, 60)).cumsum(1) / 10)
    panel = np.where(rng.random((20, 60)) < 0.1, nan, values)[..., None]
    imputer = Imputer().fit(panel)
    filled = imputer.transform(panel)
    bounds = np.array(imputer.interval(panel))
    for subjects in ([0], [19]):
        assert_allclose(imputer.transform(panel[subjects]), filled[subjects], rtol=1e-5)
        assert_allclose(imputer.interval(panel[subjects]), bounds[:, subjects], rtol=1e-4)


@pytest.mark.filterwarnings("error::jaximpute.errors.DataWarning")
def test_interval_scales_first_rows_like_whole_series():
    trend = np.random.default_rng(0).normal(1, 1, 20_000).cumsum()
    frame = pd.DataFrame({"x": np.where(np.arange(20_000) % 9 == 4, nan, trend)})
    imputer = Imputer("linear").fit(frame)
    assert_allclose(
        imputer.interval(frame[:200])[1][:150], imputer.interval(frame)[1][:150], atol=1
    )


@pytest.mark.slow
def test_impute_is_equivariant_to_extreme_scale_and_shift():
    waves = np.sin(np.arange(300)[:, None] / [7, 11])
    values = np.where(np.random.default_rng(0).random((300, 2)) < 0.2, nan, waves)
    expected = impute(values)
    for scale, shift, tolerance in [(1e12, 0, 1e-5), (1e-12, 0, 1e-5), (1, 1e12, 2e-3)]:
        filled = impute(values * [scale, 1] + [shift, 0])
        assert_allclose((filled - [shift, 0]) / [scale, 1], expected, atol=tolerance)
