"""SAITS (Du et al., 2023): two blocks of diagonal-masked self-attention."""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from jaximpute.layers.attention import compute_custom_attention, masked_softmax
from jaximpute.layers.stack import apply_stack
from jaximpute.models.base import Problem, SeriesModel, apply_mlp, baseline_recipe, masked_error
from jaximpute.ops.attention_maps import store_attention_map
from jaximpute.ops.dense import ReverseDense
from jaximpute.ops.positional_encoding import encode_positions
from jaximpute.training.batch import Batch, Example
from jaximpute.training.inference import Output
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import Terms

# The tokens, and the latest layer's attention weights averaged over its heads.
_Carry = tuple[Float[Array, "batch time width"], Float[Array, "batch time time"]]


class SAITS(SeriesModel):
    """Two transformer blocks, whose estimates are combined using the last attention map.

    Attributes:
      depth: The number of layers in each block.
      heads: The number of attention heads.
      width: The width of the tokens.
      hidden_width: The width of each feed-forward unit.
    """

    depth: int = 2
    heads: int = 4
    width: int = 128
    hidden_width: int = 256

    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        return Output(self.compute_estimates(batch)[-1, ..., None])

    @nn.compact
    def compute_estimates(self, batch: Batch) -> Float[Array, "3 batch time variables"]:
        """Return the first block's estimate, the second block's, and their weighted mean."""
        variable_count = batch.values.shape[-1]
        tokens, _ = self._apply_block("first", batch.values, batch)
        first_estimate = nn.Dense(variable_count, name="first_output")(tokens)

        completed = jnp.where(batch.observed, batch.values, first_estimate)
        tokens, attention_map = self._apply_block("second", completed, batch)
        second_estimate = apply_mlp(tokens, [variable_count, variable_count])

        blend_inputs = jnp.concatenate([batch.observed, attention_map], -1)
        first_weight = nn.sigmoid(nn.Dense(variable_count, name="blend")(blend_inputs))
        combined = second_estimate + first_weight * (first_estimate - second_estimate)
        return jnp.stack([first_estimate, second_estimate, combined])

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the error of all estimates on visible cells, and of the last on hidden cells."""
        estimates = self.compute_estimates(example.batch)
        return {
            "reconstruction": masked_error(estimates, example.batch.values, example.batch.observed),
            "imputation": masked_error(estimates[-1], example.targets, example.hidden),
        }

    def _apply_block(
        self, name: str, values: Float[Array, "batch time variables"], batch: Batch
    ) -> _Carry:
        """Embed `values` with the batch's mask, and apply `depth` layers."""
        batch_size, length, _ = values.shape
        inputs = jnp.concatenate([values, batch.observed], -1)
        tokens = nn.Dense(self.width, name=f"{name}_embed")(inputs)
        tokens += encode_positions(jnp.arange(length), self.width)
        tokens = tokens.astype(self.compute_dtype)
        # Derived from the data, so that inside `shard_map` it varies as later maps do.
        zero_map = jnp.broadcast_to(0 * values[..., :1], (batch_size, length, length))
        layer = PreNormLayer(self.heads, self.hidden_width, self.compute_dtype, parent=None)
        return apply_stack(self, name, layer, self.depth, (tokens, zero_map), batch.valid)


class PreNormLayer(nn.Module):
    """A pre-norm transformer layer that also returns its attention map, averaged over heads."""

    heads: int
    hidden_width: int
    dtype: str

    @nn.compact
    def __call__(
        self, carry: _Carry, layer_index: Array, valid: Bool[Array, "batch time"]
    ) -> _Carry:
        x, _ = carry
        batch_size, length, width = x.shape
        recorded_weights = []

        def compute_weights(scores: Array, mask: Array | None) -> Array:
            weights = masked_softmax(scores, mask)
            recorded_weights.append(weights)
            return weights

        normalised = nn.LayerNorm(dtype=self.dtype)(x)
        projected = ReverseDense(3 * width, use_bias=False, dtype=self.dtype)(normalised)
        projected = projected.reshape(batch_size, length, 3, self.heads, -1)
        query, key, value = jnp.unstack(projected, axis=2)
        # `allow_blocks=False` makes one call to `compute_weights`, with the whole score matrix.
        attended = compute_custom_attention(
            query,
            key,
            value,
            compute_weights,
            mask=valid[:, None, None],
            mask_diagonal=True,
            allow_blocks=False,
        )
        x += ReverseDense(width, use_bias=False, dtype=self.dtype)(attended.reshape(x.shape))
        x += apply_mlp(nn.LayerNorm(dtype=self.dtype)(x), [self.hidden_width, width], self.dtype)

        attention_weights = recorded_weights[0]
        store_attention_map(self, attention_weights)
        return x, attention_weights.mean(1)


def design(problem: Problem) -> tuple[SAITS, SeriesRecipe]:
    """Create SAITS and its recipe. The large size is the best published for PhysioNet."""
    if problem.size == "small":
        return SAITS(), baseline_recipe(problem, 3e-3, "muon")
    model = SAITS(depth=5, heads=8, width=256, hidden_width=512)
    return model, baseline_recipe(problem, 1e-3, "muon")
