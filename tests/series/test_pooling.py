"""The selection of a pooling across subjects, and its effect on the fills."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal

import jaximpute
from jaximpute import Imputer
from jaximpute.series.pooling import SharedTrend, SubjectsAsColumns


def simulate_subjects(subject_count, step_count, shared_scale=1.0, seed=0):
    """Return a long table in which the subjects share a random walk of size `shared_scale`."""
    rng = np.random.default_rng(seed)
    shared_walk = shared_scale * rng.normal(size=step_count).cumsum()
    individual_walks = rng.normal(size=(subject_count, step_count)).cumsum(axis=1)
    values = shared_walk + 0.2 * individual_walks / np.sqrt(step_count)
    values += rng.normal(size=(subject_count, 1)) + 0.1 * rng.normal(size=values.shape)
    ids = np.arange(subject_count).repeat(step_count)
    times = np.tile(np.arange(step_count), subject_count)
    return pd.DataFrame({"id": ids, "t": times, "x": values.ravel()})


def hide_first_subject(table, start_time, end_time):
    return table.assign(x=table.x.mask((table.id == 0) & table.t.between(start_time, end_time)))


def compute_mae(filled, truth, incomplete):
    return (filled.x - truth.x)[incomplete.x.isna()].abs().mean()


STATIONS_TRUTH = simulate_subjects(2, 500)
STATIONS = hide_first_subject(STATIONS_TRUTH, 200, 300)
COHORT_TRUTH = simulate_subjects(60, 12)
COHORT = COHORT_TRUTH.assign(x=COHORT_TRUTH.x.mask(np.random.default_rng(1).random(720) < 0.2))


@pytest.fixture(scope="module")
def station_imputer():
    return Imputer(time="t", id="id").fit(STATIONS)


@pytest.fixture(scope="module")
def cohort_imputer():
    return Imputer(time="t", id="id").fit(COHORT)


def test_fit_selects_subjects_as_columns_for_stations(station_imputer):
    assert isinstance(station_imputer.fitted_.ensemble.pooling, SubjectsAsColumns)
    assert "help each other" in station_imputer.report_.note["x"]


def test_transform_fills_outage_from_other_station(station_imputer):
    pooled = station_imputer.transform(STATIONS)
    independent = jaximpute.impute(STATIONS, time="t", id="id", independent=True)
    assert compute_mae(pooled, STATIONS_TRUTH, STATIONS) < 0.3
    assert compute_mae(independent, STATIONS_TRUTH, STATIONS) > 1


def test_load_restores_pooling(station_imputer, tmp_path):
    station_imputer.save(tmp_path / "model")
    loaded = jaximpute.load(tmp_path / "model")
    assert_frame_equal(loaded.transform(STATIONS), station_imputer.transform(STATIONS))


def test_transform_fills_new_station_independently(station_imputer):
    new_station = STATIONS[STATIONS.id == 0].assign(id=-1)
    separately_filled = [station_imputer.transform(table) for table in (new_station, STATIONS)]
    combined = pd.concat([new_station, STATIONS], ignore_index=True)
    expected = pd.concat(separately_filled, ignore_index=True)
    assert_frame_equal(station_imputer.transform(combined), expected)


def test_sample_and_interval_are_finite_for_new_station(station_imputer):
    new_station = STATIONS[STATIONS.id == 0].assign(id=-1)
    combined = pd.concat([new_station, STATIONS], ignore_index=True)
    for table in [*station_imputer.sample(combined, 2), *station_imputer.interval(combined)]:
        assert table.notna().all(axis=None)


@pytest.mark.slow
def test_network_fills_outage_from_other_station(tmp_path):
    imputer = Imputer("cellnet", "t", "id", steps=300, batch_size=8).fit(STATIONS)
    filled = imputer.transform(STATIONS)
    interpolated = jaximpute.impute(STATIONS, method="linear", id="id")
    linear_mae = compute_mae(interpolated, STATIONS_TRUTH, STATIONS)
    assert compute_mae(filled, STATIONS_TRUTH, STATIONS) < 0.7 * linear_mae
    imputer.save(tmp_path / "model")
    assert_frame_equal(jaximpute.load(tmp_path / "model").transform(STATIONS), filled)


@pytest.mark.parametrize(("flags", "is_pooled"), [([], True), (["--independent"], False)])
def test_fill_command_reports_pooling(flags, is_pooled, tmp_path, capsys):
    input_path = tmp_path / "input.csv"
    output_path = tmp_path / "output.csv"
    STATIONS.to_csv(input_path, index=False)
    key_flags = ["--id", "id", "--time", "t"]
    run_command("fill", str(input_path), "-o", str(output_path), *key_flags, *flags)
    assert ("Subjects helped each other" in capsys.readouterr().out) == is_pooled


def test_fit_selects_shared_trend_for_short_subjects(cohort_imputer):
    assert isinstance(cohort_imputer.fitted_.ensemble.pooling, SharedTrend)
    assert compute_mae(cohort_imputer.transform(COHORT), COHORT_TRUTH, COHORT) < 0.2


def test_shared_trend_fill_is_independent_of_other_subjects(cohort_imputer):
    subject = COHORT[COHORT.id == 7]
    expected = cohort_imputer.transform(COHORT).loc[subject.index]
    assert_frame_equal(cohort_imputer.transform(subject), expected, atol=1e-5)


def test_shared_trend_extends_to_later_times(cohort_imputer):
    filled = cohort_imputer.transform(COHORT.assign(t=COHORT.t + 12))
    assert compute_mae(filled, COHORT_TRUTH, COHORT) < 0.2


@pytest.mark.parametrize("seed", range(3))
def test_fit_pools_if_only_long_gaps_benefit(seed):
    truth = simulate_subjects(5, 1500)
    truth["x"] += 2 * np.random.default_rng(0).normal(size=len(truth))
    incomplete = hide_first_subject(truth, 600, 936)
    filled = jaximpute.impute(incomplete, time="t", id="id", seed=seed)
    assert compute_mae(filled, truth, incomplete) < 2.2


@pytest.mark.parametrize("seed", range(3))
def test_fit_does_not_pool_unrelated_subjects(seed):
    table = simulate_subjects(5, 200, shared_scale=0, seed=seed)
    assert Imputer(time="t", id="id").fit(table).fitted_.ensemble.pooling is None
