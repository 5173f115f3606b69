"""Models that release 0.2.0 saved, and its output for them. The fixtures are never regenerated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import run_python

import jaximpute

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format-1"
TABLE_BY_MODEL = {"auto": "hourly.csv", "cellnet-attention": "wide.csv"}
SLOW_MODELS = ("brits", "cellnet-attention", "cellnet-regression", "naomi", "sand-paper")


def list_model_params(directory_name):
    """Return a pytest parameter for the path of each model in a directory of the fixtures."""
    params = []
    for path in sorted((FIXTURES / directory_name).glob("*/")):
        marks = [pytest.mark.slow] if path.name in SLOW_MODELS else []
        params.append(pytest.param(path, id=path.name, marks=marks))
    return params


def assert_matches_recording(actual, recording_path):
    np.testing.assert_allclose(actual, pd.read_csv(recording_path), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("path", list_model_params("series"))
def test_load_reproduces_recorded_series_output(path):
    imputer = jaximpute.load(path)
    table = pd.read_csv(FIXTURES / TABLE_BY_MODEL.get(path.name, "subjects.csv"))
    is_missing = table.filter(regex="^v").isna().to_numpy()

    outputs = [imputer.transform(table), *imputer.interval(table)]

    columns = [output.filter(regex="^v").to_numpy()[is_missing] for output in outputs]
    assert_matches_recording(np.column_stack(columns), f"{path}.csv")
    if imputer.task == "classification":
        assert_matches_recording(imputer.predict_proba(table), f"{path}-labels.csv")
    if imputer.task == "regression":
        assert_matches_recording(imputer.predict(table).to_frame(), f"{path}-labels.csv")


@pytest.mark.parametrize("path", list_model_params("sparse"))
def test_load_reproduces_recorded_curves(path):
    visits = pd.read_csv(FIXTURES / "visits.csv")

    predictions = jaximpute.load(path).predict(visits[visits.id < 3], times=[0, 2.5, 7, 11])

    assert_matches_recording(predictions, f"{path}.csv")


@pytest.mark.slow
def test_fill_command_reproduces_recorded_output_on_three_devices(tmp_path):
    run_python(
        *("-m", "jaximpute", "fill", FIXTURES / "gaps.csv", "--model", FIXTURES / "imputer"),
        *("-o", tmp_path / "filled.csv", "--intervals", tmp_path / "intervals.csv"),
        devices=3,
    )

    for name in ("filled.csv", "intervals.csv"):
        expected = pd.read_csv(FIXTURES / name)
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / name), expected, rtol=1e-4)
