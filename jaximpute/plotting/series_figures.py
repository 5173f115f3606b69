"""Figures of a table's gaps, of its fills, and of a comparison of methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure, FigureBase

from jaximpute.plotting.chart import Chart

_FIGURE_WIDTH = 10
_CHART_HEIGHT = 1.9
_MAX_TICK_LABELS = 60


def plot_fills(path: Path, charts: Sequence[Chart], title: str, band_label: str) -> None:
    """Save a column of time-series charts.

    Args:
      path: The image file.
      charts: The charts, from top to bottom.
      title: The title of the figure.
      band_label: The legend label of the charts' intervals.
    """
    figure = Figure(figsize=(_FIGURE_WIDTH, _compute_height(charts)), layout="constrained")
    _draw_charts(figure, charts, title, band_label)
    figure.savefig(path, dpi=100)


def plot_comparison(
    path: Path,
    errors: Mapping[str, float],
    standard_errors: Sequence[float],
    charts: Sequence[Chart],
    title: str,
) -> None:
    """Save a bar chart of the methods' errors, above charts of their fills in the same colours.

    Args:
      path: The image file.
      errors: Each method's error relative to linear interpolation's.
      standard_errors: The standard error of each of `errors`.
      charts: Charts whose `fills` are in the order of `errors`.
      title: The title above `charts`.
    """
    heights = [0.9 + 0.25 * len(errors), _compute_height(charts)]
    figure = Figure(figsize=(_FIGURE_WIDTH, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]

    axes = top.subplots()
    lengths = np.nan_to_num(list(errors.values()), posinf=0)
    colours = [_get_fill_colour(index) for index in range(len(errors))]
    bars = axes.barh(list(errors), lengths, xerr=np.nan_to_num(standard_errors), color=colours)
    axes.bar_label(bars, [f"{error:.2f}" for error in errors.values()], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    top.suptitle("Mean absolute error on hidden gaps, over linear interpolation's")

    _draw_charts(bottom, charts, title, band_label="")
    figure.savefig(path, dpi=100)


def plot_gaps(
    path: Path,
    missing_fractions: Float[np.ndarray, "bins variables"],
    names: Sequence[str],
    row_count: int,
) -> None:
    """Save a heat map of missing values, with a strip for each variable.

    Args:
      path: The image file.
      missing_fractions: The fraction of missing cells in each bin of consecutive rows.
      names: The name of each variable.
      row_count: The number of rows in all bins together.
    """
    height = min(1.4 + 0.25 * len(names), 14)
    figure = Figure(figsize=(_FIGURE_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        missing_fractions.T,
        cmap="Oranges",
        vmin=0,
        vmax=1,
        aspect="auto",
        interpolation="nearest",
        extent=(0, row_count, len(names) - 0.5, -0.5),
    )
    tick_stride = 1 + len(names) // _MAX_TICK_LABELS
    axes.set_yticks(range(0, len(names), tick_stride), names[::tick_stride], parse_math=False)
    axes.set_xlabel("row, in order of subject and time")
    figure.colorbar(image, label="fraction missing")
    figure.savefig(path, dpi=100)


def _compute_height(charts: Sequence[Chart]) -> float:
    return 0.9 + _CHART_HEIGHT * len(charts)


def _get_fill_colour(index: int) -> str:
    """Return the colour of the `index`-th method. C0 is that of the observed values."""
    return f"C{index + 1}"


def _draw_charts(figure: FigureBase, charts: Sequence[Chart], title: str, band_label: str) -> None:
    """Draw `charts` one above the other, with one title and one legend."""
    axes_column = figure.subplots(len(charts), squeeze=False)[:, 0]
    for axes, chart in zip(axes_column, charts, strict=True):
        _draw_values(axes, chart.unwrap_angles(), band_label)
        _format_axes(axes, chart)
    figure.suptitle(title, parse_math=False)
    handles, labels = axes_column[-1].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=8, frameon=False)


def _draw_values(axes: Axes, chart: Chart, band_label: str) -> None:
    """Draw the band, the observed values, and the fills and true values in the gaps."""
    times = chart.times
    is_missing = np.isnan(chart.observed)
    # A fill's line includes the observed cell on each side of its gap, to join the two lines.
    is_near_gap = np.convolve(is_missing, np.ones(3))[1:-1] > 0
    if chart.band:
        lower, upper = chart.band
        axes.fill_between(
            times, lower, upper, color="C1", alpha=0.25, linewidth=0, label=band_label
        )
    axes.plot(times, chart.observed, ".-", color="C0", markersize=2, linewidth=1, label="readings")
    for index, (label, fill) in enumerate(chart.fills.items()):
        gap_values = np.where(is_near_gap, fill, np.nan)
        axes.plot(times, gap_values, color=_get_fill_colour(index), linewidth=1.3, label=label)
    if chart.truth is not None:
        true_values = chart.truth[is_missing]
        axes.plot(times[is_missing], true_values, ".", color="black", markersize=2.5, label="truth")


def _format_axes(axes: Axes, chart: Chart) -> None:
    """Set the title, limits and ticks of a chart."""
    times = chart.times
    axes.set_title(chart.title, fontsize=10, loc="left", parse_math=False)
    axes.set_xlabel(chart.time_unit)
    if chart.category_labels:
        codes = range(len(chart.category_labels))
        axes.set_yticks(codes, chart.category_labels, parse_math=False)
    if times[0] < times[-1]:
        # Automatic limits would omit the rows that have no value.
        axes.set_xlim(times[0], times[-1])
    if times.dtype.kind == "M":
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    elif not (times % 1).any():
        axes.locator_params("x", integer=True)
