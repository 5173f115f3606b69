"""The structure of a table, which is inferred in `fit` and saved with the model."""

from __future__ import annotations

import dataclasses

from jaximpute.tables.grid import Grid
from jaximpute.tables.parse_options import as_tuple


@dataclasses.dataclass(frozen=True)
class Schema:
    """The keys, frequency and variables of a table. Columns are named by their labels' text.

    `infer_keys` sets the first group of fields, and `infer_schema` the others.

    Attributes:
      time, id: The columns that identify a row.
      variable, value: The two columns of a table in long format.
      across: Whether the headers are the last part of `time`.
      check_subjects: Whether to raise an error for subjects that `id` does not distinguish.
      check_time: Whether to report doubts about the time, which the user did not specify.
      time_kind: ``"date"``, ``"duration"`` or ``"number"``.
      time_formats, wraps_at_midnight: How the fitted times were parsed; see `parse_times`.
      step: The median interval between rows.
      is_regular: Whether most intervals equal `step`.
      periods: The calendar cycles that the data spans, in steps.
      grid: The timestamps at which a regular series has rows.
      variables: What is modelled: columns or, in long format, values of `variable`.
      predictors: The variables that are inputs only, and are not filled.
      named_variables: The variables that the user named in `columns` or `kinds`.
      labels: Each text variable with its labels, in the order of their codes.
      excluded_columns: Each numeric column that is not modelled, with the reason.
    """

    time: tuple[str, ...] = ()
    id: tuple[str, ...] = ()
    variable: str | None = None
    value: str | None = None
    across: bool = False
    check_subjects: bool = True
    check_time: bool = False

    time_kind: str | None = None
    time_formats: tuple[str, ...] = ()
    wraps_at_midnight: bool = True
    step: float = 1.0
    is_regular: bool = True
    periods: tuple[float, ...] = ()
    grid: Grid = Grid(1.0)  # noqa: RUF009 (a tuple is immutable)
    variables: tuple[str, ...] = ()
    predictors: tuple[str, ...] = ()
    named_variables: tuple[str, ...] = ()
    labels: tuple[tuple[str, tuple[str, ...]], ...] = ()
    excluded_columns: tuple[tuple[str, str], ...] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that together identify an observation."""
        return (*self.time, *self.series_keys)

    @property
    def series_keys(self) -> tuple[str, ...]:
        """The columns that identify one series of observations."""
        return (*self.id, *as_tuple(self.variable))

    @property
    def targets(self) -> tuple[str, ...]:
        """The variables that are filled."""
        return tuple(name for name in self.variables if name not in self.predictors)
