"""Tests for the notebooks and their install cell. `.ci/run` tests the real installation."""

import json
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from helpers import run_python

from jaximpute.layers.kernels.support import MIN_JAX_VERSION

NOTEBOOKS = sorted(Path(__file__).parent.parent.glob("notebooks/*.ipynb"))
WHEEL_NAME = "jaximpute-0.2.0-py3-none-any.whl"
WHEEL_URL = f"file:///wheels/{WHEEL_NAME}"

parametrize_notebooks = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


def read_cells(notebook):
    return json.loads(notebook.read_text(encoding="utf-8"))["cells"]


def read_code(notebook):
    """Return the source of each code cell."""
    return ["".join(cell["source"]) for cell in read_cells(notebook) if cell["cell_type"] == "code"]


@pytest.mark.slow
@parametrize_notebooks
def test_notebook_runs_on_four_devices(notebook, tmp_path):
    code = "\n".join([*read_code(notebook), "print('Has a plot:', len(plt.gcf().axes) > 0)"])
    result = run_python("-c", code, devices=4, cwd=tmp_path, JAXIMPUTE_SMALL="1", MPLBACKEND="agg")
    assert "CpuDevice(id=3)" in result.stdout
    assert result.stdout.endswith("Has a plot: True\n")


@parametrize_notebooks
def test_notebook_starts_with_title_and_install_cell(notebook):
    title_cell, install_cell, *_ = read_cells(notebook)
    assert title_cell["cell_type"] == "markdown"
    assert title_cell["source"][0].startswith("# ")
    assert "".join(install_cell["source"]) == read_code(NOTEBOOKS[0])[0]


@parametrize_notebooks
def test_notebook_stores_outputs_of_one_clean_run(notebook):
    code_cells = [cell for cell in read_cells(notebook) if cell["cell_type"] == "code"]
    outputs = []
    for execution_count, cell in enumerate(code_cells, start=1):
        assert cell["execution_count"] == execution_count
        assert cell["outputs"]
        outputs += cell["outputs"]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
        text = "".join(output.get("text") or output["data"]["text/plain"])
        absolute_paths = re.findall(r"(?<!\w)/\w+/\S+", text)
        assert not absolute_paths
    assert notebook.stat().st_size < 120_000


@pytest.fixture
def cell(monkeypatch, tmp_path):
    """Return the install cell as a module. It must not run pip, since jaximpute is installed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", mock.Mock())
    module = types.ModuleType("install_cell")
    exec(read_code(NOTEBOOKS[0])[0], vars(module))
    subprocess.run.assert_not_called()
    return module


def mock_upload(monkeypatch, names):
    """Make Colab's upload dialog write files with these `names` to the working directory."""

    def upload():
        return {name: Path(name).write_bytes(b"package") for name in names}

    colab = types.SimpleNamespace(files=types.SimpleNamespace(upload=upload))
    monkeypatch.setitem(sys.modules, "google.colab", colab)


@pytest.mark.parametrize(
    ("variables", "has_gpu", "plugin", "expected"),
    [
        ({}, False, None, ("cpu", "jax")),
        ({"COLAB_TPU_1VM": ""}, False, "jax-cuda12-plugin", ("cpu", "jax")),
        ({"COLAB_TPU_1VM": ""}, True, "jax-cuda12-plugin", ("gpu", "jax[cuda12]")),
        ({"COLAB_TPU_1VM": ""}, True, "jax-cuda13-plugin", ("gpu", "jax[cuda13]")),
        ({"JAX_PLATFORMS": "cpu"}, True, None, ("cpu", "jax")),
        ({"COLAB_TPU_1VM": "1"}, False, "libtpu", ("tpu", "jax[tpu]")),
        ({"TPU_ACCELERATOR_TYPE": "v5e-1"}, False, "libtpu", ("tpu", "jax[tpu]")),
    ],
)
def test_detect_accelerator_selects_plugin(cell, monkeypatch, variables, has_gpu, plugin, expected):
    monkeypatch.setattr(subprocess, "getstatusoutput", lambda _: (0 if has_gpu else 9, ""))
    cell.os = types.SimpleNamespace(environ=variables)
    cell.is_installed = lambda name: name == plugin
    assert cell.detect_accelerator() == expected


def test_pin_loaded_packages_pins_only_extensions(cell, monkeypatch):
    metadata = cell.importlib.metadata
    packages = [metadata.distribution(name) for name in ("numpy", "pandas", "jax")]
    monkeypatch.setattr(metadata, "distributions", lambda: packages)
    assert cell.pin_loaded_packages() == [f"numpy=={np.__version__}", f"pandas=={pd.__version__}"]


def test_resolve_source_makes_path_absolute(cell, tmp_path):
    Path("jaximpute").mkdir()
    assert cell.resolve_source("jaximpute", tmp_path) == str(tmp_path.resolve() / "jaximpute")


def test_resolve_source_rejects_bare_name(cell, tmp_path):
    with pytest.raises(RuntimeError, match="SOURCE='jaximpute' is neither"):
        cell.resolve_source("jaximpute", tmp_path)


def test_resolve_source_requires_source_outside_colab(cell, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "google.colab", None)
    with pytest.raises(RuntimeError, match="Outside Colab, set SOURCE"):
        cell.resolve_source("", tmp_path)


@pytest.mark.parametrize(
    ("uploaded_name", "expected_name"),
    [
        (WHEEL_NAME, WHEEL_NAME),
        ("jaximpute-0.2.0-py3-none-any (1).whl", WHEEL_NAME),
        ("jaximpute-0.2.0.tar(2).gz", "jaximpute-0.2.0.tar.gz"),
        ("jaximpute.zip", "jaximpute.zip"),
    ],
)
def test_resolve_source_restores_name(cell, monkeypatch, tmp_path, uploaded_name, expected_name):
    mock_upload(monkeypatch, [uploaded_name])
    assert Path(cell.resolve_source("", tmp_path)).samefile(expected_name)


@pytest.mark.parametrize("names", [[], ["readings.csv"], [WHEEL_NAME, "jaximpute.zip"]])
def test_resolve_source_rejects_invalid_upload(cell, monkeypatch, tmp_path, names):
    mock_upload(monkeypatch, names)
    with pytest.raises(RuntimeError, match="Upload one"):
        cell.resolve_source("", tmp_path)


@pytest.fixture
def pip(cell):
    """Return the mock that runs in place of pip, in a runtime that has not imported JAX."""
    cell.sys = types.SimpleNamespace(modules={}, executable=sys.executable)
    cell.pin_loaded_packages = lambda: []
    subprocess.run.return_value = subprocess.CompletedProcess([], 0, "")
    return subprocess.run


def test_install_jaximpute_upgrades_jax_with_plugin(cell, pip):
    cell.install_jaximpute(WHEEL_URL, "jax[tpu]")
    min_version = ".".join(map(str, MIN_JAX_VERSION))
    assert pip.call_args.args[0][-2:] == [WHEEL_URL, f"jax[tpu]>={min_version}"]


def test_install_jaximpute_reports_pip_error(cell, pip):
    pip.return_value = subprocess.CompletedProcess([], 1, "ERROR: conflicting dependencies")
    with pytest.raises(RuntimeError, match="conflicting dependencies"):
        cell.install_jaximpute(WHEEL_URL, "jax")


def test_install_jaximpute_rejects_imported_jax(cell):
    with pytest.raises(RuntimeError, match="Restart"):
        cell.install_jaximpute(WHEEL_URL, "jax")
    subprocess.run.assert_not_called()


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_check_devices_rejects_unusable_accelerator(cell, platform):
    with pytest.raises(RuntimeError, match=rf"has a {platform.upper()}, but JAX .* cannot use it"):
        cell.check_devices(platform, "jax")
