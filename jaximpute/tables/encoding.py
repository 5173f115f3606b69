"""Encodes a table's columns as the channels that the methods fill."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.errors import OptionError
from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel
from jaximpute.tables.bounds import resolve_bounds
from jaximpute.tables.inference.column_statistics import ColumnStatistics
from jaximpute.tables.inference.kinds import infer_kind
from jaximpute.tables.kinds import Categorical, Continuous
from jaximpute.tables.schema import Schema

Table = Float[np.ndarray, "rows columns"]


class Encoding(NamedTuple):
    """For each variable of a schema, its kind and the index of its first channel."""

    kinds: tuple[Continuous, ...]
    first_channels: Int[np.ndarray, "columns"]

    @classmethod
    def fit(cls, panel: Panel, schema: Schema, user_kinds: Mapping[str, str]) -> Encoding:
        """Infer the kind of each variable that `user_kinds` does not name."""
        labels = dict(schema.labels)
        kinds = []
        checksums = []
        for name, column in zip(schema.variables, split_columns(panel), strict=True):
            statistics = ColumnStatistics(column)
            if name not in labels:
                kinds.append(infer_kind(name, statistics, user_kinds.get(name)))
            elif user_kinds.get(name, "state") == "state":
                # The first label of a predictor is implied by the others.
                codes = range(1 if name in schema.predictors else 0, len(labels[name]))
                kinds.append(Categorical(levels=tuple(codes), ordered=False))
            else:
                raise OptionError(f"{name!r} holds text, so its kind can only be state.")
            signs = np.sign(statistics.changes).astype(np.int8)
            checksums.append((zlib.crc32(statistics.rows), zlib.crc32(signs)))
        # Random draws depend on a channel's index, so the order of the channels follows from the
        # observations, and not from names or units.
        order = sorted(range(len(kinds)), key=checksums.__getitem__)
        counts = np.array([kinds[index].channel_count for index in order])
        first_channels = np.empty(len(order), int)
        first_channels[order] = np.cumsum(counts) - counts
        return cls(tuple(kinds), first_channels)

    @property
    def channel_columns(self) -> Int[np.ndarray, "channels"]:
        """The column of each channel."""
        order = np.argsort(self.first_channels)
        return order.repeat([self.kinds[index].channel_count for index in order])

    @property
    def is_identity(self) -> Bool[np.ndarray, "channels"]:
        """Whether each channel is its column's observations, unchanged."""
        return np.array([kind.is_identity for kind in self.kinds])[self.channel_columns]

    @property
    def is_ordinal(self) -> Bool[np.ndarray, "channels"]:
        """Whether each channel is its column's observations, and their order has a meaning."""
        is_ordered_state = [isinstance(kind, Categorical) and kind.ordered for kind in self.kinds]
        return self.is_identity | np.array(is_ordered_state)[self.channel_columns]

    def get_channels(self, index: int) -> slice:
        """Return the channels of the column `index`."""
        first = self.first_channels[index]
        return slice(first, first + self.kinds[index].channel_count)

    def group_cells_by_column(self, gaps: Gaps) -> dict[int, Int[np.ndarray, "cells channels"]]:
        """Return, for each column that has any of `gaps`, the indices of its channels' cells."""
        cell_indices = dict(gaps.group_by_variable())
        return {
            index: cell_indices[first][:, None] + np.arange(self.kinds[index].channel_count)
            for index, first in enumerate(self.first_channels)
            if first in cell_indices
        }

    def encode(self, panel: Panel) -> Panel:
        """Return the panel of channels."""
        channels = np.empty((len(panel.values), len(self.channel_columns)), order="F")
        for index, column in enumerate(split_columns(panel)):
            channels[:, self.get_channels(index)] = self.kinds[index].encode(column)
        return panel.with_values(channels)

    def get_identity_range(self, panel: Panel) -> Float[np.ndarray, "2 channels"]:
        """Return the range of each channel that `is_identity`, and NaN for the others."""
        return np.where(self.is_identity, panel.value_range[:, self.channel_columns], np.nan)

    def find_unfillable_cells(self, panel: Panel) -> Bool[np.ndarray, "rows columns"]:
        """Return a mask of the cells that their column's kind cannot fill."""
        mask = np.zeros_like(panel.values, bool)
        for index, column in enumerate(split_columns(panel)):
            is_unfillable = self.kinds[index].find_unfillable_rows(column)
            if is_unfillable is not None:
                mask[:, index] = is_unfillable
        return mask

    def get_limits(
        self, panel: Panel, names: tuple[str, ...], bounds: Any
    ) -> Float[np.ndarray, "2 columns"]:
        """Return the user's `bounds`, or else the fitted limits that `panel` does not exceed."""
        low, high = np.array([(kind.low, kind.high) for kind in self.kinds]).T
        minimum, maximum = panel.value_range
        relaxed_low = np.where((minimum >= 0) & (low > 0), 0, -np.inf)
        low = np.where(minimum < low, relaxed_low, low)
        high = np.where(maximum > high, np.inf, high)
        return resolve_bounds(bounds, names, np.array([low, high]))


def split_columns(panel: Panel) -> Iterator[Panel]:
    """Yield a panel for each variable."""
    for index in range(panel.variable_count):
        yield panel.with_values(panel.values[:, index : index + 1])
