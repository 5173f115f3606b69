"""Division of a table into blocks that fit in memory, whatever the order of its rows.

Blocks are ranges of (subject, time) or, if subjects are pooled, of time alone. Their boundaries are
quantiles of a random sample of the rows' keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from jaxtyping import Bool, Float, Int

from jaximpute.distributed.row_keys import (
    TIME,
    PartitionParser,
    Rows,
    encode_sort_keys,
    rank_subjects,
)
from jaximpute.errors import DataError
from jaximpute.tables.limits import MAX_VARIABLES

# Filling this many cells takes about 1 GB of memory.
BLOCK_CELLS = 2**22
_SAMPLED_KEYS_PER_BLOCK = 1024
# A halo is at most this fraction of a block. A subject with fewer rows than that is never split.
_MAX_HALO_FRACTION = 1 / 8
# With fewer sampled keys than this per subject, the sample may have missed many subjects.
_MIN_SAMPLED_KEYS_PER_SUBJECT = 8


class TableProfile(NamedTuple):
    """The size of a table and the distribution of its keys, from one pass over its partitions.

    Attributes:
      partition_offsets: The number of each partition's first row, followed by the row count.
      sampled_keys: The key frame of a uniform random sample of the rows.
      rows_per_block: The number of rows that hold `BLOCK_CELLS` cells.
      variable_count: The number of variables or, before a fit, an estimate of it.
    """

    partition_offsets: Int[np.ndarray, "partitions+1"]
    sampled_keys: pd.DataFrame
    rows_per_block: int
    variable_count: int

    @classmethod
    def compute(
        cls, partitions: Sequence[Delayed], parser: PartitionParser, example: pd.DataFrame
    ) -> TableProfile:
        """Read every partition once.

        Args:
          partitions: The tasks that compute the table's frames.
          parser: The parser of their keys.
          example: A frame with the table's columns and, in long format, some of its variables.

        Returns:
          The profile.

        Raises:
          DataError: If the table has no rows, or its headers are its times.
        """
        if parser.schema.across:
            raise DataError(
                "Time runs across this table's headers, so it cannot be filled in partitions. "
                "Melt it to a row for each subject and time."
            )
        rows_per_block = max(1, BLOCK_CELLS // example.shape[1])
        rows_per_key = max(1, rows_per_block // _SAMPLED_KEYS_PER_BLOCK)
        shared_parser = wrap_argument(parser)
        tasks = [
            dask.delayed(_sample_keys)(partition, shared_parser, rows_per_key, seed)
            for seed, partition in enumerate(partitions)
        ]

        offsets = [0]
        key_frames = []
        for row_count, keys in dask.compute(*tasks):
            if not parser.schema.time:  # The times are row numbers within the partition.
                keys = keys.assign(**{TIME: keys[TIME] + offsets[-1]})
            key_frames.append(keys)
            offsets.append(offsets[-1] + row_count)
        if offsets[-1] == 0:
            raise DataError("The table has no rows.")

        non_empty_frames = [keys for keys in key_frames if len(keys)]
        sampled_keys = pd.concat(non_empty_frames or key_frames[:1], ignore_index=True)
        variable_count = len(parser.schema.variables)
        if variable_count == 0:
            variable_count = sum(1 for _ in parser.iter_observed_masks(example))
        return cls(np.array(offsets), sampled_keys, rows_per_block, max(variable_count, 1))

    @property
    def row_count(self) -> int:
        """The number of rows in the table."""
        return int(self.partition_offsets[-1])

    @property
    def subject_count(self) -> int:
        """The number of subjects in `sampled_keys`."""
        return int(rank_subjects(self.sampled_keys).max(initial=0)) + 1

    @property
    def has_few_subjects(self) -> bool:
        """Whether the subjects are few enough to be pooled as the columns of one series."""
        max_pooled_subjects = MAX_VARIABLES / self.variable_count
        max_countable_subjects = len(self.sampled_keys) / _MIN_SAMPLED_KEYS_PER_SUBJECT
        return self.subject_count <= min(max_pooled_subjects, max_countable_subjects)

    def number_rows(self, partitions: Sequence[Delayed]) -> list[Delayed]:
        """Return tasks that compute each of `partitions` as `Rows`."""
        offsets = self.partition_offsets[:-1].tolist()
        return [
            dask.delayed(Rows.from_partition)(partition, offset)
            for partition, offset in zip(partitions, offsets, strict=True)
        ]


class BlockIndices(NamedTuple):
    """For each row, the block that fills it, and the range of blocks that read it.

    `first` or `last` differs from `owner` if the row is in the halo of an adjacent block.
    """

    owner: Int[np.ndarray, "rows"]
    first: Int[np.ndarray, "rows"]
    last: Int[np.ndarray, "rows"]


class BlockLayout(NamedTuple):
    """The key ranges of the blocks: block ``i`` starts at boundary ``i - 1`` and ends before ``i``.

    Attributes:
      boundaries: A sorted key frame, without id columns if the blocks are ranges of time alone. A
        boundary between two subjects has the time ``-inf``.
      halo_widths: For each boundary, the time by which both adjacent blocks read across it.
    """

    boundaries: pd.DataFrame
    halo_widths: Float[np.ndarray, "boundaries"]

    @classmethod
    def from_profile(
        cls, profile: TableProfile, rows_per_block: int, max_halo_width: float = 0, *, by_time: bool
    ) -> BlockLayout:
        """Choose boundaries that give the blocks about equal numbers of rows.

        Args:
          profile: The table's sampled keys and size.
          rows_per_block: The target size of a block.
          max_halo_width: The upper limit of `halo_widths`.
          by_time: Whether a block holds all subjects for a range of time.

        Returns:
          The layout.
        """
        keys = profile.sampled_keys[[TIME]] if by_time else profile.sampled_keys
        (sort_keys,) = encode_sort_keys(keys)
        keys = keys.iloc[np.argsort(sort_keys, kind="stable")]
        block_count = math.ceil(profile.row_count / rows_per_block)
        boundary_indices = np.unique(np.arange(1, block_count) * len(keys) // block_count)
        boundary_indices = boundary_indices[boundary_indices > 0]

        # A boundary moves back to the start of its subject if that is within a halo's length.
        halo_key_count = max(1, int(_MAX_HALO_FRACTION * len(keys) / block_count))
        halo_start_indices = np.maximum(boundary_indices - halo_key_count, 0)
        subjects = rank_subjects(keys)
        splits_subject = subjects[halo_start_indices] == subjects[boundary_indices]

        times = keys[TIME].to_numpy()
        boundary_times = np.where(splits_subject, times[boundary_indices], -np.inf)
        boundaries = keys.iloc[boundary_indices].assign(**{TIME: boundary_times})
        halo_widths = times[boundary_indices] - times[halo_start_indices]
        halo_widths = np.where(splits_subject, np.minimum(halo_widths, max_halo_width), 0)
        is_distinct = ~boundaries.duplicated().to_numpy()
        return cls(boundaries[is_distinct].reset_index(drop=True), halo_widths[is_distinct])

    @property
    def block_count(self) -> int:
        """The number of blocks."""
        return len(self.boundaries) + 1

    @property
    def has_split_subjects(self) -> bool:
        """Whether any boundary lies within a subject."""
        return bool(np.isfinite(self.boundaries[TIME]).any())

    def find_blocks(self, keys: pd.DataFrame) -> BlockIndices:
        """Return the blocks that fill and read each row of the key frame `keys`."""
        sort_keys, boundaries = encode_sort_keys(keys[self.boundaries.columns], self.boundaries)
        owner = np.searchsorted(boundaries, sort_keys, side="right")
        # By block, the end of the previous block's halo and the start of the next block's. NaN
        # stands for a block that does not exist, and compares false.
        previous_halo_ends = np.append(np.nan, boundaries + 1j * self.halo_widths)
        next_halo_starts = np.append(boundaries - 1j * self.halo_widths, np.nan)
        with np.errstate(invalid="ignore"):
            is_in_previous_halo = sort_keys < previous_halo_ends[owner]
            is_in_next_halo = sort_keys >= next_halo_starts[owner]
        first = np.where(is_in_previous_halo, owner - 1, owner)
        last = np.where(is_in_next_halo, owner + 1, owner)
        return BlockIndices(owner, first, last)

    def assign_rows(self, keys: pd.DataFrame, row_count: int) -> Int[np.ndarray, "rows"]:
        """Return the block that fills each of a partition's `row_count` rows.

        A row with blank keys, which is absent from `keys`, gets the block of the preceding row.
        """
        owners = pd.Series(self.find_blocks(keys).owner, index=keys.index, dtype=float)
        return owners.reindex(range(row_count)).ffill().bfill().fillna(0).to_numpy(int)

    def is_subject_split(self, keys: pd.DataFrame) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the rows of `keys` whose subject contains a boundary."""
        sort_keys, boundaries = encode_sort_keys(keys[self.boundaries.columns], self.boundaries)
        split_subjects = boundaries.real[np.isfinite(boundaries.imag)]
        return np.isin(sort_keys.real, split_subjects)


def wrap_argument(value: object) -> Delayed:
    """Wrap `value` as one graph node. Dask would otherwise unpack it, and copy it to each task."""
    return dask.delayed(value, traverse=False)


def find_partitions(
    row_numbers: Int[np.ndarray, "rows"], partition_offsets: Int[np.ndarray, "partitions+1"]
) -> Int[np.ndarray, "rows"]:
    """Return the index of the partition that contains each of `row_numbers`."""
    return np.searchsorted(partition_offsets, row_numbers, side="right") - 1


def _sample_keys(
    frame: pd.DataFrame, parser: PartitionParser, rows_per_key: int, seed: int
) -> tuple[int, pd.DataFrame]:
    """Return the row count of a partition, and the keys of about one row in `rows_per_key`."""
    keys = parser.parse_keys(Rows.from_partition(frame, 0))
    # Sample at random: a fixed stride aliases with interleaved subjects.
    is_sampled = np.random.default_rng(seed).integers(rows_per_key, size=len(keys)) == 0
    return len(frame), keys[is_sampled]
