"""The workloads that ``jaximpute tune`` and the benchmarks time.

A runner is a function that does some work, blocks until it is complete, and returns the number of
iterations that it did.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaximpute import registry
from jaximpute.autotuning.synthetic_data import REPEAT_COUNT, STEP_COUNT, generate_series
from jaximpute.layers.kernels.support import find_kernel_names
from jaximpute.models.base import Problem
from jaximpute.network import Network, apply_precision_policy
from jaximpute.panel import Panel
from jaximpute.training import precision
from jaximpute.training.loop import create_initial_state
from jaximpute.training.mesh import data_mesh, replicate
from jaximpute.training.step import compile_steps
from jaximpute.training.store import Store

_TRAINING_SERIES_COUNT = 4096


class Workload(NamedTuple):
    """A runner with its description.

    Attributes:
      run: The runner.
      implementation: The kernels and the precision that it uses.
      get_loss: Returns the loss of the latest call of `run`, or NaN if there is none.
    """

    run: Callable[[], int]
    implementation: str
    get_loss: Callable[[], float] = lambda: math.nan


def make_repeated_runner(function: Callable[..., Any], *arguments: Any) -> Callable[[], int]:
    """Return a runner that calls `function` on `arguments`, which are copied to the device once."""
    arguments = jax.device_put(arguments)
    repeat_count = 1 if jax.default_backend() == "cpu" else REPEAT_COUNT

    def call_repeatedly() -> int:
        for _ in range(repeat_count):
            result = function(*arguments)
        jax.block_until_ready(result)
        return repeat_count

    return call_repeatedly


def build_task_and_store(
    method: str, series_count: int, label_outputs: int = 0
) -> tuple[Any, Store]:
    """Return the first training task of `method` with its default recipe, and synthetic data."""
    values, labels = generate_series(series_count)
    panel = Panel.from_samples(values, labels=labels)
    design = registry.load_method(method, registry.NETWORKS)
    model, recipe = design(Problem(panel, label_outputs=label_outputs))
    model, recipe, _ = apply_precision_policy(model, recipe)
    task, _ = model.stages(recipe)[0]
    return task, Store.of(panel)


def build_training_workload(
    method: str,
    batch_size: int,
    label_outputs: int = 0,
    compiler_options: Mapping[str, str] | None = None,
) -> Workload:
    """Build a workload of the training loop's compiled step: sampling, masking, loss and update.

    Args:
      method: The name of a network.
      batch_size: The number of series in a step.
      label_outputs: As in `Problem`.
      compiler_options: XLA options, which are added to the tuned ones.

    Returns:
      A workload in which one iteration is one training step.
    """
    task, store = build_task_and_store(method, _TRAINING_SERIES_COUNT, label_outputs)
    mesh = data_mesh(batch_size)
    state, store = replicate((create_initial_state(task, store, 0), store), mesh)
    key = jax.random.key(0)
    step_index = 0
    program = compile_steps(task, batch_size, REPEAT_COUNT, mesh)
    lowered = program.lower(state, store, key, np.int32(step_index))
    compiled = lowered.compile(dict(compiler_options or {}))
    latest_loss = math.nan

    def run_steps() -> int:
        nonlocal state, step_index, latest_loss
        state, losses = jax.block_until_ready(compiled(state, store, key, np.int32(step_index)))
        latest_loss = losses.total
        step_index += REPEAT_COUNT
        return REPEAT_COUNT

    policy = precision.PrecisionPolicy(task.model.dtype, task.recipe.precision)
    implementation = precision.describe_implementation(find_kernel_names(lowered), policy)
    return Workload(run_steps, implementation, get_loss=lambda: float(latest_loss))


def build_imputation_workload(method: str, series_count: int) -> Workload:
    """Build a workload that imputes `series_count` series, from a NumPy array to a NumPy array."""
    task, store = build_task_and_store(method, series_count)
    network = Network(task.model, create_initial_state(task, store, 0).params, STEP_COUNT)
    values, _ = generate_series(series_count)

    def impute_series() -> int:
        network.fill(Panel.from_samples(values))
        return 1

    return Workload(impute_series, "NumPy to NumPy, float32")
