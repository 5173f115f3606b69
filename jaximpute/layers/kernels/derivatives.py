"""Forward-mode and higher derivatives for a kernel that has only a reverse-mode backward pass.

`jax.custom_vjp` does not support them. Here the tangent is instead a linear primitive, which
evaluates to the JVP of a reference function, and transposes to the backward kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

type PyTree = Any


def attach_reference_derivatives(
    reference: Callable[[Sequence[Array], PyTree], Array],
    forward: Callable[[Sequence[Array], PyTree, bool], tuple[Array, PyTree]],
    backward: Callable[[Sequence[Array], PyTree, PyTree, Array], Sequence[Array]],
) -> Callable[[Sequence[Array], PyTree], Array]:
    """Return a function equal to `reference`, whose value and VJP are computed by kernels.

    Args:
      reference: Maps ``(inputs, constants)`` to the output. Only `inputs` are differentiated.
      forward: Maps ``(inputs, constants, save_residuals)`` to the output and the residuals.
      backward: Maps ``(inputs, constants, residuals, cotangent)`` to the cotangents of `inputs`.

    Returns:
      A function of ``(inputs, constants)``.
    """

    def compute_reference_tangent(saved: PyTree, tangents: Sequence[Array]) -> Array:
        inputs, constants, _ = saved
        _, tangent = jax.jvp(
            lambda *inputs: reference(inputs, constants), tuple(inputs), tuple(tangents)
        )
        return tangent

    @jax.custom_jvp
    def run_forward(inputs: Sequence[Array], constants: PyTree) -> tuple[Array, PyTree]:
        return forward(inputs, constants, True)

    @run_forward.defjvp
    def differentiate_forward(primals: PyTree, tangents: PyTree) -> PyTree:
        output, residuals = run_forward(*primals)
        # Only the backward kernel reads the residuals, and its own derivative ignores them.
        zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, residuals)
        output_tangent = compute_reference_tangent((*primals, None), tangents[0])
        return (output, residuals), (output_tangent, zeros)

    @jax.custom_jvp
    def run_backward(saved: PyTree, cotangent: Array) -> list[Array]:
        inputs, constants, residuals = saved
        return list(backward(inputs, constants, residuals, cotangent))

    @run_backward.defjvp
    def differentiate_backward(primals: PyTree, tangents: PyTree) -> PyTree:
        (inputs, constants, _), cotangent = primals
        (input_tangents, _, _), cotangent_tangent = tangents

        def run_reference_backward(inputs: Sequence[Array], cotangent: Array) -> list[Array]:
            _, vjp_fn = jax.vjp(lambda *inputs: reference(inputs, constants), *inputs)
            return list(vjp_fn(cotangent))

        _, tangent = jax.jvp(
            run_reference_backward, (inputs, cotangent), (input_tangents, cotangent_tangent)
        )
        return run_backward(*primals), tangent

    @jax.custom_jvp
    def apply_kernel(inputs: Sequence[Array], constants: PyTree) -> Array:
        output, _ = forward(inputs, constants, False)
        return output

    @apply_kernel.defjvp
    def differentiate_kernel(primals: PyTree, tangents: PyTree) -> tuple[Array, Array]:
        output, residuals = run_forward(*primals)
        saved, saved_tree = jax.tree.flatten((*primals, residuals))

        def apply_linear_map(saved: Sequence[Array], tangents: Sequence[Array]) -> Array:
            return compute_reference_tangent(jax.tree.unflatten(saved_tree, saved), tangents)

        def apply_transpose(saved: Sequence[Array], cotangent: Array) -> list[Array]:
            return run_backward(jax.tree.unflatten(saved_tree, saved), cotangent)

        tangent = _linear_map_p.bind(
            *saved,
            *tangents[0],
            saved_count=len(saved),
            output_type=jax.typeof(output),
            apply=apply_linear_map,
            transpose=apply_transpose,
        )
        return output, tangent

    return apply_kernel


def _evaluate_linear_map(
    *arguments: Array, saved_count: int, apply: Callable[..., Array], **_: Any
) -> Array:
    """Evaluate `_linear_map_p`, which is linear in the `arguments` after `saved_count`."""
    return apply(arguments[:saved_count], arguments[saved_count:])


def _differentiate_linear_map(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Array, Array]:
    return jax.jvp(
        functools.partial(_evaluate_linear_map, **params),
        tuple(primals),
        tuple(map(ad.instantiate_zeros, tangents)),
    )


def _transpose_linear_map(
    cotangent: Any, *arguments: Any, saved_count: int, transpose: Callable[..., Any], **_: Any
) -> list[Any]:
    cotangents = transpose(arguments[:saved_count], ad.instantiate_zeros(cotangent))
    results: list[Any] = [None] * saved_count
    for argument, argument_cotangent in zip(arguments[saved_count:], cotangents, strict=True):
        results.append(argument_cotangent if ad.is_undefined_primal(argument) else None)
    return results


def _batch_linear_map(
    arguments: Sequence[Array],
    axes: Sequence[int | None],
    *,
    apply: Any,
    transpose: Any,
    saved_count: int,
    **_: Any,
) -> tuple[Array, int]:
    """Give every argument a leading batch axis, and map both linear functions over it."""
    pairs = list(zip(arguments, axes, strict=True))
    batch_size = next(argument.shape[axis] for argument, axis in pairs if axis is not None)
    batched = []
    for argument, axis in pairs:
        if axis is None:
            batched.append(jnp.broadcast_to(argument, (batch_size, *argument.shape)))
        else:
            batched.append(jnp.moveaxis(argument, axis, 0))
    params = {
        "saved_count": saved_count,
        "apply": jax.vmap(apply),
        "transpose": jax.vmap(transpose),
    }
    output_type = jax.make_jaxpr(functools.partial(_evaluate_linear_map, **params))(
        *batched
    ).out_avals[0]
    return _linear_map_p.bind(*batched, output_type=output_type, **params), 0


_linear_map_p = Primitive("linear_map")
_linear_map_p.def_impl(_evaluate_linear_map)
_linear_map_p.def_abstract_eval(lambda *_, output_type, **__: output_type)
mlir.register_lowering(_linear_map_p, mlir.lower_fun(_evaluate_linear_map, multiple_results=False))
ad.primitive_jvps[_linear_map_p] = _differentiate_linear_map
ad.primitive_transposes[_linear_map_p] = _transpose_linear_map
batching.primitive_batchers[_linear_map_p] = _batch_linear_map
