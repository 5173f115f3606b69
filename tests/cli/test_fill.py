"""``jaximpute fill``, for a single file."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from helpers import make_subprocess_env, run_command

from jaximpute.datasets import sensors

# The placeholder is the one missing cell, which linear interpolation fills with 2.5.
CSV_TEMPLATE = (
    'date,"place, name",a,b\n'
    '2020-01-13,"Zürich ""Süd""",1.50,16777217\n'
    "2020-01-14,NA,{},1e3\n"
    "2020-01-16,007,4.5,0.10\n"
)


def run_fill(content, *options, source="in.csv", out="out.csv", status=0):
    """Write `content`, unless it is None, to `source`. Fill it, and return the output's bytes."""
    if isinstance(content, str):
        content = content.encode()
    if content is not None:
        Path(source).write_bytes(content)
    run_command("fill", source, "-o", out, *options, status=status)
    return Path(out).read_bytes() if status == 0 else None


def convert_to_decimal_comma(text):
    """Use semicolons as delimiters, and commas as decimal separators."""
    fragments = [fragment.replace(",", ";") for fragment in text.split(", ")]
    return ", ".join(fragments).replace(".", ",")


def repeat_header(text):
    header = text.splitlines()[0]
    return text.replace("2020-01-16", f"{header}\n2020-01-16")


def remove_header(text):
    _, body = text.split("\n", 1)
    return body.replace('"Zürich ""Süd"""', "001")


CSV_DIALECTS = {
    "utf-8": (str, "utf-8"),
    "byte order mark": (str, "utf-8-sig"),
    "utf-16": (str, "utf-16"),
    "decimal comma": (convert_to_decimal_comma, "cp1252"),
    "tabs": (lambda text: text.replace(",", "\t"), "utf-8"),
    "crlf": (lambda text: text.replace("\n", "\r\n"), "utf-8"),
    "no final newline": (str.rstrip, "utf-8"),
    "title and footer": (lambda text: f"Weekly export\n\n{text}\nChecked twice\n", "utf-8"),
    "blank rows": (lambda text: "Weekly export,,,\n" + text.replace("\n", "\n,,,\n\n"), "utf-8"),
    "blank columns": (lambda text: text.replace("\n", ",,\n"), "utf-8"),
    "quoted newline": (lambda text: text.replace("NA", '"two\nlines"'), "utf-8"),
    "repeated header": (repeat_header, "utf-8"),
    "no header": (remove_header, "utf-8"),
}


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
@pytest.mark.parametrize("missing_token", ["", "#N/A"])
def test_fill_changes_only_the_missing_cell(dialect, missing_token):
    convert_text, encoding = CSV_DIALECTS[dialect]
    content = convert_text(CSV_TEMPLATE.format(missing_token)).encode(encoding)
    expected = convert_text(CSV_TEMPLATE.format("2.5")).encode(encoding)
    assert run_fill(content) == expected


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x\n1\n\n3\n\n", [], "x\n1\n2\n3\n\n"),
        ("1,5\n,\n3,7\n", ["--header-line", "1"], "1,5\n3,7\n3,7\n"),
        ("a,b\n1,5\n,\n3\n5,8\n", [], "a,b\n1,5\n2,6\n3,7\n5,8\n"),
        (
            'a,b\n"1,000.5",1\nERR,-9\n"3,000.5",3\n',
            ["--missing", "ERR", "-9"],
            'a,b\n"1,000.5",1\n2000.5,2\n"3,000.5",3\n',
        ),
        ('a,b\n"1,5",1\n,2\n"1,7",3\n', [], 'a,b\n"1,5",1\n"1,6",2\n"1,7",3\n'),
        ("a\n1\nNA\n9\n", ["--bounds", "a=:4"], "a\n1\n4\n9\n"),
        (
            "t,a\n13/01/2020,1\n14/01/2020,2\n16/01/2020,4\n17/01/2020,5\n",
            ["--add-rows"],
            "t,a\n13/01/2020,1\n14/01/2020,2\n15/01/2020,3\n16/01/2020,4\n17/01/2020,5\n",
        ),
        (
            "t,k,v\n0,a,0\n1,b,5\n2,a,2\n",
            ["--time", "t", "--variable", "k", "--value", "v"],
            "t,k,v,filled\n0,a,0,false\n0,b,5,true\n1,b,5,false\n"
            "1,a,1,true\n2,a,2,false\n2,b,5,true\n",
        ),
    ],
)
def test_fill_writes_the_expected_text(content, options, expected):
    assert run_fill(content, *options).decode() == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b\n1,2\nERR,3\n4,5\n", [], "'ERR' in column 'a', line 3"),
        ("a,b\n1,2\n3,4,5\n6,7\n", [], "line 3 has 3 fields"),
        ('a,b\n1,2\n"3,4\n5,6\n', [], "line 3: a quotation mark"),
        ("a,a\n1,2\n", [], "Two columns are named 'a'"),
        ("a;b\n1.234;2\n;3\n", [], "--decimal"),
        ("", [], "is empty"),
        ("a,b\n1,2\n3,x\0y\n", [], "not readable text"),
        (None, [], "no file in.csv"),
        ("a\n1\n", ["--intervals", "in.csv", "--overwrite"], "is the input file"),
        ("a\n1\n", ["--plot", "nowhere/a.png"], "cannot be written"),
        ("a\n1\n", ["--save-model", "."], "not a saved model"),
        ("a\n1\n", ["--level", "0.5"], "no effect"),
        ("a\n1\n", ["--encoding", "klingon"], "klingon"),
    ],
)
def test_fill_prints_one_line_and_writes_nothing_on_an_error(
    content, options, message, tmp_path, capsys
):
    run_fill(content, *options, status=1)

    stderr = capsys.readouterr().err
    assert message in stderr
    assert stderr.count("\n") == 1
    assert {path.name for path in tmp_path.iterdir()} <= {"in.csv"}


def test_fill_replaces_its_input_only_with_overwrite(capsys):
    run_fill("a\n1\nNA\n3\n", out="in.csv", status=1)
    assert "--overwrite" in capsys.readouterr().err
    assert run_fill(None, "--overwrite", out="in.csv") == b"a\n1\n2\n3\n"


def test_fill_preserves_a_parquet_schema():
    columns = {
        "x": np.float32([1, np.nan, 3]),
        "n": pd.array([2**60, None, 2**60]),
        "s": ["a", None, "NA"],
    }
    index = pd.date_range("2026-01-01", periods=3, tz="UTC", name="t")
    pd.DataFrame(columns).set_axis(index).to_parquet("in.parquet")

    run_fill(None, source="in.parquet", out="out.parquet")

    assert pq.read_schema("out.parquet").equals(pq.read_schema("in.parquet"), check_metadata=True)
    assert pd.read_parquet("out.parquet").iloc[1, :2].tolist() == [2, 2**60]


def test_fill_converts_to_the_format_of_the_output_suffix():
    content = "a,s\n1,01\n,02\n3,03\n"
    run_fill(content, out="out.parquet")
    expected_columns = {"a": [1, 2, 3], "s": ["01", "02", "03"]}
    assert pd.read_parquet("out.parquet").to_dict("list") == expected_columns
    assert run_fill(content, out="out.tsv") == b"a\ts\n1\t01\n2\t02\n3\t03\n"


def test_fill_writes_intervals_a_plot_and_a_summary(capsys):
    table = sensors.punch_gaps(sensors.simulate(400, 3))
    missing_count = table.isna().to_numpy().sum()

    run_fill(table.to_csv(), "--intervals", "intervals.csv", "--plot", "plot.png")

    assert f"Filled {missing_count} cells" in capsys.readouterr().out
    intervals = pd.read_csv("intervals.csv")
    assert len(intervals) == missing_count
    assert (intervals.lower < intervals.fill).all()
    assert (intervals.fill < intervals.upper).all()
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_fill_with_a_saved_model_reproduces_the_output():
    table = sensors.punch_gaps(sensors.simulate(400, 3))
    expected = run_fill(table.to_csv(), "--save-model", "model")
    assert run_fill(None, "--model", "model", "--time", "time") == expected


def test_fill_with_a_saved_model_rejects_another_method(capsys):
    run_fill("a\n1\nNA\n3\n", "--save-model", "model")
    run_fill(None, "--model", "model", "--method", "mean", status=1)
    assert "--method would have no effect" in capsys.readouterr().err


def has_checkpoint(cache_home):
    return any(path.name.isdigit() for path in cache_home.glob("*/checkpoints/*/fit-*/*"))


@pytest.mark.slow
@pytest.mark.usefixtures("no_shared_compilation_cache")
def test_fill_resumed_after_a_kill_matches_an_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sensors.punch_gaps(sensors.simulate(200, 2)).to_csv("in.csv")
    options = ["--set", "width=8", "--method", "gru-d", "--steps", "100"]
    command = [sys.executable, "-m", "jaximpute", "fill", "in.csv", "-o", "resumed.csv", *options]
    with subprocess.Popen(command, env=make_subprocess_env()) as process:
        while process.poll() is None and not has_checkpoint(tmp_path):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not Path("resumed.csv").exists()

    resumed = run_fill(None, *options, out="resumed.csv")
    uninterrupted = run_fill(None, *options, out="uninterrupted.csv")

    assert resumed == uninterrupted
    assert not list(tmp_path.glob("*/checkpoints/*"))


@pytest.fixture
def air_quality_csv(real_data):
    """Return the first 280 rows of the UCI air quality file, in which -200 is a sentinel."""
    lines = (real_data / "italy_air_quality/AirQualityUCI.csv").read_bytes().splitlines(True)
    return b"".join(lines[:281])


def test_fill_rejects_an_undeclared_sentinel(air_quality_csv, capsys):
    run_fill(air_quality_csv, "--time", "Date", "Time", status=1)
    assert "-200" in capsys.readouterr().err


def test_fill_replaces_only_a_declared_sentinel(air_quality_csv):
    filled = run_fill(air_quality_csv, "--time", "Date", "Time", "--missing", "-200")

    assert b"-200" not in filled
    for before, after in zip(air_quality_csv.split(b";"), filled.split(b";"), strict=True):
        if after != before:
            assert b"-200" in before
            assert b"." not in after  # The file has decimal commas.
