import asyncio
import json
import logging
import shutil
import stat
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import run_python

import jaximpute
from jaximpute.errors import SavedModelError
from jaximpute.saving import directory

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "format-1"
SERIES = np.array([1, np.nan, 3, 4])
FILL_ON_FULL_DISK = """
import resource
from jaximpute.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
main("fill in.csv -o out.csv --method linear --save-model model".split())
"""


@pytest.fixture
def model_directory(tmp_path):
    """Return a writable copy of a saved `cellnet` model."""
    return Path(shutil.copytree(FORMAT_1 / "imputer", tmp_path / "model"))


def save_model(path, method="last"):
    jaximpute.Imputer(method).fit(SERIES).save(path)


def list_files(root):
    return [path for path in root.rglob("*") if path.is_file()]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage_file", "message"),
    [(truncate_file, "truncated"), (flip_one_bit, "altered"), (Path.unlink, "missing|has no")],
)
def test_load_reports_damage_to_any_file(model_directory, damage_file, message):
    for path in list_files(model_directory):
        original_content = path.read_bytes()
        damage_file(path)

        with pytest.raises(SavedModelError, match=message):
            jaximpute.load(model_directory)

        path.write_bytes(original_content)


def test_load_rejects_a_newer_format(model_directory):
    index_path = model_directory / "model.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"version": 4}))

    with pytest.raises(SavedModelError, match="newer format 4"):
        jaximpute.load(model_directory)


def test_save_keeps_the_old_model_if_the_index_cannot_be_replaced(model_directory, monkeypatch):
    original_replace = Path.replace

    def replace_except_index(source, target):
        if source.name == "model.json":
            raise OSError("disk full")
        return original_replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SavedModelError, match="disk full"):
        patch.setattr(Path, "replace", replace_except_index)
        save_model(model_directory)
    assert jaximpute.load(model_directory).method == "cellnet"

    # The next save removes the arrays of both the old model and the failed save.
    save_model(model_directory)
    assert jaximpute.load(model_directory).transform(SERIES).tolist() == [1, 1, 3, 4]
    assert len(list(model_directory.iterdir())) == 2
    assert list(model_directory.parent.iterdir()) == [model_directory]


def test_save_leaves_a_complete_model_if_another_save_interleaves(model_directory, monkeypatch):
    original_replace = Path.replace

    def replace_after_another_save(source, target):
        if source.name == "model.json":
            monkeypatch.undo()
            save_model(model_directory, "mean")
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_after_another_save)

    save_model(model_directory, "last")

    assert jaximpute.load(model_directory).method == "last"
    assert len(list(model_directory.iterdir())) == 2


def test_save_does_not_record_its_path(tmp_path):
    save_model(tmp_path / "model", "auto")

    for path in list_files(tmp_path):
        assert tmp_path.name.encode() not in path.read_bytes(), path


def test_save_writes_the_current_format(tmp_path):
    save_model(tmp_path / "model")

    assert json.loads((tmp_path / "model" / "model.json").read_text())["version"] == 3
    assert len(list((tmp_path / "model").iterdir())) == 2


def test_save_and_load_print_and_log_nothing(model_directory, tmp_path, capfd, caplog):
    jaximpute.load(model_directory).save(tmp_path / "new")

    assert jaximpute.load(tmp_path / "new").method == "cellnet"
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_save_and_load_work_inside_a_running_event_loop(tmp_path):
    """A notebook runs its cells in one."""

    async def save_and_load():
        save_model(tmp_path / "model")
        return jaximpute.load(tmp_path / "model")

    assert asyncio.run(save_and_load()).transform(SERIES).tolist() == [1, 1, 3, 4]


def test_write_model_writes_arrays_that_an_orbax_checkpointer_restores(tmp_path):
    expected = {"weights": np.arange(6.0).reshape(2, 3), "mask": np.array([True, False])}

    directory.write_model(tmp_path / "model", {}, expected)

    (arrays_directory,) = (tmp_path / "model").glob("arrays-*")
    with ocp.PyTreeCheckpointer() as checkpointer:
        np.testing.assert_equal(checkpointer.restore(arrays_directory), expected)


def test_save_does_not_replace_a_directory_that_is_not_a_model(tmp_path):
    (tmp_path / "model.json").write_text("{}")

    with pytest.raises(SavedModelError, match="not a saved model"):
        save_model(tmp_path)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_save_over_a_model_keeps_its_permissions(model_directory):
    model_directory.chmod(0o750)
    (model_directory / "model.json").chmod(0o600)
    next(model_directory.glob("arrays-*")).chmod(0o700)

    save_model(model_directory)

    (arrays_directory,) = model_directory.glob("arrays-*")
    assert get_mode(model_directory) == 0o750
    assert get_mode(model_directory / "model.json") == 0o600
    assert get_mode(arrays_directory) == 0o700


def test_save_over_a_model_keeps_the_users_files(model_directory):
    (model_directory / "arrays-of-mine").mkdir()

    save_model(model_directory)

    assert (model_directory / "arrays-of-mine").exists()


def test_save_into_an_empty_directory_keeps_its_permissions(tmp_path):
    (tmp_path / "model").mkdir(0o700)

    save_model(tmp_path / "model")

    assert get_mode(tmp_path / "model") == 0o700


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_compilation_cache")
def test_save_on_a_full_disk_prints_one_message_and_leaves_no_files(tmp_path):
    (tmp_path / "in.csv").write_text("a\n1\nNA\n3\n")

    result = run_python("-B", "-c", FILL_ON_FULL_DISK, cwd=tmp_path, check=False)

    assert result.stderr == "Error: The model could not be saved in model: File too large.\n"
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]
