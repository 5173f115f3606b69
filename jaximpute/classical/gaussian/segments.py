"""Splitting long series into overlapping segments, and batching segments by padded length."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped
from scipy.fft import next_fast_len

from jaximpute.panel import Panel

# A batch of about this many cells is solved within the CPU cache.
MAX_BATCH_CELLS = 2**18
# The maximum padding on each side of a segment, before the length is rounded up.
_MAX_PADDING = 48
# A segment's solution is not used within its length over this number of an overlapping end.
_MARGIN_DIVISOR = 8


class SegmentBatch(NamedTuple):
    """Segments that are padded to one length.

    Attributes:
      segments: Ascending indices into an `OverlappingSegments`.
      origin: The node index that corresponds to step 0, which lies in the padding.
      node: The node at each step. In the padding, it is the segment's nearest node.
      is_padding: Whether each step is padding, which the solver treats as missing cells.
    """

    segments: Int[np.ndarray, "segments"]
    origin: Int[np.ndarray, "segments"]
    node: Int[np.ndarray, "segments steps"]
    is_padding: Bool[np.ndarray, "segments steps"]

    def gather(
        self, array: Shaped[np.ndarray, "nodes variables"]
    ) -> Shaped[np.ndarray, "segments variables steps"]:
        """Return the rows of `array` at this batch's nodes, with time as the contiguous axis."""
        return np.ascontiguousarray(array[self.node].swapaxes(1, 2))


class OverlappingSegments(NamedTuple):
    """Ranges of nodes in ascending order, which overlap within a long subject.

    Attributes:
      start, length: The range of each segment.
      core_start: A segment's solution is used from this node up to the next segment's `core_start`.
    """

    start: Int[np.ndarray, "segments"]
    length: Int[np.ndarray, "segments"]
    core_start: Int[np.ndarray, "segments"]

    @classmethod
    def from_nodes(cls, nodes: Panel, max_length: int) -> OverlappingSegments:
        """Split each subject into the fewest equal segments of at most `max_length` nodes."""
        margin = max_length // _MARGIN_DIVISOR
        overlap = 2 * margin
        is_split = nodes.lengths > max_length
        core_lengths = nodes.lengths - overlap
        counts = np.where(is_split, _divide_ceil(core_lengths, max_length - overlap), 1)
        strides = np.where(is_split, _divide_ceil(core_lengths, counts), 0)
        lengths = np.where(is_split, strides + overlap, nodes.lengths)

        subject, index_in_subject = _enumerate_segments(counts)
        max_offsets = (nodes.lengths - lengths)[subject]
        subject_start = nodes.offsets[subject]
        start = subject_start + np.minimum(index_in_subject * strides[subject], max_offsets)
        core_start = np.where(index_in_subject > 0, start + margin, subject_start)
        return cls(start, lengths[subject], core_start)

    @classmethod
    def from_ranges(
        cls, starts: Int[np.ndarray, "subjects"], lengths: Int[np.ndarray, "subjects"], length: int
    ) -> OverlappingSegments:
        """Split each range of nodes into segments of `length` nodes, at a fixed stride.

        Lengthening a range at its end moves only its last segment.
        """
        margin = length // _MARGIN_DIVISOR
        stride = length - 2 * margin
        max_offsets = np.maximum(lengths - length, 0)
        subject, index_in_subject = _enumerate_segments(_divide_ceil(max_offsets, stride) + 1)
        offsets = index_in_subject * stride
        start = starts[subject] + np.minimum(offsets, max_offsets[subject])
        core_start = starts[subject] + np.where(index_in_subject > 0, offsets + margin, 0)
        return cls(start, np.minimum(lengths, length)[subject], core_start)

    def find_owners(self, node: Int[np.ndarray, "cells"]) -> Int[np.ndarray, "cells"]:
        """Return the index of the segment whose core contains each node."""
        return np.searchsorted(self.core_start, node, side="right") - 1

    def iterate_batches(
        self, segments: Int[np.ndarray, "selected"], variable_count: int
    ) -> Iterator[SegmentBatch]:
        """Yield the ascending indices `segments` in batches of about `MAX_BATCH_CELLS` cells.

        A segment's padded length depends only on its own length, so its solution is independent of
        the other segments.
        """
        unique_lengths, inverse = np.unique(self.length[segments], return_inverse=True)
        unique_padded_lengths = [_pad_length(length) for length in unique_lengths.tolist()]
        padded_lengths = np.array(unique_padded_lengths, int)[inverse]
        for padded_length in np.unique(padded_lengths).tolist():
            group = segments[padded_lengths == padded_length]
            cell_count = len(group) * padded_length * variable_count
            batch_count = min(len(group), _divide_ceil(cell_count, MAX_BATCH_CELLS))
            for batch_segments in np.array_split(group, batch_count):
                yield self._make_batch(batch_segments, padded_length)

    def _make_batch(self, segments: Int[np.ndarray, "batch"], padded_length: int) -> SegmentBatch:
        """Centre each of `segments` in `padded_length` steps."""
        start = self.start[segments]
        length = self.length[segments]
        left_padding = (padded_length - length) // 2
        offsets = np.arange(padded_length) - left_padding[:, None]
        clipped_offsets = offsets.clip(0, length[:, None] - 1)
        return SegmentBatch(
            segments=segments,
            origin=start - left_padding,
            node=start[:, None] + clipped_offsets,
            is_padding=offsets != clipped_offsets,
        )


def _enumerate_segments(
    counts: Int[np.ndarray, "subjects"],
) -> tuple[Int[np.ndarray, "segments"], Int[np.ndarray, "segments"]]:
    """Return each segment's subject, and its index among that subject's `counts` segments."""
    subject = np.repeat(np.arange(len(counts)), counts)
    first_segments = np.cumsum(counts) - counts
    return subject, np.arange(len(subject)) - first_segments[subject]


def _pad_length(length: int) -> int:
    """Return the padded length of a segment.

    The DCT reflects a series at its ends. Padding moves the reflection away from the observations.
    """
    min_length = length + 2 * int(np.clip(length // 6, 1, _MAX_PADDING))
    if min_length > 1024:
        return next_fast_len(min_length, real=True)
    # Round up to 2 or 3 significant bits, so that subjects of similar lengths share a batch.
    significant_bits = 2 if min_length < 128 else 3
    multiple = max(4, 2 ** (min_length.bit_length() - significant_bits))
    return _divide_ceil(min_length, multiple) * multiple


def _divide_ceil[T: (int, np.ndarray)](dividend: T, divisor: T | int) -> T:
    """Return the integer quotient, rounded up."""
    return -(-dividend // divisor)
