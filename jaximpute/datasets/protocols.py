"""Public benchmark protocols for imputation: fixed splits, and the cells to score."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaximpute import masks
from jaximpute.datasets import hourly, physionet
from jaximpute.datasets.splits import Splits, cut_windows, split_subjects
from jaximpute.panel import Panel

# The fraction of the observed cells that TSI-Bench hides.
_POINT_MISSING_RATE = 0.1
_ETTH1_WINDOW = 48
_AQI36_WINDOW = 36


class BenchmarkProtocol(NamedTuple):
    """The data of a benchmark, and how it is scored.

    Attributes:
      splits: The standardised data.
      validation_mask: The validation cells to hide and score.
      test_mask: The test cells to hide and score.
      error_scale: The factor that converts each variable's errors to the published unit.
      window: The length of the protocol's windows, or None if every subject is one window.
      has_sliding_windows: Whether the protocol trains on windows at every offset, and scores a
        final partial window.
    """

    splits: Splits
    validation_mask: Bool[np.ndarray, "validation_rows variables"]
    test_mask: Bool[np.ndarray, "test_rows variables"]
    error_scale: Float[np.ndarray, "variables"]
    window: int | None = None
    has_sliding_windows: bool = False

    def restrict_to_windows(self) -> BenchmarkProtocol:
        """Return the strict protocol, in which a model has no calendar and no other window."""
        window = self.window
        if window is None:
            return self

        def cut_panel(panel: Panel) -> Panel:
            return cut_windows(panel, window, keep_rest=self.has_sliding_windows)

        def cut_mask(panel: Panel, mask: np.ndarray) -> np.ndarray:
            return cut_panel(panel.with_values(mask)).values.astype(bool)

        splits = self.splits
        if self.has_sliding_windows:
            train = dataclasses.replace(splits.train, periods=())
        else:
            train = cut_panel(splits.train)
        return self._replace(
            splits=splits._replace(
                train=train, validation=cut_panel(splits.validation), test=cut_panel(splits.test)
            ),
            validation_mask=cut_mask(splits.validation, self.validation_mask),
            test_mask=cut_mask(splits.test, self.test_mask),
        )


def load_physionet_protocol(
    data_dir: Path | None = None, simulated: bool = False
) -> BenchmarkProtocol:
    """Load TSI-Bench's PhysioNet: set a split 64/16/20, with 10% of the observed cells hidden."""
    panel = physionet.simulate(400) if simulated else physionet.load("a", data_dir)
    unlabelled = dataclasses.replace(panel, labels=None)
    return _create_point_protocol(split_subjects(unlabelled, test=0.2, validation=0.2))


def load_etth1_protocol(data_dir: Path | None = None, simulated: bool = False) -> BenchmarkProtocol:
    """Load TSI-Bench's ETTh1, with 10% of the cells hidden in the training months too."""
    frame = hourly.simulate_etth1() if simulated else hourly.load_etth1(data_dir)
    train, validation, test = map(_drop_last_window, hourly.split_etth1(frame))
    splits = Splits.of(train, validation, test)
    train_mask = _draw_point_mask(splits.train, seed=2)
    splits = splits._replace(train=splits.train.hide(train_mask))
    return _create_point_protocol(splits, _ETTH1_WINDOW)


def load_aqi36_protocol(data_dir: Path | None = None, simulated: bool = False) -> BenchmarkProtocol:
    """Load ST-MVL's AQI-36: a fixed mask of real outages, scored in micrograms per cubic metre."""
    ground_truth, masked = hourly.simulate_pm25(6) if simulated else hourly.load_pm25(data_dir)
    splits = Splits.of(*hourly.split_pm25(ground_truth))
    _, masked_validation, masked_test = hourly.split_pm25(masked)

    # The fixed mask has too few validation cells to rank two models, so random gaps are added.
    rng = np.random.default_rng(0)
    observed = splits.validation.observed
    fixed_mask = observed & ~masked_validation.observed
    block_mask = masks.hide_blocks(rng, observed, 0.12, (1, 12))
    outage_mask = masks.hide_outages(rng, observed, 0.06, (1, 3))
    return BenchmarkProtocol(
        splits,
        validation_mask=fixed_mask | block_mask | outage_mask,
        test_mask=splits.test.observed & ~masked_test.observed,
        error_scale=splits.deviation,
        window=_AQI36_WINDOW,
        has_sliding_windows=True,
    )


PROTOCOL_LOADERS = {
    "physionet": load_physionet_protocol,
    "etth1": load_etth1_protocol,
    "aqi36": load_aqi36_protocol,
}


def _create_point_protocol(splits: Splits, window: int | None = None) -> BenchmarkProtocol:
    """Create a protocol that scores random cells in standardised units."""
    return BenchmarkProtocol(
        splits,
        validation_mask=_draw_point_mask(splits.validation, seed=0),
        test_mask=_draw_point_mask(splits.test, seed=1),
        error_scale=np.ones(splits.train.variable_count),
        window=window,
    )


def _draw_point_mask(panel: Panel, seed: int) -> Bool[np.ndarray, "rows variables"]:
    return masks.hide_points(np.random.default_rng(seed), panel.observed, _POINT_MISSING_RATE)


def _drop_last_window(panel: Panel) -> Panel:
    """Truncate an ETTh1 split before its last full window, to TSI-Bench's 212, 75 or 71 windows."""
    window_counts = panel.lengths // _ETTH1_WINDOW - 1
    return panel.spans(np.array([0]), window_counts * _ETTH1_WINDOW)
