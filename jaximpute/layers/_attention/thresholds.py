"""Entmax in two steps: find each row's threshold, then apply it.

The threshold is one number per row, so blockwise attention saves it and does not repeat the search
in the backward pass. The exception is an alpha above 2, whose small weights no floating-point
threshold can represent.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaximpute.layers._solvers import simplex, tsallis, tsallis_derivatives
from jaximpute.layers._solvers.loops import reduce_any
from jaximpute.layers.kernels import support
from jaximpute.layers.sparsegen import entmax
from jaximpute.ops.shapes import align_rank
from jaximpute.ops.varying_axes import keep_varying

if TYPE_CHECKING:
    from jaxtyping import Float

    Scores = Float[Array, "*rows keys"]
    PerRow = Float[Array, "*rows"]
    Power = Float[Array, "*#rows 1"]  # alpha - 1

CHECKPOINT_NAME = "attention_threshold"
# A row has converged when its threshold's relative change is at most this many machine epsilons.
_TOLERANCE_EPSILONS = 8


def compute_weights(scores: Scores, alpha: float | Float[Array, "*#rows 1"]) -> Scores:
    """Return ``entmax(scores, alpha)`` along the last axis.

    The result of the threshold search is tagged with `CHECKPOINT_NAME`.
    """
    if isinstance(alpha, float) and alpha > 2:
        return entmax(scores, alpha)
    constant_scores = lax.stop_gradient(scores)
    row_max = jnp.maximum(constant_scores.max(-1), jnp.finfo(scores.dtype).min)
    row_max = checkpoint_name(row_max, CHECKPOINT_NAME)
    if isinstance(alpha, float) and alpha in (1.5, 2):
        threshold = _find_threshold(constant_scores, row_max, alpha)
        return _apply_threshold(scores, row_max, checkpoint_name(threshold, CHECKPOINT_NAME), alpha)
    power = align_rank(jnp.asarray(alpha - 1, scores.dtype), scores.shape, "alpha")
    power = jnp.where((power > 0) & (power < jnp.inf), power, jnp.nan)
    may_exceed_two = not isinstance(alpha, float)
    max_weight = _find_max_weight(constant_scores, lax.stop_gradient(power), may_exceed_two)
    max_weight = checkpoint_name(max_weight, CHECKPOINT_NAME)
    return _restore_weights(scores, power, row_max, max_weight, may_exceed_two)


def _shift_scores(scores: Scores, row_max: PerRow, alpha: float) -> Scores:
    return (scores - row_max[..., None]) * (alpha - 1)


def _find_threshold(scores: Scores, row_max: PerRow, alpha: float) -> PerRow:
    """Run Newton's method from the lower bound -1, for an `alpha` of 1.5 or 2.

    The loop is not unrolled, because a causal program compiles one copy of it per key width.
    """
    epsilon = float(jnp.finfo(scores.dtype).eps)
    axis = scores.ndim - 1
    max_step_count = simplex.count_sufficient_steps(scores.shape[-1] ** (alpha - 1), epsilon / 2)

    def take_step(threshold: PerRow) -> PerRow:
        shifted = _shift_scores(scores, row_max, alpha)
        if alpha == 2:
            updated, _ = simplex.take_newton_step(shifted, threshold, axis, jnp.ceil)
        else:
            updated = tsallis.take_unit_norm_step(shifted, threshold, axis)
        # Without the bound, the threshold of a fully masked row would never converge.
        return jnp.maximum(updated, -1)

    def run_fixed_steps(threshold: PerRow) -> PerRow:
        return lax.fori_loop(0, max_step_count, lambda _, current: take_step(current), threshold)

    def run_until_converged(threshold: PerRow) -> PerRow:
        def should_continue(state: tuple[PerRow, PerRow, Array]) -> Array:
            previous, current, step_count = state
            tolerance = _TOLERANCE_EPSILONS * epsilon * jnp.abs(current)
            has_changed = jnp.abs(current - previous) > tolerance
            return reduce_any(has_changed) & (step_count < max_step_count)

        def update_state(state: tuple[PerRow, PerRow, Array]) -> tuple[PerRow, PerRow, Array]:
            _, current, step_count = state
            return current, take_step(current), step_count + 1

        initial_state = (threshold - 1, threshold, keep_varying(jnp.int32(0), threshold))
        _, threshold, _ = lax.while_loop(should_continue, update_state, initial_state)
        return threshold

    lower_bound = jnp.full_like(row_max, -1)
    # A data-dependent trip count would synchronize an accelerator with the host, or sharded
    # devices with each other.
    if support.is_sharded(scores):
        return run_fixed_steps(lower_bound)
    return lax.platform_dependent(lower_bound, cpu=run_until_converged, default=run_fixed_steps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _apply_threshold(scores: Scores, row_max: PerRow, threshold: PerRow, alpha: float) -> Scores:
    excess = jnp.maximum(_shift_scores(scores, row_max, alpha) - threshold[..., None], 0)
    return excess if alpha == 2 else excess * excess


@_apply_threshold.defjvp
def _apply_threshold_jvp(
    alpha: float, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Apply the Jacobian of entmax, which includes the threshold's dependence on the scores."""
    weights = _apply_threshold(*primals, alpha)
    axis = weights.ndim - 1
    if alpha == 2:
        return weights, simplex.centre_on_support(tangents[0], lax.stop_gradient(weights), axis)
    return weights, tsallis_derivatives.apply_jacobian(
        weights, tangents[0], 0.5, axis, may_exceed_two=False
    )


def _find_max_weight(scores: Scores, power: Power, may_exceed_two: bool) -> PerRow:
    """Return each row's largest weight, which determines its threshold.

    If any alpha is above 2, return zeros: `_restore_weights` then runs the search itself.
    """

    def solve_max_weight() -> PerRow:
        return tsallis.solve_below_two(scores, power, scores.ndim - 1).max(-1)

    if not may_exceed_two:
        return solve_max_weight()
    return lax.cond(reduce_any(power > 1), lambda: jnp.zeros_like(scores[..., 0]), solve_max_weight)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _restore_weights(
    scores: Scores, power: Power, row_max: PerRow, max_weight: PerRow, may_exceed_two: bool
) -> Scores:
    """Evaluate ``p ** power = max_weight ** power + power * (scores - row_max)`` for ``p``.

    The form used stays accurate as `power` tends to 0.
    """

    def apply_max_weight() -> Scores:
        # A fully masked row has a `max_weight` of 0, so its offsets are -inf.
        offset = (scores - row_max[..., None]) * (power / max_weight[..., None] ** power)
        return max_weight[..., None] * jnp.exp(jnp.log1p(jnp.maximum(offset, -1)) / power)

    if not may_exceed_two:
        return apply_max_weight()
    return lax.cond(
        reduce_any(power > 1),
        lambda: tsallis.solve_any_alpha(scores, power, scores.ndim - 1),
        apply_max_weight,
    )


@functools.partial(_restore_weights.defjvp, symbolic_zeros=True)
def _restore_weights_jvp(
    may_exceed_two: bool, primals: tuple[Array, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    weights = _restore_weights(*primals, may_exceed_two)
    power = primals[1]
    tangent, power_tangent = tangents[:2]
    if isinstance(tangent, SymbolicZero):
        tangent = jnp.zeros_like(weights)
    if not isinstance(power_tangent, SymbolicZero):
        tangent += tsallis_derivatives.compute_power_direction(weights, power) * power_tangent
    return weights, tsallis_derivatives.apply_jacobian(
        weights, tangent, power, weights.ndim - 1, may_exceed_two
    )
