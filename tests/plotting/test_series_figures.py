"""The contents of figures of fills."""

import numpy as np

from jaximpute.plotting.chart import Chart
from jaximpute.plotting.series_figures import plot_fills


def test_plot_fills_draws_a_fill_only_between_the_ends_of_its_gap(saved_figures):
    observed = np.array([0, 1, np.nan, 3, 4])
    chart = Chart("flow", np.arange(5), "row", observed, {"fills": np.arange(5.0)})

    plot_fills("unused.png", [chart], "title", "interval")

    (axes,) = saved_figures[0].axes
    values_by_label = {line.get_label(): line.get_ydata() for line in axes.lines}
    np.testing.assert_array_equal(values_by_label["readings"], observed)
    np.testing.assert_array_equal(values_by_label["fills"], [np.nan, 1, 2, 3, np.nan])
