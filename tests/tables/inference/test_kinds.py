"""Tests that a column's kind is inferred from its values."""

import numpy as np
import pytest
from numpy import nan

from jaximpute import inspect

RNG = np.random.default_rng(0)
WALK = RNG.normal(size=300).cumsum()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (WALK, "amount"),
        (np.sin(np.arange(300) * np.pi / 12).round(3), "amount"),
        (np.arange(300) % 24 * 1.5, "amount"),
        (np.where(RNG.random(300) < 0.1, RNG.gamma(1, 2, 300).round(1), 0), "amount"),
        (RNG.uniform(0, 360, 300), "amount"),
        (np.rint(40 + WALK / 3), "count"),
        (RNG.poisson(3, 300), "count"),
        (RNG.random(300) < 0.3, "state"),
        (RNG.choice([2, 45, 61, 80], 300), "state"),
        (RNG.integers(1, 7, 30).repeat(10), "state"),
        (np.rint(WALK / 4) / 2 + 18, "state"),
        ((20 * WALK) % 360, "angle"),
        ((20 * WALK) % 360 - 180, "angle"),
        ((WALK / 3) % (2 * np.pi), "angle"),
        (RNG.exponential(size=300).cumsum(), "total"),
        (RNG.poisson(2, (3, 100)).cumsum(1).ravel(), "total"),
        ([350, 355, 357, nan, 6, 8, 10, 4, 358], "angle"),
        ([2, 2, 2, 2, nan, 61, 61, 61, 3, 3, 3, 3], "state"),
        ([4820, 4822, 4823.5, 4825, 4827, nan, 1.2, 2.5, 3.1, 4], "total"),
        ([1, 2, nan, 4, 5], "amount"),
    ],
)
def test_inspect_infers_kind(values, kind):
    assert inspect(np.asarray(values, float)).kind.item() == kind
