"""Random row indices and window positions in training data of any size."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int, PRNGKeyArray

from jaximpute.ops import hash_rng

# `hash_rng.sample_uniform` has this many distinct values, so one draw reaches at most this many
# indices.
_UNIFORM_LEVELS = 2**24
# Up to this count, the probabilities of the indices from one draw differ by at most 1/16.
_MAX_SINGLE_DRAW_COUNT = _UNIFORM_LEVELS // 16
# `hiding.GapMix` uses streams 1 to 4 of the same key.
_JITTER_STREAM = 5


def draw_index(key: PRNGKeyArray, count: int | Int[Array, ""], max_count: int) -> Int[Array, ""]:
    """Draw an index uniformly from ``range(count)``.

    Args:
      key: The example's random key.
      count: The number of indices, which may be traced. From 2**31 on it needs `jax.enable_x64`,
        which does not change the result for a smaller count.
      max_count: A static upper bound of `count`: either `count` itself or the next power of two.

    Returns:
      A scalar integer array.
    """
    index = jnp.minimum((hash_rng.sample_uniform(key) * count).astype(int), count - 1)
    if max_count <= _MAX_SINGLE_DRAW_COUNT:
        return index
    jitter = (hash_rng.sample_uniform(key, stream=_JITTER_STREAM) * _UNIFORM_LEVELS).astype(int)
    return (index - jitter) % count


def get_window_start(centre: Any, subject_start: Any, subject_end: Any, window: int) -> Any:
    """Return the first row of a window around the row `centre`, shifted to lie in its subject.

    Args:
      centre: Row indices. This and the next two arguments may be NumPy or JAX arrays.
      subject_start: The subject's first row. A window that is longer than the subject starts there.
      subject_end: The row after the subject's last.
      window: The number of rows in a window.
    """
    return (centre - window // 2).clip(max=subject_end - window).clip(min=subject_start)
