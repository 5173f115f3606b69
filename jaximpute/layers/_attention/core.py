"""Argument validation and algorithm selection for every public attention layer."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaximpute.errors import OptionError
from jaximpute.layers._attention.blockwise import attend_blockwise, should_use_blocks
from jaximpute.layers._attention.dense import AttentionConfig, AttentionInputs, attend_dense
from jaximpute.layers._attention.kernel_dispatch import attend_with_kernel, should_use_kernel
from jaximpute.layers._attention.sharding import attend_per_shard, has_explicit_sharding
from jaximpute.layers._attention.visibility import Band, build_visibility
from jaximpute.layers.sparsegen import Implementation
from jaximpute.ops.shapes import align_rank

if TYPE_CHECKING:
    from jax.typing import ArrayLike
    from jaxtyping import Bool, Float, Int

    from jaximpute.layers._attention.dense import Output, Scores

_IMPLEMENTATIONS = (None, "xla", *get_args(Implementation))
# The open interval of valid values, and its description in an error message.
_PARAMETER_RANGES = {"alpha": (1, math.inf, "above 1"), "lam": (-math.inf, 1, "below 1")}


def compute_attention(
    query: Float[Array, "*batch queries heads dim"],
    key: Float[Array, "*batch keys key_heads dim"],
    value: Float[Array, "*batch keys key_heads value_dim"],
    *,
    alpha: Float[ArrayLike, "..."] = 2.0,
    lam: Float[ArrayLike, "..."] = 0.0,
    scale: Float[ArrayLike, ""] | None = None,
    is_causal: bool = False,
    mask_diagonal: bool = False,
    query_seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    key_value_seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: Int[ArrayLike, ""] | None = None,
    bias: Float[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    mask: Bool[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    implementation: Implementation | Literal["xla"] | None = None,
    sparse: bool = True,
    dropout_scale: Float[Array, "*#batch #heads queries keys"] | None = None,
    return_weights: bool = False,
    precision: lax.PrecisionLike = None,
    fused: bool = False,
    finite_padding: bool = False,
) -> tuple[Output, Scores | None]:
    """Compute attention. The arguments up to `implementation` are those of `sparse_attention`.

    Args:
      sparse: False uses softmax, and ignores `alpha` and `lam`.
      dropout_scale: Multiplies the weights: 0 where they are dropped, and else ``1 / (1 - rate)``.
      return_weights: Also return the weights before dropout, which takes quadratic memory.
      precision: The precision of the matrix products.
      fused: Use `contract_arrays` for the matrix products, and ignore `precision`.
      finite_padding: The caller guarantees that masked queries, keys and values are finite, which
        saves a pass over them.

    Returns:
      The output, and the weights or None.
    """
    if implementation not in _IMPLEMENTATIONS:
        raise OptionError(
            f"implementation must be one of {_IMPLEMENTATIONS}, not {implementation!r}."
        )
    scores_shape = get_scores_shape(query, key, value)
    visibility, band = build_visibility(
        scores_shape,
        mask=mask,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        is_causal=is_causal,
        mask_diagonal=mask_diagonal,
        local_window_size=local_window_size,
        query_offset=query_offset,
    )
    static_alpha, alpha_array = parse_parameter(alpha if sparse else 2.0, "alpha", scores_shape)
    static_lam, lam_array = parse_parameter(lam if sparse else 0.0, "lam", scores_shape)
    inputs = AttentionInputs(
        query=query,
        key=key,
        value=value,
        visibility=visibility,
        bias=None if bias is None else align_rank(jnp.asarray(bias), scores_shape, "bias"),
        scale=None if scale is None else align_rank(jnp.asarray(scale), scores_shape, "scale"),
        alpha=alpha_array,
        lam=lam_array,
        dropout_scale=dropout_scale,
    )
    config = AttentionConfig(
        alpha=static_alpha,
        lam=static_lam,
        sparse=sparse,
        implementation="newton" if implementation == "xla" else implementation,
        precision=precision,
        fused=fused,
    )
    xla_only_options = (bias, mask, local_window_size, query_offset, dropout_scale)
    needs_xla = return_weights or any(option is not None for option in xla_only_options)
    if not needs_xla and should_use_kernel(inputs, config, scale):
        output = attend_with_kernel(
            inputs,
            config,
            scale,
            compute_attention,
            is_causal=is_causal,
            mask_diagonal=mask_diagonal,
            query_lengths=query_seq_lengths,
            key_lengths=key_value_seq_lengths,
        )
        return output, None
    attend = _attend_sharded if has_explicit_sharding(inputs) else _attend_unsharded
    return attend(
        inputs, band, config=config, return_weights=return_weights, finite_padding=finite_padding
    )


def get_scores_shape(query: Array, key: Array, value: Array) -> tuple[int, ...]:
    """Return ``(*batch, heads, queries, keys)``, after checking that the shapes are consistent."""
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if min(query.ndim, key.ndim) < 3 or key.shape[:-1] != value.shape[:-1]:
        raise OptionError(
            f"Expected shapes [..., time, heads, dim] with one value per key. Got {shapes}."
        )
    if (query.shape[:-3], query.shape[-1]) != (key.shape[:-3], key.shape[-1]):
        raise OptionError(f"Queries and keys must agree in batch and dim. Got {shapes}.")
    if query.shape[-2] != key.shape[-2] and query.shape[-2] % key.shape[-2] != 0:
        raise OptionError(f"The query heads must be a multiple of the key heads. Got {shapes}.")
    return (*query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3])


def _attend_unsharded(
    inputs: AttentionInputs,
    band: Band,
    *,
    config: AttentionConfig,
    return_weights: bool,
    finite_padding: bool,
) -> tuple[Output, Scores | None]:
    """Compute attention with XLA on one device: blockwise for a long sequence, and else dense."""
    if not finite_padding:
        query, key, value = inputs.visibility.clear_padding(inputs.query, inputs.key, inputs.value)
        inputs = inputs._replace(query=query, key=key, value=value)
    if not return_weights and should_use_blocks(inputs):
        return attend_blockwise(inputs, config, band), None
    output, weights = attend_dense(inputs, config)
    return output, weights if return_weights else None


@functools.partial(jax.jit, static_argnames=("band", "config", "return_weights", "finite_padding"))
def _attend_sharded(
    inputs: AttentionInputs,
    band: Band,
    *,
    config: AttentionConfig,
    return_weights: bool,
    finite_padding: bool,
) -> tuple[Output, Scores | None]:
    """Run `_attend_unsharded` on each shard of `inputs`."""
    attend = functools.partial(
        _attend_unsharded,
        config=config,
        return_weights=return_weights,
        finite_padding=finite_padding,
    )
    return attend_per_shard(attend, inputs, band)


def parse_parameter(
    value: Any, name: str, scores_shape: tuple[int, ...]
) -> tuple[float | None, Array | None]:
    """Validate the argument `name`, which is ``"alpha"`` or ``"lam"``.

    Returns:
      ``(float, None)`` for a concrete scalar, and otherwise ``(None, array)``, where the array has
      the rank of the scores.
    """
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    if not is_traced:
        lower, upper, description = _PARAMETER_RANGES[name]
        concrete = np.asarray(value, np.float64)
        if not np.all((concrete > lower) & (concrete < upper)):
            raise OptionError(f"{name} must be finite and {description}, not {value}.")
        if concrete.ndim == 0:
            return float(concrete), None
    array = jnp.asarray(value)
    if array.ndim == 1:  # One value per head.
        array = array[:, None, None]
    return None, align_rank(array, (*scores_shape[:-1], 1), name)
