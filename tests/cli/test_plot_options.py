"""The charts that ``jaximpute fill --plot`` selects."""

import numpy as np
import pandas as pd
import pytest
from helpers import run_command

from jaximpute.datasets import sensors
from jaximpute.plotting import series_figures


@pytest.fixture
def run_plot(monkeypatch):
    """Return a function that fills a table of two sites, and returns the charts and the title."""
    site_a = sensors.simulate(2000, 6, seed=0).assign(site="a")
    site_b = sensors.simulate(2000, 6, seed=1).assign(site="b")
    site_a.iloc[100:110, 0] = np.nan
    site_a.iloc[900, :6] = np.nan
    site_b.iloc[500:1200, 4] = np.nan
    pd.concat([site_a, site_b]).to_csv("in.csv")
    recorded_arguments = []

    def record_plot(path, charts, title, band_label):
        path.touch()
        recorded_arguments.extend([charts, title])

    def run_with_options(options, status=0):
        command = f"fill in.csv -o out.csv --id site --method linear --plot out.png {options}"
        run_command(*command.split(), status=status)
        return recorded_arguments

    monkeypatch.setattr(series_figures, "plot_fills", record_plot)
    return run_with_options


def test_plot_shows_the_longest_gaps_by_default(run_plot):
    charts, title = run_plot("")

    assert title == "The longest gaps, in 4 of the 6 columns that have any"
    assert charts[0].title == "sensor_1, a: a gap of 10 rows from 2026-01-05 04:00:00"
    assert charts[-1].title == "sensor_5, b: a gap of 700 rows from 2026-01-21 20:00:00"
    assert np.isnan(charts[-1].observed).sum() == 700
    assert not np.isnan(charts[-1].observed[[0, -1]]).any()


def test_plot_shows_the_requested_columns_subject_and_period(run_plot):
    options = "--plot-columns sensor_2 SENSOR_1 --plot-subject b --plot-period 2026-02"
    charts, title = run_plot(options)

    assert title == "From 2026-02-01 to 2026-02-28 23:00:00"
    assert [chart.title for chart in charts] == ["sensor_2, b", "sensor_1, b"]
    assert len(charts[0].times) == 28 * 24


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--plot-columns wind", "no column 'wind'"),
        ("--plot-subject c", "Its subjects are: a, b."),
        ("--plot-period 1999", "The table runs from 2026-01-01 to 2026-03-25"),
        ("--plot-columns site", "that column is not filled"),
        ("--plot-period NaT", "not a period"),
        ("--plot-period 03/02/2026", "not a period"),
    ],
)
def test_plot_rejects_a_selection_outside_the_table(options, message, run_plot, capsys):
    run_plot(options, status=1)
    assert message in capsys.readouterr().err
