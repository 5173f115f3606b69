"""Attention on a mesh with Explicit axes, where `jax.shard_map` runs it on each device.

The batch, head and query axes stay sharded. Each query needs every key, so the key and feature axes
are gathered.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaximpute.ops.varying_axes import keep_varying

if TYPE_CHECKING:
    from jaximpute.layers._attention.dense import AttentionInputs, Output, Scores
    from jaximpute.layers._attention.visibility import Band

    # The entry of a `PartitionSpec` for one array axis.
    MeshAxes = str | tuple[str, ...] | None


def has_explicit_sharding(tree: Any) -> bool:
    """Return whether any array in `tree` is partitioned over an Explicit mesh axis."""
    return bool(_find_sharded_arrays(tree))


def attend_per_shard(
    attend: Callable[[AttentionInputs, Band], tuple[Output, Scores | None]],
    inputs: AttentionInputs,
    band: Band,
) -> tuple[Output, Scores | None]:
    """Call `attend` on each shard of `inputs`. Its results are sharded like the queries."""
    mesh = jax.typeof(_find_sharded_arrays(inputs)[0]).sharding.mesh
    *batch_axes, query_axes, head_axes, _ = jax.typeof(inputs.query).sharding.spec
    if not has_explicit_sharding(inputs.query):
        *batch_axes, _, head_axes, _ = jax.typeof(inputs.key).sharding.spec
    query_spec = jax.P(*batch_axes, query_axes, head_axes, None)
    key_spec = jax.P(*batch_axes, None, head_axes, None)
    scores_spec = jax.P(*batch_axes, head_axes, query_axes, None)

    def reshard(array: Array, spec: jax.P) -> Array:
        # An axis of size 1 is broadcast, and cannot be partitioned.
        axes_by_dimension = [
            None if size == 1 else axes for size, axes in zip(array.shape, spec, strict=True)
        ]
        return jax.reshard(array, jax.NamedSharding(mesh, jax.P(*axes_by_dimension)))

    def reshard_keys(array: Array) -> Array:
        key_heads = array.shape[-2]
        shard_count = math.prod(mesh.shape[name] for name in _list_axis_names(head_axes))
        if key_heads > 1 and key_heads % shard_count != 0:
            # A key head serves query heads on several devices, so each of them needs a copy.
            array = reshard(array, jax.P(*batch_axes, None, None, None))
            copy_count = math.lcm(key_heads, shard_count) // key_heads
            copies = jnp.stack([array] * copy_count, axis=-2)
            array = copies.reshape(*array.shape[:-2], -1, array.shape[-1])
        return reshard(array, key_spec)

    def attend_shard(shard: AttentionInputs) -> tuple[Output, Scores | None]:
        # The gradients of replicated keys are then summed over the devices once, not per block.
        shard = shard._replace(
            key=keep_varying(shard.key, shard.query), value=keep_varying(shard.value, shard.query)
        )
        if query_axes is None:
            return attend(shard, band)
        query_start = lax.axis_index(query_axes) * shard.query.shape[-3]
        shard = shard._replace(visibility=shard.visibility.shift_diagonals(query_start))
        return attend(shard, band._replace(offset=None))

    resharded = inputs.map_score_arrays(lambda array: reshard(array, scores_spec))._replace(
        query=reshard(inputs.query, query_spec),
        key=reshard_keys(inputs.key),
        value=reshard_keys(inputs.value),
    )
    axis_names: set[str] = set()
    for axes in query_spec:
        axis_names.update(_list_axis_names(axes))
    if not axis_names:
        return attend(resharded, band)
    in_specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, resharded)
    out_specs = (query_spec, scores_spec)
    attend_all_shards = jax.shard_map(
        attend_shard, mesh=mesh, in_specs=(in_specs,), out_specs=out_specs, axis_names=axis_names
    )
    return attend_all_shards(resharded)


def gather_last_axis(array: Array) -> Array:
    """Replicate `array` along its last axis, so that a product with it has a unique sharding."""
    sharding = jax.typeof(array).sharding
    *leading_axes, last_axes = sharding.spec
    if last_axes is None:
        return array
    return jax.reshard(array, sharding.update(spec=jax.P(*leading_axes, None)))


def _find_sharded_arrays(tree: Any) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if any(jax.typeof(leaf).sharding.spec)]


def _list_axis_names(axes: MeshAxes) -> tuple[str, ...]:
    if axes is None:
        return ()
    return (axes,) if isinstance(axes, str) else axes
