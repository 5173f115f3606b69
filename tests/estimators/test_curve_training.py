"""Modifying, monitoring and continuing the training of a `CurveImputer`."""

import copy
from pathlib import Path
from typing import NamedTuple

import optax
import pandas as pd
import pytest
from helpers import run_command
from pandas.testing import assert_frame_equal

import jaximpute
from jaximpute import CurveImputer
from jaximpute.curves import fitting
from jaximpute.curves.fitted_curves import FittedCurves
from jaximpute.errors import OptionError

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"
VISITS = pd.read_csv(FORMAT_1 / "visits.csv")


class FineTuning(NamedTuple):
    imputer: CurveImputer
    initial_state: FittedCurves
    callback_entries: list


@pytest.fixture(scope="module")
def fine_tuning():
    """Fine-tune a saved CNP by three steps that each move a parameter by at most 1e-3."""
    imputer = jaximpute.load(FORMAT_1 / "sparse" / "cnp")
    initial_state = imputer.fitted_
    callback_entries = []
    imputer.set_params(
        warm_start=True,
        steps=3,
        batch_size=None,
        hyperparameters={"optimizer": optax.sign_sgd(1e-3), "batch_size": 8},
        callback=callback_entries.append,
    )
    imputer.fit(VISITS.assign(value=VISITS.value + 0.1))
    return FineTuning(imputer, initial_state, callback_entries)


@pytest.fixture(scope="module")
def reloaded_imputer(fine_tuning, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("model")
    fine_tuning.imputer.save(model_directory)
    return jaximpute.load(model_directory)


def test_history_is_empty_for_a_model_of_format_1():
    assert jaximpute.load(FORMAT_1 / "sparse" / "cnp").history_.empty


@pytest.mark.slow
def test_warm_start_continues_from_the_fitted_parameters(fine_tuning):
    params = fine_tuning.imputer.fitted_.model.params
    initial_params = fine_tuning.initial_state.model.params

    assert 0.9e-3 < optax.tree.max(optax.tree.sub(params, initial_params)) < 3.1e-3


def test_warm_start_keeps_the_value_scale(fine_tuning):
    axes = fine_tuning.imputer.fitted_.axes

    assert axes.value_scale is fine_tuning.initial_state.axes.value_scale


def test_callback_receives_each_row_of_the_history(fine_tuning):
    history = fine_tuning.imputer.history_

    assert list(history) == ["step", "loss", "likelihood", "validation"]
    assert_frame_equal(history, pd.DataFrame(fine_tuning.callback_entries))


def test_load_restores_a_fine_tuned_model(fine_tuning, reloaded_imputer):
    assert_frame_equal(reloaded_imputer.history_, fine_tuning.imputer.history_)
    assert_frame_equal(reloaded_imputer.predict(VISITS), fine_tuning.imputer.predict(VISITS))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "optax transformation"),
        ({"hyperparameters": {"width": 5}}, "shapes"),
        ({"method": "gain"}, "from 'cnp' to 'gain'"),
    ],
    ids=["unsaved-optimizer", "other-shapes", "other-method"],
)
def test_warm_start_rejects_incompatible_options(reloaded_imputer, params, message):
    imputer = copy.copy(reloaded_imputer).set_params(**params)

    with pytest.raises(OptionError, match=message):
        imputer.fit(VISITS)


@pytest.mark.slow
def test_fit_keeps_the_history_of_a_network_that_its_prior_beats(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_is_significantly_better", lambda *_: False)

    run_command(
        *("curves", str(FORMAT_1 / "visits.csv"), "-o", str(tmp_path / "out.csv")),
        *("--save-model", str(tmp_path / "model")),
        *("--set", "steps=2", "depth=1", "smooth=false", "weight_decay=9"),
    )

    imputer = jaximpute.load(tmp_path / "model")
    assert imputer.hyperparameters == {"steps": 2, "depth": 1, "smooth": False, "weight_decay": 9}
    assert list(imputer.history_) == ["step", "loss", "coarse", "spread", "validation"]
    assert imputer.fitted_.network.model.depth == 1
    assert "Gaussian prediction" in imputer.report_.note.item()
