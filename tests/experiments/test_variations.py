from studies import run_smoke_study

from jaximpute.experiments import activity


def test_create_runs_trains_each_distinct_variation_once(tmp_path, training_calls):
    results = run_smoke_study(activity, tmp_path, "--parts ablations lambda labels")

    distinct_calls = {
        (call.model, call.loss_weights, call.unlabelled_count) for call in training_calls
    }
    # ST-Impute's 13 settings have 10 distinct variations, and BRITS has the 3 label settings.
    assert len(training_calls) == len(distinct_calls) == 13
    assert results.setting.nunique() == 13


def test_create_runs_applies_single_ablation_over_set(tmp_path, training_calls):
    options = (
        "--methods st-impute-published --parts without=diagonal-mask "
        "--set lam=-1 mask_diagonal=true"
    )

    results = run_smoke_study(activity, tmp_path, options)

    (call,) = training_calls
    assert call.method == "st-impute-published"
    assert (call.model.lam, call.model.sparse, call.model.mask_diagonal) == (-1.0, True, False)
    assert call.loss_weights == ()
    assert call.unlabelled_count == 0
    assert set(results.method) == {"st-impute-published"}
    assert set(results.setting) == {"without=diagonal-mask"}
