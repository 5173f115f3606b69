"""The training settings of a network, and the task that applies them, for series and curves."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from typing import cast

import flax.linen as nn
import jax
import optax
from jaxtyping import PRNGKeyArray

from jaximpute.training.optimizers import Optimizer
from jaximpute.training.task import GradientTask, Losses, PyTree, Terms, TrainState

# The top-level entry of `params` that holds a model's constants, such as a fitted prior.
_FROZEN_PARAMS_KEY = "given"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """A method's training settings. Its `design` function returns them with the model.

    Attributes:
      steps: The number of updates.
      batch_size: The number of examples in each update, over all devices.
      optimizer: An `Optimizer`, or an optax transformation, which is used unchanged and is never
        annealed.
      anneal: Whether the learning rate warms up and then decays to zero, or is constant.
      loss_weights: Pairs of a loss term's name and its weight. The default weight is 1.
      precision: The `jax.default_matmul_precision` of each update. None leaves it unchanged.
    """

    steps: int
    batch_size: int
    optimizer: Optimizer | optax.GradientTransformation
    anneal: bool = True
    loss_weights: tuple[tuple[str, float], ...] = ()
    precision: str | None = None


@dataclasses.dataclass(frozen=True)
class RecipeTask[ModelT: nn.Module, RecipeT: Recipe](GradientTask):
    """A task that trains a Flax module on its `losses` method.

    Subclasses implement `init_params`, `sample` and `evaluate`.

    Attributes:
      model: The module.
      recipe: Its training settings.
      other_stage_terms: The loss terms that only the model's other stages have. The recipe may
        have weights for them too.
    """

    model: ModelT
    recipe: RecipeT
    other_stage_terms: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)

    @property
    def optimizer(self) -> Optimizer | optax.GradientTransformation:
        """The recipe's optimiser, with a schedule over `recipe.steps` if `recipe.anneal` is set."""
        optimizer = self.recipe.optimizer
        if not isinstance(optimizer, Optimizer):
            return optimizer
        anneal_steps = self.recipe.steps if self.recipe.anneal else None
        return dataclasses.replace(optimizer, anneal_steps=anneal_steps)

    @property
    def loss_weights(self) -> Mapping[str, float]:
        """The recipe's loss weights, by term."""
        return dict(self.recipe.loss_weights)

    @property
    def ignored_terms(self) -> Collection[str]:
        """The other stages' terms, and ``"label"`` if the model has no label outputs."""
        if getattr(self.model, "label_outputs", 0):
            return self.other_stage_terms
        return (*self.other_stage_terms, "label")

    def loss(self, params: PyTree, batch: PyTree, key: PRNGKeyArray) -> Terms:
        """Return the result of the model's `losses` method."""
        return cast(Terms, self.model.apply({"params": params}, batch, key, method="losses"))

    def update_with_terms(
        self, state: TrainState, batch: PyTree, key: PRNGKeyArray, axis_name: str | None = None
    ) -> tuple[TrainState, Losses]:
        """Run `GradientTask.update_with_terms` at the recipe's precision."""
        precision = self.recipe.precision
        with jax.default_matmul_precision(precision) if precision else contextlib.nullcontext():
            new_state, losses = super().update_with_terms(state, batch, key, axis_name)
        if _FROZEN_PARAMS_KEY in state.params:
            # The constants have no gradient, but weight decay would shrink them.
            frozen_params = {_FROZEN_PARAMS_KEY: state.params[_FROZEN_PARAMS_KEY]}
            new_state = new_state._replace(params=new_state.params | frozen_params)
        return new_state, losses
