"""Tests that a schema saved by version 0.2.0 parses times as that version did."""

from table_helpers import read_case

from jaximpute.saving import migrations
from jaximpute.tables.columns import Columns
from jaximpute.tables.grid import Grid
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.reading import read_table
from jaximpute.tables.schema import Schema


def index_rows_with_old_schema(case_name, time_name, time_kind, step):
    fields = {
        "time": (time_name,),
        "id": (),
        "variable": None,
        "value": None,
        "variables": ("x",),
        "periods": (),
        "clock": time_kind,
        "step": step,
        "regular": False,
    }
    fields = migrations.upgrade_record(migrations.Record("schema", 1, fields)).fields
    schema = Schema(**fields | {"grid": Grid(**fields["grid"].fields)})
    return read_table(Columns(read_case(case_name)), schema, ParseOptions()).row_index


def test_old_schema_reads_yyyymm_as_number():
    row_index = index_rows_with_old_schema("yyyymm.csv", "t", "number", 1.0)
    assert row_index.time_axis.times[-1] == 202402


def test_old_schema_does_not_unwrap_midnight():
    row_index = index_rows_with_old_schema("midnight.csv", "t", "duration", 3600.0)
    assert row_index.table_row.tolist() == [2, 3, 4, 0, 1]


def test_old_schema_reads_short_year_last():
    row_index = index_rows_with_old_schema("yy-mm-dd.csv", "date", "date", 365 * 86_400.0)
    assert row_index.table_row.tolist() == [3, 4, 0, 1, 2]
