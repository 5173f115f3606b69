"""The fitted state of a `CurveImputer`: a model, its calibration, its report and its components."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import numpy as np

from jaximpute import metrics
from jaximpute.calibration.conformal import MIN_CALIBRATION_GAPS, Calibration, Estimate
from jaximpute.curves.axes import Axes
from jaximpute.curves.classical.gaussian import GaussianCurves
from jaximpute.curves.components import ComponentBasis
from jaximpute.curves.data import CurveModel, Curves
from jaximpute.curves.fitting import CurveFitResult, Evaluation
from jaximpute.curves.posterior import Band, OutputTransform, Posterior, SplineMatrix
from jaximpute.errors import warn

if TYPE_CHECKING:
    from jaximpute.curves.network import CurveNetwork

_MAX_SUBJECTS_FOR_COMPONENTS = 5000
_FALLBACK_NOTE = "the network did not beat its Gaussian prediction, which is used instead"


class CurveReport(TypedDict):
    """The one row of `CurveImputer.report_`. The errors are in the user's units."""

    method: str
    held_out: int
    mae: float
    rmse: float
    note: str


class FittedCurves(NamedTuple):
    """Everything that `CurveImputer.fit` estimates.

    Attributes:
      axes: Standardises the data.
      model: Predicts standardised curves.
      calibration: Scales the model's spread to intervals. None if too few points were held out.
      report: The model's error on held-out observations.
      rejected_network: A network that did not beat its prior. It is kept for its training history,
        and for a warm start.
      prior: The Gaussian model of the curves' uncertainty, if the method has one.
      basis: The principal components. None without a prior, or if no subject had two observations.
    """

    axes: Axes
    model: CurveModel
    calibration: Calibration | None
    report: CurveReport
    rejected_network: CurveNetwork | None = None
    prior: GaussianCurves | None = None
    basis: ComponentBasis | None = None

    @classmethod
    def from_result(
        cls,
        result: CurveFitResult,
        method: str,
        axes: Axes,
        curves: Curves,
        transform: OutputTransform,
    ) -> FittedCurves:
        """Calibrate a fitted method, and compute its report and principal components.

        Args:
          result: The fitted method and its evaluation.
          method: The method's name.
          axes: The axes that standardised `curves`.
          curves: The curves that the method was fitted to.
          transform: Maps standardised values to the user's units.

        Returns:
          The fitted state.
        """
        basis = None
        # With one observation per subject, the curves' variance cannot be separated from noise.
        if result.prior is not None and curves.present[:, 1:].any():
            stride = math.ceil(len(curves.times) / _MAX_SUBJECTS_FOR_COMPONENTS)
            subsample = curves.take(slice(None, None, stride))
            posterior = Posterior(result.model, result.prior, subsample, transform)
            basis = ComponentBasis.fit(posterior, axes)
        return cls(
            axes=axes,
            model=result.model,
            calibration=_fit_calibration(result.evaluation),
            report=_create_report(result, method, transform),
            rejected_network=result.rejected_network,
            prior=result.prior,
            basis=basis,
        )

    @property
    def network(self) -> CurveNetwork | None:
        """The trained network, whether or not it was rejected. None if no network was trained."""
        # `isinstance` would have to import JAX.
        if hasattr(self.model, "params"):
            return cast("CurveNetwork", self.model)
        return self.rejected_network

    @property
    def network_name(self) -> str:
        """The name of the method."""
        return self.report["method"]

    def create_posterior(self, curves: Curves, transform: OutputTransform) -> Posterior:
        """Condition the model, which must have a prior, on standardised `curves`."""
        assert self.prior is not None
        return Posterior(self.model, self.prior, curves, transform)

    def compute_observation_band(
        self, curves: Curves, transform: OutputTransform, value_matrix: SplineMatrix, level: float
    ) -> Band:
        """Predict curves, with calibrated intervals for a new observation.

        Args:
          curves: The subjects' standardised observations.
          transform: Maps standardised values to the user's units.
          value_matrix: Interpolates from the grid to the requested times.
          level: The intervals' coverage.

        Returns:
          The band in the user's units. Without a calibration, its limits are NaN, with a warning.
        """
        estimate = self.model.estimate(curves)
        predictions = estimate.curves @ value_matrix.T
        if self.prior is not None and not transform.scale.is_linear:
            values = self.create_posterior(curves, transform).compute_means(value_matrix)
        else:
            values = transform.apply(predictions)
        if self.calibration is None:
            warn(f"No intervals: they take at least {MIN_CALIBRATION_GAPS} held-out readings.")
            return Band.from_value(values)

        # The spline can undershoot 0 between grid points.
        spreads = np.abs(estimate.spread @ value_matrix.T)
        lower, upper = self.calibration.compute_interval(
            Estimate(predictions, spreads, spreads), level
        )
        return Band(values, transform.apply(lower), transform.apply(upper))


def _fit_calibration(evaluation: Evaluation) -> Calibration | None:
    """Calibrate the spreads on the held-out errors, or return None if those are too few."""
    point_count = len(evaluation.targets)
    if not point_count:
        return None
    estimate = Estimate(evaluation.predictions, evaluation.spreads, evaluation.spreads)
    # Each observation was held out alone, so each counts as a separate gap.
    gap_indices = np.arange(point_count)
    return Calibration.fit(estimate.compute_nonconformity(evaluation.targets), gap_indices)


def _create_report(result: CurveFitResult, method: str, transform: OutputTransform) -> CurveReport:
    """Summarise the held-out errors in the user's units."""
    evaluation = result.evaluation
    report = CurveReport(
        method=method,
        held_out=len(evaluation.targets),
        mae=np.nan,
        rmse=np.nan,
        note="" if result.rejected_network is None else _FALLBACK_NOTE,
    )
    if report["held_out"]:
        targets = transform.scale.inverse(evaluation.targets)
        predictions = transform.compute_expectation(evaluation.predictions, evaluation.variances)
        report["mae"] = metrics.mae(targets, predictions)
        report["rmse"] = metrics.rmse(targets, predictions)
    return report
