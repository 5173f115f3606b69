"""Selection of the windows that cover the cells to estimate."""

from __future__ import annotations

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from jaximpute.panel import Panel
from jaximpute.training.mesh import create_local_mesh, replicate
from jaximpute.training.store import Store


class Windows(NamedTuple):
    """Windows of a panel that cover the cells to estimate.

    Attributes:
      store: The panel, replicated on this host's devices.
      starts: The first row of each window, in ascending order.
      sizes: The number of rows in each window, without padding.
      length: The number of rows in each window, with padding.
      target_mask: The mask of the cells to estimate.
    """

    store: Store
    starts: Int[np.ndarray, "windows"]
    sizes: Int[np.ndarray, "windows"]
    length: int
    target_mask: Bool[np.ndarray, "rows variables"]

    @classmethod
    def from_panel(
        cls,
        panel: Panel,
        length: int,
        target_mask: Bool[np.ndarray, "rows variables"],
        overlap: int = 2,
    ) -> Windows:
        """Tile each subject with windows, and drop those without a cell in `target_mask`.

        Args:
          panel: The standardised data.
          length: The number of rows in a window.
          target_mask: The mask of the cells to estimate.
          overlap: The approximate number of windows that contain each row of a long series.

        Returns:
          The windows. The last one of a subject ends at the subject's last row.
        """
        stride = max(1, length // overlap)
        last_offsets = np.maximum(panel.lengths - length, 0)
        window_counts = (last_offsets + stride - 1) // stride + 1
        subjects = np.repeat(np.arange(len(window_counts)), window_counts)
        first_window_indices = np.cumsum(window_counts) - window_counts
        indices_in_subject = np.arange(len(subjects)) - first_window_indices[subjects]
        offsets_in_subject = np.minimum(indices_in_subject * stride, last_offsets[subjects])
        starts = panel.offsets[subjects] + offsets_in_subject
        sizes = np.minimum(panel.lengths[subjects], length)

        cumulative_target_rows = np.concatenate([[0], np.cumsum(target_mask.any(axis=1))])
        has_target = cumulative_target_rows[starts + sizes] > cumulative_target_rows[starts]
        store = Store.of(panel, with_neighbours=bool(last_offsets.any()))
        with jax.set_mesh(None):
            store = replicate(store, create_local_mesh())
        return cls(store, starts[has_target], sizes[has_target], length, target_mask)
