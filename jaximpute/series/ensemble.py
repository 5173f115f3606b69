"""The fitted state of a weighted ensemble of series methods."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaximpute.series.candidates import Candidate
from jaximpute.series.marginals.model import MarginalModel
from jaximpute.series.pooling import Pooling
from jaximpute.series.variance_model import VarianceModel

if TYPE_CHECKING:
    from jaximpute.network import Network

# The index of linear interpolation among the candidates.
BASELINE_INDEX = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Fitted methods, their weights, and the parameters of their intervals.

    Attributes:
      candidates: Linear interpolation is first, and a network, if there is one, is last.
      weights: Of the candidates, for each variable and gap kind.
      max_gap_lengths: A candidate has no weight in a longer gap.
      variogram: Gives the spread of the candidates that have only point estimates.
      length_edges: The edges between the gap length classes of the calibration.
      variance_model: Rescales the spread to the local variability; None without a calibration.
      horizon: A cell that is further than this from an observation gets no interval.
      marginal_models: One for each variable that has a point mass.
      excess_error_range: As its `LocalErrors.excess` around a gap rises through this range, a
        Gaussian candidate's weight falls to 0.
    """

    candidates: tuple[Candidate, ...]
    weights: Float[np.ndarray, "variables kinds candidates"]
    max_gap_lengths: Float[np.ndarray, "candidates variables"]
    variogram: Float[np.ndarray, "variables octaves"]
    length_edges: tuple[float, ...]
    variance_model: VarianceModel | None
    horizon: Float[np.ndarray, "variables"]
    marginal_models: tuple[MarginalModel, ...]
    excess_error_range: tuple[float, float]

    @property
    def network(self) -> Network | None:
        """The fitted network, or None if none was trained."""
        for candidate in self.candidates:
            if candidate.network is not None:
                return candidate.network
        return None

    @property
    def pooling(self) -> Pooling | None:
        """The pooling of subjects, or None if they are independent."""
        return self.candidates[-1].pooling

    @property
    def is_calibrated(self) -> bool:
        """Whether enough gaps were held out to calibrate intervals."""
        return self.candidates[BASELINE_INDEX].calibration is not None

    @property
    def can_fill_leading_gaps(self) -> bool:
        """Whether cells before a subject's first observation can be filled.

        A causal method fills them with the fitted mean. If it was fitted to a single series, which
        gives a finite `horizon`, that mean depends on the same series' later observations.
        """
        is_single_series = bool(np.isfinite(self.horizon).all())
        return not (self.candidates[-1].is_causal and is_single_series)

    def sum_by_method(
        self, values: Float[np.ndarray, "candidates columns"]
    ) -> dict[str, Float[np.ndarray, "columns"]]:
        """Sum the rows of `values` over the candidates that are variants of the same method."""
        sums: dict[str, np.ndarray] = {}
        for candidate, row in zip(self.candidates, values, strict=True):
            sums[candidate.name] = sums.get(candidate.name, 0) + row
        return sums
