import pandas as pd
import pytest
from studies import find_color_pixels

from jaximpute.experiments.reporting import plot_means, print_table
from jaximpute.experiments.study import Preset, ResultRow, StudyOptions

RESULTS = pd.DataFrame(
    [
        ResultRow("first", "setting", 0, "mae", 1.0),
        ResultRow("first", "setting", 1, "mae", 3.0),
        ResultRow("second", "setting", 0, "mae", 6.0),
    ]
)


def test_print_table_shows_mean_deviation_and_published_score(capsys):
    print_table("Title", RESULTS, {"second": {"setting": 5.5}}, digits=2)

    lines = capsys.readouterr().out.splitlines()
    rows = [line.replace("│", " ").split() for line in lines]
    assert ["first", "2.00", "±1.41"] in rows
    assert ["second", "6.00", "(5.50)"] in rows


def test_plot_means_draws_bars_proportional_to_means(tmp_path):
    options = StudyOptions(Preset.SMOKE, (), (), (0, 1), None, True, tmp_path)

    plot_means(options, "mae", "Title", RESULTS)

    row_widths = find_color_pixels(tmp_path / "mae.png", "C0").sum(1)
    bar_widths = row_widths[row_widths > 0]
    assert bar_widths[-1] / bar_widths[0] == pytest.approx(6 / 2, rel=0.02)
