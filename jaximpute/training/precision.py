"""Selection of the training precision for a device, and descriptions of that choice."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jaximpute.layers.kernels import support
from jaximpute.ops.products import has_bfloat16_matmul

_AMPERE_MAJOR_VERSION = 8
_logger = logging.getLogger("jaximpute.advice")


class PrecisionPolicy(NamedTuple):
    """The numeric precision of training.

    Attributes:
      dtype: The dtype of the model's activations.
      precision: The `jax.default_matmul_precision` of each update. None leaves it unchanged.
    """

    dtype: str
    precision: str | None = None

    def __str__(self) -> str:
        if self.precision in (None, self.dtype):
            return self.dtype
        return f"{self.dtype} with {self.precision} products"


def select_precision_policy() -> PrecisionPolicy:
    """Return the fastest policy for the first local device.

    bfloat16 is used only with hardware support. Without it, as on a T4, it only adds conversions.
    """
    device = jax.local_devices()[0]
    cuda_major_version = support.get_cuda_major_version(device) or 0
    if device.platform == "tpu" or cuda_major_version >= _AMPERE_MAJOR_VERSION:
        return PrecisionPolicy("bfloat16", "bfloat16")
    if device.platform == "cpu" and has_bfloat16_matmul() and _has_avx512_bf16():
        # AVX-512 BF16 has a dot product, but no elementwise arithmetic.
        return PrecisionPolicy("float32", "bfloat16")
    return PrecisionPolicy("float32")


def _has_avx512_bf16() -> bool:
    """Return whether Linux reports AVX-512 BF16, as on Zen 4, Sapphire Rapids and later."""
    cpu_info_path = Path("/proc/cpuinfo")
    return cpu_info_path.exists() and "avx512_bf16" in cpu_info_path.read_text()


def describe_devices() -> str:
    """Return the number and kind of the devices, such as ``"4 x TPU v5 lite"``."""
    device_kind = jax.devices()[0].device_kind
    if jax.device_count() == 1:
        return device_kind
    return f"{jax.device_count()} x {device_kind}"


def describe_implementation(kernels: Sequence[str], policy: PrecisionPolicy) -> str:
    """Return the kernels and the precision of a program, such as ``"plain XLA, float32"``."""
    if kernels:
        return f"Mosaic GPU kernels ({', '.join(kernels)}), {policy}"
    return f"plain XLA, {policy}"


@functools.cache
def suggest_tuning() -> None:
    """Log to ``jaximpute.advice``, once per process, if `jaximpute tune` may speed up the GPU."""
    if support.is_tuning_recommended():
        _logger.info(
            "This GPU supports kernels that may be faster. Run `jaximpute tune` once to try them."
        )
