import dataclasses
from pathlib import Path

import numpy as np
import pytest

import jaximpute
from jaximpute.errors import SavedModelError

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"


def drop_ensemble_variable(fitted):
    ensemble = dataclasses.replace(fitted.ensemble, weights=fitted.ensemble.weights[1:])
    return fitted._replace(ensemble=ensemble)


def shrink_network_layer(fitted):
    fitted.ensemble.network.params["layers"]["expand"]["kernel"] = np.zeros((1, 32, 7), np.float32)
    return fitted


def delete_output_layer(fitted):
    del fitted.model.params["output"]
    return fitted


def drop_factor_row(fitted):
    return fitted._replace(model=fitted.model._replace(factor=fitted.model.factor[1:]))


@pytest.mark.parametrize(
    ("model_name", "corrupt", "message"),
    [
        (
            "series/auto",
            drop_ensemble_variable,
            r"fitted\.ensemble\.weights does not fit.*shape \(2, 3, 4\)",
        ),
        (
            "series/auto",
            shrink_network_layer,
            r"layers\.expand\.kernel does not fit.*\(1, 32, 7\).*\(1, 32, 8\)",
        ),
        ("sparse/sand-paper", delete_output_layer, r"output\.bias does not fit.*missing"),
        ("sparse/pace", drop_factor_row, r"fitted\.model\.factor does not fit"),
    ],
    ids=["ensemble-weights", "parameter-shape", "missing-parameter", "grid-size"],
)
def test_load_names_the_inconsistent_array(model_name, corrupt, message, tmp_path):
    estimator = jaximpute.load(FORMAT_1 / model_name)
    estimator.fitted_ = corrupt(estimator.fitted_)
    estimator.save(tmp_path / "model")

    with pytest.raises(SavedModelError, match=message):
        jaximpute.load(tmp_path / "model")
