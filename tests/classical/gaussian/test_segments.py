"""The splitting of subjects into overlapping segments."""

import numpy as np
import pytest

from jaximpute.classical.gaussian.segments import OverlappingSegments
from jaximpute.panel import Panel


@pytest.mark.parametrize("lengths", [[1, 64, 65], [1000], [113, 7, 640]])
def test_from_nodes_covers_each_subject_with_segment_cores(lengths):
    node_count = sum(lengths)
    offsets = np.append(0, np.cumsum(lengths))
    nodes = Panel(np.zeros((node_count, 1)), np.arange(node_count, dtype=float), offsets)
    segments = OverlappingSegments.from_nodes(nodes, max_length=64)
    ends = segments.start + segments.length
    core_ends = np.append(segments.core_start[1:], node_count)

    assert (segments.length <= 64).all()
    assert segments.core_start[0] == 0
    assert (segments.start <= segments.core_start).all()
    assert (core_ends <= ends).all()
    assert (nodes.subject_of_row[segments.start] == nodes.subject_of_row[ends - 1]).all()
