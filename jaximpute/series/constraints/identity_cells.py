"""The filled cells that a table's identities couple, as the unknowns of a linear system."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaximpute.panel import Panel
from jaximpute.series.constraints import relations
from jaximpute.series.constraints.enforcement import Enforcement, get_neighbours
from jaximpute.series.constraints.linear_system import Cells, LinearSystem
from jaximpute.series.constraints.relations import Constraints, Term
from jaximpute.tables.encoding import Table


@dataclasses.dataclass(frozen=True, eq=False)
class IdentityCells:
    """The cells to project, numbered column by column.

    Attributes:
      panel: The table's observations.
      constraints: The identities, and the orders that share a column with one.
      limits: The range of each column's fills.
      rows_by_column: For each column of `constraints`, the rows of its cells.
      is_causal: Whether later rows must not affect a cell.
    """

    panel: Panel
    constraints: Constraints
    enforcement: Enforcement
    limits: Float[np.ndarray, "2 columns"]
    rows_by_column: dict[int, Int[np.ndarray, "_cells"]]
    is_causal: bool

    @functools.cached_property
    def rows(self) -> Int[np.ndarray, "cells"]:
        """The row of each cell."""
        return np.concatenate(list(self.rows_by_column.values()))

    @functools.cached_property
    def columns(self) -> Int[np.ndarray, "cells"]:
        """The column of each cell."""
        counts = [len(rows) for rows in self.rows_by_column.values()]
        return np.repeat(list(self.rows_by_column), counts)

    @functools.cached_property
    def neighbours(self) -> Int[np.ndarray, "sides cells"]:
        """The rows of the observations at the ends of each cell's gap, or -1."""
        neighbours = []
        for index, rows in self.rows_by_column.items():
            column = self.panel.with_values(self.panel.values[:, index, None])
            neighbours.append(get_neighbours(column, self.is_causal)[:, rows])
        return np.hstack(neighbours)

    @functools.cached_property
    def distances(self) -> Float[np.ndarray, "sides cells"]:
        """The steps to `neighbours`: at least 1, and infinite where there is none."""
        distances = np.abs(self.panel.times[self.neighbours] - self.panel.times[self.rows])
        return np.where(self.neighbours >= 0, np.maximum(distances, 1), np.inf)

    def compute_scales(self) -> Cells:
        """Return the standard deviation of each cell, if its column were a random walk."""
        subject_lengths = self.panel.lengths[self.panel.subject_of_row[self.rows]]
        precisions = np.maximum((1 / self.distances).sum(axis=0), 1 / subject_lengths)
        return np.array(self.constraints.scales)[self.columns] / np.sqrt(precisions)

    def weigh_neighbours(self) -> Cells:
        """Return the sum of each cell's neighbouring observations, divided by their distances."""
        observations = np.nan_to_num(self.panel.values[self.neighbours, self.columns])
        return (observations / self.distances).sum(axis=0)

    def build_system(self, values: Table) -> LinearSystem:
        """Return the conditions on the shifts of the cells from `values`."""
        all_rows = np.arange(len(values))
        intervals = relations.compute_intervals(self.panel)
        systems = []
        for identity in self.constraints.identities:
            is_enforced = self.enforcement.is_enforced(identity, all_rows)
            if any(identity.is_difference):
                is_enforced &= intervals <= identity.max_interval
            system = self._build_rows(values, identity.terms, is_enforced, identity.constant)
            tolerances = np.full(len(system.targets), identity.tolerance)
            systems.append(system._replace(tolerances=tolerances, is_equation=~system.is_equation))
        for order in self.constraints.orders:
            is_enforced = self.enforcement.is_enforced(order, all_rows)
            systems.append(self._build_rows(values, order.terms, is_enforced))
        for column in self.rows_by_column:
            for sign, limit in zip((-1.0, 1.0), self.limits[:, column], strict=True):
                if np.isfinite(limit):
                    systems.append(
                        self._build_rows(values, [Term(column, 0, sign)], True, sign * limit)
                    )
            if column in self.constraints.totals:
                is_enforced = ~np.isnan(intervals) & ~self._find_falling_gaps(column)
                terms = [Term(column, 1, 1.0), Term(column, 0, -1.0)]
                systems.append(self._build_rows(values, terms, is_enforced))
        return LinearSystem.concatenate(systems)

    @functools.cached_property
    def _indices_by_column(self) -> dict[int, Int[np.ndarray, "rows"]]:
        """For each column, the index of the cell in each row, or -1."""
        indices_by_column = {}
        start = 0
        for column, rows in self.rows_by_column.items():
            indices_by_column[column] = np.full(len(self.panel.values), -1, np.int32)
            indices_by_column[column][rows] = start + np.arange(len(rows))
            start += len(rows)
        return indices_by_column

    def _find_falling_gaps(self, index: int) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the rows whose change lies between two observations that fall."""
        column = self.panel.with_values(self.panel.values[:, index, None])
        neighbours = get_neighbours(column, is_causal=False)
        before, after = np.where(neighbours >= 0, column.values[neighbours, 0], np.nan)
        return after < np.roll(before, 1)

    def _build_rows(
        self,
        values: Table,
        terms: Sequence[Term],
        is_enforced: Bool[np.ndarray, "rows"] | bool,
        limit: float = 0.0,
    ) -> LinearSystem:
        """Return ``sum(terms) <= limit`` for each enforced row that has a cell and no NaN."""
        targets = limit - relations.sum_terms(terms, values)
        indices = np.array(
            [np.roll(self._indices_by_column[term.column], term.lag) for term in terms]
        )
        rows = np.flatnonzero(is_enforced & ~np.isnan(targets) & (indices >= 0).any(axis=0))
        indices = indices[:, rows]
        term_indices, positions = np.nonzero(indices >= 0)
        coefficients = np.array([term.coefficient for term in terms])[term_indices]
        matrix = sparse.csr_array(
            (coefficients, (positions, indices[term_indices, positions])),
            shape=(len(rows), len(self.rows)),
        )
        # The value of a column can cancel against its change, and leave a row empty.
        matrix.eliminate_zeros()
        system = LinearSystem(matrix, targets[rows], np.zeros(len(rows)), np.zeros(len(rows), bool))
        return system.select(np.diff(matrix.indptr) > 0)
