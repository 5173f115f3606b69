"""Control over which operations XLA fuses into one GPU launch."""

from jax import lax


def prevent_gpu_fusion[Tree](arrays: Tree) -> Tree:
    """Return `arrays`. On a GPU, they and their cotangents are written to memory before use."""
    return lax.platform_dependent(
        arrays, cuda=lax.optimization_barrier, default=lambda arrays: arrays
    )
