"""Paired comparison of two methods on the same held-out observations."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int


def compute_paired_z_scores(
    gains: Float[np.ndarray, "cells"],
    clusters: Int[np.ndarray, "cells"],
    group: Int[np.ndarray, "cells"] | int = 0,
    group_count: int = 1,
) -> Float[np.ndarray, "groups"]:
    """Return the z-score of each group's total gain under a sign-flip test of its clusters.

    Args:
      gains: The reduction in each cell's error from one method to the other.
      clusters: An id shared by cells whose errors are correlated.
      group: Each cell's group index. By default there is one group.
      group_count: The number of groups.

    Returns:
      The total gain, divided by its standard deviation if each cluster's sign were random.
    """
    cell_keys = clusters.astype(np.int64) * group_count + group
    cluster_keys, cluster_index = np.unique(cell_keys, return_inverse=True)
    cluster_gains = np.bincount(cluster_index, gains, len(cluster_keys))
    cluster_group = cluster_keys % group_count
    total_gains = np.bincount(cluster_group, cluster_gains, group_count)
    null_variances = np.bincount(cluster_group, cluster_gains**2, group_count)
    return total_gains / np.sqrt(null_variances + 1e-12)
