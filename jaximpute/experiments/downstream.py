"""Table 2 and Figure 2 of the ST-Impute paper: predicting a label from imputed series."""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy.special import ndtri

from jaximpute.experiments.series_methods import SeriesImputer, apply_preset
from jaximpute.experiments.study import StudyOptions
from jaximpute.models import downstream
from jaximpute.models.base import Problem
from jaximpute.network import fit_networks
from jaximpute.panel import Panel

# Quantile levels are clipped this far from 0 and 1, so that normal scores are finite.
_MIN_TAIL_PROBABILITY = 0.002


def impute_panel(panel: Panel, imputer: SeriesImputer) -> Panel:
    """Return `panel` with its gaps filled. The imputer does not receive the labels."""
    return panel.with_values(imputer.fill(_drop_labels(panel)))


def predict_labels(
    options: StudyOptions, train: Panel, test: Panel, label_outputs: int, seed: int
) -> Float[np.ndarray, "subjects outputs"]:
    """Train the paper's label predictor, and apply it to `test`.

    Args:
      options: The study's options. Its hyperparameters do not apply to the predictor.
      train: Complete series with their labels.
      test: Complete series. Their labels are not read.
      label_outputs: 1 for regression, else the number of classes.
      seed: The training seed.

    Returns:
      The regression output or the class logits of each subject of `test`.
    """
    problem = Problem(train, label_outputs=label_outputs)
    model, recipe = apply_preset(options, *downstream.design(problem))
    (network,) = fit_networks(
        model, recipe, train, None, seeds=[seed], **options.get_training_arguments("predictor")
    )
    return network.label_outputs(_drop_labels(test))


def compute_normal_scores(
    values: Float[np.ndarray, "rows variables"],
    reference: Float[np.ndarray, "reference_rows variables"],
) -> Float[np.ndarray, "rows variables"]:
    """Map each value to the standard normal quantile of its midrank in `reference`.

    The transform is robust to the skew and the entry errors of laboratory values.

    Args:
      values: The values to transform.
      reference: A sample of the same variables. Its NaNs are ignored.

    Returns:
      The normal scores. They are 0 where a value is NaN or its variable has no reference values.
    """
    levels = np.full(values.shape, 0.5)
    for variable_index in range(values.shape[1]):
        reference_column = reference[:, variable_index]
        sorted_reference = np.sort(reference_column[~np.isnan(reference_column)])
        if len(sorted_reference) == 0:
            continue
        column = values[:, variable_index]
        left_ranks = np.searchsorted(sorted_reference, column, "left")
        right_ranks = np.searchsorted(sorted_reference, column, "right")
        column_levels = (left_ranks + right_ranks) / (2 * len(sorted_reference))
        levels[:, variable_index] = np.where(np.isnan(column), 0.5, column_levels)
    return ndtri(levels.clip(_MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))


def _drop_labels(panel: Panel) -> Panel:
    return dataclasses.replace(panel, labels=None)
