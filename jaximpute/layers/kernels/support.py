"""The conditions under which each kernel can run and is the default, and dispatch by platform."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaximpute.errors import OptionError
from jaximpute.layers.kernels import autotune_cache
from jaximpute.layers.kernels.autotune_cache import Choices, KernelConfig, Platform
from jaximpute.ops.shapes import is_symbolic

MIN_JAX_VERSION = (0, 11, 2)
KERNEL_PREFIX = "jaximpute_"
# The row count of one tensor-core product, and so the maximum length of the short attention kernel.
TILE = 64
# The upper bounds of the ranges of row widths in which the projection kernel is tuned.
PROJECTION_WIDTHS = (64, 256, 1024, 4096)
# Converts a projection's size to a token count: a token has a row of scores in each of four heads.
SCORES_PER_TOKEN = 4 * autotune_cache.REFERENCE_LENGTH
# The head sizes and the token widths of the short attention kernel.
ATTENTION_DIMS = (16, 32, 64)
ATTENTION_WIDTHS = (64, 128, 192, 256)
TILED_ATTENTION_DIMS = (32, 64, 128)
# The (width, hidden width) pairs of the block kernel, whose weights must fit in shared memory.
BLOCK_WIDTHS = ((64, 128), (128, 256))
# The kernels' names, by alpha.
PROJECTION_KERNELS = {2.0: "sparsemax", 1.5: "entmax"}
TILED_ATTENTION_KERNELS = {2.0: "tiled_sparsemax_attention", 1.5: "tiled_entmax_attention"}

_HOPPER_MAJOR_VERSION = 9
_H100_MULTIPROCESSOR_COUNT = 132


def list_kernel_configs() -> list[KernelConfig]:
    """Return every kernel at every width that ``jaximpute tune`` benchmarks."""
    widths_by_kernel = {
        "attention": ATTENTION_DIMS,
        "block": [width for width, _ in BLOCK_WIDTHS],
        **dict.fromkeys(PROJECTION_KERNELS.values(), PROJECTION_WIDTHS),
        **dict.fromkeys(TILED_ATTENTION_KERNELS.values(), TILED_ATTENTION_DIMS),
    }
    configs = []
    for kernel, widths in widths_by_kernel.items():
        configs += [KernelConfig(kernel, width) for width in widths]
    return configs


def get_platform() -> Platform:
    """Return the kind of the first local device, and the versions of JAX and jaxlib."""
    jax_version = f"{jax.__version__} (jaxlib {jax.lib.__version__})"
    return Platform(jax.local_devices()[0].device_kind, jax_version)


def get_multiprocessor_count() -> int:
    """Return the GPU's number of multiprocessors, or an H100's if the device is not a GPU."""
    return getattr(jax.local_devices()[0], "core_count", _H100_MULTIPROCESSOR_COUNT)


def get_tuned_choices(batch_size: float) -> Choices:
    """Return this platform's cached choices for the tuned batch size nearest to `batch_size`."""
    choices = autotune_cache.load_choices(get_platform())
    if choices is None:
        return Choices()
    return choices[autotune_cache.find_nearest_batch_size(batch_size)]


def is_default(kernel: str, width: int, token_count: float) -> bool:
    """Return whether ``jaximpute tune`` chose `kernel` at `width` near `token_count` tokens."""
    choices = get_tuned_choices(token_count / autotune_cache.REFERENCE_LENGTH)
    return KernelConfig(kernel, width) in choices.kernels


def is_tuning_recommended() -> bool:
    """Return whether kernels can run on this GPU, and the cache has no entry for it."""
    is_supported = has_cuda() and get_unsupported_reason("sparsemax") is None
    return is_supported and autotune_cache.load_choices(get_platform()) is None


def should_fuse(
    kernel: str,
    tokens: Array,
    width: int,
    implementation: str | None,
    feature_axis_count: int = 1,
) -> bool:
    """Return whether a layer should run its fused kernel.

    Args:
      kernel: The name of the kernel.
      tokens: The input of the layer.
      width: The `KernelConfig.width` of the call.
      implementation: None selects the kernel if it is the default, and ``"mosaic"`` if it can run.
      feature_axis_count: The number of trailing axes of `tokens` that belong to one token.
    """
    if tokens.dtype != jnp.bfloat16 or is_sharded(tokens) or is_symbolic(*tokens.shape):
        return False
    if implementation is None:
        token_count = math.prod(tokens.shape[:-feature_axis_count])
        return is_default(kernel, width, token_count)
    return implementation == "mosaic" and get_unsupported_reason(kernel) is None


def find_kernel_names(program: jax.stages.Lowered) -> tuple[str, ...]:
    """Return the sorted names of this package's kernels that `program` calls."""
    alternatives = "|".join({config.kernel for config in list_kernel_configs()})
    names = re.findall(f"{KERNEL_PREFIX}({alternatives})", program.as_text())
    return tuple(sorted(set(names)))


def is_sharded(array: Array) -> bool:
    """Return whether `array` is on a mesh outside `shard_map`, where no kernel can be split."""
    mesh = jax.typeof(array).sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def get_unsupported_reason(kernel: str) -> str | None:
    """Return why `kernel` cannot be built in this process, or None if it can.

    The absence of a GPU is not a reason: `dispatch_by_platform` detects it during lowering.
    """
    if jax.__version_info__ < MIN_JAX_VERSION:
        min_version = ".".join(map(str, MIN_JAX_VERSION))
        return f"it needs JAX {min_version} or newer, not {jax.__version__}"
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return None
    major_version = get_cuda_major_version(device) or 0
    if kernel in PROJECTION_KERNELS.values():
        if major_version < _HOPPER_MAJOR_VERSION:
            return f"it needs a Hopper GPU or newer, not {device.device_kind!r}"
    elif major_version != _HOPPER_MAJOR_VERSION:
        # These kernels use `wgmma`, which only Hopper has. Compiling it for another architecture
        # aborts the process.
        return f"it needs a Hopper GPU, not {device.device_kind!r}"
    return None


def has_cuda() -> bool:
    """Return whether the first local device is an NVIDIA GPU."""
    return get_cuda_major_version(jax.local_devices()[0]) is not None


def get_cuda_major_version(device: Any) -> int | None:
    """Return the major compute capability of `device`, or None if it is not an NVIDIA GPU."""
    # AMD GPUs have the attribute too, with values such as "gfx90a".
    major_version, _, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major_version) if major_version.isdigit() else None


def dispatch_by_platform[Output](
    kernel: Callable[..., Output], fallback: Callable[..., Output], *arrays: Array, is_forced: bool
) -> Output:
    """Call `kernel` if the program is lowered for CUDA, and `fallback` otherwise.

    Args:
      kernel: The Mosaic GPU implementation.
      fallback: The XLA implementation.
      *arrays: The arguments of both.
      is_forced: Make lowering for any other platform raise an `OptionError`. Pallas's interpreter
        then runs `kernel` on every platform.

    Returns:
      The output of the selected implementation.
    """
    if not is_forced:
        return jax.lax.platform_dependent(*arrays, cuda=kernel, default=fallback)
    if _is_interpreted():
        return kernel(*arrays)

    def require_cuda(first_array: Array, *other_arrays: Array) -> Output:
        return fallback(_require_cuda_p.bind(first_array), *other_arrays)

    return jax.lax.platform_dependent(*arrays, cuda=kernel, default=require_cuda)


def _is_interpreted() -> bool:
    """Return whether Pallas's interpreter is enabled. JAX has no public way to read this."""
    from jax._src import config

    names = ("pallas_interpret_mode_context_manager", "pallas_tpu_interpret_mode_context_manager")
    return any(getattr(config, name).value is not None for name in names if hasattr(config, name))


def _raise_cuda_required(*_: Any) -> NoReturn:
    raise OptionError(
        "implementation='mosaic' cannot run: it needs an NVIDIA GPU. Use 'newton' or None."
    )


def _batch_require_cuda(arrays: Any, axes: Any) -> tuple[Array, int]:
    return _require_cuda_p.bind(*arrays), axes[0]


# An identity that raises an error when it is lowered, since the platform is not known earlier.
_require_cuda_p = Primitive("require_cuda")
_require_cuda_p.def_abstract_eval(lambda array: array)
ad.deflinear2(_require_cuda_p, lambda cotangent, _: [cotangent])
batching.primitive_batchers[_require_cuda_p] = _batch_require_cuda
mlir.register_lowering(_require_cuda_p, _raise_cuda_required)
