"""Sparsegen-lin, sparsemax and entmax: drop-in replacements for softmax that give exact zeros.

This module needs only JAX.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaximpute.errors import OptionError
from jaximpute.layers._solvers import projections, simplex, tsallis
from jaximpute.layers._solvers.projections import Implementation
from jaximpute.ops.shapes import align_rank

if TYPE_CHECKING:
    from jax.typing import ArrayLike, DTypeLike
    from jaxtyping import Bool, Float, Int

__all__ = ["entmax", "sparsegen_lin", "sparsemax", "sparsemax_loss"]


def sparsegen_lin(
    z: Float[ArrayLike, "*shape"],
    lam: Float[ArrayLike, "..."] = 0.0,
    *,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*shape"]:
    """Compute sparsegen-lin (Laha et al., 2018).

    The result is the point ``p`` of the simplex that minimizes ``|p - z|^2 - lam |p|^2``. It equals
    ``sparsemax(z / (1 - lam))``, and has derivatives of any order in `z` and `lam`.

    Args:
      z: The scores, in which ``-inf`` is masked. The result has their dtype, and is computed in at
        least float32.
      lam: The sparsity, below 1. 0 gives sparsemax, values near 1 give one-hot weights, and
        negative values give flatter ones. A scalar, or an array that broadcasts against `z` and has
        length 1 on `axis`. A traced value of 1 or more gives NaN.
      axis: The axis along which the weights sum to 1.
      where: False at masked scores, which may have any value. A fully masked row gives zeros.
      implementation: ``"sort"`` (the reference), ``"newton"`` (XLA) or ``"mosaic"`` (a GPU kernel).
        All are exact. None selects the fastest that is verified on this device.

    Returns:
      Non-negative weights with the shape of `z`, which sum to 1 along `axis`.

    Raises:
      OptionError: If `lam` is 1 or more, `lam`, `axis` or `where` does not match the shape of `z`,
        or `implementation` cannot run on this device.

    Example:
      >>> sparsegen_lin(jnp.array([1.0, 0.5, -1.0]), lam=-1.0).tolist()
      [0.625, 0.375, 0.0]
    """
    scores, axis, dtype = _prepare_scores(z, axis, where)
    temperature = _compute_temperature(lam, scores, axis)
    _check_implementation(implementation, scores, axis)
    if scores.size == 0:
        return scores.astype(dtype)
    return projections.compute_sparsegen(scores, temperature, axis, implementation).astype(dtype)


def sparsemax(
    z: Float[ArrayLike, "*shape"],
    *,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*shape"]:
    """Compute sparsemax, the Euclidean projection onto the simplex (Martins and Astudillo, 2016).

    It equals `sparsegen_lin` with ``lam=0``.

    Args:
      z: The scores, in which ``-inf`` is masked.
      axis: The axis along which the weights sum to 1.
      where: False at masked scores, which may have any value. A fully masked row gives zeros.
      implementation: As in `sparsegen_lin`.

    Returns:
      ``max(z - tau, 0)``, with the threshold ``tau`` at which each row sums to 1.

    Raises:
      OptionError: As in `sparsegen_lin`.

    Example:
      >>> sparsemax(jnp.array([1.0, 0.5, -1.0])).tolist()
      [0.75, 0.25, 0.0]
    """
    return sparsegen_lin(z, axis=axis, where=where, implementation=implementation)


def entmax(
    z: Float[ArrayLike, "*shape"],
    alpha: Float[ArrayLike, "..."] = 1.5,
    *,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "*shape"]:
    """Compute alpha-entmax (Peters et al., 2019).

    The result is ``max((alpha - 1) z - tau, 0) ^ (1 / (alpha - 1))``, with the threshold ``tau`` at
    which each row sums to 1. It tends to softmax as `alpha` tends to 1, and is sparsemax at 2. Its
    derivatives in `z` and `alpha` are in closed form, and are themselves differentiable.

    Args:
      z: The scores, in which ``-inf`` is masked. The result has their dtype, and is computed in at
        least float32.
      alpha: The exponent, above 1. Larger values give sparser weights. A scalar, or an array that
        broadcasts against `z` and has length 1 on `axis`. A static 1.5 or 2 is much faster than any
        other value. A traced value of 1 or less gives NaN.
      axis: The axis along which the weights sum to 1.
      where: False at masked scores, which may have any value. A fully masked row gives zeros.
      implementation: As in `sparsegen_lin`. ``"mosaic"`` needs an `alpha` of 1.5 or 2, and
        ``"sort"`` needs an `alpha` of 2.

    Returns:
      Non-negative weights with the shape of `z`, which sum to 1 along `axis`.

    Raises:
      OptionError: If `alpha` is not a finite number above 1, `alpha`, `axis` or `where` does not
        match the shape of `z`, or `implementation` cannot run on this device.

    Example:
      >>> [round(weight, 4) for weight in entmax(jnp.array([1.6, 1.2, -1.0])).tolist()]
      [0.64, 0.36, 0.0]
    """
    scores, axis, dtype = _prepare_scores(z, axis, where)
    solver: projections.EntmaxSolver
    if isinstance(alpha, jax.core.Tracer):
        power = jnp.asarray(alpha, scores.dtype) - 1
        power = jnp.where((power > 0) & (power < jnp.inf), power, jnp.nan)
        solver = tsallis.solve_any_alpha
    else:
        static_alpha = np.asarray(alpha, np.float64)
        if not np.all(np.isfinite(static_alpha) & (static_alpha > 1)):
            raise OptionError(
                f"alpha must be finite and above 1, not {alpha}. For 1, use jax.nn.softmax."
            )
        if static_alpha.ndim == 0 and static_alpha == 2:
            return sparsemax(scores, axis=axis, implementation=implementation).astype(dtype)
        power = jnp.asarray(static_alpha - 1, scores.dtype)
        solver = projections.select_entmax_solver(static_alpha)

    has_kernel = solver is tsallis.solve_three_halves
    if implementation == "sort" or (implementation == "mosaic" and not has_kernel):
        raise OptionError(
            f"implementation={implementation!r} does not support alpha={alpha}. "
            "Use 'newton' or None."
        )
    _check_implementation(implementation, scores, axis)
    power = _align_row_parameter(power, scores, axis, "alpha")
    if scores.size == 0:
        return scores.astype(dtype)
    return projections.compute_entmax(scores, power, axis, solver, implementation).astype(dtype)


def sparsemax_loss(
    logits: Float[ArrayLike, "*batch classes"],
    labels: Int[ArrayLike, "*batch"] | Float[ArrayLike, "*batch classes"],
    *,
    axis: int = -1,
    where: Bool[ArrayLike, "..."] | None = None,
) -> Float[Array, "*batch"]:
    """Compute the sparsemax loss, which is to sparsemax what cross-entropy is to softmax.

    For logits ``z``, target ``y`` and ``p = sparsemax(z)``, it is ``(|y - z|^2 - |p - z|^2) / 2``.
    It is convex in ``z``, its gradient is ``p - y``, and it is 0 if and only if ``p`` equals ``y``.

    Args:
      logits: The scores, in which ``-inf`` is masked. The result has their dtype, and is computed
        in at least float32.
      labels: The class index of each row, or probabilities with the shape of `logits` that sum to 1
        along `axis`. An index out of range gives NaN, and a label on a masked class gives ``inf``.
      axis: The axis of the classes.
      where: False at masked classes, whose logits may have any value and whose probabilities may be
        NaN. A fully masked row has a loss and a gradient of 0 for any label.

    Returns:
      The loss of each row. As in optax, it is not averaged.

    Raises:
      OptionError: If `labels`, `axis` or `where` does not match the shape of `logits`.

    Example:
      >>> logits = jnp.array([[1.0, 0.5, -1.0], [2.0, 0.5, -1.0]])
      >>> sparsemax_loss(logits, jnp.array([0, 0])).tolist()
      [0.0625, 0.0]
    """
    scores, axis, dtype = _prepare_scores(logits, axis, where)
    targets = _convert_labels(jnp.asarray(labels), scores, axis)
    if scores.size == 0:
        return scores.sum(axis).astype(dtype)
    is_masked = scores == -jnp.inf
    is_ignored = is_masked.all(axis, keepdims=True) | (is_masked & jnp.isnan(targets))
    return _compute_loss(scores, jnp.where(is_ignored, 0, targets), axis).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _compute_loss(scores: Array, targets: Array, axis: int) -> Array:
    """Compute the sparsemax loss as a sum of non-negative terms, which avoids cancellation."""
    weights, slack = _compute_weights_and_slack(scores, axis)
    slack_terms = targets * jnp.where(targets == 0, 0, slack)
    return ((weights - targets) ** 2 / 2 + slack_terms).sum(axis)


@_compute_loss.defjvp
def _compute_loss_jvp(
    axis: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    scores, targets = primals
    scores_tangent, targets_tangent = tangents
    weights, slack = _compute_weights_and_slack(scores, axis)
    scores_gradient = weights - targets
    targets_gradient = jnp.where(jnp.isinf(slack), 0, slack) - scores_gradient
    tangent_terms = scores_gradient * scores_tangent + targets_gradient * targets_tangent
    return _compute_loss(scores, targets, axis), tangent_terms.sum(axis)


def _compute_weights_and_slack(scores: Array, axis: int) -> tuple[Array, Array]:
    """Return ``sparsemax(scores)``, and ``max(tau - scores, 0)`` for its threshold ``tau``."""
    weights = projections.compute_sparsegen(scores, None, axis, None)
    tau = -weights.max(axis, keepdims=True)
    return weights, jnp.maximum(tau - simplex.subtract_max(scores, axis), 0)


def _convert_labels(labels: Array, scores: Array, axis: int) -> Array:
    """Return `labels` as probabilities. A class index that is out of range gives a row of NaN."""
    if labels.ndim == scores.ndim and labels.shape[axis] == scores.shape[axis]:
        probabilities = align_rank(labels, scores.shape, "labels")
        return jnp.broadcast_to(probabilities, scores.shape).astype(scores.dtype)
    batch_shape = (*scores.shape[:axis], *scores.shape[axis + 1 :])
    if labels.shape != batch_shape or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise OptionError(
            f"labels must be integers of shape {batch_shape} or probabilities of shape "
            f"{scores.shape}, not {labels.dtype} of shape {labels.shape}."
        )
    class_indices = lax.broadcasted_iota(jnp.int32, scores.shape, axis)
    is_label = jnp.expand_dims(labels, axis) == class_indices
    return jnp.where(is_label.any(axis, keepdims=True), is_label.astype(scores.dtype), jnp.nan)


def _prepare_scores(
    z: ArrayLike, axis: int, where: ArrayLike | None
) -> tuple[Array, int, DTypeLike]:
    """Validate the arguments that all the public functions share.

    Returns:
      The scores in at least float32 with ``-inf`` where they are masked, `axis` as a non-negative
      index, and the dtype of the result.
    """
    z = jnp.asarray(z)
    if jnp.issubdtype(z.dtype, jnp.complexfloating):
        raise OptionError(f"The scores must be real, not {z.dtype}.")
    if not -z.ndim <= axis < z.ndim:
        raise OptionError(f"axis={axis} is out of range for scores of shape {z.shape}.")
    dtype = z.dtype if jnp.issubdtype(z.dtype, jnp.floating) else jnp.result_type(float)
    scores = z.astype(jnp.promote_types(dtype, jnp.float32))
    if where is not None:
        mask = jnp.asarray(where)
        if mask.dtype != jnp.bool_:
            raise OptionError(f"where must be boolean (True = allowed), not {mask.dtype}.")
        scores = jnp.where(align_rank(mask, z.shape, "where"), scores, -jnp.inf)
    return scores, axis % z.ndim, dtype


def _compute_temperature(lam: ArrayLike, scores: Array, axis: int) -> Array | None:
    """Return ``1 - lam``, or None for a static `lam` of 0, so that the division is skipped."""
    if isinstance(lam, jax.core.Tracer):
        temperature = 1 - jnp.asarray(lam, scores.dtype)
        temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    else:
        static_lam = np.asarray(lam, np.float64)
        if not np.all(np.isfinite(static_lam) & (static_lam < 1)):
            raise OptionError(f"lam must be finite and below 1, not {lam}.")
        if static_lam.ndim == 0 and static_lam == 0:
            return None
        temperature = jnp.asarray(1 - static_lam, scores.dtype)
    return _align_row_parameter(temperature, scores, axis, "lam")


def _align_row_parameter(parameter: Array, scores: Array, axis: int, name: str) -> Array:
    """Give `parameter` the rank of `scores`, after checking that it is constant along `axis`."""
    shape = (*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
    return align_rank(parameter, shape, name)


def _check_implementation(implementation: Implementation | None, scores: Array, axis: int) -> None:
    """Raise an `OptionError` if `implementation` is unknown or cannot run on `scores`."""
    names = get_args(Implementation)
    if implementation is not None and implementation not in names:
        raise OptionError(f"implementation must be None or in {names}, not {implementation!r}.")
    if implementation != "mosaic":
        return
    reason = projections.get_unsupported_reason(scores, axis)
    if reason is not None:
        raise OptionError(f"implementation='mosaic' cannot run: {reason}. Use 'newton' or None.")
