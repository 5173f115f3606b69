"""The interfaces of fitted series methods. A method's `MethodSpec` says which it implements."""

from __future__ import annotations

from typing import Protocol

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.panel import Panel


class SeriesMethod(Protocol):
    """Any fitted series method."""

    def estimate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"], /
    ) -> Float[np.ndarray, "cells levels"]:
        """Return an odd number of quantiles for each masked cell, in row-major order."""


class GaussianMethod(SeriesMethod, Protocol):
    """A method whose spec has `is_gaussian`."""

    @property
    def is_rotated(self) -> bool:
        """Whether the model preserves exact linear relations between the variables."""

    def estimate_and_validate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> tuple[Float[np.ndarray, "cells 1"], Float[np.ndarray, "cells"]]:
        """Return the result of `estimate`, and the excess error of the nearby observations."""

    def compute_spread(
        self,
        panel: Panel,
        target_mask: Bool[np.ndarray, "rows variables"],
        fill: Float[np.ndarray, "cells"],
        is_approximate: bool,
    ) -> Float[np.ndarray, "2 cells"]:
        """Return the distances from `fill` to one standard deviation below and above it."""

    def sample_normal_scores(
        self,
        panel: Panel,
        target_mask: Bool[np.ndarray, "rows variables"],
        draw_count: int,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "draws cells"]:
        """Sample the masked cells' errors jointly, each divided by its standard deviation."""


class CausalMethod(SeriesMethod, Protocol):
    """A method whose spec has `is_causal`."""

    @property
    def causal(self) -> bool:
        """False for a model from a release that filled leading gaps from later observations."""


class CellEstimates(Protocol):
    """The estimates of the cells in a mask, in two layouts. A network's `Prediction` is one."""

    @property
    def quantiles(self) -> Float[np.ndarray, "cells levels"]:
        """The quantiles of the masked cells, in row-major order."""

    @property
    def dense_fill(self) -> Float[np.ndarray, "rows variables"]:
        """The middle quantile at each masked cell. Other cells are unspecified."""
