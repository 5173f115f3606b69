import contextlib
import json
import logging
import shutil
import signal
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import run_python
from toys import NORMAL_SAMPLES, MeanTask, record_trained_rounds

from jaximpute.errors import OptionError, TrainingError
from jaximpute.locations import get_cache_directory
from jaximpute.training import checkpoints
from jaximpute.training.checkpoints import CheckpointManager
from jaximpute.training.loop import Plan, train
from jaximpute.training.mesh import create_local_mesh

SNAPSHOT = {
    "weights": np.random.default_rng(0).normal(size=(50, 40)),
    "step": np.array(3, np.int32),
}
TEMPLATE = jax.tree.map(np.zeros_like, SNAPSHOT)
DATA_FILE_PATTERNS = ["**/d/*", "**/manifest.ocdbt", "**/_METADATA"]


def open_manager(root):
    return contextlib.closing(CheckpointManager(root, "run", create_local_mesh()))


def save_snapshots(root, steps=(1,)):
    """Save `SNAPSHOT` at each of `steps`, and return the run's directory."""
    with open_manager(root) as manager:
        for step in steps:
            manager.save(step, SNAPSHOT)
    return Path(manager.directory)


def restore_snapshot(root, template=TEMPLATE):
    with open_manager(root) as manager:
        return manager.restore(template)


def truncate_files(directory, pattern):
    paths = list(directory.glob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(path.read_bytes()[:20])


def train_two_rounds(root, task=None, data=NORMAL_SAMPLES, seed=0):
    """Train with checkpoints in `root`, and return the steps of the rounds that were run."""
    plan = Plan(4, 8, rounds=2)
    return record_trained_rounds(task or MeanTask(), data, None, plan, seed=seed, checkpoints=root)


def test_save_keeps_only_latest_snapshot(tmp_path):
    directory = save_snapshots(tmp_path, range(1, 6))
    assert [path.name for path in directory.iterdir()] == ["5"]
    np.testing.assert_equal(restore_snapshot(tmp_path), SNAPSHOT)


def test_save_prints_and_warns_nothing(tmp_path, capfd, caplog):
    save_snapshots(tmp_path, range(1, 4))
    restore_snapshot(tmp_path)
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_save_leaks_no_threads(tmp_path):
    save_snapshots(tmp_path / "first")
    initial_thread_count = threading.active_count()
    save_snapshots(tmp_path / "second", range(1, 13))
    assert threading.active_count() < initial_thread_count + 6


@pytest.mark.parametrize("pattern", DATA_FILE_PATTERNS)
def test_restore_rejects_corrupt_checkpoint(tmp_path, pattern):
    truncate_files(save_snapshots(tmp_path), pattern)
    with pytest.raises(TrainingError, match=r"is corrupt.*Delete it"):
        restore_snapshot(tmp_path)


def test_restore_rejects_snapshot_of_other_size(tmp_path):
    save_snapshots(tmp_path)
    with pytest.raises(TrainingError, match="is corrupt"):
        restore_snapshot(tmp_path, template={"weights": np.zeros(7)})


@pytest.mark.parametrize("pattern", [*DATA_FILE_PATTERNS, "**/_CHECKPOINT_METADATA"])
def test_restore_deletes_corrupt_checkpoint_in_cache(tmp_path, monkeypatch, pattern):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    root = get_cache_directory() / "checkpoints"
    truncate_files(save_snapshots(root), pattern)
    restore_snapshot(root)
    save_snapshots(root, steps=[2])
    np.testing.assert_equal(restore_snapshot(root), SNAPSHOT)


FULL_DISK_SCRIPT = """
import resource
from toys import NORMAL_SAMPLES, MeanTask
from jaximpute.locations import get_cache_directory
from jaximpute.training.loop import Plan, train

resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
plan = Plan(6, 8, rounds=3)
print(train(MeanTask(), NORMAL_SAMPLES, None, plan, checkpoints=get_cache_directory()).steps)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_compilation_cache")
def test_train_continues_when_cache_disk_is_full(tmp_path):
    result = run_python("-B", "-c", FULL_DISK_SCRIPT, XDG_CACHE_HOME=str(tmp_path))
    assert result.stdout == "[2 4 6]\n"


def test_train_rejects_file_as_checkpoint_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TrainingError, match=r"Cannot write checkpoints to .*file"):
        train_two_rounds(tmp_path / "file")


def test_train_resumes_only_identical_run(tmp_path):
    assert train_two_rounds(tmp_path) == [2, 4]
    assert train_two_rounds(tmp_path) == []
    assert train_two_rounds(tmp_path, data=NORMAL_SAMPLES + 1) == [2, 4]
    assert train_two_rounds(tmp_path, seed=1) == [2, 4]
    assert train_two_rounds(tmp_path, task=MeanTask(learning_rate=0.2)) == [2, 4]


@pytest.fixture
def opened_urls(tmp_path, monkeypatch):
    """Redirect Orbax to a local directory, and return the list of the URLs that it was given."""
    urls = []
    open_checkpointer = checkpoints._open_checkpointer

    def open_local_checkpointer(url):
        urls.append(url)
        return open_checkpointer(str(tmp_path / "cloud" / url.partition("://")[2]))

    monkeypatch.setattr(checkpoints, "_open_checkpointer", open_local_checkpointer)
    monkeypatch.chdir(tmp_path)
    return urls


@pytest.mark.parametrize("root", ["gs://bucket/run", "gs://bucket/run/", Path("gs://bucket/run")])
def test_train_resumes_from_gcs_url(tmp_path, opened_urls, root):
    assert train_two_rounds(root) == [2, 4]
    assert train_two_rounds(root) == []
    assert [url.rpartition("-")[0] for url in opened_urls] == ["gs://bucket/run/fit"] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["cloud"]


@pytest.mark.parametrize("root", ["s3://bucket/run", "https://host/run", "gs://"])
def test_train_rejects_unsupported_url(tmp_path, opened_urls, root):
    with pytest.raises(OptionError, match=f"cannot be kept at {root}: .*mounted"):
        train_two_rounds(root)
    assert not opened_urls
    assert not list(tmp_path.iterdir())


def test_train_reports_cause_when_bucket_cannot_be_opened(monkeypatch):
    def raise_import_error(url):
        raise ImportError("no driver")

    monkeypatch.setattr(checkpoints, "_open_checkpointer", raise_import_error)
    message = r"gs://bucket/run/fit-\w+ \(no driver\).*pip install gcsfs"
    with pytest.raises(TrainingError, match=message):
        train_two_rounds("gs://bucket/run")


# The arguments are the checkpoint directory, and the step after which the process kills itself.
KILLABLE_SCRIPT = """
import json, os, pathlib, signal, sys, time
from toys import NORMAL_SAMPLES, MeanTask
from jaximpute.training.loop import Plan, train

root = pathlib.Path(sys.argv[1])
kill_step = int(sys.argv[2])
steps = []

def record_or_kill(step, states):
    steps.append(step)
    if step == kill_step:
        while not list(root.glob(f"fit-*/{step}")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

task = MeanTask(learning_rate=0.02)
result = train(task, NORMAL_SAMPLES, 2.0, Plan(200, 8), checkpoints=root, on_round=record_or_kill)
print(json.dumps([steps[0], result.scores.tolist(), float(result.state.params)]))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_compilation_cache")
def test_train_resumes_after_sigkill_on_any_device_count(tmp_path):
    killed_root = tmp_path / "killed"
    killed_process = run_python("-c", KILLABLE_SCRIPT, killed_root, 60, check=False)
    assert killed_process.returncode == -signal.SIGKILL
    expected = train(MeanTask(learning_rate=0.02), NORMAL_SAMPLES, 2.0, Plan(200, 8))

    for device_count, tolerance in [(1, 0), (4, 1e-5)]:
        root = shutil.copytree(killed_root, tmp_path / f"resumed-{device_count}")
        output = run_python("-c", KILLABLE_SCRIPT, root, -1, devices=device_count).stdout
        first_step, scores, params = json.loads(output)
        assert first_step == 80
        np.testing.assert_allclose(scores, expected.scores, rtol=0, atol=tolerance)
        np.testing.assert_allclose(params, expected.state.params, rtol=0, atol=tolerance)
