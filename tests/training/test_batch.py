import functools

import jax
import numpy as np
import pytest
from toys import make_incomplete_values

from jaximpute.curves.task import CurveBatch
from jaximpute.errors import OptionError
from jaximpute.panel import Panel
from jaximpute.training.batch import Batch, Example
from jaximpute.training.hiding import Hiding
from jaximpute.training.store import Store


def test_example_of_matches_store_cut():
    values = make_incomplete_values((2, 6, 3))
    hidden = np.random.default_rng(1).random((6, 3)) < 0.4
    labels = np.array([1.0, np.nan])
    store = Store.of(Panel.from_samples(values[:, :4], labels=labels))
    hiding = Hiding.nothing(6, 3)._replace(cells=hidden)
    cut_windows = jax.jit(jax.vmap(Store.cut, in_axes=(None, 0, None)))
    expected = cut_windows(store, np.array([0, 4]), hiding)

    actual = jax.jit(Example.of)(values, hidden, valid=np.arange(6) < 4, labels=labels)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def test_batch_of_resolves_steps_of_large_timestamps():
    batch = Batch.of(np.ones((1, 4, 1)), times=1.7e9 + np.array([0, 1, 3, 4]))
    assert batch.times.tolist() == [[0, 1, 3, 4]]


def test_batch_of_ignores_times_of_padding():
    batch = Batch.of(np.ones((1, 4, 1)), times=np.array([0, 1, 3, np.nan]), valid=np.arange(4) < 3)
    assert batch.times.tolist() == [[0, 1, 3, 3]]


def test_batch_of_rejects_values_without_batch_axis():
    with pytest.raises(OptionError, match="batch, time, variables"):
        Batch.of(np.ones((4, 2)))


def test_batch_of_rejects_labels_of_wrong_shape():
    with pytest.raises(OptionError, match="labels has shape"):
        Batch.of(np.ones((2, 4, 1)), labels=np.ones(3))


def test_curve_batch_of_treats_nan_time_or_value_as_padding():
    times, values, is_visible, *_ = CurveBatch.of([[0.25, 0.5, np.nan]], [[1.0, np.nan, 3.0]])
    assert times.tolist() == [[0.25, 0, 0]]
    assert values.tolist() == [[1, 0, 0]]
    assert is_visible.tolist() == [[True, False, False]]


def test_curve_batch_of_rejects_mismatched_shapes():
    with pytest.raises(OptionError, match="batch, readings"):
        CurveBatch.of(np.ones((2, 3)), np.ones((2, 4)))
