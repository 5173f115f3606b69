"""The options ``--plot-columns``, ``--plot-subject`` and ``--plot-period``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute.errors import OptionError
from jaximpute.messages import format_truncated_list
from jaximpute.plotting.plot_selection import PlotSelection
from jaximpute.plotting.table_labels import format_subject_ids, format_time, get_time_axis
from jaximpute.tables.columns import Columns
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.parsing.datetimes import parse_times
from jaximpute.tables.parsing.text import TEXT
from jaximpute.tables.time_axis import EPOCH, HOUR

_MAX_COLUMNS = 24
_MAX_LISTED_SUBJECTS = 10


class PlotOptions(NamedTuple):
    """The unparsed arguments of each ``--plot-NAME`` option."""

    columns: Sequence[str] = ()
    subject: Sequence[str] = ()
    period: Sequence[str] = ()

    @classmethod
    def pop_from(cls, options: dict[str, Any]) -> PlotOptions:
        """Remove these options from a command's `options`.

        Raises:
          OptionError: If one is passed without ``--plot``, or has too many arguments.
        """
        plot_options = cls(*(options.pop(f"plot_{name}", ()) for name in cls._fields))
        for name, arguments in plot_options._asdict().items():
            if arguments and "plot" not in options:
                raise OptionError(f"--plot-{name} would have no effect without --plot.")
        if len(plot_options.period) > 2:
            raise OptionError(
                "--plot-period takes a start and an end, or one period such as 2024-03, but got "
                f"{len(plot_options.period)} values. Quote a value that contains spaces."
            )
        if len(plot_options.columns) > _MAX_COLUMNS:
            raise OptionError(
                f"--plot-columns takes at most {_MAX_COLUMNS} columns, "
                f"but got {len(plot_options.columns)}."
            )
        return plot_options

    @property
    def is_empty(self) -> bool:
        """Whether none of the options was passed."""
        return not any(self)

    def resolve(self, table: ParsedTable) -> PlotSelection:
        """Convert the arguments to variables and rows of `table`.

        Raises:
          OptionError: If `table` does not contain a column, the subject or the period.
        """
        variables = _find_variables(table, self.columns)
        row_mask = _get_subject_mask(table, self.subject) & _get_period_mask(table, self.period)
        if not row_mask.any():
            subject_clause = f" of {' '.join(self.subject)}" if self.subject else ""
            earliest_row, latest_row = table.row_index.time_axis.times.argsort()[[0, -1]]
            raise OptionError(
                f"--plot-period {' '.join(self.period)} contains no row{subject_clause}. The table "
                f"runs from {format_time(table, earliest_row)} to {format_time(table, latest_row)}."
            )
        return PlotSelection(variables, row_mask, is_period=bool(self.period))


def _find_variables(table: ParsedTable, arguments: Sequence[str]) -> list[int]:
    """Return the indices of the variables that ``--plot-columns`` names."""
    variable_names = table.schema.variables
    # In long format the variables are not columns of the frame.
    all_names = list(dict.fromkeys([*variable_names, *table.columns.names]))
    names = Columns(pd.DataFrame(columns=all_names)).resolve(arguments)
    for name in names:
        if name not in variable_names:
            raise OptionError(
                f"--plot-columns {name}: that column is not filled. "
                f"These are: {format_truncated_list(table.schema.targets)}."
            )
    return [variable_names.index(name) for name in names]


def _get_subject_mask(table: ParsedTable, arguments: Sequence[str]) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the rows of ``--plot-subject``, which has an argument per id column."""
    if not arguments:
        return np.ones(len(table.row_index.subject), bool)
    if not table.schema.id:
        raise OptionError("--plot-subject would have no effect: the table has no subjects.")
    subject_ids = format_subject_ids(table, slice(None))
    if tuple(arguments) not in subject_ids:
        labels = [" ".join(subject_id) for subject_id in subject_ids]
        raise OptionError(
            f"--plot-subject {' '.join(arguments)} is not in the table. "
            f"Its subjects are: {format_truncated_list(labels, _MAX_LISTED_SUBJECTS)}."
        )
    return table.row_index.subject == subject_ids.index(tuple(arguments))


def _get_period_mask(table: ParsedTable, arguments: Sequence[str]) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the rows in ``--plot-period``, which includes all of both end periods."""
    time_axis = table.row_index.time_axis
    if not arguments:
        return np.ones(len(time_axis.times), bool)
    try:
        if time_axis.kind == "date":
            start, _ = _parse_calendar_period(arguments[0])
            _, end = _parse_calendar_period(arguments[-1])
            return (time_axis.local_times >= start) & (time_axis.local_times < end)
        start = _parse_coordinate(arguments[0], time_axis.kind)
        end = _parse_coordinate(arguments[-1], time_axis.kind)
    except ValueError:
        example = "2024-03-01 2024-03-15" if time_axis.kind == "date" else "100 200"
        raise OptionError(
            f"--plot-period {' '.join(arguments)} is not a period of this table, such as {example}."
        ) from None
    coordinates, _ = get_time_axis(table, slice(None))
    return (coordinates >= start) & (coordinates <= end)


def _parse_calendar_period(text: str) -> tuple[float, float]:
    """Return the start and exclusive end of a year, month, day or time, in epoch seconds."""
    if not text[:4].isdecimal():
        raise ValueError(f"{text!r} does not start with the year, so its field order is ambiguous.")
    period = pd.Period(text)
    start = period.start_time.tz_localize("UTC") - EPOCH
    end = (period + 1).start_time.tz_localize("UTC") - EPOCH
    return start.total_seconds(), end.total_seconds()


def _parse_coordinate(text: str, time_kind: str) -> float:
    """Parse a number. If the times are durations it is in hours, and may be written as 48:00."""
    if time_kind == "duration" and ":" in text:
        seconds = parse_times([pd.Series([text], dtype=TEXT)], ParseOptions()).times[0]
        return seconds / HOUR
    return float(text)
