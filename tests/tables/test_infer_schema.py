"""Tests of `infer_schema`."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from table_helpers import HOURS, MONTHS

from jaximpute.errors import DataError, OptionError
from jaximpute.tables.columns import Columns
from jaximpute.tables.infer_schema import infer_schema
from jaximpute.tables.inference.keys import ColumnOptions
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.reshape.dispatch import reshape
from jaximpute.tables.schema import Schema

FRAME = pd.DataFrame(
    {
        "t": HOURS,
        "y": np.cos(np.arange(100)),
        "x": np.sin(np.arange(100)),
        "hour": HOURS.hour,
        "sky": np.random.default_rng(0).choice(["sun", "rain"], 100),
        "note": [f"note {row}" for row in range(100)],
    }
)


def infer_frame_schema(frame, **column_options):
    table = reshape(Columns(frame), Schema(time=("t",)), ParseOptions())
    return infer_schema(table, ColumnOptions(**column_options))


def test_infer_schema_assigns_roles():
    schema = infer_frame_schema(FRAME)
    assert schema.targets == ("x", "y")
    assert schema.predictors == ("sky",)
    assert sorted(dict(schema.labels)["sky"]) == ["rain", "sun"]
    assert schema.excluded_columns == (("hour", "a part of the date"),)


def test_infer_schema_fills_only_named_targets():
    schema = infer_frame_schema(FRAME, targets=("hour", "sky"))
    assert schema.targets == ("hour", "sky")
    assert schema.predictors == ("x", "y")


def test_infer_schema_measures_step_and_daily_period():
    schema = infer_frame_schema(FRAME)
    assert schema.time_kind == "date"
    assert schema.step == 3600
    assert schema.is_regular
    assert schema.periods == (24,)


def test_infer_schema_records_format_and_monthly_grid():
    schema = infer_frame_schema(pd.DataFrame({"t": MONTHS.strftime("%m/%Y"), "x": 1.0}))
    assert schema.time_formats == ("m Y",)
    assert schema.grid.months == 1


def test_infer_schema_is_invariant_to_row_and_column_order():
    shuffled = FRAME.sample(frac=1, random_state=0).iloc[:, ::-1]
    assert infer_frame_schema(shuffled) == infer_frame_schema(FRAME)


def test_infer_schema_rejects_constant_time():
    with pytest.raises(DataError, match=r"never changes.*`time=False`"):
        infer_frame_schema(pd.DataFrame({"t": "2024-01-01", "x": [1.0, 2, 3]}))


@pytest.mark.filterwarnings("ignore:No observations")
def test_infer_schema_rejects_table_without_observations():
    with pytest.raises(DataError, match="no observations"):
        infer_frame_schema(pd.DataFrame({"t": [1, 2], "x": nan}))


@pytest.mark.filterwarnings("ignore:No observations")
def test_infer_schema_rejects_empty_target():
    with pytest.raises(OptionError, match="'x' cannot be filled"):
        infer_frame_schema(FRAME.assign(x=nan), targets=("x",))
