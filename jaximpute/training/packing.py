"""Packing of a pytree into a few large arrays, which reduces an optimiser's kernel launches."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float


class PackedTree(NamedTuple):
    """The leaves of a pytree, concatenated.

    Attributes:
      matrices: One stack of matrices for each shape. Tall matrices are transposed.
      vector: All other leaves, flattened.
    """

    matrices: list[Float[Array, "count rows columns"]]
    vector: Float[Array, "weights"]


def apply_packed(
    inner: optax.GradientTransformation, *, keep_matrices: bool, max_norm: float | None
) -> optax.GradientTransformation:
    """Wrap `inner` so that it transforms the gradient as a `PackedTree`.

    Args:
      inner: A transformation of a `PackedTree` that does not use the parameters.
      keep_matrices: Whether the kernels of stacked layers, whose axes are (layer, in, out), go
        into `PackedTree.matrices`. Otherwise they are flattened too.
      max_norm: If given, the gradient is first clipped to this global norm.

    Returns:
      A transformation of the original pytree.
    """

    def init_fn(params: optax.Params) -> optax.OptState:
        packed_params, _ = _pack_tree(params, keep_matrices)
        return inner.init(packed_params)

    def update_fn(
        gradient: optax.Updates, state: optax.OptState, _params: object = None
    ) -> tuple[optax.Updates, optax.OptState]:
        packed_gradient, unpack_tree = _pack_tree(gradient, keep_matrices)
        flat_gradient, unravel = ravel_pytree(packed_gradient)
        # Without the barriers, XLA splits the arrays again and launches a kernel for each leaf.
        flat_gradient = lax.optimization_barrier(flat_gradient)
        if max_norm is not None:
            flat_gradient *= max_norm / jnp.maximum(jnp.linalg.norm(flat_gradient), max_norm)
        updates, state = inner.update(unravel(flat_gradient), state)
        updates = updates._replace(vector=lax.optimization_barrier(updates.vector))
        return unpack_tree(updates), state

    return optax.GradientTransformation(init_fn, update_fn)


def _pack_tree(tree: Any, keep_matrices: bool) -> tuple[PackedTree, Callable[[PackedTree], Any]]:
    """Return `tree` as a `PackedTree`, and the inverse function."""
    paths_and_leaves, structure = jax.tree.flatten_with_path(tree)
    matrices_by_shape: dict[tuple[int, ...], dict[int, Array]] = collections.defaultdict(dict)
    transposed_indices = set()
    other_leaves = {}
    for index, (path, leaf) in enumerate(paths_and_leaves):
        if not keep_matrices or not _is_stacked_kernel(path, leaf):
            other_leaves[index] = leaf
            continue
        if leaf.shape[1] > leaf.shape[2]:
            transposed_indices.add(index)
            leaf = leaf.mT
        matrices_by_shape[leaf.shape][index] = leaf
    vector, unravel = ravel_pytree(other_leaves)
    stacks = [jnp.concatenate(list(group.values())) for group in matrices_by_shape.values()]

    def unpack_tree(packed: PackedTree) -> Any:
        leaves = unravel(packed.vector)
        for indices, stack in zip(matrices_by_shape.values(), packed.matrices, strict=True):
            for index, leaf in zip(indices, jnp.split(stack, len(indices)), strict=True):
                leaves[index] = leaf.mT if index in transposed_indices else leaf
        return jax.tree.unflatten(structure, [leaves[index] for index in sorted(leaves)])

    return PackedTree(stacks, vector), unpack_tree


def _is_stacked_kernel(path: jax.tree_util.KeyPath, leaf: Array) -> bool:
    """Return whether `leaf` is a Flax ``kernel`` with the axes (layer, in, out)."""
    return jnp.ndim(leaf) == 3 and jax.tree_util.keystr(path[-1:], simple=True) == "kernel"
