"""Each study's smoke preset on simulated data, with its scores recomputed independently."""

import itertools
import types

import numpy as np
import pandas as pd
import pytest
from studies import find_color_pixels, run_smoke_study

from jaximpute import masks, registry
from jaximpute.curves.data import CurveEstimate
from jaximpute.datasets import curves
from jaximpute.datasets.protocols import load_aqi36_protocol
from jaximpute.experiments import (
    activity,
    air_quality,
    electricity,
    physionet,
    records,
    simulation,
)
from jaximpute.experiments.study import Preset, StudyOptions

SMOKE_OPTIONS = StudyOptions(Preset.SMOKE, (), (), (0,), None, True, None)
# `results.csv` has six significant digits.
RELATIVE_TOLERANCE = 1e-5
# A plotted line or bar has more pixels than this, and its entry in the legend has fewer.
MIN_LINE_PIXELS = 200


def get_score(results, method, setting, metric):
    return results.set_index(["method", "setting", "metric"]).value[method, setting, metric]


def interpolate_column(times, values):
    is_observed = ~np.isnan(values)
    return np.interp(times, times[is_observed], values[is_observed])


def fill_column_with_mean(times, values):
    return np.full_like(values, np.nanmean(values))


def fill_column_forward(times, values):
    return pd.Series(values).ffill().bfill().to_numpy()


def compute_reference_errors(fill_column, panel, mask, max_window=None):
    """Hide `mask`, fill each window's columns separately, and return the errors of all cells."""
    masked = np.where(mask, np.nan, panel.values)
    imputed = np.zeros_like(masked)
    for subject_start, subject_end in itertools.pairwise(panel.offsets):
        window = max_window or subject_end - subject_start
        for start in range(subject_start, subject_end, window):
            rows = slice(start, min(start + window, subject_end))
            for column in np.flatnonzero(~np.isnan(masked[rows]).all(0)):
                imputed[rows, column] = fill_column(panel.times[rows], masked[rows, column])
    return imputed - panel.values


@pytest.mark.parametrize(
    ("module", "method", "fill_column", "max_window"),
    [
        pytest.param(activity, "linear", interpolate_column, None, id="activity"),
        pytest.param(physionet, "mean", fill_column_with_mean, None, id="physionet"),
        pytest.param(air_quality, "last", fill_column_forward, 36, id="air_quality"),
    ],
)
def test_imputation_scores_match_reference(tmp_path, module, method, fill_column, max_window):
    results = run_smoke_study(module, tmp_path, f"--methods {method} --parts imputation")

    test = module.load_splits(SMOKE_OPTIONS).test
    for percent in (10, 30, 50, 70, 90):
        rate = percent / 100
        mask = masks.hide_points(np.random.default_rng(percent), test.observed, rate)
        errors = compute_reference_errors(fill_column, test, mask, max_window)[mask]
        rmse = get_score(results, method, f"rate={rate}", "rmse")
        mae = get_score(results, method, f"rate={rate}", "mae")
        assert rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=RELATIVE_TOLERANCE)
        assert mae == pytest.approx(np.abs(errors).mean(), rel=RELATIVE_TOLERANCE)


def test_rmse_figure_draws_larger_errors_higher(tmp_path):
    run_smoke_study(air_quality, tmp_path, "--methods linear mean --parts imputation")

    # The legend is in the right half of the image, and row 0 is at the top.
    linear_rows, _ = np.nonzero(find_color_pixels(tmp_path / "rmse.png", "C0")[:, :400])
    mean_rows, _ = np.nonzero(find_color_pixels(tmp_path / "rmse.png", "C1")[:, :400])
    assert min(len(linear_rows), len(mean_rows)) > MIN_LINE_PIXELS
    assert mean_rows.max() < linear_rows.min()


@pytest.mark.parametrize(("method", "max_window"), [("linear", None), ("linear-strict", 36)])
def test_records_mae_matches_reference_in_original_units(tmp_path, method, max_window):
    protocol = load_aqi36_protocol(simulated=True)
    test = protocol.splits.test
    errors = compute_reference_errors(interpolate_column, test, protocol.test_mask, max_window)
    expected = np.abs(errors * protocol.splits.deviation)[protocol.test_mask].mean()

    results = run_smoke_study(records, tmp_path, f"--methods {method} --parts aqi36")

    mae = get_score(results, method, "aqi36", "mae")
    assert mae == pytest.approx(expected, rel=RELATIVE_TOLERANCE)


def test_simulation_oracle_scores_match_gaussian_conditioning(tmp_path):
    test, true_curves = curves.simulate(50, "8-12", seed=1)
    grid = np.linspace(0, 1, 101)
    lags = grid[:, None] - grid
    covariance = sum(np.cos(2 * np.pi * k * lags) / k**2 for k in range(1, 21))
    estimates = []
    for times, values, present in zip(test.times, test.values, test.present, strict=True):
        indices = np.rint(100 * times[present]).astype(int)
        noisy_covariance = covariance[np.ix_(indices, indices)] + 0.1 * np.eye(len(indices))
        estimates.append(
            covariance[:, indices] @ np.linalg.solve(noisy_covariance, values[present])
        )
    errors = np.array(estimates) - true_curves
    expected_scores = {
        "mse": np.mean(errors**2),
        "mse_se": np.mean(errors**2, 1).std() / np.sqrt(50),
        "tv": np.abs(np.diff(errors)).mean(),
    }

    results = run_smoke_study(simulation, tmp_path, "--methods oracle --parts 8-12")

    for metric, expected in expected_scores.items():
        score = get_score(results, "oracle", "points=8-12", metric)
        assert score == pytest.approx(1000 * expected, rel=RELATIVE_TOLERANCE)


def test_electricity_scores_only_observations_of_other_samples(tmp_path, monkeypatch):
    # A standardised estimate of 0 is the mean of the first 100 households, which train.
    zero_model = types.SimpleNamespace(
        estimate=lambda test: CurveEstimate.without_spread(np.zeros((len(test.times), 96)))
    )
    monkeypatch.setattr(registry, "load_method", lambda method, table: lambda problem: zero_model)
    samples = curves.simulate_electricity(200)
    sparse = samples["3-5"]
    training_mean = sparse.values[:100][sparse.present[:100]].mean()
    household_errors = []
    for household in range(190, 200):
        value_by_time = {}
        for sample in samples.values():
            present = sample.present[household]
            times = sample.times[household, present]
            value_by_time.update(zip(times, sample.values[household, present], strict=True))
        for time in sparse.times[household, sparse.present[household]]:
            del value_by_time[time]
        targets = np.array(list(value_by_time.values()))
        household_errors.append(np.mean((targets - training_mean) ** 2))

    results = run_smoke_study(electricity, tmp_path, "--methods kernel --parts 3-5")

    mse = get_score(results, "kernel", "points=3-5", "mse")
    assert mse == pytest.approx(1000 * np.mean(household_errors), rel=RELATIVE_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "options", "methods", "settings", "colors_by_figure"),
    [
        pytest.param(
            activity,
            "--methods st-impute linear --parts imputation patterns",
            {"st-impute", "linear"},
            {"rate=0.1", "rate=0.9", "labels", "fixed-blocks=0.5"},
            {"rmse.png": ["C0", "C1"], "patterns.png": ["C0", "C1", "C2"]},
            id="activity",
        ),
        pytest.param(
            physionet,
            "--methods kalman mean",
            {"kalman", "mean"},
            {"rate=0.5", "mortality=validation", "mortality=set-b"},
            {"rmse.png": ["C0", "C1"]},
            id="physionet",
        ),
        pytest.param(
            air_quality,
            "--methods gru-d last",
            {"gru-d", "last"},
            {"rate=0.5", "regression"},
            {"rmse.png": ["C0", "C1"], "regression.png": ["C0"]},
            id="air_quality",
        ),
        pytest.param(
            records,
            "--methods cellnet-strict linear --parts etth1",
            {"cellnet-strict", "linear"},
            {"etth1"},
            {"mae.png": ["C0"]},
            id="records",
        ),
        pytest.param(
            simulation,
            "--methods vt vtp sand-paper pace --parts 8-12",
            {"oracle", "vt", "vtp", "sand-paper", "pace"},
            {"points=8-12"},
            {"mse.png": ["C0"], "training-8-12.png": ["C0", "C1"]},
            id="simulation",
        ),
        pytest.param(
            electricity,
            "--methods sand kernel --parts 3-5",
            {"sand", "sand-coarse", "kernel"},
            {"points=3-5"},
            # After four steps the SAND layer changes little, so the second line covers the first.
            {"mse.png": ["C0"], "sand-3-5.png": ["C1"]},
            id="electricity",
        ),
    ],
)
def test_study_with_networks_writes_results_and_figures(
    tmp_path, capsys, module, options, methods, settings, colors_by_figure
):
    results = run_smoke_study(module, tmp_path, options)

    assert list(results) == ["experiment", "method", "setting", "seed", "metric", "value"]
    assert set(results.method) == methods
    assert set(results.setting) >= settings
    assert np.isfinite(results.value).all()
    for file_name, colors in colors_by_figure.items():
        for color in colors:
            assert find_color_pixels(tmp_path / file_name, color).sum() > MIN_LINE_PIXELS
    assert "SIMULATED" in capsys.readouterr().out
