"""Shape utilities for code that supports symbolic sizes and avoids implicit rank promotion."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaximpute.errors import OptionError

_MAX_SYMBOLIC_SIZE = 2**31


def align_rank(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """Prepend axes of size 1 to `array` until it has the rank of `shape`.

    Raises:
      OptionError: If `array` does not broadcast to `shape`. The message calls it `name`.
    """
    new_axis_count = len(shape) - array.ndim
    size_pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    has_valid_sizes = all(size in (1, expected_size) for size, expected_size in size_pairs)
    if new_axis_count < 0 or not has_valid_sizes:
        raise OptionError(f"{name} has shape {array.shape}, which does not broadcast to {shape}.")
    return jnp.expand_dims(array, range(new_axis_count))


def is_symbolic(*sizes: Any) -> bool:
    """Return whether any of `sizes` is a symbolic dimension of `jax.export`."""
    return any(jax.export.is_symbolic_dim(size) for size in sizes)


def get_max_size(size: Any) -> int:
    """Return `size` if it is an integer, or an upper bound if it is symbolic."""
    return _MAX_SYMBOLIC_SIZE if is_symbolic(size) else size
