"""``jaximpute compare``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaximpute.cli.console import print_lines, print_table
from jaximpute.cli.estimator_setup import create_estimator
from jaximpute.cli.job import Job
from jaximpute.cli.plot_options import PlotOptions
from jaximpute.cli.summary import format_two_digits
from jaximpute.cli.table_options import parse_table_options
from jaximpute.estimators.comparison import DEFAULT_METHODS, run_comparison
from jaximpute.estimators.imputer import Imputer
from jaximpute.estimators.pipeline import infer_table
from jaximpute.io.table_file import write_frame
from jaximpute.plotting.plot_selection import select_windows
from jaximpute.series.comparison import MethodComparison
from jaximpute.tables.summary import summarize_schema


def run(**options: Any) -> None:
    """Score several methods on held-out gaps of a file, and print, write or plot the scores."""
    parse_table_options(options)
    methods = options.pop("methods", DEFAULT_METHODS)
    plot_options = PlotOptions.pop_from(options)
    job = Job.pop_from(options)
    imputer = create_estimator(Imputer, options, job.model)
    frame = job.read_input(imputer).frame
    if not plot_options.is_empty:  # Detect invalid plot options before the fits, which are slow.
        table, _ = infer_table(imputer, frame)
        plot_options.resolve(table)

    parameters = imputer.set_params(progress=True).get_params()
    del parameters["method"]
    comparison = run_comparison(frame, methods, job.level, parameters)
    scores = comparison.compute_scores().sort_values("mae", kind="stable")
    _print_scores(comparison, scores, job.level)

    with job.stage_outputs() as stage:
        if job.out:
            write_frame(scores.reset_index(), stage(job.out))
        if job.plot:
            _plot_scores(stage(job.plot), comparison, scores, plot_options)
    if job.out or job.plot:
        job.print_output_paths()


def _print_scores(comparison: MethodComparison, scores: pd.DataFrame, level: float) -> None:
    """Print the schema, a row of scores for each method, and a legend."""
    rows = []
    for method, score in scores.iterrows():
        error = f"{score.mae:.2f}"
        if score.mae_error > 0:
            error += f" ± {score.mae_error:.2f}"
        coverage = "unknown" if np.isnan(score.coverage) else f"{score.coverage:.0%}"
        rows.append([method, error, coverage, format_two_digits(score.seconds)])

    held_out_cells = comparison.holdout.gaps
    cell_count = len(held_out_cells.row)
    gap_count = len(np.unique(held_out_cells.gap_id))
    print_lines(*summarize_schema(comparison.table, comparison.encoding))
    print_table(["method", "error over linear's", "coverage", "seconds"], rows)
    print_lines(
        f"Each method filled the same {cell_count:,} hidden readings, in {gap_count:,} gaps.",
        "Errors are mean absolute, and ± is one standard error.",
        f"Coverage is the fraction of those readings within the {level:.0%} intervals.",
    )


def _plot_scores(
    path: Path, comparison: MethodComparison, scores: pd.DataFrame, plot_options: PlotOptions
) -> None:
    """Save a figure of the errors, and of each method's fills in the first round's longest gaps."""
    from jaximpute.plotting.series_figures import plot_comparison  # Deferred: Matplotlib is slow.

    table = comparison.table
    held_out_mask, _, cells = comparison.holdout.rounds[0]
    observed = table.panel.hide(held_out_mask).values
    selection = plot_options.resolve(table)
    windows, title = select_windows(table, held_out_mask, selection, gap_noun="hidden gap")

    charts = []
    for window in windows:
        is_in_rows = (cells.row >= window.rows.start) & (cells.row < window.rows.stop)
        cell_indices = np.flatnonzero(is_in_rows & (cells.variable == window.variable))
        row_offsets = cells.row[cell_indices] - window.rows.start
        fills = {}
        for method in scores.index:
            fills[method] = observed[window.cells].copy()
            fills[method][row_offsets] = comparison.results[method].fill[cell_indices]
        chart = window.build_chart(table, comparison.encoding, observed, fills)
        charts.append(chart._replace(truth=table.panel.values[window.cells]))
    plot_comparison(path, scores.mae.to_dict(), scores.mae_error.tolist(), charts, title)
