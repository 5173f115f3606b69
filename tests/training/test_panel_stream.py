"""Training on panels that stay on the host, such as memory-mapped arrays."""

import dataclasses
import tracemalloc
import types

import jax
import numpy as np
import pytest
from toys import (
    SERIES_RECIPE,
    Interruption,
    Linear,
    make_incomplete_values,
    make_interrupting_callback,
)

from jaximpute import lazy_arrays, panel_sampling
from jaximpute.layers.gaps import FAR
from jaximpute.models import cellnet
from jaximpute.models.base import Problem
from jaximpute.network import Network, fit_networks
from jaximpute.panel import Panel
from jaximpute.training import fingerprint
from jaximpute.training.hiding import GapMix
from jaximpute.training.loop import Plan, train
from jaximpute.training.panel_stream import (
    MAX_EDGE_DISTANCE,
    PanelStream,
    fits_on_device,
    read_windows,
)
from jaximpute.training.series import SeriesTask, Validation
from jaximpute.training.store import Store

RECIPE = dataclasses.replace(SERIES_RECIPE, gaps=GapMix(blocks=0.7, outages=0.3, longest=30))
TASK = SeriesTask(Linear(), RECIPE)


@pytest.fixture
def save_and_map(tmp_path, monkeypatch):
    """Return a function that memory-maps a copy of an array, which then counts as out of core."""
    monkeypatch.setattr(lazy_arrays, "MAX_LOADED_CELLS", 0)

    def save_and_map(values):
        np.save(tmp_path / "values.npy", values)
        return np.load(tmp_path / "values.npy", mmap_mode="r")

    return save_and_map


def make_ragged_panel():
    """Return subjects of many lengths, with uneven times, labels, two periods and a long gap."""
    values = np.float64(make_incomplete_values((300, 3)))
    values[60:200, 1] = np.nan
    return Panel(
        values,
        times=np.cumsum(np.random.default_rng(1).integers(1, 3, 300)).astype(float),
        offsets=np.array([0, 5, 40, 299, 300]),
        labels=np.array([1, np.nan, 0, 1]),
        periods=(4.0, 30.0),
    )


def assert_stream_matches_store(streamed_panel, loaded_panel):
    step = 3
    example_indices = np.arange(200)
    key_data = np.array([[1, 7]], np.uint32)
    step_key = jax.random.fold_in(jax.random.wrap_key_data(key_data[0]), step)
    keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(step_key, example_indices)
    expected = jax.jit(jax.vmap(TASK.sample, in_axes=(0, None)))(keys, Store.of(loaded_panel))

    stream = PanelStream(streamed_panel)
    records = stream.read_examples(TASK, key_data, range(step, step + 1), example_indices)
    records = jax.tree.map(lambda field: field[0, :, 0], records)
    actual = jax.jit(jax.vmap(TASK.sample))(keys, records)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.slow
def test_read_examples_matches_store_for_ragged_panel():
    panel = make_ragged_panel()
    assert_stream_matches_store(panel, panel)


@pytest.mark.parametrize("index", [np.s_[:, 5:45], np.s_[2]], ids=["strided", "one_series"])
def test_read_examples_matches_store_for_memory_mapped_panel(index, save_and_map):
    mapped = save_and_map(make_incomplete_values((6, 50, 3)))[index]
    assert_stream_matches_store(Panel.from_samples(mapped), Panel.from_samples(np.array(mapped)))


def test_read_windows_ignores_observations_beyond_max_edge_distance():
    window_start = 498
    values = np.full((1000, 2), np.nan)
    values[window_start - MAX_EDGE_DISTANCE, 0] = 7
    values[window_start - MAX_EDGE_DISTANCE - 1, 1] = 8
    overhang = np.zeros((1, 2, 2), int)
    record = read_windows(Panel.from_samples(values), np.array([window_start + 2]), overhang, 4)
    assert record.context.edge_values[0, 0].tolist() == [7, 0]
    assert record.context.edge_times[0, 0].tolist() == [-MAX_EDGE_DISTANCE, -FAR]


@pytest.mark.slow
def test_fit_networks_on_memory_mapped_array_matches_fit_in_memory(save_and_map):
    values = make_incomplete_values((6, 80, 3))
    loaded_panel = Panel.from_samples(values)

    def fit_two_seeds(panel):
        validation = (panel, loaded_panel.values > 1)
        return fit_networks(Linear(), RECIPE, panel, validation, seeds=[0, 1])

    streamed_networks = fit_two_seeds(Panel.from_samples(save_and_map(values)))
    for actual, expected in zip(streamed_networks, fit_two_seeds(loaded_panel), strict=True):
        expected_history = [pytest.approx(entry, rel=1e-5) for entry in expected.history]
        assert list(actual.history) == expected_history


@pytest.mark.slow
def test_train_on_panel_resumes_exactly(save_and_map, tmp_path):
    panel = Panel.from_samples(save_and_map(make_incomplete_values((6, 80, 3))))
    arguments = (TASK, panel, None, Plan(6, 4, rounds=3))
    with pytest.raises(Interruption):
        train(*arguments, checkpoints=tmp_path, callback=make_interrupting_callback(2))
    entries = []
    resumed = train(*arguments, checkpoints=tmp_path, callback=entries.append)
    assert [entry["step"] for entry in entries] == [4, 6]
    jax.tree.map(np.testing.assert_array_equal, resumed.state, train(*arguments).state)


@pytest.mark.parametrize("shape", [(2**21, 2), (2**14, 128, 2)])
def test_training_setup_allocates_less_than_half_of_mapped_array(shape, save_and_map, monkeypatch):
    monkeypatch.setattr(panel_sampling, "MAX_SAMPLE_CELLS", 2**14)
    monkeypatch.setattr(fingerprint, "_MAX_CHUNK_BYTES", 2**16)
    mapped = save_and_map(make_incomplete_values(shape))
    holdout_mask = np.reshape(mapped > 3, (-1, 2))
    tracemalloc.start()
    try:
        panel = Panel.from_samples(mapped)
        problem = Problem(panel)
        _, recipe = cellnet.design(problem)
        validation = Validation.from_panel(panel, holdout_mask, recipe.window)
        fingerprint.compute_fingerprint(panel)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < mapped.nbytes / 2
    assert problem.total_rows == 2**21
    assert len(validation.targets) >= 32
    assert validation.targets.min() > 3


def test_from_samples_loads_small_memory_mapped_array(tmp_path):
    np.save(tmp_path / "values.npy", make_incomplete_values((2, 5, 3)))
    panel = Panel.from_samples(np.load(tmp_path / "values.npy", mmap_mode="r"))
    assert panel.values.dtype == np.float64
    assert fits_on_device(panel)


def test_fill_accepts_memory_mapped_panel(save_and_map):
    mapped = save_and_map(make_incomplete_values((4, 30, 3)))[:, :20]
    params = {"Dense_0": {"kernel": np.ones((3, 3), np.float32), "bias": np.zeros(3)}}
    network = Network(Linear(), params, window=12)
    expected = network.fill(Panel.from_samples(np.array(mapped)))
    np.testing.assert_array_equal(network.fill(Panel.from_samples(mapped)), expected)


@pytest.mark.parametrize(("memory_ratio", "expected"), [(2.1, True), (1.9, False)])
def test_fits_on_device_compares_store_with_half_of_memory(memory_ratio, expected, monkeypatch):
    panel = make_ragged_panel()
    store_bytes = sum(field.nbytes for field in Store.of(panel))
    memory_stats = {"bytes_limit": memory_ratio * store_bytes}
    device = types.SimpleNamespace(memory_stats=lambda: memory_stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert fits_on_device(panel) == expected
