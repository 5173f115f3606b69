"""Tests of the descriptions of how a table was interpreted."""

import re

import pytest
from helpers import run_command
from table_helpers import CASES_DIRECTORY, read_case

from jaximpute import Imputer, inspect


def test_inspect_describes_every_column():
    summary = inspect(read_case("codes.csv"), columns=["weather_code", "visitors"], ignore="temp")
    assert summary.columns.tolist() == ["role", "kind", "readings", "gaps", "longest_gap", "note"]
    expected_roles = ["time", "left alone", "filled", "predictor", "predictor", "filled"]
    assert summary.role.tolist() == expected_roles
    assert summary.loc["weather_code"].tolist() == ["filled", "state", 69, 3, 2, "one of 6 codes"]


@pytest.mark.slow
def test_inspect_command_prints_summary_and_plots_gaps(capsys, tmp_path):
    plot_path = tmp_path / "gaps.png"
    run_command("inspect", str(CASES_DIRECTORY / "codes.csv"), "--plot", str(plot_path))
    stdout = capsys.readouterr().out
    assert plot_path.stat().st_size > 1000
    assert "Time: time, every hour." in stdout
    assert re.search(r"weather_code +filled +state +69 +3 +2 +\.\.\.\.[+*#]", stdout)


def test_describe_stuck_sensors_reaches_every_report(fill_case, capsys):
    frame = read_case("stuck.csv")
    expected = "34 equal readings (10.5) in a run of 36 rows"
    fill_case("stuck.csv")
    assert expected in capsys.readouterr().out
    assert expected in inspect(frame).note["temp"]
    assert expected in Imputer("linear").fit(frame).report_.note.item()


def test_describe_stuck_sensors_ignores_ordinary_runs():
    assert not inspect(read_case("station_month.csv")).note.str.contains("equal readings").any()
