"""The data and the metrics of a curve study at one density."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.curves.data import CurveModel, CurveProblem, Curves
from jaximpute.experiments.study import ResultRow

# SAND's authors report errors times this factor.
SCORE_SCALE = 1000

GridCurves = Float[np.ndarray, "curves grid"]


class CurveBenchmark(NamedTuple):
    """Training, validation and test curves in their original units, and how to score estimates.

    Attributes:
      density: The number of observations per curve, as a key of `datasets.curves.DENSITIES`.
      problem: The training and validation curves, and the grid size.
      test: The observations of the test curves.
      compute_errors: Maps estimates of the test curves to each curve's error, by metric.
      true_curves: The test curves without noise, if they are known.
    """

    density: str
    problem: CurveProblem
    test: Curves
    compute_errors: Callable[[GridCurves], Mapping[str, Float[np.ndarray, "curves"]]]
    true_curves: GridCurves | None = None

    def standardise_problem(self, seed: int = 0) -> CurveProblem:
        """Return the problem to fit, standardised by the training observations."""
        train = self._standardise_curves(self.problem.train)
        validation = self._standardise_curves(self.problem.validation)
        return CurveProblem(train, validation, self.problem.grid, seed)

    def predict_curves(self, model: CurveModel, curve_count: int | None = None) -> GridCurves:
        """Estimate the first `curve_count` test curves, or all of them, in the original units."""
        observations = self._standardise_curves(self.test.take(slice(curve_count)))
        mean, deviation = self._compute_mean_and_std()
        return mean + deviation * model.estimate(observations).curves

    def score_estimates(self, method: str, seed: int, estimates: GridCurves) -> Iterator[ResultRow]:
        """Yield each metric's mean and standard error over the test curves, times 1000."""
        setting = format_setting(self.density)
        for metric, errors in self.compute_errors(estimates).items():
            standard_error = SCORE_SCALE * errors.std() / len(errors) ** 0.5
            yield ResultRow(method, setting, seed, metric, SCORE_SCALE * errors.mean())
            yield ResultRow(method, setting, seed, f"{metric}_se", standard_error)

    def _standardise_curves(self, curves: Curves) -> Curves:
        """Standardise the observations of `curves`, keeping the padding at 0."""
        mean, deviation = self._compute_mean_and_std()
        return curves._replace(values=(curves.values - mean) / deviation * curves.present)

    def _compute_mean_and_std(self) -> tuple[float, float]:
        train = self.problem.train
        observations = train.values[train.present]
        return observations.mean(), observations.std()


def format_setting(density: str) -> str:
    """Return the value of the results' ``setting`` column for `density`."""
    return f"points={density}"
