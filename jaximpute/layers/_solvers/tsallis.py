"""Alpha-entmax: the point ``p`` of the simplex that maximizes ``p . z`` plus its Tsallis entropy.

With ``power = alpha - 1``, the solution is ``p^power = max(power * z - tau, 0)``. Masked scores are
``-inf``. The solvers are never differentiated: `tsallis_derivatives` has the closed forms.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import Array, lax

from jaximpute.layers._solvers import simplex
from jaximpute.layers._solvers.loops import reduce_any
from jaximpute.layers.kernels import support
from jaximpute.ops.shapes import get_max_size, is_symbolic

if TYPE_CHECKING:
    from jaxtyping import Float

    Scores = Float[Array, "*shape"]
    PerRow = Float[Array, "*rows"]
    Power = Float[Array, "*#shape"]
    # A Newton loop's unknown, which rows its last step changed, and the number of steps taken.
    _LoopState = tuple[Array, Array, Array]

# The number of Newton steps that XLA fuses on a CPU at alpha 1.5. Most rows converge within them.
_FIRST_ROUND_STEP_COUNT = 6
_LATER_ROUND_STEP_COUNT = 3
# Other alphas need about ten steps. This limit only guarantees termination despite rounding.
_MAX_STEP_COUNT = 50
# A row has converged when a step changes its unknown by at most this many machine epsilons.
_TOLERANCE_EPSILONS = 4


def solve_three_halves(scores: Scores, axis: int) -> Scores:
    """Compute entmax for ``alpha = 1.5``. Its weights are squares, so it needs no logarithms."""
    max_step_count = _count_unit_norm_steps(scores, axis)

    def run_round(scores: Scores, tau: PerRow | float, step_count: int) -> Scores:
        half_scores = simplex.subtract_max(scores, axis) * 0.5
        for _ in range(step_count):
            tau = take_unit_norm_step(half_scores, tau, axis)
        roots = simplex.compute_excess(half_scores, tau, axis)
        return roots * roots

    def solve_in_rounds(scores: Scores) -> Scores:
        def run_later_round(weights: Scores) -> Scores:
            # The barrier has the same purpose as in `simplex.project_in_rounds`.
            round_scores, tau = lax.optimization_barrier((scores, -jnp.sqrt(weights.max(axis))))
            return run_round(round_scores, tau, _LATER_ROUND_STEP_COUNT)

        later_step_count = max_step_count - _FIRST_ROUND_STEP_COUNT
        max_round_count = math.ceil(later_step_count / _LATER_ROUND_STEP_COUNT)
        weights = run_round(scores, -1.0, _FIRST_ROUND_STEP_COUNT)
        return simplex.refine_weights(run_later_round, weights, axis, max_round_count)

    solve_unrolled = functools.partial(run_round, tau=-1.0, step_count=max_step_count)
    if support.is_sharded(scores):
        return solve_unrolled(scores)
    if is_symbolic(scores.shape[axis]):
        return solve_in_rounds(scores)
    return lax.platform_dependent(scores, cpu=solve_in_rounds, default=solve_unrolled)


def take_unit_norm_step(half_scores: Scores, tau: PerRow | float, axis: int) -> PerRow:
    """Return the next threshold for ``alpha = 1.5``, by a Newton step on ``norm(roots) = 1``.

    The norm of the weights' square roots is convex in `tau`, and closer to linear than its square.
    """
    roots = simplex.compute_excess(half_scores, tau, axis)
    return tau + get_unit_norm_step((roots * roots).sum(axis), roots.sum(axis))


def get_unit_norm_step(weight_sum: PerRow, root_sum: PerRow) -> PerRow:
    """Return the threshold's increment, from the sums of the weights and of their square roots."""
    # `root_sum` is at least 1, except in a fully masked row.
    return (weight_sum - jnp.sqrt(weight_sum)) / jnp.maximum(root_sum, 0.5)


def find_unit_norm_threshold(half_scores: Scores, axis: int) -> PerRow:
    """Find the threshold for ``alpha = 1.5`` in a loop, for the kernels.

    The row maximum of `half_scores` must be 0. The remaining error is of the order of the last
    step's square, so the loop stops once that is negligible in every row.
    """
    epsilon = float(jnp.finfo(half_scores.dtype).eps)
    min_step = math.sqrt(epsilon / half_scores.shape[axis]) / 4
    max_step_count = _count_unit_norm_steps(half_scores, axis)

    def should_continue(state: _LoopState) -> Array:
        _, changed_row_count, step_count = state
        return (changed_row_count > 0) & (step_count < max_step_count)

    def update_state(state: _LoopState) -> _LoopState:
        tau, _, step_count = state
        next_tau = take_unit_norm_step(half_scores, tau, axis)
        has_changed = jnp.where(next_tau - tau > min_step, 1.0, 0.0).astype(tau.dtype)
        return next_tau, simplex.sum_rows(has_changed), step_count + 1

    zeros = simplex.make_row_zeros(half_scores, axis)
    initial_state = (zeros - 1, simplex.sum_rows(zeros) + 1, jnp.int32(0))
    tau, _, _ = lax.while_loop(should_continue, update_state, initial_state)
    return tau


def _count_unit_norm_steps(scores: Scores, axis: int) -> int:
    """Return the number of Newton steps that is sufficient for any row at ``alpha = 1.5``."""
    # The norm and its slope are between 1 and `width_root`, which replaces the width in the bound.
    width_root = math.sqrt(get_max_size(scores.shape[axis]))
    return simplex.count_sufficient_steps(width_root, float(jnp.finfo(scores.dtype).eps) / 2)


def solve_below_two(scores: Scores, power: Power, axis: int) -> Scores:
    """Compute entmax for ``1 < alpha <= 2``, by Newton's method on ``sum(p)^power = 1``.

    The left side is convex in the threshold. The weights are evaluated as
    ``exp(log1p(power * (z - threshold)) / power)``. As `power` tends to 0, this form tends to
    softmax without cancellation, and the threshold tends to the log-sum-exp.
    """
    shifted = simplex.subtract_max(scores, axis)
    tolerance = _TOLERANCE_EPSILONS * float(jnp.finfo(scores.dtype).eps)

    def compute_weights_and_slopes(threshold: Array) -> tuple[Scores, Scores]:
        offset = power * (shifted - threshold)
        is_zero_weight = offset <= -1
        offset = jnp.where(is_zero_weight, 0, offset)
        weights = jnp.where(is_zero_weight, 0, jnp.exp(jnp.log1p(offset) / power))
        return weights, weights / (1 + offset)

    def update_state(state: _LoopState) -> _LoopState:
        threshold, _, step_count = state
        weights, slopes = compute_weights_and_slopes(threshold)
        weight_sum = jnp.maximum(weights.sum(axis, keepdims=True), 1)
        slope_sum = jnp.maximum(slopes.sum(axis, keepdims=True), 1)
        increment = -jnp.expm1(-power * jnp.log(weight_sum)) / power * weight_sum / slope_sum
        has_changed = increment > tolerance * (1 + threshold)
        return threshold + increment, has_changed, step_count + 1

    lower_bound = jnp.zeros_like(shifted.max(axis, keepdims=True))
    initial_state = (lower_bound, lower_bound == 0, jnp.int32(0))
    threshold, _, _ = lax.while_loop(_should_continue, update_state, initial_state)

    # The last increment is below the threshold's precision, so it is applied to the weights.
    weights, slopes = compute_weights_and_slopes(threshold)
    sum_error = weights.sum(axis, keepdims=True) - 1
    increment = sum_error / jnp.maximum(slopes.sum(axis, keepdims=True), 1)
    return _normalize_rows(jnp.maximum(weights - slopes * increment, 0), axis)


def solve_above_two(scores: Scores, power: Power, axis: int) -> Scores:
    """Compute entmax for ``alpha > 2``, by finding the support and then its minimum weight.

    A floating-point threshold is not precise enough: at ``alpha = 10``, a weight of 0.1 is 1e-9
    above it. The form ``p^power = power * (z - min_score) + min_weight^power`` subtracts only
    scores, and is convex in ``min_weight``, which Newton's method then finds.
    """
    tolerance = _TOLERANCE_EPSILONS * float(jnp.finfo(scores.dtype).eps)
    smallest_normal = float(jnp.finfo(scores.dtype).tiny)
    min_score = _find_min_support_score(scores, power, axis)
    is_in_support = scores >= min_score
    log_margins = jnp.log(power * jnp.maximum(scores - min_score, 0))

    def compute_log_weights(min_weight: Array) -> Scores:
        log_min_term = power * jnp.log(min_weight)
        log_correction = jnp.log1p(jnp.exp(-jnp.abs(log_margins - log_min_term)))
        return (jnp.maximum(log_margins, log_min_term) + log_correction) / power

    def update_state(state: _LoopState) -> _LoopState:
        min_weight, _, step_count = state
        log_weights = compute_log_weights(min_weight)
        sum_error = jnp.exp(log_weights).sum(axis, where=is_in_support, keepdims=True) - 1
        log_ratios = jnp.minimum(jnp.log(min_weight) - log_weights, 0)
        slope = jnp.exp((power - 1) * log_ratios).sum(axis, where=is_in_support, keepdims=True)
        decrement = jnp.maximum(sum_error, 0) / jnp.maximum(slope, 1)
        has_changed = decrement > tolerance * min_weight
        return jnp.maximum(min_weight - decrement, smallest_normal), has_changed, step_count + 1

    support_size = is_in_support.sum(axis, dtype=scores.dtype, keepdims=True)
    upper_bound = 1 / jnp.maximum(support_size, 1)
    initial_state = (upper_bound, upper_bound > 0, jnp.int32(0))
    min_weight, _, _ = lax.while_loop(_should_continue, update_state, initial_state)

    weights = jnp.where(is_in_support, jnp.exp(compute_log_weights(min_weight)), 0)
    is_valid_row = (scores < jnp.inf).all(axis, keepdims=True)
    return jnp.where(is_valid_row, _normalize_rows(weights, axis), jnp.nan)


def _find_min_support_score(scores: Scores, power: Power, axis: int) -> Array:
    """Return the smallest score of each row that has a positive weight, by bisection.

    A score is in the support if the weights sum to less than 1 with the threshold at that score.
    Both bounds of the bracket are scores, and the upper bound is always in the support.
    """
    row_max = jnp.maximum(scores.max(axis, keepdims=True), jnp.finfo(scores.dtype).min)

    def find_min_score(mask: Array) -> Array:
        return jnp.where(mask, scores, row_max).min(axis, keepdims=True)

    def should_continue(bracket: tuple[Array, Array]) -> Array:
        lower, upper = bracket
        return reduce_any(lower < upper)

    def halve_bracket(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = bracket
        midpoint = lower + (upper - lower) / 2
        is_candidate = (scores <= midpoint) & (scores < upper)
        pivot = jnp.where(is_candidate, scores, lower).max(axis, keepdims=True)
        pivot = jnp.maximum(pivot, lower)
        weights = jnp.exp(jnp.log(power * jnp.maximum(scores - pivot, 0)) / power)
        is_in_support = weights.sum(axis, keepdims=True) < 1
        next_score = jnp.minimum(find_min_score(scores > pivot), upper)
        return jnp.where(is_in_support, lower, next_score), jnp.where(is_in_support, pivot, upper)

    initial_bracket = (find_min_score(scores >= row_max - 1 / power), row_max)
    _, min_score = lax.while_loop(should_continue, halve_bracket, initial_bracket)
    return min_score


def solve_any_alpha(scores: Scores, power: Power, axis: int) -> Scores:
    """Compute entmax where each row's alpha may be on either side of 2.

    Each solver receives the other's rows fully masked, so they add no iterations.
    """
    is_above_two = power > 1
    scores_below_two = jnp.where(is_above_two, -jnp.inf, scores)
    weights_below_two = solve_below_two(scores_below_two, jnp.minimum(power, 1), axis)
    scores_above_two = jnp.where(is_above_two, scores, -jnp.inf)
    weights_above_two = solve_above_two(scores_above_two, jnp.maximum(power, 1), axis)
    return jnp.where(is_above_two, weights_above_two, weights_below_two)


def _should_continue(state: _LoopState) -> Array:
    _, has_changed, step_count = state
    return reduce_any(has_changed) & (step_count < _MAX_STEP_COUNT)


def _normalize_rows(weights: Scores, axis: int) -> Scores:
    weight_sum = weights.sum(axis, keepdims=True)
    return weights / jnp.where(weight_sum == 0, 1, weight_sum)
