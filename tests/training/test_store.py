import jax
import numpy as np
from toys import make_incomplete_values

from jaximpute.panel import Panel
from jaximpute.training.hiding import Hiding
from jaximpute.training.store import Store


def test_cut_of_entire_subjects_needs_no_neighbours():
    offsets = np.cumsum([0, 8, 3, 1, 8])
    panel = Panel(np.float64(make_incomplete_values((20, 3))), np.arange(20.0), offsets)
    cut_windows = jax.jit(jax.vmap(Store.cut, in_axes=(None, 0, None)))
    hiding = Hiding.nothing(8, 3)
    expected = cut_windows(Store.of(panel), offsets[:-1], hiding)
    actual = cut_windows(Store.of(panel, with_neighbours=False), offsets[:-1], hiding)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_cut_removes_lags_that_are_hidden_or_in_overhang():
    # Each value is its row index. The window is rows 4 to 7. Rows 3, 5, 8 and 9 are hidden.
    rows = np.arange(12.0)
    panel = Panel(rows[:, None], rows, np.array([0, 12]), periods=(3.0,))
    hiding = Hiding(
        cells=np.array([[False], [True], [False], [False]]), overhang=np.array([[1], [2]])
    )
    lagged = jax.jit(Store.cut)(Store.of(panel), 4, hiding).batch.context.lagged
    np.testing.assert_array_equal(lagged[..., 0], [[1, 2, np.nan, 4], [7, np.nan, np.nan, 10]])
