"""The data-parallel mesh, and transfers of pytrees between it and the host."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaximpute.errors import OptionError
from jaximpute.training.task import PyTree

DATA_AXIS = "data"


def create_local_mesh() -> Mesh:
    """Return a mesh of this host's devices, for work that each host does independently."""
    return Mesh(np.array(jax.local_devices()), (DATA_AXIS,))


def data_mesh(batch_size: int) -> Mesh:
    """Return the training mesh: the largest number of devices that divides `batch_size`.

    Args:
      batch_size: The number of examples in a step, over all devices.

    Returns:
      A mesh with the single axis ``"data"``. With several hosts, it has all of their devices.

    Raises:
      OptionError: If there are several hosts, and their device count does not divide `batch_size`.

    Example:
      >>> dict(data_mesh(batch_size=1).shape)
      {'data': 1}
    """
    devices = jax.devices()
    device_count = find_largest_divisor(batch_size, len(devices))
    if device_count < len(devices) and jax.process_count() > 1:
        raise OptionError(
            f"With several hosts, batch_size must be a multiple of their {len(devices)} devices, "
            f"not {batch_size}."
        )
    return Mesh(np.array(devices[:device_count]), (DATA_AXIS,))


def find_largest_divisor(number: int, max_divisor: int) -> int:
    """Return the largest divisor of the positive `number` that is at most `max_divisor`."""
    candidates = range(1, min(number, max_divisor) + 1)
    return max(candidate for candidate in candidates if number % candidate == 0)


def get_compiler_options(mesh: Mesh) -> dict[str, int]:
    """Return the `get_compiler_options` of `jax.jit` for this library's programs on `mesh`."""
    if mesh.devices.flat[0].platform == "cpu":
        # By default XLA uses only 256 bits of an AVX-512 register.
        return {"xla_cpu_prefer_vector_width": 512}
    return {}


def jit_data_parallel(
    function: Callable[[PyTree, PyTree], PyTree], mesh: Mesh
) -> Callable[[PyTree, PyTree], PyTree]:
    """Jit `function` over `mesh`, with its first argument replicated.

    Its second argument and its outputs are sharded along their leading axis.
    """
    if mesh.size > 1:
        batch_spec = jax.P(DATA_AXIS)
        function = jax.shard_map(
            function,
            mesh=mesh,
            in_specs=(jax.P(), batch_spec),
            out_specs=batch_spec,
            check_vma=False,
        )
    return jax.jit(function, compiler_options=get_compiler_options(mesh))


def replicate(tree: PyTree, mesh: Mesh) -> PyTree:
    """Copy a pytree of host arrays, which must be equal on all hosts, to each device of `mesh`."""
    sharding = NamedSharding(mesh, jax.P())

    def copy_leaf(leaf: np.ndarray) -> Array:
        return jax.make_array_from_callback(np.shape(leaf), sharding, lambda _: np.asarray(leaf))

    return jax.tree.map(copy_leaf, tree)


def copy_to_host(tree: PyTree) -> PyTree:
    """Copy every leaf to a NumPy array, which stays valid after the original is donated."""

    def copy_leaf(leaf: Array | np.ndarray) -> np.ndarray:
        if isinstance(leaf, Array) and leaf.is_fully_replicated:
            return np.array(leaf.addressable_data(0))
        return np.array(leaf)

    return jax.tree.map(copy_leaf, tree)


@contextlib.contextmanager
def use_host_cpu() -> Iterator[None]:
    """Run computations with NumPy inputs on the CPU backend, outside the caller's mesh.

    This suits a program that runs once and returns its result to the host, since it compiles much
    faster for a CPU than for an accelerator. If ``JAX_PLATFORMS`` excludes the CPU, the default
    device is used.
    """
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = None
    with jax.set_mesh(None), jax.default_device(device):
        yield
