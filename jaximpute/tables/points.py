"""Parses a long table of (subject, time, value) as the points of curves."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.errors import DataError, warn
from jaximpute.tables.columns import Columns
from jaximpute.tables.inference import checks
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import NUMBER, get_date_order, parse_times
from jaximpute.tables.parsing.numbers import infer_decimal_separator
from jaximpute.tables.parsing.text import is_blank, is_text
from jaximpute.tables.parsing.time_writing import format_times
from jaximpute.tables.parsing.variables import parse_variables
from jaximpute.tables.row_index import RowIndex, build_row_index
from jaximpute.tables.schema import Schema
from jaximpute.tables.time_axis import TimeAxis

# A curve model does not save a time format, so a cell must mean the same in any part of a table.
_PREFERRED_FORMATS = ("d m y", "m d y", "Ymd", NUMBER)
_DTYPES = {"date": "datetime64[us]", "duration": "timedelta64[us]"}


class Points(NamedTuple):
    """The table `rows` that have a value and a time.

    Attributes:
      time_axis: Its `kind` and `format` are those of the time column.
      row_index: The subject of every row, including those without a value or a time.
    """

    rows: Int[np.ndarray, "points"]
    subject: Int[np.ndarray, "points"]
    times: Float[np.ndarray, "points"]
    values: Float[np.ndarray, "points"]
    time_axis: TimeAxis
    row_index: RowIndex
    columns: Columns
    schema: Schema
    parse_options: ParseOptions

    @classmethod
    def read(
        cls, frame: pd.DataFrame, names: Sequence[str], options: ParseOptions, kind: str = "number"
    ) -> Points:
        """Parse a table.

        Args:
          frame: The table.
          names: Its id, time and value columns, and any covariates.
          options: How it formats its cells.
          kind: The kind of time, if no row has one.
        """
        columns = Columns(frame)
        id_name, time_name, value_name, *covariates = columns.resolve(names)
        if len({id_name, time_name, value_name}) < 3:
            raise DataError("The id, time and value must be three different columns.")
        schema = Schema((time_name,), (id_name,), variables=(value_name,))
        numeric_columns = [columns[name] for name in (time_name, value_name, *covariates)]
        options = infer_decimal_separator(options, numeric_columns)
        variables = [(name, columns[name]) for name in columns.names if name not in schema.keys]
        values = parse_variables(variables, schema, options).values[value_name]
        has_value = ~np.isnan(values)
        checks.check_no_total_row(columns, schema, has_value)
        ids = [columns[id_name]]
        if has_value.any() or not is_blank(columns[time_name]).all():
            axis = _parse_times(columns[time_name], options)
            checks.check_rows_are_dated(columns[time_name], axis, has_value)
        else:
            axis = TimeAxis(np.zeros(len(frame)), kind)
        dated = build_row_index(ids, axis, has_value)
        # A row without a value needs no time.
        reported = dated._replace(panel_row=np.where(has_value, dated.panel_row, 0))
        for note in checks.describe_key_doubts(columns, schema, reported):
            warn(note)
        row_index = dated
        if (dated.panel_row < 0).any():
            row_index = build_row_index(ids, None, has_value & (dated.panel_row >= 0))
        rows = dated.table_row[has_value[dated.table_row]]
        subject = row_index.subject[row_index.panel_row[rows]]
        return cls(
            rows,
            subject,
            axis.times[rows],
            values[rows],
            dated.time_axis,
            row_index,
            columns,
            schema,
            options,
        )

    def check_year_is_last(self) -> None:
        """Raise `DataError` if dates such as 24-01-31 were read as 2031, and seem to be 2024."""
        column = self.columns[self.schema.time[0]]
        if get_date_order(self.time_axis.format) not in ("dmy", "mdy"):
            return
        if get_date_order(parse_times([column], self.parse_options).format) == "ymd":
            raise DataError(
                f"The dates in {column.name!r} seem to begin with a year of two digits. Write it "
                "with four or, if it comes last, pass `date_order='dmy'` or `date_order='mdy'`."
            )

    def find_subject_rows(self, subjects: Int[np.ndarray, "selected"]) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the table rows of `subjects`."""
        panel_row = self.row_index.panel_row
        return (panel_row >= 0) & np.isin(self.row_index.subject[panel_row], subjects)

    def interpolate(self, times: Float[np.ndarray, "times"]) -> Float[np.ndarray, "subjects times"]:
        """Interpolate each subject's points linearly. A subject without points is NaN."""
        curves = np.full((len(self.row_index.subjects), len(times)), np.nan)
        for subject, points in pd.Series(self.subject).groupby(self.subject).indices.items():
            curves[subject] = np.interp(times, self.times[points], self.values[points])
        return curves

    def read_times(self, requested: Any) -> tuple[Float[np.ndarray, "times"], pd.Series]:
        """Return the `requested` times as numbers, and as a column in their own form."""
        listed = requested if pd.api.types.is_list_like(requested) else [requested]
        cells = pd.Series(listed, name="times").reset_index(drop=True)
        has_commas = any("," in str(cell) for cell in cells)
        options = dataclasses.replace(
            self.parse_options,
            date_order=get_date_order(self.time_axis.format)
            or self.parse_options.date_order
            or "mdy",
            # A time typed as 1.5 means that, even beside a file with decimal commas.
            decimal=self.parse_options.decimal if has_commas else ".",
        )
        axis = _parse_times(cells, options) if len(cells) else None
        kind = self.time_axis.kind
        if axis is None or axis.kind != kind or np.isnan(axis.times).any():
            raise DataError(
                f"times must be one or more {kind}s, like the table's, with none missing."
            )
        return axis.times, cells

    def write_times(self, times: Float[np.ndarray, "times"]) -> pd.Series:
        """Return `times` as numbers, dates or durations, even if the table has them as text."""
        template = self.columns[self.schema.time[0]]
        kind = self.time_axis.kind
        is_typed = not is_text(template) and not isinstance(
            template.dtype, pd.CategoricalDtype | pd.PeriodDtype
        )
        if not is_typed or (kind in _DTYPES and template.dtype.kind not in "Mm"):
            template = pd.Series([], dtype=_DTYPES.get(kind, "int64"))
        return format_times([template], TimeAxis(times, kind), ParseOptions())[0]


def _parse_times(column: pd.Series, options: ParseOptions) -> TimeAxis:
    return parse_times([column], options, _PREFERRED_FORMATS, wraps_at_midnight=False)
