"""The weights of two methods, on errors of known variance."""

import numpy as np

from jaximpute.gap_statistics import GapKind, Gaps
from jaximpute.series.ensemble_weights import fit_weights


def fit_point_weights(errors, variables):
    """Return the weights for single-cell gaps, with all prior weight on the second method."""
    cell_count = len(variables)
    gaps = Gaps(
        row=np.arange(cell_count),
        variable=variables,
        kind=np.full(cell_count, GapKind.POINT),
        length=np.ones(cell_count),
        distance=np.ones(cell_count),
        gap_id=np.arange(cell_count),
        is_extrapolated=np.zeros(cell_count, bool),
    )
    limits = np.array([[-np.inf], [np.inf]]).repeat(variables.max() + 1, axis=1)
    weights = fit_weights(errors, np.zeros(cell_count), gaps, limits, np.array([0.0, 1.0]))
    return weights[:, GapKind.POINT]


def sample_errors(cell_count, stds):
    return np.random.default_rng(0).normal(size=(2, cell_count)) * stds


def test_fit_weights_is_proportional_to_precision_for_independent_errors():
    weights = fit_point_weights(sample_errors(5000, [[1], [2]]), np.zeros(5000, int))
    np.testing.assert_allclose(weights, [[0.8, 0.2]], atol=0.05)


def test_fit_weights_stays_near_prior_with_few_cells():
    errors = sample_errors(2003, [[1], [3]])[:, :3]
    assert fit_point_weights(errors, np.zeros(3, int))[0, 1] > 0.65


def test_fit_weights_follows_pooled_weights_for_variable_with_few_cells():
    variables = np.repeat([0, 1], [2000, 3])
    assert fit_point_weights(sample_errors(2003, [[1], [3]]), variables)[1, 0] > 0.7


def test_fit_weights_departs_from_pooled_weights_for_variable_with_many_cells():
    variables = np.arange(6).repeat(300)
    stds = np.where(variables == 0, [[0], [1]], [[5], [1]])
    weights = fit_point_weights(sample_errors(1800, stds), variables)
    assert weights[0].tolist() == [1, 0]
    assert (weights[1:, 1] > 0.85).all()
