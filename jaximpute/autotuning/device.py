"""The jobs that describe the device and measure its throughput."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, TypedDict

import jax

from jaximpute.autotuning import workloads
from jaximpute.autotuning.subprocess_runner import measure_median_seconds
from jaximpute.layers.kernels import support
from jaximpute.layers.kernels.autotune_cache import KernelConfig, Platform
from jaximpute.training import precision

_MIN_MEASUREMENT_SECONDS = 0.3


class DeviceDescription(TypedDict):
    """The result of `prepare_description`.

    Attributes:
      devices: The number and the kind of the devices, as text.
      backend: JAX's default backend.
      has_cuda: Whether the device is an NVIDIA GPU.
      platform: The key of the device in the autotune cache.
      unsupported_reasons: Why each kernel cannot run on the device, or None if it can.
    """

    devices: str
    backend: str
    has_cuda: bool
    platform: Platform
    unsupported_reasons: dict[KernelConfig, str | None]


class Throughput(TypedDict):
    """The result of `prepare_throughput`.

    Attributes:
      implementation: The kernels and the precision that were used.
      loss: The loss of the first training steps, or NaN for imputation.
      seconds: The median time for one batch.
    """

    implementation: str
    loss: float
    seconds: float


def prepare_description() -> Callable[[], DeviceDescription]:
    """Return a function that describes the device."""
    has_cuda = support.has_cuda()
    unsupported_reasons: dict[KernelConfig, str | None] = {}
    for config in support.list_kernel_configs():
        if has_cuda:
            unsupported_reasons[config] = support.get_unsupported_reason(config.kernel)
        else:
            unsupported_reasons[config] = "they need an NVIDIA GPU"
    return lambda: DeviceDescription(
        devices=precision.describe_devices(),
        backend=jax.default_backend(),
        has_cuda=has_cuda,
        platform=support.get_platform(),
        unsupported_reasons=unsupported_reasons,
    )


def prepare_throughput(
    activity: Literal["training", "filling"],
    method: str,
    series_count: int,
    compiler_options: Mapping[str, str] | None = None,
) -> Callable[[], Throughput]:
    """Compile and warm up a workload.

    Args:
      activity: The kind of workload.
      method: The name of a network.
      series_count: The number of series in a batch.
      compiler_options: XLA options for training, which are added to the tuned ones.

    Returns:
      A function that times the workload.
    """
    if activity == "training":
        workload = workloads.build_training_workload(
            method, series_count, compiler_options=compiler_options
        )
    else:
        workload = workloads.build_imputation_workload(method, series_count)
    workload.run()
    loss = workload.get_loss()

    def measure_throughput() -> Throughput:
        seconds = measure_median_seconds({activity: workload.run}, _MIN_MEASUREMENT_SECONDS)
        return Throughput(
            implementation=workload.implementation, loss=loss, seconds=seconds[activity]
        )

    return measure_throughput
