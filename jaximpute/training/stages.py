"""Sequential training of a network's stages on one state, for series and curves."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaximpute.registry import Callback, History
from jaximpute.training.feeds import convert_to_stream
from jaximpute.training.loop import Plan, Result, train_many
from jaximpute.training.mesh import copy_to_host, use_host_cpu
from jaximpute.training.precision import PrecisionPolicy, describe_devices, describe_implementation
from jaximpute.training.recipe import RecipeTask
from jaximpute.training.task import HasParams, PyTree, Task, TrainState

_logger = logging.getLogger("jaximpute.speed")


class TrainedParams(NamedTuple):
    """A network's best parameters, and its history with cumulative steps over all stages."""

    params: PyTree
    history: History


def train_stages(
    stages: Sequence[tuple[Task, int]],
    data: PyTree,
    validation: Any,
    policy: PrecisionPolicy,
    *,
    batch_size: int,
    seeds: Sequence[int],
    patience: int | None = None,
    states: Sequence[HasParams] | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> list[TrainedParams]:
    """Train one network per seed. Each stage starts from the best state of the previous one.

    Args:
      stages: The task and the number of steps of each stage.
      data: As in `train_many`. All stages share one iterator.
      validation: As in `train_many`.
      policy: The precision of the tasks, for the message to the logger ``jaximpute.speed``.
      batch_size: The number of examples in a step, over all devices.
      seeds: One seed for each network.
      patience: As in `Plan`, for each stage.
      states: A `TrainState` or a trained network for each seed, to start from.
      callback: Called with each history entry.
      **options: Other keyword arguments of `train_many`.

    Returns:
      The parameters and the history of each network.
    """
    first_task, _ = stages[0]
    stream = convert_to_stream(data, batch_size)
    if stream is None:
        stages = _set_other_stage_terms(stages, data)
    else:
        stages = _set_other_stage_terms(stages, stream.get_example(first_task))
        data = stream
    if states is not None:
        states = [_convert_to_train_state(first_task, state) for state in states]

    histories: list[History] = [()] * len(seeds)
    completed_steps = 0
    for task, step_count in stages:
        plan = Plan(step_count, batch_size, patience=patience)
        if callback is not None:
            options["callback"] = functools.partial(_report_entry, callback, completed_steps)
        results = train_many(task, data, validation, plan, seeds=seeds, states=states, **options)
        _log_speed(results[0], policy)
        states = [result.state for result in results]
        for index, result in enumerate(results):
            entries = (_offset_step(entry, completed_steps) for entry in result.history)
            histories[index] += tuple(entries)
        completed_steps += int(max(result.steps[-1] for result in results))
    return [
        TrainedParams(result.state.params, history)
        for result, history in zip(results, histories, strict=True)
    ]


def _set_other_stage_terms(
    stages: Sequence[tuple[Any, int]], data: PyTree
) -> Sequence[tuple[Task, int]]:
    """Set `RecipeTask.other_stage_terms`, so that one recipe can weigh the terms of all stages."""
    has_weights = all(isinstance(task, RecipeTask) and task.loss_weights for task, _ in stages)
    if len(stages) == 1 or not has_weights:
        return stages
    terms_by_stage = [set(task.list_term_names(data)) for task, _ in stages]
    all_terms = set.union(*terms_by_stage)
    updated_stages = []
    for (task, step_count), stage_terms in zip(stages, terms_by_stage, strict=True):
        other_terms = tuple(sorted(all_terms - stage_terms))
        updated_task = dataclasses.replace(task, other_stage_terms=other_terms)
        updated_stages.append((updated_task, step_count))
    return updated_stages


def _convert_to_train_state(task: Any, state: HasParams) -> TrainState:
    """Return a `TrainState` unchanged, or the initial state of `task` for a network's `params`."""
    if isinstance(state, TrainState):
        return state
    with use_host_cpu():
        return copy_to_host(jax.jit(task.create_state)(copy_to_host(state.params)))


def _log_speed(result: Result, policy: PrecisionPolicy) -> None:
    """Log the devices, kernels, precision and throughput of a stage that ran any steps."""
    if not math.isfinite(result.samples_per_second):
        return
    implementation = describe_implementation(result.kernels, policy)
    _logger.info(
        f"Trained on {describe_devices()} by {implementation}: "
        f"{result.samples_per_second:,.0f} samples a second"
    )


def _report_entry(callback: Callback, step_offset: int, entry: dict[str, float]) -> None:
    callback(_offset_step(entry, step_offset))


def _offset_step(entry: dict[str, float], step_offset: int) -> dict[str, float]:
    return entry | {"step": step_offset + entry["step"]}
