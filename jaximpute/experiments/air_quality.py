"""The ST-Impute paper's imputation and regression on Beijing's PM2.5, which it calls KDD Cup.

The paper names no regression target. The target here is the mean over all stations of the 24 hours
after a 36-hour window, half of whose observed cells are hidden. Its RMSE is in micrograms per cubic
metre.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaximpute import masks, metrics
from jaximpute.datasets import hourly
from jaximpute.datasets.splits import Splits, cut_windows
from jaximpute.experiments import downstream, imputation
from jaximpute.experiments.command_line import main
from jaximpute.experiments.reporting import plot_means, print_table
from jaximpute.experiments.series_methods import SeriesImputer, create_method_runs
from jaximpute.experiments.study import ResultRow, Run, Study, StudyOptions
from jaximpute.models.base import SeriesModel
from jaximpute.panel import Panel
from jaximpute.training.series import SeriesRecipe

# Table 1 of the paper, at each of `imputation.MISSING_RATES`.
_PUBLISHED_RMSE = {
    "mean": (0.763, 0.806, 0.866, 0.898, 0.919),
    "last": (0.789, 0.804, 0.888, 0.921, 0.949),
    "kalman": (0.609, 0.651, 0.747, 0.793, 0.833),
    "gru-d": (0.701, 0.761, 0.801, 0.821, 0.842),
    "gp-vae": (0.522, 0.562, 0.602, 0.709, 0.771),
    "naomi": (0.522, 0.558, 0.602, 0.701, 0.762),
    "brits": (0.531, 0.561, 0.581, 0.641, 0.720),
    "transformer": (0.432, 0.457, 0.484, 0.596, 0.654),
    "st-impute": (0.430, 0.453, 0.479, 0.589, 0.653),
}
_WINDOW_HOURS = 36
_HORIZON_HOURS = 24
_STRIDE_HOURS = 4


def load_splits(options: StudyOptions) -> Splits:
    """Load or simulate the stations, and split them by month, without calendar periods."""
    if not options.simulated:
        frame, _ = hourly.load_pm25(options.data_dir)
    elif options.is_smoke:
        frame, _ = hourly.simulate_pm25(station_count=3)
    else:
        frame, _ = hourly.simulate_pm25()
    train, validation, test = (
        dataclasses.replace(panel, periods=()) for panel in hourly.split_pm25(frame)
    )
    return Splits.of(train, validation, test)


def create_runs(options: StudyOptions) -> Iterator[Run]:
    """Create a run for each method, with its imputation errors and its regression error."""
    splits = load_splits(options)
    test_windows = cut_windows(splits.test, _WINDOW_HOURS, keep_rest=True)
    regression_train = _create_regression_windows(splits, splits.train)
    regression_test = _create_regression_windows(splits, splits.test)

    def evaluate_imputer(method: str, seed: int, imputer: SeriesImputer) -> Iterator[ResultRow]:
        if "imputation" in options.parts:
            yield from imputation.score_missing_rates(method, seed, imputer, test_windows)
        if "regression" in options.parts:
            rmse = _compute_regression_rmse(
                options, regression_train, regression_test, imputer, seed
            )
            yield ResultRow(method, "regression", seed, "rmse", rmse)

    inputs = (splits, options.parts)
    return create_method_runs(options, splits, inputs, evaluate_imputer, _limit_window)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the tables and save the figures."""
    imputation.write_report(options, results, "PM2.5", _PUBLISHED_RMSE)
    rows = results[results.setting == "regression"]
    if not rows.empty:
        print_table(options.format_title("Next day's PM2.5: RMSE"), rows, digits=1)
        plot_means(options, "regression", "Next day's PM2.5 from filled windows: RMSE", rows)


def _limit_window(model: SeriesModel, recipe: SeriesRecipe) -> tuple[SeriesModel, SeriesRecipe]:
    """Limit the recipe's window to the length of a test window."""
    return model, dataclasses.replace(recipe, window=min(recipe.window, _WINDOW_HOURS))


def _create_regression_windows(splits: Splits, panel: Panel) -> Panel:
    """Cut `panel` into windows with half of their cells hidden, labelled by the horizon's mean.

    A window and its horizon lie in one subject, so neither crosses into another split.
    """
    starts_by_subject = []
    for subject_start, subject_end in itertools.pairwise(panel.offsets):
        last_start = subject_end - _WINDOW_HOURS - _HORIZON_HOURS
        starts_by_subject.append(np.arange(subject_start, last_start + 1, _STRIDE_HOURS))
    start_indices = np.concatenate(starts_by_subject)

    unscaled_values = panel.values * splits.deviation + splits.mean
    horizon_indices = start_indices[:, None] + _WINDOW_HOURS + np.arange(_HORIZON_HOURS)
    horizon_values = unscaled_values[horizon_indices]
    has_target = ~np.isnan(horizon_values).all((1, 2))
    start_indices = start_indices[has_target]
    targets = np.nanmean(horizon_values[has_target], (1, 2))

    masked = panel.hide(masks.hide_points(np.random.default_rng(0), panel.observed, 0.5))
    windows = masked.spans(start_indices, np.full(len(start_indices), _WINDOW_HOURS))
    return dataclasses.replace(windows, labels=targets)


def _compute_regression_rmse(
    options: StudyOptions, train: Panel, test: Panel, imputer: SeriesImputer, seed: int
) -> float:
    """Train the label predictor on imputed windows, and return its test RMSE in original units."""
    targets = np.asarray(train.labels)
    mean = targets.mean()
    deviation = targets.std()
    train = dataclasses.replace(train, labels=(targets - mean) / deviation)
    outputs = downstream.predict_labels(
        options,
        downstream.impute_panel(train, imputer),
        downstream.impute_panel(test, imputer),
        label_outputs=1,
        seed=seed,
    )
    return metrics.rmse(np.asarray(test.labels), mean + deviation * outputs[:, 0])


STUDY = Study(
    name="air_quality",
    methods=imputation.METHODS,
    parts=("imputation", "regression"),
    create_runs=create_runs,
    write_report=write_report,
    quick_methods=imputation.QUICK_METHODS,
)

if __name__ == "__main__":
    main(STUDY)
