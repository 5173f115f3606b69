"""Table 3 and Figures 3 and 4 of the ST-Impute paper: one factor varied at a time.

Each variation is scored at a missing rate of 50%. The `quick` preset trains it for half of the
recipe's steps.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaximpute import masks
from jaximpute.datasets.splits import Splits
from jaximpute.experiments import imputation, series_methods
from jaximpute.experiments.reporting import print_table
from jaximpute.experiments.study import Preset, ResultRow, Run, StudyOptions
from jaximpute.models.base import SeriesModel
from jaximpute.panel import Panel
from jaximpute.plotting.figures import plot_lines
from jaximpute.training.series import SeriesRecipe

# Table 3 of the paper, by the component that is removed.
_PUBLISHED_RMSE = {
    "none": 0.681,
    "reconstruction": 0.684,
    "labels": 0.767,
    "diagonal-mask": 0.698,
    "sparsegen": 0.689,
}
_MISSING_RATE = 0.5
# These methods are varied only if --methods lists them by name.
_OPTIONAL_METHODS = ("st-impute-published", "transformer")


class Variation(NamedTuple):
    """A change to a method's training. It is hashable, so that equal variations train once.

    Attributes:
      hyperparameters: Pairs of a hyperparameter's name and its value.
      labelled_fraction: The fraction of the training subjects that keep their label.
    """

    hyperparameters: tuple[tuple[str, float | bool], ...] = ()
    labelled_fraction: float = 1.0

    def drop_ineffective_changes(self, model: SeriesModel) -> Variation:
        """Remove the hyperparameters that have no effect on `model`."""
        effective_changes = []
        for name, value in self.hyperparameters:
            is_unchanged = getattr(model, name, None) == value
            # Softmax attention does not use `lam`.
            is_unused = name == "lam" and not getattr(model, "sparse", False)
            if not is_unchanged and not is_unused:
                effective_changes.append((name, value))
        return self._replace(hyperparameters=tuple(effective_changes))


_VARIATIONS_BY_PART = {
    "ablations": {
        "without=none": Variation(),
        "without=reconstruction": Variation((("reconstruction_weight", 0.0),)),
        "without=labels": Variation(labelled_fraction=0.0),
        "without=diagonal-mask": Variation((("mask_diagonal", False),)),
        "without=sparsegen": Variation((("sparse", False),)),
    },
    "lambda": {f"lambda={lam}": Variation((("lam", lam),)) for lam in (-8, -4, -1, 0, 0.5)},
    "labels": {
        f"labelled={fraction}": Variation(labelled_fraction=fraction)
        for fraction in (0.0, 0.5, 1.0)
    },
    "patterns": {"patterns": Variation()},
}
_VARIATION_BY_SETTING = {
    setting: variation
    for variations in _VARIATIONS_BY_PART.values()
    for setting, variation in variations.items()
}
PARTS = tuple(_VARIATIONS_BY_PART)
SUBPARTS = tuple(setting for setting in _VARIATION_BY_SETTING if setting not in PARTS)


def create_runs(options: StudyOptions, splits: Splits) -> Iterator[Run]:
    """Create a run for each method and distinct variation. Settings may share a run."""
    transform = functools.partial(_reduce_steps, options)
    for method, settings in _select_settings_by_method(options).items():
        design_factory = functools.partial(
            series_methods.create_design, options, splits, method, transform
        )
        model = design_factory().model
        settings_by_variation: dict[Variation, list[str]] = {}
        for setting in settings:
            variation = _VARIATION_BY_SETTING[setting].drop_ineffective_changes(model)
            settings_by_variation.setdefault(variation, []).append(setting)

        for variation, run_settings in settings_by_variation.items():
            compute_rows = functools.partial(
                _score_variation, options, splits, method, variation, run_settings
            )
            run_name = f"{method}-{run_settings[0]}"
            yield Run(run_name, (splits, run_settings), compute_rows, design_factory)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the ablations, and print and plot the RMSE against each numeric factor."""
    rows = results[(results.metric == "rmse") & results.setting.str.contains("=")]
    if rows.empty:
        return
    # A setting is "FACTOR=LEVEL". Each table has one factor, with a column for each level.
    setting_parts = rows.setting.str.partition("=")
    factors = setting_parts[0]
    rows = rows.assign(setting=setting_parts[2])

    published = dict.fromkeys(["st-impute", "st-impute-published"], _PUBLISHED_RMSE)
    title = options.format_title("RMSE at 50% hidden, without each component")
    print_table(title, rows[factors == "without"], published)

    _report_sweep(options, "lambda", "lambda", rows[factors == "lambda"])
    labels_axis = "fraction of training samples with a label"
    _report_sweep(options, "labels", labels_axis, rows[factors == "labelled"])
    rows_by_pattern = rows.assign(method=rows.method + " " + factors)
    pattern_rows = rows_by_pattern[factors.str.contains("points|blocks")]
    _report_sweep(options, "patterns", imputation.MISSING_RATE_LABEL, pattern_rows)


def _select_settings_by_method(options: StudyOptions) -> dict[str, list[str]]:
    """Return the settings to run for each method that has any."""
    settings: list[str] = []
    for part in options.parts:
        if part in _VARIATIONS_BY_PART:
            settings.extend(_VARIATIONS_BY_PART[part])
        elif part in SUBPARTS:
            settings.append(part)
    settings = list(dict.fromkeys(settings))
    if not settings:
        return {}

    settings_by_method = {}
    if "st-impute" in options.methods:
        settings_by_method["st-impute"] = settings
    for method in _OPTIONAL_METHODS:
        if method in options.named_methods:
            settings_by_method[method] = settings
    if "st-impute" in options.methods and "labels" in options.parts:
        # BRITS is the baseline for the effect of labels.
        settings_by_method["brits"] = list(_VARIATIONS_BY_PART["labels"])
    return settings_by_method


def _reduce_steps(
    options: StudyOptions, model: SeriesModel, recipe: SeriesRecipe
) -> tuple[SeriesModel, SeriesRecipe]:
    """Halve the recipe's steps if the preset is ``quick``."""
    if options.preset is Preset.QUICK:
        return model, dataclasses.replace(recipe, steps=recipe.steps // 2)
    return model, recipe


def _score_variation(
    options: StudyOptions,
    splits: Splits,
    method: str,
    variation: Variation,
    settings: list[str],
    seeds: Sequence[int],
) -> Iterator[ResultRow]:
    """Train `method` with `variation` for each seed, and yield its errors for each setting."""
    splits = splits._replace(train=_subsample_labels(splits.train, variation.labelled_fraction))
    # The variation overrides --set, which could otherwise undo it.
    hyperparameters = {**options.hyperparameters, **dict(variation.hyperparameters)}
    options = dataclasses.replace(options, hyperparameters=hyperparameters)
    transform = functools.partial(_reduce_steps, options)
    networks = series_methods.train_networks(options, splits, method, seeds, transform)

    test_mask = imputation.draw_test_mask(splits.test, _MISSING_RATE)
    mask_by_setting = {setting: test_mask for setting in settings if setting != "patterns"}
    if "patterns" in settings:
        mask_by_setting |= _draw_pattern_masks(splits.test)
    for seed, network in zip(seeds, networks, strict=True):
        yield from imputation.score_masks(method, seed, network, splits.test, mask_by_setting)


def _subsample_labels(panel: Panel, fraction: float) -> Panel:
    """Keep each label with the probability `fraction`, and set the others to NaN."""
    labels = np.asarray(panel.labels)
    is_labelled = np.random.default_rng(0).random(len(labels)) < fraction
    return dataclasses.replace(panel, labels=np.where(is_labelled, labels, np.nan))


def _draw_pattern_masks(test: Panel) -> dict[str, Bool[np.ndarray, "rows variables"]]:
    """Draw masks of points, fixed blocks and variable blocks at each missing rate.

    A fixed block is 10% of a window long, and a variable block from 5% to 15%.
    """
    observed = test.observed.reshape(len(test.lengths), -1, test.variable_count)
    block_length = observed.shape[1] // 10
    length_range = (block_length // 2, 3 * block_length // 2)
    rng = np.random.default_rng(0)
    window_masks = {}
    for rate in imputation.MISSING_RATES:
        window_masks[f"points={rate}"] = masks.hide_points(rng, observed, rate)
        window_masks[f"fixed-blocks={rate}"] = masks.hide_blocks(rng, observed, rate, block_length)
        window_masks[f"variable-blocks={rate}"] = masks.hide_blocks(
            rng, observed, rate, length_range
        )
    return {setting: mask.reshape(test.values.shape) for setting, mask in window_masks.items()}


def _report_sweep(options: StudyOptions, file_stem: str, x_label: str, rows: pd.DataFrame) -> None:
    """Print and plot each method's RMSE against a numeric setting, if there are any `rows`."""
    if rows.empty:
        return
    rows = rows.sort_values("setting", key=lambda levels: levels.astype(float), kind="stable")
    print_table(options.format_title(f"RMSE by {x_label}"), rows)
    means = rows.pivot_table("value", "setting", "method", sort=False)
    lines = {method: (means.index.astype(float), means[method]) for method in means}
    path = options.output_directory / f"{file_stem}.png"
    plot_lines(path, lines, options.format_title("Activity"), x_label, "RMSE")
