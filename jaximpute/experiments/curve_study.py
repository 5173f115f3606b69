"""The runs and the report that SAND's two studies share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaximpute import registry
from jaximpute.curves.classical import prior
from jaximpute.curves.data import CurveProblem
from jaximpute.curves.network import CurveNetwork, create_curve_design, fit_curve_networks
from jaximpute.custom_methods import is_custom_method
from jaximpute.datasets.curves import DENSITIES
from jaximpute.experiments.curve_benchmark import (
    SCORE_SCALE,
    CurveBenchmark,
    GridCurves,
    format_setting,
)
from jaximpute.experiments.reporting import index_by_setting, plot_means, print_table
from jaximpute.experiments.study import ResultRow, Run, StudyOptions
from jaximpute.models.base import miniature
from jaximpute.plotting.figures import plot_curves
from jaximpute.training.hyperparameters import Design
from jaximpute.training.task import TrainState

METHODS = (*registry.CURVE_NETWORKS, *registry.CURVE_CLASSICAL_METHODS)
# The SAND layer passes no gradient to the transformer, so a fit of "sand-paper" gives all three.
_PAPER_VARIANTS = ("sand-paper", "vt", "vtp")
# The name of each SAND method without its SAND layer.
_COARSE_NAMES = {"sand": "sand-coarse", "sand-paper": "vt"}
_PLOTTED_CURVE_COUNT = 6


def create_runs(options: StudyOptions, benchmark: CurveBenchmark) -> Iterator[Run]:
    """Create a run for each method in `options`. The variants of `sand-paper` share one run."""
    for method in options.methods:
        is_fitted_method = method in METHODS or is_custom_method(method)
        if is_fitted_method and method not in _PAPER_VARIANTS:
            yield _create_run(options, benchmark, method, [method])
    variants = [method for method in options.methods if method in _PAPER_VARIANTS]
    if variants:
        yield _create_run(options, benchmark, "sand-paper", variants)


def write_report(
    options: StudyOptions,
    results: pd.DataFrame,
    title: str,
    published_scores: Mapping[str, Mapping[str, Sequence[float]]],
) -> None:
    """Print a table for each metric and for the MSE's standard error, and save ``mse.png``.

    Args:
      options: The study's options.
      results: All rows of the study.
      title: The prefix of the titles.
      published_scores: The authors' scores by metric and method, at each density. Those of
        `sand-paper` are also shown beside `sand`.
    """
    settings = [format_setting(density) for density in DENSITIES]
    for metric, scores in published_scores.items():
        published = index_by_setting({"sand": scores["sand-paper"], **scores}, settings)
        table_title = options.format_title(f"{title}: {metric.upper()} x {SCORE_SCALE}")
        print_table(table_title, results[results.metric == metric], published, digits=1)
    table_title = options.format_title("Standard error of the MSE over test curves")
    print_table(table_title, results[results.metric == "mse_se"], digits=1)
    plot_means(options, "mse", f"{title}: MSE x {SCORE_SCALE}", results[results.metric == "mse"])


def _create_run(
    options: StudyOptions, benchmark: CurveBenchmark, method: str, variants: list[str]
) -> Run:
    """Create a run that fits `method` and scores its `variants`."""
    name = "-".join([benchmark.density, *variants])
    inputs = (benchmark.problem, benchmark.test)
    if method in registry.CURVE_CLASSICAL_METHODS:
        return Run(name, inputs, functools.partial(_score_classical_method, benchmark, method))
    compute_rows = functools.partial(_score_networks, options, benchmark, method, variants)
    design_factory = functools.partial(_create_design, options, method, benchmark.problem)
    return Run(name, inputs, compute_rows, design_factory, method)


def _create_design(options: StudyOptions, method: str, problem: CurveProblem) -> Design:
    """Create a network's design, and apply the preset and then ``--set``."""
    model, recipe = registry.load_method(method, registry.CURVE_NETWORKS)(problem, options.size)
    if options.is_smoke:
        model = miniature(model)
        recipe = dataclasses.replace(recipe, steps=4, batch_size=8, validation_points=100)
    return options.apply_hyperparameters(create_curve_design(model, recipe, problem))


def _score_classical_method(
    benchmark: CurveBenchmark, method: str, seeds: Sequence[int]
) -> Iterator[ResultRow]:
    """Fit and score a classical method for each seed."""
    fit_method = registry.load_method(method, registry.CURVE_CLASSICAL_METHODS)
    for seed in seeds:
        model = fit_method(benchmark.standardise_problem(seed))
        yield from benchmark.score_estimates(method, seed, benchmark.predict_curves(model))


def _score_networks(
    options: StudyOptions,
    benchmark: CurveBenchmark,
    method: str,
    variants: list[str],
    seeds: Sequence[int],
) -> Iterator[ResultRow]:
    """Train `method` for each seed, score its `variants`, and plot seed 0 of a SAND method."""
    problem = benchmark.standardise_problem()
    networks, snapshots = _train_networks(options, method, problem, seeds)
    for seed, network in zip(seeds, networks, strict=True):
        models = {method: network}
        if method in _COARSE_NAMES:
            models[_COARSE_NAMES[method]] = _remove_sand_layer(network)
            if seed == 0:
                _plot_test_curves(options, benchmark, method, models)
        if "vtp" in variants:
            models["vtp"] = models["vt"].fit_post_smoother(problem)
        for name, model in models.items():
            # "sand-coarse" is not a value of --methods, so it is always scored with "sand".
            if name in variants or name == "sand-coarse":
                yield from benchmark.score_estimates(name, seed, benchmark.predict_curves(model))
    if method == "sand-paper" and seeds[0] == 0 and snapshots:
        _plot_snapshots(options, benchmark, snapshots)


def _train_networks(
    options: StudyOptions, method: str, problem: CurveProblem, seeds: Sequence[int]
) -> tuple[list[CurveNetwork], dict[int, CurveNetwork]]:
    """Return a network for each seed, and up to six snapshots of the first, by training step."""
    design = _create_design(options, method, problem)
    gaussian_prior = None
    if design.recipe.starts_from_gaussian:
        gaussian_prior = prior.fit_gaussian_prior(problem.all_curves, problem.grid)
    snapshots = []

    def record_snapshot(step: int, states: list[TrainState]) -> None:
        snapshots.append((step, CurveNetwork(design.model, states[0].params)))

    networks = fit_curve_networks(
        design.model,
        design.recipe,
        problem,
        gaussian_prior,
        seeds=seeds,
        on_round=record_snapshot,
        **options.get_training_arguments(method),
    )
    # Rounds 1, 2, 3, 5, 7 and the last: the estimates change most at the start of training.
    return networks, dict(snapshots[:2] + snapshots[2:7:2] + snapshots[-1:])


def _remove_sand_layer(network: CurveNetwork) -> CurveNetwork:
    return network._replace(model=network.model.clone(smooth=False))


def _plot_test_curves(
    options: StudyOptions,
    benchmark: CurveBenchmark,
    method: str,
    models: Mapping[str, CurveNetwork],
) -> None:
    """Plot each model's estimates of the first test curves."""
    curve_indices = np.arange(_PLOTTED_CURVE_COUNT)
    estimates = {
        name: benchmark.predict_curves(model, _PLOTTED_CURVE_COUNT)
        for name, model in models.items()
    }
    titles = [f"test curve {index + 1}" for index in curve_indices]
    _plot_estimates(options, benchmark, method, curve_indices, estimates, titles)


def _plot_snapshots(
    options: StudyOptions, benchmark: CurveBenchmark, snapshots: Mapping[int, CurveNetwork]
) -> None:
    """Plot the first test curve at each snapshot of `sand-paper`, with and without its layer."""
    coarse_curves = []
    smooth_curves = []
    for network in snapshots.values():
        coarse_curves.append(benchmark.predict_curves(_remove_sand_layer(network), 1))
        smooth_curves.append(benchmark.predict_curves(network, 1))
    estimates = {"vt": np.concatenate(coarse_curves), "sand-paper": np.concatenate(smooth_curves)}
    curve_indices = np.zeros(len(snapshots), int)
    titles = [f"step {step:,}" for step in snapshots]
    _plot_estimates(options, benchmark, "training", curve_indices, estimates, titles)


def _plot_estimates(
    options: StudyOptions,
    benchmark: CurveBenchmark,
    file_prefix: str,
    curve_indices: Int[np.ndarray, "curves"],
    estimates: Mapping[str, GridCurves],
    titles: Sequence[str],
) -> None:
    """Save a chart for each of `curve_indices`, with its observations and its `estimates`."""
    lines = dict(estimates)
    if benchmark.true_curves is not None:
        lines = {"truth": benchmark.true_curves[curve_indices], **lines}
    observations = []
    test = benchmark.test
    for index in curve_indices:
        is_present = test.present[index]
        observations.append((test.times[index, is_present], test.values[index, is_present]))
    plot_curves(
        options.output_directory / f"{file_prefix}-{benchmark.density}.png",
        np.linspace(0, 1, benchmark.problem.grid),
        lines,
        observations,
        titles,
        options.format_title(f"With and without SAND, {benchmark.density} readings"),
    )
