"""The layers of SAND (Hong et al., 2024): attention that estimates a derivative, and its integral.

Curves are sampled on a uniform grid from 0 to 1.
"""

from __future__ import annotations

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaximpute.ops.auto_sharding import auto_shard
from jaximpute.ops.lookup import take_along

__all__ = ["Derivative", "Integral", "derivative", "integrate", "integrate_between_anchors"]

Curve = Float[Array, "*batch grid"]

# An anchor's weight is proportional to ``exp(-_ANCHOR_DECAY_RATE * distance)``.
_ANCHOR_DECAY_RATE = 20


@auto_shard
def derivative(
    query: Float[Array, "*batch grid heads dim"],
    key: Float[Array, "*batch grid heads dim"],
    value: Float[Array, "*batch grid heads value_dim"],
) -> Float[Array, "*batch grid heads value_dim"]:
    """Compute attention without softmax: ``(Q K^T) V / (sqrt(dim) grid)``.

    It is evaluated as ``Q (K^T V)``, so time and memory are linear in the size of the grid.

    Args:
      query: The query of each grid point and head.
      key: The key of each grid point and head.
      value: The value of each key.

    Returns:
      For each grid point and head, the mean over the grid of the values times their scaled scores.

    Example:
      >>> x = jnp.array([1.0, 3.0]).reshape(2, 1, 1)
      >>> derivative(x, x, x).ravel().tolist()
      [5.0, 15.0]
    """
    divisor = math.sqrt(query.shape[-1]) * key.shape[-3]
    key_value_products = jnp.einsum("...mhd,...mhe->...hde", key, value) / divisor
    return jnp.einsum("...mhd,...hde->...mhe", query, key_value_products)


@auto_shard
def integrate(slopes: Curve, start: Float[Array, "*batch"] | float = 0.0) -> Curve:
    """Integrate `slopes` as the paper does: ``start + cumsum(slopes) / (grid - 1)``.

    Args:
      slopes: The curve's derivative at each grid point.
      start: The constant of integration.

    Returns:
      The curve at each grid point.

    Example:
      >>> integrate(jnp.array([0.0, 2.0, 2.0]), 5.0).tolist()
      [5.0, 6.0, 7.0]
    """
    return jnp.asarray(start)[..., None] + jnp.cumsum(slopes, -1) / (slopes.shape[-1] - 1)


@auto_shard
def integrate_between_anchors(
    slopes: Curve, coarse: Curve, anchors: Bool[Array, "*batch grid"]
) -> Curve:
    """Integrate `slopes` from the nearest anchor on each side, as the authors' code does.

    The two integrals are averaged, with more weight on that from the nearer anchor.

    Args:
      slopes: The curve's derivative at each grid point.
      coarse: The curve that gives the values at the anchors.
      anchors: True at the anchors. The first and last grid points are always anchors.

    Returns:
      A curve that equals `coarse` at the anchors.

    Example:
      >>> coarse = jnp.array([0.0, 9.0, 4.0])
      >>> integrate_between_anchors(jnp.full(3, 4.0), coarse, jnp.zeros(3, bool)).tolist()
      [0.0, 2.0, 4.0]
    """
    last_index = slopes.shape[-1] - 1
    grid_axis = anchors.ndim - 1
    indices = jnp.arange(last_index + 1)
    left_indices = lax.cummax(jnp.where(anchors, indices, 0), grid_axis)
    right_indices = lax.cummin(jnp.where(anchors, indices, last_index), grid_axis, reverse=True)

    inclusive_sum = integrate(slopes)
    exclusive_sum = inclusive_sum - slopes / last_index
    from_left = inclusive_sum + take_along(coarse - inclusive_sum, left_indices, -1)
    from_right = exclusive_sum + take_along(coarse - exclusive_sum, right_indices, -1)

    distance_difference = left_indices + right_indices - 2 * indices
    left_weight = nn.sigmoid(_ANCHOR_DECAY_RATE * distance_difference / last_index)
    is_anchor = (left_indices == indices) | (right_indices == indices)
    return jnp.where(is_anchor, coarse, from_right + left_weight * (from_left - from_right))


class Derivative(nn.Module):
    """A layer that estimates a curve's derivative by attention. Its initial output is zero.

    Attributes:
      heads: The number of attention heads, whose outputs are summed.
      dim: The size of each head's queries and keys.

    Example:
      >>> import jax
      >>> slopes, _ = Derivative(dim=2).init_with_output(jax.random.key(0), jnp.ones((3, 4)))
      >>> abs(slopes).tolist()
      [0.0, 0.0, 0.0]
    """

    heads: int = 1
    dim: int = 64

    @nn.compact
    def __call__(self, tokens: Float[Array, "*batch grid features"]) -> Curve:
        """Apply `derivative` to linear projections of `tokens`.

        Args:
          tokens: The features of each grid point, such as the coarse curve and a positional
            encoding. From the curve's values alone, the layer can only rescale them.

        Returns:
          The slope at each grid point.
        """
        query = nn.DenseGeneral((self.heads, self.dim), name="query")(tokens)
        key = nn.DenseGeneral((self.heads, self.dim), name="key")(tokens)
        # The output has one feature, so the value and output projections are a single matrix.
        value_projection = nn.DenseGeneral(
            (self.heads, 1), kernel_init=nn.initializers.zeros, name="value"
        )
        return derivative(query, key, value_projection(tokens)).sum((-2, -1))


class Integral(nn.Module):
    """A layer that integrates slopes, at the level of a coarse curve. It has no parameters.

    Example:
      >>> Integral().apply({}, jnp.full(3, 2.0), jnp.full(3, 5.0)).tolist()
      [4.0, 5.0, 6.0]
    """

    def __call__(
        self, slopes: Curve, coarse: Curve, anchors: Bool[Array, "*batch grid"] | None = None
    ) -> Curve:
        """Integrate `slopes`.

        Args:
          slopes: The curve's derivative at each grid point.
          coarse: The curve that determines the constant of integration.
          anchors: True at the grid points where the result must equal `coarse`.

        Returns:
          The result of `integrate_between_anchors` or, without `anchors`, the integral that has the
          smallest squared distance to `coarse`.
        """
        if anchors is not None:
            return integrate_between_anchors(slopes, coarse, anchors)
        integral = integrate(slopes)
        return integral + (coarse - integral).mean(-1, keepdims=True)
