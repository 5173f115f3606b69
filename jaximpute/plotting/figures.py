"""Line, bar and curve figures. They avoid pyplot, so they need no display or global state."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Shaped
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

# Matplotlib's colour cycle has this many colours. Each further cycle gets another marker.
_COLOUR_COUNT = 10
_MARKERS = "os^"
_MAX_GRID_COLUMNS = 3

Curves = Float[np.ndarray, "subjects times"]


def plot_lines(
    path: Path,
    lines: Mapping[str, tuple[ArrayLike, ArrayLike]],
    title: str,
    x_label: str,
    y_label: str,
) -> None:
    """Save a line chart.

    Args:
      path: The image file.
      lines: The x and y coordinates of each line, by legend label.
      title: The title of the chart.
      x_label, y_label: The labels of the axes.
    """
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for index, (label, (x_values, y_values)) in enumerate(lines.items()):
        marker = _MARKERS[index // _COLOUR_COUNT % len(_MARKERS)]
        axes.plot(x_values, y_values, marker=marker, markersize=4, label=label)
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def plot_bars(path: Path, panels: Mapping[str, Mapping[str, float]], title: str) -> None:
    """Save a row of horizontal bar charts.

    Args:
      path: The image file.
      panels: By chart title, the length of each bar by its label.
      title: The title of the figure.
    """
    max_bar_count = max(len(lengths) for lengths in panels.values())
    figure_size = (max(6, 3.8 * len(panels)), 1.4 + 0.35 * max_bar_count)
    figure = Figure(figsize=figure_size, layout="constrained")
    axes_row = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (chart_title, lengths) in zip(axes_row, panels.items(), strict=True):
        # `barh` draws from the bottom up.
        bars = axes.barh(list(lengths)[::-1], list(lengths.values())[::-1])
        axes.bar_label(bars, fmt="%.3g", padding=2)
        axes.set_title(chart_title)
        axes.margins(x=0.2)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def plot_curves(
    path: Path,
    grid: Shaped[np.ndarray, "times"],
    lines: Mapping[str, Curves],
    observations: Sequence[tuple[np.ndarray, np.ndarray]],
    subject_titles: Sequence[str],
    title: str,
    band: tuple[Curves, Curves] | None = None,
    population: Mapping[str, Mapping[str, Float[np.ndarray, "times"]]] | None = None,
) -> None:
    """Save a grid of charts: one for each subject, and then one for each entry of `population`.

    Args:
      path: The image file.
      grid: The times at which all curves are given.
      lines: Each subject's curve, by legend label. The label ``"truth"`` is drawn in grey.
      observations: The times and values of each subject's observations, or empty.
      subject_titles: The title of each subject's chart.
      title: The title of the figure.
      band: The lower and upper bounds of each subject's interval.
      population: By chart title, functions of the whole population by legend label.
    """
    population = population or {}
    chart_titles = [*subject_titles, *population]
    column_count = min(_MAX_GRID_COLUMNS, len(chart_titles))
    row_count = math.ceil(len(chart_titles) / column_count)
    figure_size = (max(6, 3.8 * column_count), 0.9 + 2.3 * row_count)
    figure = Figure(figsize=figure_size, layout="constrained")
    for index, chart_title in enumerate(chart_titles):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.set_title(chart_title, fontsize=10, parse_math=False)
        axes.tick_params("x", labelrotation=30 if grid.dtype.kind == "M" else 0)

    for subject, axes in enumerate(figure.axes[: len(subject_titles)]):
        if band:
            lower, upper = band
            axes.fill_between(grid, lower[subject], upper[subject], alpha=0.2, linewidth=0)
        for label, curves in lines.items():
            colour = "0.6" if label == "truth" else None
            axes.plot(grid, curves[subject], linewidth=1.2, label=label, color=colour)
        if observations:
            axes.plot(*observations[subject], "k.", label="readings")
    for axes, functions in zip(
        figure.axes[len(subject_titles) :], population.values(), strict=True
    ):
        _draw_functions(axes, grid, functions)

    figure.suptitle(title, parse_math=False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=100)


def _draw_functions(
    axes: Axes,
    grid: Shaped[np.ndarray, "times"],
    functions: Mapping[str, Float[np.ndarray, "times"]],
) -> None:
    # The colours start at C1, because C0 is that of the subjects' curves.
    for colour_index, (label, values) in enumerate(functions.items(), start=1):
        axes.plot(grid, values, linewidth=1.5, label=label, color=f"C{colour_index}")
    if len(functions) > 1:
        axes.legend(fontsize=8, frameon=False)
