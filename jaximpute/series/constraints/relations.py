"""The kinds of constraint. Each names its columns by their indices in the schema's variables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.panel import Panel
from jaximpute.tables.encoding import Table
from jaximpute.tables.kinds import Categorical, Continuous, Count, Cumulative

# A relation must hold in this many rows. In real tables, about 1 in 100,000 later rows breaks one.
MIN_COMPLETE_ROWS = 50
# A column has at most this many relations of each kind, which bounds the time of a projection.
MAX_RELATIONS_PER_COLUMN = 8


class Term(NamedTuple):
    """A multiple of a column's value, `lag` rows earlier."""

    column: int
    lag: int
    coefficient: float


class Order(NamedTuple):
    """The column `lower` never exceeds the column `upper`."""

    lower: int
    upper: int

    @property
    def columns(self) -> tuple[int, ...]:
        """Both columns."""
        return self.lower, self.upper

    @property
    def terms(self) -> list[Term]:
        """The terms whose sum is never positive."""
        return [Term(self.lower, 0, 1.0), Term(self.upper, 0, -1.0)]

    def compute_violations(self, panel: Panel) -> Float[np.ndarray, "rows"]:
        """Return a positive number in each row that breaks the order; NaN if it is incomplete."""
        return panel.values[:, self.lower] - panel.values[:, self.upper]

    def describe(self, names: Sequence[str]) -> str:
        """Format the order as an inequality."""
        return f"{names[self.lower]} <= {names[self.upper]}"


class Identity(NamedTuple):
    """A weighted sum of columns, and of their changes since the previous row, is constant.

    Attributes:
      is_difference: For each of `columns`, whether the sum has its change instead of its value.
      tolerance: The largest deviation from `constant` that the columns' rounding explains.
      max_interval: A change is defined only between rows at most this many steps apart.
    """

    columns: tuple[int, ...]
    is_difference: tuple[bool, ...]
    coefficients: tuple[float, ...]
    constant: float
    tolerance: float
    max_interval: float

    @property
    def terms(self) -> list[Term]:
        """The terms of the sum, with two for each change."""
        terms = []
        for column, is_difference, coefficient in self._zip_fields():
            terms.append(Term(column, 0, coefficient))
            if is_difference:
                terms.append(Term(column, 1, -coefficient))
        return terms

    def compute_violations(self, panel: Panel) -> Float[np.ndarray, "rows"]:
        """Return a positive number in each row that breaks it; NaN if that row is incomplete."""
        sums = sum_terms(self.terms, panel.values)
        if any(self.is_difference):
            sums[~(compute_intervals(panel) <= self.max_interval)] = np.nan
        return np.abs(sums - self.constant) - self.tolerance

    def describe(self, names: Sequence[str]) -> str:
        """Format the identity as an equation with positive coefficients.

        >>> Identity((0, 1), (False, True), (1.0, -2.0), 3.0, 0.0, 1.0).describe(["a", "b"])
        'a = 2 diff(b) + 3'
        """
        left: list[str] = []
        right: list[str] = []
        for column, is_difference, coefficient in sorted(self._zip_fields()):
            text = f"diff({names[column]})" if is_difference else names[column]
            if abs(coefficient) != 1:
                text = f"{abs(coefficient):.6g} {text}"
            side = left if coefficient > 0 else right
            side.append(text)
        if self.constant or not right:
            right.append(f"{self.constant:.6g}")
        return f"{' + '.join(left)} = {' + '.join(right).replace('+ -', '- ')}"

    def _zip_fields(self) -> zip[tuple[int, bool, float]]:
        return zip(self.columns, self.is_difference, self.coefficients, strict=True)


class Constraints(NamedTuple):
    """The relations that held in every complete row of a fit.

    Attributes:
      totals: The cumulative columns. Their kind keeps them monotonic, and so must a projection.
      scales: Each column's mean absolute change, by which a projection weighs its fills.
    """

    orders: tuple[Order, ...] = ()
    identities: tuple[Identity, ...] = ()
    totals: tuple[int, ...] = ()
    scales: tuple[float, ...] = ()

    @property
    def relations(self) -> tuple[Identity | Order, ...]:
        """The identities and then the orders."""
        return *self.identities, *self.orders

    def describe(self, names: Sequence[str]) -> list[str]:
        """Format each constraint, given the `names` of the columns."""
        descriptions = [relation.describe(names) for relation in self.relations]
        return descriptions + [f"{names[column]} never falls" for column in self.totals]


def is_binary(kind: Continuous) -> bool:
    """Return whether a column of this kind is 0 or 1."""
    return isinstance(kind, Categorical) and kind.ordered and kind.levels == (0, 1)


def is_integer(kind: Continuous) -> bool:
    """Return whether a column of this kind takes every integer in a range."""
    if isinstance(kind, Categorical):
        first_level = round(kind.levels[0])
        integers = tuple(range(first_level, first_level + len(kind.levels)))
        return kind.ordered and kind.levels == integers
    return isinstance(kind, Count) or (isinstance(kind, Cumulative) and kind.is_integer)


def compute_intervals(panel: Panel) -> Float[np.ndarray, "rows"]:
    """Return the steps from the previous row to each row; NaN at a subject's first."""
    intervals = np.diff(panel.times, prepend=np.nan)
    intervals[panel.offsets[:-1]] = np.nan
    return intervals


def sum_terms(terms: Sequence[Term], values: Table) -> Float[np.ndarray, "rows"]:
    """Return the sum of `terms` in each row. A lag wraps around at the first row."""
    sums = np.zeros(len(values))
    for column, lag, coefficient in terms:
        sums += coefficient * np.roll(values[:, column], lag)
    return sums
