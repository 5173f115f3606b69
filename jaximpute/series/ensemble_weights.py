"""Bayesian estimation of the ensemble's weights, for each variable and gap kind.

Each mixture on a grid over the simplex is scored by the Laplace likelihood of its held-out errors,
and the weights are the posterior mean. The prior is hierarchical: the pooled weights of all
variables are shrunk towards a given mixture, and each variable's weights towards the pooled ones.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import softmax

from jaximpute.gap_statistics import GapKind, Gaps

# The weights on the grid are multiples of 1 / _GRID_RESOLUTION.
_GRID_RESOLUTION = 10
# The prior standard deviation of a pooled weight, and of one variable's weight.
_POOLED_PRIOR_STD = 0.25
_VARIABLE_PRIOR_STD = 0.12
# The log-prior penalty for each method of a mixture that has no prior weight. Without it, every
# method would get a small weight.
_SPARSITY_PENALTY = 1.0
# The weight of a variable's other gap kinds in the likelihood of one kind.
_OTHER_KIND_WEIGHT = 0.6
# Added to the relative errors in the pooled likelihood, so that a variable with exact fills cannot
# dominate it.
_POOLED_ERROR_OFFSET = 0.2
# Errors below this fraction of the prior mixture's error at its worst gap kind are negligible.
_NEGLIGIBLE_ERROR_FRACTION = 0.02
# A method whose error in a variable exceeds this multiple of the prior mixture's is excluded there.
_MAX_RELATIVE_ERROR = 2
_EXCLUSION_PENALTY = 1e6
# Smaller weights are set to 0, which saves running the method.
_MIN_WEIGHT = 0.04


def fit_weights(
    fills: Float[np.ndarray, "methods cells"],
    truth: Float[np.ndarray, "cells"],
    gaps: Gaps,
    limits: Float[np.ndarray, "2 variables"],
    prior: Float[np.ndarray, "methods"],
) -> Float[np.ndarray, "variables kinds methods"]:
    """Fit the weight of each method to its held-out errors.

    Args:
      fills: Each method's estimates of the held-out cells.
      truth: The observed values of those cells.
      gaps: Their variables and gap kinds.
      limits: Each mixture is clipped to these before its errors are measured.
      prior: The weights that the result is shrunk towards.

    Returns:
      Weights that sum to 1 over the methods.
    """
    mixtures = _enumerate_mixtures(len(prior))
    prior_and_mixtures = np.vstack([prior, mixtures])
    errors, sample_sizes = _compute_mean_errors(prior_and_mixtures, fills, truth, gaps, limits)
    prior_errors = errors[..., :1]
    negligible_errors = _NEGLIGIBLE_ERROR_FRACTION * prior_errors.max(axis=1, keepdims=True) + 1e-9
    relative_errors = (errors[..., 1:] + negligible_errors) / (prior_errors + negligible_errors)

    has_no_prior_weight = prior == 0
    penalties = _SPARSITY_PENALTY * np.count_nonzero(mixtures[:, has_no_prior_weight], axis=1)
    pooled_losses = (sample_sizes * np.log(relative_errors + _POOLED_ERROR_OFFSET)).sum(axis=0)
    pooled_weights = _compute_posterior_mean(
        mixtures, -pooled_losses, prior, _POOLED_PRIOR_STD, penalties
    )

    losses = sample_sizes * np.log(relative_errors)
    mean_losses = losses.sum(axis=1) / np.maximum(sample_sizes.sum(axis=1), 1)
    is_excluded = _find_excluded_mixtures(mixtures, mean_losses, has_no_prior_weight)
    log_likelihood = -losses - np.where(is_excluded[:, None], _EXCLUSION_PENALTY, 0)
    weights = _compute_posterior_mean(
        mixtures, log_likelihood, pooled_weights, _VARIABLE_PRIOR_STD, penalties
    )
    weights[weights < _MIN_WEIGHT] = 0
    return weights / weights.sum(axis=-1, keepdims=True)


@functools.cache
def _enumerate_mixtures(method_count: int) -> Float[np.ndarray, "mixtures methods"]:
    """Return every point of the grid over the simplex."""
    methods = range(method_count)
    multisets = np.array(list(itertools.combinations_with_replacement(methods, _GRID_RESOLUTION)))
    return (multisets[..., None] == np.arange(method_count)).mean(axis=1)


def _compute_mean_errors(
    mixtures: Float[np.ndarray, "mixtures methods"],
    fills: Float[np.ndarray, "methods cells"],
    truth: Float[np.ndarray, "cells"],
    gaps: Gaps,
    limits: Float[np.ndarray, "2 variables"],
) -> tuple[Float[np.ndarray, "variables kinds mixtures"], Float[np.ndarray, "variables kinds 1"]]:
    """Return each mixture's mean absolute error, and the first mixture's effective sample size."""
    variable_count = limits.shape[1]
    mean_errors = np.zeros((variable_count, len(GapKind), len(mixtures)))
    sample_sizes = np.zeros((variable_count, len(GapKind), 1))
    evidence_weights = gaps.compute_evidence_weights()

    cell_groups = gaps.variable * len(GapKind) + gaps.kind
    order = np.argsort(cell_groups, kind="stable")
    groups, group_starts = np.unique(cell_groups[order], return_index=True)
    # Without any cells there are no groups, but `np.split` still returns one part.
    for group, cells in zip(groups.tolist(), np.split(order, group_starts[1:]), strict=False):
        variable, kind = divmod(group, len(GapKind))
        mixed_fills = (mixtures @ fills[:, cells]).clip(*limits[:, variable])
        errors = np.abs(mixed_fills - truth[cells])
        mean_errors[variable, kind] = errors.mean(axis=1)
        # This ratio is 1 for Laplace errors, and smaller if a few large errors dominate the mean.
        tail_factor = 2 * errors[0].mean() ** 2 / ((errors[0] ** 2).mean() + 1e-30)
        sample_sizes[variable, kind] = min(tail_factor, 1) * evidence_weights[cells].sum()
    return mean_errors, sample_sizes


def _find_excluded_mixtures(
    mixtures: Float[np.ndarray, "mixtures methods"],
    mean_log_errors: Float[np.ndarray, "variables mixtures"],
    is_excludable: Bool[np.ndarray, "methods"],
) -> Bool[np.ndarray, "variables mixtures"]:
    """Return which mixtures use a method whose relative error exceeds `_MAX_RELATIVE_ERROR`.

    The pooled weights would otherwise impose a method on a variable that it does not suit.
    """
    single_method_mixtures = mixtures.argmax(axis=0)
    is_inaccurate = mean_log_errors[:, single_method_mixtures] > np.log(_MAX_RELATIVE_ERROR)
    excluded_weights = (is_inaccurate & is_excludable).astype(float) @ mixtures.T
    return excluded_weights > 0


def _compute_posterior_mean(
    mixtures: Float[np.ndarray, "mixtures methods"],
    log_likelihood: Float[np.ndarray, "*variables kinds mixtures"],
    prior_mean: Float[np.ndarray, "... methods"],
    prior_std: float,
    penalties: Float[np.ndarray, "mixtures"],
) -> Float[np.ndarray, "*variables kinds methods"]:
    """Return the posterior mean of `mixtures` under a Gaussian prior with extra `penalties`."""
    all_kinds = log_likelihood.sum(axis=-2, keepdims=True)
    log_likelihood = _OTHER_KIND_WEIGHT * all_kinds + (1 - _OTHER_KIND_WEIGHT) * log_likelihood
    squared_distances = ((mixtures - prior_mean[..., None, :]) ** 2).sum(axis=-1)
    log_prior = -squared_distances / (2 * prior_std**2) - penalties
    return softmax(log_likelihood + log_prior, axis=-1) @ mixtures
