"""Parsing of the subject and time of each row in a partition.

A *key frame* has a row for each table row whose keys are not blank, and is indexed by that row's
position in its partition. It has the id columns 0, 1, ... and then the column `TIME`.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from dask.dataframe.dispatch import concat
from dask.delayed import Delayed
from jaxtyping import Bool, Complex, Int

from jaximpute.errors import DataError
from jaximpute.tables.columns import Columns
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.datetimes import get_date_order
from jaximpute.tables.parsing.numbers import can_parse, parse_numbers
from jaximpute.tables.parsing.text import factorize_texts, is_blank
from jaximpute.tables.reshape.base import parse_key_times
from jaximpute.tables.row_index import factorize_subjects
from jaximpute.tables.schema import Schema
from jaximpute.tables.time_axis import TimeAxis

TIME = "time"


class Rows(NamedTuple):
    """A subset of a table's rows.

    Attributes:
      frame: The rows.
      row_numbers: The position of each row in the whole table.
    """

    frame: pd.DataFrame
    row_numbers: Int[np.ndarray, "rows"]

    @classmethod
    def from_partition(cls, frame: pd.DataFrame, offset: int) -> Rows:
        """Wrap a whole partition, whose first row has the number `offset`."""
        return cls(frame, offset + np.arange(len(frame)))

    @classmethod
    def merge(cls, subsets: Sequence[Rows]) -> Rows:
        """Concatenate `subsets`, and sort the result by row number."""
        subsets = [subset for subset in subsets if len(subset.row_numbers)] or subsets[:1]
        if len(subsets) == 1 and (np.diff(subsets[0].row_numbers) >= 0).all():
            return subsets[0]
        # Unlike `pd.concat`, Dask's preserves a categorical whose categories differ between frames.
        frame = concat([subset.frame for subset in subsets])
        row_numbers = np.concatenate([subset.row_numbers for subset in subsets])
        return cls(frame, row_numbers).take(np.argsort(row_numbers, kind="stable"))

    def take(self, indices: np.ndarray) -> Rows:
        """Select rows by their positions in `frame`, or by a boolean mask."""
        return Rows(self.frame.iloc[indices], self.row_numbers[indices])


class PartitionParser(NamedTuple):
    """The schema and options with which every partition of one table is parsed."""

    schema: Schema
    parse_options: ParseOptions

    def resolve_date_order(
        self, partitions: Sequence[Delayed], example: pd.DataFrame
    ) -> PartitionParser:
        """Set `date_order` from the first partition in which it is unambiguous.

        A partition that spans only a few days may parse with either the day or the month first.

        Args:
          partitions: The tasks that compute the table's frames.
          example: A frame with the table's dtypes.

        Returns:
          A parser that parses the dates of all partitions alike.
        """
        columns = Columns(example)
        has_text_times = any(columns[name].dtype.kind in "OU" for name in self.schema.time)
        options = self.parse_options
        if options.date_order or options.time_format or not has_text_times:
            return self
        for partition in partitions:
            with contextlib.suppress(DataError):
                date_order = self._infer_date_order(partition.compute())
                parse_options = dataclasses.replace(self.parse_options, date_order=date_order)
                return self._replace(parse_options=parse_options)
        return self

    def parse_keys(self, rows: Rows) -> pd.DataFrame:
        """Return the key frame of `rows`. If the table has no times, row numbers are used."""
        columns = Columns(rows.frame)
        id_columns = [_decode_categories(columns[name]) for name in self.schema.id]
        if self.schema.time:
            times = self._parse_times(columns).times
        else:
            times = rows.row_numbers.astype(float)
        has_keys = ~np.isnan(times)
        for id_column in id_columns:
            has_keys &= ~is_blank(id_column)
        keys = pd.DataFrame(dict(enumerate(id_columns)), index=range(len(times)))
        return keys.assign(**{TIME: times})[has_keys]

    def iter_observed_masks(
        self, frame: pd.DataFrame
    ) -> Iterator[tuple[str, Bool[np.ndarray, "rows"]]]:
        """Yield the name of each variable, and a mask of the rows in which it is observed.

        Before a fit the schema has no variables, so every column except the keys counts as one.
        """
        columns = Columns(frame)
        schema = self.schema
        if schema.variable and schema.value:
            variable_codes, names = factorize_texts(columns[schema.variable])
            for code, name in enumerate(names):
                is_variable = variable_codes == code
                values = columns[schema.value][is_variable]
                is_observed = np.zeros_like(is_variable)
                is_observed[is_variable] = self._get_observed_mask(values, name)
                yield name, is_observed
            return
        for name in schema.variables or columns.names:
            if name in columns and name not in schema.keys:
                yield name, self._get_observed_mask(columns[name], name)

    def _get_observed_mask(self, column: pd.Series, name: str) -> Bool[np.ndarray, "rows"]:
        """Return a mask of the cells that are neither blank nor a sentinel of variable `name`."""
        if not can_parse(column):
            return ~is_blank(column)
        values, is_text = parse_numbers(column, self.parse_options.select_column(name))
        return is_text | ~np.isnan(values)

    def _infer_date_order(self, frame: pd.DataFrame) -> str | None:
        """Return the order of the date fields in `frame`, or None if its format fixes the order.

        Raises:
          DataError: If `frame` has no dates, or its dates are ambiguous.
        """
        columns = Columns(frame)
        time_axis = self._parse_times(columns)
        if np.isnan(time_axis.times).all():
            raise DataError("The partition has no dates.")
        return get_date_order(time_axis.format)

    def _parse_times(self, columns: Columns) -> TimeAxis:
        """Parse the time columns of one partition.

        Raises:
          DataError: If they hold times of day that wrap around midnight, without a date.
        """
        schema = self.schema
        if is_blank(columns[schema.time[0]]).all():
            return TimeAxis(np.full(len(columns.frame), np.nan), "date")
        # The series of a row is needed only for the hour that repeats when daylight saving ends.
        series_codes = None
        if self.parse_options.time_zone:
            series_codes = columns.group_rows(schema.series_keys)
        time_axis = parse_key_times(columns, schema, self.parse_options, series_codes)
        assert time_axis is not None
        if time_axis.wraps_at_midnight:
            raise DataError(
                f"Column {schema.time[0]!r} holds times of day, and a single partition does not "
                "show which day they belong to. Name the date column too or, if the rows are "
                "equally spaced, pass `time=False`."
            )
        return time_axis


def rank_subjects(keys: pd.DataFrame) -> Int[np.ndarray, "rows"]:
    """Return the dense rank of each row's subject within the key frame `keys`."""
    id_columns = [keys[label] for label in keys.columns if label != TIME]
    subject_ranks, _ = factorize_subjects(id_columns, len(keys))
    return subject_ranks


def encode_sort_keys(*key_frames: pd.DataFrame) -> list[Complex[np.ndarray, "_rows"]]:
    """Encode each of `key_frames` as ``subject_rank + 1j * time``, with ranks common to all.

    NumPy orders complex numbers lexicographically, so `np.argsort` and `np.searchsorted` then order
    rows by subject and time.
    """
    all_keys = pd.concat([keys for keys in key_frames if len(keys)] or key_frames[:1])
    sort_keys = rank_subjects(all_keys).astype(complex)
    sort_keys.imag = all_keys[TIME]  # Multiplying an infinite time by 1j would give a NaN rank.
    split_indices = np.cumsum([len(keys) for keys in key_frames[:-1]])
    return np.split(sort_keys, split_indices)


def _decode_categories(id_column: pd.Series) -> pd.Series:
    """Return the values with a default index. Category codes would differ between partitions."""
    if isinstance(id_column.dtype, pd.CategoricalDtype):
        return pd.Series(id_column.to_numpy())
    return id_column.reset_index(drop=True)
