"""A gated recurrent unit, and the temporal decay of GRU-D and BRITS."""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

# It is positive because the ReLU in `compute_decay` has no gradient at 0.
_INITIAL_DECAY_RATE = 0.03


class GRU(nn.Module):
    """A GRU as one scan. The inputs of all steps are projected before it, in a single product.

    Attributes:
      width: The size of the hidden state.
      reverse: Whether to scan from the last step to the first.
      dtype: The dtype of the computation.
    """

    width: int
    reverse: bool = False
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self,
        inputs: Float[Array, "batch time features"],
        valid: Bool[Array, "batch time"],
        decay: Float[Array, "batch time width"] | None = None,
    ) -> Float[Array, "batch time width"]:
        """Run the recurrence from a state of zeros.

        Args:
          inputs: The input of each step.
          valid: False at padding, which leaves the state unchanged.
          decay: Multiplies the state before each step.

        Returns:
          The hidden state after each step.
        """
        projected = nn.Dense(3 * self.width, dtype=self.dtype, name="inputs")(inputs)
        kernel_shape = (self.width, 3 * self.width)
        kernel = self.param("recurrent", nn.initializers.lecun_normal(), kernel_shape)
        kernel = kernel.astype(self.dtype)

        def update_state(
            state: Array, step_inputs: tuple[Array, Array, Array | None]
        ) -> tuple[Array, Array]:
            input_terms, is_valid, step_decay = step_inputs
            decayed = state if step_decay is None else state * step_decay
            input_reset, input_update, input_candidate = jnp.split(input_terms, 3, -1)
            state_reset, state_update, state_candidate = jnp.split(decayed @ kernel, 3, -1)
            reset_gate = nn.sigmoid(input_reset + state_reset)
            candidate = jnp.tanh(input_candidate + reset_gate * state_candidate)
            update_gate = nn.sigmoid(input_update + state_update)
            state = jnp.where(is_valid, decayed + update_gate * (candidate - decayed), state)
            return state, state

        time_major_inputs = (
            projected.swapaxes(0, 1),
            valid.T[..., None],
            None if decay is None else decay.swapaxes(0, 1),
        )
        # Derived from the data, it varies over the same mesh axes as later states in `shard_map`.
        initial_state = 0 * projected[:, 0, : self.width]
        _, states = lax.scan(update_state, initial_state, time_major_inputs, reverse=self.reverse)
        return states.swapaxes(0, 1)


def compute_decay(exponents: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the decay factor ``exp(-max(exponents, 0))``, which is between 0 and 1."""
    return jnp.exp(-nn.relu(exponents))


def compute_variable_decay(
    owner: nn.Module, elapsed_times: Float[Array, "*shape variables"]
) -> Float[Array, "*shape variables"]:
    """Return each variable's decay factor, which depends on no other variable.

    Args:
      owner: The compact module in which ``decay_rate`` and ``decay_bias`` are created.
      elapsed_times: The time since each variable's last observation.

    Returns:
      ``compute_decay(decay_rate * elapsed_times + decay_bias)``.
    """
    shape = elapsed_times.shape[-1:]
    rate = owner.param("decay_rate", nn.initializers.constant(_INITIAL_DECAY_RATE), shape)
    bias = owner.param("decay_bias", nn.initializers.zeros, shape)
    return compute_decay(rate * elapsed_times + bias)
