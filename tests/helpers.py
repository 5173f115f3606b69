"""Test utilities: kernel selection, reference implementations and subprocesses."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaximpute.layers.kernels import autotune_cache, support

_TESTS_DIRECTORY = Path(__file__).parent

requires_mosaic = pytest.mark.skipif(
    jax.__version_info__ < support.MIN_JAX_VERSION, reason="the kernels need a newer JAX"
)
IMPLEMENTATIONS = [None, "sort", "newton", pytest.param("mosaic", marks=requires_mosaic)]


def set_default_kernel(kernel, width, batch_sizes=autotune_cache.BATCH_SIZES):
    """Enable `kernel` as `jaximpute tune` would. The test must use the `empty_cache` fixture."""
    choices = dict.fromkeys(autotune_cache.BATCH_SIZES, autotune_cache.Choices())
    config = autotune_cache.KernelConfig(kernel, width)
    for batch_size in batch_sizes:
        choices[batch_size] = autotune_cache.Choices(frozenset({config}))
    autotune_cache.save_choices(support.get_platform(), choices)


def interpret_if_mosaic(implementation):
    """Return a context in which `implementation` runs on CPU, in Pallas's interpreter if needed."""
    if implementation != "mosaic":
        return contextlib.nullcontext()
    from jax.experimental.pallas import mosaic_gpu

    return mosaic_gpu.force_gpu_interpret_mode()


@contextlib.contextmanager
def interpret_with_race_detector():
    """Run kernels on CPU under Pallas's interpreter, and fail if any of them has a data race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu

    # The interpreter makes a new detector for each kernel launch.
    detectors = []
    make_detector = gpu_callbacks.GPURaceDetectionState

    def record_detector(**options):
        detectors.append(make_detector(**options))
        return detectors[-1]

    params = mosaic_gpu.InterpretGPUParams(detect_races=True)
    with pytest.MonkeyPatch.context() as patch, mosaic_gpu.force_gpu_interpret_mode(params):
        patch.setattr(gpu_callbacks, "GPURaceDetectionState", record_detector)
        yield
        jax.effects_barrier()
    assert detectors
    assert not any(detector.races_found for detector in detectors)


def _subtract_max(z, where):
    """Return `z` in float64 with each row's maximum at 0, and -inf outside `where`."""
    z = np.where(where, np.asarray(z, np.float64), -np.inf)
    row_max = z.max(-1, keepdims=True)
    return z - np.where(np.isfinite(row_max), row_max, 0)


def _bisect_threshold(z, exponent):
    """Return ``max(z - threshold, 0) ** exponent``, with thresholds that make rows sum to 1."""
    lower = np.full((*z.shape[:-1], 1), -1.0)
    upper = np.zeros_like(lower)
    for _ in range(100):
        middle = (lower + upper) / 2
        weights = np.maximum(z - middle, 0) ** exponent
        is_too_low = weights.sum(-1, keepdims=True) > 1
        lower = np.where(is_too_low, middle, lower)
        upper = np.where(is_too_low, upper, middle)
    return np.maximum(z - upper, 0) ** exponent


def bisect_sparsegen(z, lam=0.0, where=True):
    """Compute a float64 reference for sparsegen along the last axis, by bisection."""
    return _bisect_threshold(_subtract_max(z, where) / (1 - lam), exponent=1)


def bisect_entmax(z, alpha, where=True):
    """Compute a float64 reference for entmax along the last axis, by bisection."""
    return _bisect_threshold(_subtract_max(z, where) * (alpha - 1), exponent=1 / (alpha - 1))


def make_subprocess_env(devices=1, **variables):
    """Return the environment for a Python subprocess that imports this checkout and its tests.

    The subprocess shares the test run's compilation cache, unless the test uses the
    `no_shared_compilation_cache` fixture.

    Args:
      devices: The number of simulated CPU devices.
      **variables: Further environment variables.
    """
    return {
        **os.environ,
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": os.pathsep.join([str(_TESTS_DIRECTORY.parent), str(_TESTS_DIRECTORY)]),
        "COLUMNS": "200",
        **variables,
    }


def run_python(*arguments, devices=1, check=True, cwd=None, **variables):
    """Run a Python subprocess with `devices` CPU devices, and return its `CompletedProcess`."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=make_subprocess_env(devices, **variables),
        capture_output=True,
        text=True,
        cwd=cwd,
        check=False,
        timeout=600,
    )
    if check:
        assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result


def run_on_two_hosts(script, directory, devices, timeout):
    """Run `script` in two concurrent subprocesses, and return the standard output of each.

    Args:
      script: Python source. Its arguments are `directory`, a free loopback address for the
        coordinator, and the process index.
      directory: A directory that both processes share.
      devices: The number of simulated CPU devices in each process.
      timeout: The seconds to wait for each process.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = []
    try:
        for process_index in range(2):
            command = [sys.executable, "-c", script, str(directory), address, str(process_index)]
            process = subprocess.Popen(
                command, env=make_subprocess_env(devices), stdout=subprocess.PIPE, text=True
            )
            processes.append(process)
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_command(*arguments, status=0):
    """Run ``jaximpute`` in this process without changing JAX's settings, and check its `status`."""
    from jaximpute import cli

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(cli, "tune_jax", lambda: None)
        cli.main(list(arguments))
    assert exit_info.value.code == status
