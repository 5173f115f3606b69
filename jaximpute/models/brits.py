"""BRITS (Cao et al., 2018): an LSTM in each direction that imputes its own inputs at each step.

Where the paper and its reference code differ, this follows the paper:

- A time gap counts from the last observation strictly before a step.
- The backward direction has its own time gaps.
- The weight that combines the two estimates goes through a sigmoid.
"""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, PRNGKeyArray

from jaximpute.layers.gaps import nearest_readings
from jaximpute.models.base import (
    Problem,
    SeriesModel,
    baseline_recipe,
    compute_label_terms,
    masked_error,
)
from jaximpute.ops.recurrent import compute_decay, compute_variable_decay
from jaximpute.training.batch import Batch, Example
from jaximpute.training.inference import Output
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import Terms

# The name and the time stride of each direction.
_DIRECTIONS = (("forward", 1), ("backward", -1))
# The hidden state and the cell state.
_LSTMState = tuple[Float[Array, "batch width"], Float[Array, "batch width"]]


class BRITS(SeriesModel):
    """The mean of a forward and a backward `RITS`.

    Attributes:
      width: The size of each LSTM's state.
    """

    width: int = 108

    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        estimates, label_outputs = self.run_directions(batch)
        quantiles = estimates[:, -1].mean(0)[..., None]
        if label_outputs is None:
            return Output(quantiles)
        return Output(quantiles, label_outputs.mean(0))

    @nn.compact
    def run_directions(
        self, batch: Batch
    ) -> tuple[Float[Array, "2 3 batch time variables"], Float[Array, "2 batch outputs"] | None]:
        """Return each direction's three estimates, as in `RITS`, and its label outputs."""
        time_to_edges = jnp.stack([batch.times, batch.times[:, -1:] - batch.times])[..., None]
        neighbours = nearest_readings(batch.values, batch.observed, batch.times)
        time_gaps = jnp.minimum(neighbours.distances, time_to_edges)

        estimates = []
        label_outputs = []
        for (name, stride), direction_gaps in zip(_DIRECTIONS, time_gaps, strict=True):
            batch_major = (batch.values, batch.observed, direction_gaps, batch.valid[..., None])
            time_major = [array.swapaxes(0, 1)[::stride] for array in batch_major]
            rits = RITS(self.width, self.compute_dtype, name=name)
            direction_estimates, final_state = rits(*time_major)
            estimates.append(direction_estimates[:, ::stride].swapaxes(1, 2))
            if self.label_outputs:
                head = nn.Dense(self.label_outputs, name=f"{name}_label")
                label_outputs.append(head(final_state))

        if not self.label_outputs:
            return jnp.stack(estimates), None
        return jnp.stack(estimates), jnp.stack(label_outputs)

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the error of all estimates, and the directions' disagreement in the gaps."""
        batch = example.batch
        estimates, label_outputs = self.run_directions(batch)
        imputation = masked_error(estimates, example.original_values, example.original_observed)
        forward_fill = estimates[0, -1]
        backward_fill = estimates[1, -1]
        is_missing = ~batch.observed & batch.valid[..., None]
        return {
            "imputation": imputation,
            "consistency": masked_error(forward_fill, backward_fill, is_missing),
            **compute_label_terms(label_outputs, batch),
        }


class RITS(nn.Module):
    """One direction of BRITS.

    Attributes:
      width: The size of the LSTM's state.
      dtype: The dtype of the matmul operands in the recurrence. The state stays float32.
    """

    width: int
    dtype: str

    @nn.compact
    def __call__(
        self,
        values: Float[Array, "time batch variables"],
        observed: Bool[Array, "time batch variables"],
        time_gaps: Float[Array, "time batch variables"],
        valid: Bool[Array, "time batch 1"],
    ) -> tuple[Float[Array, "3 time batch variables"], Float[Array, "batch width"]]:
        """Return the history-based, feature-based and combined estimates, and the final state."""
        variable_count = values.shape[-1]
        gate_width = 4 * self.width
        mask = observed.astype(jnp.float32)

        # The terms that do not depend on the state are computed for all steps outside the scan.
        decay_init = nn.initializers.normal(0.01)
        decay_rates = nn.Dense(self.width, kernel_init=decay_init, name="state_decay")(time_gaps)
        state_decays = compute_decay(decay_rates)
        blend_inputs = jnp.concatenate([compute_variable_decay(self, time_gaps), mask], -1)
        blend_weights = nn.sigmoid(nn.Dense(variable_count, name="blend")(blend_inputs))
        mask_gates = nn.Dense(gate_width, name="mask_gates")(mask)

        kernel_init = nn.initializers.lecun_normal()
        state_kernel = self.param(
            "from_state", kernel_init, (self.width, variable_count + gate_width)
        )
        feature_kernel = self.param(
            "across", nn.initializers.normal(0.02), (variable_count, variable_count)
        )
        # A zero diagonal excludes each variable from its own feature-based estimate.
        feature_kernel *= 1 - jnp.eye(variable_count)
        biases = self.param("biases", nn.initializers.zeros, (2, variable_count))
        input_kernel = self.param("to_gates", kernel_init, (variable_count, gate_width))

        def matmul(x: Array, kernel: Array) -> Array:
            return jnp.matmul(
                x.astype(self.dtype), kernel.astype(self.dtype), preferred_element_type=jnp.float32
            )

        def run_step(state: _LSTMState, inputs: tuple[Array, ...]) -> tuple[_LSTMState, Array]:
            hidden, _ = state
            value, is_observed, state_decay, blend_weight, gates, is_valid = inputs
            projected = matmul(hidden * state_decay, state_kernel)

            history_estimate = projected[:, :variable_count] + biases[0]
            completed = jnp.where(is_observed, value, history_estimate)
            feature_estimate = matmul(completed, feature_kernel) + biases[1]
            estimate = history_estimate + blend_weight * (feature_estimate - history_estimate)

            state_gates = projected[:, variable_count:]
            gates += state_gates + matmul(jnp.where(is_observed, value, estimate), input_kernel)
            state = _update_lstm_state(state, gates, is_valid)
            return state, jnp.stack([history_estimate, feature_estimate, estimate])

        # Derived from the data, so that inside `shard_map` it varies as later states do.
        zeros = 0 * state_decays[0]
        scan_inputs = (values, observed, state_decays, blend_weights, mask_gates, valid)
        (final_hidden, _), estimates = lax.scan(run_step, (zeros, zeros), scan_inputs)
        return estimates.swapaxes(0, 1), final_hidden


def _update_lstm_state(
    state: _LSTMState, gates: Float[Array, "batch 4*width"], is_valid: Bool[Array, "batch 1"]
) -> _LSTMState:
    """Apply one LSTM update from the gates' pre-activations. Padding keeps the previous state."""
    hidden, cell = state
    input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, -1)
    new_cell = nn.sigmoid(forget_gate) * cell + nn.sigmoid(input_gate) * jnp.tanh(candidate)
    new_hidden = nn.sigmoid(output_gate) * jnp.tanh(new_cell)
    return jnp.where(is_valid, new_hidden, hidden), jnp.where(is_valid, new_cell, cell)


def design(problem: Problem) -> tuple[BRITS, SeriesRecipe]:
    """Create BRITS and its recipe for `problem`."""
    # The published weights, rescaled because the imputation term here is a mean over steps and
    # estimates, not a sum.
    loss_weights = (("consistency", 0.001), ("label", 0.02))
    model = BRITS(problem.label_outputs, dtype="float32")
    return model, baseline_recipe(problem, 5e-3, "muon", loss_weights)
