"""Sparse linear equations and inequalities, and the smallest shift of cells that satisfies them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import optimize, sparse
from scipy.sparse import csgraph
from scipy.sparse import linalg as sparse_linalg

Cells = Float[np.ndarray, "cells"]

# The variance that is added to each normalised row, so that redundant rows are not singular.
_REGULARISATION = 1e-11
# A normalised row is violated if it is off by more than this.
_MAX_VIOLATION = 1e-6
# An inequality joins the active set at a smaller violation, which rounding still cannot cause.
_MIN_ACTIVE_VIOLATION = 1e-9
# An active set usually converges in under five iterations, but it can cycle.
_MAX_ITERATIONS = 25


class LinearSystem(NamedTuple):
    """Rows of ``matrix @ shifts == targets``, or of ``<=`` where they are no equation.

    Attributes:
      tolerances: The rounding error that an equation permits; 0 for an inequality.
    """

    matrix: sparse.csr_array
    targets: Float[np.ndarray, "rows"]
    tolerances: Float[np.ndarray, "rows"]
    is_equation: Bool[np.ndarray, "rows"]

    @classmethod
    def concatenate(cls, systems: Sequence[LinearSystem]) -> LinearSystem:
        """Return the rows of all `systems`, which have the same cells."""
        matrices, *fields = zip(*systems, strict=True)
        return cls(sparse.vstack(matrices, "csr"), *map(np.concatenate, fields))

    def select(self, rows: Bool[np.ndarray, "rows"] | Int[np.ndarray, "selected"]) -> LinearSystem:
        """Return a subset of the rows."""
        return LinearSystem(*(field[rows] for field in self))

    def solve(self, scales: Cells) -> Cells:
        """Return the shifts of least norm, in units of `scales`, by a primal-dual active set.

        An equation's tolerance acts as noise, so it barely moves a cell whose scale is smaller.
        Cells that are connected to a contradiction are not shifted.
        """
        matrix, norms = self._normalise_rows(scales)
        targets = self.targets / norms
        # The tolerance of a sum of rounding errors is about three standard deviations.
        variances = (self.tolerances / norms / 3) ** 2 + _REGULARISATION
        is_active = self.is_equation
        for _ in range(_MAX_ITERATIONS):
            multipliers = np.zeros(len(targets))
            multipliers[is_active] = _solve_normal_equations(
                matrix[is_active], targets[is_active], variances[is_active]
            )
            shifts = matrix.T @ multipliers
            is_violated = matrix @ shifts - targets > _MIN_ACTIVE_VIOLATION
            is_binding = self.is_equation | np.where(is_active, multipliers < 0, is_violated)
            if (is_binding == is_active).all():
                break
            is_active = is_binding
        shifts *= scales
        row_components, cell_components = self._label_components()
        failed_components = row_components[self.find_violated_rows(shifts, scales)]
        return np.where(np.isin(cell_components, failed_components), 0, shifts)

    def find_violated_rows(self, shifts: Cells, scales: Cells) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the rows that `shifts` do not satisfy."""
        residuals = self.matrix @ shifts - self.targets
        residuals = np.where(self.is_equation, np.abs(residuals), residuals)
        return residuals > self._compute_slack(scales)

    def round_shifts(self, shifts: Cells, is_integer: Bool[np.ndarray, "cells"]) -> Cells:
        """Round `shifts` up or down where `is_integer`, and keep the rows of integers satisfied."""
        unit_scales = np.ones(len(shifts))
        has_only_integers = abs(self.matrix) @ (~is_integer).astype(float) == 0
        system = self.select(has_only_integers & ~self.find_violated_rows(shifts, unit_scales))
        shifts = np.where(is_integer, shifts.round(6), shifts)
        rounded = np.where(is_integer, np.floor(shifts + 0.5), shifts)
        rounded += system.select(system.is_equation)._distribute_remainders(shifts, rounded)

        is_violated = system.find_violated_rows(rounded, unit_scales)
        if is_violated.any():
            row_components, _ = system._label_components()
            order = np.argsort(row_components, kind="stable")
            for component in np.unique(row_components[is_violated]):
                start, end = np.searchsorted(
                    row_components, [component, component + 1], sorter=order
                )
                system.select(order[start:end])._round_exactly(shifts, rounded)
        return rounded

    def tighten_bounds(self, lower: Cells, upper: Cells, scales: Cells) -> tuple[Cells, Cells]:
        """Narrow each cell's range of shifts to what the equations and the others' ranges permit.

        The cells must already be projected. A range of NaN stays so, and narrows no other.
        """
        is_satisfied = ~self.find_violated_rows(np.zeros(len(scales)), scales)
        system = self.select(self.is_equation & is_satisfied)
        entries = system.matrix.tocoo()
        rows = entries.row
        cells = entries.col

        slack = system._compute_slack(scales)[rows]
        half_widths = np.zeros(len(scales))
        np.maximum.at(half_widths, cells, slack / np.abs(entries.data))
        is_determined = system._find_determined_cells(scales) & ~np.isnan(lower)
        is_determined &= half_widths < np.maximum(upper - lower, scales)
        lower = np.where(is_determined, -half_widths, lower)
        upper = np.where(is_determined, half_widths, upper)

        term_ranges = np.sort(entries.data * [lower[cells], upper[cells]], axis=0)
        other_minima, other_maxima = (
            np.bincount(rows, terms, len(system.targets))[rows] - terms for terms in term_ranges
        )
        targets = system.targets[rows]
        implied_terms = [targets - slack - other_maxima, targets + slack - other_minima]
        implied_lower, implied_upper = np.sort(np.array(implied_terms) / entries.data, axis=0)
        np.fmax.at(lower, cells, implied_lower)
        np.fmin.at(upper, cells, implied_upper)
        return lower, upper

    def _compute_slack(self, scales: Cells) -> Float[np.ndarray, "rows"]:
        """Return each row's tolerance, plus the error of the solver."""
        return self.tolerances + _MAX_VIOLATION * (abs(self.matrix) @ scales)

    def _normalise_rows(self, scales: Cells) -> tuple[sparse.csr_array, Float[np.ndarray, "rows"]]:
        """Return the matrix for shifts in units of `scales` with rows of norm 1, and the norms."""
        matrix = self.matrix @ sparse.diags_array(scales)
        norms = sparse_linalg.norm(matrix, axis=1)
        return (sparse.diags_array(1 / norms) @ matrix).tocsr(), norms

    def _label_components(self) -> list[Int[np.ndarray, "_nodes"]]:
        """Return the connected component of each row, and that of each cell."""
        graph = sparse.block_array([[None, self.matrix], [self.matrix.T, None]])
        _, labels = csgraph.connected_components(graph, directed=False)
        return np.split(labels, [len(self.targets)])

    def _find_determined_cells(self, scales: Cells) -> Bool[np.ndarray, "cells"]:
        """Return a mask of the cells at which random vectors have no part in the null space."""
        matrix, _ = self._normalise_rows(scales)
        probes = np.random.default_rng(0).normal(size=(len(scales), 3))
        variances = np.full(len(self.targets), _REGULARISATION)
        null_parts = probes - matrix.T @ _solve_normal_equations(matrix, matrix @ probes, variances)
        return (np.abs(null_parts) < np.sqrt(_MAX_VIOLATION)).all(axis=1)

    def _distribute_remainders(self, shifts: Cells, rounded: Cells) -> Cells:
        """Return the corrections of 1 or -1 that restore each sum, by the largest remainders."""
        entries = self.matrix.tocoo()
        # Only a cell that is in one equation can be corrected without breaking another.
        equation_counts = np.bincount(entries.col, minlength=len(shifts))
        is_adjustable = (equation_counts[entries.col] == 1) & (np.abs(entries.data) == 1)
        rows = entries.row[is_adjustable]
        cells = entries.col[is_adjustable]
        deficits = np.rint(self.targets - self.matrix @ rounded)[rows]
        directions = np.sign(deficits * entries.data[is_adjustable])
        remainders = directions * (shifts - rounded)[cells]
        order = np.lexsort((-remainders, rows))
        ranks = np.empty(len(order), int)
        ranks[order] = np.arange(len(order)) - np.searchsorted(rows[order], rows[order])
        is_corrected = (ranks < np.abs(deficits)) & (remainders > 0)
        return np.bincount(cells[is_corrected], directions[is_corrected], len(shifts))

    def _round_exactly(self, shifts: Cells, rounded: Cells) -> None:
        """Write to `rounded` the best rounding of `shifts` that satisfies all rows, if any does."""
        cells, positions = np.unique(self.matrix.indices, return_inverse=True)
        # In older versions of SciPy, `milp` accepts only 32-bit indices.
        row_starts = self.matrix.indptr.astype(np.int32)
        matrix = sparse.csr_array((self.matrix.data, positions.astype(np.int32), row_starts))
        floors = np.floor(shifts[cells])
        lower_limits = np.where(self.is_equation, self.targets - self.tolerances, -np.inf)
        result = optimize.milp(
            0.5 - (shifts[cells] - floors),
            integrality=1,
            bounds=(floors, np.ceil(shifts[cells])),
            constraints=(matrix, lower_limits, self.targets + self.tolerances),
        )
        if result.success:
            rounded[cells] = np.rint(result.x)


def _solve_normal_equations(
    matrix: sparse.csr_array,
    targets: Float[np.ndarray, "rows *vectors"],
    variances: Float[np.ndarray, "rows"],
) -> Float[np.ndarray, "rows *vectors"]:
    """Return the multipliers of the rows, whose weighted sum is the least-norm solution."""
    if len(targets) == 0:
        return targets
    gram = matrix @ matrix.T + sparse.diags_array(variances)
    return sparse_linalg.splu(gram.tocsc()).solve(targets)
