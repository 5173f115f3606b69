"""The description and the throughput of a device, and how training uses the tuned choices."""

import logging
import math
import types

import jax
import jax.numpy as jnp
import pytest
from helpers import requires_mosaic, set_default_kernel

from jaximpute.autotuning import device
from jaximpute.layers.kernels import autotune_cache, support
from jaximpute.layers.kernels.autotune_cache import Choices
from jaximpute.training import precision
from jaximpute.training.mesh import data_mesh
from jaximpute.training.step import compile_steps

ALL_KERNELS = {config.kernel for config in support.list_kernel_configs()}
# Each device's platform, kind and compute capability.
T4 = ("gpu", "Tesla T4", "7.5")
A100 = ("gpu", "NVIDIA A100", "8.0")
H100 = ("gpu", "NVIDIA H100", "9.0")
B200 = ("gpu", "NVIDIA B200", "10.0")
MI250 = ("gpu", "AMD Instinct MI250", "gfx90a")
TPU = ("tpu", "TPU v5 lite", "")
KERNELS_BY_DEVICE = {
    T4: set(),
    A100: set(),
    H100: ALL_KERNELS,
    B200: {"sparsemax", "entmax"},
    MI250: set(),
    TPU: set(),
}


class CounterTask:
    """A task whose state counts its steps."""

    def sample(self, key, data):
        return data

    def update(self, state, batch, key, axis_name=None):
        return state + 1, state


@pytest.fixture
def simulate_device(tmp_path, monkeypatch):
    """Return a function that replaces the local device with a stub that is not yet tuned."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def patch_local_devices(platform, device_kind, compute_capability):
        stub = types.SimpleNamespace(
            platform=platform, device_kind=device_kind, compute_capability=compute_capability
        )
        monkeypatch.setattr(jax, "local_devices", lambda: [stub])

    return patch_local_devices


@requires_mosaic
@pytest.mark.parametrize("attributes", KERNELS_BY_DEVICE, ids=lambda attributes: attributes[1])
def test_prepare_description_lists_the_kernels_of_the_architecture(attributes, simulate_device):
    simulate_device(*attributes)
    describe_device = device.prepare_description()
    reasons = describe_device()["unsupported_reasons"]
    supported_kernels = {config.kernel for config, reason in reasons.items() if reason is None}
    assert supported_kernels == KERNELS_BY_DEVICE[attributes]


@requires_mosaic
@pytest.mark.parametrize("attributes", KERNELS_BY_DEVICE, ids=lambda attributes: attributes[1])
def test_is_tuning_recommended_only_where_a_kernel_can_run(attributes, simulate_device):
    simulate_device(*attributes)
    assert support.is_tuning_recommended() == bool(KERNELS_BY_DEVICE[attributes])


@pytest.mark.parametrize("attributes", KERNELS_BY_DEVICE, ids=lambda attributes: attributes[1])
def test_select_precision_policy_uses_bfloat16_where_it_is_native(attributes, simulate_device):
    simulate_device(*attributes)
    expected_dtype = "float32" if attributes in (T4, MI250) else "bfloat16"
    assert precision.select_precision_policy().dtype == expected_dtype


@requires_mosaic
def test_suggest_tuning_logs_once_and_only_before_tuning(simulate_device, caplog):
    simulate_device(*H100)
    caplog.set_level(logging.INFO, "jaximpute.advice")
    precision.suggest_tuning.cache_clear()
    precision.suggest_tuning()
    precision.suggest_tuning()
    assert caplog.text.count("jaximpute tune") == 1

    set_default_kernel("block", 128)
    precision.suggest_tuning.cache_clear()
    precision.suggest_tuning()
    assert caplog.text.count("jaximpute tune") == 1


@pytest.mark.usefixtures("empty_cache")
def test_compile_steps_passes_the_tuned_compiler_options():
    choices = {32: Choices(compiler_options={"no_such_option": "1"}), 1024: Choices()}
    autotune_cache.save_choices(support.get_platform(), choices)
    arguments = (jnp.zeros(()), jnp.zeros(()), jax.random.key(0), 0)
    compile_steps(CounterTask(), 1024, 1, data_mesh(1)).lower(*arguments).compile()
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        compile_steps(CounterTask(), 32, 1, data_mesh(1)).lower(*arguments).compile()


@pytest.mark.slow
@pytest.mark.usefixtures("small_networks")
def test_prepare_throughput_times_the_training_step():
    measure_throughput = device.prepare_throughput("training", "st-impute", 4)
    result = measure_throughput()
    assert 0 < result["seconds"] < math.inf
    assert 0 < result["loss"] < math.inf
    assert result["implementation"] == f"plain XLA, {precision.select_precision_policy()}"


@pytest.mark.slow
@pytest.mark.usefixtures("small_networks")
def test_prepare_throughput_times_imputation():
    measure_throughput = device.prepare_throughput("filling", "st-impute", 4)
    result = measure_throughput()
    assert 0 < result["seconds"] < math.inf
    assert result["implementation"] == "NumPy to NumPy, float32"
