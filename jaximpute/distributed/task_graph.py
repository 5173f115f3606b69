"""The task graph that shuffles partitions into blocks, fills them, and shuffles the rows back."""

from __future__ import annotations

import collections
import operator
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import Delayed
from jaxtyping import Int

from jaximpute.distributed.anchors import select_anchors, select_candidates
from jaximpute.distributed.block_filling import BlockFiller, FilledRows
from jaximpute.distributed.blocks import BlockLayout, TableProfile, find_partitions, wrap_argument
from jaximpute.distributed.row_keys import PartitionParser, Rows
from jaximpute.errors import DataWarning, OptionError, warn

# No method reads further from a gap than this many steps, or this many of the shortest period.
_HALO_STEPS = 4096
_HALO_PERIODS = 4


class _PartitionRouting(NamedTuple):
    """The blocks that the rows of one partition go to.

    Attributes:
      owner_blocks: The blocks that fill any of its rows.
      reader_blocks: Those, and the blocks with any of its rows in their halo.
      anchor_candidates: Its rows that may be anchors.
    """

    owner_blocks: list[int]
    reader_blocks: list[int]
    anchor_candidates: Rows


class _Shard(NamedTuple):
    """The rows of one partition that one block fills, and those in that block's halo."""

    owned: Rows
    halo: Rows


def build_fill_tasks(
    partitions: Sequence[Delayed],
    example: pd.DataFrame,
    filler: BlockFiller,
    record_warnings: bool = False,
) -> list[Delayed]:
    """Build the tasks that fill a table. This reads every partition twice.

    Args:
      partitions: The tasks that compute the table's frames.
      example: A frame with the table's columns.
      filler: The model and its options.
      record_warnings: Whether to return warnings as notes instead of issuing them. This is not
        thread-safe, so it requires one thread per process.

    Returns:
      For each partition, the task that computes its `FilledRows`.

    Raises:
      DataError: If the table is empty, or its keys cannot be parsed in partitions.
      OptionError: If an option or the method cannot be applied to blocks.
    """
    if filler.add_rows and not filler.fitted.schema.time:
        raise OptionError(
            "add_rows=True, but absent timestamps cannot be added to a table that has no times."
        )
    parser = filler.parser.resolve_date_order(partitions, example)
    filler = filler._replace(parse_options=parser.parse_options)
    profile = TableProfile.compute(partitions, parser, example)
    layout = _choose_layout(profile, filler)

    numbered_partitions = profile.number_rows(partitions)
    shared_parser = wrap_argument(parser)
    shared_layout = wrap_argument(layout)
    routing_tasks = [
        dask.delayed(_route_partition)(rows, shared_parser, shared_layout)
        for rows in numbered_partitions
    ]
    routings = dask.compute(*routing_tasks)
    candidates = Rows.merge([routing.anchor_candidates for routing in routings])
    anchors = select_anchors(candidates, parser, layout)

    get_item = dask.delayed(operator.getitem)
    shards_by_block = collections.defaultdict(list)
    for rows, routing in zip(numbered_partitions, routings, strict=True):
        partition_shards = dask.delayed(_split_partition)(rows, shared_parser, shared_layout)
        for block in routing.reader_blocks:
            shards_by_block[block].append(get_item(partition_shards, block))

    # Tasks are passed as separate arguments, because Dask traverses the whole graph for each list.
    shared_filler = wrap_argument(filler)
    shared_offsets = wrap_argument(profile.partition_offsets)
    filled_blocks = {}
    for block, shards in shards_by_block.items():
        filled_blocks[block] = dask.delayed(_fill_block)(
            wrap_argument(anchors[block]), shared_filler, shared_offsets, record_warnings, *shards
        )

    empty_result = wrap_argument(filler.build_empty_result(example))
    tasks = []
    for partition, routing in enumerate(routings):
        results = [get_item(filled_blocks[block], partition) for block in routing.owner_blocks]
        tasks.append(dask.delayed(_merge_results)(*results) if results else empty_result)
    return tasks


def _choose_layout(profile: TableProfile, filler: BlockFiller) -> BlockLayout:
    """Divide the table by subject and time or, if pooling needs all subjects at once, by time."""
    schema = filler.fitted.schema
    ensemble = filler.fitted.ensemble
    shortest_period = min(schema.periods, default=0)
    max_halo_width = schema.step * max(_HALO_STEPS, _HALO_PERIODS * shortest_period)
    rows_per_block = profile.rows_per_block
    layout = BlockLayout.from_profile(profile, rows_per_block, max_halo_width, by_time=False)

    if schema.time and ensemble.pooling is not None:
        # A fitted trend is enough for a whole subject, but not for a fragment of one.
        splits_pooled_subjects = layout.has_split_subjects and profile.has_few_subjects
        if ensemble.pooling.has_subject_columns or splits_pooled_subjects:
            return BlockLayout.from_profile(profile, rows_per_block, max_halo_width, by_time=True)
    candidate = ensemble.candidates[-1]
    if layout.has_split_subjects and candidate.spec.requires_whole_subjects:
        raise OptionError(
            f"method={candidate.name!r} needs each subject whole, but a subject is too long for "
            f"blocks of {rows_per_block:,} rows. Choose another method."
        )
    return layout


def _route_partition(rows: Rows, parser: PartitionParser, layout: BlockLayout) -> _PartitionRouting:
    """Find the blocks that depend on a partition, which determine the edges of the graph."""
    keys = parser.parse_keys(rows)
    owner_blocks = np.unique(layout.assign_rows(keys, len(rows.row_numbers)))
    reader_blocks = np.union1d(owner_blocks, np.concatenate(layout.find_blocks(keys)))
    candidates = select_candidates(rows, keys, parser, layout)
    return _PartitionRouting(owner_blocks.tolist(), reader_blocks.tolist(), candidates)


def _split_partition(rows: Rows, parser: PartitionParser, layout: BlockLayout) -> dict[int, _Shard]:
    """Split a partition into a shard for each block that reads it."""
    keys = parser.parse_keys(rows)
    owned_indices = _group_indices(layout.assign_rows(keys, len(rows.row_numbers)))

    blocks = layout.find_blocks(keys)
    is_in_previous_halo = blocks.first != blocks.owner
    is_in_next_halo = blocks.last != blocks.owner
    halo_rows = np.concatenate([keys.index[is_in_previous_halo], keys.index[is_in_next_halo]])
    halo_blocks = np.concatenate([blocks.first[is_in_previous_halo], blocks.last[is_in_next_halo]])
    halo_indices = _group_indices(halo_blocks)

    no_indices = np.zeros(0, int)
    shards = {}
    for block in owned_indices.keys() | halo_indices.keys():
        owned = rows.take(owned_indices.get(block, no_indices))
        halo = rows.take(halo_rows[halo_indices.get(block, no_indices)])
        shards[block] = _Shard(owned, halo)
    return shards


def _fill_block(
    anchors: Rows,
    filler: BlockFiller,
    partition_offsets: Int[np.ndarray, "partitions+1"],
    record_warnings: bool,
    *shards: _Shard,
) -> dict[int, FilledRows]:
    """Fill the block that consists of `shards`, and split the result by partition."""
    block = Rows.merge([shard.owned for shard in shards])
    halo = Rows.merge([shard.halo for shard in shards])
    if record_warnings:
        with warnings.catch_warnings(record=True) as records:
            warnings.simplefilter("always", DataWarning)
            rows, counts, notes = filler.fill_block(block, halo, anchors, partition_offsets)
        notes += tuple(str(record.message) for record in records if record.category is DataWarning)
    else:
        rows, counts, notes = filler.fill_block(block, halo, anchors, partition_offsets)
        for note in notes:
            warn(note)

    indices_by_partition = _group_indices(find_partitions(rows.row_numbers, partition_offsets))
    count_partitions = counts.index.get_level_values("partition")
    return {
        partition: FilledRows(rows.take(indices), counts[count_partitions == partition], notes)
        for partition, indices in indices_by_partition.items()
    }


def _merge_results(*results: FilledRows) -> FilledRows:
    """Merge the rows, counts and distinct notes that one partition receives from its blocks."""
    rows = Rows.merge([result.rows for result in results])
    counts = pd.concat([result.counts for result in results]).groupby("variable", sort=False).sum()
    notes = dict.fromkeys(note for result in results for note in result.notes)
    return FilledRows(rows, counts, tuple(notes))


def _group_indices(labels: Int[np.ndarray, "rows"]) -> dict[int, Int[np.ndarray, "_group"]]:
    """Return the indices at which each distinct value of `labels` occurs."""
    groups = pd.Series(labels).groupby(labels)
    return {int(label): indices for label, indices in groups.indices.items()}
