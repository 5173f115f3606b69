"""``jaximpute curves``."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaximpute import registry
from jaximpute.cli.console import print_lines
from jaximpute.cli.estimator_setup import create_estimator
from jaximpute.cli.job import Job, check_draw_count
from jaximpute.curves.axes import Axes
from jaximpute.curves.components import Components
from jaximpute.errors import OptionError
from jaximpute.estimators.curve_imputer import CurveImputer
from jaximpute.estimators.curve_inputs import check_request, read_points
from jaximpute.io import formats
from jaximpute.tables.points import Points

_DEFAULT_PLOTTED_SUBJECTS = 6
_MAX_PLOTTED_SUBJECTS = 60
_PLOTTED_COMPONENTS = 3
# The id, the time, the value and the number of the draw.
_DRAW_COLUMN_COUNT = 4


class _PredictOptions(TypedDict):
    """The keyword arguments of `CurveImputer.predict`."""

    level: float
    band: str
    derivative: int


def run(
    times: list[str] | None = None,
    band: str = "reading",
    derivative: int = 0,
    draws: int = 0,
    subjects: list[str] | None = None,
    **options: Any,
) -> None:
    """Fit or load a `CurveImputer`, and write its curves, components and figure atomically."""
    job = Job.pop_from(options)
    if draws and derivative:
        raise OptionError("--draws gives curves, not their derivatives. Omit it or --derivative.")
    if subjects and not job.plot:
        raise OptionError("--subjects would have no effect without --plot.")
    imputer = create_estimator(CurveImputer, options, job.model)
    input_file = job.read_input(imputer)
    frame = input_file.frame
    predict_options = _PredictOptions(level=job.level, band=band, derivative=derivative)
    needs_components = bool(job.components or job.scores)
    check_request(imputer, **predict_options, draws=bool(draws), components=needs_components)

    trains_network = imputer.method not in registry.CURVE_CLASSICAL_METHODS
    with job.enable_checkpoints(imputer, trains_network):
        # Detect invalid --subjects and --times before the fit, which is slow.
        if times or job.plot:
            points = read_points(imputer, frame)
            plotted_subjects = _select_subjects(points, subjects)
            if times:
                points.read_times(times)
        if draws or formats.is_workbook(job.out):
            _check_result_size(job, imputer, read_points(imputer, frame), times, draws or 1)
        if not job.model:
            imputer.fit(frame)

        if draws:
            curves = imputer.sample(frame, times, draws, imputer.seed)
        else:
            curves = imputer.predict(frame, times, **predict_options)
        components = imputer.components(frame, times) if needs_components else None

        with job.stage_outputs() as stage:
            assert job.out
            input_file.write_derived(curves, stage(job.out))
            if components and job.components:
                functions = components.functions.assign(mean=components.mean.array)
                input_file.write_derived(functions.reset_index(), stage(job.components))
            if components and job.scores:
                input_file.write_derived(components.scores.reset_index(), stage(job.scores))
            if job.plot:
                _plot_subjects(stage(job.plot), imputer, points, plotted_subjects, predict_options)
            job.save_estimator(imputer)

    band_description = None if draws else _describe_band(predict_options)
    _print_summary(imputer, curves, components, band_description)
    job.print_output_paths()


def _check_result_size(
    job: Job, imputer: CurveImputer, points: Points, times: list[str] | None, draw_count: int
) -> None:
    """Raise an error if the curves have too many cells, or too many rows for a workbook."""
    axes = imputer.fitted_.axes if job.model else Axes.fit(points, None)
    rows_per_draw = len(points.row_index.subjects) * (len(times) if times else axes.output_size)
    check_draw_count(draw_count, rows_per_draw * _DRAW_COLUMN_COUNT)
    if formats.is_workbook(job.out):
        formats.check_fits_sheet(1 + draw_count * rows_per_draw)


def _select_subjects(points: Points, requested_ids: list[str] | None) -> Int[np.ndarray, "plotted"]:
    """Return the indices of the subjects to plot, in order of first appearance."""
    subject_order = points.row_index.get_order_of_appearance()
    if not requested_ids:
        return subject_order[:_DEFAULT_PLOTTED_SUBJECTS]
    subject_ids = points.row_index.subjects[subject_order].astype(str)
    unknown_ids = [
        repr(subject_id) for subject_id in requested_ids if subject_id not in subject_ids
    ]
    if unknown_ids:
        raise OptionError(f"--subjects names {', '.join(unknown_ids)}, which the table lacks.")
    if len(requested_ids) > _MAX_PLOTTED_SUBJECTS:
        raise OptionError(
            f"--subjects takes at most {_MAX_PLOTTED_SUBJECTS} ids, but got {len(requested_ids)}."
        )
    return subject_order[subject_ids.isin(requested_ids)]


def _describe_band(predict_options: _PredictOptions) -> str:
    if predict_options["derivative"]:
        column_kind = "the curve's slope"
    elif predict_options["band"] == "curve":
        column_kind = "the curve"
    else:
        column_kind = "a new reading, noise included"
    return f"a {predict_options['level']:.0%} interval for {column_kind}"


def _print_summary(
    imputer: CurveImputer,
    curves: pd.DataFrame,
    components: Components | None,
    band_description: str | None,
) -> None:
    """Print the method, its held-out error, the meaning of the band and the explained variance."""
    report = imputer.report_.iloc[0]
    note = f"; {report.note}" if report.note else ""
    lines = [f"Made {curves[imputer.id].nunique():,} curves with {report.method}{note}."]
    if report.held_out:
        lines.append(
            f"On {report.held_out:,} held-out readings the mean absolute error is {report.mae:.4g}."
        )
    if band_description:
        lines.append(f"lower and upper are {band_description}.")
    if components:
        fractions = [f"{name} {fraction:.1%}" for name, fraction in components.explained.items()]
        lines.append(f"Explained variance of the curves: {', '.join(fractions)}.")
    print_lines(*lines)


def _plot_subjects(
    path: Path,
    imputer: CurveImputer,
    points: Points,
    subjects: Int[np.ndarray, "plotted"],
    predict_options: _PredictOptions,
) -> None:
    """Save a figure of the curves of `subjects`, and of the population's mean and components."""
    from jaximpute.plotting.figures import plot_curves  # Deferred: Matplotlib is slow.

    axes = imputer.fitted_.axes
    frame = points.columns.frame[points.find_subject_rows(subjects)]
    # Plot on the model's grid, because the output times may be too coarse to look smooth.
    times = points.write_times(axes.grid_times)
    curves = imputer.predict(frame, times, **predict_options)
    values, lower, upper = (
        curves[name].to_numpy().reshape(len(subjects), -1) for name in curves.columns[2:]
    )

    observations = []
    if not predict_options["derivative"]:
        for subject in subjects:
            is_subject = points.subject == subject
            observed_times = points.time_axis.to_plot_units(points.times[is_subject])
            observations.append((observed_times, points.values[is_subject]))

    population_charts: Mapping[str, Mapping[str, np.ndarray]] = {}
    has_other_units = axes.scaling.find_shifted_variables(points.values[:, None]).any()
    if imputer.fitted_.basis and not has_other_units:
        population_charts = _build_population_charts(imputer.components(frame, times))

    line_label = "slope" if predict_options["derivative"] else "curve"
    plot_curves(
        path,
        points.time_axis.to_plot_units(axes.grid_times),
        {line_label: values},
        observations,
        [f"{imputer.id} {points.row_index.subjects[subject]}" for subject in subjects],
        f"{imputer.value}, with {_describe_band(predict_options)}",
        (lower, upper),
        population_charts,
    )


def _build_population_charts(components: Components) -> dict[str, dict[str, np.ndarray]]:
    """Return the mean and the leading eigenfunctions, by chart title and legend label."""
    leading_functions = {
        f"{name}, {fraction:.0%}": components.functions[name].to_numpy()
        for name, fraction in components.explained[:_PLOTTED_COMPONENTS].items()
    }
    return {
        "mean of the fitted subjects": {"mean": components.mean.to_numpy()},
        "leading components": leading_functions,
    }
