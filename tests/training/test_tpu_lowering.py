"""Properties of the StableHLO of a training step, lowered for a TPU.

A TPU is slow at gathering or scattering single elements and at small loops, and it rounds the
inputs of a matrix product to bfloat16 by default. Each detector below has a positive control, so
that a change in StableHLO's syntax cannot make a test pass vacuously.
"""

import contextlib
import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from toys import SERIES_RECIPE, make_series_task, make_sine_panel

from jaximpute import registry
from jaximpute.curves.data import CurveProblem
from jaximpute.curves.network import get_prior_params
from jaximpute.curves.task import CurveData, CurveTask
from jaximpute.datasets import curves
from jaximpute.layers.reverse import reverse_only
from jaximpute.models import cellnet
from jaximpute.models.base import Problem, miniature
from jaximpute.network import apply_precision_policy
from jaximpute.training.batch import Example
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.series import SeriesTask
from jaximpute.training.store import Store

MATRIX = np.zeros((4, 4), np.float32)
INDICES = np.zeros(3, np.int32)
SAND_PAPER = pytest.param("sand-paper", marks=pytest.mark.slow)


def lower_traced(traced, platform="tpu"):
    return traced.lower(lowering_platforms=(platform,)).as_text()


def lower_function(function, *arguments):
    return lower_traced(jax.jit(function).trace(*arguments))


def trace_update(task, data):
    """Trace `task.update`, which is all of a step except the sampling of its batch."""
    key = jax.random.key(0)
    sample_batch = jax.vmap(task.sample, in_axes=(0, None))
    batch = jax.eval_shape(sample_batch, jax.random.split(key, 4), data)
    state = jax.eval_shape(task.init, key, data)
    return jax.jit(task.update).trace(state, batch, key)


@functools.cache
def trace_curve_update(method):
    observations, _ = curves.simulate(20, "3-5", 0)
    design = registry.load_method(method, registry.CURVE_NETWORKS)
    model, recipe = design(CurveProblem(observations, observations, 101), "small")
    prior = get_prior_params(curves.simulation_law()) if recipe.starts_from_gaussian else None
    data = CurveData.from_curves(observations, prior)
    return trace_update(CurveTask(miniature(model), recipe), data)


@pytest.fixture(scope="module")
def cellnet_program():
    panel = dataclasses.replace(make_sine_panel(), periods=(4.0,))
    model, recipe = cellnet.design(Problem(panel, "large", label_outputs=2))
    task, _ = miniature(model).stages(recipe)[0]
    return lower_traced(trace_update(task, Store.of(panel)))


def count_scalar_gathers(program):
    """Return the number of gathers whose slices are single elements."""
    slice_shapes = re.findall(r"stablehlo\.gather.*slice_sizes = array<i64: ([\d, ]+)>", program)
    slice_sizes = [math.prod(map(int, shape.split(","))) for shape in slice_shapes]
    return slice_sizes.count(1)


def count_scatters(program):
    return program.count('"stablehlo.scatter"')


def count_loops(program):
    return program.count("stablehlo.while")


def find_precisions(program):
    """Return the set of the precisions of the matrix products."""
    products = re.findall(r"stablehlo\.dot_general.*", program)
    return {
        "HIGHEST" if "precision = [HIGHEST, HIGHEST]" in product else "DEFAULT"
        for product in products
    }


@pytest.mark.parametrize(
    ("count_operations", "function", "expected"),
    [
        (count_scalar_gathers, lambda matrix, indices: matrix[indices, indices], 1),
        (count_scalar_gathers, lambda matrix, indices: matrix[indices], 0),
        (count_scatters, lambda matrix, indices: matrix.at[indices, indices].add(1), 1),
        (count_loops, lambda matrix, indices: lax.map(jnp.sin, matrix), 1),
    ],
    ids=["element-gather", "row-gather", "scatter", "loop"],
)
def test_operation_counter_detects_control_program(count_operations, function, expected):
    assert count_operations(lower_function(function, MATRIX, INDICES)) == expected


@pytest.mark.parametrize("precision", ["HIGHEST", "DEFAULT"])
def test_find_precisions_detects_control_program(precision):
    multiply = functools.partial(jnp.matmul, precision=lax.Precision[precision])
    assert find_precisions(lower_function(multiply, MATRIX, MATRIX)) == {precision}


@pytest.mark.slow
@pytest.mark.parametrize("count_operations", [count_scalar_gathers, count_scatters, count_loops])
def test_cellnet_update_has_no_slow_operation(count_operations, cellnet_program):
    assert count_operations(cellnet_program) == 0


@pytest.mark.parametrize("method", ["sand", SAND_PAPER])
def test_sand_update_gathers_scalars_on_cpu_but_not_on_tpu(method):
    traced = trace_curve_update(method)
    assert count_scalar_gathers(lower_traced(traced, "cpu")) > 0
    tpu_program = lower_traced(traced)
    assert count_scalar_gathers(tpu_program) == 0
    assert count_scatters(tpu_program) == 0


@pytest.mark.parametrize("method", ["sand", SAND_PAPER, "cnp"])
def test_curve_update_has_float32_products(method):
    assert find_precisions(lower_traced(trace_curve_update(method))) == {"HIGHEST"}


def test_apply_precision_policy_gives_float32_model_float32_products():
    recipe = dataclasses.replace(SERIES_RECIPE, optimizer=Optimizer("muon"))
    model, recipe, _ = apply_precision_policy(make_series_task(dtype="float32").model, recipe)
    traced = trace_update(SeriesTask(model, recipe), Store.of(make_sine_panel()))
    assert find_precisions(lower_traced(traced)) == {"HIGHEST"}


@pytest.mark.parametrize(
    ("dtype", "caller_precision", "length", "expected"),
    [
        ("float32", None, 4, "HIGHEST"),
        ("float32", None, 600, "HIGHEST"),
        ("float32", "default", 4, "DEFAULT"),
        (None, None, 4, "DEFAULT"),
    ],
)
def test_apply_prefers_caller_precision_to_model_dtype(dtype, caller_precision, length, expected):
    model = make_series_task(dtype=dtype).model
    key = jax.random.key(0)
    example = jax.eval_shape(Example.of, np.zeros((2, length, 3)), True)

    def compute_loss(variables, example):
        # The short series tests the fused backward passes, and the long one blockwise attention.
        with reverse_only() if length < 512 else contextlib.nullcontext():
            return model.apply(variables, example, key, method="losses")["imputation"].total

    with jax.default_matmul_precision(caller_precision):
        variables = jax.eval_shape(model.init, key, example.batch)
        program = lower_function(jax.grad(compute_loss), variables, example)
    assert find_precisions(program) == {expected}
