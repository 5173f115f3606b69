"""The invertible transform from a panel's values to the scale on which they are Gaussian."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaximpute.classical.gaussian.warp import Warp
from jaximpute.panel import Panel, compute_mean_and_std

# A subject's scale is shrunk towards 1, as if it had this many more changes of the typical size.
_PRIOR_CHANGE_COUNT = 8
# An isolated outlier is this far from the fitted range, [0, 1], and from both of its neighbours.
_OUTLIER_DISTANCE = 0.5


class Scaler(NamedTuple):
    """Warps and standardises each variable, and then rescales each subject around its mean.

    Attributes:
      centre, std: The mean and standard deviation of the warped values.
      mean_change: The mean absolute difference between successive standardised observations, as a
        geometric mean over subjects.
    """

    warp: Warp
    centre: Float[np.ndarray, "_variables"]
    std: Float[np.ndarray, "_variables"]
    mean_change: Float[np.ndarray, "_variables"]

    @classmethod
    def fit(cls, nodes: Panel, prefer_linear: bool) -> Scaler:
        """Fit the transform to `nodes`. See `Warp.fit` for `prefer_linear`."""
        warp = Warp.fit(nodes, prefer_linear)
        warped = warp.forward(nodes.values)
        centre, std = compute_mean_and_std(warped)
        mean_changes, counts = _compute_mean_changes(nodes.with_values((warped - centre) / std))
        log_change_sums = (counts * np.log(mean_changes)).sum(axis=0)
        mean_change = np.exp(log_change_sums / np.maximum(counts.sum(axis=0), 1))
        return cls(warp, centre, std, mean_change)

    def apply(self, nodes: Panel) -> ScaledNodes:
        """Transform `nodes` to the model's scale, with isolated outliers set to NaN."""
        values = np.empty(nodes.values.shape, order="F")
        # One variable at a time, because the warp allocates several arrays of its input's size.
        for variable in range(nodes.variable_count):
            values[:, variable] = self.warp.forward(nodes.values[:, variable], variable)
        values = _mask_isolated_outliers(nodes.with_values(values))
        values -= self.centre
        values /= self.std
        nodes = nodes.with_values(values)

        # All variables of a subject share one scale, which preserves their linear relations.
        mean_changes, counts = _compute_mean_changes(nodes)
        data_weights = counts / (counts + _PRIOR_CHANGE_COUNT)
        log_scales = data_weights * np.log(mean_changes / self.mean_change)
        subject_scales = np.exp(log_scales.mean(axis=1))
        subject_sums = nodes.subject_sums(np.where(nodes.observed, values, 0))
        subject_means = subject_sums / np.maximum(nodes.subject_sums(nodes.observed), 1)

        # These update `nodes.values` in place. The transposes keep the column-major layout.
        node_means = subject_means.T.repeat(nodes.lengths, axis=1).T
        values -= node_means
        values /= subject_scales[nodes.subject_of_row, None]
        values += node_means
        return ScaledNodes(self, nodes, subject_means, subject_scales)


class ScaledNodes(NamedTuple):
    """The result of `Scaler.apply`, with the subject statistics that are needed to invert it."""

    scaler: Scaler
    nodes: Panel
    subject_means: Float[np.ndarray, "subjects variables"]
    subject_scales: Float[np.ndarray, "subjects"]

    def restore(
        self,
        values: Float[np.ndarray, "cells"],
        node: Int[np.ndarray, "cells"],
        variable: Int[np.ndarray, "cells"],
    ) -> Float[np.ndarray, "cells"]:
        """Transform `values` at the cells (`node`, `variable`) back to the original scale."""
        means = self.subject_means[self.nodes.subject_of_row[node], variable]
        warped_means = self.scaler.centre[variable] + self.scaler.std[variable] * means
        warped = warped_means + (values - means) * self.get_scale_factors(node, variable)
        return self.scaler.warp.inverse(warped, variable)

    def get_scale_factors(
        self, node: Int[np.ndarray, "cells"], variable: Int[np.ndarray, "cells"]
    ) -> Float[np.ndarray, "cells"]:
        """Return the factors that convert distances on the model's scale to the warped scale."""
        return self.subject_scales[self.nodes.subject_of_row[node]] * self.scaler.std[variable]


def _mask_isolated_outliers(warped: Panel) -> Float[np.ndarray, "nodes variables"]:
    """Return `warped.values` with NaN for each isolated outlier.

    The model would otherwise propagate such a value to every correlated variable.
    """
    values = warped.values
    is_outlier = (values < -_OUTLIER_DISTANCE) | (values > 1 + _OUTLIER_DISTANCE)
    if not is_outlier.any():
        return values
    time_reversed = Panel(values[::-1], -warped.times[::-1], len(values) - warped.offsets[::-1])
    is_near_previous = warped.changes() < _OUTLIER_DISTANCE
    is_near_next = time_reversed.changes()[::-1] < _OUTLIER_DISTANCE
    return np.where(is_outlier & ~(is_near_previous | is_near_next), np.nan, values)


def _compute_mean_changes(
    nodes: Panel,
) -> tuple[Float[np.ndarray, "subjects variables"], Int[np.ndarray, "subjects variables"]]:
    """Return the mean absolute change between successive observations, and the number of changes.

    The mean is positive, so that its logarithm is finite.
    """
    changes = nodes.changes()
    is_undefined = np.isnan(changes)
    changes[is_undefined] = 0
    counts = nodes.subject_sums(~is_undefined)
    return nodes.subject_sums(changes) / np.maximum(counts, 1) + 1e-3, counts
