"""A trained curve network, and its training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaximpute.curves.classical.gaussian import GaussianCurves, count_leading_components
from jaximpute.curves.classical.smoothing import BANDWIDTHS, compute_kernel_moments
from jaximpute.curves.data import CurveEstimate, CurveProblem, Curves, HeldOutPoints
from jaximpute.curves.task import (
    PRIOR_PARAMS_KEY,
    CurveData,
    CurveNet,
    CurveRecipe,
    CurveTask,
    predict_curves,
)
from jaximpute.registry import History
from jaximpute.training.code_digest import isolate_checkpoints
from jaximpute.training.hyperparameters import Design
from jaximpute.training.precision import PrecisionPolicy
from jaximpute.training.recipe import RecipeTask
from jaximpute.training.stages import train_stages
from jaximpute.training.task import PyTree

# A network keeps the components of its prior that explain this fraction of the variance.
_PRIOR_VARIANCE_FRACTION = 0.9999
_MAX_PRIOR_RANK = 48
_POST_SMOOTHER_BANDWIDTHS = BANDWIDTHS[:5]
_MAX_POST_SMOOTHER_SUBJECTS = 2000


class CurveNetwork(NamedTuple):
    """A curve model with its trained parameters.

    Attributes:
      model: The Flax module.
      params: Its parameters.
      output_mean: The mean of the outputs, if there is a `smoother`.
      smoother: A projection that is applied to each output's deviation from `output_mean`.
      history: The log of the training.
    """

    model: CurveNet
    params: PyTree
    output_mean: Float[np.ndarray, "grid"] | None = None
    smoother: Float[np.ndarray, "grid grid"] | None = None
    history: History = ()

    @property
    def prior_params(self) -> PyTree:
        """The arrays of the model's Gaussian prior, or None if it has no prior."""
        return self.params.get(PRIOR_PARAMS_KEY)

    def estimate(self, curves: Curves) -> CurveEstimate:
        """Apply the model to standardised `curves`, and then the smoother if there is one."""
        estimate = predict_curves(self.model, self.params, curves)
        if self.output_mean is None or self.smoother is None:
            return estimate
        smoothed = _project_curves(estimate.curves, self.output_mean, self.smoother)
        return estimate._replace(curves=smoothed)

    def compute_param_shapes(self) -> PyTree:
        """Return the shapes of the parameters that the model's `init` creates."""
        prior = self.prior_params
        covariates = None
        if prior and "effects" in prior:
            covariates = np.zeros((1, prior["effects"].shape[1]))
        zeros = np.zeros((1, 2))
        batch = CurveData.from_curves(Curves(zeros, zeros, zeros > 0, covariates)).curves
        return jax.eval_shape(self.model.init, jax.random.key(0), batch, None, prior)["params"]

    def fit_post_smoother(self, problem: CurveProblem) -> CurveNetwork:
        """Fit PACE to the network's outputs, as if they were completely observed curves.

        Args:
          problem: The training curves give the covariance, and the validation curves select the
            bandwidth that smooths it.

        Returns:
          A network that projects its outputs onto the smoothed covariance's leading components.
        """
        outputs = self.estimate(problem.train.take(slice(_MAX_POST_SMOOTHER_SUBJECTS))).curves
        output_mean = outputs.mean(0)
        scatter_matrix = (outputs - output_mean).T @ (outputs - output_mean)
        projections = []
        for bandwidth in _POST_SMOOTHER_BANDWIDTHS:
            kernel = compute_kernel_moments(problem.grid, bandwidth)[0]
            kernel = kernel / kernel.sum(1, keepdims=True)
            smoothed = GaussianCurves.from_covariance(
                output_mean, kernel @ scatter_matrix @ kernel.T, noise=0
            )
            components, _ = np.linalg.qr(smoothed.factor)
            projections.append(components @ components.T)

        held_out = problem.held_out_points
        validation_outputs = self.estimate(held_out.context).curves

        def compute_validation_error(projection: np.ndarray) -> float:
            smoothed_outputs = _project_curves(validation_outputs, output_mean, projection)
            return held_out.compute_mse(smoothed_outputs)

        smoother = min(projections, key=compute_validation_error)
        return self._replace(output_mean=output_mean, smoother=smoother)


def create_curve_design(
    model: CurveNet, recipe: CurveRecipe, problem: CurveProblem, prior_params: PyTree = None
) -> Design:
    """Combine a model and its recipe into a `Design`, which hyperparameters can modify.

    Args:
      model: The network.
      recipe: How to train it.
      problem: Supplies the shapes of the data.
      prior_params: The prior of a network that is to be fine-tuned.

    Returns:
      The design.
    """
    if prior_params is None:
        # A design needs only shapes. With a placeholder, an invalid hyperparameter is reported
        # before the prior is fitted.
        placeholder = GaussianCurves(np.zeros(problem.grid), np.eye(problem.grid, 2), noise=1.0)
        prior_params = get_prior_params(placeholder)

    def create_stages(model: CurveNet, recipe: CurveRecipe) -> list[tuple[RecipeTask, PyTree]]:
        prior = prior_params if recipe.starts_from_gaussian else None
        data = CurveData.from_curves(problem.train.take(slice(1)), prior)
        return [(CurveTask(model, recipe), data)]

    return Design(model, recipe, create_stages)


def fit_curve_networks(
    model: CurveNet,
    recipe: CurveRecipe,
    problem: CurveProblem,
    prior: GaussianCurves | None = None,
    *,
    seeds: Sequence[int],
    patience: int | None = None,
    **options: Any,
) -> list[CurveNetwork]:
    """Train one network per seed, all in the same program.

    Args:
      model: The network.
      recipe: How to train it.
      problem: The training and validation curves.
      prior: The fitted Gaussian model, if the recipe has `starts_from_gaussian`.
      seeds: The seeds of the initialisation and the sampling.
      patience: Stop after this many rounds without a better validation score.
      **options: Passed to `train_stages`.

    Returns:
      The trained networks, in the order of `seeds`.
    """
    prior_params = None if prior is None else get_prior_params(prior)
    data = CurveData.from_curves(problem.train, prior_params)
    validation = HeldOutPoints.from_curves(problem.validation, recipe.validation_points)
    options = isolate_checkpoints(options, create_curve_design(model, recipe, problem))
    options |= {"batch_size": recipe.batch_size, "seeds": seeds, "patience": patience}
    stages = [(CurveTask(model, recipe), recipe.steps)]
    results = train_stages(stages, data, validation, PrecisionPolicy("float32"), **options)

    networks = [CurveNetwork(model, params, history=history) for params, history in results]
    if recipe.post_smooth:
        return [network.fit_post_smoother(problem) for network in networks]
    return networks


def get_prior_params(prior: GaussianCurves) -> dict[str, np.ndarray]:
    """Return the arrays that a network stores of `prior`. Truncated components count as noise."""
    component_variances = (prior.factor**2).sum(0)
    rank = count_leading_components(component_variances, _PRIOR_VARIANCE_FRACTION)
    rank = min(rank, _MAX_PRIOR_RANK)
    params = {
        "mean": prior.mean,
        "factor": prior.factor[:, :rank],
        "noise": prior.noise_by_time + (prior.factor[:, rank:] ** 2).sum(1),
    }
    if prior.effects is not None:
        params["effects"] = prior.effects
    return params


def _project_curves(
    curves: Float[np.ndarray, "subjects grid"],
    mean: Float[np.ndarray, "grid"],
    projection: Float[np.ndarray, "grid grid"],
) -> Float[np.ndarray, "subjects grid"]:
    """Apply `projection` to each curve's deviation from `mean`."""
    return mean + (curves - mean) @ projection
