import dataclasses
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaximpute
from jaximpute.models.cellnet import CellNet
from jaximpute.saving.serialization import encode_tree

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"


class CustomCellNet(CellNet):
    """A user's subclass of a built-in model."""

    label: str = "custom"


def encode_fitted_state(estimator):
    """Return the JSON text and the arrays of the estimator's fitted state."""
    arrays = {}
    text = json.dumps(encode_tree(estimator.fitted_, arrays))
    return text, arrays


def replace_model(imputer, model):
    # The network is a frozen dataclass, and is nested in other immutable records.
    object.__setattr__(imputer.fitted_.network, "model", model)


@pytest.mark.parametrize(
    "model_name", ["series/auto", "series/naomi", "sparse/pace", "sparse/vtp", "curves"]
)
def test_save_preserves_a_model_that_was_loaded_from_format_1(model_name, tmp_path):
    original = jaximpute.load(FORMAT_1 / model_name)

    original.save(tmp_path / "model")
    reloaded = jaximpute.load(tmp_path / "model")

    np.testing.assert_equal(encode_fitted_state(reloaded), encode_fitted_state(original))
    assert reloaded.get_params() == original.get_params()


@pytest.mark.slow
def test_load_restores_model_constants_that_differ_from_the_defaults(tmp_path):
    imputer = jaximpute.load(FORMAT_1 / "series" / "auto")
    table = pd.read_csv(FORMAT_1 / "hourly.csv")
    default_fills = imputer.transform(table)
    model = imputer.fitted_.network.model
    replace_model(imputer, model.clone(gain=2 * CellNet.gain, powers=(2.0, 0.5)))
    imputer.save(tmp_path / "model")

    fills = jaximpute.load(tmp_path / "model").transform(table)

    assert fills.equals(imputer.transform(table))
    assert not fills.equals(default_fills)


def test_load_restores_a_subclass_of_a_built_in_model(tmp_path):
    imputer = jaximpute.load(FORMAT_1 / "series" / "auto")
    model = imputer.fitted_.network.model
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    custom_model = CustomCellNet(**fields, label="edited")
    replace_model(imputer, custom_model)
    imputer.save(tmp_path / "model")

    loaded_model = jaximpute.load(tmp_path / "model").fitted_.network.model

    assert type(loaded_model) is CustomCellNet
    assert loaded_model == custom_model
