"""A member of an ensemble: a fitted method with its pooling and its calibration."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Bool, Float

from jaximpute import registry
from jaximpute.calibration.conformal import Calibration, Estimate
from jaximpute.gap_statistics import Gaps
from jaximpute.panel import Panel, find_true_cells
from jaximpute.series.pooling import Pooling
from jaximpute.series.protocols import CausalMethod, CellEstimates, GaussianMethod, SeriesMethod
from jaximpute.series.variogram import interpolate_variogram

if TYPE_CHECKING:
    from jaximpute.network import Network


class SparseEstimates(NamedTuple):
    """The `CellEstimates` of a method that returns only the masked cells."""

    quantiles: Float[np.ndarray, "cells levels"]
    target_mask: Bool[np.ndarray, "rows variables"]

    @property
    def dense_fill(self) -> Float[np.ndarray, "rows variables"]:
        dense = np.zeros(self.target_mask.shape, order="F")
        dense[find_true_cells(self.target_mask)] = self.quantiles[:, self.quantiles.shape[1] // 2]
        return dense


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A fitted method, with a uniform interface for fills and spreads.

    Attributes:
      name: The method's name in the registry, or a custom method's import path.
      spread_scale: The factor on the method's spread, for each variable.
      calibration: Used at the cells where this candidate has the largest weight.
      pooling: Applied to a panel before the method sees it; None if subjects are independent.
    """

    name: str
    method: SeriesMethod
    spread_scale: Float[np.ndarray, "variables"]
    calibration: Calibration | None = None
    pooling: Pooling | None = None

    @property
    def spec(self) -> registry.MethodSpec:
        """The method's capabilities."""
        return registry.get_series_spec(self.name)

    @property
    def network(self) -> Network | None:
        """The method if it is a network, and otherwise None."""
        return cast("Network", self.method) if self.spec.is_network else None

    @property
    def is_causal(self) -> bool:
        """Whether the fills depend only on earlier observations."""
        return self.spec.is_causal and cast(CausalMethod, self.method).causal

    @property
    def is_rotated(self) -> bool:
        """Whether the method is a Gaussian model of linear combinations of the variables."""
        return self.spec.is_gaussian and cast(GaussianMethod, self.method).is_rotated

    def estimate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> CellEstimates:
        """Estimate the cells in `target_mask`, in the layout that the method produces natively."""
        if self.pooling is not None:
            pooled = self.pooling.apply(panel)
            pooled_mask, indices = pooled.locate_cells(*find_true_cells(target_mask))
            quantiles = self.method.estimate(pooled.panel, pooled_mask)
            return SparseEstimates(quantiles[indices], target_mask)
        if self.network is not None:
            return self.network.predict(panel, target_mask)
        return SparseEstimates(self.method.estimate(panel, target_mask), target_mask)

    def estimate_and_validate(
        self, panel: Panel, gaps: Gaps
    ) -> tuple[Float[np.ndarray, "cells 1"], Float[np.ndarray, "cells"]]:
        """Return the fills of `gaps`, and their excess errors. Requires `spec.is_gaussian`."""
        pooled_panel, pooled_mask, indices = self._pool_cells(panel, gaps)
        method = cast(GaussianMethod, self.method)
        quantiles, excess_errors = method.estimate_and_validate(pooled_panel, pooled_mask)
        return quantiles[indices], excess_errors[indices]

    def compute_spread(
        self,
        panel: Panel,
        gaps: Gaps,
        quantiles: Float[np.ndarray, "cells levels"],
        variogram: Float[np.ndarray, "variables octaves"],
        is_approximate: bool = False,
    ) -> Float[np.ndarray, "2 cells"]:
        """Return the uncalibrated spread below and above each fill.

        Args:
          panel: The standardised data.
          gaps: The cells that were estimated.
          quantiles: This candidate's estimates of them.
          variogram: Gives the spread of a method that has only point estimates.
          is_approximate: Whether a Gaussian method may use fewer Monte Carlo draws.

        Returns:
          Positive spreads, multiplied by `spread_scale`.
        """
        estimate = Estimate.from_quantiles(quantiles)
        if self.spec.is_gaussian:
            pooled_panel, pooled_mask, indices = self._pool_cells(panel, gaps)
            pooled_fill = np.empty(np.count_nonzero(pooled_mask))
            pooled_fill[indices] = estimate.fill
            method = cast(GaussianMethod, self.method)
            spread = method.compute_spread(pooled_panel, pooled_mask, pooled_fill, is_approximate)
            spread = spread[:, indices]
        elif quantiles.shape[1] == 1:
            spread = np.tile(interpolate_variogram(variogram, gaps), (2, 1))
        else:
            spread = np.array([estimate.lower_spread, estimate.upper_spread])
        return np.maximum(spread, 1e-12) * self.spread_scale[gaps.variable]

    def sample_normal_scores(
        self, panel: Panel, gaps: Gaps, draw_count: int, rng: np.random.Generator
    ) -> Float[np.ndarray, "draws cells"]:
        """Sample standardised joint errors of the cells of `gaps`. Requires `spec.is_gaussian`."""
        pooled_panel, pooled_mask, indices = self._pool_cells(panel, gaps)
        method = cast(GaussianMethod, self.method)
        return method.sample_normal_scores(pooled_panel, pooled_mask, draw_count, rng)[:, indices]

    def _pool_cells(self, panel: Panel, gaps: Gaps) -> tuple[Panel, np.ndarray, np.ndarray | slice]:
        """Return the method's input panel, the mask of `gaps` in it, and their indices in that."""
        if self.pooling is None:
            return panel, gaps.to_mask(panel), slice(None)
        pooled = self.pooling.apply(panel)
        pooled_mask, indices = pooled.locate_cells(gaps.row, gaps.variable)
        return pooled.panel, pooled_mask, indices
