"""The map from the user's times, values and covariates to standardised curves on [0, 1]."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.interpolate import make_interp_spline

from jaximpute.curves.covariates import Covariates
from jaximpute.curves.data import MAX_OBSERVATIONS, Curves
from jaximpute.curves.scales import TimeScale, ValueScale, select_scales
from jaximpute.errors import DataError, warn
from jaximpute.tables.parsing.text import describe_cells
from jaximpute.tables.points import Points
from jaximpute.tables.scaling import Scaling
from jaximpute.tables.time_axis import DAY

# Cubic interpolation between grid points gives a curve a smooth derivative.
SPLINE_DEGREE = 3

_DEFAULT_GRID_SIZE = 101
# A lattice of observed times with fewer points than this is subdivided to make the grid.
_MIN_GRID_SIZE = 48
_MAX_LATTICE_SIZE = 128

# At most this fraction of the times at either end can be outliers.
_MAX_OUTLIER_FRACTION = 0.02
# They are outliers if the gap that separates them is this many times the range of the other times,
# which would then get under a third of the grid.
_OUTLIER_GAP_RATIO = 2
_MIN_OBSERVATIONS_FOR_OUTLIERS = 20


class Axes(NamedTuple):
    """The fitted time range and grid, and the transforms of times, values and covariates.

    Attributes:
      time_kind: ``"number"``, ``"date"`` or ``"duration"``.
      start: The first fitted time.
      end: The last fitted time.
      output_size: The number of times in the default output.
      scaling: Detects outlying values, and values in other units.
      grid_size: The number of points at which curves are computed.
      value_scale: Standardises the values.
      time_scale: Concentrates the grid where the observations are. None means a uniform grid.
      covariates: The encoding of the covariates, if there are any.
      margin: A time within this fraction of the range beyond either end counts as that end.
      max_observations: For a subject with more, consecutive observations are averaged.
      spline_degree: The degree of the spline through a curve's grid points.
    """

    time_kind: str
    start: float
    end: float
    output_size: int
    scaling: Scaling
    grid_size: int
    value_scale: ValueScale
    time_scale: TimeScale | None = None
    covariates: Covariates | None = None
    margin: float = 0.05
    max_observations: int = MAX_OBSERVATIONS
    spline_degree: int = SPLINE_DEGREE

    @classmethod
    def fit(cls, points: Points, covariates: Covariates | None) -> Axes:
        """Select the grid and the scales. If the times lie on a lattice, the grid contains it.

        Args:
          points: The parsed table.
          covariates: The fitted encoding of the covariates, if there are any.

        Returns:
          The fitted axes.

        Raises:
          DataError: If there are under two subjects or times, or a time is far from all others.
        """
        distinct_times = np.unique(points.times)
        subject_count = len(np.unique(points.subject))
        if len(distinct_times) < 2 or subject_count < 2:
            raise DataError(
                "Curves need readings of at least two subjects, at two or more different times. "
                f"The table has {subject_count} subject(s) and {len(distinct_times)} time(s)."
            )
        points.check_year_is_last()
        _check_no_outlying_times(points)

        output_size = _find_lattice_size(distinct_times) or _DEFAULT_GRID_SIZE
        grid_size = 1 + (output_size - 1) * math.ceil(_MIN_GRID_SIZE / output_size)
        scaling = Scaling.fit(points.values[:, None])
        is_inlier = ~scaling.is_outlier(points.values[:, None])[:, 0]
        linear_scale = ValueScale.from_values(points.values[is_inlier], curvature=0.0)
        axes = cls(
            time_kind=points.time_axis.kind,
            start=distinct_times[0],
            end=distinct_times[-1],
            output_size=output_size,
            scaling=scaling,
            grid_size=grid_size,
            value_scale=linear_scale,
            covariates=covariates,
        )
        if scaling.is_constant[0]:
            return axes

        unscaled_curves = axes._create_curves(points, points.values, is_inlier)
        value_scale, time_scale = select_scales(unscaled_curves, grid_size, linear_scale)
        if time_scale is not None:
            grid_size = max(grid_size, _DEFAULT_GRID_SIZE)
        return axes._replace(value_scale=value_scale, time_scale=time_scale, grid_size=grid_size)

    @property
    def output_times(self) -> Float[np.ndarray, "output"]:
        """The default times to predict at: the data's lattice if it has one, or else the grid."""
        if self.output_size == self.grid_size:
            return self.grid_times
        return np.linspace(self.start, self.end, self.output_size)

    @property
    def grid_times(self) -> Float[np.ndarray, "grid"]:
        """The grid points, in the user's time."""
        if self.time_scale is None:
            return np.linspace(self.start, self.end, self.grid_size)
        fractions = self.time_scale.inverse(np.linspace(0, 1, self.grid_size))
        return self.start + (self.end - self.start) * fractions

    @property
    def time_unit(self) -> float:
        """The unit of slopes and integrals: a day for dates and durations, which are in seconds."""
        return 1.0 if self.time_kind == "number" else DAY

    def create_value_matrix(
        self, times: Float[np.ndarray, "times"]
    ) -> Float[np.ndarray, "times grid"]:
        """Create the matrix that maps a curve on the grid to its values at the user's `times`."""
        return self._evaluate_spline_basis(times, derivative=0)

    def create_slope_matrix(
        self, times: Float[np.ndarray, "times"]
    ) -> Float[np.ndarray, "times grid"]:
        """Create the matrix that maps a curve on the grid to its slopes per `time_unit`."""
        matrix = self._evaluate_spline_basis(times, derivative=1)
        if self.time_scale is not None:
            matrix = matrix * self.time_scale.compute_slope(self._to_fractions(times))[:, None]
        return matrix * self.time_unit / (self.end - self.start)

    def is_in_range(self, times: Float[np.ndarray, "times"]) -> Bool[np.ndarray, "times"]:
        """Return whether each time is in the fitted range, extended by `margin`."""
        margin = self.margin * (self.end - self.start)
        return (times >= self.start - margin) & (times <= self.end + margin)

    def has_other_units(self, points: Points) -> bool:
        """Return whether the values are so far from the fitted ones as to suggest other units."""
        return bool(self.scaling.find_shifted_variables(points.values[:, None]).any())

    def check_time_kind(self, points: Points) -> None:
        """Raise `DataError` unless the times of `points` are of the fitted kind."""
        if points.time_axis.kind != self.time_kind:
            raise DataError(
                f"The model was fitted on times that are {self.time_kind}s, "
                f"but these are {points.time_axis.kind}s."
            )

    def standardise(self, points: Points) -> Curves:
        """Convert `points` to curves. Outlying values and times are dropped with a warning."""
        is_outlier = self.scaling.is_outlier(points.values[:, None])[:, 0]
        if is_outlier.any():
            example = points.values[is_outlier][0]
            warn(f"{is_outlier.sum()} spike(s), such as {example:g}, were not used.")
        is_out_of_range = ~self.is_in_range(points.times)
        if is_out_of_range.any():
            warn(
                f"{is_out_of_range.sum()} reading(s) lie outside the times that the model was "
                "fitted on: not used."
            )
        values = self.value_scale.forward(points.values)
        return self._create_curves(points, values, ~is_outlier & ~is_out_of_range)

    def _create_curves(
        self, points: Points, values: Float[np.ndarray, "points"], mask: Bool[np.ndarray, "points"]
    ) -> Curves:
        """Group the `values` that `mask` selects by subject, at their grid coordinates."""
        curves = Curves.from_points(
            points.subject[mask],
            self._to_grid_coordinates(points.times[mask]),
            values[mask],
            subject_count=len(points.row_index.subjects),
            max_observations=self.max_observations,
        )
        if self.covariates is None:
            return curves
        return curves._replace(covariates=self.covariates.encode(points))

    def _evaluate_spline_basis(
        self, times: Float[np.ndarray, "times"], derivative: int
    ) -> Float[np.ndarray, "times grid"]:
        """Evaluate each grid point's cardinal spline, or its derivative in grid coordinates."""
        coordinates = np.linspace(0, 1, self.grid_size)
        spline = make_interp_spline(coordinates, np.eye(self.grid_size), self.spline_degree)
        return spline(self._to_grid_coordinates(times), derivative)

    def _to_grid_coordinates(self, times: Float[np.ndarray, "times"]) -> Float[np.ndarray, "times"]:
        """Map the user's times to [0, 1], on which the grid is uniform."""
        fractions = self._to_fractions(times)
        if self.time_scale is None:
            return fractions
        return self.time_scale.forward(fractions)

    def _to_fractions(self, times: Float[np.ndarray, "times"]) -> Float[np.ndarray, "times"]:
        """Map the user's times to fractions of the fitted range, clipped to [0, 1]."""
        return ((times - self.start) / (self.end - self.start)).clip(0, 1)


def _find_lattice_size(distinct_times: Float[np.ndarray, "times"]) -> int | None:
    """Return the size of the smallest uniform lattice that contains the sorted times, if any."""
    fractions = (distinct_times - distinct_times[0]) / np.ptp(distinct_times)
    for size in range(len(distinct_times), _MAX_LATTICE_SIZE + 1):
        positions = fractions * (size - 1)
        if np.abs(positions - np.rint(positions)).max() < 1e-4:
            return size
    return None


def _check_no_outlying_times(points: Points) -> None:
    """Raise `DataError` if a few times are far from the others, as a mistyped one would be.

    The grid spans all times, so such a time would lower the resolution of every curve.
    """
    if len(points.times) < _MIN_OBSERVATIONS_FOR_OUTLIERS:
        return
    is_outlier = _find_high_outliers(points.times) | _find_high_outliers(-points.times)
    if is_outlier.any():
        column = points.columns[points.schema.time[0]]
        is_outlying_row = np.isin(np.arange(len(column)), points.rows[is_outlier])
        raise DataError(
            f"{describe_cells(column, is_outlying_row)}: far from all other times, which would "
            "lower the resolution of every curve. Correct or remove those rows."
        )


def _find_high_outliers(times: Float[np.ndarray, "points"]) -> Bool[np.ndarray, "points"]:
    """Return a mask of the few largest `times`, if a wide gap separates them from the others."""
    max_count = math.ceil(_MAX_OUTLIER_FRACTION * len(times))
    # The smallest times are trimmed, since outliers among them would inflate the ranges.
    sorted_times = np.sort(times)[max_count:]
    ranges = sorted_times[:-1] - sorted_times[0]
    is_wide_gap = (np.diff(sorted_times) > _OUTLIER_GAP_RATIO * ranges) & (ranges > 0)
    is_wide_gap[:-max_count] = False
    if not is_wide_gap.any():
        return np.zeros(len(times), bool)
    return times > sorted_times[is_wide_gap.argmax()]
