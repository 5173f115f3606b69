"""A model from another package, in the estimators, saved models, the commands and the studies."""

import dataclasses
import functools
import importlib
import json
import sys
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.base
from helpers import run_command
from studies import run_smoke_study

import jaximpute
from jaximpute.errors import OptionError, SavedModelError
from jaximpute.experiments import activity, command_line, electricity, imputation, records
from jaximpute.experiments.runner import compute_cache_key
from jaximpute.experiments.study import Preset, Run, StudyOptions
from jaximpute.models.base import Problem
from jaximpute.network import build_series_design, fit_networks
from jaximpute.panel import Panel
from jaximpute.saving import directory

METHOD = "lab.series:design"
CURVE_METHOD = "lab.curves:design"
SOURCE_BY_PATH = {
    "lab/__init__.py": "",
    "lab_constants.py": "SCALE = 1.0",
    "lab/series.py": """
        import dataclasses
        from collections.abc import Callable

        import flax.linen as nn
        from lab_constants import SCALE

        from jaximpute.models.base import SeriesModel, baseline_recipe
        from jaximpute.training.inference import Output

        @dataclasses.dataclass(frozen=True)
        class Config:
            offset: float

        class Net(SeriesModel):
            config: Config = Config(0.0)
            activation: Callable = nn.tanh

            @nn.compact
            def __call__(self, batch, key=None):
                hidden = self.activation(batch.values) * SCALE + self.config.offset
                return Output(nn.Dense(batch.values.shape[-1])(hidden)[..., None])

        def design(problem, **fields):
            return Net(config=Config(0.5), **fields), baseline_recipe(problem, rate=0.05)
    """,
    "lab/curves.py": """
        import flax.linen as nn
        import jax.numpy as jnp

        from jaximpute.curves.task import CurveNet, CurveRecipe
        from jaximpute.training.optimizers import Optimizer
        from jaximpute.training.task import Term

        class Level(CurveNet):
            @nn.compact
            def __call__(self, batch, key=None, given=None):
                level = nn.Dense(1)(batch.values.sum(1, keepdims=True))
                return level.repeat(self.grid, 1), jnp.ones((len(level), self.grid))

            def losses(self, example, key):
                level = self(example.batch)[0][:, :1]
                squared_errors = (example.whole.values - level) ** 2
                return {"error": Term.of(squared_errors, example.whole.visible)}

        def design(problem, size):
            recipe = CurveRecipe(steps=2, batch_size=4, optimizer=Optimizer("adam", 0.1))
            return Level(problem.grid), recipe
    """,
}
COMPLETE_SERIES = np.sin(0.4 * np.arange(200)[:, None] + np.arange(2))
SERIES = np.where(np.arange(400).reshape(200, 2) % 7 == 3, np.nan, COMPLETE_SERIES)


def unload_package():
    """Remove the test package from `sys.modules`, as in a new process."""
    for name in list(sys.modules):
        if name.partition(".")[0] in ("lab", "lab_constants"):
            del sys.modules[name]
    importlib.invalidate_caches()


def edit_source(path, old, new):
    path.write_text(path.read_text().replace(old, new))
    unload_package()


def write_package(root, monkeypatch):
    (root / "lab").mkdir()
    for path, source in SOURCE_BY_PATH.items():
        (root / path).write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture(autouse=True)
def package_root(tmp_path, monkeypatch):
    """Write the importable package `lab` into a new working directory."""
    write_package(tmp_path, monkeypatch)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    unload_package()


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    """Fit a model by import path, and return its saved directory and its fills of `SERIES`."""
    root = tmp_path_factory.mktemp("saved")
    with pytest.MonkeyPatch.context() as monkeypatch:
        write_package(root, monkeypatch)
        imputer = jaximpute.Imputer(METHOD, steps=2).fit(SERIES)
        imputer.save(root / "model")
        fills = imputer.transform(SERIES)
    unload_package()
    return root / "model", fills


def import_design():
    return importlib.import_module("lab.series").design


@pytest.mark.slow
def test_imputer_clone_with_function_matches_import_path(saved_model):
    _, expected = saved_model
    imputer = sklearn.base.clone(jaximpute.Imputer(import_design(), steps=2))

    np.testing.assert_array_equal(imputer.fit_transform(SERIES), expected)
    assert set(imputer.report_.method) == {METHOD}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("lab.series.design", "Unknown method .* 'package.module:function'"),
        ("lab/series.py:design", "not an import path"),
        ("lab.absent:design", "No module named 'lab.absent'.*PYTHONPATH"),
        ("lab.series:absent", "has no attribute 'absent'"),
        ("lab.series:SCALE", "is a float, not a design function"),
        ("lab.series:Net", "is a Flax module, not a design function"),
        (CURVE_METHOD, r"wrong signature.*design\(problem\) for series"),
        (lambda problem: None, r"returned \(NoneType\)"),
    ],
)
def test_fit_rejects_invalid_method(method, message):
    with pytest.raises(OptionError, match=message):
        jaximpute.Imputer(method).fit(SERIES)


def test_fit_propagates_import_error_of_dependency(package_root):
    (package_root / "lab_constants.py").unlink()
    with pytest.raises(ModuleNotFoundError, match="lab_constants"):
        jaximpute.Imputer(METHOD).fit(SERIES)


@pytest.mark.slow
def test_compare_labels_function_by_import_path():
    series = np.sin(0.4 * np.arange(4000)[:, None] + np.arange(2))
    scores = jaximpute.compare(series, ["linear", import_design()], steps=2)

    assert scores.index.tolist() == ["linear", METHOD]
    assert scores.mae["linear"] == 1
    assert scores.mae[METHOD] > 1


def test_compare_rejects_functions_with_same_name():
    with pytest.raises(OptionError, match="two different entries"):
        jaximpute.compare(SERIES, [lambda problem: 1, lambda problem: 2])


@pytest.mark.slow
def test_fit_networks_resumes_checkpoint_only_for_same_code(package_root):
    panel = Panel.from_samples(COMPLETE_SERIES[None])

    def count_trained_rounds():
        rounds = []
        model, recipe = import_design()(Problem(panel))
        recipe = dataclasses.replace(recipe, steps=1)
        fit_networks(model, recipe, panel, None, checkpoints="checkpoints", callback=rounds.append)
        return len(rounds)

    round_count = count_trained_rounds()
    assert round_count > 0
    unload_package()
    assert count_trained_rounds() == 0
    edit_source(package_root / "lab_constants.py", "1.0", "2.0")
    assert count_trained_rounds() == round_count


def test_load_without_method_imports_nothing(saved_model):
    with pytest.raises(SavedModelError, match=f"pass method='{METHOD}'"):
        jaximpute.load(saved_model[0])
    assert "lab" not in sys.modules


def test_load_with_method_reproduces_fills(saved_model):
    path, expected = saved_model
    np.testing.assert_array_equal(jaximpute.load(path, method=METHOD).transform(SERIES), expected)


def test_load_after_import_needs_no_method(saved_model):
    import_design()
    assert jaximpute.load(saved_model[0]).method == METHOD


def test_load_with_moved_module_allows_warm_start(saved_model, package_root):
    path, expected = saved_model
    (package_root / "lab/series.py").rename(package_root / "lab/moved.py")

    imputer = jaximpute.load(path, method="lab.moved:design")

    np.testing.assert_array_equal(imputer.transform(SERIES), expected)
    imputer.set_params(warm_start=True).fit(SERIES)
    assert set(imputer.report_.method) == {"lab.moved:design"}


@pytest.mark.parametrize("method", ["cellnet", "lab.series:other"])
def test_load_rejects_other_method(saved_model, method):
    with pytest.raises(OptionError, match=f"was fitted with '{METHOD}'"):
        jaximpute.load(saved_model[0], method=method)


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("lab.curves:Level", "no imported module defines"),
        ("pathlib:PurePath", "cannot contain"),
        ("jaximpute.datasets.sources:DataSource", "cannot contain"),
    ],
)
def test_load_rejects_tag_of_unrelated_class(saved_model, tag, message):
    description, arrays = directory.read_model(saved_model[0])
    edited = json.loads(json.dumps(description).replace("lab.series:Config", tag))
    directory.write_model(Path("edited"), edited, arrays)

    with pytest.raises(SavedModelError, match=message):
        jaximpute.load("edited", method=METHOD)
    assert "lab.curves" not in sys.modules


def test_save_rejects_function_field_other_than_default():
    design = functools.partial(import_design(), activation=abs)
    imputer = jaximpute.Imputer(design, steps=2).fit(SERIES)
    with pytest.raises(SavedModelError, match=r"Net\.activation .* code cannot be saved"):
        imputer.save("model")


def test_save_rejects_local_class(saved_model):
    imputer = jaximpute.load(saved_model[0], method=METHOD)
    network = imputer.fitted_.network

    class Local(type(network.model)):
        pass

    object.__setattr__(network, "model", Local())
    with pytest.raises(SavedModelError, match="top level of a module"):
        imputer.save("model")


def test_fill_command_needs_method_to_load_model(capsys):
    pd.DataFrame(SERIES, columns=["a", "b"]).to_csv("in.csv", index=False)
    fit_options = ["--method", METHOD, "--steps", "2", "--save-model", "model"]
    run_command("fill", "in.csv", "-o", "fitted.csv", *fit_options)
    unload_package()

    run_command("fill", "in.csv", "-o", "loaded.csv", "--model", "model", status=1)
    assert f"pass --method {METHOD}." in capsys.readouterr().err
    run_command("fill", "in.csv", "-o", "loaded.csv", "--model", "model", "--method", METHOD)
    pd.testing.assert_frame_equal(pd.read_csv("loaded.csv"), pd.read_csv("fitted.csv"))


def test_curve_imputer_with_custom_method_survives_saving():
    subject, time = np.divmod(np.arange(100), 5)
    visits = pd.DataFrame({"id": subject, "time": time, "value": subject % 7 - 3.0})
    imputer = jaximpute.CurveImputer(importlib.import_module("lab.curves").design).fit(visits)
    imputer.save("model")
    expected = imputer.predict(visits)
    unload_package()

    pd.testing.assert_frame_equal(jaximpute.load("model", CURVE_METHOD).predict(visits), expected)
    assert imputer.report_.method.tolist() == [CURVE_METHOD]


@pytest.mark.slow
def test_activity_study_retrains_only_edited_method(package_root, monkeypatch, capsys):
    monkeypatch.setattr(imputation, "plot_lines", lambda *arguments: None)

    def run_activity_study():
        results = run_smoke_study(activity, package_root / "out", f"--methods {METHOD} linear")
        return results, capsys.readouterr()

    original_results, output = run_activity_study()
    assert METHOD in output.out.partition("test RMSE")[2]

    unload_package()
    _, output = run_activity_study()
    assert ", seed" not in output.err

    edit_source(package_root / "lab/series.py", "* SCALE", "* SCALE * 2")
    results, output = run_activity_study()
    assert "linear, seed" not in output.err
    assert set(results.method[results.value != original_results.value]) == {METHOD}


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [("lab/curves.py", "steps=2", "steps=3"), ("lab_constants.py", "1.0", "2.0")],
    ids=["same-package", "other-module"],
)
def test_compute_cache_key_changes_after_edit(package_root, path, old, new):
    panel = Panel.from_samples(COMPLETE_SERIES[None])

    def create_design():
        model, recipe = import_design()(Problem(panel))
        return build_series_design(model, recipe, panel)

    options = StudyOptions(Preset.SMOKE, (METHOD,), (), (0,), None, True, package_root)
    run = Run(METHOD, inputs=None, compute_rows=list, create_design=create_design, method=METHOD)
    original_key = compute_cache_key(run, options)

    edit_source(package_root / path, old, new)

    assert compute_cache_key(run, options) != original_key


@pytest.mark.slow
def test_activity_study_accepts_gaussian(package_root):
    results = run_smoke_study(activity, package_root / "out", "--methods gaussian mean")

    rmse = results.query("metric == 'rmse' and setting == 'rate=0.1'").set_index("method").value
    assert rmse["gaussian"] < rmse["mean"]


@pytest.mark.slow
def test_records_study_accepts_strict_custom_method(package_root):
    options = f"--methods {METHOD}-strict --parts etth1"

    results = run_smoke_study(records, package_root / "out", options)

    assert results.method.tolist() == [f"{METHOD}-strict"]
    assert 0 < results.value[0] < 3


def test_curve_study_accepts_custom_method(package_root):
    options = f"--methods {CURVE_METHOD} --parts 3-5"

    results = run_smoke_study(electricity, package_root / "out", options)

    assert set(results.method) == {CURVE_METHOD}
    assert (results.value > 0).all()


def test_select_methods_keeps_custom_method_beside_all():
    methods = command_line._select_methods(activity.STUDY, [METHOD, "all"])
    assert methods == (*activity.STUDY.methods, METHOD)
