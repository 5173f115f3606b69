import dataclasses

import numpy as np
import optax
import pytest
from toys import MeanTask, record_trained_rounds

from jaximpute.errors import OptionError
from jaximpute.training.loop import Plan, train
from jaximpute.training.optimizers import Optimizer
from jaximpute.training.task import Term

DATA = np.full(4, 3, np.float32)
PLAN = Plan(100, 4)
ANNEALED_ADAM = Optimizer("adam", 0.1, anneal_steps=100)


@dataclasses.dataclass(frozen=True)
class RidgeTask(MeanTask):
    """Adds an L2 penalty. With its default weight, the optimum is two thirds of the mean."""

    optimizer: object = ANNEALED_ADAM
    weights: tuple = (("penalty", 0.5),)

    @property
    def loss_weights(self):
        return dict(self.weights)

    def loss(self, params, batch, key):
        return super().loss(params, batch, key) | {"penalty": Term.of(params**2)}


@pytest.fixture(scope="module")
def result():
    return train(RidgeTask(), DATA, 2.0, PLAN)


def test_history_has_unweighted_terms(result):
    expected_entry = {"step": 100, "loss": 3, "error": 1, "penalty": 4, "validation": 0}
    assert result.history[-1] == pytest.approx(expected_entry, abs=0.2)
    expected_losses = result.terms["error"] + 0.5 * result.terms["penalty"]
    np.testing.assert_allclose(result.losses, expected_losses, rtol=1e-5)


def test_train_passes_each_history_entry_to_callback(result):
    entries = []
    train(RidgeTask(), DATA, 2.0, PLAN, callback=entries.append)
    assert entries == list(result.history)
    assert [entry["step"] for entry in entries] == list(range(10, 101, 10))


def test_train_restores_history_from_checkpoint(result, tmp_path):
    train(RidgeTask(), DATA, 2.0, PLAN, checkpoints=tmp_path)
    restored = train(RidgeTask(), DATA, 2.0, PLAN, checkpoints=tmp_path)
    assert np.isnan(restored.samples_per_second)
    assert restored.history == result.history


@pytest.mark.parametrize(
    "optimizer",
    [ANNEALED_ADAM, optax.sgd(optax.linear_schedule(0.1, 0, 100))],
    ids=["built-in", "optax"],
)
def test_restart_schedule_lets_finished_state_train_again(optimizer, result):
    state = result.state
    for scale in (2, 3):
        state = train(RidgeTask(optimizer=optimizer), scale * DATA, None, PLAN, state=state).state
        assert state.params == pytest.approx(2 * scale, abs=0.1)


@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.chain(optax.sgd(0.2), optax.contrib.reduce_on_plateau())],
    ids=["lbfgs", "plateau"],
)
def test_update_passes_loss_to_optimizer(optimizer):
    state = train(RidgeTask(optimizer=optimizer), DATA, None, Plan(20, 4)).state
    assert state.params == pytest.approx(2, abs=1e-3)


def test_compute_checkpoint_identity_compares_optax_transformations_by_program(tmp_path):
    def train_with_sgd(learning_rate):
        task = RidgeTask(optimizer=optax.sgd(learning_rate))
        return record_trained_rounds(task, DATA, None, Plan(2, 4), checkpoints=tmp_path)

    assert train_with_sgd(0.1) == [1, 2]
    assert train_with_sgd(0.1) == []
    assert train_with_sgd(0.2) == [1, 2]


def test_update_rejects_weight_of_unknown_term():
    message = r"Unknown loss term 'penalt'. Choose from: error, penalty"
    with pytest.raises(OptionError, match=message):
        train(RidgeTask(weights=(("penalt", 0.0),)), DATA, None, Plan(1, 4))
