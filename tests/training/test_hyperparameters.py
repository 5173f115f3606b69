import dataclasses

import numpy as np
import optax
import pytest
from toys import SERIES_RECIPE, make_series_task, make_sine_panel

from jaximpute.errors import OptionError
from jaximpute.network import build_series_design
from jaximpute.training.hiding import GapMix
from jaximpute.training.optimizers import Optimizer

MODEL = make_series_task().model
DESIGN = build_series_design(MODEL, SERIES_RECIPE, make_sine_panel())


def test_apply_hyperparameters_sets_model_recipe_and_nested_fields():
    design = DESIGN.apply_hyperparameters(
        {
            "depth": np.int64(2),
            "lam": -1,
            "window": 6,
            "optimizer": "muon",
            "clip": 2,
            "rates": [0.1, 0.2],
            "label_weight": 0,
            "loss_weights": {"reconstruction": 3},
        }
    )
    assert design.model == MODEL.clone(depth=2, lam=-1.0)
    assert design.recipe == dataclasses.replace(
        SERIES_RECIPE,
        window=6,
        optimizer=Optimizer("muon", 1e-2, clip=2.0),
        gaps=GapMix(rates=(0.1, 0.2)),
        loss_weights=(("reconstruction", 3.0), ("label", 0.0)),
    )


@pytest.mark.parametrize(
    ("hyperparameters", "message"),
    [
        (
            {"dept": 2},
            "Unknown hyperparameter 'dept'. Choose from: "
            ".*depth.*learning_rate.*rates.*label_weight",
        ),
        ({"loss_weights": {"labels": 0}}, "Choose from: imputation, label, reconstruction"),
        ({"optimizer": "adamw"}, "Unknown optimizer 'adamw'"),
        ({"optimizer": optax.lion}, "Unknown optimizer <function"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.1}, "learning_rate would have no effect"),
        ({"depth": 2.5}, "depth must be an integer, not 2.5"),
        ({"sparse": "no"}, "sparse must be True or False"),
        ({"clip": np.nan}, "clip must be a finite number or None"),
        ({"rates": 0.5}, "rates must be a list of 2 values"),
        ({"dropout_rate": 1}, r"dropout_rate must be in \[0, 1\), not 1"),
        ({"dtype": "half"}, "Choose from: None, float32"),
        ({"heads": 3}, "STImpute cannot be built with heads=3"),
    ],
)
def test_apply_hyperparameters_rejects_invalid_entry(hyperparameters, message):
    with pytest.raises(OptionError, match=message):
        DESIGN.apply_hyperparameters(hyperparameters)
