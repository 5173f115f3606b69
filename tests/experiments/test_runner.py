import pandas as pd
import pytest
from studies import run_smoke_study

from jaximpute.experiments import activity, electricity, runner


def test_run_study_reuses_cached_runs(tmp_path, capsys):
    first_results = run_smoke_study(activity, tmp_path, "--methods linear")
    assert "linear, seed" in capsys.readouterr().err

    results = run_smoke_study(activity, tmp_path, "--methods linear mean")

    assert "linear, seed" not in capsys.readouterr().err
    pd.testing.assert_frame_equal(results[results.method == "linear"], first_results)


def test_run_study_retrains_only_when_hyperparameters_change(tmp_path, training_calls):
    for lam in (-1, -1, -2):
        run_smoke_study(activity, tmp_path, f"--methods transformer mean --set lam={lam}")

    assert [call.model.lam for call in training_calls] == [-1, -2]


def test_run_study_lists_networks_without_hyperparameter(tmp_path, training_calls, capsys):
    run_smoke_study(activity, tmp_path, "--methods transformer gru-d mean --set lam=-1")

    assert [call.method for call in training_calls] == ["transformer", "gru-d"]
    assert "--set lam does not apply to gru-d." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods transformer gru-d mean --set lamda=0", "Unknown hyperparameter 'lamda'"),
        ("--methods mean --set lam=0", "--set would have no effect"),
        ("--methods mean --parts lambda", "--parts lambda has no run for --methods mean"),
    ],
)
def test_run_study_rejects_options_before_training(
    tmp_path, training_calls, capsys, options, message
):
    run_smoke_study(activity, tmp_path, options, expected_status=1)

    assert message in capsys.readouterr().err
    assert not training_calls


@pytest.mark.slow
def test_run_study_separates_results_of_grouped_seeds(tmp_path, monkeypatch):
    # An accelerator trains all seeds in one group.
    monkeypatch.setattr(runner, "_group_seeds", lambda seeds: [seeds])

    results = run_smoke_study(electricity, tmp_path, "--methods gain --parts 3-5 --seeds 2")

    mse_rows = results[results.metric == "mse"]
    assert mse_rows.seed.tolist() == [0, 1]
    assert mse_rows.value.is_unique
