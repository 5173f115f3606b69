"""ST-Impute: a transformer with diagonal-masked sparse attention, trained semi-supervised."""

from __future__ import annotations

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaximpute.layers.encoder import EncoderLayer
from jaximpute.layers.reverse import is_reverse_only
from jaximpute.layers.self_attention import SparseSelfAttention
from jaximpute.layers.stack import apply_stack
from jaximpute.models.base import (
    Problem,
    SeriesModel,
    baseline_recipe,
    compute_label_terms,
    masked_error,
)
from jaximpute.ops.positional_encoding import encode_positions
from jaximpute.training.batch import Batch, Example
from jaximpute.training.hiding import GapMix
from jaximpute.training.inference import Output
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import Terms


class STImpute(SeriesModel):
    """The published architecture, with a flag to disable each component for ablations.

    To disable a loss term, set its weight in the recipe to 0. `label_outputs` and `dtype` are as
    in `SeriesModel`.

    Attributes:
      depth: The number of `EncoderLayer`s.
      heads: The number of attention heads. It must divide `width`.
      width: The width of the tokens.
      hidden_width: The width of each feed-forward unit.
      dropout_rate: The dropout rate in training.
      lam: The sparsity, as in `sparsegen_lin`. The paper does not state it; 0 is sparsemax.
      sparse: False uses softmax.
      mask_diagonal: False lets a step attend to itself.
      mask_input: False omits the mask of observed cells from the input.
      positions: False omits the positional encoding.

    Example:
      >>> import jax
      >>> batch = Batch.of(jnp.zeros((1, 48, 37)))
      >>> variables = jax.eval_shape(STImpute().init, jax.random.key(0), batch)
      >>> sum(leaf.size for leaf in jax.tree.leaves(variables))
      544293
    """

    depth: int = 4
    heads: int = 4
    width: int = 128
    hidden_width: int = 256
    dropout_rate: float = 0.15
    lam: float = 0.0
    sparse: bool = True
    mask_diagonal: bool = True
    mask_input: bool = True
    positions: bool = True

    @nn.compact
    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        dtype = self.compute_dtype
        batch_size, length, variable_count = batch.values.shape
        inputs = batch.values
        if self.mask_input:
            inputs = jnp.concatenate([inputs, batch.observed], -1)
        x = nn.relu(nn.Dense(self.width, dtype=dtype, name="embed")(inputs))
        if self.positions:
            x += encode_positions(jnp.arange(length), self.width).astype(x.dtype)

        attention = SparseSelfAttention(
            self.heads,
            self.lam,
            self.mask_diagonal,
            self.sparse,
            dtype=dtype,
            fused=is_reverse_only(),
            parent=None,
        )
        layer = EncoderLayer(attention, self.hidden_width, self.dropout_rate, dtype, parent=None)
        x = apply_stack(self, "layers", layer, self.depth, x, batch.valid, key)
        fill = nn.Dense(variable_count, name="output")(x.astype(jnp.float32))
        if not self.label_outputs:
            return Output(fill[..., None])

        # The head's input is the completed series, so the label loss has a gradient for `fill`.
        completed = jnp.where(batch.observed, batch.values, fill) * batch.valid[..., None]
        head = nn.Dense(self.label_outputs, kernel_init=nn.initializers.zeros, name="label")
        return Output(fill[..., None], head(completed.reshape(batch_size, -1)))

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the absolute errors on the hidden and the visible cells, and the label loss."""
        batch = example.batch
        output = self(batch, key)
        return {
            "imputation": masked_error(output.fill, example.targets, example.hidden),
            "reconstruction": masked_error(output.fill, batch.values, batch.observed),
            **compute_label_terms(output.label, batch),
        }


def design(problem: Problem) -> tuple[STImpute, SeriesRecipe]:
    """Create the published network, with a recipe that trains it faster and to a lower error.

    Args:
      problem: The data, the size and the labels to design for.

    Returns:
      The model and its recipe, for `fit_networks`.

    Example:
      >>> import numpy as np
      >>> from jaximpute.panel import Panel
      >>> model, recipe = design(Problem(Panel.from_samples(np.zeros((80, 24, 3)))))
      >>> model.lam, recipe.optimizer.kind, recipe.steps
      (-4.0, 'muon', 1000)
    """
    # At the paper's label weight of 1, the network distorts its fills to memorise the labels.
    loss_weights = (("label", 0.02), ("reconstruction", 2.0))
    model = STImpute(problem.label_outputs, lam=-4.0)
    return model, baseline_recipe(problem, 4e-3, "muon", loss_weights)


def design_published(problem: Problem) -> tuple[STImpute, SeriesRecipe]:
    """Create the published network with the paper's recipe.

    That is Adam at a constant 2e-4, half of the observed cells hidden, and unweighted losses.
    """
    model, recipe = design(problem)
    published_recipe = dataclasses.replace(
        recipe,
        optimizer=Optimizer("adam", 2e-4),
        anneal=False,
        gaps=GapMix(rates=(0.5, 0.5)),
        loss_weights=(),
    )
    return model.clone(lam=0.0), published_recipe


def design_transformer(problem: Problem) -> tuple[STImpute, SeriesRecipe]:
    """Create the paper's "Transformer" baseline, which is `design` with softmax attention."""
    model, recipe = design(problem)
    return model.clone(sparse=False), recipe
