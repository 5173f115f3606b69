"""The contract that every method of `Imputer` must satisfy."""

import functools
import pickle
from typing import NamedTuple

import chex
import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from toys import make_sine_panel

import jaximpute
from jaximpute import Imputer, metrics, registry
from jaximpute.models.gru_d import GRUD
from jaximpute.training import inference, precision

pytestmark = pytest.mark.usefixtures("small_networks")

PANEL = make_sine_panel(60, 12)
TRUTH = pd.DataFrame(10 + PANEL.values, columns=["a", "b", "c"])
TRUTH = TRUTH.assign(id=PANEL.subject_of_row, t=PANEL.times)
TABLE = TRUTH.copy()
TABLE.loc[5::7, "a"] = np.nan


class Case(NamedTuple):
    """A method, and its number of training steps if it is a network."""

    method: str
    steps: int | None = None


class Fit(NamedTuple):
    """An imputer that was fitted to `TABLE`, and what that fit did."""

    imputer: Imputer
    filled: pd.DataFrame
    has_changed_global_rng: bool


# Compilation takes most of a network's time here, so its one slow fit is long enough to test its
# accuracy too. One network also runs for five steps, without the marker.
FIVE_STEP_CASE = Case("gru-d", steps=5)
NETWORK_NAMES = sorted(registry.NETWORKS.keys() - {"st-impute-published"})
CONVERGED_CASES = [
    *[pytest.param(Case(name), id=name) for name in registry.CLASSICAL_METHODS],
    *[pytest.param(Case(name, 600), id=name, marks=pytest.mark.slow) for name in NETWORK_NAMES],
]


def get_global_rng_state():
    return np.random.get_state()[1].copy()  # noqa: NPY002


@functools.cache
def fit_case(case):
    """Fit each `case` once, for all the tests."""
    batch_size = 8 if case.steps else None
    imputer = Imputer(
        case.method, time="t", id="id", independent=True, steps=case.steps, batch_size=batch_size
    )
    initial_rng_state = get_global_rng_state()
    filled = imputer.fit_transform(TABLE)
    return Fit(imputer, filled, not np.array_equal(get_global_rng_state(), initial_rng_state))


def compute_gap_error(filled):
    return metrics.mae(TRUTH.a, filled.a, TABLE.a.isna())


# The module scope groups the tests by case, so that one xdist worker usually runs each group.
@pytest.fixture(
    scope="module", params=[*CONVERGED_CASES, pytest.param(FIVE_STEP_CASE, id="gru-d-5-steps")]
)
def case(request):
    return request.param


def test_fit_transform_changes_exactly_the_missing_cells(case):
    filled = fit_case(case).filled
    assert_frame_equal(filled.mask(TABLE.isna()), TABLE, check_exact=True)
    assert filled.notna().all(axis=None)


def test_fit_does_not_use_the_global_rng(case):
    assert not fit_case(case).has_changed_global_rng


def test_report_has_the_method_and_its_error(case):
    report = fit_case(case).imputer.report_
    assert set(report.method) == {case.method}
    assert (report.mae > 0).all()


def test_interval_brackets_exactly_the_missing_cells(case):
    imputer, filled, _ = fit_case(case)
    lower, upper = imputer.interval(TABLE)
    assert (lower <= filled).all(axis=None)
    assert (filled <= upper).all(axis=None)
    assert_frame_equal(upper > lower, TABLE.isna())


def test_transform_is_invariant_to_other_subjects_and_to_order(case):
    imputer, filled, _ = fit_case(case)
    subset = TABLE[TABLE.id.isin([7, 30])].iloc[::-1, ::-1]
    expected = filled.loc[subset.index, subset.columns]
    assert_frame_equal(imputer.transform(subset), expected, atol=1e-4)


def test_transform_fills_an_unobserved_column_at_any_length(case):
    imputer = fit_case(case).imputer
    for row_count in (1, 11, 13, 101):
        table = TABLE.iloc[:row_count].assign(id=0, t=np.arange(row_count), b=np.nan)
        assert imputer.transform(table).notna().sum().tolist() == [row_count] * 5


def test_save_and_pickle_preserve_the_results(case, tmp_path):
    imputer, filled, _ = fit_case(case)
    _, upper = imputer.interval(TABLE)
    imputer.save(tmp_path / "model")
    for restored in (jaximpute.load(tmp_path / "model"), pickle.loads(pickle.dumps(imputer))):
        assert_frame_equal(restored.transform(TABLE), filled, check_exact=True)
        assert_frame_equal(restored.interval(TABLE)[1], upper, check_exact=True)
        assert_frame_equal(restored.report_, imputer.report_)


@pytest.mark.parametrize("case", CONVERGED_CASES, indirect=True)
def test_fit_transform_is_more_accurate_than_the_column_mean(case):
    baseline_error = compute_gap_error(TABLE.fillna(TABLE.mean()))
    assert compute_gap_error(fit_case(case).filled) < 0.85 * baseline_error


def test_transform_does_not_retrace_the_network_for_a_new_length(monkeypatch):
    imputer = fit_case(FIVE_STEP_CASE).imputer
    inference._compile_apply.cache_clear()
    chex.clear_trace_counter()

    @chex.assert_max_traces(n=1)
    def apply_model(model, *args, **kwargs):
        return nn.Module.apply(model, *args, **kwargs)

    monkeypatch.setattr(GRUD, "apply", apply_model)
    for row_count in (1, 3, 100, 257, 300, 700):
        table = TABLE.iloc[:row_count].assign(id=0, t=np.arange(row_count), b=np.nan)
        assert np.isfinite(imputer.transform(table)).all(axis=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "size"), [("cellnet", "large"), ("saits", "small"), ("naomi", "small")]
)
def test_fit_on_an_accelerator_trains_in_mixed_precision(method, size, monkeypatch):
    activation_dtypes = set()

    def record_output_dtypes(call_module, args, kwargs, context):
        outputs = call_module(*args, **kwargs)
        if not context.module.is_initializing():
            arrays = [leaf for leaf in jax.tree.leaves(outputs) if isinstance(leaf, jax.Array)]
            activation_dtypes.update(array.dtype.name for array in arrays)
        return outputs

    imputer = Imputer(method, time="t", id="id", size=size, steps=40, batch_size=8)
    policy = precision.PrecisionPolicy("bfloat16", "bfloat16")
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr(precision, "select_precision_policy", lambda: policy)
        patch.setattr(inference, "_CELLS_PER_ACCELERATOR_CALL", 2000)
        with nn.intercept_methods(record_output_dtypes):
            imputer.fit(TABLE)
        accelerator_result = imputer.transform(TABLE)

    assert "bfloat16" in activation_dtypes
    chex.assert_type(jax.tree.leaves(imputer.fitted_.network.params), np.float32)
    assert_frame_equal(imputer.transform(TABLE), accelerator_result, atol=1e-3)
    assert compute_gap_error(accelerator_result) < 0.8
