"""GRU-D (Che et al., 2018): a GRU whose inputs and state decay with the time since an observation.

The published model learns from labels alone. Here a linear read-out of the state is added to the
decayed input and trained by its absolute error on hidden cells, so that the model also trains
without labels. It remains causal.
"""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaximpute.layers.gaps import nearest_readings
from jaximpute.models.base import Problem, SeriesModel, baseline_recipe
from jaximpute.ops.recurrent import GRU, compute_decay, compute_variable_decay
from jaximpute.training.batch import Batch
from jaximpute.training.inference import Output
from jaximpute.training.series import SeriesRecipe


class GRUD(SeriesModel):
    """A GRU in which a missing input decays towards the mean, and the state towards zero.

    Attributes:
      width: The size of the GRU's state.
    """

    width: int = 100

    @nn.compact
    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        dtype = self.compute_dtype
        neighbours = nearest_readings(batch.values, batch.observed, batch.times)
        time_gaps = jnp.minimum(neighbours.distances[0], batch.times[..., None])
        last_values = jnp.where(neighbours.steps[0] >= 0, neighbours.values[0], 0)
        decayed_values = compute_variable_decay(self, time_gaps) * last_values
        inputs = jnp.where(batch.observed, batch.values, decayed_values)
        gru_inputs = jnp.concatenate([inputs, batch.observed], -1)

        decay_layer = nn.Dense(
            self.width, kernel_init=nn.initializers.uniform(0.001), dtype=dtype, name="state_decay"
        )
        state_decays = compute_decay(decay_layer(time_gaps))
        states = GRU(self.width, dtype=dtype, name="gru")(gru_inputs, batch.valid, state_decays)

        read_out = nn.Dense(inputs.shape[-1], kernel_init=nn.initializers.zeros, name="output")
        fill = inputs + read_out(states)
        label = None
        if self.label_outputs:
            label = nn.Dense(self.label_outputs, name="label")(states[:, -1])
        return Output(fill[..., None], label)


def design(problem: Problem) -> tuple[GRUD, SeriesRecipe]:
    """Create GRU-D and its recipe for `problem`."""
    recipe = baseline_recipe(problem, 5e-3, loss_weights=(("label", 0.02),))
    return GRUD(problem.label_outputs), recipe
