"""The host-side state of a training run: its models, their logs, and early stopping."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaximpute.errors import TrainingError
from jaximpute.training.task import Losses, PyTree, Task


class Snapshot(NamedTuple):
    """The state from which a run can resume. The logs are NaN for rounds that a model has not run.

    Attributes:
      states: The current state of each model.
      best_states: The state with the lowest validation score, or the latest without validation.
      losses: The mean training loss of each round.
      terms: The unweighted mean of each loss term in each round.
      scores: The validation score of each round.
      round_count: The number of completed rounds.
    """

    states: list[PyTree]
    best_states: list[PyTree]
    losses: Float[np.ndarray, "models rounds"]
    terms: dict[str, Float[np.ndarray, "models rounds"]]
    scores: Float[np.ndarray, "models rounds"]
    round_count: Int[np.ndarray, ""]

    @classmethod
    def from_states(
        cls, states: list[PyTree], term_names: Iterable[str], max_round_count: int
    ) -> Snapshot:
        """Return the snapshot before the first round."""
        empty_log = np.full((len(states), max_round_count), np.nan, np.float32)
        return cls(
            states=states,
            best_states=list(states),
            losses=empty_log.copy(),
            terms={name: empty_log.copy() for name in term_names},
            scores=empty_log.copy(),
            round_count=np.array(0, np.int32),
        )

    def find_active_models(self, patience: int | None) -> list[int]:
        """Return the indices of the models that early stopping has not stopped."""
        return [
            model_index
            for model_index, scores in enumerate(self.scores)
            if not _is_patience_exhausted(scores[: self.round_count], patience)
        ]

    def add_round(
        self, states: list[PyTree], dispatch_losses: list[Losses], model_indices: list[int]
    ) -> Snapshot:
        """Return the snapshot after one more round. The logs are updated in place.

        Args:
          states: The state of each model after the round.
          dispatch_losses: The mean losses of each dispatch in the round, for all models.
          model_indices: The models whose losses are logged.
        """

        def average_dispatches(*losses: np.ndarray) -> np.ndarray:
            return np.mean(losses, axis=0).reshape(-1)[model_indices]

        round_index = int(self.round_count)
        mean_losses = jax.tree.map(average_dispatches, *dispatch_losses)
        self.losses[model_indices, round_index] = mean_losses.total
        for name, mean in mean_losses.terms.items():
            self.terms[name][model_indices, round_index] = mean
        return self._replace(states=states, round_count=np.array(round_index + 1, np.int32))

    def validate_model(self, model_index: int, task: Task, validation: Any, step: int) -> None:
        """Log a model's score for the latest round, and update its best state, in place.

        Raises:
          TrainingError: If its loss, state or validation score is not finite.
        """
        round_index = self.round_count - 1
        state = self.states[model_index]
        _check_finite("loss", self.losses[model_index, round_index], step)
        _check_finite("state", state, step)
        if validation is None:
            self.best_states[model_index] = state
            return
        scores = self.scores[model_index]
        scores[round_index] = task.evaluate(state, validation)
        _check_finite("validation score", scores[round_index], step)
        if np.nanargmin(scores) == round_index:
            self.best_states[model_index] = state

    def get_latest_entry(self, model_index: int, step: int) -> dict[str, float]:
        """Return a model's history entry for the latest round, which ended at `step`."""
        index = (model_index, self.round_count - 1)
        terms = {name: means[index] for name, means in self.terms.items()}
        return create_history_entry(step, self.losses[index], terms, self.scores[index])


def create_history_entry(
    step: int, loss: float, terms: Mapping[str, float], score: float
) -> dict[str, float]:
    """Return one entry of `Result.history`, with Python numbers as its values."""
    return {
        "step": int(step),
        "loss": float(loss),
        **{name: float(mean) for name, mean in terms.items()},
        "validation": float(score),
    }


def _is_patience_exhausted(scores: Float[np.ndarray, "rounds"], patience: int | None) -> bool:
    """Return whether at least `patience` rounds have passed since the lowest of `scores`."""
    if patience is None or np.isnan(scores).all():
        return False
    rounds_since_best = len(scores) - 1 - np.nanargmin(scores)
    return bool(rounds_since_best >= patience)


def _check_finite(name: str, tree: PyTree, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise TrainingError(
            f"Non-finite {name} at step {step}. Lower `learning_rate`, or check the input for "
            "outliers. Any earlier checkpoint is kept."
        )
