"""The reduction for the condition of a loop that runs until every row has converged."""

from jax import Array
from jax.custom_batching import custom_vmap


@custom_vmap
def reduce_any(flags: Array) -> Array:
    """Return ``flags.any()``, reduced over the axes of `jax.vmap` too.

    A loop whose condition varies along a mapped axis copies its state at every iteration, and
    `checkify` rejects it. With this condition all rows take the same number of iterations, so an
    extra iteration must leave a converged row converged.
    """
    return flags.any()


@reduce_any.def_vmap
def _batch_reduce_any(axis_size: int, is_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return reduce_any(flags), False
