"""The summary that ``jaximpute fill`` prints when it has finished."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jaximpute.cli.console import print_lines, print_table
from jaximpute.io.dataset_writer import RunMetadata
from jaximpute.messages import format_truncated_list
from jaximpute.series.constraints.relations import Constraints
from jaximpute.series.report import format_method_weights
from jaximpute.series.result import NO_INTERVAL_REASON, UNSUPPORTED_REASON, ImputationResult
from jaximpute.tables.schema import Schema
from jaximpute.tables.summary import (
    describe_stuck_sensors,
    describe_unfilled_columns,
    summarize_schema,
)

_MAX_LISTED_COLUMNS = 50
_MAX_LISTED_NOTES = 5
_MAX_LISTED_CONSTRAINTS = 20
# A number that needs this many decimals or trailing zeros is printed in scientific notation.
_SCIENTIFIC_DECIMALS = 7
_ERROR_LEGEND = "Errors are mean absolute, on held-out gaps, in each column's units."


def print_summary(result: ImputationResult, report: pd.DataFrame) -> None:
    """Print the schema, each column's fills and errors, and notes on one filled table.

    Args:
      result: The imputed table.
      report: The `report_` of its imputer.
    """
    counts = result.count_cells().loc[report.index]
    method_weights = result.compute_method_weights()
    methods = {
        name: format_method_weights(method_weights.loc[name].to_dict())
        for name in report.index[:_MAX_LISTED_COLUMNS]
    }
    constraint_lines = describe_constraints(result.constraints, result.table.schema)
    print_lines(*summarize_schema(result.table, result.encoding), *constraint_lines)
    _print_column_table(report, counts.filled.to_dict(), methods)

    notes = _describe_totals(report, counts.filled.sum())
    extrapolated_count = counts.outside.sum()
    if extrapolated_count:
        notes.append(
            f"That includes {extrapolated_count:,} outside the readings, before a column's first "
            "or after its last; --no-extrapolate leaves such cells."
        )
    notes.append(_ERROR_LEGEND)
    if report.mae.isna().any():
        notes.append("An unknown error means too few readings to hold some out.")
    print_lines(*notes, *_describe_ensemble(result), *_describe_table(result))


def print_directory_summary(
    totals: RunMetadata, report: pd.DataFrame, skipped_files: Sequence[Path]
) -> None:
    """Print each column's fills and errors, and notes on a filled directory.

    Args:
      totals: The cell counts and notes of all output files together.
      report: The `report_` of the imputer.
      skipped_files: The input files that are not Parquet.
    """
    _print_column_table(report, totals.filled, report.method.to_dict())

    notes = _describe_totals(report, sum(totals.filled.values()))
    unfilled_count = sum(totals.left.values())
    if unfilled_count:
        notes.append(f"Left {unfilled_count:,} cells in gaps.")
    notes.append(_ERROR_LEGEND)
    if skipped_files:
        notes.append(f"Skipped files that are not Parquet: {format_truncated_list(skipped_files)}.")
    notes += [f"In some rows: {note}" for note in totals.notes[:_MAX_LISTED_NOTES]]
    if len(totals.notes) > _MAX_LISTED_NOTES:
        notes.append(f"... and {len(totals.notes) - _MAX_LISTED_NOTES:,} more such notes.")
    print_lines(*notes)


def describe_constraints(constraints: Constraints, schema: Schema) -> list[str]:
    """Return a line that lists the identities and orders, or no line if there are none."""
    formulas = [relation.describe(schema.variables) for relation in constraints.relations]
    if not formulas:
        return []
    return [f"Constraints: {format_truncated_list(formulas, _MAX_LISTED_CONSTRAINTS)}."]


def format_two_digits(number: float, reference: float | None = None) -> str:
    """Format a positive number with two significant digits.

    Args:
      number: The number. NaN is formatted as ``"unknown"``.
      reference: Use as many decimals as two significant digits of this number need instead, but
        keep at least one significant digit of `number`.

    Returns:
      The formatted number.

    Example:
      >>> format_two_digits(1234.5), format_two_digits(0.0456, reference=1.2)
      ('1,200', '0.05')
    """
    if np.isnan(number):
        return "unknown"
    if number == 0:
        return "0"
    decimals = max(_count_decimals(reference or number, 2), _count_decimals(number, 1))
    if abs(decimals) >= _SCIENTIFIC_DECIMALS:
        return f"{number:.1e}"
    return f"{round(number, decimals):,.{max(decimals, 0)}f}"


def _count_decimals(number: float, significant_digits: int) -> int:
    """Return the argument of `round` that leaves `number` with `significant_digits`."""
    rounded = float(f"{number:.{significant_digits}g}")
    exponent = int(np.floor(np.log10(rounded)))
    return significant_digits - 1 - exponent


def _print_column_table(
    report: pd.DataFrame, filled_counts: Mapping[str, int], methods: Mapping[str, str]
) -> None:
    """Print each column's number of fills, its methods, its error and linear interpolation's."""
    rows = []
    for name, scores in report.iloc[:_MAX_LISTED_COLUMNS].iterrows():
        error = format_two_digits(scores.mae)
        if scores.mae_error > 0:
            error += f" ± {format_two_digits(scores.mae_error, scores.mae)}"
        linear_error = format_two_digits(scores.linear_mae)
        rows.append([name, f"{filled_counts.get(name, 0):,}", methods[name], error, linear_error])
    print_table(["column", "filled", "by", "likely error", "linear's"], rows)


def _describe_totals(report: pd.DataFrame, filled_count: int) -> list[str]:
    notes = []
    if len(report) > _MAX_LISTED_COLUMNS:
        notes.append(f"... and {len(report) - _MAX_LISTED_COLUMNS} more columns.")
    notes.append(f"Filled {filled_count:,} cells.")
    return notes


def _describe_ensemble(result: ImputationResult) -> list[str]:
    """Return notes on the pooling of subjects, and on cells without an interval."""
    notes = []
    pooling = result.ensemble.pooling
    if pooling is not None:
        if pooling.has_subject_columns:
            note = "Subjects helped each other: each was filled from the others' readings too."
        else:
            note = "Subjects helped each other, through their mean course in time."
        notes.append(f"{note} --independent keeps them apart.")
    if not result.ensemble.is_calibrated:
        notes.append(f"There is {NO_INTERVAL_REASON}.")
    unsupported_count = result.estimates.is_unsupported[result.cell_indices].sum()
    if unsupported_count:
        notes.append(f"{unsupported_count:,} cells have no interval: they {UNSUPPORTED_REASON}.")
    return notes


def _describe_table(result: ImputationResult) -> list[str]:
    """Return notes on absent timestamps, stuck sensors, unfilled gaps and parsing."""
    table = result.table
    notes = []
    if table.absent_row_count and table.row_index.is_added.any():
        notes.append(f"{table.absent_row_count:,} absent timestamps were added.")
    elif table.absent_row_count:
        notes.append(
            f"{table.absent_row_count:,} absent timestamps were counted as elapsed time; "
            "--add-rows adds them."
        )
    stuck_notes = describe_stuck_sensors(table, result.encoding)
    for name, note in zip(table.schema.variables, stuck_notes, strict=True):
        if note:
            notes.append(f"{name}: {note}")
    return [
        *notes,
        *result.describe_requested_omissions(),
        *result.describe_omissions(),
        *describe_unfilled_columns(table),
        *table.notes,
    ]
