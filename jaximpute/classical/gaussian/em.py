"""Fitting a `Prior` to incomplete data by stochastic expectation maximisation (EM)."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaximpute.classical.gaussian.operator import Operator
from jaximpute.classical.gaussian.prior import Prior
from jaximpute.classical.gaussian.solver import DRAW_TOLERANCE, Solver
from jaximpute.classical.gaussian.spectra import SpectralDictionary
from jaximpute.classical.gaussian.tiling import Tiling

# A larger table is fitted on a sample of segments with about this many cells.
_MAX_FIT_CELLS = 2**18
# The iteration count for a complete table, before rounding, and its factor for the rotated model.
_BASE_ITERATIONS = 2.3
_ROTATED_ITERATION_FACTOR = 1.5
_MAX_ITERATIONS = 13
# The maximum standard deviation of the initial noise, relative to a variable's mean change.
_INITIAL_NOISE_FACTOR = 0.5
# Each E step samples about this many cells, in 1 to _MAX_DRAWS draws.
_DRAW_CELL_BUDGET = 6000
_MAX_DRAWS = 3


def fit_prior(
    tiling: Tiling,
    dictionary: SpectralDictionary,
    mean_change: Float[np.ndarray, "variables"],
    is_rotated: bool,
    iteration_factor: int,
) -> Prior:
    """Fit a prior, starting from linear interpolation.

    Each iteration computes the conditional mean, samples errors around it, and refits the prior to
    the second moments of both.

    Args:
      tiling: The scaled data.
      dictionary: The atoms of which each spectrum is a weighted sum.
      mean_change: The mean absolute difference between successive observations.
      is_rotated, iteration_factor: As for `Gaussian.fit`.

    Returns:
      The prior after the last M step.
    """
    rng = np.random.default_rng(0)
    batches = tiling.select_batches(_MAX_FIT_CELLS)
    missing_masks = [tiling.get_missing_mask(batch) for batch in batches]
    means = [batch.gather(tiling.initial_values)[None] for batch in batches]

    noise_std = _compute_initial_noise_std(tiling, mean_change)[:, None]
    noisy_means = [
        mean + is_missing * noise_std * rng.standard_normal(mean.shape)
        for mean, is_missing in zip(means, missing_masks, strict=True)
    ]
    prior = Prior.fit(dictionary, noisy_means, is_rotated, initial_prior=None)

    draw_count = int(np.clip(_DRAW_CELL_BUDGET // tiling.initial_values.size, 1, _MAX_DRAWS))
    padded_lengths = {mean.shape[-1] for mean in means}
    for _ in range(iteration_factor * _count_iterations(tiling, is_rotated)):
        operators = {length: Operator(prior, length) for length in padded_lengths}
        moment_terms = []
        for mean, is_missing in zip(means, missing_masks, strict=True):
            operator = operators[mean.shape[-1]]
            draws = operator.colour_noise(rng.standard_normal((draw_count, *is_missing.shape)))
            solver = Solver(operator, is_missing)
            # Term 0 is the conditional mean. The squares of the others sum to its variance.
            terms = solver.complete(np.concatenate([mean, draws]), DRAW_TOLERANCE)
            terms[1:] = (draws - terms[1:]) / np.sqrt(draw_count)
            moment_terms.append(terms)
            # The next solve starts from this mean.
            mean[:] = terms[:1]
        prior = Prior.fit(dictionary, moment_terms, is_rotated, initial_prior=prior)
    return prior


def _compute_initial_noise_std(
    tiling: Tiling, mean_change: Float[np.ndarray, "variables"]
) -> Float[np.ndarray, "variables"]:
    """Return the standard deviation of the noise that is added to the initial interpolation.

    Without noise, a sparsely observed variable appears too smooth, which EM is slow to correct.
    """
    is_fixed = tiling.is_fixed
    gap_counts = (is_fixed[:-1] & ~is_fixed[1:]).sum(axis=0)
    gaps_per_observation = gap_counts / np.maximum(is_fixed.sum(axis=0), 1)
    return _INITIAL_NOISE_FACTOR * mean_change * gaps_per_observation**2


def _count_iterations(tiling: Tiling, is_rotated: bool) -> int:
    """Return the number of EM iterations. Sparsely observed variables converge more slowly."""
    base_count = _BASE_ITERATIONS
    if is_rotated:
        base_count *= _ROTATED_ITERATION_FACTOR
    observed_fraction = max(np.quantile(tiling.is_fixed.mean(axis=0), 0.2), 0.01)
    return min(round(base_count / observed_fraction**2), _MAX_ITERATIONS)
