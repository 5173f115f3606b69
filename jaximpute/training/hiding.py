"""Random masks of the cells to hide in training, drawn on the device for one window at a time."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int, PRNGKeyArray

from jaximpute.ops import hash_rng

# The `hash_rng` streams of an example's key. `sampling.draw_index` uses streams 0 and 5.
_WINDOW_STREAM = 1
_POINT_STREAM = 2
_RUN_STREAM = 3
_GROUP_STREAM = 4
_GROUPED_PROBABILITY = 0.5


class Hiding(NamedTuple):
    """The cells to hide in one window and next to it.

    Attributes:
      cells: The mask of the cells to hide in the window.
      overhang: The number of rows by which each variable's hidden gap extends before and after
        the window.
    """

    cells: Bool[Array, "time variables"]
    overhang: Int[Array, "2 variables"]

    @classmethod
    def nothing(cls, length: int, variables: int) -> Hiding:
        """Return a `Hiding` that hides no cell of a window of shape ``(length, variables)``."""
        return cls(jnp.zeros((length, variables), bool), jnp.zeros((2, variables), jnp.int32))


@dataclasses.dataclass(frozen=True)
class GapMix:
    """The distribution of training masks: single cells, blocks in one variable, and outages.

    Attributes:
      rates: The range ``(low, high)`` of the rate at which a window hides single cells.
      skew: The rate is ``low + (high - low) * u ** skew``, with ``u`` uniform in [0, 1).
      blocks: The probability that a window has blocks.
      block_variables: The probability that a variable has a block, in a window with blocks.
      outages: The probability that a window has an outage, which hides all variables.
      longest: The maximum length of a block or an outage. Lengths are log-uniform, and may exceed
        the window.
      groups: For each variable, the index of the first variable in its co-missing group. In half
        of the windows, all variables of a group have the same mask.
    """

    rates: tuple[float, float] = (0.05, 0.9)
    skew: float = 1.0
    blocks: float = 0.0
    block_variables: float = 0.3
    outages: float = 0.0
    longest: int = 48
    groups: tuple[int, ...] = ()

    def draw(self, key: PRNGKeyArray, length: int, variable_count: int) -> Hiding:
        """Draw the cells to hide in a window of shape ``(length, variable_count)``."""
        hiding = self._draw_ungrouped(key, length, variable_count)
        if self.groups == tuple(range(len(self.groups))):
            return hiding
        is_grouped = hash_rng.sample_uniform(key, stream=_GROUP_STREAM) < _GROUPED_PROBABILITY
        return Hiding(
            cells=jnp.where(is_grouped, hiding.cells[:, self.groups], hiding.cells),
            overhang=jnp.where(is_grouped, hiding.overhang[:, self.groups], hiding.overhang),
        )

    def _draw_ungrouped(self, key: PRNGKeyArray, length: int, variable_count: int) -> Hiding:
        """Draw the cells to hide, ignoring `groups`."""
        min_rate, max_rate = self.rates
        rate_draw, block_draw, outage_draw = hash_rng.sample_uniform(key, (3,), _WINDOW_STREAM)
        point_draws = hash_rng.sample_uniform(key, (length, variable_count), _POINT_STREAM)
        point_mask = point_draws < min_rate + (max_rate - min_rate) * rate_draw**self.skew
        if not self.blocks and not self.outages:
            return Hiding.nothing(length, variable_count)._replace(cells=point_mask)

        # There is one candidate run for each variable's block, and a last one for the outage.
        run_count = variable_count + 1
        variable_draws, length_draws, start_draws = hash_rng.sample_uniform(
            key, (3, run_count), _RUN_STREAM
        )
        has_block = (block_draw < self.blocks) & (variable_draws < self.block_variables)
        is_block = jnp.arange(run_count) < variable_count
        is_active = jnp.where(is_block, has_block, outage_draw < self.outages)
        run_lengths = jnp.exp(length_draws * math.log(self.longest + 1)).astype(jnp.int32)
        # The start is uniform over all positions at which the run overlaps the window.
        starts = (start_draws * (length + run_lengths - 1)).astype(jnp.int32) - run_lengths + 1
        ends = starts + run_lengths

        steps = jnp.arange(length)[:, None]
        run_mask = is_active & (steps >= starts) & (steps < ends)
        overhang = jnp.where(is_active, jnp.maximum(jnp.stack([-starts, ends - length]), 0), 0)
        return Hiding(
            cells=point_mask | run_mask[:, :-1] | run_mask[:, -1:],
            overhang=jnp.maximum(overhang[:, :-1], overhang[:, -1:]),
        )


def is_hidden_in_window(
    steps: Int[Array, "lags time"], cells: Bool[Array, "time variables"]
) -> Bool[Array, "lags time variables"]:
    """Return `cells` at the rows `steps`, and False at the steps outside the window."""
    length = len(cells)
    is_inside = (steps >= 0) & (steps < length)
    return is_inside[..., None] & cells[steps.clip(0, length - 1)]


def is_in_overhang(
    steps: Int[np.ndarray | Array, "*batch lags time"],
    overhang: Int[np.ndarray | Array, "*batch 2 variables"],
    length: int,
) -> Bool[np.ndarray | Array, "*batch lags time variables"]:
    """Return whether each of `steps` lies outside the window and in a variable's hidden gap.

    Args:
      steps: Row indices relative to the window's first row, as a NumPy or a JAX array.
      overhang: As in `Hiding`.
      length: The number of rows in the window.
    """
    steps = steps[..., None]
    overhang_before = overhang[..., None, None, 0, :]
    overhang_after = overhang[..., None, None, 1, :]
    is_before = (steps < 0) & (steps >= -overhang_before)
    is_after = (steps >= length) & (steps < length + overhang_after)
    return is_before | is_after
