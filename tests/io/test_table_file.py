from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaximpute.io.table_file import write_frame


@pytest.mark.parametrize("text", ["007", 'a, "b"\tc\nd'])
@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_write_frame_agrees_with_pandas(text, suffix, delimiter):
    frame = pd.DataFrame(
        {
            "name, full": [text, None, "é"],
            "day": pd.to_datetime(["2026-01-01", None, "2026-01-03"]),
            "hour": pd.date_range("2026-01-01", periods=3, freq="h", tz="Europe/Rome"),
            "elapsed": pd.to_timedelta([1, 2, 50], "h"),
            "count": pd.array([2**60, None, -1], "Int64"),
            "value": [0.1 + 0.2, np.nan, 1e-30],
            "nested": [np.array([1, 2]), None, {"a": 1}],
            "flag": [True, False, True],
            "kind": pd.Categorical(["x", "y", None]),
        }
    )
    write_frame(frame, Path(f"actual{suffix}"))
    frame.to_csv("expected", sep=delimiter, index=False)
    pd.testing.assert_frame_equal(
        pd.read_csv(f"actual{suffix}", sep=delimiter, dtype=str),
        pd.read_csv("expected", sep=delimiter, dtype=str),
    )


def test_write_stores_units_in_parquet_metadata(fill):
    fill("t,a\n,m\n2026-01-01,1\n2026-01-02,\n2026-01-03,3\n", out="out.parquet")
    table = pd.read_parquet("out.parquet")
    assert table.a.tolist() == [1, 2, 3]
    assert table.attrs["descriptions"] == [{"t": "", "a": "m"}]
