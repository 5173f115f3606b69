"""`Imputer.fit` on a memory-mapped array that exceeds the size limit of a table."""

import numpy as np
import pytest
from toys import Linear

from jaximpute import Imputer, lazy_arrays, network, panel_sampling
from jaximpute.errors import DataError
from jaximpute.models.base import baseline_recipe
from jaximpute.series import network_training
from jaximpute.tables.adapters import arrays

ROW_COUNT = 12_000
MISSING_CODE = -999


def design_linear_model(problem):
    return Linear(), baseline_recipe(problem, rate=0.01)


@pytest.fixture
def mapped_array(tmp_path, monkeypatch):
    """Return a float32 array above the lowered size limits.

    Its columns are a sine wave with `MISSING_CODE`, noise to be ignored, and an angle in degrees.
    """
    monkeypatch.setattr(lazy_arrays, "MAX_LOADED_CELLS", 0)
    monkeypatch.setattr(panel_sampling, "MAX_SAMPLE_CELLS", 3000)
    monkeypatch.setattr("jaximpute.series.mapped_array.MAX_CELLS", 10_000)
    monkeypatch.setattr(arrays, "MAX_CELLS", 10_000)
    rng = np.random.default_rng(0)
    phases = np.arange(ROW_COUNT) / 7
    columns = [100 + 5 * np.sin(phases), rng.normal(size=ROW_COUNT), 40 * phases % 360]
    values = np.column_stack(columns)
    values[rng.random(values.shape) < 0.1] = np.nan
    values[::50, 0] = MISSING_CODE
    np.save(tmp_path / "values.npy", np.float32(values))
    return np.load(tmp_path / "values.npy", mmap_mode="r")


def standardise_eagerly(array, fitted):
    """Return the standardised channels of `array`, computed in memory."""
    wave = np.where(array[:, 0] == MISSING_CODE, np.nan, array[:, 0])
    radians = np.radians(np.float64(array[:, 2]))
    channels = np.column_stack([wave, np.sin(radians), np.cos(radians)])
    # The encoding may put the angle's channels first.
    channels = np.roll(channels, 1 - fitted.encoding.first_channels[1], axis=1)
    return (channels - fitted.scaling.center) / fitted.scaling.scale


@pytest.mark.parametrize(
    "shape", [(ROW_COUNT, 3), pytest.param((300, 40, 3), marks=pytest.mark.slow)]
)
def test_fit_streams_whole_array_except_held_out_cells(shape, mapped_array, monkeypatch):
    calls = []

    def record_fit_networks(model, recipe, panel, validation, **options):
        calls.append((panel, validation))
        return network.fit_networks(model, recipe, panel, validation, **options)

    monkeypatch.setattr(network_training, "fit_networks", record_fit_networks)
    imputer = Imputer(
        design_linear_model, steps=2, missing=MISSING_CODE, ignore=1, kinds={2: "angle"}
    )
    imputer.fit(mapped_array.reshape(shape))
    ((panel, (validation_panel, validation_mask)),) = calls
    streamed = np.asarray(panel.values)
    expected = standardise_eagerly(mapped_array, imputer.fitted_)
    sample_rows = panel.values.sample_rows

    assert validation_mask.any()
    assert np.isnan(streamed[sample_rows][validation_mask]).all()
    np.testing.assert_allclose(
        validation_panel.values[validation_mask], expected[sample_rows][validation_mask], atol=1e-9
    )
    other_rows = np.setdiff1d(np.arange(ROW_COUNT), sample_rows)
    np.testing.assert_allclose(streamed[other_rows], expected[other_rows], atol=1e-9)

    rows = np.arange(ROW_COUNT)
    np.testing.assert_array_equal(panel.values[rows, rows % 3], streamed[rows, rows % 3])
    filled_wave = imputer.transform(mapped_array[:200])[:, 0]
    assert (np.abs(filled_wave - 100) < 20).all()


def test_fit_transform_rejects_large_array(mapped_array):
    with pytest.raises(DataError, match=r"Imputer.fit streams .* transform it in slices"):
        Imputer().fit_transform(mapped_array)


def test_fit_rejects_task_on_large_array(mapped_array):
    with pytest.raises(DataError, match="fit_networks"):
        Imputer(task="regression").fit(mapped_array.reshape(300, 40, 3), np.arange(300))
