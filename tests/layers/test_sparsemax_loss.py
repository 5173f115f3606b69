"""`sparsemax_loss`, against its definition."""

import functools

import jax
import numpy as np
import pytest
from helpers import bisect_sparsegen

from jaximpute.errors import OptionError
from jaximpute.layers.sparsegen import sparsemax_loss

assert_close = functools.partial(np.testing.assert_allclose, atol=2e-6)


def test_sparsemax_loss_and_its_derivatives_match_the_definition():
    rng = np.random.default_rng(0)
    logits = np.float64(np.float32(rng.normal(size=(4, 5))))
    targets = rng.dirichlet(np.ones(5), 4)

    @jax.jit
    def compute_results(logits, targets):
        losses, backward = jax.vjp(sparsemax_loss, logits, targets)
        hessian = jax.hessian(sparsemax_loss)(logits[0], targets[0])
        return losses, backward(np.ones(4, np.float32)), hessian

    losses, (logits_gradient, targets_gradient), hessian = compute_results(logits, targets)
    weights = bisect_sparsegen(logits)
    support_mask = weights[0] > 0
    assert_close(losses, ((targets - logits) ** 2 - (weights - logits) ** 2).sum(1) / 2)
    assert_close(logits_gradient, weights - targets)
    # The targets stay on the simplex, so their gradient is defined only up to a constant.
    assert_close(np.diff(targets_gradient), np.diff(targets - logits))
    centring_term = np.outer(support_mask, support_mask) / support_mask.sum()
    assert_close(hessian, np.diag(support_mask) - centring_term)


def test_sparsemax_loss_with_integer_labels_handles_masked_large_logits():
    offsets = [[1, 0.5, np.nan], [3, 0.5, -np.inf], [np.nan] * 3, [1, 0.5, np.nan], [1, 0.5, 0]]
    logits = 1e6 + np.float32(offsets).T
    labels = np.array([0, 1, -1, 2, 3])
    loss_fn = functools.partial(sparsemax_loss, labels=labels, axis=0, where=~np.isnan(logits))

    @jax.jit
    def run_both_passes(logits):
        losses, backward = jax.vjp(loss_fn, logits)
        return losses, *backward(np.ones(5, np.float32))

    losses, gradient = jax.device_get(run_both_passes(logits))
    assert_close(losses, [0.0625, 2.5, 0, np.inf, np.nan])
    assert_close(gradient.T[:3], [[-0.25, 0.25, 0], [1, -1, 0], [0, 0, 0]])


@pytest.mark.parametrize("labels", [np.zeros(2), np.zeros(3, int), np.zeros((2, 1), int)])
def test_sparsemax_loss_rejects_labels_of_the_wrong_shape_or_dtype(labels):
    message = r"integers of shape \(2,\) or probabilities of shape \(2, 3\)"
    with pytest.raises(OptionError, match=message):
        sparsemax_loss(np.zeros((2, 3)), labels)
