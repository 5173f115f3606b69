"""Decides the rows of a table in which each fitted constraint is enforced."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaximpute.panel import Panel
from jaximpute.series.constraints.relations import Constraints, Identity, Order

RowMask = Bool[np.ndarray, "rows"]


class Enforcement(NamedTuple):
    """The exceptions that a table's own observations make to the constraints.

    Attributes:
      suspended_rows: For each relation that some row breaks, the rows next to which one does. The
        relation may have ceased to hold, so it must not move their fills.
      suspect_rows: For each column, the rows in which it breaks a relation. Its value there may be
        wrong, so it must not move any fill.
    """

    suspended_rows: dict[Identity | Order, RowMask]
    suspect_rows: dict[int, RowMask]

    @classmethod
    def from_panel(cls, panel: Panel, constraints: Constraints, is_causal: bool) -> Enforcement:
        """Test every relation on the observations of `panel`."""
        suspended_rows = {}
        suspect_rows: dict[int, RowMask] = {}
        for relation in constraints.relations:
            violations = relation.compute_violations(panel)
            is_broken = violations > 0
            if not is_broken.any():
                continue
            neighbours = get_neighbours(panel.with_values(violations[:, None]), is_causal)
            suspended_rows[relation] = (is_broken[neighbours] & (neighbours >= 0)).any(axis=0)
            for column in relation.columns:
                suspect_rows[column] = suspect_rows.get(column, False) | is_broken
        return cls(suspended_rows, suspect_rows)

    def is_enforced(
        self, relation: Identity | Order, rows: Int[np.ndarray, "selected"]
    ) -> Bool[np.ndarray, "selected"]:
        """Return whether `relation` is enforced in each of `rows`."""
        masks = [self.suspect_rows.get(column) for column in relation.columns]
        is_enforced = np.ones(len(rows), bool)
        for mask in (*masks, self.suspended_rows.get(relation)):
            if mask is not None:
                is_enforced &= ~mask[rows]
        return is_enforced


def get_neighbours(column: Panel, is_causal: bool) -> Int[np.ndarray, "sides rows"]:
    """Return the rows of the previous observation and, unless `is_causal`, the next; or -1."""
    neighbours = np.array(column.neighbours)[..., 0]
    return neighbours[:1] if is_causal else neighbours
