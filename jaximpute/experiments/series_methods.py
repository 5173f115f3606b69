"""Designs and fits the series methods of a study."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float

from jaximpute import masks, registry
from jaximpute.datasets.splits import Splits
from jaximpute.experiments.study import ResultRow, Run, StudyOptions
from jaximpute.models.base import Problem, SeriesModel, miniature
from jaximpute.network import Network, build_series_design, fit_networks
from jaximpute.panel import Panel
from jaximpute.training.hyperparameters import Design
from jaximpute.training.series import SeriesRecipe
from jaximpute.training.task import PyTree

_VALIDATION_MISSING_RATE = 0.3


class SeriesImputer(Protocol):
    """A fitted series method: a network or a classical method."""

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        """Return the panel's values with every gap imputed."""


# A study's modification of a method's model and recipe.
DesignTransform = Callable[[SeriesModel, SeriesRecipe], tuple[SeriesModel, SeriesRecipe]]
# Maps a method's name, a seed and the fitted method to its results.
EvaluateFunction = Callable[[str, int, SeriesImputer], Iterable[ResultRow]]


def create_design(
    options: StudyOptions, splits: Splits, method: str, transform: DesignTransform | None = None
) -> Design:
    """Create a network's design, and apply `transform`, the preset and ``--set`` in that order."""
    problem = Problem(splits.train, options.size, splits.label_outputs)
    model, recipe = registry.load_method(method, registry.NETWORKS)(problem)
    if transform:
        model, recipe = transform(model, recipe)
    model, recipe = apply_preset(options, model, recipe)
    return options.apply_hyperparameters(build_series_design(model, recipe, splits.train))


def apply_preset(
    options: StudyOptions, model: SeriesModel, recipe: SeriesRecipe
) -> tuple[SeriesModel, SeriesRecipe]:
    """Shrink the model and its recipe if the preset is ``smoke``."""
    if options.is_smoke:
        return miniature(model), dataclasses.replace(recipe, steps=2, batch_size=8)
    return model, recipe


def train_networks(
    options: StudyOptions,
    splits: Splits,
    method: str,
    seeds: Sequence[int],
    transform: DesignTransform | None = None,
    validation_mask: Bool[np.ndarray, "rows variables"] | None = None,
) -> list[Network]:
    """Train one network for each seed.

    Args:
      options: The preset and the hyperparameters.
      splits: The data. The test split is not read.
      method: The name of a built-in network, or the import path of a custom method.
      seeds: The training seeds.
      transform: The study's modification of the design.
      validation_mask: The validation cells to hide and score. The default is a random 30%.

    Returns:
      The networks, each with the parameters that had the best validation score.
    """
    design = create_design(options, splits, method, transform)
    if validation_mask is None:
        rng = np.random.default_rng(0)
        observed = splits.validation.observed
        validation_mask = masks.hide_points(rng, observed, _VALIDATION_MISSING_RATE)
    return fit_networks(
        design.model,
        design.recipe,
        splits.train,
        (splits.validation, validation_mask),
        seeds=seeds,
        **options.get_training_arguments(method),
    )


def fit_classical_method(method: str, panel: Panel) -> SeriesImputer:
    """Fit the classical method named `method` to `panel`."""
    return registry.load_method(method, registry.CLASSICAL_METHODS)(panel)


def create_method_runs(
    options: StudyOptions,
    splits: Splits,
    inputs: PyTree,
    evaluate: EvaluateFunction,
    transform: DesignTransform | None = None,
) -> Iterator[Run]:
    """Create a run for each method in `options`, which fits the method and evaluates it.

    Args:
      options: The study's options.
      splits: The data to fit.
      inputs: All data that the runs read, for their cache key.
      evaluate: Computes the results of a fitted method for one seed.
      transform: The study's modification of each network's design.
    """

    def compute_rows(method: str, seeds: Sequence[int]) -> Iterator[ResultRow]:
        imputers: Sequence[SeriesImputer]
        if registry.is_series_network(method):
            imputers = train_networks(options, splits, method, seeds, transform)
        else:
            # A classical method takes no seed, so all seeds share one fit.
            imputers = [fit_classical_method(method, splits.train)] * len(seeds)
        for seed, imputer in zip(seeds, imputers, strict=True):
            yield from evaluate(method, seed, imputer)

    for method in options.methods:
        design_factory = None
        if registry.is_series_network(method):
            design_factory = functools.partial(create_design, options, splits, method, transform)
        yield Run(method, inputs, functools.partial(compute_rows, method), design_factory, method)
