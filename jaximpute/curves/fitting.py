"""Fitting a curve method by name, and evaluating it on subjects that took no part in the fit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute import registry
from jaximpute.calibration.comparison import compute_paired_z_scores
from jaximpute.curves.classical import prior
from jaximpute.curves.classical.gaussian import GaussianCurves
from jaximpute.curves.data import CurveModel, CurveProblem, Curves, HeldOutPoints
from jaximpute.curves.interpolation import interpolate_curves
from jaximpute.registry import FitOptions

if TYPE_CHECKING:
    from jaximpute.curves.network import CurveNetwork

_FOLD_COUNT = 5
# This many test subjects suffice for calibration. With fewer, a Gaussian model is cross-validated
# instead, on only as many folds as reach this count.
_SUFFICIENT_TEST_SUBJECTS = 400
# The within-subject pairs for the prior of a method that estimates its own components.
_MAX_AUXILIARY_PRIOR_PAIRS = 600_000
# With fewer validation subjects than this, a standard error is itself unreliable.
_MIN_SUBJECTS_FOR_ONE_STANDARD_ERROR = 100

# Fits curves, and returns the model and its prior.
GaussianFitFunction = Callable[[Curves], tuple[GaussianCurves, GaussianCurves]]


class Evaluation(NamedTuple):
    """Leave-one-out predictions for test subjects, in standardised units.

    Attributes:
      targets: The held-out observations.
      predictions: The model's predictions of them.
      spreads: The uncalibrated scale of each prediction's error.
      variances: The posterior variance of the curve there, or 0 if the model has no prior.
    """

    targets: Float[np.ndarray, "points"]
    predictions: Float[np.ndarray, "points"]
    spreads: Float[np.ndarray, "points"]
    variances: Float[np.ndarray, "points"]

    @classmethod
    def create_empty(cls) -> Evaluation:
        """Create an evaluation without observations."""
        return cls(*np.zeros((len(cls._fields), 0)))


class CurveFitResult(NamedTuple):
    """A fitted method.

    Attributes:
      model: Predicts the curves.
      evaluation: Its predictions for subjects that it was not fitted to.
      prior: The Gaussian model of the curves' uncertainty, if the method has one.
      rejected_network: A trained network that did not beat its prior, which replaced it as `model`.
    """

    model: CurveModel
    evaluation: Evaluation
    prior: GaussianCurves | None = None
    rejected_network: CurveNetwork | None = None


def fit_curves(
    curves: Curves,
    grid_size: int,
    options: FitOptions,
    initial_network: CurveNetwork | None = None,
) -> CurveFitResult:
    """Fit a method, and evaluate it on test subjects.

    If the test subjects would be too few and the model is Gaussian, it is fitted to all subjects
    and evaluated by cross-validation.

    Args:
      curves: Standardised curves.
      grid_size: The number of points to predict curves at.
      options: The method, and how to train it.
      initial_network: A network to fine-tune. It keeps its architecture and its prior parameters.

    Returns:
      The model and its evaluation.
    """
    rng = np.random.default_rng(options.seed % 2**32)
    curves = curves.take(rng.permutation(np.flatnonzero(curves.present.any(1))))
    subject_count = len(curves.times)
    test_count = max(subject_count // 10, min(subject_count // _FOLD_COUNT, 200))
    test_curves = curves.take(slice(test_count))
    train_curves = curves.take(slice(test_count, None))
    needs_cross_validation = test_count < _SUFFICIENT_TEST_SUBJECTS

    if options.method in registry.CURVE_GAUSSIAN_METHODS:
        fit_method = functools.partial(_fit_fpca, grid_size=grid_size, method=options.method)
        if needs_cross_validation:
            model, gaussian = fit_method(curves)
            return CurveFitResult(model, _cross_validate(curves, fit_method), gaussian)
        model, gaussian = fit_method(train_curves)
        return CurveFitResult(model, evaluate_model(test_curves, model, gaussian), gaussian)

    problem = _split_validation(train_curves, grid_size, options.seed)
    if options.method in registry.CURVE_CLASSICAL_METHODS:
        model = registry.load_method(options.method, registry.CURVE_CLASSICAL_METHODS)(problem)
        return CurveFitResult(model, evaluate_model(test_curves, model))

    network, network_prior = _train_network(problem, options, initial_network)
    if network_prior is None or _is_significantly_better(network, network_prior, problem):
        evaluation = evaluate_model(test_curves, network, network_prior)
        return CurveFitResult(network, evaluation, network_prior)

    if needs_cross_validation:
        fit_prior = functools.partial(_fit_prior_as_model, grid_size=grid_size)
        model, gaussian = fit_prior(curves)
        return CurveFitResult(model, _cross_validate(curves, fit_prior), gaussian, network)
    evaluation = evaluate_model(test_curves, network_prior, network_prior)
    return CurveFitResult(network_prior, evaluation, network_prior, network)


def evaluate_model(
    curves: Curves, model: CurveModel, gaussian: GaussianCurves | None = None
) -> Evaluation:
    """Predict observations of `curves`, each from the other observations of its subject.

    Args:
      curves: The test subjects.
      model: Gives the predictions and their spreads.
      gaussian: The prior that gives the curves' variances, if there is one.

    Returns:
      The predictions of a sample of the observations.
    """
    if not len(curves.times):
        return Evaluation.create_empty()
    held_out = HeldOutPoints.from_curves(curves)
    estimate = model.estimate(held_out.context)
    variances = np.zeros_like(estimate.curves)
    if gaussian is not None:
        _, variances = gaussian.compute_moments(held_out.context)
    return Evaluation(
        targets=held_out.values,
        predictions=held_out.interpolate(estimate.curves),
        spreads=held_out.interpolate(estimate.spread),
        variances=held_out.interpolate(variances),
    )


def _split_validation(curves: Curves, grid_size: int, seed: int = 0) -> CurveProblem:
    """Split shuffled `curves` into training and validation subjects."""
    subject_count = len(curves.times)
    validation_count = max(1, subject_count // 10, min(subject_count // 4, 200))
    return CurveProblem(
        train=curves.take(slice(validation_count, None)),
        validation=curves.take(slice(validation_count)),
        grid=grid_size,
        seed=seed,
    )


def _train_network(
    problem: CurveProblem, options: FitOptions, initial_network: CurveNetwork | None
) -> tuple[CurveNetwork, GaussianCurves | None]:
    """Train a network, and return it with its Gaussian prior if its recipe has one."""
    # These import JAX, which the classical methods do not need.
    from jaximpute.curves.network import create_curve_design, fit_curve_networks
    from jaximpute.network import default_size
    from jaximpute.training.fit_options import apply_fit_options, get_loop_arguments

    method = options.custom_design or options.method
    design_function = registry.load_method(method, registry.CURVE_NETWORKS)
    model, recipe = design_function(problem, options.size or default_size())
    prior_params = None
    if initial_network is not None:
        model = initial_network.model
        prior_params = initial_network.prior_params
    design = create_curve_design(model, recipe, problem, prior_params)
    design = apply_fit_options(design, options, initial_network)

    gaussian = None
    if design.recipe.starts_from_gaussian:
        gaussian = prior.fit_gaussian_prior(problem.all_curves, problem.grid)
    loop_arguments = get_loop_arguments(options, options.method, initial_network)
    (network,) = fit_curve_networks(
        design.model, design.recipe, problem, gaussian, **loop_arguments
    )
    return network, gaussian


def _fit_fpca(curves: Curves, grid_size: int, method: str) -> tuple[GaussianCurves, GaussianCurves]:
    """Fit PACE, FACE or mFPCA, and return the model and its prior.

    The method estimates the components and the noise variance. The prior supplies the mean, the
    covariates' effects, and the noise's dependence on time and level.
    """
    gaussian = prior.fit_gaussian_prior(curves, grid_size, _MAX_AUXILIARY_PRIOR_PAIRS)
    means = interpolate_curves(gaussian.compute_prior_means(curves), curves.times)
    residuals = Curves(curves.times, (curves.values - means) * curves.present, curves.present)
    fit_method = registry.load_method(method, registry.CURVE_CLASSICAL_METHODS)
    residual_model = fit_method(_split_validation(residuals, grid_size), gaussian)
    return gaussian._replace(factor=residual_model.factor, noise=residual_model.noise), gaussian


def _fit_prior_as_model(curves: Curves, grid_size: int) -> tuple[GaussianCurves, GaussianCurves]:
    """Fit the Gaussian prior, and return it as both the model and the prior."""
    gaussian = prior.fit_gaussian_prior(curves, grid_size)
    return gaussian, gaussian


def _cross_validate(curves: Curves, fit_method: GaussianFitFunction) -> Evaluation:
    """Evaluate each fold of subjects under the model that `fit_method` fits to the other folds."""
    subjects = np.arange(len(curves.times))
    # A fit needs at least two subjects.
    if len(subjects) < 3:
        return Evaluation.create_empty()
    folds = np.array_split(subjects, min(_FOLD_COUNT, len(subjects)))
    evaluated_fold_count = math.ceil(_SUFFICIENT_TEST_SUBJECTS / len(folds[0]))
    evaluations = []
    for fold in folds[:evaluated_fold_count]:
        model, gaussian = fit_method(curves.take(np.delete(subjects, fold)))
        evaluations.append(evaluate_model(curves.take(fold), model, gaussian))
    return Evaluation._make(np.concatenate(field) for field in zip(*evaluations, strict=True))


def _is_significantly_better(
    model: CurveModel, baseline: CurveModel, problem: CurveProblem
) -> bool:
    """Return whether `model` has a lower validation error than `baseline`.

    The difference must exceed one standard error over subjects, or two if the subjects are few.
    """
    held_out = problem.held_out_points
    model_errors = held_out.compute_squared_errors(model.estimate(held_out.context).curves)
    baseline_errors = held_out.compute_squared_errors(baseline.estimate(held_out.context).curves)
    z_score = compute_paired_z_scores(baseline_errors - model_errors, held_out.subject)[0]
    subject_count = np.max(held_out.subject) + 1
    min_z_score = 1 if subject_count >= _MIN_SUBJECTS_FOR_ONE_STANDARD_ERROR else 2
    return bool(z_score > min_z_score)
