import types

import numpy as np
import pytest

from jaximpute.classical.simple import Mean
from jaximpute.experiments import imputation, series_methods, variations


@pytest.fixture
def training_calls(monkeypatch):
    """Record what each series network would be trained with, and use mean imputation instead."""
    calls = []

    def record_call(model, recipe, panel, validation, *, seeds, progress, checkpoints):
        unlabelled_count = np.isnan(panel.labels).sum()
        calls.append(
            types.SimpleNamespace(
                method=progress,
                model=model,
                loss_weights=recipe.loss_weights,
                unlabelled_count=unlabelled_count,
            )
        )
        return [Mean.fit(panel)] * len(seeds)

    monkeypatch.setattr(series_methods, "fit_networks", record_call)
    for module in (imputation, variations):
        monkeypatch.setattr(module, "plot_lines", lambda *arguments: None)
    return calls
