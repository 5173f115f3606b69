"""Muon (Jordan et al., 2024): momentum, orthogonalised by Newton-Schulz iteration.

This is cheaper than `optax.contrib.muon`: it takes fewer iterations, and batches the products of
matrices of equal shape.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jaxtyping import Float

from jaximpute.ops.products import contract_arrays

Matrices = Float[Array, "count rows columns"]

# An iteration with the coefficients (a, b, c) maps a singular value s to a s + b s^3 + c s^5. Each
# is the minimax quintic approximation of 1 on the range that the previous iteration returns, with
# a margin for rounding. These four map [0.0025, 1] into [0.7, 1.3], as the standard five do.
_NEWTON_SCHULZ_COEFFICIENTS = (
    (6.9295, -18.4579, 12.9008),
    (4.0194, -3.6022, 0.8471),
    (4.0128, -3.5934, 0.8447),
    (2.6784, -1.9277, 0.421),
)
# The typical RMS of Adam's update. Matching it lets one learning rate serve both optimisers.
_UPDATE_RMS = 0.2


def scale_by_muon(momentum: float) -> optax.GradientTransformation:
    """Rescale updates according to the Muon algorithm.

    Args:
      momentum: The decay rate of the Nesterov momentum.

    Returns:
      A transformation of a pytree of stacked matrices, each with no more rows than columns.
    """

    def orthogonalise_updates(updates: optax.Updates, _params: object) -> optax.Updates:
        stacks, structure = jax.tree.flatten(updates)
        if not stacks:
            return updates
        stacks = lax.platform_dependent(
            stacks, cuda=orthogonalise_padded, default=_orthogonalise_separately
        )
        scaled_stacks = [stack * (_UPDATE_RMS * math.sqrt(stack.shape[2])) for stack in stacks]
        return jax.tree.unflatten(structure, scaled_stacks)

    return optax.chain(optax.trace(momentum, nesterov=True), optax.stateless(orthogonalise_updates))


def orthogonalise_matrices(matrices: Matrices) -> Matrices:
    """Approximate ``U V^T`` for each matrix ``U S V^T``, which has no more rows than columns."""
    matrices = matrices / (jnp.linalg.norm(matrices, axis=(1, 2), keepdims=True) + 1e-8)
    identity = np.eye(matrices.shape[1], dtype=matrices.dtype)[None]
    for linear, cubic, quintic in _NEWTON_SCHULZ_COEFFICIENTS:
        gram = contract_arrays("bij,bkj->bik", matrices, matrices)
        gram_squared = contract_arrays("bij,bjk->bik", gram, gram)
        polynomial = linear * identity + cubic * gram + quintic * gram_squared
        matrices = contract_arrays("bij,bjk->bik", polynomial, matrices)
    return matrices


def orthogonalise_padded(stacks: list[Matrices]) -> list[Matrices]:
    """Orthogonalise stacks of different shapes in one batch, padded with zeros, which stay zero.

    This takes more arithmetic but fewer kernel launches, so it is faster on a GPU.
    """
    max_rows = max(stack.shape[1] for stack in stacks)
    max_columns = max(stack.shape[2] for stack in stacks)
    padded_stacks = []
    for stack in stacks:
        _, row_count, column_count = stack.shape
        padding = ((0, 0), (0, max_rows - row_count), (0, max_columns - column_count))
        padded_stacks.append(jnp.pad(stack, padding))
    split_indices = np.cumsum([len(stack) for stack in stacks])[:-1]
    results = jnp.split(orthogonalise_matrices(jnp.concatenate(padded_stacks)), split_indices)
    return [
        result[:, : stack.shape[1], : stack.shape[2]]
        for result, stack in zip(results, stacks, strict=True)
    ]


def _orthogonalise_separately(stacks: list[Matrices]) -> list[Matrices]:
    return [orthogonalise_matrices(stack) for stack in stacks]
