import itertools
import logging
import re

import jax
import numpy as np
import pytest
from toys import SERIES_RECIPE, Constant, make_series_task, make_sine_panel

from jaximpute.errors import OptionError
from jaximpute.network import apply_precision_policy, fit_networks
from jaximpute.training import precision
from jaximpute.training.series import SeriesTask
from jaximpute.training.step import train_step
from jaximpute.training.store import Store

DTYPE_CASES = [(None, "bfloat16"), ("float32", "float32")]


@pytest.fixture
def bfloat16_device(monkeypatch):
    policy = precision.PrecisionPolicy("bfloat16", "bfloat16")
    monkeypatch.setattr(precision, "select_precision_policy", lambda: policy)


@pytest.mark.usefixtures("bfloat16_device")
@pytest.mark.parametrize(("model_dtype", "expected_dtype"), DTYPE_CASES)
def test_apply_precision_policy_prefers_model_dtype_to_device(model_dtype, expected_dtype):
    model, recipe, _ = apply_precision_policy(
        make_series_task(dtype=model_dtype).model, SERIES_RECIPE
    )
    task = SeriesTask(model, recipe)
    store = Store.of(make_sine_panel())
    key = jax.random.key(0)
    state = jax.eval_shape(task.init, key, store)
    program = jax.jit(train_step, static_argnums=(0, 4)).lower(task, state, store, key, 4)
    assert ("bf16" in program.as_text()) == (expected_dtype == "bfloat16")


@pytest.mark.usefixtures("bfloat16_device")
@pytest.mark.parametrize(("model_dtype", "expected_dtype"), DTYPE_CASES)
def test_fit_networks_logs_dtype_and_speed(model_dtype, expected_dtype, caplog):
    caplog.set_level(logging.INFO, "jaximpute.speed")
    fit_networks(Constant(dtype=model_dtype), SERIES_RECIPE, make_sine_panel(), None)
    pattern = rf"Trained on cpu by plain XLA, {expected_dtype}: [\d,]+ samples a second"
    assert re.search(pattern, caplog.text)


@pytest.mark.slow
def test_fit_networks_learns_labels_from_iterator_of_dicts():
    panel = make_sine_panel(16)
    batch = {"values": panel.values.reshape(16, 12, 3), "labels": panel.labels}
    (network,) = fit_networks(
        make_series_task().model, SERIES_RECIPE, itertools.repeat(batch), None
    )
    assert network.history[-1]["label"] < 0.9 * network.history[0]["label"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (itertools.repeat(np.zeros((16, 5, 3))), r"window=12, not \(5, 3\)"),
        (itertools.repeat({"series": np.zeros((16, 12, 3))}), "needs the key 'values'"),
        (np.zeros((16, 12, 3)), "Panel.from_samples"),
    ],
)
def test_fit_networks_rejects_invalid_data(data, message):
    with pytest.raises(OptionError, match=message):
        fit_networks(Constant(), SERIES_RECIPE, data, None)
