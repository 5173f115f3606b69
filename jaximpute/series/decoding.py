"""Conversion of standardised channels back to a table's columns, in their original units."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.panel import Panel
from jaximpute.tables.encoding import Encoding, Table, split_columns
from jaximpute.tables.kinds import Channels
from jaximpute.tables.scaling import Scaling

# One standardised array for each channel.
ChannelColumns = Sequence[Float[np.ndarray, "rows"]]


@dataclasses.dataclass(frozen=True, eq=False)
class Decoder:
    """Merges decoded estimates with the observations of one table.

    It processes one column at a time, so that the intermediate arrays stay in the CPU cache.

    Attributes:
      panel: The table's observations, in their original units.
      limits: The range to which each column's estimates are clipped.
      filled_mask: The cells that get an estimate.
    """

    panel: Panel
    encoding: Encoding
    scaling: Scaling
    limits: Float[np.ndarray, "2 columns"]
    filled_mask: Bool[np.ndarray, "rows columns"]

    def decode_values(self, standardised: ChannelColumns) -> Table:
        """Return the observations, with the decoded `standardised` values in the filled cells."""
        values = np.empty(self.filled_mask.shape, order="F")
        all_rows = np.arange(len(values))
        for index, column in enumerate(split_columns(self.panel)):
            column_kind = self.encoding.kinds[index]
            limits = self.limits[:, index]
            is_filled = self.filled_mask[:, index]
            observations = column.values[:, 0]
            if not is_filled.any():
                values[:, index] = observations
            elif column_kind.is_identity:
                # Its cells decode independently, and a slice of all rows is faster than an index.
                channels = self._restore_channels(standardised, index, slice(None))
                decoded = column_kind.decode(channels, column, all_rows)
                if np.isfinite(limits).any():
                    decoded.clip(*limits, out=decoded)
                _select_into(values[:, index], is_filled, decoded, observations)
            else:
                rows = np.flatnonzero(is_filled)
                channels = self._restore_channels(standardised, index, rows)
                values[:, index] = observations
                values[rows, index] = column_kind.decode(channels, column, rows).clip(*limits)
        return values

    def decode_intervals(
        self, fill: ChannelColumns, lower: ChannelColumns, upper: ChannelColumns
    ) -> list[Table]:
        """Return the tables of lower and upper bounds. An observation is its own bound."""
        lower_table = self.panel.values.copy("K")
        upper_table = self.panel.values.copy("K")
        for index, column in enumerate(split_columns(self.panel)):
            rows = np.flatnonzero(self.filled_mask[:, index])
            if len(rows) == 0:
                continue
            # A marginal model's interval is not centred on the fill, so it may need extending.
            fill_channels = self._restore_channels(fill, index, rows)
            lower_bounds, upper_bounds = self.encoding.kinds[index].decode_interval(
                fill_channels,
                np.minimum(self._restore_channels(lower, index, rows), fill_channels),
                np.maximum(self._restore_channels(upper, index, rows), fill_channels),
                column,
                rows,
            )
            lower_table[rows, index] = lower_bounds.clip(*self.limits[:, index])
            upper_table[rows, index] = upper_bounds.clip(*self.limits[:, index])
        return [lower_table, upper_table]

    def _restore_channels(
        self, standardised: ChannelColumns, index: int, rows: np.ndarray | slice
    ) -> Channels:
        """Return the channels of column `index` at `rows`, with the scaling inverted."""
        channels = range(len(standardised))[self.encoding.get_channels(index)]
        restored = [
            self.scaling.restore_rounded(standardised[channel][rows], channel)
            for channel in channels
        ]
        if len(restored) == 1:
            return restored[0][:, None]
        return np.column_stack(restored)


def _select_into(
    output: Float[np.ndarray, "rows"],
    mask: Bool[np.ndarray, "rows"],
    if_true: Float[np.ndarray, "rows"],
    if_false: Float[np.ndarray, "rows"],
) -> None:
    """Write ``np.where(mask, if_true, if_false)`` of float64 arrays to `output`.

    It uses bit operations, because a random mask defeats the branch prediction of `np.where`.
    """
    false_bits = if_false.view(np.int64)
    bits = np.bitwise_xor(if_true.view(np.int64), false_bits, out=output.view(np.int64))
    bits *= mask
    bits ^= false_bits
