"""Blending of overlapping windows into one estimate per row, weighted towards window centres.

`blend_windows` runs on the device, with shapes that do not depend on the panel. The host only
computes a weight for each row of each window, and copies runs of blended rows into the result.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int


class Overlaps(NamedTuple):
    """The positions and blending weights of windows.

    A row is *covered* if it lies in any window. The covered rows are numbered consecutively.

    Attributes:
      starts: Each window's first row in the panel, in ascending order.
      sizes: Each window's number of rows, without padding.
      offsets: The index of each window's first row among the covered rows.
      weights: The weight of each step of each window, or 0 at padding. The weights of a covered row
        sum to 1.
    """

    starts: Int[np.ndarray, "windows"]
    sizes: Int[np.ndarray, "windows"]
    offsets: Int[np.ndarray, "windows"]
    weights: Float[np.ndarray, "windows time"]

    @classmethod
    def from_windows(
        cls, starts: Int[np.ndarray, "windows"], sizes: Int[np.ndarray, "windows"], length: int
    ) -> Overlaps:
        """Compute the offsets and weights of windows that are padded to `length` steps."""
        previous_ends = np.append(0, starts + sizes)[:-1]
        uncovered_row_counts = np.maximum(starts - previous_ends, 0).cumsum()
        offsets = starts - uncovered_row_counts

        steps = np.arange(length)
        taper = np.minimum(steps + 1, length - steps) ** 2.0
        weights = np.where(steps < sizes[:, None], taper, 0)
        covered_rows = offsets[:, None] + steps
        row_totals = np.bincount(covered_rows.ravel(), weights.ravel()).clip(min=1)
        normalised_weights = (weights / row_totals[covered_rows]).astype(np.float32)
        return cls(starts, sizes, offsets, normalised_weights)

    def select_windows(self, index: slice) -> Overlaps:
        """Return the consecutive windows at `index`, with offsets that start from 0."""
        offsets = self.offsets[index]
        return Overlaps(
            self.starts[index], self.sizes[index], offsets - offsets[:1], self.weights[index]
        )

    def add_rows(
        self,
        blended: Float[np.ndarray, "levels variables covered"],
        total: Float[np.ndarray, "levels variables rows"],
    ) -> None:
        """Add `blended`, a result of `blend_windows`, to the panel rows of `total`, in place."""
        # Windows with equal counts cover one contiguous run of rows, which is added as a slice.
        uncovered_row_counts = self.starts - self.offsets
        run_edges = np.flatnonzero(np.diff(uncovered_row_counts, prepend=-1, append=-1)).tolist()
        for first_window, end_window in itertools.pairwise(run_edges):
            start = self.starts[first_window]
            row_count = self.starts[end_window - 1] + self.sizes[end_window - 1] - start
            offset = self.offsets[first_window]
            total[..., start : start + row_count] += blended[..., offset : offset + row_count]


def blend_windows(
    quantiles: Float[Array, "windows time variables levels"],
    offsets: Int[Array, "windows"],
    weights: Float[Array, "windows time"],
) -> Float[Array, "levels variables windows*time"]:
    """Sum the weighted `quantiles` of each covered row.

    Args:
      quantiles: The model's output for each window.
      offsets: `Overlaps.offsets`, padded with zeros.
      weights: `Overlaps.weights`, padded with zeros.

    Returns:
      The sums in float32, with the covered rows on the last axis, followed by zeros.
    """
    window_count, length, variable_count, level_count = quantiles.shape
    row_count = window_count * length
    # Padding gets an out-of-bounds index, so that a NaN there is dropped.
    rows = jnp.where(weights > 0, offsets[:, None] + jnp.arange(length), row_count)
    terms = quantiles.reshape(window_count, length, -1).astype(jnp.float32) * weights[..., None]
    # A GPU scatter adds in a nondeterministic order. At the default overlap, the even windows and
    # the odd windows each give a row at most two terms, whose sum does not depend on the order.
    parity = jnp.arange(window_count)[:, None] % 2
    sums = jnp.zeros((2, row_count, terms.shape[-1]), jnp.float32)
    sums = sums.at[parity, rows].add(terms, mode="drop")
    return (sums[0] + sums[1]).reshape(row_count, variable_count, level_count).T
