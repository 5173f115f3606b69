"""The cache of the kernels and compiler options that ``jaximpute tune`` chose for each GPU.

An entry is keyed by the kind of GPU, the version of JAX and the kernels' source. After a change to
any of them, XLA is used until the command runs again.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from jaximpute.atomic_write import write_atomically
from jaximpute.locations import get_cache_directory

# Each choice is made at both of these batch sizes, for series of `REFERENCE_LENGTH` steps.
BATCH_SIZES = (32, 1024)
REFERENCE_LENGTH = 48

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The files whose code is traced into a kernel.
_SOURCE_PATTERNS = (
    "layers/kernels/**/*.py",
    "layers/_solvers/*.py",
    "ops/hash_rng.py",
    "ops/norm.py",
)


class KernelConfig(NamedTuple):
    """A kernel at one width.

    Attributes:
      kernel: The name of the kernel.
      width: The maximum row length of a projection, the size of a head, or the width of a block.
    """

    kernel: str
    width: int


class Platform(NamedTuple):
    """The hardware and software to which a cache entry applies.

    Attributes:
      device_kind: The name of the GPU model.
      jax_version: The versions of JAX and of jaxlib, which contains the kernels' compiler.
    """

    device_kind: str
    jax_version: str


class Choices(NamedTuple):
    """The fastest configuration at one batch size.

    Attributes:
      kernels: The kernels that are correct and faster than XLA.
      compiler_options: The XLA options for the training step.
    """

    kernels: frozenset[KernelConfig] = frozenset()
    compiler_options: Mapping[str, str] = {}


def find_nearest_batch_size(batch_size: float) -> int:
    """Return the element of `BATCH_SIZES` that is nearest to `batch_size` on a log scale."""
    small, large = BATCH_SIZES
    return small if batch_size < math.sqrt(small * large) else large


def load_choices(platform: Platform) -> dict[int, Choices] | None:
    """Return the choices by batch size, or None if `platform` has no readable entry."""
    try:
        entry = json.loads(get_entry_path(platform).read_bytes())
        return {size: _parse_choices(**entry["batch_sizes"][str(size)]) for size in BATCH_SIZES}
    except (OSError, ValueError, LookupError, TypeError):
        return None


def save_choices(platform: Platform, choices: Mapping[int, Choices]) -> Path:
    """Replace the entry of `platform` with `choices` by batch size, and return its path."""
    batch_sizes = {size: _serialize_choices(choices[size]) for size in choices}
    path = get_entry_path(platform)
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically() as transaction:
        entry = {**platform._asdict(), "batch_sizes": batch_sizes}
        transaction.stage(path).write_text(json.dumps(entry))
    return path


def get_entry_path(platform: Platform) -> Path:
    """Return the path of the entry for `platform` and the current source of the kernels."""
    digest = hashlib.sha256(json.dumps([*platform, hash_kernel_source()]).encode()).hexdigest()
    return get_cache_directory() / "kernels" / f"{digest[:20]}.json"


@functools.cache
def hash_kernel_source() -> str:
    """Return the SHA-256 digest of the files that match `_SOURCE_PATTERNS`."""
    digest = hashlib.sha256()
    for pattern in _SOURCE_PATTERNS:
        for path in sorted(_PACKAGE_DIRECTORY.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _serialize_choices(choices: Choices) -> dict[str, object]:
    return {"kernels": sorted(choices.kernels), "compiler_options": dict(choices.compiler_options)}


def _parse_choices(kernels: list[tuple[str, int]], compiler_options: dict[str, str]) -> Choices:
    configs = frozenset(KernelConfig(kernel, width) for kernel, width in kernels)
    return Choices(configs, dict(compiler_options))
