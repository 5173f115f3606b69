"""`Imputer`'s labels, hyperparameters, warm start, training history and attention."""

import pickle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from toys import make_sine_panel

import jaximpute
from jaximpute import Imputer
from jaximpute.errors import DataError, DataWarning, OptionError
from jaximpute.series import holdout_evaluation
from jaximpute.series.fitted_series import FittedSeries
from jaximpute.training.optimizers import Optimizer

FORMAT_1_DIRECTORY = Path(__file__).parent.parent / "fixtures" / "format-1"
CLASSIFIER_PATH = FORMAT_1_DIRECTORY / "series" / "st-impute-classes"
SUBJECTS = pd.read_csv(FORMAT_1_DIRECTORY / "subjects.csv")
HYPERPARAMETERS = {
    "optimizer": Optimizer("adam", 1e-3),
    "anneal": False,
    "lam": -1.0,
    "label_weight": 3.0,
}


class FineTuningRun(NamedTuple):
    """A classifier after one step of fine-tuning, its earlier state, and its callback's input."""

    imputer: Imputer
    initial_state: FittedSeries
    callback_entries: list[dict[str, float]]


@pytest.fixture
def classifier():
    return jaximpute.load(CLASSIFIER_PATH)


@pytest.fixture(scope="module")
def fine_tuning_run():
    """Fine-tune on a table with reversed rows and columns, and with only one label."""
    imputer = jaximpute.load(CLASSIFIER_PATH)
    run = FineTuningRun(imputer, imputer.fitted_, callback_entries=[])
    labels = imputer.predict(SUBJECTS).iloc[:1]
    imputer.set_params(
        warm_start=True,
        steps=1,
        hyperparameters=HYPERPARAMETERS,
        callback=run.callback_entries.append,
    )
    imputer.fit(SUBJECTS.iloc[::-1, ::-1], labels)
    return run


@pytest.mark.slow
def test_warm_start_continues_from_the_fitted_weights(fine_tuning_run):
    initial_params = fine_tuning_run.initial_state.network.params
    final_params = fine_tuning_run.imputer.fitted_.network.params
    # Adam's first step changes each weight by the learning rate.
    max_update = optax.tree.max(optax.tree.sub(final_params, initial_params))
    assert max_update == pytest.approx(1e-3, rel=0.01)


@pytest.mark.slow
def test_warm_start_keeps_the_fitted_preprocessing(fine_tuning_run):
    imputer, initial_state, _ = fine_tuning_run
    assert imputer.fitted_.scaling is initial_state.scaling
    assert imputer.fitted_.label_encoder is initial_state.label_encoder
    assert imputer.fitted_.columns == initial_state.columns
    assert tuple(imputer.feature_names_in_) == initial_state.columns


@pytest.mark.slow
def test_warm_start_applies_new_hyperparameters(fine_tuning_run):
    assert fine_tuning_run.imputer.fitted_.network.model.lam == -1
    (entry,) = fine_tuning_run.callback_entries
    expected_loss = entry["imputation"] + 2 * entry["reconstruction"] + 3 * entry["label"]
    assert entry["loss"] == pytest.approx(expected_loss)


@pytest.mark.slow
def test_serialisation_preserves_history_and_hyperparameters(fine_tuning_run, tmp_path):
    imputer, _, callback_entries = fine_tuning_run
    imputer.save(tmp_path / "model")
    for restored in (jaximpute.load(tmp_path / "model"), pickle.loads(pickle.dumps(imputer))):
        assert_frame_equal(restored.history_, pd.DataFrame(callback_entries))
        assert restored.hyperparameters == HYPERPARAMETERS


def test_warm_start_rejects_a_new_class(classifier):
    labels = dict.fromkeys(SUBJECTS.id, "other")
    with pytest.raises(DataError, match="'other' is not among the fitted classes"):
        classifier.set_params(warm_start=True).fit(SUBJECTS, labels)


def test_warm_start_rejects_new_parameter_shapes(classifier):
    labels = dict.fromkeys(SUBJECTS.id, classifier.classes_[0])
    classifier.set_params(warm_start=True, hyperparameters={"window": 3})
    with pytest.raises(OptionError, match="change their shapes"):
        classifier.fit(SUBJECTS, labels)


def test_warm_start_rejects_another_task(classifier):
    with pytest.raises(OptionError, match="cannot change the task from 'classification' to None"):
        classifier.set_params(warm_start=True, task=None).fit(SUBJECTS)


def test_warm_start_warns_without_a_fitted_network():
    imputer = Imputer(warm_start=True).fit(np.arange(5.0))
    with pytest.warns(DataWarning, match="no network to fine-tune"):
        imputer.fit(np.arange(5.0))


def test_attention_lists_subjects_in_order_of_appearance(classifier):
    first_id, second_id = SUBJECTS.id.unique()[:2]
    first_subject = SUBJECTS[SUBJECTS.id == first_id]
    second_subject = SUBJECTS[SUBJECTS.id == second_id]

    weights = classifier.attention(pd.concat([second_subject, first_subject]))

    np.testing.assert_allclose(weights[1:], classifier.attention(first_subject), atol=1e-6)
    assert not np.allclose(weights[0], weights[1])


def test_attention_distributes_each_query_over_the_other_steps(classifier):
    weights = classifier.attention(SUBJECTS[SUBJECTS.id.isin(SUBJECTS.id.unique()[:2])])

    model = classifier.fitted_.network.model
    window = classifier.fitted_.network.window
    assert weights.shape == (2, model.depth, model.heads, window, window)
    np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)
    assert not weights.diagonal(axis1=3, axis2=4).any()


def test_attention_rejects_a_classical_method():
    imputer = Imputer("linear").fit(np.arange(5.0))
    with pytest.raises(OptionError, match="attention needs a network"):
        imputer.attention(np.arange(5.0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hyperparameters": {"lam": 0}}, "Unknown hyperparameter 'lam'. Choose from: .*gain"),
        (
            {"method": "linear", "hyperparameters": {"depth": 1}},
            "hyperparameters would have no effect",
        ),
        (
            {"method": "gaussian", "warm_start": True, "callback": print},
            "warm_start, callback would have no effect",
        ),
        ({"steps": 5, "hyperparameters": {"steps": 6}}, "steps is given twice"),
        ({"hyperparameters": "depth=1"}, "must be a dict"),
        ({"callback": "print"}, "must be a function"),
    ],
)
def test_fit_rejects_invalid_options_before_evaluating_a_method(options, message, monkeypatch):
    monkeypatch.delattr(holdout_evaluation, "evaluate_simple_method")
    with pytest.raises(OptionError, match=message):
        Imputer(**options).fit(np.arange(50.0))


def test_fit_rejects_the_wrong_number_of_labels():
    data = np.random.default_rng(0).normal(size=(60, 12, 3))
    with pytest.raises(DataError, match="2 labels, but the data has 60"):
        Imputer(task="regression").fit(data, [1, 2])


def test_predict_rejects_a_model_without_a_task():
    imputer = Imputer("linear").fit(np.arange(5.0), [1, 2])
    with pytest.raises(OptionError, match="predict needs"):
        imputer.predict(np.arange(5.0))


@pytest.mark.slow
@pytest.mark.usefixtures("small_networks")
def test_predict_classifies_unlabelled_subjects():
    panel = make_sine_panel(60, 12)
    table = pd.DataFrame(10 + panel.values, columns=["a", "b", "c"])
    table = table.assign(id=panel.subject_of_row, t=panel.times)
    labels = pd.Series(np.array(["slow", "fast"])[panel.labels.astype(int)])
    imputer = Imputer(time="t", id="id", task="classification", steps=300, batch_size=8)

    # Only odd ids have a label, and they are in reverse order.
    predictions = imputer.fit(table, labels.iloc[::-2]).predict(table)

    assert (predictions == labels).iloc[::2].mean() > 0.85
    assert imputer.classes_.tolist() == ["fast", "slow"]
    np.testing.assert_allclose(imputer.predict_proba(table).sum(axis=1), 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("small_networks")
def test_predict_regresses_in_the_units_of_the_labels():
    data = np.random.default_rng(0).normal(size=(200, 6, 1))
    targets = 500 + 20 * data.sum(axis=(1, 2))
    labels = targets.copy()
    labels[1::2] = np.nan
    imputer = Imputer("st-impute", task="regression", steps=600, batch_size=8, patience=None)

    predictions = imputer.fit(data, labels).predict(data)

    assert np.abs(predictions - targets).mean() < 0.5 * targets.std()
