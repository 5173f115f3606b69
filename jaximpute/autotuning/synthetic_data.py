"""The input of every benchmark: Gaussian noise in the shape of PhysioNet 2012's stays.

This module does not import JAX, because the PyTorch benchmarks use it too.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

STEP_COUNT = 48
VARIABLE_COUNT = 37
# The iterations in each timed call, which amortize the synchronization with an accelerator.
REPEAT_COUNT = 20

_MISSING_FRACTION = 0.8


def generate_series(
    series_count: int,
) -> tuple[Float[np.ndarray, "series steps variables"], Int[np.ndarray, "series"]]:
    """Return `series_count` series with NaN at the missing cells, and a binary label for each."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((series_count, STEP_COUNT, VARIABLE_COUNT), np.float32)
    is_missing = rng.random(values.shape) < _MISSING_FRACTION
    labels = rng.integers(2, size=series_count)
    return np.where(is_missing, np.nan, values), labels
