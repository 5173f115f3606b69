"""The kinds of column. Each encodes a column as channels, and decodes the filled channels.

| Kind   | Encoding                             | Decoding                                    |
|--------|--------------------------------------|---------------------------------------------|
| amount | itself                               | itself                                      |
| count  | itself                               | the nearest integer                         |
| state  | itself, or an indicator of each code | the nearest level, or the likeliest code    |
| angle  | its sine and cosine                  | their direction                             |
| total  | itself, without its resets           | non-decreasing, and between the gap's ends  |
"""

from __future__ import annotations

import dataclasses
from typing import ClassVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.panel import Panel
from jaximpute.tables.thresholds import RESET_FRACTION

Channels = Float[np.ndarray, "cells channels"]
Cells = Float[np.ndarray, "cells"]
Rows = Int[np.ndarray, "cells"]

KINDS = ("amount", "count", "state", "angle", "total")


@dataclasses.dataclass(frozen=True)
class Continuous:
    """Any number from `low` to `high`. The other kinds extend it.

    In every method, `column` is a panel of one variable, and `rows` are sorted gaps in it.

    Attributes:
      name: The kind's value in the option `kinds`.
      is_identity: Whether the one channel is the observations, which may therefore have spikes.
    """

    low: float = -np.inf
    high: float = np.inf

    name: ClassVar[str] = "amount"
    is_identity: ClassVar[bool] = True

    @property
    def channel_count(self) -> int:
        """The number of channels."""
        return 1

    def encode(self, column: Panel) -> Channels:
        """Return the channels of every row."""
        return column.values

    def decode(self, channels: Channels, column: Panel, rows: Rows) -> Cells:
        """Return the values at `rows`, given their channels."""
        return channels[:, 0]

    def decode_interval(
        self, fill: Channels, lower: Channels, upper: Channels, column: Panel, rows: Rows
    ) -> list[Cells]:
        """Return the bounds of the interval at `rows`, given those of each channel."""
        return [self.decode(bound, column, rows) for bound in (lower, upper)]

    def compute_error(self, fill: Channels, truth: Channels) -> Cells:
        """Return the absolute error of each fill, in the column's units."""
        return np.abs(fill - truth)[:, 0]

    def find_unfillable_rows(self, column: Panel) -> Bool[np.ndarray, "rows"] | None:
        """Return a mask of the rows whose gaps must stay, or None if the kind has none."""
        return None

    def describe(self) -> str:
        """Return what restricts the fills, for a report."""
        limits = []
        if self.low not in (0, -np.inf):
            limits.append(f"at least {self.low:.10g}")
        if self.high < np.inf:
            limits.append(f"at most {self.high:.10g}")
        return " and ".join(limits)


@dataclasses.dataclass(frozen=True)
class Count(Continuous):
    """An integer."""

    name: ClassVar[str] = "count"

    def decode(self, channels: Channels, column: Panel, rows: Rows) -> Cells:
        return np.rint(channels[:, 0])

    def decode_interval(
        self, fill: Channels, lower: Channels, upper: Channels, column: Panel, rows: Rows
    ) -> list[Cells]:
        """Return the range of the integers within the interval, extended to include the fill."""
        value = self.decode(fill, column, rows)
        return [np.minimum(np.ceil(lower[:, 0]), value), np.maximum(np.floor(upper[:, 0]), value)]

    def compute_error(self, fill: Channels, truth: Channels) -> Cells:
        return np.abs(np.rint(fill) - truth)[:, 0]


@dataclasses.dataclass(frozen=True)
class Categorical(Continuous):
    """One of a few `levels`, which are `ordered` like set points, or are unordered codes."""

    levels: tuple[float, ...] = ()
    ordered: bool = True

    name: ClassVar[str] = "state"
    is_identity: ClassVar[bool] = False

    @property
    def channel_count(self) -> int:
        return 1 if self.ordered else len(self.levels)

    def encode(self, column: Panel) -> Channels:
        if self.ordered:
            return column.values
        return np.where(column.observed, column.values == self.levels, np.nan)

    def decode(self, channels: Channels, column: Panel, rows: Rows) -> Cells:
        if self.ordered:
            levels = np.union1d(self.levels, column.values[column.observed])
            return _round_to_levels(levels, channels[:, 0])
        codes = np.array(self.levels)[channels.argmax(1)]
        # A code that was not fitted has no channel, so only the nearest observation suggests it.
        before, after = (side[rows, 0] for side in column.neighbours)
        is_after_nearer = (before < 0) | ((after >= 0) & (after - rows < rows - before))
        nearest_rows = np.where(is_after_nearer, after, before)
        nearest = column.values[nearest_rows, 0]
        is_new = ~np.isin(nearest, self.levels) & (nearest_rows >= 0) & (channels.max(1) < 0.5)
        return np.where(np.isnan(channels[:, 0]), np.nan, np.where(is_new, nearest, codes))

    def decode_interval(
        self, fill: Channels, lower: Channels, upper: Channels, column: Panel, rows: Rows
    ) -> list[Cells]:
        """Return, for unordered codes, the minimum and the maximum of the plausible ones."""
        if self.ordered:
            return super().decode_interval(fill, lower, upper, column, rows)
        value = self.decode(fill, column, rows)[:, None]
        plausible = np.where(np.isnan(upper), np.nan, np.where(upper >= 0.5, self.levels, value))
        return [np.minimum(plausible, value).min(1), np.maximum(plausible, value).max(1)]

    def compute_error(self, fill: Channels, truth: Channels) -> Cells:
        """Return, for unordered codes, 1 where the fill is wrong and 0 elsewhere."""
        if self.ordered:
            return np.abs(_round_to_levels(np.array(self.levels), fill[:, 0]) - truth[:, 0])
        return (fill.argmax(1) != truth.argmax(1)).astype(float)

    def describe(self) -> str:
        return f"one of {len(self.levels)} {'levels' if self.ordered else 'codes'}"


@dataclasses.dataclass(frozen=True)
class Angle(Continuous):
    """A direction, from `start` to one `period` later."""

    start: float = 0.0
    period: float = 360.0

    name: ClassVar[str] = "angle"
    is_identity: ClassVar[bool] = False

    @property
    def channel_count(self) -> int:
        return 2

    def encode(self, column: Panel) -> Channels:
        radians = column.values * (2 * np.pi / self.period)
        return np.hstack([np.sin(radians), np.cos(radians)])

    def decode(self, channels: Channels, column: Panel, rows: Rows) -> Cells:
        return self._wrap(self._compute_direction(channels))

    def decode_interval(
        self, fill: Channels, lower: Channels, upper: Channels, column: Panel, rows: Rows
    ) -> list[Cells]:
        """Return the ends of an arc. The lower is the larger number if the arc crosses `start`."""
        # The channels' interval is a chord of the circle through the fill. That circle shrinks as
        # the direction becomes uncertain.
        chord = np.hypot(*((upper - lower) / 2).T) / np.maximum(np.hypot(*fill.T), 1e-9)
        half_arc = np.arcsin(np.minimum(chord / 2, 1 - 1e-7)) / np.pi * self.period
        direction = self._compute_direction(fill)
        return [self._wrap(direction - half_arc), self._wrap(direction + half_arc)]

    def compute_error(self, fill: Channels, truth: Channels) -> Cells:
        difference = self._compute_direction(fill) - self._compute_direction(truth)
        return np.abs(wrap_difference(difference, self.period))

    def describe(self) -> str:
        return f"wraps from {self.start + self.period:.4g} to {self.start:.4g}"

    def _compute_direction(self, channels: Channels) -> Cells:
        return np.arctan2(*channels.T) * (self.period / (2 * np.pi))

    def _wrap(self, angles: Cells) -> Cells:
        return np.round(self.start + (np.round(angles, 4) - self.start) % self.period, 4)


@dataclasses.dataclass(frozen=True)
class Cumulative(Continuous):
    """A running total, which may be reset. It `is_integer` if it counts things."""

    is_integer: bool = False

    name: ClassVar[str] = "total"
    is_identity: ClassVar[bool] = False

    def encode(self, column: Panel) -> Channels:
        return column.values + _sum_resets(column)[:, None]

    def decode(self, channels: Channels, column: Panel, rows: Rows) -> Cells:
        values = channels[:, 0] - _sum_resets(column)[rows]
        before, after = _get_adjacent_values(column)[:, rows]
        # Sorting within each gap makes it non-decreasing, and moves no value that was in order.
        starts_gap = np.diff(rows, prepend=-2) > 1
        starts_gap |= np.diff(column.subject_of_row[rows], prepend=-1) > 0
        sorted_values = values[np.lexsort((values, np.cumsum(starts_gap)))]
        keeps_order = np.isnan(values) | np.isnan(sorted_values) | (after < before)
        values = np.where(keeps_order, values, sorted_values)
        low, high = np.where(after < before, [after, before], [before, after])
        values = values.clip(np.nan_to_num(low, nan=-np.inf), np.nan_to_num(high, nan=np.inf))
        return np.rint(values) if self.is_integer else values

    def find_unfillable_rows(self, column: Panel) -> Bool[np.ndarray, "rows"]:
        return is_reset(*_get_adjacent_values(column))

    def describe(self) -> str:
        return "never falls"


def is_reset(before: Cells, after: Cells) -> Bool[np.ndarray, "cells"]:
    """Return a mask of the pairs of values between which a total was reset."""
    return (after >= 0) & (after < RESET_FRACTION * before)


def wrap_difference(difference: Cells, period: float) -> Cells:
    """Return the signed length of the shorter arc."""
    return (difference + period / 2) % period - period / 2


def _sum_resets(column: Panel) -> Float[np.ndarray, "rows"]:
    """Return what each row's subject had accumulated before its latest reset."""
    previous = np.roll(_get_adjacent_values(column)[0], 1)
    previous[column.offsets[:-1]] = np.nan
    totals = np.cumsum(np.where(is_reset(previous, column.values[:, 0]), previous, 0))
    return totals - totals[column.offsets[column.subject_of_row]]


def _get_adjacent_values(column: Panel) -> Float[np.ndarray, "2 rows"]:
    """Return the observation at or before each row, and at or after it. NaN if there is none."""
    rows = np.array(column.neighbours)[..., 0]
    return np.where(rows >= 0, column.values[rows, 0], np.nan)


def _round_to_levels(levels: Float[np.ndarray, "levels"], values: Cells) -> Cells:
    indices = np.searchsorted((levels[1:] + levels[:-1]) / 2, values)
    return np.where(np.isnan(values), np.nan, levels[indices])
