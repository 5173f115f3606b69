import jax
import numpy as np
import optax
import pytest

from jaximpute.curves.models import sand_paper
from jaximpute.curves.models.sand_paper import PaperSand
from jaximpute.curves.task import CurveBatch
from jaximpute.datasets.curves import simulate
from jaximpute.layers.sand import Derivative


@pytest.mark.slow
def test_derivative_converges_on_twelve_harmonics_with_whitened_tokens():
    model = PaperSand()
    harmonics = np.arange(1, 13)
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (64, 1, 12))
    angles = 2 * np.pi * np.linspace(0, 1, 101)[:, None] * harmonics + phases
    # The scale of the transformer's logits on the paper's simulation.
    logits = 0.3 * (np.sin(angles) / harmonics).sum(2)
    slopes = 0.3 * 2 * np.pi * np.cos(angles).sum(2)
    encoding = sand_paper._compute_whitened_encoding(101, model.code_width)
    tokens = sand_paper._create_tokens(model.value_gain * logits, encoding)
    layer = Derivative(dim=32)
    optimizer = optax.adam(8e-3)

    def compute_loss(params):
        return ((model.slope_gain * layer.apply(params, tokens) - slopes) ** 2).mean()

    def train_step(carry, _):
        params, optimizer_state = carry
        loss, gradient = jax.value_and_grad(compute_loss)(params)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), loss

    @jax.jit
    def train(key):
        params = layer.init(key, tokens)
        _, losses = jax.lax.scan(train_step, (params, optimizer.init(params)), length=300)
        return losses

    losses = np.asarray(train(jax.random.key(0)))

    assert losses[-20:].min() < 0.2 * slopes.var()


@pytest.mark.slow
def test_paper_sand_exports_with_a_symbolic_batch_size():
    model = PaperSand(11, depth=2, width=4, hidden_width=4, unit_depth=0)
    curves, _ = simulate(3, "3-5", seed=0)
    times = np.float32(curves.times[:, :3])
    values = np.float32(curves.values[:, :3])
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.init, jax.random.key(0), CurveBatch.of(times, values))
    variables = jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.3, leaf.shape)), shapes)

    @jax.jit
    def predict(times, values):
        predictions, _ = model.apply(variables, CurveBatch.of(times, values))
        return predictions

    symbolic_input = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), np.float32)
    exported = jax.export.export(predict)(symbolic_input, symbolic_input)

    np.testing.assert_allclose(exported.call(times, values), predict(times, values), atol=1e-4)
