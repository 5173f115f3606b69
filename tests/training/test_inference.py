import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import make_incomplete_values

from jaximpute.models.base import SeriesModel
from jaximpute.panel import Panel
from jaximpute.training import inference
from jaximpute.training.inference import Output, predict_windows
from jaximpute.training.windows import Windows

WINDOW = 8
VARIABLE_COUNT = 3


def make_ragged_panel(lengths):
    values = np.float64(make_incomplete_values((sum(lengths), VARIABLE_COUNT)))
    times = np.concatenate([np.arange(float(length)) for length in lengths])
    return Panel(values, times, offsets=np.cumsum([0, *lengths]))


class WindowSumModel(SeriesModel):
    """Returns two levels that depend on the window's sum and on the step, and NaN at padding."""

    def __call__(self, batch, key=None):
        window_sums = batch.values.sum(axis=1, keepdims=True)
        first_level = window_sums + jnp.arange(WINDOW)[:, None]
        quantiles = jnp.stack([first_level, -2 * first_level], axis=-1)
        quantiles = jnp.where(batch.valid[..., None, None], quantiles, jnp.nan)
        return Output(quantiles, label=window_sums[:, 0])


def compute_reference(panel, windows):
    """Return the blended quantiles and the labels of `WindowSumModel`, by Python loops."""
    weighted_sums = np.zeros((*panel.values.shape, 2))
    total_weights = np.zeros(len(panel.values))
    labels = []
    for start, size in zip(windows.starts, windows.sizes, strict=True):
        window_sums = np.nansum(panel.values[start : start + size], axis=0)
        labels.append(window_sums)
        for step in range(size):
            weight = min(step + 1, WINDOW - step) ** 2
            weighted_sums[start + step] += weight * np.outer(window_sums + step, [1, -2])
            total_weights[start + step] += weight
    target_rows, _ = np.nonzero(windows.target_mask)
    quantiles = weighted_sums[windows.target_mask] / total_weights[target_rows, None]
    return quantiles, np.array(labels)


def assert_prediction_matches_reference(overlap):
    panel = make_ragged_panel([3, 141, 8, 1, 19])
    target_mask = ~panel.observed
    target_mask[10:30] = False
    windows = Windows.from_panel(panel, WINDOW, target_mask, overlap)
    expected_quantiles, expected_labels = compute_reference(panel, windows)
    prediction = predict_windows(WindowSumModel(), {}, windows)
    np.testing.assert_allclose(prediction.quantiles, expected_quantiles, atol=1e-5)
    np.testing.assert_allclose(prediction.fill, expected_quantiles[:, 1], atol=1e-5)
    np.testing.assert_allclose(prediction.labels, expected_labels, atol=1e-5)


@pytest.mark.parametrize("overlap", [1, 2, 4])
@pytest.mark.parametrize(("step_size", "step_count"), [(1, 1), (2, 3), (100, 1)])
def test_predict_windows_returns_weighted_mean(overlap, step_size, step_count, monkeypatch):
    monkeypatch.setattr(inference, "_CELLS_PER_CPU_STEP", step_size * WINDOW * VARIABLE_COUNT)
    monkeypatch.setattr(inference, "_STEPS_PER_CPU_CALL", step_count)
    assert_prediction_matches_reference(overlap)


def test_predict_windows_ignores_callers_explicit_mesh():
    with jax.set_mesh(jax.make_mesh((1,), ("batch",), (jax.sharding.AxisType.Explicit,))):
        assert_prediction_matches_reference(overlap=2)


def test_predict_windows_accepts_empty_target_mask():
    panel = make_ragged_panel([20])
    windows = Windows.from_panel(panel, WINDOW, np.zeros(panel.values.shape, bool))
    prediction = predict_windows(WindowSumModel(), {}, windows)
    assert prediction.quantiles.shape == (0, 2)
    assert prediction.labels.shape == (0, VARIABLE_COUNT)
