import datetime
import inspect
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from io_helpers import CASES, read_source

from jaximpute.errors import DataError

SPARK_KEY = b"org.apache.spark.sql.parquet.row.metadata"
SERIES = {"t": [0, 1, 2, 4, 5], "x": [0.5, None, 2.5, 4.5, 5.5]}


def write_input(table, **options):
    pq.write_table(table, "in.parquet", **options)
    return Path("in.parquet")


def get_storage(path):
    """Return the physical type and the codec of each column."""
    row_group = pq.read_metadata(path).row_group(0)
    chunks = map(row_group.column, range(row_group.num_columns))
    return {chunk.path_in_schema: (chunk.physical_type, chunk.compression) for chunk in chunks}


def test_fill_keeps_int96_beyond_nanosecond_range(fill):
    fill(CASES / "int96.parquet", "--time", "time", out="out.parquet")
    result = pq.read_table("out.parquet", coerce_int96_timestamp_unit="us")
    assert set(result["valid_to"].to_pylist()) == {datetime.datetime(9999, 12, 31)}
    assert result["level"].null_count == 0
    assert get_storage("out.parquet") == get_storage(CASES / "int96.parquet")


def test_fill_keeps_nanoseconds_of_int96(fill):
    table = pa.table(SERIES | {"seen": pa.array([10**18 + 1] * 5, pa.timestamp("ns"))})
    fill(write_input(table, use_deprecated_int96_timestamps=True), "--time", "t", out="out.parquet")
    assert pq.read_table("out.parquet")["seen"] == table["seen"]


def test_fill_keeps_large_integers_in_lists(fill):
    fill(CASES / "nested.parquet", out="out.parquet")
    result = pq.read_table("out.parquet")
    assert result["tags"] == pq.read_table(CASES / "nested.parquet")["tags"]
    assert result["level"].null_count == 0


def test_fill_keeps_codec_of_each_column(fill):
    source = write_input(pa.table(SERIES), compression={"t": "gzip", "x": "none"})
    fill(source, "--time", "t", out="out.parquet")
    assert get_storage("out.parquet") == get_storage(source)


@pytest.mark.skipif(
    "store_decimal_as_integer" not in inspect.signature(pq.ParquetWriter).parameters,
    reason="this pyarrow cannot store decimals as integers",
)
def test_fill_keeps_decimals_stored_as_integers(fill):
    source = write_input(pq.read_table(CASES / "decimal.parquet"), store_decimal_as_integer=True)
    fill(source, out="out.parquet")
    assert get_storage("out.parquet") == get_storage(source)


def test_fill_rounds_to_scale_of_decimals(fill):
    fill(CASES / "decimal.parquet", out="out.parquet")
    assert pq.read_schema("out.parquet") == pq.read_schema(CASES / "decimal.parquet")
    expected = [Decimal("1.10"), Decimal("1.22"), Decimal("1.35")]
    assert pq.read_table("out.parquet")["price"].to_pylist() == expected
    assert fill(CASES / "decimal.parquet", out="out.csv") == b"price\n1.10\n1.22\n1.35\n"


def test_fill_keeps_nan_and_null_in_ignored_column(fill):
    table = pa.table(SERIES | {"y": [float("nan"), None, 1.5, 2.5, 3.5]})
    fill(write_input(table), "--time", "t", "--ignore", "y", out="out.parquet")
    assert str(pq.read_table("out.parquet")["y"].to_pylist()[:2]) == "[nan, None]"


def test_fill_adds_rows_beside_required_and_nanosecond_columns(fill):
    table = pa.table(SERIES | {"clock": pa.array([1, 2, 3, 4, 5], pa.time64("ns"))})
    table = table.append_column(pa.field("note", pa.string(), nullable=False), [list("abcde")])
    fill(write_input(table), "--time", "t", "--no-id", "--add-rows", out="out.parquet")
    result = pq.read_table("out.parquet")
    assert result["x"].to_pylist() == [0.5, 1.5, 2.5, 3.5, 4.5, 5.5]
    assert result["note"].to_pylist() == ["a", "b", "c", None, "d", "e"]
    assert result["clock"].drop_null() == table["clock"]


@pytest.mark.parametrize(("options", "is_kept"), [([], True), (["--flags"], False)])
def test_fill_keeps_spark_schema_only_while_it_is_complete(fill, options, is_kept):
    source = write_input(pa.table(SERIES, metadata={SPARK_KEY: "{}", "owner": "me"}))
    fill(source, "--time", "t", *options, out="out.parquet")
    metadata = pq.read_schema("out.parquet").metadata
    assert (SPARK_KEY in metadata) == is_kept
    assert metadata[b"owner"] == b"me"


def test_read_rejects_damaged_file():
    Path("in.parquet").write_text("t,x\n")
    with pytest.raises(DataError, match="is damaged or is not Parquet"):
        read_source(Path("in.parquet"))
