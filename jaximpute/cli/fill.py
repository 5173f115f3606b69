"""``jaximpute fill``, for a single file."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaximpute import registry
from jaximpute.cli.estimator_setup import create_estimator
from jaximpute.cli.job import Job, check_draw_count
from jaximpute.cli.plot_options import PlotOptions
from jaximpute.cli.summary import print_summary
from jaximpute.cli.table_options import parse_table_options
from jaximpute.errors import OptionError
from jaximpute.estimators import pipeline
from jaximpute.estimators.imputer import Imputer
from jaximpute.io import formats
from jaximpute.io.table_file import TableFile
from jaximpute.plotting.plot_selection import select_windows
from jaximpute.series.result import ImputationResult
from jaximpute.tables.columns import Columns
from jaximpute.tables.encoding import Table
from jaximpute.tables.from_panel import add_fill_flags, from_panel
from jaximpute.tables.reshape.base import FilledTable


def run(**options: Any) -> None:
    """Fill a file or a directory, with the options that were passed on the command line."""
    if "level" in options and "intervals" not in options and "plot" not in options:
        raise OptionError("--level would have no effect without --intervals or --plot.")
    parse_table_options(options)
    plot_options = PlotOptions.pop_from(options)
    source = options["source"]
    if source.is_dir():
        from jaximpute.cli.fill_directory import fill_directory  # Deferred: Dask is optional.

        fill_directory(options)
    elif "scheduler" in options:
        raise OptionError(
            f"--scheduler is for a directory of Parquet files, and {source} is not a directory."
        )
    else:
        _fill_file(options, plot_options)


def plot_result(
    path: Path,
    result: ImputationResult,
    bounds: Sequence[Table],
    level: float,
    plot_options: PlotOptions,
    truth: Table | None = None,
) -> None:
    """Save a figure of some fills with their intervals.

    Args:
      path: The image file.
      result: The imputed table.
      bounds, level: The lower and upper bounds of the intervals, and their coverage.
      plot_options: The cells to plot.
      truth: The true values, if the gaps are simulated.
    """
    from jaximpute.plotting.series_figures import plot_fills  # Deferred: Matplotlib is slow.

    table = result.table
    values = result.compute_values()
    windows, title = select_windows(table, result.filled_mask, plot_options.resolve(table))
    charts = []
    for window in windows:
        fills = {"fills": values[window.cells]}
        chart = window.build_chart(table, result.encoding, table.panel.values, fills)
        chart = chart._replace(band=[bound[window.cells] for bound in bounds])
        if truth is not None:
            chart = chart._replace(truth=truth[window.cells])
        charts.append(chart)
    plot_fills(path, charts, title, f"{level:.0%} interval")


def _fill_file(options: dict[str, Any], plot_options: PlotOptions) -> None:
    """Read one file, fit or load a model, and write the outputs atomically."""
    draw_count = options.pop("draws", None)
    add_flags = options.pop("flags", False)
    job = Job.pop_from(options)
    imputer = create_estimator(Imputer, options, job.model)
    input_file = job.read_input(imputer)
    check_draw_count(draw_count or 1, input_file.frame.size)
    if not job.model:  # Detect these errors before the fit, which is slow.
        _check_sheet_capacity(job, imputer, input_file, draw_count or 1)
        if not plot_options.is_empty:
            table, _ = pipeline.infer_table(imputer, input_file.frame)
            plot_options.resolve(table)

    trains_network = imputer.method not in registry.CLASSICAL_METHODS
    with job.enable_checkpoints(imputer, trains_network):
        impute = pipeline.impute_table if job.model else pipeline.fit_and_impute
        result = impute(imputer, input_file.frame, input_file.read_only_mask)
        values = result.compute_values()
        output = _build_table(result, values, add_flags)
        if draw_count:
            check_draw_count(draw_count, output.frame.size)  # It may have gained rows and columns.
            drawn_values = result.sample_values(draw_count, imputer.seed)
            output = _stack_draws([_build_table(result, draw, add_flags) for draw in drawn_values])
        bounds = result.compute_intervals(job.level) if job.intervals or job.plot else []

        with job.stage_outputs() as stage:
            assert job.out
            input_file.write(output, stage(job.out), result.table.output_names)
            if job.intervals:
                interval_table = _build_interval_table(result, values, *bounds)
                input_file.write_derived(interval_table, stage(job.intervals))
            if job.plot:
                plot_result(stage(job.plot), result, bounds, job.level, plot_options)
            job.save_estimator(imputer)
    del values, output, bounds  # The summary reuses their memory.
    print_summary(result, imputer.report_)
    job.print_output_paths()


def _check_sheet_capacity(
    job: Job, imputer: Imputer, input_file: TableFile, table_count: int
) -> None:
    """Raise an error if the filled tables or the intervals have too many rows for a workbook."""
    output_is_workbook = formats.is_workbook(job.out)
    intervals_is_workbook = formats.is_workbook(job.intervals)
    may_add_rows = imputer.add_rows or (imputer.variable and imputer.add_rows is None)
    may_overflow_intervals = may_add_rows or input_file.frame.size >= formats.MAX_SHEET_ROWS

    row_count = len(input_file.frame)
    if (output_is_workbook and may_add_rows) or (intervals_is_workbook and may_overflow_intervals):
        with warnings.catch_warnings(action="ignore"):  # The fit repeats these warnings.
            table, _ = pipeline.infer_table(imputer, input_file.frame)
        if intervals_is_workbook:
            formats.check_fits_sheet(1 + int(table.target_mask.sum()))
        placeholder_values = np.nan_to_num(table.panel.values)
        row_count = len(from_panel(table, placeholder_values, table.target_mask).frame)
    if job.out and output_is_workbook:
        input_file.check_fits_workbook(row_count * table_count, job.out)


def _build_table(result: ImputationResult, values: Table, add_flags: bool) -> FilledTable:
    filled_table = result.write_values(values)
    return add_fill_flags(result.table, filled_table) if add_flags else filled_table


def _stack_draws(tables: Sequence[FilledTable]) -> FilledTable:
    """Concatenate drawn tables, and append a column that numbers them from 1."""
    frame = pd.concat([table.frame for table in tables])
    draw_numbers = np.arange(1, len(tables) + 1)
    frame[Columns(frame).get_unused_name("draw")] = draw_numbers.repeat(len(tables[0].frame))
    return FilledTable(frame, np.concatenate([table.source for table in tables]))


def _build_interval_table(
    result: ImputationResult, values: Table, lower: Table, upper: Table
) -> pd.DataFrame:
    """Return a row for each filled numeric cell: its keys, fill, bounds and main method."""
    table = result.table
    schema = table.schema
    rows, variables = np.nonzero(result.filled_mask)
    keys = table.get_keys(rows)
    if not schema.time:
        keys = {**keys, "row": table.row_index.table_row[rows] + 1}

    method_names = pd.Categorical([candidate.name for candidate in result.ensemble.candidates])
    main_method_indices = result.estimates.weights.argmax(axis=0)[result.cell_indices]
    cell_columns = {
        "column": pd.Categorical.from_codes(variables, list(schema.variables)),
        "fill": values[rows, variables],
        "lower": lower[rows, variables],
        "upper": upper[rows, variables],
        "method": method_names[main_method_indices],
    }
    # A key column that is named like one of `cell_columns` gets a trailing underscore.
    key_frame = pd.DataFrame(keys).rename(columns={name: f"{name}_" for name in cell_columns})
    # Text labels are unordered, so they have no interval.
    is_text = np.isin(schema.variables, [name for name, _ in schema.labels])
    return key_frame.assign(**cell_columns)[~is_text[variables]]
