import jax
import numpy as np
import pytest

from jaximpute.datasets import hourly
from jaximpute.datasets.protocols import load_aqi36_protocol
from jaximpute.experiments import records
from jaximpute.experiments.study import Preset, StudyOptions


@pytest.mark.slow
def test_train_networks_does_not_depend_on_test_months(monkeypatch, tmp_path):
    options = StudyOptions(Preset.SMOKE, (), (), (0,), None, True, tmp_path)
    original = load_aqi36_protocol(simulated=True)
    corrupted_frames = []
    for frame in hourly.simulate_pm25(6):
        offsets = np.where(frame.index.month % 3 == 0, 1e6, 0)
        corrupted_frames.append(frame.add(offsets, axis=0))
    monkeypatch.setattr(hourly, "simulate_pm25", lambda station_count: corrupted_frames)
    corrupted = load_aqi36_protocol(simulated=True)
    assert np.nanmin(corrupted.splits.test.values) > 1e3

    (expected,) = records.train_networks(options, original, "cellnet", [0])
    (network,) = records.train_networks(options, corrupted, "cellnet", [0])

    jax.tree.map(np.testing.assert_array_equal, network.params, expected.params)
