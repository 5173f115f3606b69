"""Small data sets, models and tasks for the tests."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaximpute.models.base import SeriesModel, miniature
from jaximpute.models.st_impute import STImpute
from jaximpute.panel import Panel
from jaximpute.training.hiding import GapMix
from jaximpute.training.inference import Output
from jaximpute.training.loop import Plan, train
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.series import SeriesRecipe, SeriesTask, Validation
from jaximpute.training.store import Store
from jaximpute.training.task import GradientTask, Term, loss_and_gradient

NORMAL_SAMPLES = np.random.default_rng(0).normal(3.0, 1.0, 64).astype(np.float32)
SERIES_RECIPE = SeriesRecipe(
    window=12, steps=20, batch_size=16, optimizer=Optimizer("adam", 1e-2), gaps=GapMix()
)


def make_sine_panel(subjects=24, length=12, variables=3, seed=0):
    """Return sines that are labelled by their frequency, with a missing rate for each subject."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=subjects)
    frequencies = 0.2 + 0.6 * labels[:, None]
    angles = frequencies * np.arange(length) + rng.uniform(0, 7, (subjects, 1))
    values = np.sin(angles[..., None] + np.arange(variables))
    values[rng.random(values.shape) < rng.uniform(0, 0.6, (subjects, 1, 1))] = np.nan
    return Panel.from_samples(values, labels=labels)


def make_incomplete_values(shape, missing_fraction=0.4):
    """Return standard normal float32 values, of which about `missing_fraction` are NaN."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal(shape, np.float32)
    values[rng.random(shape, np.float32) < missing_fraction] = np.nan
    return values


class Linear(SeriesModel):
    """A model of three variables that compiles quickly and uses the context."""

    @nn.compact
    def __call__(self, batch, key=None):
        return Output(nn.Dense(3)(batch.values + batch.context.edge_values[:, :1])[..., None])


class Constant(SeriesModel):
    """A model whose only parameter is both every fill and the first label output."""

    @nn.compact
    def __call__(self, batch, key=None):
        level = self.param("level", lambda _: np.float32(0))
        label = None
        if self.label_outputs:
            label = level * np.eye(1, self.label_outputs).repeat(len(batch.values), axis=0)
        return Output(level + jnp.zeros_like(batch.values[..., None]), label)


def make_series_task(**model_fields):
    """Return the task of a miniature ST-Impute with two classes and no dropout."""
    model = miniature(STImpute(label_outputs=2, dropout_rate=0.0)).clone(**model_fields)
    return SeriesTask(model, SERIES_RECIPE)


def train_linear_model(is_streamed=False, **options):
    """Train `Linear` for two rounds, and return their losses and validation scores."""
    panel = make_sine_panel()
    validation = Validation.from_panel(panel, panel.values > 0.9, SERIES_RECIPE.window)
    data = panel if is_streamed else Store.of(panel)
    # Adam would magnify the rounding error of a gradient that is 0, as the bias's can be.
    task = SeriesTask(Linear(), dataclasses.replace(SERIES_RECIPE, optimizer=optax.sgd(0.1)))
    result = train(task, data, validation, Plan(6, 16, rounds=2), **options)
    return [*result.losses.tolist(), *result.scores.tolist()]


class Interruption(Exception):
    """A simulated interruption of training."""


def make_interrupting_callback(step):
    """Return a training callback that raises `Interruption` after the round that ends at `step`."""

    def interrupt(entry):
        if entry["step"] == step:
            raise Interruption

    return interrupt


def record_trained_rounds(*arguments, **options):
    """Call `train`, and return the last step of each round that it ran instead of restoring."""
    steps = []
    train(*arguments, on_round=lambda step, _: steps.append(step), **options)
    return steps


@dataclasses.dataclass(frozen=True)
class MeanTask(GradientTask):
    """Estimates the mean of the data. Its score is the distance to the validation value.

    Its loss is NaN once the estimate exceeds `nan_threshold`.
    """

    learning_rate: float = 0.1
    nan_threshold: float = np.inf

    @property
    def optimizer(self):
        return Optimizer("adam", self.learning_rate)

    def init_params(self, key, data):
        return 0.01 * jax.random.normal(key)

    def sample(self, key, data):
        return jax.random.choice(key, data)

    def loss(self, params, batch, key):
        factor = jnp.where(params > self.nan_threshold, jnp.nan, 1)
        return {"error": Term.of(factor * (batch - params) ** 2)}

    def evaluate(self, state, validation):
        return abs(float(state.params) - validation)


@dataclasses.dataclass(frozen=True)
class MinimaxTask:
    """Estimates the mean of the data against a critic, with two optimisers and no base class."""

    critic_optimizer = optax.adam(0.2)
    estimate_optimizer = optax.sgd(0.1)

    def init(self, key, data):
        zero = jnp.zeros(())
        return {
            "estimate": zero,
            "critic": zero,
            "estimate_state": self.estimate_optimizer.init(zero),
            "critic_state": self.critic_optimizer.init(zero),
        }

    def sample(self, key, data):
        return jax.random.choice(key, data)

    def update(self, state, batch, key, axis_name=None):
        def compute_payoff(critic, estimate):
            return critic * (batch - estimate) - critic**2 / 2

        def compute_critic_terms(critic):
            return {"critic": Term.of(-compute_payoff(critic, state["estimate"]))}

        _, gradient = loss_and_gradient(compute_critic_terms, state["critic"], axis_name)
        update, critic_state = self.critic_optimizer.update(gradient, state["critic_state"])
        critic = state["critic"] + update

        def compute_estimate_terms(estimate):
            return {"estimate": Term.of(compute_payoff(critic, estimate))}

        loss, gradient = loss_and_gradient(compute_estimate_terms, state["estimate"], axis_name)
        update, estimate_state = self.estimate_optimizer.update(gradient, state["estimate_state"])
        new_state = {
            "estimate": state["estimate"] + update,
            "critic": critic,
            "estimate_state": estimate_state,
            "critic_state": critic_state,
        }
        return new_state, loss

    def evaluate(self, state, validation):
        return abs(float(state["estimate"]) - validation)
