"""The Gaussian likelihood of sparse curves, under a covariance that is defined on the grid."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaximpute.curves.classical.gaussian import iterate_subject_batches
from jaximpute.curves.data import MAX_SPARSE_OBSERVATIONS, Curves
from jaximpute.curves.interpolation import create_bilinear_matrix, create_interpolation_matrix

# The number of within-subject pairs of observations beyond which a covariance improves little.
MAX_PAIRS = 3_000_000


class LikelihoodTerms(NamedTuple):
    """The likelihood at one set of parameters, and the intermediates that its derivatives need.

    Attributes:
      loss: The negative log likelihood, up to a constant.
      precision: The observations' inverse covariance, which has one diagonal block per subject.
      precision_residuals: ``precision @ residuals``, the gradient of `loss` in the residuals.
    """

    loss: float
    precision: sparse.csr_array
    precision_residuals: Float[np.ndarray, "observations"]

    def compute_leave_one_out_errors(
        self,
    ) -> tuple[Float[np.ndarray, "observations"], Float[np.ndarray, "observations"]]:
        """Return the error of predicting each observation from the others, and its variance."""
        variances = 1 / self.precision.diagonal()
        return self.precision_residuals * variances, variances


class Likelihood:
    """The likelihood of some curves, whose observations are concatenated subject by subject.

    Attributes:
      curves: The subsample of the curves that the likelihood covers.
      grid_size: The number of grid points.
      values: The observations.
      subject: Each observation's row in `curves`.
      interpolation_matrix: Maps a function on the grid to its values at the observed times.
    """

    def __init__(self, curves: Curves, grid_size: int, max_pairs: int = MAX_PAIRS) -> None:
        """Subsample `curves` to about `max_pairs` within-subject pairs, and index those pairs."""
        curves = _subsample_observations(curves)
        pair_count = (curves.present.sum(1) ** 2).sum()
        subject_stride = math.ceil(pair_count / max_pairs)
        self.curves = curves.take(slice(None, None, subject_stride))
        self.grid_size = grid_size

        batches = list(iterate_subject_batches(self.curves))
        self._batch_shapes = [batch.values.shape for batch in batches]
        counts = np.concatenate([np.full(size, count) for size, count in self._batch_shapes])
        times = np.concatenate([batch.times for batch in batches], axis=None)
        self.values = np.concatenate([batch.values for batch in batches], axis=None)
        self.subject = np.concatenate([batch.subjects for batch in batches]).repeat(counts)
        self.interpolation_matrix = create_interpolation_matrix(times, grid_size)

        # The pairs are the entries of a block-diagonal CSR matrix, with one block per subject.
        row_lengths = counts.repeat(counts)
        block_starts = (np.cumsum(counts) - counts).repeat(counts)
        self._row_pointers = np.append(0, np.cumsum(row_lengths))
        self._rows = np.arange(len(row_lengths)).repeat(row_lengths)
        column_offsets = block_starts - self._row_pointers[:-1]
        self._columns = np.arange(len(self._rows)) + column_offsets[self._rows]
        self._diagonal_indices = np.flatnonzero(self._rows == self._columns)
        self._pair_matrix = create_bilinear_matrix(
            times[self._rows], times[self._columns], grid_size
        )

    def evaluate(
        self,
        residuals: Float[np.ndarray, "observations"],
        covariance: Float[np.ndarray, "grid grid"],
        noise: Float[np.ndarray, "observations"] | float,
    ) -> LikelihoodTerms:
        """Evaluate the likelihood.

        Args:
          residuals: `values` minus their means.
          covariance: The curves' covariance on the grid.
          noise: The noise variance of each observation, or of all.

        Returns:
          The loss, and the intermediates that the other methods take.

        Raises:
          LinAlgError: If a subject's covariance is not positive definite.
        """
        entries = self._pair_matrix @ covariance.ravel()
        entries[self._diagonal_indices] += noise
        half_log_determinant = 0.0
        start = 0
        for batch_size, count in self._batch_shapes:
            stop = start + batch_size * count**2
            blocks = entries[start:stop].reshape(batch_size, count, count)
            half_log_determinant += np.log(np.linalg.cholesky(blocks).diagonal(0, 1, 2)).sum()
            # `blocks` is a view, so this turns `entries` from a covariance into a precision.
            blocks[:] = np.linalg.inv(blocks)
            start = stop
        precision = sparse.csr_array((entries, self._columns, self._row_pointers))
        precision_residuals = precision @ residuals
        loss = half_log_determinant + precision_residuals @ residuals / 2
        return LikelihoodTerms(loss, precision, precision_residuals)

    def compute_gradients(
        self, terms: LikelihoodTerms
    ) -> tuple[Float[np.ndarray, "grid grid"], Float[np.ndarray, "observations"]]:
        """Return the gradients of the loss with respect to `covariance` and `noise`."""
        outer_product = self._multiply_pairs(terms.precision_residuals)
        entry_gradients = (terms.precision.data - outer_product) / 2
        return self._scatter_to_grid(entry_gradients), entry_gradients[self._diagonal_indices]

    def compute_mean_information(
        self, terms: LikelihoodTerms, weights: Float[np.ndarray, "subjects"]
    ) -> Float[np.ndarray, "grid grid"]:
        """Return the Fisher information of `f`, if each subject's mean has ``sqrt(weight) * f``."""
        pair_weights = weights[self.subject][self._rows]
        return self._scatter_to_grid(terms.precision.data * pair_weights)

    def compute_component_information(
        self, terms: LikelihoodTerms, component: Float[np.ndarray, "grid"]
    ) -> Float[np.ndarray, "grid grid"]:
        """Return the Fisher information of `component`, a column of the covariance's factor."""
        loadings = self.interpolation_matrix @ component
        precision_loadings = terms.precision @ loadings
        quadratic_forms = np.bincount(self.subject, precision_loadings * loadings)
        pair_weights = quadratic_forms[self.subject][self._rows]
        outer_product = self._multiply_pairs(precision_loadings)
        return self._scatter_to_grid(terms.precision.data * pair_weights + outer_product)

    def _multiply_pairs(
        self, vector: Float[np.ndarray, "observations"]
    ) -> Float[np.ndarray, "pairs"]:
        """Return the entries of the outer product of `vector` that lie in the diagonal blocks."""
        return vector[self._rows] * vector[self._columns]

    def _scatter_to_grid(
        self, entries: Float[np.ndarray, "pairs"]
    ) -> Float[np.ndarray, "grid grid"]:
        """Apply the transpose of the interpolation from the grid to the pairs."""
        return (self._pair_matrix.T @ entries).reshape(self.grid_size, self.grid_size)


def _subsample_observations(curves: Curves) -> Curves:
    """Keep at most `MAX_SPARSE_OBSERVATIONS` per subject, since the cost is cubic in their count.

    The sample is random, not strided, so that it keeps some close pairs. Those separate the noise
    from the curve.
    """
    if curves.times.shape[1] <= MAX_SPARSE_OBSERVATIONS:
        return curves
    random_keys = np.random.default_rng(0).random(curves.times.shape)
    sort_keys = np.where(curves.present, random_keys, random_keys + 1)
    columns = np.sort(np.argsort(sort_keys, axis=1)[:, :MAX_SPARSE_OBSERVATIONS], axis=1)
    return curves._replace(
        times=np.take_along_axis(curves.times, columns, 1),
        values=np.take_along_axis(curves.values, columns, 1),
        present=np.take_along_axis(curves.present, columns, 1),
    )
