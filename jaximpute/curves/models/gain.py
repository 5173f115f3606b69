"""GAIN (Yoon et al., 2018), with the grid points as its columns.

A generator imputes the grid points, and a critic classifies each as observed or imputed.
"""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, PRNGKeyArray

from jaximpute.curves.data import CurveProblem
from jaximpute.curves.task import CurveBatch, CurveExample, CurveNet, CurveRecipe, GridValues
from jaximpute.models.base import apply_mlp
from jaximpute.ops import hash_rng
from jaximpute.ops.adversarial import add_critic, compute_critic_outputs
from jaximpute.registry import Size
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.task import PyTree, Term, Terms

GridMask = Bool[Array, "batch grid"]


class Critic(nn.Module):
    """GAIN's discriminator."""

    @nn.compact
    def __call__(self, imputed: GridValues, hint: GridValues) -> GridValues:
        """Return the logit of the probability that each grid point was observed."""
        return apply_mlp(jnp.concatenate([imputed, hint], -1), [imputed.shape[-1]] * 3)


class GAIN(CurveNet):
    """GAIN, with two changes that make it a fair baseline on sparse curves.

    Values stay standardised, instead of being scaled to (0, 1). And the squared error also covers
    observations that are hidden from the generator, which otherwise learns only to copy its input.

    Attributes:
      error_weight: The weight of the squared error, relative to the adversarial loss.
      hint_rate: The probability that the hint reveals a grid point's mask to the critic.
    """

    error_weight: float = 100.0
    hint_rate: float = 0.9

    def __call__(
        self, batch: CurveBatch, key: PRNGKeyArray | None = None, prior: PyTree = None
    ) -> tuple[GridValues, GridValues]:
        """Return the observed or else the generated values, and a constant spread."""
        values, is_observed = self._bin_to_grid(batch)
        imputed = jnp.where(is_observed, values, self.generate(values, is_observed))
        return imputed, jnp.ones_like(values)

    @nn.compact
    def generate(self, values: GridValues, is_observed: GridMask) -> GridValues:
        """Apply the generator. At initialisation, also create the critic's parameters."""
        add_critic(self, Critic(parent=None), values, values)
        return apply_mlp(jnp.concatenate([values, is_observed], -1), [self.grid] * 3)

    def losses(self, example: CurveExample, key: PRNGKeyArray) -> Terms:
        """Return the critic's loss, and the generator's adversarial loss and squared error."""
        values, is_observed = self._bin_to_grid(example.batch)
        targets, target_mask = self._bin_to_grid(example.whole)
        noise = 0.01 * hash_rng.sample_uniform(key, values.shape, stream=1)
        generated = self.generate(jnp.where(is_observed, values, noise), is_observed)

        is_revealed = hash_rng.sample_uniform(key, values.shape, stream=2) < self.hint_rate
        hint = jnp.where(is_revealed, is_observed, 0.5)
        imputed = jnp.where(is_observed, values, generated)
        critic_logits, generator_logits = compute_critic_outputs(
            self, Critic(parent=None), imputed, hint
        )
        labels = is_observed.astype(jnp.float32)
        return {
            "critic": Term.of(optax.sigmoid_binary_cross_entropy(critic_logits, labels)),
            "generator": Term.of(nn.softplus(-generator_logits) * ~is_observed),
            "error": Term.of(self.error_weight * (generated - targets) ** 2, target_mask),
        }

    def _bin_to_grid(self, batch: CurveBatch) -> tuple[GridValues, GridMask]:
        """Return the mean of the observations nearest to each grid point, and where any is."""
        grid_indices = jnp.rint(batch.times * (self.grid - 1))
        is_nearest = (grid_indices[..., None] == jnp.arange(self.grid)) & batch.visible[..., None]
        counts = is_nearest.sum(1)
        sums = (is_nearest * batch.values[..., None]).sum(1)
        return sums / jnp.maximum(counts, 1), counts > 0


def design(problem: CurveProblem, size: Size) -> tuple[GAIN, CurveRecipe]:
    """Return GAIN and its recipe. The steps grow with the data, up to a limit set by `size`."""
    max_steps = 5000 if size == "small" else 10_000
    steps = min(50 * max(len(problem.train.times) // 25, 6), max_steps)
    recipe = CurveRecipe(steps=steps, batch_size=128, optimizer=Optimizer("adam", 1e-3))
    return GAIN(problem.grid), recipe
