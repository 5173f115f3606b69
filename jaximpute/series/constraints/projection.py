"""Projection of one table's fills, intervals and draws onto the fitted constraints."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.panel import Panel
from jaximpute.series.constraints import relations
from jaximpute.series.constraints.enforcement import Enforcement
from jaximpute.series.constraints.identity_cells import IdentityCells
from jaximpute.series.constraints.relations import Constraints, Identity, Order
from jaximpute.tables.encoding import Table
from jaximpute.tables.kinds import Categorical, Continuous

# A projected cell keeps this many digits below its column's scale. Further ones are solver noise.
_SIGNIFICANT_DIGITS = 8
# The fills of a one-hot group tie if none is 1. This weight lets the nearest observations decide.
_TIE_BREAK_WEIGHT = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Projector:
    """Moves the filled cells of one table as little as the constraints require.

    Attributes:
      panel: The table's observations, in their original units.
      kinds: The kind of each column.
      limits: The range of each column's fills, which takes precedence over the constraints.
      filled_mask: The cells that may move.
      is_causal: Whether later rows must not affect a cell.
    """

    panel: Panel
    kinds: Sequence[Continuous]
    constraints: Constraints
    limits: Float[np.ndarray, "2 columns"]
    filled_mask: Bool[np.ndarray, "rows columns"]
    is_causal: bool

    def project_values(self, values: Table) -> None:
        """Project the fills, or one draw, in place. NaN cells stay so, and constrain no other."""
        if self._identity_constraints.identities:
            self._project_identities(values)
        is_violated = np.zeros(len(values), bool)
        for lower, upper in self.constraints.orders:
            is_violated |= values[:, lower] > values[:, upper]
        if is_violated.any():
            self._project_orders(values, np.flatnonzero(is_violated))

    def project_intervals(self, bounds: Sequence[Table], fills: Table) -> None:
        """Narrow the lower and upper `bounds` in place. They contain the projected `fills`."""
        lower, upper = bounds
        self._include_fills(bounds, fills)
        if self._identity_constraints.identities:
            cells = self._select_cells(self._identity_constraints, np.zeros(len(self.kinds), bool))
            index = (cells.rows, cells.columns)
            shift_ranges = cells.build_system(fills).tighten_bounds(
                lower[index] - fills[index], upper[index] - fills[index], cells.compute_scales()
            )
            for bound, shifts in zip(bounds, shift_ranges, strict=True):
                shifted = self._round_cells(fills[index] + shifts, cells.columns)
                bound[index] = shifted.clip(*self._limits[:, cells.columns])
        all_rows = np.arange(len(fills))
        self._propagate_orders(lower, all_rows, is_upward=True)
        self._propagate_orders(upper, all_rows, is_upward=False)
        self._include_fills(bounds, fills)

    @functools.cached_property
    def _enforcement(self) -> Enforcement:
        return Enforcement.from_panel(self.panel, self.constraints, self.is_causal)

    @functools.cached_property
    def _is_integer(self) -> Bool[np.ndarray, "columns"]:
        return np.array([relations.is_integer(kind) for kind in self.kinds])

    @functools.cached_property
    def _limits(self) -> Float[np.ndarray, "2 columns"]:
        """`limits`, narrowed to the range of each categorical column's levels."""
        limits = self.limits.copy()
        for column in _list_columns(self.constraints.relations):
            kind = self.kinds[column]
            if isinstance(kind, Categorical):
                levels = np.append(kind.levels, self.panel.value_range[:, column])
                level_range = np.array([np.nanmin(levels), np.nanmax(levels)])
                limits[:, column] = level_range.clip(*limits[:, column])
        return limits

    @functools.cached_property
    def _identity_constraints(self) -> Constraints:
        """The identities to enforce, and the other constraints on their columns."""
        constraints = self.constraints
        if self.is_causal:
            identities = [each for each in constraints.identities if not any(each.is_difference)]
            constraints = constraints._replace(identities=tuple(identities), totals=())
        columns = set(_list_columns(constraints.identities))
        orders = [order for order in constraints.orders if not columns.isdisjoint(order.columns)]
        return constraints._replace(orders=tuple(orders))

    def _select_cells(
        self, constraints: Constraints, is_fixed: Bool[np.ndarray, "columns"]
    ) -> IdentityCells:
        """Return the filled cells in the columns of `constraints`, except where `is_fixed`."""
        rows_by_column = {
            column: np.flatnonzero(self.filled_mask[:, column] & ~is_fixed[column])
            for column in _list_columns(constraints.relations)
        }
        return IdentityCells(
            self.panel, constraints, self._enforcement, self._limits, rows_by_column, self.is_causal
        )

    def _project_identities(self, values: Table) -> None:
        """Solve for all cells, and then again for the real ones, once the integers are rounded."""
        constraints = self._identity_constraints
        cells = self._select_cells(constraints, np.zeros(len(self.kinds), bool))
        self._shift_cells(values, cells)
        if 0 < self._is_integer[cells.columns].sum() < len(cells.columns):
            self._shift_cells(values, self._select_cells(constraints, self._is_integer))

    def _shift_cells(self, values: Table, cells: IdentityCells) -> None:
        system = cells.build_system(values)
        if not system.is_equation.any():
            return
        is_binary = np.array([relations.is_binary(kind) for kind in self.kinds])[cells.columns]
        scales = np.where(is_binary, 1, cells.compute_scales())
        initial_shifts = np.where(is_binary, _TIE_BREAK_WEIGHT * cells.weigh_neighbours(), 0)
        shifted_system = system._replace(targets=system.targets - system.matrix @ initial_shifts)
        shifts = initial_shifts + shifted_system.solve(scales)
        if self._is_integer[cells.columns].any():
            shifts = system.round_shifts(shifts, self._is_integer[cells.columns])

        is_moved = shifts != 0
        rows = cells.rows[is_moved]
        columns = cells.columns[is_moved]
        shifted = self._round_cells(values[rows, columns] + shifts[is_moved], columns)
        values[rows, columns] = shifted.clip(*self._limits[:, columns])

    def _project_orders(self, values: Table, rows: Int[np.ndarray, "selected"]) -> None:
        """Average the lowest and the highest repair of `rows`, which satisfies the orders too."""
        original = np.asfortranarray(values[rows])
        repairs = [original.copy("F"), original.copy("F")]
        for repair, is_upward in zip(repairs, (True, False), strict=True):
            self._propagate_orders(repair, rows, is_upward)
            self._propagate_orders(repair, rows, not is_upward)
        projected = np.asfortranarray((repairs[0] + repairs[1]) / 2)
        positions, columns = np.nonzero((repairs[0] != repairs[1]) & ~np.isnan(projected))
        projected[positions, columns] = self._round_cells(projected[positions, columns], columns)
        # Rounding can reverse two cells that were equal.
        self._propagate_orders(projected, rows, is_upward=True)
        self._propagate_orders(projected, rows, is_upward=False)
        values[rows] = np.where(self.filled_mask[rows], projected, original)

    def _propagate_orders(
        self, values: Table, rows: Int[np.ndarray, "selected"], is_upward: bool
    ) -> None:
        """Raise each filled cell to the columns below it, or lower it to those above, in place.

        Args:
          values: The cells of `rows`.
          rows: Their rows in the panel.
          is_upward: Whether to raise the cells.
        """
        orders = self.constraints.orders if is_upward else self.constraints.orders[::-1]
        round_outwards = np.ceil if is_upward else np.floor
        has_moved = True
        while has_moved:
            has_moved = False
            for order in orders:
                source, target = order if is_upward else order[::-1]
                positions = np.flatnonzero(values[:, order.lower] > values[:, order.upper])
                positions = positions[self.filled_mask[rows[positions], target]]
                if len(positions) == 0:
                    continue
                positions = positions[self._enforcement.is_enforced(order, rows[positions])]
                moved = values[positions, source]
                if self._is_integer[target]:
                    moved = round_outwards(moved)
                moved = moved.clip(*self._limits[:, target])
                has_moved |= bool((moved != values[positions, target]).any())
                values[positions, target] = moved

    def _include_fills(self, bounds: Sequence[Table], fills: Table) -> None:
        lower, upper = bounds
        for column in _list_columns(self.constraints.relations):
            np.minimum(lower[:, column], fills[:, column], out=lower[:, column])
            np.maximum(upper[:, column], fills[:, column], out=upper[:, column])

    def _round_cells(
        self, cells: Float[np.ndarray, "cells"], columns: Int[np.ndarray, "cells"]
    ) -> Float[np.ndarray, "cells"]:
        """Round each cell to an integer or to `_SIGNIFICANT_DIGITS`, as its column requires."""
        decimals = _SIGNIFICANT_DIGITS - np.ceil(np.log10(self.constraints.scales))
        multipliers = 10 ** np.where(self._is_integer, 0, decimals.clip(0, 300))[columns]
        return np.rint(cells * multipliers) / multipliers + 0.0


def _list_columns(constraints: Sequence[Identity | Order]) -> list[int]:
    """Return the distinct columns of `constraints`, in ascending order."""
    return sorted(set(itertools.chain.from_iterable(each.columns for each in constraints)))
