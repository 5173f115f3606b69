import numpy as np
import pytest
from toys import NORMAL_SAMPLES, MeanTask, MinimaxTask

from jaximpute.errors import OptionError, TrainingError
from jaximpute.training.loop import Plan, create_initial_state, train, train_many

SLOW_TASK = MeanTask(learning_rate=0.02)
EARLY_STOPPING_PLAN = Plan(200, 8, patience=2)


def test_train_runs_task_with_two_optimizers():
    result = train(MinimaxTask(), NORMAL_SAMPLES, None, Plan(400, 32))
    assert result.state["estimate"] == pytest.approx(NORMAL_SAMPLES.mean(), abs=0.2)


def test_train_runs_exact_step_count():
    adam_state, *_ = train(MeanTask(), NORMAL_SAMPLES, None, Plan(53, 8)).state.moments
    assert adam_state.count == 53


@pytest.fixture(scope="module")
def early_stopped_result():
    """Train towards 3 with the validation optimum at 1, which the estimate passes on its way."""
    return train(SLOW_TASK, NORMAL_SAMPLES, 1.0, EARLY_STOPPING_PLAN)


def test_train_stops_when_patience_is_exhausted(early_stopped_result):
    scores = early_stopped_result.scores
    assert early_stopped_result.stopped_early
    assert len(scores) == scores.argmin() + 1 + EARLY_STOPPING_PLAN.patience


def test_train_returns_best_state_after_early_stopping(early_stopped_result):
    score = SLOW_TASK.evaluate(early_stopped_result.state, 1.0)
    assert score == pytest.approx(early_stopped_result.scores.min())


def test_train_returns_best_state_without_early_stopping(early_stopped_result):
    result = train(SLOW_TASK, NORMAL_SAMPLES, 1.0, Plan(200, 8))
    assert result.steps[-1] == 200
    assert result.state.params == early_stopped_result.state.params


def test_train_many_matches_separate_runs():
    tasks = [MeanTask(learning_rate=0.01), MeanTask(learning_rate=0.05)]
    states = [create_initial_state(task, NORMAL_SAMPLES, seed) for seed, task in enumerate(tasks)]
    results = train_many(
        MeanTask(), NORMAL_SAMPLES, 1.0, EARLY_STOPPING_PLAN, seeds=[0, 1], states=states
    )
    for seed, task in enumerate(tasks):
        expected = train(task, NORMAL_SAMPLES, 1.0, EARLY_STOPPING_PLAN, seed=seed)
        np.testing.assert_allclose(results[seed].scores, expected.scores, atol=1e-5)
        assert results[seed].state.params == pytest.approx(expected.state.params, abs=1e-5)


def test_train_keeps_last_checkpoint_on_non_finite_loss(tmp_path):
    task = MeanTask(learning_rate=0.02, nan_threshold=0.9)
    with pytest.raises(TrainingError, match="Non-finite loss at step 60"):
        train(task, NORMAL_SAMPLES, None, Plan(200, 8), checkpoints=tmp_path)
    assert [path.name for path in tmp_path.glob("fit-*/*")] == ["40"]


def test_train_rejects_non_finite_validation_score():
    with pytest.raises(TrainingError, match="Non-finite validation score at step 20"):
        train(SLOW_TASK, NORMAL_SAMPLES, np.nan, Plan(200, 8))


@pytest.mark.parametrize("steps", [0, -1, 2.5, True])
def test_plan_rejects_invalid_steps(steps):
    with pytest.raises(OptionError, match=f"steps must be a positive integer, not {steps}"):
        Plan(steps, 8)
