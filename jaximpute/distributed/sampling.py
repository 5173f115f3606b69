"""The sample that a model is fitted to: contiguous segments from all over a partitioned table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from jaxtyping import Bool, Int

from jaximpute.distributed.blocks import BlockLayout, TableProfile, wrap_argument
from jaximpute.distributed.row_keys import PartitionParser, Rows
from jaximpute.errors import DataError
from jaximpute.tables.columns import Columns, combine_codes

# A sample has as many rows as a block. It is divided into segments within these limits.
_MAX_SEGMENTS = 16
_MIN_SEGMENT_STEPS = 2048
# A variable needs this many observations in the sample, or as many as any one segment has.
_MIN_OBSERVATIONS = 1000
# To cover each variable of each pooled subject, the sample may grow by this factor.
_MAX_GROWTH_FACTOR = 3
_EXAMPLE_ROW_COUNT = 100_000
# A column name that cannot collide with a variable's.
_COUNT_COLUMN = "<observations>"


class Sample(NamedTuple):
    """A subset of a table's rows, in their original order.

    Attributes:
      frame: The rows.
      is_complete: Whether they are all the rows of the table.
      skips_times: Whether they are some time ranges of all subjects, instead of some subjects.
    """

    frame: pd.DataFrame
    is_complete: bool
    skips_times: bool


def read_first_rows(partitions: Sequence[Delayed]) -> pd.DataFrame:
    """Return enough rows of the first non-empty partition to infer the key columns.

    Raises:
      DataError: If every partition is empty.
    """
    for partition in partitions:
        frame = partition.head(_EXAMPLE_ROW_COUNT).compute()
        if len(frame):
            return frame
    raise DataError("The table has no rows.")


def draw_sample(
    partitions: Sequence[Delayed], example: pd.DataFrame, parser: PartitionParser, independent: bool
) -> Sample:
    """Load a sample of about one block's size that has observations of every variable.

    Args:
      partitions: The tasks that compute the table's frames.
      example: The result of `read_first_rows`.
      parser: A parser whose schema has the key columns.
      independent: Whether subjects are never pooled. Otherwise, if they are few enough to be
        pooled, all are sampled at the same times.

    Returns:
      The sample, which is the whole table if that fits in one block.
    """
    parser = parser.resolve_date_order(partitions, example)
    profile = TableProfile.compute(partitions, parser, example)
    numbered_partitions = profile.number_rows(partitions)
    if profile.row_count <= profile.rows_per_block:
        all_rows = Rows.merge(dask.compute(*numbered_partitions))
        return Sample(all_rows.frame, is_complete=True, skips_times=False)

    by_time = bool(parser.schema.time) and profile.has_few_subjects and not independent
    rows_per_step = profile.subject_count if by_time else 1
    if parser.schema.variable:
        rows_per_step *= profile.variable_count
    sample_steps = profile.rows_per_block // rows_per_step
    segment_count = int(np.clip(sample_steps // _MIN_SEGMENT_STEPS, 1, _MAX_SEGMENTS))
    rows_per_segment = profile.rows_per_block // segment_count
    segments = BlockLayout.from_profile(profile, rows_per_segment, by_time=by_time)

    shared_parser = wrap_argument(parser)
    shared_segments = wrap_argument(segments)
    count_tasks = [
        dask.delayed(_count_observations)(rows, shared_parser, shared_segments, by_time)
        for rows in numbered_partitions
    ]
    partition_counts = dask.compute(*count_tasks)
    all_counts = pd.concat([counts for counts in partition_counts if len(counts)])
    selected_segments = _select_segments(all_counts, segment_count)

    load_tasks = [
        dask.delayed(_take_segments)(rows, shared_parser, shared_segments, selected_segments)
        for rows, counts in zip(numbered_partitions, partition_counts, strict=True)
        if counts.segment.isin(selected_segments).any()
    ]
    sampled_rows = Rows.merge(dask.compute(*load_tasks))
    return Sample(sampled_rows.frame, is_complete=False, skips_times=by_time)


def _count_observations(
    rows: Rows, parser: PartitionParser, segments: BlockLayout, by_subject: bool
) -> pd.DataFrame:
    """Count a partition's observations by `segment`, `variable` and, if `by_subject`, `subject`."""
    columns = Columns(rows.frame)
    id_names = list(parser.schema.id) if by_subject else []
    row_segments = segments.assign_rows(parser.parse_keys(rows), len(rows.row_numbers))
    group_codes = combine_codes(row_segments, columns.group_rows(id_names))
    _, first_rows, row_groups = np.unique(group_codes, return_index=True, return_inverse=True)

    subject_labels = []
    for row in first_rows:
        subject_id = [columns[name].iloc[row] for name in id_names]
        subject_labels.append(str(subject_id))
    index = pd.MultiIndex.from_arrays(
        [row_segments[first_rows], subject_labels], names=["segment", "subject"]
    )
    counts = {
        name: np.bincount(row_groups[is_observed], minlength=len(first_rows))
        for name, is_observed in parser.iter_observed_masks(rows.frame)
    }
    long_counts = pd.DataFrame(counts, index).melt(ignore_index=False, value_name=_COUNT_COLUMN)
    return long_counts.reset_index()


def _select_segments(counts: pd.DataFrame, segment_count: int) -> Int[np.ndarray, "selected"]:
    """Select `segment_count` evenly spaced segments, and more for underrepresented series."""
    counts_by_series = counts.pivot_table(
        _COUNT_COLUMN, index="segment", columns=["variable", "subject"], aggfunc="sum", fill_value=0
    )
    counts_by_variable = counts_by_series.T.groupby("variable").sum().T
    available_count = len(counts_by_series)
    is_selected = np.zeros(available_count, bool)
    midpoints = (np.arange(segment_count) + 0.5) * available_count / segment_count
    is_selected[midpoints.astype(int)] = True

    # A variable that is absent from the sample cannot be filled at all, so its coverage has no
    # limit. A subject that is absent is only not pooled.
    is_selected = _extend_selection(is_selected, counts_by_variable.to_numpy(), available_count)
    max_count = _MAX_GROWTH_FACTOR * segment_count
    is_selected = _extend_selection(is_selected, counts_by_series.to_numpy(), max_count)
    return counts_by_series.index.to_numpy()[is_selected]


def _extend_selection(
    is_selected: Bool[np.ndarray, "segments"],
    counts: Int[np.ndarray, "segments series"],
    max_count: int,
) -> Bool[np.ndarray, "segments"]:
    """Greedily add segments until each series has enough observations, up to `max_count` in all."""
    is_selected = is_selected.copy()
    required_counts = np.minimum(counts.max(axis=0), _MIN_OBSERVATIONS)
    is_sufficient = counts >= required_counts
    while is_selected.sum() < max_count:
        is_underrepresented = counts[is_selected].sum(axis=0) < required_counts
        if not is_underrepresented.any():
            break
        best_segment = is_sufficient[:, is_underrepresented].sum(axis=1).argmax()
        is_selected[best_segment] = True
    return is_selected


def _take_segments(
    rows: Rows,
    parser: PartitionParser,
    segments: BlockLayout,
    selected_segments: Int[np.ndarray, "selected"],
) -> Rows:
    """Return the rows of a partition that are in `selected_segments`."""
    row_segments = segments.assign_rows(parser.parse_keys(rows), len(rows.row_numbers))
    return rows.take(np.isin(row_segments, selected_segments))
