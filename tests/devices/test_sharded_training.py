"""Data-parallel training on eight devices."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import requires_mosaic
from toys import (
    NORMAL_SAMPLES,
    SERIES_RECIPE,
    Linear,
    MinimaxTask,
    make_series_task,
    make_sine_panel,
)

from jaximpute.layers.kernels import support
from jaximpute.training.feeds import StreamedFeed
from jaximpute.training.loop import Plan, create_initial_state, train
from jaximpute.training.mesh import data_mesh, replicate
from jaximpute.training.panel_stream import PanelStream
from jaximpute.training.series import SeriesTask
from jaximpute.training.step import compile_steps, train_step
from jaximpute.training.store import Store
from jaximpute.training.task import TrainState, loss_and_gradient

pytestmark = pytest.mark.slow

DEVICE_COUNT = 8
BATCH_SIZE = 16
KEY = jax.random.key(0)
MESH = data_mesh(BATCH_SIZE)
STORE = Store.of(make_sine_panel())
LINEAR_TASK = SeriesTask(Linear(), SERIES_RECIPE)
COLLECTIVE_PATTERN = (
    r"all.reduce|all.gather|all.to.all|collective.permute|reduce.scatter|collective.broadcast"
)


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def create_zero_state(task, model_axis=()):
    """Return a state with the shapes of `task.init`, without compiling it."""
    shapes = jax.eval_shape(task.init, KEY, STORE)
    return jax.tree.map(lambda leaf: np.zeros((*model_axis, *leaf.shape), leaf.dtype), shapes)


def test_data_mesh_uses_all_devices():
    assert MESH.size == DEVICE_COUNT


def test_loss_and_gradient_is_exact_for_unequal_shard_counts():
    params = create_initial_state(LINEAR_TASK, STORE, 0).params
    sample_batch = jax.jit(jax.vmap(LINEAR_TASK.sample, in_axes=(0, None)))
    batch = jax.device_get(sample_batch(jax.random.split(KEY, BATCH_SIZE), STORE))
    hidden_counts = batch.hidden.reshape(DEVICE_COUNT, -1).sum(axis=1)
    assert len(set(hidden_counts)) > 3

    def differentiate_loss(params, batch, axis_name=None):
        compute_terms = functools.partial(LINEAR_TASK.loss, batch=batch, key=KEY)
        return loss_and_gradient(compute_terms, params, axis_name)

    differentiate_sharded = jax.shard_map(
        functools.partial(differentiate_loss, axis_name="data"),
        mesh=MESH,
        in_specs=(jax.P(), jax.P("data")),
        out_specs=jax.P(),
    )
    expected = jax.jit(differentiate_loss)(params, batch)
    assert_trees_close(jax.jit(differentiate_sharded)(params, batch), expected)


@pytest.mark.parametrize(
    ("task", "data"),
    [(make_series_task(), STORE), (MinimaxTask(), NORMAL_SAMPLES)],
    ids=["series", "minimax"],
    scope="class",
)
class TestParallelStep:
    @pytest.fixture(scope="class")
    @staticmethod
    def initial_state(task, data):
        return create_initial_state(task, data, 0)

    @pytest.fixture(scope="class")
    @staticmethod
    def assert_matches_single_device(task, data, initial_state):
        """Return a function that compares a step's state and loss with those of one device."""
        run_step = jax.jit(train_step, static_argnums=(0, 4))
        key = jax.random.fold_in(KEY, 0)
        expected_state, expected_loss = run_step(task, initial_state, data, key, BATCH_SIZE)

        def assert_matches(state, loss):
            assert_trees_close(loss, expected_loss)
            if isinstance(state, TrainState):
                # Adam's moments hold the gradient itself, whereas its update magnifies rounding.
                assert_trees_close(state.moments, expected_state.moments)
            else:
                assert_trees_close(state, expected_state)

        return assert_matches

    def test_compile_steps_matches_single_device(
        self, task, data, initial_state, assert_matches_single_device
    ):
        run_steps = compile_steps(task, BATCH_SIZE, 1, MESH)
        state, losses = run_steps(*replicate((initial_state, data), MESH), KEY, 0)
        assert_matches_single_device(state, losses.total)
        if losses.terms:
            assert_matches_single_device(state, sum(losses.terms.values()))

    def test_train_step_under_pmap_matches_single_device(
        self, task, data, initial_state, assert_matches_single_device
    ):
        def run_step(_, state, data):
            return train_step(task, state, data, jax.random.fold_in(KEY, 0), BATCH_SIZE, "devices")

        run_parallel_step = jax.pmap(run_step, "devices", in_axes=(0, None, None))
        outputs = jax.device_get(run_parallel_step(jnp.arange(DEVICE_COUNT), initial_state, data))
        assert_matches_single_device(*jax.tree.map(lambda leaf: leaf[3], outputs))


def test_streamed_feed_gives_each_device_only_its_shard():
    step_count = 3
    key_data = np.ones((1, 2), np.uint32)
    feed = StreamedFeed(
        PanelStream(make_sine_panel()), LINEAR_TASK, key_data, BATCH_SIZE, MESH, step_count
    )
    with feed.open_chunks(range(step_count), None) as chunks:
        chunk = next(chunks)
    expected_shapes = [(step_count, BATCH_SIZE // DEVICE_COUNT)] * DEVICE_COUNT
    for leaf in jax.tree.leaves(chunk.data):
        assert [shard.data.shape[:2] for shard in leaf.addressable_shards] == expected_shapes


def test_train_on_streamed_panel_matches_store():
    plan = Plan(4, BATCH_SIZE, rounds=2)
    streamed = train(LINEAR_TASK, make_sine_panel(), None, plan)
    resident = train(LINEAR_TASK, STORE, None, plan)
    np.testing.assert_allclose(streamed.losses, resident.losses, rtol=1e-4)


@requires_mosaic
def test_compile_steps_lowers_kernels_for_several_seeds(monkeypatch):
    monkeypatch.setattr(support, "is_default", lambda kernel, *_: kernel != "projection")
    task = make_series_task(dtype="bfloat16", dropout_rate=0.1, width=64, hidden_width=128)
    arguments = replicate((create_zero_state(task, model_axis=(2,)), STORE), MESH)
    traced = compile_steps(task, BATCH_SIZE, 2, MESH).trace(*arguments, jax.random.split(KEY), 0)
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 6


def test_compile_steps_communicates_only_gradients_and_sums():
    task = make_series_task(dtype="bfloat16", dropout_rate=0.1)
    state = create_zero_state(task)
    arguments = replicate((state, STORE), MESH)
    traced = compile_steps(task, BATCH_SIZE, 2, MESH).trace(*arguments, KEY, 0)

    # There is one all-reduce for each parameter, for each of three counts, and for the losses.
    expected_count = len(jax.tree.leaves(state.params)) + 3 + 1
    tpu_program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert re.findall(COLLECTIVE_PATTERN, tpu_program) == ["all_reduce"] * expected_count
    compiled_program = traced.lower().compile().as_text()
    assert set(re.findall(rf" ({COLLECTIVE_PATTERN})\(", compiled_program)) == {"all-reduce"}
