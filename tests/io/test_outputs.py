"""A command's outputs: streams, permissions, and failures."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_subprocess_env

from jaximpute.io import outputs
from jaximpute.io.text import Text

WITH_GAP = "a\n1\nNA\n3\n"
FILLED = b"a\n1\n2\n3\n"


def list_names():
    return {path.name for path in Path().iterdir()}


def write_input(mode):
    source = Path("private.txt")
    source.write_text(WITH_GAP)
    source.chmod(mode)
    return source


def run_fill_process(*arguments, stdout=subprocess.PIPE, input=None, **variables):
    return subprocess.run(
        [sys.executable, "-m", "jaximpute", "fill", *arguments, "--method", "linear"],
        env=make_subprocess_env(**variables),
        input=input,
        stdout=stdout,
        stderr=subprocess.PIPE,
        timeout=300,
        check=True,
    )


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_fill_keeps_mode_of_overwritten_input(fill, mode):
    source = write_input(mode)
    assert fill(source, "--overwrite", out=source.name) == FILLED
    assert stat.S_IMODE(source.stat().st_mode) == mode


def test_fill_keeps_outputs_of_private_input_private(fill):
    fill(write_input(0o600), "--intervals", "bands.csv", "--save-model", "model")
    assert {"out.txt", "bands.csv", "model"} <= list_names()
    assert {path.stat().st_mode & 0o077 for path in Path().rglob("*")} == {0}


def test_fill_keeps_input_that_grows_meanwhile(fill, monkeypatch, capsys):
    source = write_input(0o644)
    write = Text.write

    def write_while_logger_appends(self, chunks, path):
        with source.open("a") as file:
            file.write("4\n")
        write(self, chunks, path)

    monkeypatch.setattr(Text, "write", write_while_logger_appends)
    assert fill(source, "--overwrite", out=source.name, status=1).decode() == WITH_GAP + "4\n"
    assert "changed while it was being filled" in capsys.readouterr().err


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_fill_keeps_old_model_if_table_cannot_be_written(fill):
    fill(WITH_GAP, "--save-model", "model")
    expected = {path: path.stat().st_mtime_ns for path in Path("model").rglob("*")}
    fill(WITH_GAP, "--save-model", "model", out="/dev/full", status=1)
    assert {path: path.stat().st_mtime_ns for path in Path("model").rglob("*")} == expected


def test_fill_keeps_old_output_on_full_disk(fill, monkeypatch, capsys):
    def fail_halfway(self, chunks, path):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(Text, "write", fail_halfway)
    Path("out.txt").write_text("old")
    assert fill(WITH_GAP, status=1) == b"old"
    expected = "Error: out.txt could not be written: No space left on device.\n"
    assert capsys.readouterr().err == expected
    assert list_names() == {"in.txt", "out.txt"}


def test_fill_writes_to_named_pipe(fill):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        fill(WITH_GAP, out="pipe")
        assert reader.read() == FILLED
    assert Path("pipe").is_fifo()


def test_fill_appends_to_open_descriptor(fill):
    Path("log").write_text("earlier\n")
    with Path("log").open("ab") as log:
        fill(WITH_GAP, out=f"/dev/fd/{log.fileno()}")
    assert Path("log").read_bytes() == b"earlier\n" + FILLED


@pytest.mark.slow
@pytest.mark.parametrize("out", ["-", "/dev/stdout"])
def test_fill_appends_only_table_to_standard_output(out):
    Path("log").write_text("earlier\n")
    with Path("log").open("ab") as log:
        result = run_fill_process("-", "-o", out, stdout=log, input=WITH_GAP.encode())
    assert Path("log").read_bytes() == b"earlier\n" + FILLED
    assert b"Filled 1 " in result.stderr
    assert list_names() == {"log"}


@pytest.mark.slow
def test_fill_escapes_name_that_standard_output_cannot_encode():
    Path("in.txt").write_text(WITH_GAP.replace("a", "温度"), "utf-8")
    result = run_fill_process("in.txt", "-o", "温.txt", PYTHONIOENCODING="ascii")
    assert rb"\u6e29\u5ea6" in result.stdout


def test_check_outputs_rejects_shared_name(get_error):
    assert "Two outputs" in get_error(WITH_GAP, "--intervals", "-", out="-")


def test_check_outputs_rejects_file_on_standard_input(fill, monkeypatch, capsys):
    source = write_input(0o644)
    with source.open() as file:
        monkeypatch.setattr(outputs, "_STDIN", file.fileno())
        assert fill(Path("-"), out=source.name, status=1).decode() == WITH_GAP
    assert "is the input file" in capsys.readouterr().err
