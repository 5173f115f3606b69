"""``jaximpute inspect``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaximpute.cli.console import print_lines, print_table
from jaximpute.cli.estimator_setup import create_estimator
from jaximpute.cli.job import Job
from jaximpute.cli.summary import describe_constraints
from jaximpute.cli.table_options import parse_table_options
from jaximpute.estimators.imputer import Imputer
from jaximpute.estimators.pipeline import infer_table
from jaximpute.series.constraints.search import learn_constraints
from jaximpute.tables.encoding import Encoding
from jaximpute.tables.parsed_table import ParsedTable
from jaximpute.tables.summary import compute_missing_fractions, summarize_columns, summarize_schema

_HEADERS = ("column", "role", "kind", "readings", "gaps", "longest", "where", "note")
_PRINTED_BIN_COUNT = 30
_PLOTTED_BIN_COUNT = 1000
# A character for each bin of rows, in order of increasing missing fraction.
_SPARKLINE_CHARACTERS = ".-+*#"
_SPARKLINE_LEGEND = (
    "The rows run from left to right, subject by subject: "
    f"{_SPARKLINE_CHARACTERS[0]} has no gap, {_SPARKLINE_CHARACTERS[-1]} is mostly gaps."
)


def run(**options: Any) -> None:
    """Print a file's inferred schema and the positions of its gaps."""
    parse_table_options(options)
    job = Job.pop_from(options)
    imputer = create_estimator(Imputer, options, job.model)
    table, encoding = infer_table(imputer, job.read_input(imputer).frame)

    lines = summarize_schema(table, encoding)
    if imputer.constraints:
        lines += describe_constraints(learn_constraints(table, encoding), table.schema)
    print_lines(*lines)
    _print_columns(table, encoding)
    print_lines(_SPARKLINE_LEGEND, *table.notes)
    if job.plot:
        with job.stage_outputs() as stage:
            _plot_missing_cells(stage(job.plot), table)
        job.print_output_paths()


def _print_columns(table: ParsedTable, encoding: Encoding) -> None:
    """Print a row for each column, with a sparkline of its gaps."""
    sparklines = _build_sparklines(table)
    rows = []
    for name, column in summarize_columns(table, encoding).iterrows():
        counts = column[["readings", "gaps", "longest_gap"]]
        formatted_counts = ["" if pd.isna(count) else f"{count:,}" for count in counts]
        sparkline = sparklines.get(name, "")
        rows.append([name, column.role, column.kind, *formatted_counts, sparkline, column.note])
    print_table(_HEADERS, rows)


def _build_sparklines(table: ParsedTable) -> dict[str, str]:
    """Return, by variable, a character for the missing fraction of each bin of rows."""
    missing_fractions = compute_missing_fractions(~table.panel.observed, _PRINTED_BIN_COUNT)
    # Rounding up reserves the first character for bins without any gap.
    levels = np.ceil(missing_fractions * (len(_SPARKLINE_CHARACTERS) - 1)).astype(int)
    sparklines = {}
    for name, variable_levels in zip(table.schema.variables, levels.T, strict=True):
        sparklines[name] = "".join(_SPARKLINE_CHARACTERS[level] for level in variable_levels)
    return sparklines


def _plot_missing_cells(path: Path, table: ParsedTable) -> None:
    from jaximpute.plotting.series_figures import plot_gaps  # Deferred: Matplotlib is slow.

    is_missing = ~table.panel.observed
    missing_fractions = compute_missing_fractions(is_missing, _PLOTTED_BIN_COUNT)
    plot_gaps(path, missing_fractions, table.schema.variables, len(is_missing))
