"""`Imputer.transform` and `Imputer.interval` for a Dask DataFrame or Series."""

from __future__ import annotations

import functools

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.delayed import Delayed

from jaximpute.calibration.conformal import check_level
from jaximpute.distributed.block_filling import BlockFiller, FilledRows
from jaximpute.distributed.task_graph import build_fill_tasks
from jaximpute.series.result import ImputationResult
from jaximpute.tables.columns import Columns
from jaximpute.tables.schema import Schema

type DaskTable = dd.DataFrame | dd.Series


def get_partitions(data: DaskTable) -> list[Delayed]:
    """Return the tasks that compute each partition of `data` as a pandas DataFrame."""
    return _to_frame(data).to_delayed()


def fill_gaps(data: DaskTable, filler: BlockFiller) -> DaskTable:
    """Fill the gaps in `data` lazily.

    Args:
      data: The table. It is read twice to build the task graph.
      filler: The model and its options.

    Returns:
      A table of the same type, with the same partitions.
    """
    frame = _to_frame(data)
    schema = filler.fitted.schema
    may_add_rows = bool(filler.add_rows or (schema.variable and filler.add_rows is None))
    if may_add_rows:
        frame = _convert_to_nullable_dtypes(frame, schema)
    has_key_index = any(name in schema.keys for name in Columns(frame._meta).levels)
    reset_index = may_add_rows and not has_key_index

    fill_tasks = build_fill_tasks(frame.to_delayed(), frame._meta, filler)
    partitions = [dask.delayed(_extract_frame)(task, reset_index) for task in fill_tasks]
    meta = _extract_frame(filler.build_empty_result(frame._meta), reset_index)
    divisions = frame.divisions if frame.known_divisions and not may_add_rows else None
    # By default Dask would convert every object column to strings.
    with dask.config.set({"dataframe.convert-string": False}):
        filled = dd.from_delayed(partitions, meta, divisions, verify_meta=False)
    if isinstance(data, dd.Series):
        return filled[filled.columns[0]].rename(data.name)
    return filled


def compute_intervals(
    data: DaskTable, filler: BlockFiller, level: float
) -> tuple[DaskTable, DaskTable]:
    """Return the lower and upper bounds at `level` lazily, each in the format of `fill_gaps`."""
    check_level(level)
    lower_filler = filler._replace(compute_values=functools.partial(_compute_bound, level, 0))
    upper_filler = filler._replace(compute_values=functools.partial(_compute_bound, level, 1))
    return fill_gaps(data, lower_filler), fill_gaps(data, upper_filler)


def _compute_bound(level: float, bound_index: int, result: ImputationResult) -> np.ndarray:
    return result.compute_intervals(level)[bound_index]


def _to_frame(data: DaskTable) -> dd.DataFrame:
    return data.to_frame() if isinstance(data, dd.Series) else data


def _convert_to_nullable_dtypes(frame: dd.DataFrame, schema: Schema) -> dd.DataFrame:
    """Convert the integer and boolean columns that may be null in an added row.

    Otherwise only the partitions with such a row would change their dtypes.
    """
    non_null_names = {*schema.keys, schema.value}
    labels = [
        label
        for label, dtype in frame.dtypes.items()
        if isinstance(dtype, np.dtype) and dtype.kind in "iub" and str(label) not in non_null_names
    ]
    nullable_dtypes = frame._meta[labels].convert_dtypes().dtypes
    return frame.astype(nullable_dtypes.to_dict())


def _extract_frame(filled: FilledRows, reset_index: bool) -> pd.DataFrame:
    frame = filled.rows.frame
    return frame.reset_index(drop=True) if reset_index else frame
