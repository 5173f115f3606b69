"""`nearest_readings` on a window, against linear interpolation of the entire series."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaximpute.classical import simple
from jaximpute.layers.gaps import nearest_readings
from jaximpute.panel import Panel
from jaximpute.training.hiding import Hiding
from jaximpute.training.store import Store

ROW_COUNT = 90
WINDOW_LENGTH = 8


def sample_ragged_panel(seed, missing_fraction):
    """Return three subjects of different lengths, at irregular times."""
    rng = np.random.default_rng(seed)
    is_missing = rng.random((ROW_COUNT, 3)) < missing_fraction
    values = np.where(is_missing, np.nan, rng.normal(size=(ROW_COUNT, 3)))
    times = 1e9 + np.cumsum(rng.choice([1, 1, 1, 2.5], ROW_COUNT))
    return Panel(values, times, np.array([0, 5, 60, ROW_COUNT]), periods=(4.0, 11.0))


@jax.jit
def interpolate_window(store, start):
    """Return the interpolation of the window at `start`, and which of its steps are valid."""
    batch = store.cut(start, Hiding.nothing(WINDOW_LENGTH, 3)).batch
    neighbours = nearest_readings(batch.values, batch.observed, batch.times, *batch.context[:2])
    return neighbours.interpolation, batch.valid


@given(
    seed=st.integers(0, 999),
    missing_fraction=st.sampled_from([0.2, 0.95]),
    start=st.integers(0, ROW_COUNT - 1),
)
def test_nearest_readings_matches_leave_one_out_interpolation(seed, missing_fraction, start):
    panel = sample_ragged_panel(seed, missing_fraction)
    interpolation, is_valid = jax.device_get(interpolate_window(Store.of(panel), start))
    subject_end = panel.offsets[panel.subject_of_row[start] + 1]
    assert is_valid.sum() == min(WINDOW_LENGTH, subject_end - start)
    for row_index, actual in enumerate(interpolation[is_valid], start):
        masked_panel = panel.hide(np.arange(ROW_COUNT)[:, None] == row_index)
        expected = simple.interpolate_linear(masked_panel)[row_index]
        np.testing.assert_allclose(actual, expected, atol=1e-4)
