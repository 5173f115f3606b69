"""The contents of line, bar and curve figures."""

import numpy as np

from jaximpute.plotting.figures import plot_bars, plot_curves, plot_lines


def test_plot_lines_distinguishes_more_lines_than_there_are_colours(saved_figures):
    lines = {f"method {index}": ([0, 1], [0, index]) for index in range(12)}

    plot_lines("unused.png", lines, "title", "x", "y")

    (axes,) = saved_figures[0].axes
    assert len({(line.get_color(), line.get_marker()) for line in axes.lines}) == 12


def test_plot_bars_draws_the_first_bar_at_the_top(saved_figures):
    plot_bars("unused.png", {"setting": {"first": 1.0, "second": 2.0}}, "title")

    (axes,) = saved_figures[0].axes
    bars_from_top = sorted(axes.patches, key=lambda bar: -bar.get_y())
    assert [bar.get_width() for bar in bars_from_top] == [1.0, 2.0]


def test_plot_curves_draws_the_population_after_the_subjects(saved_figures):
    grid = np.arange(3.0)
    curves = np.array([[0.0, 1, 2], [4, 3, 2]])
    mean = curves.mean(axis=0)
    population = {"population": {"mean": mean}}

    plot_curves("unused.png", grid, {"curve": curves}, [], ["a", "b"], "title", None, population)

    all_axes = saved_figures[0].axes
    assert [axes.get_title() for axes in all_axes] == ["a", "b", "population"]
    plotted_values = [axes.lines[0].get_ydata() for axes in all_axes]
    np.testing.assert_array_equal(plotted_values, [*curves, mean])
