"""A banded approximation of the precision matrix of the missing cells.

It is the precision of a short autoregression with the prior's autocovariance. With the cells in
order of time that matrix is banded, so LAPACK factorises it in linear time.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg.lapack import dpbtrf, dpbtrs

from jaximpute.classical.gaussian.operator import Operator

# With more variables the band would be too wide, so each variable is preconditioned separately.
_MAX_JOINT_VARIABLES = 24
# The order of the autoregression times the number of its variables is about _TARGET_BANDWIDTH.
_TARGET_BANDWIDTH = 16
_MIN_ORDER = 2
_MAX_ORDER = 8

# One matrix per lag, for each group of variables that is modelled jointly.
LagBlocks = Float[np.ndarray, "groups lags group_size group_size"]


class Preconditioner:
    """The Cholesky factor of the banded matrix for one batch of segments.

    Attributes:
      cell_indices: The segment, variable and step of each missing cell, in the matrix's order.
    """

    def __init__(
        self, operator: Operator, is_missing: Bool[np.ndarray, "segments variables steps"]
    ) -> None:
        _, variable_count, step_count = is_missing.shape
        is_joint = variable_count <= _MAX_JOINT_VARIABLES
        # A chain is a set of cells that the autoregression links.
        if is_joint:
            segment, step, variable = np.nonzero(is_missing.swapaxes(1, 2))
            chain = segment
            group_size = variable_count
        else:
            segment, variable, step = np.nonzero(is_missing)
            chain = segment * variable_count + variable
            group_size = 1
        self.cell_indices = (segment, variable, step)

        order = int(np.clip(_TARGET_BANDWIDTH // group_size, _MIN_ORDER, _MAX_ORDER))
        order = min(order, step_count // 2 - 1)
        bandwidth = (order + 1) * group_size
        autocovariance = operator.compute_autocovariance(order + 1, is_joint)
        row_templates = _build_row_templates(_compute_autoregressive_precision(autocovariance))

        # The difference between two cells' keys is the offset of their entry from the diagonal.
        # Cells of different chains are more than `bandwidth` apart.
        keys = (chain * (step_count + order + 1) + step) * group_size + variable % group_size
        padded_keys = np.append(keys, np.full(bandwidth - 1, keys[-1] + bandwidth))
        entry_indices = sliding_window_view(padded_keys, bandwidth) - keys[:, None]
        # The entry at offset `bandwidth` of every template is 0.
        np.minimum(entry_indices, bandwidth, out=entry_indices)
        # All interior steps use template number `order`.
        template = np.where(
            step < order, step, np.maximum(order, 2 * order + 1 + step - step_count)
        )
        entry_indices += ((template * variable_count + variable) * (bandwidth + 1))[:, None]

        self._factor, status = dpbtrf(row_templates.take(entry_indices).T, lower=1, overwrite_ab=1)
        if status != 0:
            # Rounding can make a nearly singular matrix indefinite. Its diagonal gives the same
            # solution in more iterations.
            self._factor = np.sqrt(row_templates[order, variable, :1].T)

    def solve(self, residual: Float[np.ndarray, "count cells"]) -> Float[np.ndarray, "count cells"]:
        """Multiply each row of `residual` by the inverse of the banded matrix."""
        solution, _ = dpbtrs(self._factor, residual.T, lower=1)
        return solution.T


def _compute_autoregressive_precision(autocovariance: LagBlocks) -> LagBlocks:
    """Solve the Yule-Walker equations, and return the precision matrix's block at each lag."""
    group_count, lag_count, group_size, _ = autocovariance.shape
    lags = np.abs(np.arange(lag_count) - np.arange(lag_count)[:, None])
    toeplitz_size = lag_count * group_size
    toeplitz = autocovariance[:, lags].swapaxes(2, 3).reshape(group_count, toeplitz_size, -1)
    toeplitz = toeplitz * (1 + 1e-11 * np.eye(toeplitz_size))
    # The last rows of the inverse factor map successive values to one whitened innovation.
    filters = np.linalg.inv(np.linalg.cholesky(toeplitz))[:, -group_size:]
    products = filters.mT @ filters
    products = products.reshape(group_count, lag_count, group_size, lag_count, group_size)
    lag_sums = [np.trace(products, offset=lag, axis1=1, axis2=3) for lag in range(lag_count)]
    blocks = np.stack(lag_sums, axis=1)
    return (blocks + blocks.mT) / 2


def _build_row_templates(blocks: LagBlocks) -> Float[np.ndarray, "templates variables bandwidth+1"]:
    """Return the distinct rows of the banded matrix, each from its diagonal entry onwards.

    There is one template for each step near either end of a segment, and one for the interior.
    """
    group_count, lag_count, group_size, _ = blocks.shape
    template_count = 2 * lag_count - 1
    variable_count = group_count * group_size
    bandwidth = lag_count * group_size
    # The block at index `lag_count` stands for all longer lags.
    padded_blocks = np.concatenate([blocks, np.zeros_like(blocks[:, :1])], axis=1)

    # The DCT's boundary condition adds each cell's reflections at the two ends.
    steps = np.arange(template_count)[:, None]
    lags = np.arange(lag_count)
    start_reflection_lags = (2 * steps + lags + 1).clip(0, lag_count)
    end_reflection_lags = (2 * (template_count - steps) - lags - 1).clip(0, lag_count)
    reflections = padded_blocks[:, start_reflection_lags] + padded_blocks[:, end_reflection_lags]
    entries = blocks[:, None] + reflections

    rows = entries.transpose(1, 0, 3, 2, 4).reshape(template_count, variable_count, bandwidth)
    rows = np.concatenate([rows, np.zeros((template_count, variable_count, group_size))], axis=-1)
    variables = np.arange(variable_count)[:, None]
    rows = rows[:, variables, variables % group_size + np.arange(bandwidth + 1)]
    rows[..., 0] *= 1 + 1e-10
    return rows
