from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaximpute.errors import DataError
from jaximpute.io import parquet_dataset
from jaximpute.io.parquet_dataset import ParquetDataset, list_parquet_files

ROOT = Path("in")


def write_file(name, **columns):
    path = ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"x": [1.5]}), path, row_group_size=4)


def read_frames():
    dataset, parts = ParquetDataset.open(ROOT)
    return [dataset.read_frame(part) for part in parts]


def test_list_parquet_files_sorts_numbers_and_skips_hidden_files():
    for name in ["part-10.parquet", "part-2.parquet", "_tmp/a.parquet", ".a.parquet"]:
        write_file(name)
    assert list_parquet_files(ROOT) == [Path("part-2.parquet"), Path("part-10.parquet")]


def test_list_parquet_files_detects_file_without_suffix():
    write_file("000000_0")
    (ROOT / "README").write_text("notes")
    assert list_parquet_files(ROOT) == [Path("000000_0")]


def test_list_parquet_files_follows_linked_directory():
    write_file("a.parquet")
    write_file("../archive/b.parquet")
    (ROOT / "old").symlink_to("../archive")
    assert list_parquet_files(ROOT) == [Path("a.parquet"), Path("old/b.parquet")]


@pytest.mark.parametrize(("target", "message"), [(".", "second path"), ("nowhere", "broken link")])
def test_list_parquet_files_rejects_invalid_link(target, message):
    write_file("a.parquet")
    (ROOT / "link").symlink_to(target)
    with pytest.raises(DataError, match=message):
        list_parquet_files(ROOT)


@pytest.mark.parametrize(
    ("log", "format_name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/a", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_list_parquet_files_rejects_transactional_table(log, format_name):
    write_file("a.parquet")
    write_file(log)
    with pytest.raises(DataError, match=format_name):
        list_parquet_files(ROOT)


@pytest.mark.parametrize("part_cells", [3, 8, 100])
def test_open_splits_file_into_bounded_parts(monkeypatch, part_cells):
    monkeypatch.setattr(parquet_dataset, "PART_CELLS", part_cells)
    write_file("a.parquet", x=np.arange(11))
    frames = read_frames()
    assert max(map(len, frames)) <= part_cells
    assert [value for frame in frames for value in frame.x] == list(range(11))
    assert [label for frame in frames for label in frame.index] == list(range(11))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array(["a"]).dictionary_encode(), pa.array(["a"])),
        (pa.array([0], pa.timestamp("us", "UTC")), pa.array([0], pa.timestamp("us", "Etc/UTC"))),
    ],
)
def test_open_accepts_equivalent_types_and_keeps_each(first, second):
    write_file("a.parquet", key=first)
    write_file("b.parquet", key=second)
    dataset, parts = ParquetDataset.open(ROOT)
    frames = read_frames()
    assert frames[0].equals(frames[1])
    for part, frame, expected in zip(parts, frames, [first, second], strict=True):
        assert dataset.build_filled_table(part, frame, [])["key"].type == expected.type


@pytest.mark.parametrize(
    ("values", "message"),
    [([Decimal("1.10")], "type of 'x'"), (["a"], "type of 'x'"), ([2**60 + 1], "cannot hold")],
)
def test_read_frame_rejects_types_that_lose_values(values, message):
    write_file("a.parquet")
    write_file("b.parquet", x=values)
    with pytest.raises(DataError, match=message):
        read_frames()
