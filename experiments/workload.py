"""The network dimensions (ST-Impute's) and the inputs on which every library is timed.

The training data comes from `jaximpute.autotuning.synthetic_data`.
"""

from collections.abc import Callable

import numpy as np

# Runs a workload, blocks until it is complete, and returns the number of repetitions.
Runner = Callable[[], int]

DEPTH = 4
HEAD_COUNT = 4
WIDTH = 128
HIDDEN_WIDTH = 256
DROPOUT_RATE = 0.15

# A complete fit uses jaximpute's default budget for this many series, which is 20 epochs.
FIT_SERIES_COUNT = 3200
FIT_STEP_COUNT = 2000
FIT_BATCH_SIZE = 32

# Inference on a CPU is faster in chunks of this many series, which fit in its cache.
CPU_CHUNK_SIZE = 32


def draw_scores(row_count: int, width: int, scale: float = 1.0) -> np.ndarray:
    """Return normally distributed float32 scores with standard deviation `scale`."""
    return scale * np.random.default_rng(0).standard_normal((row_count, width), np.float32)


def draw_attention_inputs(length: int) -> np.ndarray:
    """Return a query, key, value and cotangent, each of 32,768 tokens with 8 heads of size 64."""
    shape = (4, 32_768 // length, length, 8, 64)
    return np.random.default_rng(0).standard_normal(shape, np.float32)
