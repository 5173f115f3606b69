"""Sinusoidal positional encoding."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float


def encode_positions(
    positions: Float[Array, "*shape"], width: int, min_frequency: float = 1e-4
) -> Float[Array, "*shape width"]:
    """Encode `positions` as interleaved sines and cosines.

    Args:
      positions: The positions, which need not be integers.
      width: The number of features.
      min_frequency: The frequencies, in radians per unit of position, decrease geometrically from
        1 to about this value.

    Returns:
      Sines in the even features and cosines in the odd features.
    """
    feature_indices = jnp.arange(width)
    frequencies = min_frequency ** (feature_indices // 2 * 2 / width)
    angles = positions[..., None] * frequencies
    phases = feature_indices % 2 * (jnp.pi / 2)
    return jnp.sin(angles + phases)
