"""The selection of held-out cells, and the gap statistics that it depends on."""

import numpy as np

from jaximpute import gap_statistics, masks
from jaximpute.datasets import sensors
from jaximpute.gap_statistics import GapKind
from jaximpute.panel import Panel
from jaximpute.series.holdout import NEVER_HELD_OUT, Holdout


def find_groups(values):
    return gap_statistics.find_co_missing_groups(Panel.from_samples(values[None])).tolist()


def describe_missing_cells(*columns):
    panel = Panel.from_samples(np.column_stack(columns)[None])
    return gap_statistics.describe_gaps(panel, ~panel.observed)


def compute_profile(hide_cells, *args):
    panel = Panel.from_samples(np.ones((1, 5000, 6)))
    hidden = hide_cells(np.random.default_rng(0), panel.observed, *args)
    return gap_statistics.compute_gap_profile(panel.hide(hidden))


def test_holdout_sample_follows_mask_sources():
    panel = Panel.from_samples(np.random.default_rng(0).normal(size=(1, 500, 3)))
    mask_sources = np.array([0, 0, NEVER_HELD_OUT])
    holdout = Holdout.sample(panel, mask_sources, seed=0, min_rounds=1, max_rounds=1)
    ((hidden, training_panel, _),) = holdout.rounds
    assert hidden[:, 0].any()
    np.testing.assert_array_equal(hidden[:, 1], hidden[:, 0])
    assert not hidden[:, 2].any()
    np.testing.assert_array_equal(training_panel.observed, ~hidden)
    np.testing.assert_array_equal(holdout.truth, panel.values[hidden])


def test_find_co_missing_groups_joins_columns_with_same_gaps(co_missing_noise):
    _, incomplete = co_missing_noise
    assert find_groups(incomplete) == [0, 0, 2, 3]


def test_find_co_missing_groups_separates_independent_sensors():
    frame = sensors.punch_gaps(sensors.simulate(2000, 5))
    assert find_groups(frame.to_numpy()) == [0, 1, 2, 3, 4]


def test_find_co_missing_groups_ignores_single_coincidence():
    assert find_groups(np.array([[1, 1, 1], [np.nan, np.nan, 1], [1, 1, 1]])) == [0, 1, 2]


def test_describe_gaps_distinguishes_points_blocks_and_outages():
    gaps = describe_missing_cells(
        [1, np.nan, 1, np.nan, np.nan, 1, np.nan, 1], [1, 1, 1, 1, 1, 1, np.nan, 1]
    )
    assert gaps.kind.tolist() == [GapKind.POINT] + [GapKind.BLOCK] * 2 + [GapKind.OUTAGE] * 2
    assert gaps.length.tolist() == [1, 2, 2, 1, 1]
    assert len(set(gaps.gap_id)) == 3


def test_describe_gaps_keeps_kind_of_block_that_outage_crosses():
    gaps = describe_missing_cells([1, np.nan, np.nan, np.nan, np.nan, 1], [1, 1, np.nan, 1, 1, 1])
    assert gaps.kind[gaps.variable == 0].tolist() == [GapKind.BLOCK] * 4
    assert gaps.kind[gaps.variable == 1].tolist() == [GapKind.OUTAGE]


def test_compute_gap_profile_has_no_burstiness_for_points():
    assert compute_profile(masks.hide_points, 0.2).burstiness < 0.05


def test_compute_gap_profile_detects_blocks():
    profile = compute_profile(masks.hide_blocks, 0.05, 20)
    assert profile.burstiness > 0.9
    assert profile.run_length_p90 >= 20
    assert profile.outage_fraction < 0.05


def test_compute_gap_profile_detects_outages():
    assert compute_profile(masks.hide_outages, 0.1, 5).outage_fraction > 0.95
