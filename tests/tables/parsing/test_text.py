"""Tests of the operations on text columns."""

import pandas as pd

from jaximpute.tables.parsing.text import TEXT, factorize_patterns


def test_factorize_patterns_ignores_cells_outside_slice():
    column = pd.Series(["x", "07", " 2,95", None, "03", "y"], dtype=TEXT)
    codes, patterns = factorize_patterns(column.iloc[1:5])
    assert patterns[codes].tolist() == ["01", "1,11", "", "01"]
    assert len(patterns) == 3
