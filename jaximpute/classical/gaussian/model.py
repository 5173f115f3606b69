"""The `gaussian` method: fitting, fills, posterior standard deviations and joint samples."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaximpute.classical.blas import limit_blas_threads
from jaximpute.classical.gaussian.em import fit_prior
from jaximpute.classical.gaussian.grid import Grid
from jaximpute.classical.gaussian.local_errors import LocalErrors, measure_local_errors
from jaximpute.classical.gaussian.period_detection import find_periods
from jaximpute.classical.gaussian.periodic_floor import PeriodicFloor
from jaximpute.classical.gaussian.prior import Prior, Signals
from jaximpute.classical.gaussian.scaler import ScaledNodes, Scaler
from jaximpute.classical.gaussian.segments import SegmentBatch
from jaximpute.classical.gaussian.solver import DRAW_TOLERANCE, FILL_TOLERANCE, Solver
from jaximpute.classical.gaussian.spectra import SpectralDictionary
from jaximpute.classical.gaussian.tiling import AnchoredTiling, Tiling
from jaximpute.classical.simple import ClassicalMethod, interpolate_cells
from jaximpute.panel import Panel, find_true_cells

# The factor on the standard deviation of a cell that was filled with its periodic floor.
_FLOOR_STD_FACTOR = 0.05
# Fills are clipped to the observed range, extended on each side by this multiple of it. The margin
# is wider where a trend is extrapolated.
_INTERPOLATION_MARGIN = 0.5
_EXTRAPOLATION_MARGIN = 3.0
# The standard deviation is estimated from about this many sampled cells in total.
_SPREAD_CELL_BUDGET = 500_000
_MIN_SPREAD_DRAWS = 8
_MAX_SPREAD_DRAWS = 32
# Calibration averages over many gaps, so it needs fewer draws.
_APPROXIMATE_SPREAD_DRAWS = 6
# The value of `Gaussian.local_error_exponent`. It is below 1 because the local errors are noisy.
_LOCAL_ERROR_EXPONENT = 0.4


class _Targets(NamedTuple):
    """The cells to estimate, located on the grid.

    Attributes:
      nodes: The panel resampled to the grid.
      scaled: The same nodes on the model's scale, with their periodic floors filled.
      tiling: The segments of `scaled`.
      node, variable: The indices of each cell in `nodes`.
    """

    nodes: Panel
    scaled: ScaledNodes
    tiling: Tiling
    node: Int[np.ndarray, "cells"]
    variable: Int[np.ndarray, "cells"]


@dataclasses.dataclass(frozen=True, eq=False)
class Gaussian(ClassicalMethod):
    """A Gaussian process with a fitted spectrum for each variable, and fitted correlations.

    The fill is the conditional mean on the warped scale, which is the conditional median on the
    original one.

    Attributes:
      spread_draw_count: The number of Monte Carlo draws that estimate the standard deviation.
      local_error_exponent: The argument of `LocalErrors.compute_std_factors`.

    Example:
      >>> steps = np.arange(240)
      >>> values = np.where(steps // 6 == 20, np.nan, np.sin(steps * np.pi / 6))
      >>> panel = Panel.from_samples(values.reshape(1, -1, 1))
      >>> Gaussian.fit(panel).fill(panel)[121:126, 0].round(1).tolist()
      [0.5, 0.9, 1.0, 0.9, 0.5]
    """

    grid: Grid
    periodic_floors: tuple[PeriodicFloor, ...]
    scaler: Scaler
    prior: Prior
    spread_draw_count: int
    local_error_exponent: float

    @classmethod
    @limit_blas_threads()
    def fit(cls, panel: Panel, is_rotated: bool = False, iteration_factor: int = 1) -> Gaussian:
        """Fit the model by stochastic expectation maximisation (EM).

        Args:
          panel: The standardised data.
          is_rotated: Whether the spectra belong to linear combinations of the variables instead of
            to the variables. This preserves exact linear relations, such as a sum of columns.
          iteration_factor: Multiplies the number of EM iterations.

        Returns:
          The fitted model.
        """
        grid = Grid.fit(panel)
        nodes, _ = grid.resample(panel)
        scaler = Scaler.fit(nodes, prefer_linear=is_rotated)
        scaled = scaler.apply(nodes)

        calendar_periods = tuple(period / grid.spacing for period in panel.periods)
        periods = find_periods(scaled.nodes, calendar_periods)
        optional_floors = [PeriodicFloor.find(nodes, period) for period in periods]
        floors = tuple(floor for floor in optional_floors if floor is not None)
        if floors:
            scaled = scaler.apply(_fill_floors(nodes, floors))

        tiling = Tiling(scaled.nodes, grid.max_segment_length)
        span = int(max(2, tiling.segments.length.max()))
        dictionary = SpectralDictionary(span, periods)
        prior = fit_prior(tiling, dictionary, scaler.mean_change, is_rotated, iteration_factor)
        draw_count = _SPREAD_CELL_BUDGET // nodes.values.size
        draw_count = int(np.clip(draw_count, _MIN_SPREAD_DRAWS, _MAX_SPREAD_DRAWS))
        return cls(grid, floors, scaler, prior, draw_count, _LOCAL_ERROR_EXPONENT)

    @property
    def is_rotated(self) -> bool:
        """The argument of `fit` with the same name."""
        return self.prior.mixing is not None

    def fill(self, panel: Panel) -> Float[np.ndarray, "rows variables"]:
        is_missing = ~panel.observed
        filled = panel.values.copy("K")
        filled[is_missing] = self.estimate(panel, is_missing)[:, 0]
        return filled

    def estimate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> Float[np.ndarray, "cells 1"]:
        quantiles, _ = self.estimate_and_validate(panel, target_mask)
        return quantiles

    @limit_blas_threads()
    def estimate_and_validate(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> tuple[Float[np.ndarray, "cells 1"], Float[np.ndarray, "cells"]]:
        """Return the result of `estimate`, and `LocalErrors.excess` at the same cells."""
        targets = self._locate_targets(panel, target_mask)
        nodes, scaled, _, node, variable = targets
        mean, local_errors = self._solve_mean(targets)
        fill = scaled.restore(mean, node, variable)
        if nodes.values is not panel.values:
            # A row can lie between two nodes. Correct for that offset to first order.
            interpolated_at_rows = interpolate_cells(panel, *find_true_cells(target_mask))
            fill += interpolated_at_rows - interpolate_cells(nodes, node, variable)
        return fill.clip(*self._compute_fill_limits(targets))[:, None], local_errors.excess

    @limit_blas_threads()
    def compute_spread(
        self,
        panel: Panel,
        target_mask: Bool[np.ndarray, "rows variables"],
        fill: Float[np.ndarray, "cells"],
        is_approximate: bool,
    ) -> Float[np.ndarray, "2 cells"]:
        """Return the distances from `fill` to one posterior standard deviation below and above it.

        The two distances differ, because the standard deviation is on the warped scale.

        Args:
          panel, target_mask: As for `estimate`.
          fill: The estimates of the masked cells.
          is_approximate: Whether to use fewer Monte Carlo draws.

        Returns:
          The lower and upper distances.
        """
        targets = self._locate_targets(panel, target_mask)
        nodes, scaled, tiling, node, variable = targets
        draw_count = _APPROXIMATE_SPREAD_DRAWS if is_approximate else self.spread_draw_count

        def solve_std(solver: Solver, _: SegmentBatch) -> Signals:
            return solver.estimate_std(draw_count)

        scaled_std = tiling.map_batches(solve_std, self.prior, node, variable)[0]
        std = scaled_std * scaled.get_scale_factors(node, variable)
        _, local_errors = self._solve_mean(targets)
        std *= local_errors.compute_std_factors(self.local_error_exponent)
        is_floor = scaled.nodes.observed & ~nodes.observed
        std[is_floor[node, variable]] *= _FLOOR_STD_FACTOR

        warp = self.scaler.warp
        warped_fill = warp.forward(fill, variable)
        bounds = warp.inverse(np.array([warped_fill - std, warped_fill + std]), variable)
        return np.abs(bounds - fill)

    @limit_blas_threads()
    def sample_normal_scores(
        self,
        panel: Panel,
        target_mask: Bool[np.ndarray, "rows variables"],
        draw_count: int,
        rng: np.random.Generator,
    ) -> Float[np.ndarray, "draws cells"]:
        """Sample the masked cells' errors jointly, each divided by its standard deviation."""
        _, _, tiling, node, variable = self._locate_targets(panel, target_mask)

        def sample_scores(solver: Solver, _: SegmentBatch) -> Signals:
            noise = rng.standard_normal((draw_count, *solver.is_missing.shape))
            errors = solver.sample_errors(noise, DRAW_TOLERANCE)
            scores = errors / solver.estimate_std(2 * self.spread_draw_count)
            # A missing row can share its node with an observation. Its error is then independent.
            return np.where(solver.is_missing, scores, noise)

        return tiling.map_batches(sample_scores, self.prior, node, variable, draw_count)

    def _locate_targets(
        self, panel: Panel, target_mask: Bool[np.ndarray, "rows variables"]
    ) -> _Targets:
        """Resample, scale and tile `panel`, and find the node of each cell in `target_mask`."""
        nodes, node_of_row = self.grid.resample(panel)
        scaled = self.scaler.apply(_fill_floors(nodes, self.periodic_floors))
        tiling = AnchoredTiling(
            scaled.nodes, self.grid.max_segment_length, self.prior.dictionary.span
        )
        row, variable = find_true_cells(target_mask)
        return _Targets(nodes, scaled, tiling, node_of_row[row], variable)

    def _solve_mean(self, targets: _Targets) -> tuple[Float[np.ndarray, "cells"], LocalErrors]:
        """Return the conditional mean on the model's scale, and the errors around each cell."""
        _, _, tiling, node, variable = targets

        def solve_batch(solver: Solver, batch: SegmentBatch) -> Signals:
            interpolated = batch.gather(tiling.initial_values)[None]
            completed = solver.complete(interpolated.copy(), FILL_TOLERANCE)
            local_errors = measure_local_errors(solver, completed, interpolated, batch.is_padding)
            return np.concatenate([completed, *local_errors])

        mean, *errors = tiling.map_batches(solve_batch, self.prior, node, variable, output_count=3)
        return mean, LocalErrors(*errors)

    def _compute_fill_limits(self, targets: _Targets) -> Float[np.ndarray, "2 cells"]:
        """Return limits around the union of the fitted range and the subject's observed range.

        They bound the effect of an extreme value in a correlated variable.
        """
        nodes = targets.nodes
        node = targets.node
        index = (nodes.subject_of_row[node], targets.variable)
        subject_minima, subject_maxima = nodes.subject_value_ranges
        low = np.fmin(subject_minima, self.scaler.warp.low)[index]
        high = np.fmax(subject_maxima, self.scaler.warp.high)[index]

        span_start = nodes.observed_spans[0][index]
        span_end = nodes.observed_spans[1][index]
        is_extrapolated = (span_start < span_end) & ((node < span_start) | (node >= span_end))
        margin_factor = np.where(is_extrapolated, _EXTRAPOLATION_MARGIN, _INTERPOLATION_MARGIN)
        margin = margin_factor * (high - low)
        return np.array([low - margin, high + margin])


def _fill_floors(nodes: Panel, floors: tuple[PeriodicFloor, ...]) -> Panel:
    """Apply each of `floors` to `nodes` in turn."""
    for floor in floors:
        nodes = floor.fill(nodes)
    return nodes
