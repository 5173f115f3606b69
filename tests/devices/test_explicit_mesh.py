"""Every public layer and model accepts inputs and parameters that are sharded on Explicit axes.

JAX rejects an operation with an ambiguous output sharding when it traces it, so every case is
traced. Compiling a partitioned model takes seconds, so values are compared for every layer, but
only for `COMPILED_MODELS`: one decorator in their base class shards all models.
"""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from toys import Linear

from jaximpute import CurveImputer, Imputer, registry
from jaximpute.curves.data import CurveProblem
from jaximpute.curves.network import get_prior_params
from jaximpute.curves.task import CurveBatch, CurveExample
from jaximpute.datasets import curves
from jaximpute.layers import attention, gaps, sand, sparsegen
from jaximpute.layers.encoder import EncoderLayer
from jaximpute.layers.reverse import reverse_only
from jaximpute.layers.stack import apply_stack
from jaximpute.models.base import Problem, baseline_recipe, miniature
from jaximpute.models.st_impute import STImpute
from jaximpute.panel import Panel
from jaximpute.training.batch import Batch, Example

pytestmark = pytest.mark.slow

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "functional.md"
MESH = jax.make_mesh((2, 2, 2), ("batch", "queries", "heads"))
BATCH_MESH = jax.make_mesh((8,), ("batch",))


def draw_normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


HEADS = draw_normal(8, 8, 2, 4)
TOKENS = draw_normal(8, 8, 8)
SERIES = draw_normal(8, 8, 3)
CURVES = draw_normal(8, 8)


class Case(NamedTuple):
    """A function to differentiate with respect to its parameters and its input.

    Attributes:
      apply: The function, ``apply(params, x)``.
      x: Its input, with the leading axes (batch, queries, heads).
      init: A function from `x` to the parameters.
    """

    apply: Callable
    x: np.ndarray
    init: Callable = lambda x: {}


def make_function_case(function, x):
    return Case(lambda params, x: function(x), x)


def make_attention_case(x, **options):
    return make_function_case(lambda x: attention.sparse_attention(x, 2 * x, x**2, **options), x)


def make_module_case(module, x, get_arguments=lambda x: (x,)):
    def init(x):
        return module.init(jax.random.key(0), *get_arguments(x))

    def apply(params, x):
        return module.apply(params, *get_arguments(x))

    return Case(apply, x, init)


def make_model_case(model, x, make_example, **init_options):
    """Return a case whose outputs are those of `model`, and its differentiable loss terms."""

    def init(x):
        return model.init(jax.random.key(0), make_example(x).batch, **init_options)

    def apply(params, x):
        example = make_example(x)
        with reverse_only():
            terms = model.apply(params, example, jax.random.key(0), method="losses")
        return model.apply(lax.stop_gradient(params), lax.stop_gradient(example.batch)), terms

    return Case(apply, x, init)


def make_series_case(method, size="small"):
    design = registry.load_method(method, registry.NETWORKS)
    model, _ = design(Problem(Panel.from_samples(SERIES), size, label_outputs=2))
    model = miniature(model)
    if method == "naomi":
        model = model.clone(strides=(2,))

    def make_example(x):
        return Example.of(x, x > 0.5, labels=x[:, :, 0].sum(axis=1) > 0)

    return make_model_case(model, SERIES, make_example)


def make_curve_case(method):
    observations, _ = curves.simulate(20, "3-5", 0)
    design = registry.load_method(method, registry.CURVE_NETWORKS)
    model, recipe = design(CurveProblem(observations, observations, 101), "small")
    prior = None
    if recipe.starts_from_gaussian:
        prior = jax.tree.map(np.float32, get_prior_params(curves.simulation_law()))

    def make_example(x):
        times = jnp.broadcast_to(jnp.linspace(0.03, 0.94, 8), x.shape)
        visible_batch = CurveBatch.of(times, jnp.where(x > 0.5, jnp.nan, x))
        return CurveExample(visible_batch, CurveBatch.of(times, x))

    return make_model_case(miniature(model), CURVES, make_example, prior=prior)


def make_valid_mask(x):
    return x.sum(axis=-1) > -3


def make_encoder_case(fused):
    self_attention = attention.SparseSelfAttention(2, fused=fused, parent=None)
    encoder = EncoderLayer(self_attention, 8, 0.1, "float32")
    return make_module_case(
        encoder, TOKENS, lambda x: (x, 0, make_valid_mask(x), jax.random.key(0))
    )


class ScalingLayer(nn.Module):
    @nn.compact
    def __call__(self, x, index, valid):
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return jnp.where(valid[..., None], jnp.tanh(scale * x), index)


class ScalingStack(nn.Module):
    @nn.compact
    def __call__(self, x):
        return apply_stack(self, "layers", ScalingLayer(parent=None), 2, x, make_valid_mask(x))


LAYER_CASES = {
    "sparsegen_lin": make_function_case(
        lambda x: sparsegen.sparsegen_lin(x, -1.0, where=x > -1), TOKENS
    ),
    "sparsemax": make_function_case(sparsegen.sparsemax, TOKENS),
    "entmax": make_function_case(lambda x: sparsegen.entmax(x, 1.5), TOKENS),
    "sparsemax_loss": make_function_case(
        lambda x: sparsegen.sparsemax_loss(x, x.argmin(axis=-1)), TOKENS
    ),
    "sparse_attention": make_attention_case(HEADS, mask_diagonal=True),
    "sparse_attention-long": make_attention_case(draw_normal(2, 640, 2, 2), is_causal=True),
    "flax_attention_fn": make_function_case(
        lambda x: attention.flax_attention_fn()(x, 2 * x, x), HEADS
    ),
    "SparseSelfAttention": make_module_case(attention.SparseSelfAttention(2), TOKENS),
    "SparseSelfAttention-fused": make_module_case(
        attention.SparseSelfAttention(2, fused=True), TOKENS
    ),
    "EncoderLayer-fused": make_encoder_case(fused=True),
    "apply_stack": make_module_case(ScalingStack(), TOKENS),
    "derivative": make_function_case(lambda x: sand.derivative(x, 2 * x, x**2), HEADS),
    "integrate": make_function_case(sand.integrate, CURVES),
    "integrate_between_anchors": make_function_case(
        lambda x: sand.integrate_between_anchors(x, x, x > 1), CURVES
    ),
    "Derivative": make_module_case(sand.Derivative(heads=2, dim=4), SERIES),
    "Integral": make_module_case(sand.Integral(), CURVES, lambda x: (x, x**2)),
    "nearest_readings": make_function_case(
        lambda x: gaps.nearest_readings(x, x > 0, jnp.arange(8.0)[None]).interpolation, SERIES
    ),
}
MODEL_CASE_FACTORIES = {
    "cellnet-large": functools.partial(make_series_case, "cellnet", "large"),
    **{name: functools.partial(make_series_case, name) for name in registry.NETWORKS},
    **{name: functools.partial(make_curve_case, name) for name in registry.CURVE_NETWORKS},
}
COMPILED_MODELS = ["st-impute", "cnp"]
# These methods run only code that another method also runs.
MODEL_VARIANTS = ["st-impute-published", "vt", "vtp"]
TRACED_MODELS = sorted(MODEL_CASE_FACTORIES.keys() - {*COMPILED_MODELS, *MODEL_VARIANTS})


def shard_input(x):
    """Shard the leading axes of `x` by batch, queries and heads at once."""
    sizes = zip(MESH.axis_names, x.shape, strict=False)
    axis_names = [name if size % 2 == 0 else None for name, size in sizes]
    return jax.device_put(x, jax.P(*axis_names))


def shard_param(param):
    """Shard the output features of a matrix over the heads, as tensor parallelism does."""
    if param.ndim < 2 or param.shape[-1] % 2:
        return jax.device_put(param, jax.P())
    leading_axes = [None] * (param.ndim - 1)
    return jax.device_put(param, jax.P(*leading_axes, "heads"))


def draw_params(init, x):
    """Return random parameters. The initial ones include zeros, which make gradients vanish."""
    rng = np.random.default_rng(0)

    def draw_leaf(path, leaf):
        values = rng.normal(0, 0.3, leaf.shape).astype(np.float32)
        is_variance = "noise" in jax.tree_util.keystr(path)
        return np.abs(values) + 0.5 if is_variance else values

    return jax.tree.map_with_path(draw_leaf, jax.eval_shape(init, x))


def make_gradient_function(case):
    """Return a jitted function that gives the gradients of a scalar loss, and the outputs."""

    def compute_loss(params, x):
        outputs = case.apply(params, x)
        return sum(jnp.arcsinh(leaf).mean() for leaf in jax.tree.leaves(outputs)), outputs

    return jax.jit(jax.grad(compute_loss, argnums=(0, 1), has_aux=True))


def assert_trees_close(actual, expected):
    def assert_leaves_close(actual, expected):
        assert np.isfinite(expected).all()
        tolerance = 1e-5 + 1e-3 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(actual, expected, atol=tolerance)

    jax.tree.map(assert_leaves_close, actual, expected)


def assert_sharded_matches_unsharded(case):
    with jax.set_mesh(MESH):
        x = shard_input(case.x)
        params = draw_params(case.init, x)
        gradients, outputs = make_gradient_function(case)(jax.tree.map(shard_param, params), x)
    assert jax.tree.leaves(outputs)[0].sharding.spec[0] == "batch"
    assert_trees_close((gradients, outputs), make_gradient_function(case)(params, case.x))


@pytest.mark.parametrize("name", LAYER_CASES)
def test_sharded_layer_matches_unsharded(name):
    assert_sharded_matches_unsharded(LAYER_CASES[name])


@pytest.mark.parametrize("name", COMPILED_MODELS)
def test_sharded_model_matches_unsharded(name):
    assert_sharded_matches_unsharded(MODEL_CASE_FACTORIES[name]())


@pytest.mark.parametrize("name", TRACED_MODELS)
def test_sharded_model_propagates_shardings(name):
    case = MODEL_CASE_FACTORIES[name]()
    with jax.set_mesh(MESH):
        x = shard_input(case.x)
        params = jax.tree.map(shard_param, draw_params(case.init, x))
        gradients, outputs = make_gradient_function(case).eval_shape(params, x)
    assert jax.tree.leaves(outputs)[0].sharding.spec[0] == "batch"
    for gradient, argument in zip(*map(jax.tree.leaves, (gradients, (params, x))), strict=True):
        assert gradient.sharding.spec == jax.typeof(argument).sharding.spec


def load_manual_step(model):
    """Return the `step` function and the optimiser that docs/functional.md defines for `model`."""
    blocks = re.findall(r"^```python\n(.*?)^```", MANUAL_PATH.read_text(), re.DOTALL | re.MULTILINE)
    block = next(block for block in blocks if "def step(" in block)
    definitions = block[: re.search(r"^\S.*optimizer\.init", block, re.MULTILINE).start()]
    namespace = {"jax": jax, "jnp": jnp, "Example": Example, "model": model}
    exec(definitions, namespace)
    return namespace["step"], namespace["optimizer"]


class TestManualStep:
    """The training step of docs/functional.md, on a batch that is sharded over eight devices."""

    model = miniature(STImpute())

    @classmethod
    def init_params(cls, series):
        return cls.model.init(jax.random.key(0), Batch.of(series))["params"]

    @classmethod
    def run_step(cls, series):
        """Return the initial parameters, the compiled step, and its outputs."""
        step, optimizer = load_manual_step(cls.model)
        params = draw_params(cls.init_params, series)
        arguments = (params, jax.jit(optimizer.init)(params), series, jax.random.key(0))
        compiled_step = step.lower(*arguments).compile()
        return params, compiled_step, compiled_step(*arguments)

    @pytest.fixture(scope="class")
    @classmethod
    def sharded_run(cls):
        with jax.set_mesh(BATCH_MESH):
            return cls.run_step(jax.device_put(SERIES, jax.P("batch")))

    def test_step_matches_unsharded(self, sharded_run):
        _, _, (_, moments, loss) = sharded_run
        _, _, (_, expected_moments, expected_loss) = self.run_step(SERIES)
        # Adam's moments hold the gradient itself, whereas its update magnifies rounding errors.
        assert_trees_close((moments, loss), (expected_moments, expected_loss))

    def test_step_communicates_only_sums(self, sharded_run):
        _, compiled_step, _ = sharded_run
        collectives = re.findall(r" (all-[\w-]+|collective-[\w-]+)\(", compiled_step.as_text())
        assert set(collectives) == {"all-reduce"}

    def test_init_returns_replicated_params(self):
        with jax.set_mesh(BATCH_MESH):
            params = jax.eval_shape(self.init_params, jax.device_put(SERIES, jax.P("batch")))
        assert all(not any(leaf.sharding.spec) for leaf in jax.tree.leaves(params))

    def test_attention_maps_keeps_batch_sharding(self, sharded_run):
        params, _, _ = sharded_run
        with jax.set_mesh(BATCH_MESH):
            batch = jax.eval_shape(Batch.of, jax.device_put(SERIES, jax.P("batch")))
            maps = jax.eval_shape(self.model.attention_maps, params, batch)
        assert maps.sharding.spec[0] == "batch"


def design_linear_model(problem):
    return Linear(), baseline_recipe(problem, rate=0.01)


def impute_series():
    series = draw_normal(16, 8, 3)
    series[series > 1] = np.nan
    return Imputer(design_linear_model, steps=2).fit_transform(series)


def impute_curves():
    times = np.random.default_rng(0).random(200)
    values = np.sin(6 * times) + draw_normal(200) / 9
    table = pd.DataFrame({"id": np.arange(200) // 5, "t": times, "y": values})
    imputer = CurveImputer(
        "cnp", id="id", time="t", value="y", steps=2, hyperparameters={"width": 4}
    )
    return imputer.fit(table).predict(table).select_dtypes(float).to_numpy()


@pytest.mark.parametrize("impute", [impute_series, impute_curves])
def test_estimator_ignores_callers_mesh(impute):
    with jax.set_mesh(MESH):
        actual = impute()
    np.testing.assert_array_equal(actual, impute())
