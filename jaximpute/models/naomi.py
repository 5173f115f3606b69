"""NAOMI (Liu et al., 2019): coarse-to-fine imputation, followed by adversarial fine-tuning.

The published model needs complete training series, and gaps that cover whole time steps. These
changes make it handle gaps in single variables:

- The order of imputation is fixed: every 8th step, every 4th, every 2nd, and then the others.
- Before each resolution, both GRUs rerun over the observed and the imputed values.
- A decoder also receives the observations of its own step.
- The critic compares hidden values with their estimates, in series that keep their real gaps.
"""

from __future__ import annotations

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, PRNGKeyArray

from jaximpute.models.base import Problem, SeriesModel, apply_mlp, baseline_recipe
from jaximpute.ops.adversarial import add_critic, compute_critic_outputs
from jaximpute.ops.recurrent import GRU
from jaximpute.training.batch import Batch, Example
from jaximpute.training.inference import Output
from jaximpute.training.series import SeriesRecipe, SeriesTask
from jaximpute.training.task import Losses, PyTree, Task, Term, Terms, TrainState

# The ratio of the published learning rates: 3e-6 for the generator and 1e-3 for the critic.
_GENERATOR_UPDATE_SCALE = 3e-3


class NAOMI(SeriesModel):
    """A bidirectional GRU encoder, with one MLP decoder for each resolution.

    Attributes:
      width: The size of each GRU's state.
      hidden_width: The width of each decoder's hidden layer.
      strides: The time stride of each resolution, from coarse to fine.
    """

    width: int = 48
    hidden_width: int = 128
    strides: tuple[int, ...] = (8, 4, 2, 1)

    @nn.compact
    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        dtype = self.compute_dtype
        _, length, variable_count = batch.values.shape
        add_critic(self, self._create_critic(), batch.values, batch.observed, batch.valid)
        forward_gru = GRU(self.width, dtype=dtype, name="forward")
        backward_gru = GRU(self.width, reverse=True, dtype=dtype, name="backward")

        values = batch.values
        step_indices = jnp.arange(length)[:, None]
        is_decoded = jnp.zeros_like(step_indices, bool)
        for stride in self.strides:
            # 1 is an observed cell, -1 an imputed cell, and 0 a cell that is still missing.
            cell_status = jnp.where(batch.observed, 1.0, -1.0 * is_decoded)
            inputs = jnp.concatenate([values, cell_status], -1)
            forward_states = forward_gru(inputs, batch.valid)
            backward_states = backward_gru(inputs, batch.valid)
            context = jnp.concatenate([forward_states, backward_states, inputs], -1)
            decoded = apply_mlp(context[:, ::stride], [self.hidden_width, variable_count], dtype)

            is_new_step = (step_indices % stride == 0) & ~is_decoded
            update_mask = is_new_step & ~batch.observed
            values = jnp.where(update_mask, decoded.repeat(stride, 1)[:, :length], values)
            is_decoded |= is_new_step
        return Output(values[..., None])

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the first stage's loss: the squared error on the hidden cells."""
        squared_errors = (self(example.batch).fill - example.targets) ** 2
        return {"imputation": Term.of(squared_errors, example.hidden)}

    def compute_adversarial_losses(self, example: Example) -> Terms:
        """Compute the second stage's GAN losses. Each has a gradient for only its own network."""
        valid = example.batch.valid
        mask = example.original_observed
        critic = self._create_critic()
        generated = self(example.batch).fill * mask
        fake_logits, generator_logits = compute_critic_outputs(self, critic, generated, mask, valid)
        real_logits, _ = compute_critic_outputs(self, critic, example.original_values, mask, valid)
        return {
            "critic": Term.of(nn.softplus(fake_logits) + nn.softplus(-real_logits), valid),
            "generator": Term.of(nn.softplus(-generator_logits), valid),
        }

    @nn.nowrap
    def stages(self, recipe: SeriesRecipe) -> list[tuple[Task, int]]:
        """List the stages: 90% of the steps on the squared error, then 10% on the GAN losses."""
        adversarial_steps = recipe.steps // 10
        supervised_steps = recipe.steps - adversarial_steps
        supervised_recipe = dataclasses.replace(recipe, steps=supervised_steps)
        adversarial_recipe = dataclasses.replace(recipe, anneal=False)
        stages = [
            (SeriesTask(self, supervised_recipe), supervised_steps),
            (AdversarialTask(self, adversarial_recipe), adversarial_steps),
        ]
        return [(task, step_count) for task, step_count in stages if step_count > 0]

    @nn.nowrap
    def _create_critic(self) -> Critic:
        return Critic(self.width, parent=None)


class Critic(nn.Module):
    """A GRU that outputs, at each step, the logit that the series is real."""

    width: int

    @nn.compact
    def __call__(
        self,
        values: Float[Array, "batch time variables"],
        observed: Bool[Array, "batch time variables"],
        valid: Bool[Array, "batch time"],
    ) -> Float[Array, "batch time"]:
        states = GRU(self.width)(jnp.concatenate([values, observed], -1), valid)
        return nn.Dense(1)(states)[..., 0]


class AdversarialTask(SeriesTask):
    """NAOMI's second stage, in which one optimiser updates the generator and the critic."""

    def loss(self, params: PyTree, batch: Example, key: PRNGKeyArray) -> Terms:
        """Compute the critic's loss and the generator's."""
        return self.model.apply({"params": params}, batch, method="compute_adversarial_losses")

    def update_with_terms(
        self, state: TrainState, batch: Example, key: PRNGKeyArray, axis_name: str | None = None
    ) -> tuple[TrainState, Losses]:
        """Take one optimiser step, and scale the generator's part of the update."""
        new_state, losses = super().update_with_terms(state, batch, key, axis_name)
        params = jax.tree.map(
            lambda old, new: old + _GENERATOR_UPDATE_SCALE * (new - old),
            state.params,
            new_state.params,
        )
        params["critic"] = new_state.params["critic"]
        return new_state._replace(params=params), losses


def design(problem: Problem) -> tuple[NAOMI, SeriesRecipe]:
    """Create NAOMI and its recipe for `problem`."""
    model = NAOMI() if problem.size == "small" else NAOMI(width=300, hidden_width=200)
    return model, baseline_recipe(problem, 3e-3, "muon")
