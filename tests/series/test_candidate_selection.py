"""The concurrent evaluation of the classical candidates and the network."""

import threading

import numpy as np
import pytest
from toys import make_sine_panel

from jaximpute.registry import FitOptions
from jaximpute.series import holdout_evaluation
from jaximpute.series.ensemble_fitting import fit_ensemble

PANEL = make_sine_panel(subjects=1, length=200, variables=2)
LIMITS = np.array([[-np.inf, -np.inf], [np.inf, np.inf]])
TIMEOUT_SECONDS = 60


def fit_with_network():
    return fit_ensemble(PANEL, LIMITS, np.arange(2), FitOptions(method="auto", steps=1))


def fit_in_order(is_network_first):
    """Fit with `mean` in place of the network, and force the order of the two threads."""
    evaluate_gaussian = holdout_evaluation.evaluate_gaussian
    first_finished = threading.Event()

    def evaluate_network_in_order(trainer, panel, holdout, pooling):
        if not is_network_first:
            assert first_finished.wait(TIMEOUT_SECONDS)
        evaluation = holdout_evaluation.evaluate_simple_method("mean", holdout)
        first_finished.set()
        return evaluation

    def evaluate_gaussian_in_order(*args, **kwargs):
        if is_network_first:
            assert first_finished.wait(TIMEOUT_SECONDS)
        evaluation = evaluate_gaussian(*args, **kwargs)
        first_finished.set()
        return evaluation

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(holdout_evaluation, "evaluate_network", evaluate_network_in_order)
        patch.setattr(holdout_evaluation, "evaluate_gaussian", evaluate_gaussian_in_order)
        return fit_with_network()


def test_fit_ensemble_is_independent_of_thread_order():
    ensemble, fills = fit_in_order(is_network_first=True)
    other_ensemble, other_fills = fit_in_order(is_network_first=False)
    np.testing.assert_array_equal(ensemble.weights, other_ensemble.weights)
    np.testing.assert_array_equal(fills.ensemble_fill, other_fills.ensemble_fill)
    np.testing.assert_array_equal(fills.baseline_fill, other_fills.baseline_fill)


def test_fit_ensemble_propagates_error_from_background_thread(monkeypatch):
    def raise_error(holdout):
        raise np.linalg.LinAlgError("Singular matrix")

    monkeypatch.setattr(holdout_evaluation, "evaluate_network", lambda *args: None)
    monkeypatch.setattr(holdout_evaluation, "evaluate_gaussian", raise_error)
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        fit_with_network()
