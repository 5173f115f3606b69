"""The transformer blocks of SAND's reference implementation, which `PaperSand` stacks.

Flax derives parameter paths and dropout streams from these classes' names and from the order in
which submodules are created. Saved models depend on both.
"""

from __future__ import annotations

import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaximpute.layers.attention import compute_custom_attention, masked_softmax
from jaximpute.ops import hash_rng


class Dropout(nn.Module):
    """Dropout whose random stream is a hash of its path, so that all modules can share one key."""

    rate: float

    def __call__(
        self, x: Float[Array, "*shape"], key: PRNGKeyArray | None
    ) -> Float[Array, "*shape"]:
        """Apply dropout to `x`, or return it unchanged if `key` is None."""
        stream = jnp.uint32(zlib.crc32("/".join(self.path).encode()))
        return hash_rng.apply_dropout(key, x, self.rate, stream=stream)


class Unit(nn.Module):
    """The authors' feed-forward unit: a residual MLP with a layer norm after every layer.

    Attributes:
      width: The number of output features.
      hidden_width: The number of features in the residual layers.
      depth: The number of residual layers.
      dropout_rate: Applies to the input of every layer but the first.
    """

    width: int
    hidden_width: int
    depth: int
    dropout_rate: float

    @nn.compact
    def __call__(
        self, x: Float[Array, "*shape features"], key: PRNGKeyArray | None
    ) -> Float[Array, "*shape width"]:
        """Apply the unit to each token."""
        hidden = nn.LayerNorm()(nn.gelu(nn.Dense(self.hidden_width)(x)))
        for _ in range(self.depth):
            update = nn.Dense(self.hidden_width)(Dropout(self.dropout_rate)(hidden, key))
            hidden = nn.LayerNorm()(hidden + nn.gelu(update))
        output = nn.Dense(self.width)(Dropout(self.dropout_rate)(hidden, key))
        return nn.LayerNorm()(nn.gelu(output))


class Block(nn.Module):
    """A post-norm encoder or decoder block.

    Attributes:
      heads: The number of attention heads.
      hidden_width: That of each `Unit`.
      unit_depth: The depth of each `Unit`. If it is positive, the queries, keys and values also
        pass through one.
      dropout_rate: Applies to the attention weights, the residual updates and the units.
    """

    heads: int
    hidden_width: int
    unit_depth: int
    dropout_rate: float

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "#batch tokens width"],
        index: Int[Array, ""],
        memory: Float[Array, "batch readings width"] | None,
        visible: Bool[Array, "batch readings"],
        key: PRNGKeyArray | None,
    ) -> Float[Array, "batch tokens width"]:
        """Apply the block.

        Args:
          x: The tokens: observations in the encoder, and grid points in the decoder.
          index: The block's index in its stack.
          memory: The encoder's output, for a decoder block. None for an encoder block.
          visible: The mask of the observations.
          key: For dropout. None disables it.

        Returns:
          The updated tokens.
        """
        if key is not None and self.dropout_rate:
            # The submodules of every block have the same paths, so each block needs its own key.
            block_id = 2 * index if memory is None else 2 * index + 1
            key = jax.random.fold_in(key, block_id)

        if memory is None:
            x = self._apply_attention(x, x, visible, key)
        else:
            x = self._apply_attention(x, x, None, key)
            x = jnp.broadcast_to(x, memory.shape[:1] + x.shape[1:])
            x = self._apply_attention(x, memory, visible, key)

        update = Unit(x.shape[-1], self.hidden_width, self.unit_depth, self.dropout_rate)(x, key)
        if memory is None:
            update = Dropout(self.dropout_rate)(update, key)
        return nn.LayerNorm()(x + update)

    def _apply_attention(
        self,
        x: Float[Array, "batch tokens width"],
        source: Float[Array, "batch sources width"],
        source_mask: Bool[Array, "batch sources"] | None,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "batch tokens width"]:
        """Add multi-head attention from `x` to `source` as a residual, and normalise."""
        width = x.shape[-1]
        head_width = width // self.heads
        weight_dropout = Dropout(self.dropout_rate)

        def project_to_heads(tokens: Array) -> Array:
            heads = nn.Dense(width)(tokens).reshape(*tokens.shape[:-1], self.heads, head_width)
            if not self.unit_depth:
                return heads
            unit = Unit(head_width, self.hidden_width, self.unit_depth, self.dropout_rate)
            return unit(heads, key)

        def compute_weights(scores: Array, mask: Array | None) -> Array:
            return weight_dropout(masked_softmax(scores, mask), key)

        mask = None if source_mask is None else source_mask[:, None, None]
        queries = project_to_heads(x)
        keys = project_to_heads(source)
        values = project_to_heads(source)
        attended = compute_custom_attention(queries, keys, values, compute_weights, mask=mask)
        update = nn.Dense(head_width)(attended).reshape(x.shape)
        return nn.LayerNorm()(x + Dropout(self.dropout_rate)(update, key))
