"""`CurveImputer`: smooth curves from a few noisy observations of each subject."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from threadpoolctl import threadpool_limits

from jaximpute import registry
from jaximpute.curves.axes import SPLINE_DEGREE, Axes
from jaximpute.curves.components import Components
from jaximpute.curves.covariates import Covariates
from jaximpute.curves.fitted_curves import FittedCurves
from jaximpute.curves.fitting import fit_curves
from jaximpute.curves.posterior import Band, OutputTransform, Posterior
from jaximpute.custom_methods import DesignFunction
from jaximpute.errors import DataError, OptionError, warn
from jaximpute.estimators.base import (
    Estimator,
    check_count,
    check_fitted,
    check_seed,
    get_warm_start_state,
)
from jaximpute.estimators.curve_inputs import (
    check_column_names,
    check_method_has_prior,
    check_request,
    read_points,
)
from jaximpute.estimators.options import build_fit_options
from jaximpute.registry import Size
from jaximpute.tables.adapters import to_pandas_values, wrap_table
from jaximpute.tables.bounds import resolve_bounds
from jaximpute.tables.limits import check_size
from jaximpute.tables.parse_options import as_tuple
from jaximpute.tables.points import Points

_OTHER_UNITS_MESSAGE = (
    "the readings are far from those the model was fitted on. Are they in other units?"
)


@dataclasses.dataclass(repr=False, eq=False)
class CurveImputer(Estimator[FittedCurves]):
    """Learns from many subjects' sparse, noisy readings, and predicts any subject's whole curve.

    Args:
      method: ``"sand"`` corrects and smooths a Gaussian prediction, and falls back on that
        prediction unless held-out readings show a gain. For your own network, pass its design
        function or that function's import path.
      id, time, value: The columns of a pandas, Polars or Arrow table with one row per reading.
        `predict` and `sample` return a table of the same library.
      seed: Determines which subjects are held out, and all randomness in training.
      covariates: Columns of numbers or text that are constant within a subject, such as sex or
        dose. Each may shift the mean curve by a different amount at each time.
      size, steps, batch_size, patience, checkpoints, progress: How a network is trained, as for
        `Imputer`.
      hyperparameters, warm_start, callback: To modify, continue and monitor that training, as for
        `Imputer`. A warm start keeps the fitted time range, scales and covariates.
      missing, not_missing, decimal, date_order: How the table's cells are parsed, as for `Imputer`.
      bounds: ``(low, high)`` for curves and intervals, where None means no limit. By default, if
        no reading is negative then no curve is, and if all are positive then every curve is.

    Example:
      >>> subject, time = np.divmod(np.arange(200), 5)
      >>> visits = pd.DataFrame({"id": subject, "time": time, "value": 10.0 + subject % 7 + time})
      >>> new_subject = pd.DataFrame({"id": ["new"], "time": [0], "value": [12.0]})
      >>> imputer = CurveImputer("pace").fit(visits)
      >>> imputer.predict(new_subject, times=[2, 4]).value.round().tolist()
      [14.0, 16.0]
    """

    method: str | DesignFunction = "sand"
    id: Any = "id"
    time: Any = "time"
    value: Any = "value"
    seed: int = 0
    _: dataclasses.KW_ONLY
    covariates: Any = None
    size: Size | None = None
    steps: int | None = None
    batch_size: int | None = None
    patience: int | str | None = "auto"

    def fit(self, data: Any, y: Any = None) -> CurveImputer:
        """Fit the model, and calibrate its intervals on held-out subjects.

        Args:
          data: One row per reading, of at least two subjects at two or more times.
          y: Ignored.

        Returns:
          This estimator.

        Raises:
          DataError: If a column is missing or cannot be parsed, or a covariate changes within a
            subject.
          OptionError: If an option is invalid, or would have no effect.

        Example:
          >>> visits = pd.DataFrame({"id": [1, 1, 2, 2], "time": [0, 1] * 2, "value": [1, 2, 3, 4]})
          >>> CurveImputer("kernel").fit(visits)
          CurveImputer(method='kernel')
        """
        options = build_fit_options(self, registry.CURVE_NETWORKS, registry.CURVE_CLASSICAL_METHODS)
        if as_tuple(self.covariates):
            check_method_has_prior(self, "covariates")
        points = read_points(self, data)
        check_column_names(self, "lower", "upper")
        self._resolve_bounds(points.values)  # Invalid bounds must fail before the fit.
        previous = get_warm_start_state(self, options.method)

        # The Gaussian model's matrices are so small that BLAS threads would only add overhead.
        with threadpool_limits(1, "blas"):
            axes = self._fit_axes(points, previous)
            axes.check_time_kind(points)
            curves = axes.standardise(points)
            subject_count = curves.present.any(1).sum()
            if previous is not None and subject_count < 2:
                raise DataError(
                    "warm_start needs readings of at least two subjects within the fitted times, "
                    f"but the table has {subject_count}."
                )
            initial_network = None if previous is None else previous.network
            result = fit_curves(curves, axes.grid_size, options, initial_network)
        transform = self._create_output_transform(axes, points)
        self.fitted_ = FittedCurves.from_result(result, options.method, axes, curves, transform)
        return self

    def predict(
        self,
        data: Any,
        times: Any = None,
        level: float = 0.9,
        *,
        band: str = "reading",
        derivative: int = 0,
    ) -> Any:
        """Predict each subject's curve, or its velocity, with an interval at each time.

        Args:
          data: One row per reading. Its subjects need not have been in the fit, and need not have
            any reading.
          times: The times to predict at, of the same kind as the table's. By default a grid over
            the fitted time range.
          level: The probability that each interval contains the true value, up to 0.99.
          band: ``"reading"`` for an interval for a new reading, including its noise, or
            ``"curve"`` for an interval for the underlying curve.
          derivative: 1 gives the curve's slope, per unit of time or, for dates and durations, per
            day. A reading has no slope, so the band is then always the curve's.

        Returns:
          One row per subject and time, with the id, time and value columns, `lower` and `upper`.

        Raises:
          DataError: If a covariate is missing, or has a level that no fitted subject had.
          OptionError: If the method does not support that `band` or `derivative`.

        Example:
          >>> subject, time = np.divmod(np.arange(200), 5)
          >>> visits = pd.DataFrame({"id": subject, "time": time})
          >>> visits["value"] = subject % 7 * (time - 2.0)
          >>> imputer = CurveImputer("pace").fit(visits)
          >>> slopes = imputer.predict(visits[10:15], times=[1.5, 2.5], derivative=1)
          >>> list(slopes), slopes.value.round().tolist()
          (['id', 'time', 'value', 'lower', 'upper'], [2.0, 2.0])
        """
        check_fitted(self)
        check_request(self, level, band, derivative)
        adapter = wrap_table(data)
        points = read_points(self, adapter)
        numeric_times, time_labels = self._resolve_times(points, times)
        values, lower, upper = self._compute_band(points, numeric_times, level, band, derivative)
        # A narrow interval of a skewed quantity could otherwise exclude the mean.
        lower = np.minimum(lower, values)
        upper = np.maximum(upper, values)

        if derivative:
            is_outside = self._find_times_outside_range(numeric_times, "they get no derivative")
            values[:, is_outside] = np.nan
        else:
            consequence = "curves are held level there, without intervals"
            is_outside = self._find_times_outside_range(numeric_times, consequence)
        lower[:, is_outside] = np.nan
        upper[:, is_outside] = np.nan

        columns = {self.value: values, "lower": lower, "upper": upper}
        table = self._create_long_table(points, time_labels, columns)
        return adapter.create_table(table, (self.id, self.time))

    def sample(self, data: Any, times: Any = None, draws: int = 20, seed: int = 0) -> Any:
        """Draw whole curves from each subject's posterior, without the readings' noise.

        To get the uncertainty of an area, a time of peak or any other function of a curve, compute
        it from each draw.

        Args:
          data: As for `predict`.
          times: As for `predict`. The value is NaN at those outside the fitted time range.
          draws: The number of curves to draw per subject.
          seed: The same seed gives the same curves.

        Returns:
          One row per draw, subject and time, with the column `draw`, which counts from 0, and the
          id, time and value columns.

        Raises:
          OptionError: If the method does not support draws.

        Example:
          >>> subject, time = np.divmod(np.arange(200), 5)
          >>> visits = pd.DataFrame({"id": subject, "time": time, "value": subject % 7 * time})
          >>> imputer = CurveImputer("pace").fit(visits)
          >>> samples = imputer.sample(visits[:10], times=[1, 2, 3], draws=4)
          >>> list(samples), len(samples)
          (['draw', 'id', 'time', 'value'], 24)
        """
        check_fitted(self)
        if draws is None:
            raise OptionError("draws must be a positive integer, not None.")
        check_count("draws", draws)
        check_request(self, draws=True)
        check_seed(seed)
        adapter = wrap_table(data)
        points = read_points(self, adapter)
        numeric_times, time_labels = self._resolve_times(points, times, draws)
        value_matrix = self.fitted_.axes.create_value_matrix(numeric_times)
        samples = self._create_posterior(points).sample(value_matrix, draws, int(seed))
        is_outside = self._find_times_outside_range(numeric_times, "nothing is drawn there")
        samples[..., is_outside] = np.nan

        keys = self._create_long_table(points, time_labels, {})
        table = keys.take(np.tile(np.arange(len(keys)), draws)).reset_index(drop=True)
        table.insert(0, "draw", np.arange(draws).repeat(len(keys)))
        table[self.value] = (
            samples[points.row_index.get_order_of_appearance()].swapaxes(0, 1).ravel()
        )
        return adapter.create_table(table, (self.id, self.time))

    def components(self, data: Any, times: Any = None) -> Components:
        """Return the principal components of the fitted curves, and any subjects' scores on them.

        Args:
          data: The subjects to score, as for `predict`. The components do not depend on it.
          times: The times at which to evaluate the mean and the eigenfunctions, as for `predict`.

        Returns:
          The `mean`, the eigenfunctions (`functions`) that explain 99% of the variance, their
          fractions of it (`explained`), and each subject's `scores`. All are pandas objects, in
          the table's units.

        Raises:
          OptionError: If the method has no components.

        Example:
          >>> subject, time = np.divmod(np.arange(200), 5)
          >>> visits = pd.DataFrame({"id": subject, "time": time})
          >>> visits["value"] = subject % 7 * (time - 2.0)
          >>> components = CurveImputer("pace").fit(visits).components(visits)
          >>> components.explained.round(1).to_dict(), components.scores.shape
          ({'PC1': 1.0}, (40, 1))
        """
        check_fitted(self)
        check_request(self, components=True)
        axes = self.fitted_.axes
        basis = self.fitted_.basis
        assert basis is not None
        points = read_points(self, data)
        numeric_times, time_labels = self._resolve_times(points, times)
        value_matrix = axes.create_value_matrix(numeric_times)
        value_matrix[~axes.is_in_range(numeric_times)] = np.nan
        scores = basis.compute_scores(self._create_posterior(points), axes)

        subject_order = points.row_index.get_order_of_appearance()
        subject_index = points.row_index.subjects[subject_order].rename(self.id)
        time_index = pd.Index(time_labels, name=self.time)
        names = [f"PC{index + 1}" for index in range(len(basis.explained))]
        return Components(
            mean=pd.Series(value_matrix @ basis.mean, time_index, name=self.value),
            functions=pd.DataFrame(value_matrix @ basis.functions, time_index, names),
            explained=pd.Series(basis.explained, names, name="explained"),
            scores=pd.DataFrame(scores[subject_order], subject_index, names),
        )

    @property
    def report_(self) -> pd.DataFrame:
        """The leave-one-out error on the readings of held-out subjects.

        Returns:
          One row, with the columns `method`, `held_out` (the number of readings), `mae` and `rmse`
          in the value's units, and `note`.

        Example:
          >>> visits = pd.DataFrame({"id": [1, 1, 2, 2, 3, 3], "time": [0, 1] * 3})
          >>> visits["value"] = [1, 2, 3, 4, 2, 3]
          >>> CurveImputer("pace").fit(visits).report_.held_out.tolist()
          [6]
        """
        check_fitted(self)
        return pd.DataFrame([self.fitted_.report], pd.Index([self.value], name="column"))

    def _fit_axes(self, points: Points, previous: FittedCurves | None) -> Axes:
        """Fit axes to `points` or, for a warm start, reuse those of the `previous` fit."""
        if previous is None:
            return Axes.fit(points, Covariates.fit(points, self.covariates))
        fitted_names = []
        if previous.axes.covariates is not None:
            fitted_names = [column.name for column in previous.axes.covariates.columns]
        resolve = points.columns.resolve
        if set(resolve(self.covariates)) != set(resolve(fitted_names)):
            raise OptionError(
                f"warm_start cannot change the covariates from {fitted_names} to "
                f"{self.covariates!r}. Set warm_start=False."
            )
        # A model from release 0.2.0 interpolates linearly.
        return previous.axes._replace(spline_degree=SPLINE_DEGREE)

    def _resolve_bounds(self, values: Float[np.ndarray, "points"]) -> tuple[float, float]:
        """Return the output's bounds. By default the lower one is 0 if no value is negative."""
        default_low = 0 if (values >= 0).all() else -np.inf
        default_bounds = np.array([[default_low], [np.inf]])
        low, high = resolve_bounds(self.bounds, (str(self.value),), default_bounds)[:, 0]
        return low, high

    def _create_output_transform(self, axes: Axes, points: Points) -> OutputTransform:
        """Create the map from standardised values to the user's units and bounds."""
        check_column_names(self, "lower", "upper")
        low, high = self._resolve_bounds(np.append(points.values, axes.scaling.minimum))
        # The floor keeps curves strictly positive, so it applies only if the lower bound is 0 and
        # no observation is at that bound.
        if low == 0 and (points.values > 0).all():
            return OutputTransform(axes.value_scale, low, high)
        return OutputTransform(axes.value_scale._replace(floor=0.0), low, high)

    def _create_posterior(self, points: Points) -> Posterior:
        """Condition the fitted model on the observations in `points`."""
        axes = self.fitted_.axes
        if axes.has_other_units(points):
            raise DataError(f"{self.value!r}: {_OTHER_UNITS_MESSAGE}")
        transform = self._create_output_transform(axes, points)
        return self.fitted_.create_posterior(axes.standardise(points), transform)

    def _resolve_times(
        self, points: Points, times: Any, draw_count: int = 1
    ) -> tuple[Float[np.ndarray, "times"], pd.Series]:
        """Return the output's times as numbers, and as labels for its time column."""
        axes = self.fitted_.axes
        axes.check_time_kind(points)
        if times is None:
            numeric_times = axes.output_times
            time_labels = points.write_times(numeric_times)
        else:
            numeric_times, time_labels = points.read_times(to_pandas_values(times))
        check_size(draw_count * len(points.row_index.subjects) * len(numeric_times), 1)
        return numeric_times, time_labels

    def _find_times_outside_range(
        self, times: Float[np.ndarray, "times"], consequence: str
    ) -> Bool[np.ndarray, "times"]:
        """Return a mask of the `times` outside the fitted range, and warn of the `consequence`."""
        is_outside = ~self.fitted_.axes.is_in_range(times)
        if is_outside.any():
            warn(f"{is_outside.sum()} time(s) lie outside those fitted: {consequence}.")
        return is_outside

    def _compute_band(
        self,
        points: Points,
        times: Float[np.ndarray, "times"],
        level: float,
        band: str,
        derivative: int,
    ) -> Band:
        """Compute the values and intervals that the arguments of `predict` select."""
        axes = self.fitted_.axes
        value_matrix = axes.create_value_matrix(times)
        if derivative:
            posterior = self._create_posterior(points)
            slope_matrix = axes.create_slope_matrix(times)
            return posterior.compute_slope_band(value_matrix, slope_matrix, level)

        transform = self._create_output_transform(axes, points)
        if axes.has_other_units(points):
            warn(
                f"{self.value!r}: {_OTHER_UNITS_MESSAGE} "
                "They are joined by straight lines, without intervals."
            )
            return Band.from_value(points.interpolate(times).clip(transform.low, transform.high))

        curves = axes.standardise(points)
        if band == "curve":
            posterior = self.fitted_.create_posterior(curves, transform)
            return posterior.compute_band(value_matrix, level)
        return self.fitted_.compute_observation_band(curves, transform, value_matrix, level)

    def _create_long_table(
        self,
        points: Points,
        time_labels: pd.Series,
        columns: Mapping[Hashable, Float[np.ndarray, "subjects times"]],
    ) -> pd.DataFrame:
        """Create one row per subject and time, with the subjects in order of first appearance."""
        subject_order = points.row_index.get_order_of_appearance()
        time_indices = np.tile(np.arange(len(time_labels)), len(subject_order))
        table = {
            self.id: points.row_index.subjects[subject_order].repeat(len(time_labels)),
            self.time: time_labels.array.take(time_indices),
        }
        for name, values in columns.items():
            table[name] = values[subject_order].ravel()
        return pd.DataFrame(table)
