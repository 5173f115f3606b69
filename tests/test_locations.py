"""URLs are rejected wherever only a local path works, before anything is read or written."""

from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd
import pytest
from helpers import run_command

import jaximpute
from jaximpute.errors import OptionError
from jaximpute.experiments import command_line
from jaximpute.locations import check_local_input, resolve_checkpoint_root

URL = "gs://bucket/x.png"
LOCAL_PATHS = ["C:/data/x", "c://x", r"C:\data\x", "C:", "run-12:30/x", "/data/gs:/x", "gs/x", "."]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path_type", [str, Path, PureWindowsPath])
@pytest.mark.parametrize(
    "url", ["gs://bucket/x", "s3://bucket/x", "https://host/x.csv", "git+ssh://host/x"]
)
def test_check_local_input_reports_a_url_in_its_original_form(url, path_type):
    with pytest.raises(OptionError) as error_info:
        check_local_input("IN", path_type(url))
    assert f"IN must be a local path, not the URL {url}. " in str(error_info.value)


@pytest.mark.parametrize("path", LOCAL_PATHS)
def test_check_local_input_accepts_drives_and_colons(path):
    assert check_local_input("IN", path) == Path(path)


@pytest.mark.parametrize("path", LOCAL_PATHS)
def test_resolve_checkpoint_root_makes_a_local_path_absolute(path):
    assert resolve_checkpoint_root(path) == str(Path(path).resolve())


def test_save_rejects_a_url(tmp_path):
    imputer = jaximpute.Imputer().fit(np.array([1, np.nan, 3, 4]))
    with pytest.raises(OptionError, match=r"gs://bucket/model\. Give a path on this machine"):
        imputer.save("gs://bucket/model")
    assert not list(tmp_path.iterdir())


def test_load_rejects_a_url(tmp_path):
    with pytest.raises(OptionError, match=r"gs://bucket/model\. Copy it to this machine"):
        jaximpute.load("gs://bucket/model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("estimator_class", [jaximpute.Imputer, jaximpute.CurveImputer])
def test_fit_rejects_an_unsupported_checkpoint_url_before_parsing_the_data(estimator_class):
    with pytest.raises(OptionError, match="checkpoints cannot be kept at s3://bucket/run"):
        estimator_class(checkpoints="s3://bucket/run").fit(pd.DataFrame())


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        (f"fill {URL} -o out.csv", "IN"),
        (f"fill in.csv -o {URL}", "-o"),
        (f"fill in.csv -o out.csv --intervals {URL}", "--intervals"),
        (f"fill in.csv -o out.csv --plot {URL}", "--plot"),
        (f"fill in.csv -o out.csv --model {URL}", "--model"),
        (f"fill in.csv -o out.csv --save-model {URL}", "--save-model"),
        (f"curves {URL} -o out.csv", "IN"),
        (f"curves in.csv -o out.csv --save-model {URL}", "--save-model"),
        (f"demo --out {URL}", "--out"),
    ],
)
def test_command_rejects_a_url(arguments, flag, tmp_path, capsys):
    run_command(*arguments.split(), status=1)

    expected = f"Error: {flag} must be a local path, not the URL {URL}. "
    assert capsys.readouterr().err.startswith(expected)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--out", "--data-dir"])
def test_study_rejects_a_url(flag, tmp_path, capsys):
    study = command_line.Study(
        "toy", ["method"], ["part"], create_runs=pytest.fail, write_report=pytest.fail
    )
    with pytest.raises(SystemExit, match="1"):
        command_line.main(study, [flag, URL])

    expected = f"Error: {flag} must be a local path, not the URL {URL}. "
    assert capsys.readouterr().err.startswith(expected)
    assert not list(tmp_path.iterdir())
