"""Two hourly tables: Beijing's PM2.5 (Yi et al., 2016) and ETTh1 (Zhou et al., 2021)."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute.datasets import sensors
from jaximpute.datasets.sources import DataSource, check_content
from jaximpute.datasets.splits import select_rows
from jaximpute.panel import Panel

PM25_STATION_COUNT = 36
_PM25_ROW_COUNT = 8759
_PM25_URL = "https://www.microsoft.com/en-us/research/wp-content/uploads/2016/06/STMVL-Release.zip"
_PM25_SHA256 = "d238fb6a605ef43f96b4428df62ad0ae1e330230f5b1cba62888af7bae3f1700"
_ETTH1_SHAPE = (17_420, 7)
_ETTH1_SOURCE = DataSource(
    "etth1/ETTh1.csv",
    "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/1d16c8f4f943005d613b5bc962e9eeb06058cf07/ETT-small/ETTh1.csv",
    "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
)
# A day and a week, in hours.
_PERIODS = (24.0, 168.0)


def load_pm25(data_dir: str | Path | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Load a year of PM2.5 at 36 stations.

    Args:
      data_dir: A directory that contains ``pm25/``, as for `DataSource.locate_file`.

    Returns:
      The table of all observations, and a copy without the standard evaluation cells.

    Raises:
      DataError: If a file is missing or corrupt, or its download fails.
    """
    shape = (_PM25_ROW_COUNT, PM25_STATION_COUNT)
    ground_truth = _load_table(_get_pm25_source("pm25_ground.txt"), data_dir, shape)
    masked = _load_table(_get_pm25_source("pm25_missing.txt"), data_dir, shape)
    return ground_truth, masked


def load_etth1(data_dir: str | Path | None = None) -> pd.DataFrame:
    """Load two years of an electricity transformer's load and oil temperature.

    Args:
      data_dir: A directory that contains ``etth1/``, as for `DataSource.locate_file`.

    Returns:
      A table of seven variables with no gaps, indexed by time.

    Raises:
      DataError: If the file is missing or corrupt, or its download fails.
    """
    return _load_table(_ETTH1_SOURCE, data_dir, _ETTH1_SHAPE)


def simulate_pm25(station_count: int = PM25_STATION_COUNT) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Simulate two tables in the form that `load_pm25` returns, with `station_count` columns."""
    complete = sensors.simulate(_PM25_ROW_COUNT, station_count, "2014-05-01 01:00")
    ground_truth = sensors.punch_gaps(complete, seed=1)
    return ground_truth, sensors.punch_gaps(ground_truth, seed=2)


def simulate_etth1() -> pd.DataFrame:
    """Simulate a table in the form that `load_etth1` returns."""
    return sensors.simulate(*_ETTH1_SHAPE, "2016-07-01")


def split_pm25(frame: pd.DataFrame) -> tuple[Panel, Panel, Panel]:
    """Split a PM2.5 table into training, validation and test panels.

    The test months are March, June, September and December. The week before each is validation.
    """
    timestamps = frame.index
    is_test = timestamps.month % 3 == 0
    is_last_week = timestamps.day > timestamps.days_in_month - 7
    is_validation = (timestamps.month % 3 == 2) & is_last_week
    return _split_rows(frame, is_validation, is_test)


def split_etth1(frame: pd.DataFrame) -> tuple[Panel, Panel, Panel]:
    """Split ETTh1 into 14 months of training, 5 of validation and the last 5 of test data."""
    month_indices, _ = pd.factorize(frame.index.to_period("M"))
    is_test = month_indices >= 19
    is_validation = (month_indices >= 14) & ~is_test
    return _split_rows(frame, is_validation, is_test)


def _split_rows(
    frame: pd.DataFrame, is_validation: Bool[np.ndarray, "rows"], is_test: Bool[np.ndarray, "rows"]
) -> tuple[Panel, Panel, Panel]:
    """Convert `frame` to training, validation and test panels, with times in hours."""
    hours = ((frame.index - pd.Timestamp(0)) / pd.Timedelta(hours=1)).to_numpy()
    offsets = np.array([0, len(frame)])
    panel = Panel(frame.to_numpy(float), hours, offsets, periods=_PERIODS)
    is_train = ~is_validation & ~is_test
    return (
        select_rows(panel, is_train),
        select_rows(panel, is_validation),
        select_rows(panel, is_test),
    )


def _get_pm25_source(file_name: str) -> DataSource:
    member = f"Code/STMVL/SampleData/{file_name}"
    return DataSource(f"pm25/{file_name}", _PM25_URL, _PM25_SHA256, member)


def _load_table(
    source: DataSource, data_dir: str | Path | None, expected_shape: tuple[int, int]
) -> pd.DataFrame:
    """Read and validate an hourly CSV file whose first column is the time."""
    with source.locate_for_parsing(data_dir) as path:
        frame = pd.read_csv(path, index_col=0).astype(float)
        check_content(
            frame.shape == expected_shape, f"its shape is {frame.shape}, not {expected_shape}"
        )
        frame.index = pd.to_datetime(frame.index)
        is_hourly = (np.diff(frame.index) == np.timedelta64(1, "h")).all()
        check_content(is_hourly, "its rows are not hourly")
        check_content(not np.isinf(frame.to_numpy()).any(), "a value is infinite")
    return frame
