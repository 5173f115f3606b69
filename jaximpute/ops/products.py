"""Matrix products whose backward pass is faster than JAX's under `reverse_only`.

Under ``jax.default_matmul_precision("bfloat16")`` they round their operands to bfloat16, as a TPU
does. XLA ignores that setting on other devices, although a recent CPU multiplies bfloat16 twice as
fast as float32.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaximpute.ops.reverse_mode import REVERSE_ONLY
from jaximpute.ops.varying_axes import keep_varying


class _ProductConfig(NamedTuple):
    """The static arguments of a product.

    `precision` is stored because the backward pass is traced outside the caller's context.
    """

    operand_dtype: DTypeLike
    result_dtype: DTypeLike
    left_dtype: DTypeLike
    right_dtype: DTypeLike
    precision: str | None


def has_bfloat16_matmul() -> bool:
    """Return whether bfloat16 operands can be multiplied into a float32 result.

    On a CPU, JAX before 0.12.2 fails to do so at some shapes.
    """
    return jax.__version_info__ >= (0, 12, 2) or jax.default_backend() != "cpu"


def contract_arrays(
    subscripts: str, left: Array, right: Array, *, preferred_element_type: DTypeLike | None = None
) -> Array:
    """Compute `jax.numpy.einsum` of two arrays, with a custom VJP under `reverse_only`.

    Args:
      subscripts: An einsum expression with ``->``. Each index must appear in at least two of its
        three terms.
      left: The first operand.
      right: The second operand.
      preferred_element_type: The dtype of the result. None promotes the operands' dtypes.

    Returns:
      The contraction.
    """
    operand_dtype = jnp.result_type(left, right)
    result_dtype = jnp.dtype(preferred_element_type or operand_dtype)
    precision = jax.config.values["jax_default_matmul_precision"]
    if operand_dtype == jnp.float32 and precision == "bfloat16" and has_bfloat16_matmul():
        operand_dtype = jnp.dtype(jnp.bfloat16)
    config = _ProductConfig(operand_dtype, result_dtype, left.dtype, right.dtype, precision)
    if not REVERSE_ONLY.value:
        return _contract(subscripts, config, left, right)
    varying_left = keep_varying(left, right)
    varying_right = keep_varying(right, left)
    return _contract_with_custom_vjp(subscripts, config, varying_left, varying_right)


def _contract(subscripts: str, config: _ProductConfig, left: Array, right: Array) -> Array:
    result, _ = _run_forward(subscripts, config, left, right)
    return result


def _run_forward(
    subscripts: str, config: _ProductConfig, left: Array, right: Array
) -> tuple[Array, tuple[Array, Array]]:
    left = left.astype(config.operand_dtype)
    right = right.astype(config.operand_dtype)
    result = jnp.einsum(
        subscripts,
        left,
        right,
        precision=config.precision,
        preferred_element_type=config.result_dtype,
    )
    return result, (left, right)


def _run_backward(
    subscripts: str, config: _ProductConfig, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Return the operands' cotangents, without transposing `cotangent`.

    JAX's rule transposes it, and XLA then recomputes its producers without vectorizing them.
    """
    left_axes, right_axes, result_axes = subscripts.replace("->", ",").split(",")
    left, right = operands
    cotangent = cotangent.astype(config.operand_dtype)
    einsum = functools.partial(jnp.einsum, precision=config.precision)
    left_cotangent = einsum(
        f"{result_axes},{right_axes}->{left_axes}",
        cotangent,
        right,
        preferred_element_type=config.left_dtype,
    )
    right_cotangent = einsum(
        f"{left_axes},{result_axes}->{right_axes}",
        left,
        cotangent,
        preferred_element_type=config.right_dtype,
    )
    return left_cotangent, right_cotangent


_contract_with_custom_vjp = jax.custom_vjp(_contract, nondiff_argnums=(0, 1))
_contract_with_custom_vjp.defvjp(_run_forward, _run_backward)
