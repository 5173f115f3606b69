"""Test doubles for the jobs of ``jaximpute tune``, which simulate a GPU with Pallas's interpreter.

Each width of the projection kernel has a different injected error. The jobs import JAX only when
they need it, so that the other subprocesses start quickly.
"""

import itertools
import os
import sys
import time

from jaximpute.layers.kernels.autotune_cache import BATCH_SIZES, KernelConfig

CORRECT = KernelConfig("sparsemax", 64)
FAST_WHEN_LARGE = KernelConfig("sparsemax", 56)
INCORRECT = KernelConfig("sparsemax", 48)
NONDETERMINISTIC = KernelConfig("sparsemax", 40)
ABORTS = KernelConfig("sparsemax", 32)
RAISES = KernelConfig("sparsemax", 24)
HANGS = KernelConfig("sparsemax", 16)
UNSUPPORTED = KernelConfig("block", 128)


def prepare_description():
    """Describe a GPU that supports every kernel above except `UNSUPPORTED`, omitting `HANGS`."""
    from jaximpute.layers.kernels import support

    supported_configs = [CORRECT, FAST_WHEN_LARGE, INCORRECT, NONDETERMINISTIC, ABORTS, RAISES]
    unsupported_reasons = dict.fromkeys(supported_configs)
    unsupported_reasons[UNSUPPORTED] = "it needs a Hopper GPU"
    description = {
        "devices": "Simulated",
        "backend": "cpu",
        "has_cuda": True,
        "platform": support.get_platform(),
        "unsupported_reasons": unsupported_reasons,
    }
    return lambda: description


def prepare_kernel_benchmark(config):
    """Prepare a benchmark that behaves as the name of `config` says."""
    if config == HANGS:
        time.sleep(3600)
    if config == FAST_WHEN_LARGE:
        return lambda: {32: {"kernel": 1.0, "xla": 1.0}, 1024: {"kernel": 1.0, "xla": 2.0}}
    if config == ABORTS:
        print("illegal instruction", file=sys.stderr, flush=True)
        os.abort()
    if config == RAISES:
        raise NotImplementedError("no such layout")
    return _prepare_interpreted_benchmark(config)


def prepare_throughput(activity, method, series_count, compiler_options=None):
    """Return fixed timings, or raise an error for imputation with CellNet.

    Concurrent scheduling is faster only at the small batch size. Captured loops are fastest, but
    change the loss.
    """
    if method == "cellnet" and activity == "filling":
        raise MemoryError("the device is full")
    result = {"implementation": "plain XLA, float32", "seconds": 0.002, "loss": 1.0}
    if compiler_options and "xla_gpu_enable_command_buffer" in compiler_options:
        result.update(seconds=0.0001, loss=2.0)
    elif compiler_options and series_count == 32:
        result.update(seconds=0.001)
    return lambda: result


def _prepare_interpreted_benchmark(config):
    """Prepare the real benchmark of the projection kernel, with the error of `config`."""
    from jax.experimental.pallas import mosaic_gpu

    from jaximpute.autotuning import kernel_benchmark

    _inject_kernel_error(config)
    batch_sizes = [1] if config == CORRECT else []
    with mosaic_gpu.force_gpu_interpret_mode():
        measure = kernel_benchmark.prepare_kernel_benchmark(config, batch_sizes)

    def measure_in_interpreter():
        with mosaic_gpu.force_gpu_interpret_mode():
            result = measure()
        if config != CORRECT:
            return result
        # The interpreter is never faster than XLA, so the kernel's time is replaced.
        xla_seconds = result[1]["xla"]
        return {size: {"kernel": xla_seconds / 2, "xla": xla_seconds} for size in BATCH_SIZES}

    return measure_in_interpreter


def _inject_kernel_error(config):
    """Patch the projection kernel in this process, if `config` names an error in its output."""
    from jax.experimental import io_callback

    from jaximpute.layers.kernels import projection

    project_with_kernel = projection.project_with_kernel
    call_indices = itertools.count()

    def project_with_error(scores, axis, alpha):
        def get_factor():
            return scores.dtype.type(2 if next(call_indices) == 2 else 1)

        weights = project_with_kernel(scores, axis, alpha)
        if config == INCORRECT:
            return weights.at[-1, 0].add(0.01)
        if config == NONDETERMINISTIC:
            return weights * io_callback(get_factor, scores[0, 0])
        return weights

    projection.project_with_kernel = project_with_error
