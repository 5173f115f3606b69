import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaximpute import masks
from jaximpute.errors import OptionError

MASK_FUNCTIONS = [
    masks.hide_points,
    functools.partial(masks.hide_blocks, length=4),
    functools.partial(masks.hide_blocks, length=(2, 6)),
    functools.partial(masks.hide_outages, length=(1, 3)),
]
ALL_OBSERVED = np.ones((50, 10, 4), bool)


@given(st.sampled_from(MASK_FUNCTIONS), st.floats(0, 1), st.integers(0, 99))
def test_mask_function_hides_exact_fraction_of_observed_cells(mask_function, rate, seed):
    rng = np.random.default_rng(seed)
    observed = rng.random((5, 20, 3)) < 0.7
    hidden = mask_function(rng, observed, rate)
    assert hidden.sum() == round(rate * observed.sum())
    assert not (hidden & ~observed).any()


def test_hide_blocks_hides_consecutive_steps():
    hidden = masks.hide_blocks(np.random.default_rng(0), ALL_OBSERVED, 0.25, length=10)
    assert set(hidden.sum(axis=1).ravel()) == {0, 10}


def test_hide_outages_hides_entire_rows():
    hidden = masks.hide_outages(np.random.default_rng(0), ALL_OBSERVED, 0.2, length=3)
    assert set(hidden.sum(axis=2).ravel()) == {0, 4}


def test_hide_blocks_rejects_length_above_series_length():
    with pytest.raises(OptionError, match="10 steps, not 11"):
        masks.hide_blocks(np.random.default_rng(0), ALL_OBSERVED, 0.1, length=11)
