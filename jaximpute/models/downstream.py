"""The ST-Impute paper's downstream model: a "simple RNN" that predicts a label from imputed data.

The paper gives the width, the dropout rate, the learning rate and the number of epochs. The other
hyperparameters were chosen by cross-validation on PhysioNet's set a.
"""

from __future__ import annotations

import flax.linen as nn
import jax
from jaxtyping import PRNGKeyArray

from jaximpute.models.base import Problem, SeriesModel, compute_label_terms
from jaximpute.ops.recurrent import GRU
from jaximpute.training.batch import Batch, Example
from jaximpute.training.hiding import GapMix
from jaximpute.training.inference import Output
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import Terms

_BATCH_SIZE = 64
_EPOCHS = 30


class LabelPredictor(SeriesModel):
    """One GRU layer, with a linear head on its final state.

    Attributes:
      width: The size of the GRU's state.
      dropout_rate: The dropout rate on the inputs and on the final state.
    """

    width: int = 64
    dropout_rate: float = 0.5

    @nn.compact
    def __call__(self, batch: Batch, key: PRNGKeyArray | None = None) -> Output:
        deterministic = key is None
        input_key = None
        state_key = None
        if key is not None:
            input_key, state_key = jax.random.split(key)

        # The mask is shared over time, since adjacent steps would reveal a single dropped value.
        input_dropout = nn.Dropout(self.dropout_rate, broadcast_dims=(1,))
        inputs = input_dropout(batch.values, deterministic, input_key)
        final_state = GRU(self.width)(inputs, batch.valid)[:, -1]
        final_state = nn.Dropout(self.dropout_rate)(final_state, deterministic, state_key)
        label = nn.Dense(self.label_outputs)(final_state)
        return Output(batch.values[..., None], label)

    def losses(self, example: Example, key: PRNGKeyArray) -> Terms:
        """Compute the label loss, which is the only term."""
        output = self(example.batch, key)
        return compute_label_terms(output.label, example.batch)


def design(problem: Problem) -> tuple[LabelPredictor, SeriesRecipe]:
    """Create the label predictor for `problem`, and a recipe that hides no cells."""
    window = problem.window()
    recipe = SeriesRecipe(
        window=window,
        steps=problem.steps(_BATCH_SIZE * window, _EPOCHS, most=5000),
        batch_size=_BATCH_SIZE,
        optimizer=Optimizer("adam", 5e-3, weight_decay=0.3, clip=1.0),
        gaps=GapMix(rates=(0.0, 0.0)),
    )
    return LabelPredictor(problem.label_outputs), recipe
