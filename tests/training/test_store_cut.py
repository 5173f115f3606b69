"""The values that `Store.cut` passes to a model."""

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaximpute.panel import Panel
from jaximpute.training.hiding import GapMix, Hiding
from jaximpute.training.store import Store

WINDOW_LENGTH = 8

cut_window = jax.jit(Store.cut)


@jax.jit
def sample_hiding(seed):
    gap_mix = GapMix(blocks=1, block_variables=0.6, outages=0.5, longest=20)
    return gap_mix.draw(jax.random.key(seed), WINDOW_LENGTH, 3)


@given(seed=st.integers(0, 999), start=st.integers(5, 52))
def test_cut_leaks_no_hidden_cell_and_no_other_subject(seed, start):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((90, 3)) < 0.2, np.nan, rng.normal(size=(90, 3)))
    times = 1e9 + np.cumsum(rng.choice([1, 1, 1, 2.5], 90))
    panel = Panel(values, times, np.array([0, 5, 60, 90]), periods=(4.0, 11.0))
    hiding = jax.device_get(sample_hiding(seed))

    end = start + WINDOW_LENGTH
    row_indices = np.arange(90)[:, None]
    rows_before, rows_after = hiding.overhang
    is_hidden = (row_indices >= start - rows_before) & (row_indices < end + rows_after)
    is_hidden[start:end] = hiding.cells
    is_hidden[panel.subject_of_row != 1] = True
    perturbed_panel = panel.with_values(values + 1e6 * is_hidden)

    original = cut_window(Store.of(panel), start, hiding)
    perturbed = jax.device_get(cut_window(Store.of(perturbed_panel), start, hiding))
    jax.tree.map(np.testing.assert_array_equal, original.batch, perturbed.batch)
    assert np.all(perturbed.targets[perturbed.hidden] > 1e5)


def test_cut_gives_the_lagged_values_and_phases_of_a_period():
    panel = Panel(np.arange(40.0)[:, None], np.arange(40.0), np.array([0, 40]), periods=(12.0,))
    window = jax.device_get(cut_window(Store.of(panel), 10, Hiding.nothing(4, 1)))
    context = window.batch.context
    expected_lags = [[np.nan, np.nan, 0, 1], [22, 23, 24, 25]]
    np.testing.assert_array_equal(context.lagged[..., 0], expected_lags)
    np.testing.assert_allclose(context.phases[:, 0] * 12, [10, 11, 0, 1], atol=1e-5)
