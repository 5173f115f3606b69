"""The interface of a curve network, the task that trains it, and its batched prediction."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import ArrayLike, Bool, Float, PRNGKeyArray

from jaximpute.curves.data import CurveEstimate, Curves, HeldOutPoints
from jaximpute.errors import OptionError
from jaximpute.models.module import NetworkModule
from jaximpute.ops import hash_rng
from jaximpute.training.mesh import create_local_mesh, jit_data_parallel, replicate
from jaximpute.training.recipe import Recipe, RecipeTask
from jaximpute.training.sampling import draw_index
from jaximpute.training.task import PyTree, Terms, TrainState

# The key under which a model stores its prior among its parameters. Saved models contain it.
PRIOR_PARAMS_KEY = "given"

# Prediction pads its input to multiples of these sizes, so that a new table seldom recompiles.
_CURVES_PER_DEVICE = 128
_OBSERVATION_MULTIPLE = 8

GridValues = Float[Array, "batch grid"]


class CurveBatch(NamedTuple):
    """The input of a curve model. `times` and `values` are 0 where `visible` is False."""

    times: Float[Array, "batch readings"]
    values: Float[Array, "batch readings"]
    visible: Bool[Array, "batch readings"]
    covariates: Float[Array, "batch covariates"] | None = None

    @classmethod
    def of(
        cls, times: Float[ArrayLike, "batch readings"], values: Float[ArrayLike, "batch readings"]
    ) -> CurveBatch:
        """Create a batch from padded arrays. It also runs under `jax.jit`.

        Args:
          times: From 0 to 1, ascending along each row.
          values: Standardised readings. NaN, here or in `times`, indicates padding.

        Returns:
          The batch, in float32.

        Raises:
          OptionError: If the arrays are not matrices of the same shape.

        Example:
          >>> CurveBatch.of(jnp.array([[0.5, 1.0]]), jnp.array([[7.0, jnp.nan]])).visible.tolist()
          [[True, False]]
        """
        times = jnp.asarray(times, jnp.float32)
        values = jnp.asarray(values, jnp.float32)
        if values.ndim != 2 or times.shape != values.shape:
            raise OptionError(
                "times and values must both have the shape (batch, readings), "
                f"not {times.shape} and {values.shape}."
            )
        visible = ~jnp.isnan(times) & ~jnp.isnan(values)
        return cls(jnp.where(visible, times, 0), jnp.where(visible, values, 0), visible)


class CurveExample(NamedTuple):
    """A training example.

    Attributes:
      batch: The model's input, in which some observations are hidden.
      whole: The targets: the same curves with all their observations.
    """

    batch: CurveBatch
    whole: CurveBatch

    @property
    def hidden(self) -> Bool[Array, "batch readings"]:
        """The mask of the observations that are in `whole` but not in `batch`."""
        return self.whole.visible & ~self.batch.visible


class CurveData(NamedTuple):
    """The data of a `CurveTask`.

    Attributes:
      curves: All the training curves.
      prior: The fixed arrays that the model stores among its parameters, if it has any.
    """

    curves: CurveBatch
    prior: PyTree = None

    @classmethod
    def from_curves(cls, curves: Curves, prior: PyTree = None) -> CurveData:
        """Convert `curves` and `prior` to float32."""
        return cls(_convert_to_batch(curves), jax.tree.map(np.float32, prior))


class CurveNet(NetworkModule):
    """The base class of curve networks. A subclass defines `__call__` and `losses`.

    Attributes:
      grid: The number of points in the output grid, which is uniform from 0 to 1.
    """

    grid: int = 101

    def __call__(
        self, batch: CurveBatch, key: PRNGKeyArray | None = None, prior: PyTree = None
    ) -> tuple[GridValues, GridValues]:
        """Predict each subject's curve.

        Args:
          batch: The observations.
          key: For a model that is stochastic.
          prior: The arrays of the Gaussian prior. They are passed at initialisation only, and only
            if the recipe has `starts_from_gaussian`.

        Returns:
          The curves, and the uncalibrated scale of an observation's error around them.
        """
        raise NotImplementedError

    def losses(self, example: CurveExample, key: PRNGKeyArray) -> Terms:
        """Return the terms of the training loss, by name."""
        raise NotImplementedError

    @nn.nowrap
    def sample_hidden_mask(self, key: PRNGKeyArray, curve: CurveBatch) -> Bool[Array, "readings"]:
        """Select from one to a quarter of one curve's observations to hide, uniformly at random."""
        fraction = hash_rng.sample_uniform(key, stream=1)
        count = 1 + (fraction * (curve.visible.sum() // 4)).astype(jnp.int32)
        scores = hash_rng.sample_uniform(key, curve.visible.shape, stream=2)
        return select_lowest(scores, curve.visible, count)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CurveRecipe(Recipe):
    """A `Recipe`, with the steps that precede and follow a curve model's training.

    Attributes:
      validation_points: The maximum number of held-out observations in the validation score.
      starts_from_gaussian: Whether the model takes a fitted Gaussian prior. The estimator then
        uses the model only if it beats that prior.
      post_smooth: Whether PACE is applied to the model's output.
    """

    precision: str | None = "float32"
    validation_points: int = 6000
    starts_from_gaussian: bool = False
    post_smooth: bool = False


class CurveTask(RecipeTask):
    """Trains a `CurveNet` to predict observations that are hidden from it."""

    def init_params(self, key: PRNGKeyArray, data: CurveData) -> PyTree:
        """Initialise the model on the first curve."""
        batch = jax.tree.map(lambda field: field[:1], data.curves)
        return self.model.init(key, batch, None, data.prior)["params"]

    def sample(self, key: PRNGKeyArray, data: CurveData) -> CurveExample:
        """Sample one curve, and hide some of its observations."""
        curve_count = len(data.curves.times)
        index = draw_index(key, curve_count, curve_count)
        curve = jax.tree.map(lambda field: field[index], data.curves)
        visible = curve.visible & ~self.model.sample_hidden_mask(key, curve)
        inputs = CurveBatch(
            curve.times * visible, curve.values * visible, visible, curve.covariates
        )
        return CurveExample(batch=inputs, whole=curve)

    def evaluate(self, state: TrainState, validation: HeldOutPoints) -> float:
        """Return the mean squared error on the held-out observations."""
        estimate = predict_curves(self.model, state.params, validation.context)
        return validation.compute_mse(estimate.curves)


def select_lowest(
    scores: Float[Array, "readings"], mask: Bool[Array, "readings"], count: Array
) -> Bool[Array, "readings"]:
    """Return a mask of the `count` lowest `scores` among those that `mask` selects."""
    # For so few elements, pairwise comparison is faster than sorting.
    ranks = (mask & (scores < scores[:, None])).sum(1)
    return mask & (ranks < count)


def predict_curves(model: CurveNet, params: PyTree, curves: Curves) -> CurveEstimate:
    """Apply a curve network on this host's devices, whichever mesh the caller has set.

    Args:
      model: The network.
      params: Its parameters.
      curves: Any number of standardised curves.

    Returns:
      The predictions, in float64.
    """
    mesh = create_local_mesh()
    params = replicate(params, mesh)
    batch_size = mesh.size * _CURVES_PER_DEVICE
    padded = _pad_batch(_convert_to_batch(curves), batch_size)
    apply_model = _jit_apply(model, mesh)

    curve_count = len(curves.times)
    outputs = []
    with jax.set_mesh(None):
        for start in range(0, curve_count, batch_size):
            batch = jax.tree.map(operator.itemgetter(slice(start, start + batch_size)), padded)
            outputs.append(apply_model(params, batch))
    predictions, spreads = zip(*outputs, strict=True)
    return CurveEstimate(
        curves=np.concatenate(predictions, dtype=np.float64)[:curve_count],
        spread=np.concatenate(spreads, dtype=np.float64)[:curve_count],
    )


@functools.lru_cache(maxsize=16)
def _jit_apply(
    model: CurveNet, mesh: jax.sharding.Mesh
) -> Callable[[PyTree, CurveBatch], tuple[GridValues, GridValues]]:
    """Return the model's forward pass, jitted with the batch sharded over `mesh`."""

    @jax.default_matmul_precision("float32")
    def apply_model(params: PyTree, batch: CurveBatch) -> PyTree:
        return model.apply({"params": params}, batch)

    return jit_data_parallel(apply_model, mesh)


def _convert_to_batch(curves: Curves) -> CurveBatch:
    """Convert `curves` to float32. The arrays stay on the host."""
    times, values, covariates = jax.tree.map(
        np.float32, (curves.times, curves.values, curves.covariates)
    )
    return CurveBatch(times, values, curves.present, covariates)  # type: ignore[arg-type]


def _pad_batch(batch: CurveBatch, curve_multiple: int) -> CurveBatch:
    """Pad the curves to a multiple of `curve_multiple`, and the observations likewise."""
    curve_count, observation_count = batch.times.shape
    curve_padding = (0, -curve_count % curve_multiple)
    observation_padding = (0, -observation_count % _OBSERVATION_MULTIPLE)
    observations = jax.tree.map(
        lambda field: np.pad(field, (curve_padding, observation_padding)),
        batch._replace(covariates=None),
    )
    covariates = jax.tree.map(
        lambda field: np.pad(field, (curve_padding, (0, 0))), batch.covariates
    )
    return observations._replace(covariates=covariates)
