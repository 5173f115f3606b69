"""Differentiable sparsegen and entmax on validated arguments, and the choice of their solver."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaximpute.layers._solvers import simplex, tsallis, tsallis_derivatives
from jaximpute.layers.kernels import support
from jaximpute.ops.shapes import is_symbolic

if TYPE_CHECKING:
    from jaxtyping import Float

    Scores = Float[Array, "*shape"]
    # It has the rank of the scores, and length 1 along their normalized axis.
    RowParameter = Float[Array, "*#shape"]

Implementation = Literal["sort", "newton", "mosaic"]
type EntmaxSolver = Callable[..., Array]

_MAX_KERNEL_WIDTH = support.PROJECTION_WIDTHS[-1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def compute_sparsegen(
    scores: Scores,
    temperature: RowParameter | None,
    axis: int,
    implementation: Implementation | None,
) -> Scores:
    """Return ``sparsemax(scores / temperature)``. A `temperature` of None means 1."""
    return _solve_sparsegen(scores, temperature, axis, implementation)


@compute_sparsegen.defjvp
def _compute_sparsegen_jvp(
    axis: int,
    implementation: Implementation | None,
    primals: tuple[Scores, RowParameter | None],
    tangents: tuple[Scores, RowParameter | None],
) -> tuple[Scores, Scores]:
    """Centre ``(d_scores - weights * d_temperature) / temperature`` on the support."""
    scores, temperature = primals
    tangent, temperature_tangent = tangents
    weights = compute_sparsegen(scores, temperature, axis, implementation)
    if temperature is not None and temperature_tangent is not None:
        tangent = (tangent - weights * temperature_tangent) / temperature
    return weights, simplex.centre_on_support(tangent, lax.stop_gradient(weights), axis)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _solve_sparsegen(
    scores: Scores,
    temperature: RowParameter | None,
    axis: int,
    implementation: Implementation | None,
) -> Scores:
    """Compute the weights with the solver that suits the sharding, the shape and the platform."""
    sharding = jax.typeof(scores).sharding
    if sharding.spec[axis] is not None:
        gathered_spec = jax.P(*sharding.spec[:axis], None, *sharding.spec[axis + 1 :])
        gathered_scores = jax.reshard(scores, sharding.update(spec=gathered_spec))
        weights = _solve_sparsegen(gathered_scores, temperature, axis, implementation)
        return jax.reshard(weights, sharding)
    if temperature is not None:
        # Shifting before dividing keeps the differences between large scores exact.
        scores = simplex.subtract_max(scores, axis) / temperature
    if implementation == "sort":
        return simplex.project_scores(scores, axis, simplex.find_threshold_by_sorting)

    def project_unrolled(scores: Scores) -> Scores:
        return simplex.project_scores(scores, axis, simplex.find_threshold_unrolled)

    def project_with_xla(scores: Scores) -> Scores:
        return lax.platform_dependent(
            scores,
            cpu=functools.partial(simplex.project_in_rounds, axis=axis),
            cuda=functools.partial(simplex.project_as_rows, axis=axis),
            default=project_unrolled,
        )

    if support.is_sharded(scores):
        return project_unrolled(scores)
    if is_symbolic(scores.shape[axis]):
        return simplex.project_in_rounds(scores, axis)
    return _dispatch_projection(project_with_xla, scores, axis, 2.0, implementation)


def select_entmax_solver(alpha: np.ndarray) -> EntmaxSolver:
    """Return the fastest solver that supports every element of `alpha`."""
    if np.all(alpha == 1.5):
        return tsallis.solve_three_halves
    if np.all(alpha <= 2):
        return tsallis.solve_below_two
    if np.all(alpha > 2):
        return tsallis.solve_above_two
    return tsallis.solve_any_alpha


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def compute_entmax(
    scores: Scores,
    power: RowParameter,
    axis: int,
    solver: EntmaxSolver,
    implementation: Implementation | None,
) -> Scores:
    """Return entmax with ``alpha = power + 1``, which `solver` must support."""
    return _solve_entmax(scores, power, axis, solver, implementation)


@functools.partial(compute_entmax.defjvp, symbolic_zeros=True)
def _compute_entmax_jvp(
    axis: int,
    solver: EntmaxSolver,
    implementation: Implementation | None,
    primals: tuple[Scores, RowParameter],
    tangents: tuple[Any, Any],
) -> tuple[Scores, Scores]:
    scores, power = primals
    tangent, power_tangent = tangents
    weights = compute_entmax(scores, power, axis, solver, implementation)
    if not isinstance(power_tangent, SymbolicZero):
        power_term = tsallis_derivatives.compute_power_direction(weights, power) * power_tangent
        tangent = power_term if isinstance(tangent, SymbolicZero) else tangent + power_term
    may_exceed_two = solver in (tsallis.solve_above_two, tsallis.solve_any_alpha)
    exponent = 0.5 if solver is tsallis.solve_three_halves else power
    return weights, tsallis_derivatives.apply_jacobian(
        weights, tangent, exponent, axis, may_exceed_two
    )


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _solve_entmax(
    scores: Scores,
    power: RowParameter,
    axis: int,
    solver: EntmaxSolver,
    implementation: Implementation | None,
) -> Scores:
    if solver is not tsallis.solve_three_halves:
        return solver(scores, power, axis)
    project_with_xla = functools.partial(solver, axis=axis)
    return _dispatch_projection(project_with_xla, scores, axis, 1.5, implementation)


def get_unsupported_reason(scores: Scores, axis: int) -> str | None:
    """Return why the projection kernel cannot run on `scores`, or None if it can."""
    if scores.dtype != jnp.float32:
        return f"it computes in float32, not {scores.dtype}"
    if is_symbolic(*scores.shape):
        return f"its grid needs static sizes, not the symbolic shape {scores.shape}"
    if scores.shape[axis] > _MAX_KERNEL_WIDTH:
        return f"a row has {scores.shape[axis]} scores, but {_MAX_KERNEL_WIDTH} fit in registers"
    if support.is_sharded(scores):
        return "the scores are sharded, so the call must be inside shard_map"
    return support.get_unsupported_reason("sparsemax")


def _dispatch_projection(
    project_with_xla: Callable[[Scores], Scores],
    scores: Scores,
    axis: int,
    alpha: float,
    implementation: Implementation | None,
) -> Scores:
    """Run the projection kernel if it is requested or is the default, and otherwise XLA."""
    is_forced = implementation == "mosaic"
    is_default = implementation is None and _is_kernel_default(scores, axis, alpha)
    if not is_forced and not is_default:
        return project_with_xla(scores)
    from jaximpute.layers.kernels import projection  # Pallas is slow to import.

    project_with_kernel = functools.partial(projection.project_with_kernel, axis=axis, alpha=alpha)
    return support.dispatch_by_platform(
        project_with_kernel, project_with_xla, scores, is_forced=is_forced
    )


def _is_kernel_default(scores: Scores, axis: int, alpha: float) -> bool:
    if axis != scores.ndim - 1 or get_unsupported_reason(scores, axis) is not None:
        return False
    width = min(width for width in support.PROJECTION_WIDTHS if width >= scores.shape[axis])
    token_count = scores.size / support.SCORES_PER_TOKEN
    return support.is_default(support.PROJECTION_KERNELS[alpha], width, token_count)
