"""Joint samples of all gaps, for multiple imputation.

The samples follow a Gaussian copula: a Gaussian method gives the correlations between the cells,
and the calibrated intervals, or a marginal model, give each cell's distribution.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jaximpute import registry
from jaximpute.series.candidates import Candidate
from jaximpute.series.ensemble_estimates import EnsembleEstimates

# Draws are computed in chunks of about this many cells, to bound the memory.
_MAX_CHUNK_CELLS = 2**24
_MAX_CHUNK_DRAWS = 64


def sample_cells(
    estimates: EnsembleEstimates, draw_count: int, seed: int
) -> Iterator[Float[np.ndarray, "cells"]]:
    """Yield `draw_count` joint samples of the estimated cells, on the standardised scale."""
    rng = np.random.default_rng(seed % 2**32)
    panel = estimates.model_input
    gaps = estimates.gaps
    candidates = _list_gaussian_candidates(estimates)
    chunk_size = int(np.clip(_MAX_CHUNK_CELLS // panel.values.size, 1, _MAX_CHUNK_DRAWS))

    for start in range(0, draw_count, chunk_size):
        normal_scores = np.empty((min(chunk_size, draw_count - start), len(gaps.row)))
        # Each cell is sampled by the first candidate whose pooling supports its subject.
        is_pending = np.ones(len(gaps.row), bool)
        for candidate in candidates:
            is_selected = is_pending.copy()
            if candidate.pooling is not None:
                is_supported = candidate.pooling.find_supported_subjects(panel)
                is_selected &= is_supported[panel.subject_of_row[gaps.row]]
            if is_selected.any():
                normal_scores[:, is_selected] = candidate.sample_normal_scores(
                    panel, gaps.select(is_selected), len(normal_scores), rng
                )
            is_pending &= ~is_selected
        for distributions in estimates.marginal_distributions:
            cells = distributions.cells
            normal_scores[:, cells] = distributions.add_latent_dependence(
                normal_scores[:, cells], gaps.gap_id[cells], rng
            )
        yield from estimates.transform_normal_scores(normal_scores)


def _list_gaussian_candidates(estimates: EnsembleEstimates) -> list[Candidate]:
    """Return the Gaussian candidates by descending total weight, or fit one if there is none."""
    order = np.argsort(-estimates.weights.sum(axis=1), kind="stable")
    ranked = [estimates.ensemble.candidates[index] for index in order]
    candidates = [candidate for candidate in ranked if candidate.spec.is_gaussian]
    if candidates:
        return candidates
    panel = estimates.model_input
    fit_method = registry.load_method(registry.GAUSSIAN_METHOD, registry.CLASSICAL_METHODS)
    return [Candidate(registry.GAUSSIAN_METHOD, fit_method(panel), np.ones(panel.variable_count))]
