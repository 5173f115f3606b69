"""Attention on a materialized score matrix: the scores, the weights and the weighted sum."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaximpute.layers.sparsegen import Implementation, entmax, sparsegen_lin
from jaximpute.ops.products import contract_arrays

if TYPE_CHECKING:
    from jax.typing import DTypeLike
    from jaxtyping import Float

    from jaximpute.layers._attention.visibility import Visibility

    Scores = Float[Array, "*batch heads queries keys"]
    Output = Float[Array, "*batch queries heads value_dim"]


class AttentionInputs(NamedTuple):
    """The validated array arguments of attention.

    All arrays after `value` are scalars or have the rank of the scores.
    """

    query: Float[Array, "*batch queries heads dim"]
    key: Float[Array, "*batch keys key_heads dim"]
    value: Float[Array, "*batch keys key_heads value_dim"]
    visibility: Visibility
    bias: Float[Array, "*#batch #heads #queries #keys"] | None = None
    scale: Float[Array, "*#batch #heads #queries #keys"] | None = None
    alpha: Float[Array, "*#batch #heads #queries 1"] | None = None
    lam: Float[Array, "*#batch #heads #queries 1"] | None = None
    dropout_scale: Float[Array, "*#batch #heads queries keys"] | None = None

    def map_score_arrays(self, function: Callable[[Array], Array]) -> AttentionInputs:
        """Apply `function` to each array that has the rank of the scores."""

        def map_leaf(leaf: Array) -> Array:
            return function(leaf) if jnp.ndim(leaf) > 0 else leaf

        query, key, value, *other_fields = self
        return AttentionInputs(query, key, value, *jax.tree.map(map_leaf, other_fields))


class AttentionConfig(NamedTuple):
    """The static arguments of attention. Those not listed are as in `compute_attention`.

    Attributes:
      alpha: None if `AttentionInputs` holds it as an array.
      lam: None if `AttentionInputs` holds it as an array.
      head_major: Put the head axis before the query axis in both matrix products. For a batch of
        one on a CPU, XLA otherwise transposes the scores.
    """

    alpha: float | None = 2.0
    lam: float | None = 0.0
    sparse: bool = True
    implementation: Implementation | None = None
    precision: lax.PrecisionLike = None
    fused: bool = False
    head_major: bool = False


def attend_dense(inputs: AttentionInputs, config: AttentionConfig) -> tuple[Output, Scores]:
    """Return the attention output, and the weights before dropout."""
    scores = compute_scores(inputs, config)
    mask = inputs.visibility.build_mask(scores.shape)
    alpha: Any = inputs.alpha if config.alpha is None else config.alpha
    if not config.sparse:
        weights = jax.nn.softmax(scores, where=mask)
    elif config.alpha == 2:
        weights = sparsegen_lin(scores, where=mask, implementation=config.implementation)
    else:
        weights = entmax(scores, alpha, where=mask, implementation=config.implementation)
    return combine_values(weights, inputs, config), weights


def compute_scores(inputs: AttentionInputs, config: AttentionConfig) -> Scores:
    """Return ``(scale * query @ key.T + bias) / (1 - lam)``, unmasked and in at least float32."""
    *batch_shape, query_count, heads, dim = inputs.query.shape
    key_heads = inputs.key.shape[-2]
    dtype = jnp.promote_types(inputs.query.dtype, jnp.float32)
    if key_heads != heads:
        group_size = heads // key_heads
        grouped_shape = (*batch_shape, key_heads, group_size, query_count, dim)
        grouped_query = inputs.query.swapaxes(-2, -3).reshape(grouped_shape)
        scores = _contract("...hgqd,...khd->...hgqk", grouped_query, inputs.key, config, dtype)
        scores = scores.reshape(*batch_shape, heads, *scores.shape[-2:])
    elif config.head_major:
        head_major_query = inputs.query.swapaxes(-2, -3)
        scores = _contract("...hqd,...khd->...hqk", head_major_query, inputs.key, config, dtype)
    else:
        scores = _contract("...qhd,...khd->...hqk", inputs.query, inputs.key, config, dtype)
    if inputs.scale is None:
        scores /= math.sqrt(dim)
    else:
        scores *= inputs.scale.astype(scores.dtype)
    if inputs.bias is not None:
        scores += inputs.bias.astype(scores.dtype)
    if inputs.lam is not None:
        return _divide_by_temperature(scores, 1 - inputs.lam.astype(scores.dtype))
    return scores / (1 - config.lam) if config.lam else scores


def combine_values(weights: Scores, inputs: AttentionInputs, config: AttentionConfig) -> Output:
    """Apply dropout to `weights`, and return the weighted sum of the values."""
    *batch_shape, heads, query_count, key_count = weights.shape
    key_heads, value_dim = inputs.value.shape[-2:]
    if inputs.dropout_scale is not None:
        weights *= inputs.dropout_scale.astype(weights.dtype)
    weights = weights.astype(inputs.value.dtype)
    if key_heads != heads:
        grouped_weights = weights.reshape(
            *batch_shape, key_heads, heads // key_heads, query_count, key_count
        )
        output = _contract("...hgqk,...khd->...hgqd", grouped_weights, inputs.value, config)
        return output.reshape(*batch_shape, heads, query_count, value_dim).swapaxes(-2, -3)
    if config.head_major:
        return _contract("...hqk,...khd->...hqd", weights, inputs.value, config).swapaxes(-2, -3)
    return _contract("...hqk,...khd->...qhd", weights, inputs.value, config)


def _divide_by_temperature(
    scores: Scores, temperature: Float[Array, "*#batch #heads #queries 1"]
) -> Scores:
    """Divide `scores` by `temperature`, whose gradient stays finite where a bias is ``-inf``."""
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)
    is_masked = scores == -jnp.inf
    return jnp.where(is_masked, -jnp.inf, jnp.where(is_masked, 0, scores) / temperature)


def _contract(
    subscripts: str,
    left: Array,
    right: Array,
    config: AttentionConfig,
    dtype: DTypeLike | None = None,
) -> Array:
    if config.fused:
        return contract_arrays(subscripts, left, right, preferred_element_type=dtype)
    return jnp.einsum(
        subscripts, left, right, precision=config.precision, preferred_element_type=dtype
    )
