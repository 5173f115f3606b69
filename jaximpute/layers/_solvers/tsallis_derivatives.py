"""The derivatives of alpha-entmax in closed form, as functions of its weights.

As in `tsallis`, ``power = alpha - 1``.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax

if TYPE_CHECKING:
    from jaxtyping import Float

    Scores = Float[Array, "*shape"]
    Power = Float[Array, "*#shape"]


def apply_jacobian(
    weights: Scores, tangent: Scores, power: Power | float, axis: int, may_exceed_two: bool
) -> Scores:
    """Multiply `tangent` by the Jacobian ``diag(s) - s s^T / sum(s)`` of the weights.

    The slopes ``s`` are ``weights^(2 - alpha)`` on the support, and 0 elsewhere.

    Args:
      weights: The output of entmax.
      tangent: The tangent of the scores.
      power: ``alpha - 1``.
      axis: The axis along which `weights` sum to 1.
      may_exceed_two: Use a slower form that stays accurate for an alpha above 2.

    Returns:
      The tangent of `weights`.
    """
    is_zero_weight = weights == 0
    positive_weights = jnp.where(is_zero_weight, 1, weights)
    if isinstance(power, float) and power == 0.5:
        slopes = jnp.sqrt(positive_weights)
    else:
        slopes = positive_weights ** (1 - power)
    slopes = jnp.where(is_zero_weight, 0, slopes)
    tangent = jnp.where(is_zero_weight, 0, tangent)
    # The slopes sum to at least 1, except in a fully masked row.
    slope_sum = slopes.sum(axis, keepdims=True)
    slope_sum = jnp.where(slope_sum == 0, 1, slope_sum)

    def multiply_jacobian(slopes: Scores, tangent: Scores) -> Scores:
        weighted_mean = (slopes * tangent).sum(axis, keepdims=True) / slope_sum
        return slopes * (tangent - weighted_mean)

    if not may_exceed_two:
        return multiply_jacobian(slopes, tangent)

    # The smallest weight's slope can be large enough to amplify any rounding error. So `tangent` is
    # taken relative to that element, whose own result follows from the results summing to 0.
    indices = lax.broadcasted_iota(jnp.int32, weights.shape, axis)
    is_max_slope = indices == slopes.argmax(axis, keepdims=True)
    tangent -= jnp.where(is_max_slope, tangent, 0).sum(axis, keepdims=True)
    other_tangents = multiply_jacobian(jnp.where(is_max_slope, 0, slopes), tangent)
    return other_tangents - jnp.where(is_max_slope, other_tangents.sum(axis, keepdims=True), 0)


def compute_power_direction(weights: Scores, power: Power) -> Scores:
    """Return the tangent of the scores that is equivalent to a unit tangent of `power`.

    Up to a constant in each row, the scores are ``(weights^power - 1) / power``. The result is the
    negative derivative of that expression with respect to `power`.
    """
    log_weights = jnp.log(jnp.where(weights == 0, 1, weights))
    exponent = power * log_weights
    # The Jacobian removes a constant, so it is omitted above alpha 2, where it would dominate.
    constant = jnp.where(power <= 1, 1.0, 0.0)
    closed_form = (jnp.exp(exponent) * (exponent - 1) + constant) / power**2

    # The closed form cancels for an exponent near 0, so its Taylor series is used there.
    is_small = (exponent > -0.5) & (power <= 1)
    small_exponent = jnp.where(is_small, exponent, 0)
    term_count = 15 if weights.dtype == jnp.float64 else 8
    series = jnp.zeros_like(small_exponent)
    for order in reversed(range(term_count)):
        series = series * small_exponent + (order + 1) / math.factorial(order + 2)
    return -jnp.where(is_small, log_weights**2 * series, closed_form)
