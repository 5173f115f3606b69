"""``jaximpute fill``, for a directory of Parquet files."""

import logging
import os
import signal
import threading
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_command

import jaximpute
from jaximpute.datasets import sensors
from jaximpute.io import parquet_dataset
from jaximpute.io.dataset_writer import DatasetWriter
from jaximpute.io.parquet_dataset import list_parquet_files

distributed = pytest.importorskip("distributed")

TABLE = sensors.punch_gaps(sensors.simulate(hours=2400, sensors=2)).reset_index()
FILE_COUNT = 12
ROWS_PER_FILE = 200


@pytest.fixture(autouse=True)
def _write_input_directory(tmp_path):
    (tmp_path / "in").mkdir()
    for index in range(FILE_COUNT):
        rows = TABLE[index * ROWS_PER_FILE : (index + 1) * ROWS_PER_FILE]
        rows.to_parquet(tmp_path / f"in/part-{index}.parquet", index=False)


@pytest.fixture(autouse=True)
def _use_small_blocks_in_process(monkeypatch):
    """Split a few thousand cells into many blocks, but start no worker processes for them."""
    from jaximpute.cli import cluster, fill_directory
    from jaximpute.distributed import blocks

    def start_no_local_workers(scheduler, is_single_block):
        return cluster.start_workers(scheduler, is_single_block=True)

    monkeypatch.setattr(blocks, "BLOCK_CELLS", 1500)
    monkeypatch.setattr(fill_directory, "start_workers", start_no_local_workers)


def run_fill(*options, source="in", status=0):
    run_command("fill", source, "-o", "out", "--method", "linear", *options, status=status)


def read_directory(root):
    frames = [pd.read_parquet(f"{root}/{name}") for name in list_parquet_files(Path(root))]
    return pd.concat(frames, ignore_index=True)


def assert_output_matches_in_memory_fill(table=TABLE):
    expected = jaximpute.impute(table, method="linear")
    pd.testing.assert_frame_equal(read_directory("out"), expected, atol=1e-4)


def test_fill_writes_an_output_for_each_parquet_file(capsys):
    Path("in/_SUCCESS").touch()
    Path("in/notes.txt").touch()
    TABLE[:0].to_parquet("in/part-12.parquet", index=False)

    run_fill()

    assert_output_matches_in_memory_fill()
    expected_names = {f"part-{index}.parquet" for index in range(FILE_COUNT + 1)}
    assert {path.name for path in Path("out").iterdir()} == expected_names
    stdout = capsys.readouterr().out
    assert f"Filled {TABLE.isna().to_numpy().sum():,} cells." in stdout
    assert "not Parquet: notes.txt." in stdout


@pytest.mark.slow
def test_fill_with_a_saved_model_adds_flags():
    TABLE[:0].to_parquet("in/part-12.parquet", index=False)
    run_fill("--save-model", "model")

    run_command("fill", "in", "-o", "out", "--model", "model", "--flags")

    assert read_directory("out").sensor_1_filled.equals(TABLE.sensor_1.isna())


def test_fill_reads_hive_keys_and_files_that_lack_a_column():
    site_a = TABLE.assign(site="a")
    site_b = TABLE.assign(site="b", sensor_1=TABLE.sensor_1 + 5)
    site_b.loc[:600, "sensor_2"] = None
    frame_by_path = {
        Path("sites/site=a/0.parquet"): site_a,
        Path("sites/site=b/0.parquet"): site_b[:600].drop(columns="sensor_2"),
        Path("sites/site=b/1.parquet"): site_b[600:],
    }
    for path, frame in frame_by_path.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        frame.drop(columns="site").to_parquet(path, index=False)

    run_fill("--id", "site", source="sites")

    table = pd.concat([site_a, site_b], ignore_index=True)
    expected = jaximpute.impute(table, method="linear", id="site")
    actual = pd.read_parquet("out").astype({"site": table.site.dtype})
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4)


@pytest.mark.parametrize("has_key_column", [False, True])
def test_fill_treats_neither_hive_keys_nor_a_stored_index_as_numbers(has_key_column, capsys):
    first_site = TABLE.set_axis(list(TABLE.index**2))
    second_site = first_site.assign(sensor_1=first_site.sensor_1 + 50)
    for site, frame in {"007": first_site, "07": second_site}.items():
        Path(f"sites/site={site}").mkdir(parents=True)
        stored_frame = frame.assign(site=site) if has_key_column else frame
        stored_frame.to_parquet(f"sites/site={site}/0.parquet")

    run_fill("--id", "site", source="sites")

    assert "Filled: sensor_1, sensor_2." in capsys.readouterr().out
    actual = pq.ParquetFile("out/site=07/0.parquet").read().to_pandas()
    # Only at the second site is sensor_1 always the larger, so a fit to both learns no order.
    expected = jaximpute.impute(second_site, method="linear", constraints=False)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("hive_key", "options", "message"),
    [("variable", [], "--no-add-rows"), ("month", ["--add-rows"], "which file")],
)
def test_fill_rejects_added_rows_that_could_contradict_a_hive_key(
    hive_key, options, message, capsys
):
    table = TABLE.melt("time").dropna()
    table = table.assign(month=table.time.dt.month)
    table.to_parquet("long", partition_cols=[hive_key], index=False)

    run_fill("--variable", "variable", "--value", "value", *options, source="long", status=1)

    assert message in capsys.readouterr().err
    assert not list_parquet_files(Path("out"))


def test_fill_resumes_without_rewriting_finished_partitions(monkeypatch):
    # Six small files, and a large one with five partitions in two row groups.
    for index in range(6, FILE_COUNT):
        Path(f"in/part-{index}.parquet").unlink()
    large_table = pa.Table.from_pandas(TABLE[6 * ROWS_PER_FILE :], preserve_index=False)
    pq.write_table(large_table, "in/part-6.parquet", row_group_size=700)
    monkeypatch.setattr(parquet_dataset, "PART_CELLS", 900)
    write = DatasetWriter.write_file
    written_paths = []
    max_write_count = 8

    def write_or_interrupt(output, path, *contents):
        if len(written_paths) == max_write_count:
            raise KeyboardInterrupt
        write(output, path, *contents)
        written_paths.append(path)

    monkeypatch.setattr(DatasetWriter, "write_file", write_or_interrupt)
    run_fill(status=130)
    assert not list_parquet_files(Path("out"))

    max_write_count = None
    with monkeypatch.context() as patch:
        patch.setattr("jaximpute.estimators.pipeline.fit_imputer", None)  # The model is loaded.
        run_fill()

    assert_output_matches_in_memory_fill()
    assert len(written_paths) == 6 + 5 + 1  # The last write concatenates the five partitions.
    assert len(set(written_paths)) == len(written_paths)


@pytest.mark.slow
def test_fill_does_not_reuse_the_output_of_other_options():
    run_fill("--max-gap", "1")
    run_fill()
    assert_output_matches_in_memory_fill()


@pytest.mark.slow
def test_fill_does_not_reuse_the_output_of_a_modified_file():
    run_fill()
    modified_table = TABLE.copy()
    modified_table.loc[: ROWS_PER_FILE - 1, "sensor_1"] += 1
    modified_table[:ROWS_PER_FILE].to_parquet("in/part-0.parquet", index=False)

    run_fill()

    assert_output_matches_in_memory_fill(modified_table)


def intercept_writes(monkeypatch, callback):
    """Call `callback` with the path of each output file, once that is written."""
    write = DatasetWriter.write_file

    def write_and_call(writer, path, *contents):
        write(writer, path, *contents)
        callback(path)

    monkeypatch.setattr(DatasetWriter, "write_file", write_and_call)


@pytest.mark.slow
def test_fill_keeps_the_whole_old_output_if_interrupted(monkeypatch):
    run_fill("--max-gap", "1")
    expected = read_directory("out")
    written_paths = []

    def interrupt_third_write(path):
        written_paths.append(path)
        if len(written_paths) == 3:
            raise KeyboardInterrupt

    intercept_writes(monkeypatch, interrupt_third_write)
    run_fill(status=130)

    pd.testing.assert_frame_equal(read_directory("out"), expected)


def test_fill_fails_if_an_output_file_is_lost(monkeypatch, capsys):
    intercept_writes(monkeypatch, Path.unlink)
    run_fill("--save-model", "model", status=1)
    assert "part-0.parquet is missing or incomplete" in capsys.readouterr().err
    assert not list_parquet_files(Path("out"))
    assert not Path("model").exists()


def test_fill_fails_if_the_input_changes_meanwhile(monkeypatch, capsys):
    intercept_writes(monkeypatch, lambda _: TABLE[:0].to_parquet("in/part-12.parquet"))
    run_fill(status=1)
    assert "changed during the run" in capsys.readouterr().err


@pytest.mark.slow
def test_fill_keeps_other_files_and_a_model_in_the_output():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    run_fill("--save-model", "out/model", "--max-gap", "1")
    run_fill("--save-model", "out/model")
    assert Path("out/notes.txt").read_text() == "mine"
    assert jaximpute.load("out/model").max_gap is None


def test_fill_writes_into_the_working_directory(monkeypatch):
    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("out")
        run_command("fill", "../in", "-o", ".", "--method", "linear")
        assert len(list(Path().iterdir())) == FILE_COUNT
    assert_output_matches_in_memory_fill()


def test_fill_keeps_the_codec_and_privacy_of_a_linked_file():
    Path("archive").mkdir()
    Path("in/part-0.parquet").unlink()
    TABLE[:ROWS_PER_FILE].to_parquet("archive/0.parquet", index=False, compression="zstd")
    Path("archive/0.parquet").chmod(0o600)
    Path("in/a").symlink_to("../archive")

    run_fill()

    assert_output_matches_in_memory_fill()
    assert pq.read_metadata("out/a/0.parquet").row_group(0).column(0).compression == "ZSTD"
    assert Path("out/a/0.parquet").stat().st_mode & 0o077 == 0


def start_threaded_cluster(worker_count):
    return distributed.LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        processes=False,
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
    )


@pytest.mark.slow
def test_fill_on_a_cluster_retries_failed_tasks(monkeypatch):
    open_parquet = parquet_dataset.parquet.open_parquet
    errors = [OSError("stale file handle")]

    def open_or_fail_in_worker(*arguments):
        if errors and threading.current_thread() is not threading.main_thread():
            raise errors.pop()
        return open_parquet(*arguments)

    monkeypatch.setattr(parquet_dataset.parquet, "open_parquet", open_or_fail_in_worker)
    with start_threaded_cluster(1) as cluster:
        run_fill("--scheduler", cluster.scheduler_address)

    assert not errors
    assert_output_matches_in_memory_fill()


def test_fill_reports_a_scheduler_without_workers(monkeypatch, capsys):
    monkeypatch.setattr("jaximpute.cli.cluster._WORKER_TIMEOUT", 0.1)
    with start_threaded_cluster(0) as cluster:
        run_fill("--scheduler", cluster.scheduler_address, status=1)
    assert "has had no workers" in capsys.readouterr().err


def test_fill_reports_a_worker_with_another_version(monkeypatch, capsys):
    monkeypatch.setattr(distributed.Client, "run", lambda *_, **__: {"worker-1": "0.0.1"})
    with start_threaded_cluster(1) as cluster:
        run_fill("--scheduler", cluster.scheduler_address, status=1)
    assert "worker-1 has jaximpute 0.0.1" in capsys.readouterr().err


class WorkerKiller(distributed.SchedulerPlugin):
    """Kills the first worker that fills a block, so that a finished result is lost."""

    def __init__(self, pid_by_address):
        self.pid_by_address = pid_by_address
        self.killed_addresses = []

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if str(key).startswith("_fill_block") and finish == "memory" and not self.killed_addresses:
            self.killed_addresses.append(worker)
            os.kill(self.pid_by_address[worker], signal.SIGKILL)


@pytest.mark.slow
def test_fill_on_a_cluster_survives_a_killed_worker():
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as cluster:
        pid_by_address = {nanny.worker_address: nanny.pid for nanny in cluster.workers.values()}
        killer = WorkerKiller(pid_by_address)
        cluster.scheduler.add_plugin(killer)
        run_fill("--scheduler", cluster.scheduler_address)

    assert len(killer.killed_addresses) == 1
    assert_output_matches_in_memory_fill()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o in", "must not overlap"),
        ("in -o in/filled", "must not overlap"),
        ("in -o other/a.parquet", "must be a directory"),
        ("in -o out.parquet", "must be a directory"),
        ("in -o other", "holds a.parquet"),
        ("in -o out --plot a.png", "--plot is for a single file"),
        ("empty -o out", "holds no Parquet file"),
        ("corrupt -o out", "a.parquet is damaged"),
        ("other/a.parquet -o out.parquet --scheduler here", "--scheduler is for a directory"),
        ("in -o out --scheduler nonsense://here", "cannot be reached"),
    ],
)
def test_fill_changes_no_file_on_invalid_arguments(arguments, message, capsys):
    for name in ("other", "empty", "corrupt"):
        Path(name).mkdir()
    TABLE.to_parquet("other/a.parquet")
    Path("corrupt/a.parquet").write_text("time,level\n")

    run_command("fill", *arguments.split(), status=1)

    assert message in capsys.readouterr().err
    assert read_directory("in").equals(TABLE)
    assert read_directory("other").equals(TABLE)
    assert not Path("out").exists()
