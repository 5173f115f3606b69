"""The ST-Impute paper's experiments on PhysioNet 2012: imputation, and mortality prediction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score

from jaximpute.datasets import physionet
from jaximpute.datasets.splits import Splits, split_subjects
from jaximpute.experiments import downstream, imputation
from jaximpute.experiments.command_line import main
from jaximpute.experiments.reporting import index_by_setting, print_table
from jaximpute.experiments.series_methods import SeriesImputer, create_method_runs
from jaximpute.experiments.study import ResultRow, Run, Study, StudyOptions
from jaximpute.panel import Panel

# Table 1 of the paper, at each of `imputation.MISSING_RATES`.
_PUBLISHED_RMSE = {
    "mean": (0.799, 0.863, 0.916, 0.936, 0.952),
    "last": (0.802, 0.855, 0.917, 0.947, 0.959),
    "kalman": (0.707, 0.759, 0.766, 0.827, 0.855),
    "gru-d": (0.710, 0.782, 0.808, 0.848, 0.863),
    "gp-vae": (0.677, 0.707, 0.787, 0.837, 0.879),
    "naomi": (0.632, 0.703, 0.783, 0.835, 0.865),
    "brits": (0.611, 0.672, 0.779, 0.809, 0.850),
    "transformer": (0.554, 0.609, 0.714, 0.729, 0.772),
    "st-impute": (0.547, 0.603, 0.702, 0.720, 0.764),
}
# Table 2 of the paper, for each of `_MORTALITY_METRICS`.
_PUBLISHED_MORTALITY = {
    "mean": (0.833, 0.460),
    "last": (0.827, 0.468),
    "gru-d": (0.829, 0.456),
    "gp-vae": (0.834, 0.482),
    "naomi": (0.835, 0.490),
    "brits": (0.835, 0.492),
    "transformer": (0.843, 0.498),
    "st-impute": (0.847, 0.506),
}
_MORTALITY_METRICS = {"auc_roc": roc_auc_score, "pr_auc": average_precision_score}
_CLASS_COUNT = 2
# The columns after these are descriptors, which are not imputed.
_IMPUTED_COLUMNS = slice(len(physionet.VARIABLES))


class MortalityData(NamedTuple):
    """Stays with their descriptors, standardised by the statistics of the training stays."""

    train: Panel
    validation: Panel
    set_a: Panel
    set_b: Panel


def load_splits(options: StudyOptions) -> Splits:
    """Load or simulate set a without its descriptors, and split its stays."""
    return _split_stays(_drop_descriptors(_load_stays(options, "a")))


def create_runs(options: StudyOptions) -> Iterator[Run]:
    """Create a run for each method, with its imputation errors and its mortality scores."""
    splits = load_splits(options)
    mortality_data = _load_mortality_data(options) if "mortality" in options.parts else None

    def evaluate_imputer(method: str, seed: int, imputer: SeriesImputer) -> Iterator[ResultRow]:
        if "imputation" in options.parts:
            yield from imputation.score_missing_rates(method, seed, imputer, splits.test)
        if mortality_data is not None:
            yield from _score_mortality(options, mortality_data, method, seed, imputer)

    inputs = (splits, mortality_data, options.parts)
    return create_method_runs(options, splits, inputs, evaluate_imputer)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the tables, and name the imputer with the best validation AUC-ROC."""
    imputation.write_report(options, results, "PhysioNet", _PUBLISHED_RMSE)
    rows = results[results.metric.isin(_MORTALITY_METRICS)]
    if rows.empty:
        return
    rows = rows.assign(setting=rows.setting.str.removeprefix("mortality=") + " " + rows.metric)
    published_settings = [f"set-b {metric}" for metric in _MORTALITY_METRICS]
    published = index_by_setting(_PUBLISHED_MORTALITY, published_settings)
    print_table(options.format_title("Mortality"), rows, published)

    validation_rows = rows[rows.setting == "validation auc_roc"]
    best_method = validation_rows.groupby("method").value.mean().idxmax()
    print(f"{best_method} has the best validation AUC-ROC, so its set-b scores are the result.")


def _load_stays(options: StudyOptions, subset: physionet.Subset) -> Panel:
    """Load `subset` with its descriptors, or simulate it without any."""
    if not options.simulated:
        return physionet.load(subset, options.data_dir, include_descriptors=True)
    stay_count = 150 if options.is_smoke else physionet.STAY_COUNT
    return physionet.simulate(stay_count, seed=0 if subset == "a" else 1)


def _load_mortality_data(options: StudyOptions) -> MortalityData:
    """Load both subsets with their descriptors, and split set a as for imputation."""
    set_a = _load_stays(options, "a")
    set_b = _load_stays(options, "b")
    splits = _split_stays(set_a)
    return MortalityData(
        splits.train, splits.validation, splits.standardise(set_a), splits.standardise(set_b)
    )


def _split_stays(stays: Panel) -> Splits:
    return split_subjects(stays, test=0.1, validation=0.2, label_outputs=_CLASS_COUNT)


def _drop_descriptors(stays: Panel) -> Panel:
    return stays.with_values(stays.values[:, _IMPUTED_COLUMNS])


def _score_mortality(
    options: StudyOptions, data: MortalityData, method: str, seed: int, imputer: SeriesImputer
) -> Iterator[ResultRow]:
    """Train and score two predictors: from the training to the validation stays, and set a to b."""

    def compute_features(stays: Panel) -> Panel:
        imputed = downstream.impute_panel(_drop_descriptors(stays), imputer)
        values = stays.values.copy()
        values[:, _IMPUTED_COLUMNS] = imputed.values
        return stays.with_values(downstream.compute_normal_scores(values, data.train.values))

    panels_by_setting = {
        "mortality=validation": (data.train, data.validation),
        "mortality=set-b": (data.set_a, data.set_b),
    }
    for setting, (train, test) in panels_by_setting.items():
        logits = downstream.predict_labels(
            options, compute_features(train), compute_features(test), _CLASS_COUNT, seed
        )
        log_odds = logits[:, 1] - logits[:, 0]
        for metric, compute_score in _MORTALITY_METRICS.items():
            yield ResultRow(method, setting, seed, metric, compute_score(test.labels, log_odds))


STUDY = Study(
    name="physionet",
    methods=imputation.METHODS,
    parts=("imputation", "mortality"),
    create_runs=create_runs,
    write_report=write_report,
    quick_methods=imputation.QUICK_METHODS,
)

if __name__ == "__main__":
    main(STUDY)
