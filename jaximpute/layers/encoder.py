"""The transformer encoder layer of ST-Impute."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, cast

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaximpute.layers.kernels import support
from jaximpute.layers.reverse import reverse_only
from jaximpute.layers.self_attention import SparseSelfAttention
from jaximpute.ops import hash_rng
from jaximpute.ops.attention_maps import is_attention_map_requested
from jaximpute.ops.auto_sharding import auto_shard_method
from jaximpute.ops.dense import ReverseDense
from jaximpute.ops.norm import ReverseLayerNorm

Tokens = Float[Array, "batch time width"]


class EncoderLayer(nn.Module):
    """Self-attention and a feed-forward network, each followed by dropout, a residual and a norm.

    If `attention` is fused, the layer has only reverse-mode derivatives, and everything after the
    attention may run as one GPU kernel.

    Attributes:
      attention: A module built with ``parent=None``, so that this layer holds its parameters.
      hidden_width: The hidden width of the feed-forward network.
      dropout_rate: The dropout probability of both residual branches.
      dtype: The dtype of the computation. The parameters are float32.

    Example:
      >>> import jax
      >>> attention = SparseSelfAttention(heads=2, parent=None)
      >>> layer = EncoderLayer(attention, 8, dropout_rate=0.1, dtype="float32")
      >>> x = jnp.arange(12.0).reshape(1, 3, 4)
      >>> valid = jnp.ones((1, 3), bool)
      >>> output, _ = jax.jit(layer.init_with_output)(jax.random.key(0), x, 0, valid, None)
      >>> [round(deviation, 2) for deviation in output[0].std(-1).tolist()]
      [1.0, 1.0, 1.0]
    """

    attention: SparseSelfAttention
    hidden_width: int
    dropout_rate: float
    dtype: str

    @auto_shard_method
    @nn.compact
    def __call__(
        self,
        x: Tokens,
        index: Int[Array, ""],
        valid: Bool[Array, "batch time"],
        key: PRNGKeyArray | None,
    ) -> Tokens:
        """Apply the layer.

        Args:
          x: The tokens.
          index: The index of the layer in its stack. It selects the dropout streams, so that layers
            that share a `key` have independent masks.
          valid: False at padding, to which no step attends.
          key: The random key for dropout. None disables dropout.

        Returns:
          The updated tokens.
        """
        with reverse_only() if self.attention.fused else contextlib.nullcontext():
            if self._should_use_kernel(x):
                return self._dispatch_kernel(x, index, valid, key)
            return self._apply_with_xla(x, index, valid, key)

    @nn.nowrap
    def _apply_with_xla(
        self, x: Tokens, index: Array, valid: Array, key: PRNGKeyArray | None
    ) -> Tokens:
        update = self.attention(x, valid)
        update = hash_rng.apply_dropout(key, update, self.dropout_rate, stream=2 * index)
        x = ReverseLayerNorm(self.dtype, name="attention_norm")(x + update)

        hidden = nn.relu(ReverseDense(self.hidden_width, dtype=self.dtype, name="expand")(x))
        update = ReverseDense(x.shape[-1], dtype=self.dtype, name="contract")(hidden)
        update = hash_rng.apply_dropout(key, update, self.dropout_rate, stream=2 * index + 1)
        return ReverseLayerNorm(self.dtype, name="output_norm")(x + update)

    @nn.nowrap
    def _dispatch_kernel(
        self, x: Tokens, index: Array, valid: Array, key: PRNGKeyArray | None
    ) -> Tokens:
        """Apply the layer with the block kernel on an NVIDIA GPU, and with XLA elsewhere."""
        layer, variables = self.unbind()
        unfused_layer = layer.clone(attention=layer.attention.clone(fused=False))
        return support.dispatch_by_platform(
            lambda x: _apply_with_kernel(layer, variables["params"], x, index, valid, key),
            lambda x: cast(Array, unfused_layer.apply(variables, x, index, valid, key)),
            x,
            is_forced=layer.attention.implementation == "mosaic",
        )

    def _should_use_kernel(self, x: Tokens) -> bool:
        """Return whether the block kernel supports this call, and is requested or the default."""
        if not self.attention.fused or self.is_initializing() or is_attention_map_requested(self):
            return False
        width = x.shape[-1]
        if (width, self.hidden_width) not in support.BLOCK_WIDTHS or x.dtype != self.dtype:
            return False
        return support.should_fuse("block", x, width, self.attention.implementation)


def _apply_with_kernel(
    layer: EncoderLayer,
    params: Mapping[str, Any],
    x: Tokens,
    index: Array,
    valid: Array,
    key: PRNGKeyArray | None,
) -> Tokens:
    """Apply the attention of `layer`, and then the block kernel from its output projection on."""
    from jaximpute.layers.kernels import block  # Pallas is slow to import.

    attended = layer.attention.apply({"params": params["attention"]}, x, valid, project=False)
    matrices = block.Matrices(
        out=params["attention"]["out"]["kernel"],
        expand=params["expand"]["kernel"],
        contract=params["contract"]["kernel"],
    )
    lower_expand_bias, upper_expand_bias = jnp.split(params["expand"]["bias"], 2)
    vectors = block.Vectors(
        out_bias=params["attention"]["out"]["bias"],
        lower_expand_bias=lower_expand_bias,
        upper_expand_bias=upper_expand_bias,
        contract_bias=params["contract"]["bias"],
        first_scale=params["attention_norm"]["scale"],
        first_shift=params["attention_norm"]["bias"],
        second_scale=params["output_norm"]["scale"],
        second_shift=params["output_norm"]["bias"],
    )
    return block.apply_fused_block(
        cast(Array, attended), x, matrices, vectors, key, 2 * index, layer.dropout_rate
    )
