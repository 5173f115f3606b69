"""The training loop: rounds of steps, with validation, early stopping and checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from rich.console import Console
from rich.progress import Progress

from jaximpute.errors import OptionError
from jaximpute.registry import Callback, History
from jaximpute.training.feeds import create_feed
from jaximpute.training.mesh import copy_to_host, data_mesh, find_largest_divisor, use_host_cpu
from jaximpute.training.snapshot import Snapshot, create_history_entry
from jaximpute.training.step_runner import StepRunner
from jaximpute.training.task import GradientTask, PyTree, Task

_MAX_STEPS_PER_DISPATCH = 50


@dataclasses.dataclass(frozen=True)
class Plan:
    """The length of a training run and its validation schedule.

    Attributes:
      steps: The number of updates.
      batch_size: The number of examples in each update, over all devices.
      rounds: The approximate number of times to validate and to save a checkpoint.
      patience: Stop after this many rounds without a lower validation score. None disables early
        stopping. The best state is returned in either case.

    Raises:
      OptionError: If a field is not a positive integer.

    Example:
      >>> Plan(steps=200, batch_size=32, rounds=4).round_ends
      [50, 100, 150, 200]
    """

    steps: int
    batch_size: int
    rounds: int = 10
    patience: int | None = None

    def __post_init__(self) -> None:
        _check_positive_integer("steps", self.steps)
        _check_positive_integer("batch_size", self.batch_size)
        _check_positive_integer("rounds", self.rounds)
        if self.patience is not None:
            _check_positive_integer("patience", self.patience)

    @property
    def steps_per_dispatch(self) -> int:
        """The number of steps per device call. It divides `steps`, so one program runs them all."""
        steps_per_round = math.ceil(self.steps / self.rounds)
        return find_largest_divisor(self.steps, min(_MAX_STEPS_PER_DISPATCH, steps_per_round))

    @property
    def round_ends(self) -> list[int]:
        """The steps after which the run is validated and saved."""
        dispatches_per_round = math.ceil(self.steps / self.rounds / self.steps_per_dispatch)
        stride = self.steps_per_dispatch * dispatches_per_round
        return [*range(stride, self.steps, stride), self.steps]


class Result(NamedTuple):
    """The best state of a training run, and the log of each round.

    Attributes:
      state: The task's state with the lowest validation score, as NumPy arrays. Without
        validation it is the last state.
      steps: The step at which each round ended.
      losses: Each round's mean training loss.
      scores: Each round's validation score, or NaN without validation.
      stopped_early: Whether early stopping ended the run before its last round.
      samples_per_second: The throughput of all models in the run, excluding compilation and
        validation. It is NaN if a checkpoint left no step to run.
      kernels: The names of the GPU kernels in the training step. It is empty for plain XLA.
      terms: Each round's unweighted mean of each loss term. Only a `GradientTask` has terms.
    """

    state: PyTree
    steps: Int[np.ndarray, "rounds"]
    losses: Float[np.ndarray, "rounds"]
    scores: Float[np.ndarray, "rounds"]
    stopped_early: bool
    samples_per_second: float
    kernels: tuple[str, ...]
    terms: dict[str, Float[np.ndarray, "rounds"]]

    @property
    def history(self) -> History:
        """A dict for each round, with the keys `step`, `loss`, each term and `validation`."""
        entries = []
        for index, step in enumerate(self.steps):
            terms = {name: means[index] for name, means in self.terms.items()}
            entry = create_history_entry(step, self.losses[index], terms, self.scores[index])
            entries.append(entry)
        return tuple(entries)


def train(
    task: Task,
    data: PyTree,
    validation: Any,
    plan: Plan,
    *,
    seed: int = 0,
    state: PyTree = None,
    **options: Any,
) -> Result:
    """Train one model.

    Args:
      task: The initialisation, sampling, update and evaluation functions.
      data: Host arrays for `task.sample`, an iterator of batches, or a `Panel`. See `train_many`.
      validation: The second argument of `task.evaluate`, or None to skip validation.
      plan: The number of steps, the batch size and the validation schedule.
      seed: The seed of the initial state and the batches.
      state: The initial state, instead of the result of `task.init`. See `states` in `train_many`.
      **options: Other keyword arguments of `train_many`.

    Returns:
      The best state, and the log of each round.

    Example:
      A counter, whose validation score is its distance from 4:

      >>> class Counter(NamedTuple):
      ...     def init(self, key, data): return data
      ...     def sample(self, key, data): return data
      ...     def update(self, state, batch, key, axis_name=None): return state + 1, state
      ...     def evaluate(self, state, validation): return abs(state - validation)
      >>> plan = Plan(steps=10, batch_size=1, rounds=5, patience=1)
      >>> result = train(Counter(), np.float32(0), 4, plan)
      >>> float(result.state), result.scores.tolist(), result.stopped_early
      (4.0, [2.0, 0.0, 2.0], True)
    """
    states = None if state is None else [state]
    return train_many(task, data, validation, plan, seeds=[seed], states=states, **options)[0]


def train_many(
    task: Task,
    data: PyTree,
    validation: Any,
    plan: Plan,
    *,
    seeds: Sequence[int],
    states: Sequence[PyTree] | None = None,
    checkpoints: str | Path | None = None,
    progress: str | None = None,
    on_round: Callable[[int, list[PyTree]], None] | None = None,
    callback: Callback | None = None,
) -> list[Result]:
    """Train one model per seed in one compiled program, with the same results as separate runs.

    Args:
      task: The initialisation, sampling, update and evaluation functions.
      data: A pytree of host arrays for `task.sample`, which is copied to every device. Or an
        iterator with one batch for each step: a pytree of arrays with a leading axis of
        `plan.batch_size`. Or, for a series model's task, a `Panel` to read windows from. The last
        two are streamed from the host, and `task.init` and `task.sample` get one example as their
        `data`.
      validation: The second argument of `task.evaluate`, or None to skip validation. For
        `checkpoints`, its leaves must be arrays or have a `repr` that identifies their value.
      plan: The number of steps, the batch size and the validation schedule. Early stopping applies
        to each model separately.
      seeds: One seed for each model, for its initial state and its batches.
      states: The initial state of each model, instead of the result of `task.init`: for example an
        earlier stage's results, or states with other `Settings`. A `GradientTask` restarts its
        schedule, and uses the settings in each state.
      checkpoints: A directory in which the run is saved after each round. A run with the same
        arguments resumes from it.
      progress: The label of a progress bar, which is displayed in terminals and notebooks.
      on_round: Called after each round with the step and the current states.
      callback: Called with each round's entry of `Result.history`. With several seeds, the entry
        also has the key `seed`.

    Returns:
      For each seed, the best state and the log of each round.

    Raises:
      OptionError: If a loss weight names no term, `states` and `seeds` differ in length, or a batch
        has unexpected shapes.
      TrainingError: If a loss, a state or a score is not finite, the checkpoints cannot be used, or
        the iterator ends too early.

    Example:
      >>> class Doubler(NamedTuple):
      ...     def sample(self, key, data): return data
      ...     def update(self, state, batch, key, axis_name=None): return 2 * state, state
      >>> plan = Plan(steps=3, batch_size=1)
      >>> states = [np.float32(1), np.float32(5)]
      >>> results = train_many(Doubler(), np.zeros(1), None, plan, seeds=[0, 1], states=states)
      >>> [float(result.state) for result in results]
      [8.0, 40.0]
    """
    mesh = data_mesh(plan.batch_size)
    key_data = np.array([[1, seed % 2**32] for seed in seeds], np.uint32)
    round_edges = [0, *plan.round_ends]
    with contextlib.ExitStack() as stack:
        # The loop shards its arrays over `mesh`, which would conflict with a mesh of the caller's.
        stack.enter_context(jax.set_mesh(None))
        feed = create_feed(task, data, key_data, plan.batch_size, mesh, plan.steps_per_dispatch)
        initial_states = _prepare_states(task, feed.task_data, seeds, states)
        runner = StepRunner(task, feed, initial_states, key_data, plan.batch_size, mesh)
        snapshot = Snapshot.from_states(initial_states, runner.term_names, len(plan.round_ends))

        manager = None
        stream_state = None
        if checkpoints is not None:
            # Orbax is slow to import.
            from jaximpute.training.checkpoints import CheckpointManager

            # A checkpoint stores raw bytes, so the snapshot's shapes are part of its identity.
            shapes = str(jax.tree.map(np.shape, snapshot))
            task_identity = _get_task_identity(task, initial_states[0])
            identity = (task_identity, shapes, plan, list(seeds), feed.identity, validation, states)
            manager = CheckpointManager(checkpoints, identity, mesh)
            stack.callback(manager.close)
            snapshot = manager.restore(snapshot)
            runner.set_states(snapshot.states)
            if feed.is_streamed and snapshot.round_count > 0:
                stream_state = manager.restore_stream_state()

        remaining_steps = range(round_edges[snapshot.round_count], plan.steps)
        chunks = stack.enter_context(feed.open_chunks(remaining_steps, stream_state))
        report_progress = stack.enter_context(_show_progress_bar(progress, plan.steps))
        for round_index in range(snapshot.round_count, len(plan.round_ends)):
            active_models = snapshot.find_active_models(plan.patience)
            if not active_models:
                break
            steps = range(round_edges[round_index], round_edges[round_index + 1])
            losses, stream_state = runner.run_steps(steps, chunks, report_progress)
            snapshot = snapshot.add_round(runner.get_states(), losses, active_models)
            for model_index in active_models:
                snapshot.validate_model(model_index, task, validation, steps.stop)
            if manager is not None:
                manager.save(steps.stop, snapshot, stream_state)
            if on_round is not None:
                on_round(steps.stop, snapshot.states)
            if callback is not None:
                _report_round(callback, snapshot, active_models, seeds, steps.stop)
    return _collect_results(snapshot, plan, runner)


def create_initial_state(task: Task, data: PyTree, seed: int) -> PyTree:
    """Return the result of `task.init` for `seed`, as NumPy arrays."""
    with use_host_cpu():
        return copy_to_host(_run_init(task, np.uint32(seed % 2**32), jax.device_get(data)))


@functools.partial(
    jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0}
)
def _run_init(task: Task, seed: np.uint32, data: PyTree) -> PyTree:
    """Run `task.init`. The compiler options and the generator minimise its compilation time."""
    return task.init(jax.random.key(seed, impl="unsafe_rbg"), data)


def _prepare_states(
    task: Task, data: PyTree, seeds: Sequence[int], states: Sequence[PyTree] | None
) -> list[PyTree]:
    """Return each model's state before the first step, on the host."""
    if states is None:
        return [create_initial_state(task, data, seed) for seed in seeds]
    if len(states) != len(seeds):
        raise OptionError(
            f"states must have one state for each seed, not {len(states)} for {len(seeds)} seeds."
        )
    host_states = copy_to_host(list(states))
    if not isinstance(task, GradientTask):
        return host_states
    restart_schedule = jax.jit(task.restart_schedule)
    with use_host_cpu():
        return [copy_to_host(restart_schedule(state)) for state in host_states]


def _get_task_identity(task: Task, initial_state: PyTree) -> PyTree:
    """Return the task's contribution to the checkpoints' fingerprint."""
    if isinstance(task, GradientTask):
        return task.compute_checkpoint_identity(initial_state)
    return repr(task)


def _report_round(
    callback: Callback,
    snapshot: Snapshot,
    model_indices: list[int],
    seeds: Sequence[int],
    step: int,
) -> None:
    """Pass the latest history entry of each of `model_indices` to `callback`."""
    for model_index in model_indices:
        entry = snapshot.get_latest_entry(model_index, step)
        if len(seeds) > 1:
            entry = {"seed": seeds[model_index], **entry}
        callback(entry)


def _collect_results(snapshot: Snapshot, plan: Plan, runner: StepRunner) -> list[Result]:
    """Return each model's result, with the logs of the rounds that it ran."""
    kernel_names = runner.kernel_names
    results = []
    for model_index, is_completed in enumerate(np.isfinite(snapshot.losses)):
        index = (model_index, is_completed)
        result = Result(
            state=snapshot.best_states[model_index],
            steps=np.array(plan.round_ends)[is_completed],
            losses=snapshot.losses[index],
            scores=snapshot.scores[index],
            stopped_early=not is_completed.all(),
            samples_per_second=runner.samples_per_second,
            kernels=kernel_names,
            terms={name: means[index] for name, means in snapshot.terms.items()},
        )
        results.append(result)
    return results


@contextlib.contextmanager
def _show_progress_bar(label: str | None, step_count: int) -> Iterator[Callable[[int], None]]:
    """Display a progress bar if `label` is set, and provide a function that sets its position."""
    console = Console(stderr=True)
    is_interactive = console.is_terminal or console.is_jupyter
    is_visible = label is not None and is_interactive and jax.process_index() == 0
    with Progress(console=console, transient=True, disable=not is_visible) as progress_bar:
        task_id = progress_bar.add_task(label or "", total=step_count)
        yield lambda step: progress_bar.update(task_id, completed=step)


def _check_positive_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value <= 0:
        raise OptionError(f"{name} must be a positive integer, not {value!r}.")
