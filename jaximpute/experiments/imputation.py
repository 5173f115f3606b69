"""Table 1 of the ST-Impute paper, for any data set: the test error at each missing rate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute import masks, metrics, registry
from jaximpute.datasets.splits import Splits
from jaximpute.experiments.reporting import index_by_setting, print_table
from jaximpute.experiments.series_methods import SeriesImputer, create_method_runs
from jaximpute.experiments.study import ResultRow, Run, StudyOptions
from jaximpute.network import Network
from jaximpute.panel import Panel
from jaximpute.plotting.figures import plot_lines

MISSING_RATES = (0.1, 0.3, 0.5, 0.7, 0.9)
MISSING_RATE_LABEL = "fraction of test readings hidden"
METHODS = (*registry.NETWORKS, "gaussian", "kalman", "linear", "last", "mean")
QUICK_METHODS = ("st-impute", "transformer", "linear", "last", "mean")

_RATE_BY_SETTING = {f"rate={rate}": rate for rate in MISSING_RATES}


def draw_test_mask(test: Panel, missing_rate: float) -> Bool[np.ndarray, "rows variables"]:
    """Draw the test cells to hide. They are the same for every method and training seed."""
    rng = np.random.default_rng(round(100 * missing_rate))
    return masks.hide_points(rng, test.observed, missing_rate)


def score_masks(
    method: str,
    seed: int,
    imputer: SeriesImputer,
    test: Panel,
    mask_by_setting: Mapping[str, Bool[np.ndarray, "rows variables"]],
) -> Iterator[ResultRow]:
    """Hide each mask's cells of `test`, and yield the imputer's RMSE and MAE on them."""
    for setting, mask in mask_by_setting.items():
        imputed = imputer.fill(test.hide(mask))
        yield ResultRow(method, setting, seed, "rmse", metrics.rmse(test.values, imputed, mask))
        yield ResultRow(method, setting, seed, "mae", metrics.mae(test.values, imputed, mask))


def score_missing_rates(
    method: str, seed: int, imputer: SeriesImputer, test: Panel
) -> Iterator[ResultRow]:
    """Yield the imputer's RMSE and MAE on `test` at each of `MISSING_RATES`."""
    mask_by_setting = {
        setting: draw_test_mask(test, rate) for setting, rate in _RATE_BY_SETTING.items()
    }
    return score_masks(method, seed, imputer, test, mask_by_setting)


def create_runs(options: StudyOptions, splits: Splits) -> Iterator[Run]:
    """Create a run for each method, with its errors and, for a classifier, its accuracy."""

    def evaluate_imputer(method: str, seed: int, imputer: SeriesImputer) -> Iterator[ResultRow]:
        yield from score_missing_rates(method, seed, imputer, splits.test)
        if isinstance(imputer, Network) and imputer.model.label_outputs > 1:
            predicted_classes = imputer.label_outputs(splits.test).argmax(1)
            accuracy = (predicted_classes == splits.test.labels).mean()
            yield ResultRow(method, "labels", seed, "accuracy", accuracy)

    return create_method_runs(options, splits, splits, evaluate_imputer)


def write_report(
    options: StudyOptions,
    results: pd.DataFrame,
    dataset_name: str,
    published_rmse: Mapping[str, Sequence[float]],
) -> None:
    """Print the errors and the accuracy, and save ``rmse.png``.

    Args:
      options: The study's options.
      results: All rows of the study. If none is for a missing rate, nothing is reported.
      dataset_name: The name of the data set in titles.
      published_rmse: The paper's RMSE for each method, at each of `MISSING_RATES`.
    """
    rows = results[results.setting.isin(list(_RATE_BY_SETTING))]
    if rows.empty:
        return
    rmse_rows = rows[rows.metric == "rmse"]
    published = index_by_setting(published_rmse, list(_RATE_BY_SETTING))
    print_table(options.format_title(f"{dataset_name}: test RMSE"), rmse_rows, published)
    print_table(options.format_title(f"{dataset_name}: test MAE"), rows[rows.metric == "mae"])
    print_table(options.format_title("Test accuracy"), results[results.metric == "accuracy"])

    means = rmse_rows.pivot_table("value", "setting", "method", sort=False)
    lines = {method: (MISSING_RATES, means[method]) for method in means}
    path = options.output_directory / "rmse.png"
    plot_lines(path, lines, options.format_title(dataset_name), MISSING_RATE_LABEL, "RMSE")
