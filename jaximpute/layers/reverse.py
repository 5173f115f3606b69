"""A context that disables forward-mode derivatives in exchange for a faster backward pass."""

from contextlib import AbstractContextManager

from jaximpute.ops.reverse_mode import REVERSE_ONLY

__all__ = ["reverse_only"]


def reverse_only() -> AbstractContextManager[None]:
    """Trace the models with their fused backward passes, as the training loop does.

    Inside the context `jax.grad` is faster and the GPU kernels may run, but `jax.jvp`, `jax.jacfwd`
    and `jax.hessian` of a model raise an error. It applies to the current thread, and takes effect
    when a function is traced.

    Returns:
      A context manager.

    Example:
      >>> with reverse_only():
      ...     is_reverse_only()
      True
    """
    return REVERSE_ONLY(True)


def is_reverse_only() -> bool:
    """Return whether the current thread is inside `reverse_only`."""
    return REVERSE_ONLY.value
