"""``jaximpute compare``."""

from pathlib import Path

import pandas as pd
from helpers import run_command

import jaximpute
from jaximpute.datasets import sensors


def test_compare_outputs_the_scores_of_the_library_function(capsys):
    table = sensors.punch_gaps(sensors.simulate(hours=3000, sensors=4))
    table.to_csv("in.csv")
    arguments = "in.csv --methods last seasonal -o scores.csv --plot scores.png"

    run_command("compare", *arguments.split())

    expected = jaximpute.compare(table, ["seasonal", "last"]).mae
    pd.testing.assert_series_equal(pd.read_csv("scores.csv", index_col="method").mae, expected)
    assert f"{expected['last']:.2f} ±" in capsys.readouterr().out
    assert Path("scores.png").read_bytes().startswith(b"\x89PNG")
