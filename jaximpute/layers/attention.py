"""Sparse attention: a replacement for `jax.nn.dot_product_attention`, and an adapter for Flax.

This module needs only JAX. `SparseSelfAttention` needs Flax, and is imported on first access.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaximpute.errors import OptionError
from jaximpute.layers._attention.blockwise import map_query_blocks, should_use_blocks
from jaximpute.layers._attention.core import compute_attention, get_scores_shape
from jaximpute.layers._attention.dense import (
    AttentionConfig,
    AttentionInputs,
    combine_values,
    compute_scores,
)
from jaximpute.layers._attention.visibility import build_visibility
from jaximpute.layers.sparsegen import Implementation

if TYPE_CHECKING:
    from jax.typing import ArrayLike, DTypeLike
    from jaxtyping import Bool, Float, Int, PRNGKeyArray

    from jaximpute.layers.self_attention import SparseSelfAttention

__all__ = ["SparseSelfAttention", "flax_attention_fn", "sparse_attention"]


def __getattr__(name: str) -> Any:
    """Import `SparseSelfAttention` lazily."""
    if name != "SparseSelfAttention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaximpute.layers.self_attention import SparseSelfAttention

    return SparseSelfAttention


def sparse_attention(
    query: Float[ArrayLike, "*batch queries heads dim"],
    key: Float[ArrayLike, "*batch keys key_heads dim"],
    value: Float[ArrayLike, "*batch keys key_heads value_dim"],
    bias: Float[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    mask: Bool[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    *,
    scale: Float[ArrayLike, ""] | None = None,
    is_causal: bool = False,
    query_seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    key_value_seq_lengths: Int[ArrayLike, "*batch"] | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    alpha: Float[ArrayLike, "..."] = 2.0,
    lam: Float[ArrayLike, "..."] = 0.0,
    mask_diagonal: bool = False,
    query_offset: Int[ArrayLike, ""] | None = None,
    implementation: Implementation | Literal["xla"] | None = None,
) -> Float[Array, "*batch queries heads value_dim"]:
    """Compute ``entmax((scale Q K^T + bias) / (1 - lam), alpha) V``.

    It takes the arguments of `jax.nn.dot_product_attention`. A query whose keys are all masked
    gives zeros. Steps beyond the sequence lengths, and steps that `mask` excludes entirely, may
    have any value, including NaN.

    Args:
      query: The query of each step and head. There may be any number of batch axes, or none.
      key: The key of each step and key head. With fewer heads than `query`, each key head is shared
        by a group of consecutive query heads.
      value: The value of each key.
      bias: Added to the scaled scores.
      mask: True where a query may attend to a key.
      scale: Multiplies the scores. The default is ``1 / sqrt(dim)``.
      is_causal: Query ``i`` attends to no key after key ``i``.
      query_seq_lengths: The number of queries in each sequence. The padding after them gives zeros.
      key_value_seq_lengths: The number of keys in each sequence. The padding after them is masked.
      local_window_size: With ``(left, right)``, query ``i`` attends only to keys ``i - left`` to
        ``i + right``. A single integer sets both.
      alpha: The entmax exponent, above 1. The default, 2, is sparsegen. A scalar, or one per head
        with shape ``(heads,)`` or ``(heads, 1, 1)``. It may be traced and differentiated, but a
        static 1.5 or 2 is fastest.
      lam: The sparsity, below 1, as in `sparsegen_lin`. It takes the same shapes as `alpha`.
      mask_diagonal: No step attends to itself.
      query_offset: The key index of the first query, for decoding with a KV cache. It may be
        traced. `is_causal`, `local_window_size` and `mask_diagonal` treat query ``i`` as step
        ``query_offset + i``. None means 0, except that `mask_diagonal` without `is_causal` then
        requires as many queries as keys.
      implementation: The solver for the weights, as in `sparsegen_lin`. ``"xla"`` means
        ``"newton"``.

    Returns:
      For each query and head, a weighted mean of the values.

    Raises:
      OptionError: If the shapes are inconsistent, `alpha` or `lam` is out of range, `mask` is not
        boolean, or the lengths, `local_window_size` or `query_offset` are not integers.

    Example:
      >>> x = jnp.arange(2.0).reshape(2, 1, 1)
      >>> sparse_attention(x, x, x, mask_diagonal=True).ravel().tolist()
      [1.0, 0.0]
      >>> sparse_attention(x, x, x, is_causal=True, scale=0.5).ravel().tolist()
      [0.0, 0.75]
    """
    query, key, value = (jnp.asarray(array) for array in (query, key, value))
    # As in JAX, an unbatched input is a batch of one, whose axis the masks and lengths may include.
    batched_inputs = [array[None] if array.ndim == 3 else array for array in (query, key, value)]
    output, _ = compute_attention(
        *batched_inputs,
        alpha=alpha,
        lam=lam,
        scale=scale,
        is_causal=is_causal,
        mask_diagonal=mask_diagonal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        query_offset=query_offset,
        bias=bias,
        mask=mask,
        implementation=implementation,
    )
    return output[0] if query.ndim == 3 else output


def flax_attention_fn(
    *,
    alpha: Float[ArrayLike, "..."] = 2.0,
    lam: Float[ArrayLike, "..."] = 0.0,
    is_causal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    mask_diagonal: bool = False,
    implementation: Implementation | None = None,
) -> Callable[..., Array]:
    """Build an `attention_fn` for Flax's multi-head attention modules.

    It supports the masks, dropout, `sow_weights` and ``decode=True`` of
    `flax.linen.MultiHeadDotProductAttention` and `flax.nnx.MultiHeadAttention`. When decoding, Flax
    does not pass the query's position, so the position is taken to be the last key that the mask
    allows in any sequence of the batch.

    Args:
      alpha: The entmax exponent, as in `sparse_attention`.
      lam: The sparsity, as in `sparse_attention`.
      is_causal: No query attends to a later key. Unlike a causal `mask`, this skips the masked
        blocks of a long sequence. NNX's `is_causal` argument has the same effect.
      local_window_size: As in `sparse_attention`.
      mask_diagonal: No step attends to itself.
      implementation: The solver for the weights, as in `sparsegen_lin`.

    Returns:
      A replacement for `flax.linen.dot_product_attention` and `flax.nnx.dot_product_attention`.

    Example:
      >>> import flax.linen as nn
      >>> attention_fn = flax_attention_fn(mask_diagonal=True)
      >>> layer = nn.MultiHeadDotProductAttention(1, attention_fn=attention_fn)
      >>> x = jnp.zeros((3, 4))
      >>> variables = layer.init(jax.random.key(0), x)
      >>> _, state = layer.apply(variables, x, sow_weights=True, mutable="intermediates")
      >>> state["intermediates"]["attention_weights"][0].tolist()
      [[[0.0, 0.5, 0.5], [0.5, 0.0, 0.5], [0.5, 0.5, 0.0]]]
    """
    is_always_causal = is_causal

    # Linen passes only the keywords that this signature names.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: PRNGKeyArray | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        module: Any = None,
        is_causal: bool = False,
    ) -> Array:
        compute_dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
        query, key, value = (jnp.asarray(array, compute_dtype) for array in (query, key, value))
        scores_shape = get_scores_shape(query, key, value)
        is_causal = is_causal or is_always_causal
        query_offset = None
        if mask is not None:
            mask = jnp.asarray(mask, bool)  # Flax's masks are floats.
            uses_positions = is_causal or mask_diagonal or local_window_size is not None
            if uses_positions and query.shape[-3] == 1:
                query_offset = _find_last_allowed_key(mask)
        dropout_scale = None
        if dropout_rate > 0 and not deterministic:
            dropout_scale = _sample_dropout_scale(
                dropout_rng, dropout_rate, scores_shape, broadcast_dropout
            )
        output, weights = compute_attention(
            query,
            key,
            value,
            alpha=alpha,
            lam=lam,
            is_causal=is_causal,
            mask_diagonal=mask_diagonal,
            local_window_size=local_window_size,
            query_offset=query_offset,
            bias=bias,
            mask=mask,
            implementation=implementation,
            dropout_scale=dropout_scale,
            return_weights=module is not None,
            precision=precision,
        )
        if weights is not None:
            _sow_weights(module, weights)
        return output

    return attention_fn


def compute_custom_attention(
    query: Float[Array, "*batch queries heads dim"],
    key: Float[Array, "*batch keys key_heads dim"],
    value: Float[Array, "*batch keys key_heads value_dim"],
    weights_fn: Callable[[Array, Array | None], Array],
    *,
    mask: Bool[ArrayLike, "*#batch #heads #queries #keys"] | None = None,
    mask_diagonal: bool = False,
    allow_blocks: bool = True,
) -> Float[Array, "*batch queries heads value_dim"]:
    """Compute attention with a custom function for the weights, for the baseline models.

    Args:
      query: As in `sparse_attention`.
      key: As in `sparse_attention`.
      value: As in `sparse_attention`.
      weights_fn: Maps the scaled scores, and a boolean mask or None, to the weights.
      mask: True where a query may attend to a key.
      mask_diagonal: No step attends to itself.
      allow_blocks: Process a long sequence in blocks of queries. With False, `weights_fn` is called
        once, on all the scores.

    Returns:
      For each query and head, the weighted sum of the values.
    """
    visibility, band = build_visibility(
        get_scores_shape(query, key, value), mask=mask, mask_diagonal=mask_diagonal
    )
    inputs = AttentionInputs(*visibility.clear_padding(query, key, value), visibility)
    config = AttentionConfig()

    def attend_block(block: AttentionInputs) -> Array:
        scores = compute_scores(block, config)
        weights = weights_fn(scores, block.visibility.build_mask(scores.shape))
        return combine_values(weights, block, config)

    if allow_blocks and should_use_blocks(inputs):
        return map_query_blocks(attend_block, inputs, band)
    return attend_block(inputs)


def masked_softmax(
    scores: Float[Array, "*shape"], mask: Bool[Array, "..."] | None
) -> Float[Array, "*shape"]:
    """Return the softmax of `scores` where `mask` is True. A fully masked row gives zeros."""
    return jax.nn.softmax(scores, where=mask)


def _find_last_allowed_key(mask: Bool[Array, "*shape keys"]) -> Int[Array, ""]:
    """Return the largest key index at which any element of `mask` is True."""
    is_allowed = mask.any(tuple(range(mask.ndim - 1)))
    return jnp.where(is_allowed, jnp.arange(mask.shape[-1]), 0).max()


def _sample_dropout_scale(
    rng: PRNGKeyArray | None, rate: float, scores_shape: tuple[int, ...], is_broadcast: bool
) -> Float[Array, "*#batch #heads queries keys"]:
    """Sample a factor for each weight: 0 with probability `rate`, and else ``1 / (1 - rate)``."""
    if rng is None:
        raise OptionError(f"dropout_rate={rate} needs a dropout_rng, not None.")
    shape = scores_shape
    if is_broadcast:
        shape = (1,) * (len(scores_shape) - 2) + scores_shape[-2:]
    keep_mask = jax.random.bernoulli(rng, 1 - rate, shape)
    return jnp.where(keep_mask, 1 / max(1 - rate, 1e-12), 0.0)


def _sow_weights(module: Any, weights: Float[Array, "*batch heads queries keys"]) -> None:
    """Store `weights` in a Linen or NNX `module`, where Flax's attention stores them."""
    import flax.linen as nn

    if isinstance(module, nn.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)
