"""Localization Data for Person Activity (Kaluza et al., 2010; UCI data set 196).

Each row of the file is the position of one of four tags, so 3 of a row's 12 channels are observed.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

from jaximpute.datasets.sources import DataSource, check_content
from jaximpute.panel import Panel

SOURCE = DataSource(
    "activity/ConfLongDemo_JSI.txt",
    "https://archive.ics.uci.edu/ml/machine-learning-databases/00196/ConfLongDemo_JSI.txt",
    "1fbc965b8d7faf499ea854428b2138132d94e6a26404bc8e4b0c62144f513e8a",
)
# The number of activities.
CLASSES = 11
_TAG_COUNT = 4
_WINDOW_LENGTH = 40
_ROW_COUNT = 164_860
_COORDINATES = ["x", "y", "z"]
_COLUMNS = ["sequence", "tag", "ticks", "date", *_COORDINATES, "activity"]


def load(data_dir: str | Path | None = None) -> Panel:
    """Load the real recordings.

    Args:
      data_dir: A directory that contains ``activity/ConfLongDemo_JSI.txt``. The default is
        ``$JAXIMPUTE_DATA``. If that is unset too, the file is downloaded into the cache.

    Returns:
      4,110 windows of 40 rows, each within one recording and labelled by its most frequent
      activity.

    Raises:
      DataError: If the file is missing or corrupt, or its download fails.

    Example:
      >>> load().values.shape  # doctest: +SKIP
      (164400, 12)
    """
    dtypes = {"ticks": "int64", "x": float, "y": float, "z": float}
    with SOURCE.locate_for_parsing(data_dir) as path:
        frame = pd.read_csv(path, names=_COLUMNS, dtype=dtypes)
        check_content(len(frame) == _ROW_COUNT, f"it has {len(frame):,} rows, not {_ROW_COUNT:,}")
        check_content(frame.notna().all(axis=None), "a field is empty")
        check_content(np.isfinite(frame[_COORDINATES]).all(axis=None), "a coordinate is infinite")
        for column, expected_count in [("tag", _TAG_COUNT), ("activity", CLASSES)]:
            count = frame[column].nunique()
            check_content(
                count == expected_count,
                f"column {column!r} has {count} distinct values, not {expected_count}",
            )
    return _build_windows(frame)


def simulate(windows: int = 4110, seed: int = 0) -> Panel:
    """Simulate noisy tags on a random walk whose step size and tag offsets depend on the activity.

    Args:
      windows: The number of windows.
      seed: The random seed.

    Returns:
      Labelled windows in the form that `load` returns.

    Example:
      >>> panel = simulate(windows=3)
      >>> panel.values.shape, panel.labels
      ((120, 12), array([2., 1., 0.]))
    """
    rng = np.random.default_rng(seed)
    activities = rng.integers(CLASSES, size=(windows, 1))
    tags = rng.integers(_TAG_COUNT, size=(windows, _WINDOW_LENGTH))

    step_sizes = np.linspace(0.01, 0.08, CLASSES)[activities, None]
    start_positions = rng.normal(size=(windows, 1, 3)) * [1, 1, 0.1]
    steps = step_sizes * rng.normal(size=(windows, _WINDOW_LENGTH, 3))
    body_positions = start_positions + np.cumsum(steps, 1)
    tag_offsets = rng.normal(0, 0.4, (CLASSES, _TAG_COUNT, 3))[activities, tags]
    positions = body_positions + tag_offsets + rng.normal(0, 0.1, body_positions.shape)

    frame = pd.DataFrame(positions.reshape(-1, 3), columns=_COORDINATES).assign(
        sequence=0,
        tag=tags.ravel(),
        ticks=np.cumsum(rng.integers(1, 4, tags.size)),
        activity=activities.repeat(_WINDOW_LENGTH),
    )
    return _build_windows(frame)


def _build_windows(frame: pd.DataFrame) -> Panel:
    """Cut each recording into labelled windows, with three channels for each tag."""
    rows_by_recording = []
    for recording_rows in frame.groupby("sequence").indices.values():
        window_count = len(recording_rows) // _WINDOW_LENGTH
        rows_by_recording.append(recording_rows[: window_count * _WINDOW_LENGTH])
    row_indices = np.concatenate(rows_by_recording).reshape(-1, _WINDOW_LENGTH)

    tag_codes, _ = pd.factorize(frame.tag, sort=True)
    is_row_tag = tag_codes[row_indices][..., None] == np.arange(_TAG_COUNT)
    positions = frame[_COORDINATES].to_numpy()[row_indices]
    values = np.where(is_row_tag[..., None], positions[:, :, None], np.nan)

    # Ticks are subtracted as integers, since float64 would drop their last digits. They sometimes
    # decrease slightly, which the running maximum corrects.
    ticks = frame.ticks.to_numpy()[row_indices]
    elapsed_ticks = np.maximum.accumulate(ticks - ticks[:, :1], axis=1)
    times = elapsed_ticks / np.median(np.diff(elapsed_ticks))

    activity_codes, _ = pd.factorize(frame.activity, sort=True)
    activity_counts = (activity_codes[row_indices][..., None] == np.arange(CLASSES)).sum(1)
    labels = activity_counts.argmax(1)
    return Panel.from_samples(values.reshape(*row_indices.shape, -1), times, labels)
