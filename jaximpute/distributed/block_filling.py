"""Imputation of one block, with its halo and anchors as context."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaximpute.distributed.blocks import find_partitions
from jaximpute.distributed.row_keys import PartitionParser, Rows
from jaximpute.series.fitted_series import FittedSeries
from jaximpute.series.result import ImputationResult, TransformOptions
from jaximpute.tables.columns import Columns
from jaximpute.tables.from_panel import add_fill_flags
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.reading import read_table
from jaximpute.tables.summary import describe_unfilled_columns

# The temporary time column of a table that has none.
_STEP_COLUMN = "<step>"


class FilledRows(NamedTuple):
    """The filled rows of a block or a partition.

    Attributes:
      rows: The rows. An added row has the row number of an adjacent input row.
      counts: The numbers of missing cells that are `filled` and `unfilled`, by variable. For a
        block they are also by partition.
      notes: Messages for the user about these rows.
    """

    rows: Rows
    counts: pd.DataFrame
    notes: tuple[str, ...] = ()


class BlockFiller(NamedTuple):
    """A fitted model, and the options with which it fills each block.

    Attributes:
      fitted: The `fitted_` of an `Imputer`.
      parse_options, add_rows, transform_options: From the parameters of that imputer.
      compute_values: Returns the values to write into the gaps: the fills, or one interval bound.
      add_flags: Whether to add, for each filled column, a column that flags its fills.
    """

    fitted: FittedSeries
    parse_options: ParseOptions
    add_rows: bool | None
    transform_options: TransformOptions
    compute_values: Callable[[ImputationResult], np.ndarray] = ImputationResult.compute_values
    add_flags: bool = False

    @property
    def parser(self) -> PartitionParser:
        """The parser for the fitted schema."""
        return PartitionParser(self.fitted.schema, self.parse_options)

    def fill_block(
        self,
        block: Rows,
        halo: Rows,
        anchors: Rows,
        partition_offsets: Int[np.ndarray, "partitions+1"],
    ) -> FilledRows:
        """Fill the rows of one block.

        Args:
          block: The rows to fill.
          halo, anchors: Rows of other blocks, which are used as context and are not returned.
          partition_offsets: The number of each partition's first row.

        Returns:
          The rows of `block` and any added rows, with their cell counts.
        """
        rows = Rows.merge([block, halo, anchors])
        is_anchor = np.isin(rows.row_numbers, anchors.row_numbers)
        is_context = is_anchor | np.isin(rows.row_numbers, halo.row_numbers)
        table = self._parse_rows(rows, is_context, is_anchor)
        result = self.fitted.impute(table, self.transform_options)
        filled_table = result.write_values(self.compute_values(result))
        if self.add_flags:
            filled_table = add_fill_flags(table, filled_table)

        # An added row (source -1) is attributed to the input row that precedes it in time.
        sources = pd.Series(filled_table.source).where(filled_table.source >= 0)
        sources = sources.bfill() if table.row_index.is_newest_first else sources.ffill()
        source_indices = sources.to_numpy(int)
        frame = filled_table.frame
        if not self.fitted.schema.time:
            frame = frame.drop(columns=_STEP_COLUMN)
        output_rows = Rows(frame, rows.row_numbers[source_indices])

        row_numbers = table.layout.select_wide_rows(rows.row_numbers)[table.row_index.table_row]
        partitions = find_partitions(row_numbers, partition_offsets)
        return FilledRows(
            rows=output_rows.take(~is_context[source_indices]),
            counts=_count_cells(result, partitions),
            notes=(*result.describe_omissions(), *describe_unfilled_columns(table)),
        )

    def build_empty_result(self, example: pd.DataFrame) -> FilledRows:
        """Return the result for an empty partition: the columns of `example`, and any flags."""
        frame = example.iloc[:0].copy()
        schema = self.fitted.schema
        flag_names = ["filled"] if schema.variable else []
        if self.add_flags:
            filled_names = [schema.value] if schema.value else schema.targets
            flag_names += [
                f"{name}_filled" for name in Columns(frame).names if name in filled_names
            ]
        for name in flag_names:
            frame[Columns(frame).get_unused_name(name)] = np.zeros(0, bool)
        counts = pd.DataFrame({"filled": [], "unfilled": []}, dtype=int)
        return FilledRows(Rows.from_partition(frame, 0), counts)

    def _parse_rows(
        self, rows: Rows, is_context: Bool[np.ndarray, "rows"], is_anchor: Bool[np.ndarray, "rows"]
    ) -> ParsedTable:
        frame = rows.frame
        schema = self.fitted.schema
        if not schema.time:
            frame = frame.assign(**{_STEP_COLUMN: _compute_steps(rows, schema.id, is_anchor)})
            schema = dataclasses.replace(schema, time=(_STEP_COLUMN,))
        return read_table(
            Columns(frame),
            schema,
            self.parse_options,
            add_rows=self.add_rows,
            is_context=is_context,
        )


def _compute_steps(
    rows: Rows, id_names: tuple[str, ...], is_anchor: Bool[np.ndarray, "rows"]
) -> Float[np.ndarray, "rows"]:
    """Return times for a table that has none.

    Consecutive rows of a subject are one step apart. The rows between an anchor and its neighbour
    are not in the block, so their distance is the difference of their row numbers.
    """
    subjects = Columns(rows.frame).group_rows(id_names)
    distances = pd.Series(rows.row_numbers).groupby(subjects).diff()
    follows_anchor = pd.Series(is_anchor).groupby(subjects).shift(fill_value=False)
    increments = distances.where(is_anchor | follows_anchor, 1)
    increments = increments.where(distances.notna(), 0)  # Each subject starts at time 0.
    return increments.groupby(subjects).cumsum().to_numpy()


def _count_cells(result: ImputationResult, partitions: Int[np.ndarray, "rows"]) -> pd.DataFrame:
    """Count the `filled` and `unfilled` cells by variable and by the `partitions` of their rows."""
    distinct_partitions, partition_codes = np.unique(partitions, return_inverse=True)

    def count_by_partition(cell_mask: Bool[np.ndarray, "rows variables"]) -> np.ndarray:
        counts_by_variable = [
            np.bincount(partition_codes[row_mask], minlength=len(distinct_partitions))
            for row_mask in cell_mask.T
        ]
        return np.transpose(counts_by_variable).ravel()

    counts = {
        "filled": count_by_partition(result.filled_mask),
        "unfilled": count_by_partition(result.table.target_mask & ~result.filled_mask),
    }
    levels = [distinct_partitions, result.table.schema.variables]
    return pd.DataFrame(counts, pd.MultiIndex.from_product(levels, names=["partition", "variable"]))
