"""The conditional neural process (Garnelo et al., 2018).

It encodes each observation, averages the encodings, and decodes that average at any time.
"""

from __future__ import annotations

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from jaximpute.curves.data import CurveProblem
from jaximpute.curves.task import CurveBatch, CurveExample, CurveNet, CurveRecipe, GridValues
from jaximpute.models.base import apply_mlp
from jaximpute.ops.positional_encoding import encode_positions
from jaximpute.registry import Size
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.task import PyTree, Term, Terms


class CNP(CurveNet):
    """A conditional neural process with a Gaussian likelihood.

    Attributes:
      width: The width of the hidden layers and of each observation's encoding.
    """

    width: int = 128

    def __call__(
        self, batch: CurveBatch, key: PRNGKeyArray | None = None, prior: PyTree = None
    ) -> tuple[GridValues, GridValues]:
        """Return the predictive mean and standard deviation on the grid."""
        grid_times = jnp.broadcast_to(jnp.linspace(0, 1, self.grid), (len(batch.times), self.grid))
        return self.predict_at(batch, grid_times)

    @nn.compact
    def predict_at(
        self, batch: CurveBatch, times: Float[Array, "batch times"]
    ) -> tuple[Float[Array, "batch times"], Float[Array, "batch times"]]:
        """Return the predictive mean and standard deviation at each curve's `times`."""
        inputs = jnp.concatenate([batch.values[..., None], _encode_times(batch.times)], -1)
        encodings = apply_mlp(inputs, [self.width] * 4) * batch.visible[..., None]
        encoding_sum = encodings.sum(1, keepdims=True)
        context = encoding_sum / jnp.maximum(batch.visible.sum(1), 1)[:, None, None]

        hidden = nn.Dense(self.width)(context) + nn.Dense(self.width)(_encode_times(times))
        outputs = apply_mlp(nn.relu(hidden), [self.width, 2])
        return outputs[..., 0], 0.1 + 0.9 * nn.softplus(outputs[..., 1])

    def losses(self, example: CurveExample, key: PRNGKeyArray) -> Terms:
        """Return the negative log likelihood of all observations, hidden or not."""
        targets = example.whole
        mean, std = self.predict_at(example.batch, targets.times)
        negative_log_likelihood = ((targets.values - mean) / std) ** 2 / 2 + jnp.log(std)
        return {"likelihood": Term.of(negative_log_likelihood, targets.visible)}


def _encode_times(times: Float[Array, "*shape"]) -> Float[Array, "*shape 32"]:
    """Encode times as sinusoids. From raw times, an MLP learns high frequencies very slowly."""
    return encode_positions(60 * times, 32, 0.02)


def design(problem: CurveProblem, size: Size) -> tuple[CNP, CurveRecipe]:
    """Return a CNP and its recipe. At the small `size`, the steps grow with the data."""
    if size == "small":
        steps = 50 * min(max(len(problem.train.times) // 25, 6), 80)
        batch_size = 32
    else:
        steps = 30_000
        batch_size = 128
    recipe = CurveRecipe(
        steps=steps,
        batch_size=batch_size,
        optimizer=Optimizer("adam", 3e-3, clip=1.0),
        validation_points=1500,
    )
    return CNP(problem.grid), recipe
