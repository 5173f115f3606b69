"""The PyPOTS cases of the benchmarks, which call its public `fit` and `impute`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import workload
from pypots import imputation as models
from pypots.optim import Adam
from workload import DEPTH, DROPOUT_RATE, HEAD_COUNT, HIDDEN_WIDTH, WIDTH, Runner

from jaximpute.autotuning.synthetic_data import (
    REPEAT_COUNT,
    STEP_COUNT,
    VARIABLE_COUNT,
    generate_series,
)
from jaximpute.panel import Panel

_ATTENTION_OPTIONS = {
    "d_model": WIDTH,
    "n_heads": HEAD_COUNT,
    "d_k": WIDTH // HEAD_COUNT,
    "d_v": WIDTH // HEAD_COUNT,
    "d_ffn": HIDDEN_WIDTH,
}
ARCHITECTURES: dict[str, tuple[type, dict[str, Any]]] = {
    "transformer": (
        models.Transformer,
        {"n_layers": DEPTH, "dropout": DROPOUT_RATE, **_ATTENTION_OPTIONS},
    ),
    "saits": (models.SAITS, {"n_layers": 2, **_ATTENTION_OPTIONS}),
    # Smaller than the published 455,000 weights, so that a CPU takes thousands of steps in ten
    # minutes.
    "helix": (
        models.HELIX,
        {"d_model": 32, "n_heads": 2, "n_layers": 2, "d_feature_embed": 8, "dropout": 0.0},
    ),
    "brits": (models.BRITS, {"rnn_hidden_size": 108}),
    "gp-vae": (
        models.GPVAE,
        {
            "latent_size": 35,
            "encoder_sizes": (128, 128),
            "decoder_sizes": (256, 256),
            "window_size": 24,
            "beta": 0.2,
        },
    ),
}


def build_model(
    method: str,
    batch_size: int,
    epoch_count: int = 1,
    variable_count: int = VARIABLE_COUNT,
    **options: Any,
) -> Any:
    """Return an untrained PyPOTS model with the architecture `ARCHITECTURES[method]`."""
    model_class, architecture = ARCHITECTURES[method]
    return model_class(
        STEP_COUNT,
        variable_count,
        batch_size=batch_size,
        epochs=epoch_count,
        verbose=False,
        **architecture,
        **options,
    )


def build_training_step(method: str, batch_size: int) -> Runner:
    """Build a runner for one epoch without validation, counted in steps.

    Like jaximpute's step, it includes sampling, masking, the losses and the optimizer.
    """
    model = build_model(method, batch_size)
    values, _ = generate_series(batch_size * REPEAT_COUNT)

    def run() -> int:
        model.fit({"X": values})
        return REPEAT_COUNT

    return run


def build_fit() -> Runner:
    """Build a runner for a complete fit, which unlike jaximpute's has no validation."""
    values, _ = generate_series(workload.FIT_SERIES_COUNT)
    epoch_count = workload.FIT_STEP_COUNT * workload.FIT_BATCH_SIZE // workload.FIT_SERIES_COUNT

    def run() -> int:
        build_model("transformer", workload.FIT_BATCH_SIZE, epoch_count).fit({"X": values})
        return 1

    return run


def build_host_imputation(batch_size: int) -> Runner:
    """Build a runner for imputation from and to NumPy arrays."""
    chunk_size = batch_size if torch.cuda.is_available() else workload.CPU_CHUNK_SIZE
    model = build_model("transformer", chunk_size)
    values, _ = generate_series(batch_size)

    def run() -> int:
        model.impute({"X": values})
        return 1

    return run


def train_incrementally(
    method: str, panel: Panel, batch_size: int, learning_rate: float
) -> Iterator[tuple[float, Callable[[Panel], np.ndarray]]]:
    """Train indefinitely, half an epoch at a time.

    Yields:
      The total seconds spent in `fit`, and a function that fills a panel with the current weights.
    """
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = build_model(
        method, batch_size, variable_count=panel.variable_count, optimizer=Adam(lr=learning_rate)
    )

    def convert_to_samples(panel: Panel) -> np.ndarray:
        return panel.values.reshape(-1, STEP_COUNT, panel.variable_count).astype(np.float32)

    def fill_panel(panel: Panel) -> np.ndarray:
        return model.impute({"X": convert_to_samples(panel)}).reshape(panel.values.shape)

    seconds = 0.0
    while True:
        for samples in np.array_split(rng.permutation(convert_to_samples(panel)), 2):
            start_time = time.perf_counter()
            model.fit({"X": samples})
            seconds += time.perf_counter() - start_time
            yield seconds, fill_panel
