"""Euclidean projection onto the simplex: ``max(z - tau, 0)``, with a threshold ``tau`` per row.

The implementations differ only in how they find the ``tau`` at which a row sums to 1. Masked scores
are ``-inf``, and `shifted` means scores from which `subtract_max` has removed the row maximum. The
search is never differentiated: `centre_on_support` is the derivative in closed form.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaximpute.layers._solvers.loops import reduce_any
from jaximpute.ops.shapes import get_max_size

if TYPE_CHECKING:
    from jaxtyping import Float

    Scores = Float[Array, "*shape"]
    PerRow = Float[Array, "*rows"]

# The number of Newton steps that XLA fuses on a CPU. Most rows converge within them.
_FIRST_ROUND_STEP_COUNT = 7
_LATER_ROUND_STEP_COUNT = 4
# A row has converged when its weights sum to at most 1 plus this many machine epsilons.
_TOLERANCE_EPSILONS = 8


def project_scores(
    scores: Scores, axis: int, find_threshold: Callable[[Scores, int], PerRow]
) -> Scores:
    """Project `scores` along `axis`, with the threshold ``find_threshold(shifted, axis)``.

    A row of ``-inf`` gives zeros. A row that contains NaN or ``+inf`` gives NaN.
    """
    shifted = subtract_max(scores, axis)
    return compute_excess(shifted, find_threshold(shifted, axis), axis)


def project_as_rows(scores: Scores, axis: int) -> Scores:
    """Project `scores` on a GPU, with an unrolled search over a two-dimensional array.

    XLA tries every tiling of every axis, so it compiles this form fastest.
    """
    transposed = jnp.moveaxis(scores, axis, -1)
    shifted = subtract_max(transposed.reshape(-1, transposed.shape[-1]), 1)
    tau = lax.optimization_barrier(find_threshold_unrolled(shifted, 1))
    weights = compute_excess(shifted, tau, 1)
    return jnp.moveaxis(weights.reshape(transposed.shape), -1, axis)


def project_in_rounds(scores: Scores, axis: int) -> Scores:
    """Project `scores` on a CPU, checking for convergence only between rounds of Newton steps.

    The steps of one round are fused, so they run while the row is in the cache.
    """

    def run_round(scores: Scores, tau: PerRow | float, step_count: int) -> Scores:
        shifted = subtract_max(scores, axis)
        for _ in range(step_count):
            # The excess is in [0, 1], so its ceiling indicates the support. XLA would not fuse a
            # comparison.
            tau, _ = take_newton_step(shifted, tau, axis, indicator=jnp.ceil)
        return compute_excess(shifted, tau, axis)

    def run_later_round(weights: Scores) -> Scores:
        # The barrier lets the new weights overwrite the old, and keeps the first round fused.
        round_scores, tau = lax.optimization_barrier((scores, -weights.max(axis)))
        return run_round(round_scores, tau, _LATER_ROUND_STEP_COUNT)

    later_step_count = _count_newton_steps(scores, axis) - _FIRST_ROUND_STEP_COUNT
    max_round_count = math.ceil(later_step_count / _LATER_ROUND_STEP_COUNT)
    weights = run_round(scores, -1.0, _FIRST_ROUND_STEP_COUNT)
    return refine_weights(run_later_round, weights, axis, max_round_count)


def refine_weights(
    run_round: Callable[[Scores], Scores], weights: Scores, axis: int, max_round_count: int
) -> Scores:
    """Apply `run_round` to `weights` until every row sums to 1, at most `max_round_count` times."""
    max_sum = 1 + _TOLERANCE_EPSILONS * float(jnp.finfo(weights.dtype).eps)

    def should_continue(state: tuple[Scores, Array]) -> Array:
        weights, round_count = state
        return reduce_any(weights.sum(axis) > max_sum) & (round_count < max_round_count)

    def update_state(state: tuple[Scores, Array]) -> tuple[Scores, Array]:
        weights, round_count = state
        return run_round(weights), round_count + 1

    weights, _ = lax.while_loop(should_continue, update_state, (weights, jnp.int32(0)))
    return weights


def centre_on_support(tangent: Scores, weights: Scores, axis: int) -> Scores:
    """Multiply `tangent` by the projection's Jacobian at `weights`, which is symmetric.

    On the support this subtracts the mean of `tangent` over the support. Elsewhere it gives 0.
    """
    # A row of NaN weights keeps its NaN, so that its gradient is NaN too.
    support_mask = jnp.where(weights > 0, 1.0, weights)
    tangent = jnp.where(weights == 0, 0.0, tangent)
    support_mean = tangent.sum(axis) / jnp.maximum(support_mask.sum(axis), 1.0)
    return support_mask * (tangent - broadcast_rows(support_mean, tangent, axis))


def find_threshold_by_sorting(shifted: Scores, axis: int) -> PerRow:
    """Return the maximum over ``k`` of ``(sum of the k largest scores - 1) / k``.

    This is the reference implementation.
    """
    descending = jnp.moveaxis(-jnp.sort(-shifted, axis=axis), axis, -1)
    support_sizes = jnp.arange(1, descending.shape[-1] + 1, dtype=shifted.dtype)
    support_sizes = jnp.expand_dims(support_sizes, range(descending.ndim - 1))
    candidates = (jnp.cumsum(descending, -1) - 1) / support_sizes
    tau = jnp.maximum(candidates.max(-1), -1.0)
    return jnp.where(jnp.isnan(shifted).any(axis), jnp.nan, tau)


def find_threshold_by_newton(shifted: Scores, axis: int) -> PerRow:
    """Solve ``sum(max(shifted - tau, 0)) = 1`` by Newton's method in a loop, for the kernels.

    The sum is convex and piecewise linear in ``tau``. From the lower bound -1 the support can
    therefore only shrink, and the threshold is exact once it stops shrinking.
    """

    def update_state(state: tuple[PerRow, PerRow, Array]) -> tuple[PerRow, PerRow, Array]:
        tau, min_support_size, _ = state
        tau, support_size = take_newton_step(shifted, tau, axis)
        # Rounding can move a score in and out of the support forever, so only a new minimum counts.
        shrinkage = jnp.maximum(min_support_size - support_size, 0.0)
        return tau, min_support_size - shrinkage, sum_rows(shrinkage)

    zeros = make_row_zeros(shifted, axis)
    initial_state = (zeros - 1, zeros + 2 * shifted.shape[axis], sum_rows(zeros) + 1)
    tau, _, _ = lax.while_loop(lambda state: state[2] > 0, update_state, initial_state)
    return tau


def find_threshold_unrolled(shifted: Scores, axis: int) -> PerRow:
    """Run Newton's method for the worst-case number of steps, without a loop.

    XLA then fuses all the steps, and an accelerator never waits for the host or for other devices.
    """
    tau: Any = -1.0
    for _ in range(_count_newton_steps(shifted, axis)):
        tau, _ = take_newton_step(shifted, tau, axis)
    return tau


def count_sufficient_steps(width: float, tolerance: float) -> int:
    """Return the number of Newton steps after which any row sums to within `tolerance` of 1.

    By convexity, a step that keeps a fraction ``r`` of the support multiplies the error of the sum
    by at most ``1 - r``. The error starts below `width`, and the product of the fractions is at
    least ``1 / width``. The worst case is that all the fractions are equal.
    """
    step_count = 1
    while width * (1 - width ** (-1 / step_count)) ** step_count >= tolerance:
        step_count += 1
    return step_count


def _count_newton_steps(scores: Scores, axis: int) -> int:
    epsilon = float(jnp.finfo(scores.dtype).eps)
    return count_sufficient_steps(get_max_size(scores.shape[axis]), epsilon)


def _indicate_positive(excess: Scores) -> Scores:
    return jnp.where(excess > 0, 1.0, 0.0).astype(excess.dtype)


def take_newton_step(
    shifted: Scores,
    tau: PerRow | float,
    axis: int,
    indicator: Callable[[Scores], Scores] = _indicate_positive,
) -> tuple[PerRow, PerRow]:
    """Return the next threshold, and the size of the support at `tau`.

    `indicator` must map a positive excess to 1, and an excess of 0 to 0.
    """
    excess = compute_excess(shifted, tau, axis)
    support_size = indicator(excess).sum(axis)
    return tau + get_newton_step(excess.sum(axis), support_size), support_size


def get_newton_step(weight_sum: PerRow, support_size: PerRow) -> PerRow:
    """Return the threshold's increment, from the sum and the number of the positive weights."""
    return (weight_sum - 1) / jnp.maximum(support_size, 1.0)


def compute_excess(scores: Scores, tau: PerRow | float, axis: int) -> Scores:
    """Return ``max(scores - tau, 0)``, where `tau` is a scalar or has one value per row."""
    if not isinstance(tau, float):
        tau = broadcast_rows(tau, scores, axis)
    return jnp.maximum(scores - tau, 0.0)


def subtract_max(scores: Scores, axis: int) -> Scores:
    """Subtract each row's maximum from it. A row of ``-inf`` is unchanged."""
    # On a GPU, XLA matches this pattern as a softmax, and fuses its consumers into one kernel.
    row_max = jnp.maximum(scores.max(axis), jnp.finfo(scores.dtype).min)
    return scores - broadcast_rows(row_max, scores, axis)


def make_row_zeros(shifted: Scores, axis: int) -> PerRow:
    """Return one zero per row, for the initial state of a loop.

    It is derived from `shifted`, so that it has the same register layout and varying mesh axes.
    """
    return jnp.where(shifted.max(axis) > 0, 0.0, 0.0).astype(shifted.dtype)


def sum_rows(values: PerRow) -> Float[Array, ""]:
    """Return the sum of `values`, which may be a scalar. Mosaic GPU cannot reduce a scalar."""
    return values.sum() if values.ndim else values


def broadcast_rows(values: PerRow, target: Array, axis: int) -> Array:
    """Make `values` broadcast along `axis` of `target`, in the form that Mosaic GPU supports."""
    if target.ndim == 1:
        return values
    if target.ndim == 2 and not any(jax.typeof(target).sharding.spec):
        return lax.broadcast_in_dim(values, target.shape, (1 - axis,))
    return jnp.expand_dims(values, axis)
