"""A stack of identical layers, whose parameters are stored along a leading axis."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaximpute.errors import OptionError
from jaximpute.ops import attention_maps

type PyTree = Any


def apply_stack(
    owner: nn.Module, name: str, layer: nn.Module, depth: int, x: PyTree, *shared: PyTree
) -> PyTree:
    """Apply ``x = layer(x, index, *shared)`` `depth` times, each time with different parameters.

    The layer is traced and lowered once, and then called `depth` times. `jax.lax.scan` would
    instead copy every residual into and out of a stacked array, which doubles the memory traffic.

    Under ``mutable="attention"``, the layers' attention weights are stored under `name`, also along
    a leading axis.

    Args:
      owner: The compact module that calls this function and holds the parameters.
      name: The name of the parameters in `owner`. Each has a leading axis of length `depth`.
      layer: A module built with ``parent=None``, whose output is a valid value of `x`.
      depth: The number of layers.
      x: The input of the first layer, which may be any pytree.
      *shared: Further arguments, which every layer receives.

    Returns:
      The output of the last layer.

    Raises:
      OptionError: If the leading axis of the parameters does not have length `depth`.

    Example:
      >>> class Double(nn.Module):
      ...     @nn.compact
      ...     def __call__(self, x, index):
      ...         return x * self.param("factor", lambda key: jnp.array(2.0))
      >>> class Tower(nn.Module):
      ...     @nn.compact
      ...     def __call__(self, x):
      ...         return apply_stack(self, "layers", Double(parent=None), 3, x)
      >>> variables = Tower().init(jax.random.key(0), 1.0)
      >>> variables["params"]["layers"]["factor"].tolist(), float(Tower().apply(variables, 1.0))
      ([2.0, 2.0, 2.0], 8.0)
    """

    def init_layer(key: Array) -> PyTree:
        return layer.init(key, x, 0, *shared)["params"]

    if owner.is_initializing():
        params = owner.param(name, lambda key: jax.vmap(init_layer)(jax.random.split(key, depth)))
    else:
        # `Module.param` would trace the initializer on every call, only to check the shapes.
        params = owner.get_variable("params", name)
    collections = []
    if attention_maps.is_attention_map_requested(owner):
        collections.append(attention_maps.COLLECTION)

    @jax.jit
    def apply_layer(x: PyTree, params: PyTree, index: Array, shared: PyTree) -> PyTree:
        return layer.apply({"params": params}, x, index, *shared, mutable=collections)

    layer_maps = []
    for index, layer_params in enumerate(_unstack_params(params, name, depth)):
        x, variables = apply_layer(x, layer_params, np.int32(index), shared)
        if attention_maps.COLLECTION in variables:
            layer_maps.append(variables[attention_maps.COLLECTION])
    if layer_maps:
        stacked_maps = jax.tree.map(lambda *weights: jnp.stack(weights), *layer_maps)
        owner.put_variable(attention_maps.COLLECTION, name, stacked_maps)
    return x


def _unstack_params(params: PyTree, name: str, depth: int) -> list[PyTree]:
    """Split `params` into one pytree per layer, after checking that there are `depth` layers."""
    leaves, structure = jax.tree.flatten(params)
    actual_depths = {leaf.shape[0] if leaf.ndim else 0 for leaf in leaves}
    if actual_depths != {depth}:
        formatted_depths = " or ".join(map(str, sorted(actual_depths) or [0]))
        raise OptionError(
            f"The model has depth={depth}, but its parameters {name!r} are for "
            f"depth={formatted_depths}. Build the model with the depth of its parameters."
        )
    leaves_by_layer = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(structure, layer_leaves) for layer_leaves in leaves_by_layer]
