"""``jaximpute inspect``."""

from pathlib import Path

import numpy as np
import pandas as pd
from helpers import run_command


def test_inspect_prints_the_position_of_a_gap(capsys):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["flow", "level"])
    table.loc[100:149, "flow"] = np.nan
    table.to_csv("in.csv", index=False)

    run_command("inspect", "in.csv", "--plot", "gaps.png")

    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    sparkline = "." * 10 + "#" * 5 + "." * 15
    assert ["flow", "filled", "amount", "250", "50", "50", sparkline] in rows
    assert Path("gaps.png").read_bytes().startswith(b"\x89PNG")
