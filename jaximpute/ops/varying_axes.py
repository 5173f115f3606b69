"""Tracking of the mesh axes over which an array varies inside `jax.shard_map`."""

import jax
from jax import Array


def keep_varying(array: Array, source: Array) -> Array:
    """Cast `array` to vary over every manual mesh axis over which `source` varies.

    JAX propagates these axes automatically, except to the outputs of a kernel and the inputs of a
    custom VJP. Outside `jax.shard_map`, `array` is returned unchanged.
    """
    source_axes = jax.typeof(source).manual_axis_type.varying
    missing_axes = source_axes - jax.typeof(array).manual_axis_type.varying
    if not missing_axes:
        return array
    return jax.lax.pcast(array, tuple(missing_axes), to="varying")
