"""The agreement of the reported errors with the true ones, and their formatting."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import run_command

from jaximpute import Imputer, masks, metrics
from jaximpute.cli.summary import format_two_digits
from jaximpute.estimators.pipeline import fit_and_impute


def test_report_mae_matches_true_error_of_each_column(make_random_walks):
    rng = np.random.default_rng(0)
    hours = np.arange(1200)
    walk, _ = make_random_walks(0, 1200)
    columns = {
        "cycle": np.where(hours % 24 > 11, 50, 0) + rng.normal(size=1200),
        "noise": rng.normal(size=1200),
        "walk": walk[:, 0],
    }
    truth = pd.DataFrame(columns, index=pd.date_range("2026-01-01", periods=1200, freq="h"))
    incomplete = truth.mask(masks.hide_blocks(rng, truth.notna().to_numpy(), 0.15, (1, 8)))
    imputer = Imputer()
    errors = (imputer.fit_transform(incomplete) - truth).abs()[incomplete.isna()].mean()

    report = imputer.report_
    assert ((report.mae - errors).abs() < 0.3 * errors + 2 * report.mae_error).all()
    assert report.mae["cycle"] < report.linear_mae["cycle"] / 3
    assert report.mae_error.between(0.01 * report.mae, 0.5 * report.mae).all()


@pytest.mark.parametrize(("name", "column"), [("trailing", "cpi"), ("late_sensor", "new_probe")])
def test_report_mae_accounts_for_extrapolation(name, column, evaluate_case):
    cells, report = evaluate_case(name, column)
    assert report.mae > cells.error.mean() / 3


def test_report_explains_missing_mae():
    report = Imputer().fit(np.array([1, np.nan, 3])).report_
    assert report.mae.isna().all()
    assert "too few readings" in report.note.iloc[0]


@pytest.mark.slow
def test_report_and_interval_are_calibrated_for_co_missing_columns(co_missing_noise):
    truth, incomplete = co_missing_noise
    imputer = Imputer("cellnet", steps=150)
    result = fit_and_impute(imputer, incomplete)
    is_scored = np.isnan(incomplete) & [True, True, False, False]

    true_mae = metrics.mae(truth, result.compute_values(), is_scored)
    assert imputer.report_.mae.iloc[:2].mean() == pytest.approx(true_mae, rel=0.25)
    lower, upper = result.compute_intervals(0.9)
    assert 0.84 <= metrics.coverage(truth, lower, upper, is_scored) <= 0.96


def test_fill_command_counts_extrapolated_cells(tmp_path, capsys):
    input_path = Path(__file__).parent.parent / "cases" / "late_sensor.csv"
    run_command("fill", str(input_path), "-o", str(tmp_path / "output.csv"))
    assert "That includes 90 outside the readings" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "reference", "expected"),
    [
        (1234.5, None, "1,200"),
        (0.01234, None, "0.012"),
        (9.96, None, "10"),
        (0.98, 11.2, "1"),
        (0.004, 1.23, "0.004"),
        (np.nan, None, "unknown"),
    ],
)
def test_format_two_digits_rounds_to_precision_of_reference(number, reference, expected):
    assert format_two_digits(number, reference) == expected
