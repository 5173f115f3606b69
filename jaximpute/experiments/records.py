"""CellNet on the public benchmark protocols, beside the best published scores.

- `cellnet` may use the calendar, and context beyond a window within the same split.
- `cellnet-strict` uses only the protocol's windows, so it is comparable with published scores.
- `long-strict` trains a wider CellNet for longer, in an ensemble with the Gaussian model.

Every other method, built-in or custom, is scored by its MAE alone, and has a strict variant too.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import pandas as pd

from jaximpute import registry
from jaximpute.custom_methods import is_custom_method
from jaximpute.datasets.protocols import PROTOCOL_LOADERS, BenchmarkProtocol
from jaximpute.experiments import protocol_scores, series_methods
from jaximpute.experiments.command_line import main
from jaximpute.experiments.reporting import plot_means, print_table
from jaximpute.experiments.study import ResultRow, Run, Study, StudyOptions
from jaximpute.models.base import SeriesModel
from jaximpute.models.cellnet import CellNet
from jaximpute.network import Network
from jaximpute.training.series import SeriesRecipe

# PhysioNet and ETTh1 are HELIX's, from its paper. AQI-36 is CoFILL's, as others report it.
_BEST_PUBLISHED_MAE = {"physionet": 0.215, "etth1": 0.128, "aqi36": 8.70}
_PUBLISHED_MAE = {
    "cellnet-strict": _BEST_PUBLISHED_MAE,
    "long-strict": _BEST_PUBLISHED_MAE,
    "linear-strict": {"physionet": 0.366, "etth1": 0.197},
}
_STRICT_SUFFIX = "-strict"
_QUICK_METHODS = ("cellnet", "cellnet-strict", "linear", "linear-strict")
# The number of cells that `long` processes in training, which takes under ten minutes on two cores.
_LONG_TRAINING_CELLS = 65_000_000


def create_runs(options: StudyOptions) -> Iterator[Run]:
    """Create the runs of every method on each protocol."""
    for protocol_name in options.parts:
        protocol = PROTOCOL_LOADERS[protocol_name](options.data_dir, options.simulated)
        for variants in _group_equivalent_methods(options.methods, protocol):
            yield _create_run(options, protocol_name, protocol, variants)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the MAE, the CRPS and the coverage, and save ``mae.png``."""
    mae_rows = results[results.metric == "mae"]
    print_table(options.format_title("Test MAE"), mae_rows, _PUBLISHED_MAE)
    rows = results[results.metric.str.match("coverage|crps")]
    rows = rows.assign(method=rows.method + " " + rows.metric)
    print_table(options.format_title("CRPS, and coverage of 90% intervals"), rows)
    plot_means(options, "mae", "Test MAE", mae_rows)


def train_networks(
    options: StudyOptions, protocol: BenchmarkProtocol, method: str, seeds: Sequence[int]
) -> list[Network]:
    """Train `method` for each seed, selecting parameters on the protocol's validation cells."""
    transform = None
    if method == "long":
        transform = functools.partial(_create_long_design, protocol)
    return series_methods.train_networks(
        options,
        protocol.splits,
        _get_fitted_method(method),
        seeds,
        transform,
        protocol.validation_mask,
    )


def _group_equivalent_methods(
    methods: Sequence[str], protocol: BenchmarkProtocol
) -> list[list[str]]:
    """Group a method with its strict variant if every subject of `protocol` is one window."""
    if protocol.window is not None:
        return [[method] for method in methods]
    groups: dict[str, list[str]] = {}
    for method in methods:
        groups.setdefault(method.removesuffix(_STRICT_SUFFIX), []).append(method)
    return list(groups.values())


def _get_fitted_method(method: str) -> str:
    """Return the name in the registry of the method that `method` fits."""
    return "cellnet" if method == "long" else method


def _create_run(
    options: StudyOptions, protocol_name: str, protocol: BenchmarkProtocol, variants: list[str]
) -> Run:
    """Create a run that fits one method, and reports its scores under each name in `variants`."""
    method = variants[0].removesuffix(_STRICT_SUFFIX)
    if variants[0].endswith(_STRICT_SUFFIX):
        protocol = protocol.restrict_to_windows()

    def compute_rows(seeds: Sequence[int]) -> Iterator[ResultRow]:
        scores_by_seed = _score_method(options, protocol, method, seeds)
        for seed, scores in zip(seeds, scores_by_seed, strict=True):
            for variant in variants:
                for metric, value in scores.items():
                    yield ResultRow(variant, protocol_name, seed, metric, value)

    fitted_method = _get_fitted_method(method)
    design_factory = None
    if registry.is_series_network(fitted_method):
        design_factory = functools.partial(
            series_methods.create_design, options, protocol.splits, fitted_method
        )
    run_name = "-".join([protocol_name, *variants])
    return Run(run_name, protocol, compute_rows, design_factory, fitted_method)


def _score_method(
    options: StudyOptions, protocol: BenchmarkProtocol, method: str, seeds: Sequence[int]
) -> list[dict[str, float]]:
    """Fit `method`, and return its scores by metric for each seed."""
    if method in registry.CLASSICAL_METHODS:
        imputer = series_methods.fit_classical_method(method, protocol.splits.train)
        return [{"mae": protocol_scores.compute_classical_mae(imputer, protocol)}] * len(seeds)

    scores_by_seed = []
    for network in train_networks(options, protocol, method, seeds):
        if is_custom_method(method):
            scores = {"mae": protocol_scores.compute_network_mae(network, protocol)}
        elif method == "long":
            scores = {"mae": protocol_scores.compute_ensemble_mae(network, protocol)}
        else:
            scores = protocol_scores.score_network(network, protocol)
        scores_by_seed.append(scores)
    return scores_by_seed


def _create_long_design(
    protocol: BenchmarkProtocol, model: SeriesModel, recipe: SeriesRecipe
) -> tuple[SeriesModel, SeriesRecipe]:
    """Widen CellNet by half, and train it for longer on the protocol's full window.

    The missing rate of the training masks is at most four times that of the validation mask.
    """
    assert isinstance(model, CellNet)
    model = model.clone(width=model.width * 3 // 2, hidden_width=model.hidden_width * 3 // 2)

    validation = protocol.splits.validation
    validation_rate = float(protocol.validation_mask.sum() / validation.observed.sum())
    min_rate, max_rate = recipe.gaps.rates
    max_rate = min(max_rate, round(4 * validation_rate, 1))
    gaps = dataclasses.replace(recipe.gaps, rates=(min_rate, max_rate), skew=1.5)

    window = protocol.window or recipe.window
    cells_per_step = recipe.batch_size * window * validation.variable_count
    long_steps = 50 * (_LONG_TRAINING_CELLS // (50 * cells_per_step))
    steps = max(recipe.steps, long_steps)
    return model, dataclasses.replace(recipe, window=window, steps=steps, gaps=gaps)


STUDY = Study(
    name="records",
    methods=(*_QUICK_METHODS, "gaussian", "gaussian-strict", "long-strict"),
    parts=tuple(PROTOCOL_LOADERS),
    create_runs=create_runs,
    write_report=write_report,
    quick_methods=_QUICK_METHODS,
    method_suffix=_STRICT_SUFFIX,
)

if __name__ == "__main__":
    main(STUDY)
