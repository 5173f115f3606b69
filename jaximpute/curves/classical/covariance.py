"""Functional principal component analysis by PACE, FACE and mFPCA.

The three differ only in how they estimate the covariance. Each is tuned on held-out observations
of the validation curves, and then refitted to all curves. Without a `prior`, each is as published.
With one, it takes curves minus the prior's mean, and may refit its variances by maximum likelihood.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import linalg, sparse
from scipy.interpolate import BSpline

from jaximpute.curves.classical.gaussian import MIN_NOISE_VARIANCE, GaussianCurves
from jaximpute.curves.classical.lbfgs import minimize_lbfgs
from jaximpute.curves.classical.likelihood import Likelihood
from jaximpute.curves.classical.smoothing import (
    SLOPE_RIDGE,
    compute_kernel_moments,
    compute_time_resolution,
    fit_mean_curve,
    list_bandwidths,
)
from jaximpute.curves.data import CurveProblem, Curves
from jaximpute.curves.interpolation import create_interpolation_matrix

# The refit by maximum likelihood rotates only this many leading components, since it would overfit
# the others. It uses about `_MAX_REFIT_PAIRS` within-subject pairs of observations.
_MAX_ROTATED_COMPONENTS = 10
_MAX_REFIT_PAIRS = 100_000
# The candidate factors on the moment estimate of the noise variance.
_NOISE_FACTORS = (1, 0.5, 2, 4)
_FACE_BASIS_SIZES = (10, 20, 35)
_FACE_PENALTIES = (0.01, 1, 100)
_MFPCA_BASIS_SIZES_AND_RANKS = ((6, 2), (10, 4), (20, 12), (35, 24))


class Moments(NamedTuple):
    """The empirical moments of sparse curves, binned linearly onto the grid.

    Attributes:
      curves: The curves themselves.
      mean: The smoothed mean curve. The residuals are the observations minus this.
      products: The sum of the products of two different residuals of one subject.
      counts: The number of terms in `products`.
      residual_variance: The residuals' mean square.
      density: The fraction of the observations at each grid point.
    """

    curves: Curves
    mean: Float[np.ndarray, "grid"]
    products: Float[np.ndarray, "grid grid"]
    counts: Float[np.ndarray, "grid grid"]
    residual_variance: float
    density: Float[np.ndarray, "grid"]

    @classmethod
    def from_curves(cls, curves: Curves, grid_size: int) -> Moments:
        """Compute the moments of `curves` on a grid of `grid_size` points."""
        mean = fit_mean_curve(curves, grid_size)
        interpolation_matrix = create_interpolation_matrix(curves.times[curves.present], grid_size)
        residuals = curves.values[curves.present] - interpolation_matrix @ mean
        subject = np.nonzero(curves.present)[0]
        ones = np.ones(len(subject))
        subject_indicators = sparse.csr_array((ones, (subject, np.arange(len(subject)))))

        def sum_pair_products(values: Float[np.ndarray, "observations"]) -> np.ndarray:
            binned = sparse.diags_array(values) @ interpolation_matrix
            subject_sums = (subject_indicators @ binned).toarray()
            # The second term removes each observation's product with itself.
            return subject_sums.T @ subject_sums - (binned.T @ binned).toarray()

        counts = sum_pair_products(ones)
        # In a cell without pairs the subtraction leaves rounding error, which a smoother would fit.
        has_pairs = counts > 1e-9
        return cls(
            curves=curves,
            mean=mean,
            products=sum_pair_products(residuals) * has_pairs,
            counts=counts * has_pairs,
            residual_variance=(residuals**2).mean(),
            density=interpolation_matrix.mean(0),
        )

    def create_model(
        self, covariance: Float[np.ndarray, "grid grid"], noise_factor: float = 1.0
    ) -> GaussianCurves:
        """Create a model whose noise is `noise_factor` times the variance beyond `covariance`."""
        excess_variance = self.residual_variance - self.density @ covariance.diagonal()
        # Sampling error can make the excess close to zero, or negative.
        noise = max(excess_variance, 0.01 * self.residual_variance)
        return GaussianCurves.from_covariance(self.mean, covariance, noise_factor * noise)


# One of the `estimate_*` functions, with every argument but the moments bound.
Estimator = Callable[..., GaussianCurves]


def fit_pace(problem: CurveProblem, prior: GaussianCurves | None = None) -> GaussianCurves:
    """Tune and fit PACE.

    Args:
      problem: The curves. If there is a `prior`, its mean has been subtracted from them.
      prior: Supplies the noise model for a refit of the variances by maximum likelihood.

    Returns:
      The fitted model.
    """
    estimators = [
        functools.partial(estimate_pace, bandwidth=bandwidth)
        for bandwidth in list_bandwidths(problem.train)
    ]
    return _tune_and_fit(problem, estimators, prior, tune_variances=True)


def fit_face(problem: CurveProblem, prior: GaussianCurves | None = None) -> GaussianCurves:
    """Tune and fit FACE. The arguments and the result are as for `fit_pace`."""
    max_basis_size = _compute_max_basis_size(problem.train)
    basis_sizes = sorted({min(size, max_basis_size) for size in _FACE_BASIS_SIZES})
    estimators = [
        functools.partial(estimate_face, basis_size=basis_size, penalty=penalty)
        for basis_size, penalty in itertools.product(basis_sizes, _FACE_PENALTIES)
    ]
    return _tune_and_fit(problem, estimators, prior, tune_variances=True)


def fit_mfpca(problem: CurveProblem, prior: GaussianCurves | None = None) -> GaussianCurves:
    """Tune and fit mFPCA. The arguments and the result are as for `fit_pace`."""
    max_basis_size = _compute_max_basis_size(problem.train)
    settings = {
        (min(basis_size, max_basis_size), min(rank, max_basis_size))
        for basis_size, rank in _MFPCA_BASIS_SIZES_AND_RANKS
    }
    estimators = [
        functools.partial(estimate_mfpca, basis_size=basis_size, rank=rank)
        for basis_size, rank in sorted(settings)
    ]
    # Its variances are maximum likelihood estimates already.
    return _tune_and_fit(problem, estimators, prior, tune_variances=False)


def estimate_pace(moments: Moments, bandwidth: float, noise_factor: float = 1.0) -> GaussianCurves:
    """Smooth the covariance by local linear regression (Yao, Mueller and Wang, 2005).

    Args:
      moments: The products of residuals to smooth.
      bandwidth: The standard deviation of the Gaussian kernel.
      noise_factor: Multiplies the estimated noise variance.

    Returns:
      The model with the smoothed covariance.
    """
    kernel = compute_kernel_moments(len(moments.mean), bandwidth)
    # The powers of the row and column offsets in the regressors: the intercept and two slopes.
    powers = [(0, 0), (1, 0), (0, 1)]
    normal_matrix = np.empty((3, 3, *moments.counts.shape))
    targets = np.empty((3, 1, *moments.counts.shape))
    for i, (row_power, column_power) in enumerate(powers):
        targets[i] = kernel[row_power] @ moments.products @ kernel[column_power].T
        for j, (other_row_power, other_column_power) in enumerate(powers):
            row_kernel = kernel[row_power + other_row_power]
            column_kernel = kernel[column_power + other_column_power]
            normal_matrix[i, j] = row_kernel @ moments.counts @ column_kernel.T

    ridge = np.diag([0, SLOPE_RIDGE, SLOPE_RIDGE])[..., None, None] * normal_matrix[0, 0]
    jitter = 1e-30 * np.eye(3)[..., None, None]
    normal_matrix += ridge + jitter
    coefficients = np.linalg.solve(
        np.moveaxis(normal_matrix, (0, 1), (2, 3)), np.moveaxis(targets, (0, 1), (2, 3))
    )
    return moments.create_model(coefficients[..., 0, 0], noise_factor)


def estimate_face(
    moments: Moments, basis_size: int, penalty: float, noise_factor: float = 1.0
) -> GaussianCurves:
    """Smooth the covariance with a penalised tensor-product spline (Xiao et al., 2018).

    Args:
      moments: The products of residuals to smooth.
      basis_size: The number of B-splines along each axis.
      penalty: The weight on the coefficients' second differences, relative to the data.
      noise_factor: Multiplies the estimated noise variance.

    Returns:
      The model with the smoothed covariance.
    """
    grid_size = len(moments.mean)
    basis = _create_spline_basis(grid_size, basis_size)
    basis_products = (basis[:, :, None] * basis[:, None]).reshape(grid_size, -1)
    gram_tensor = (basis_products.T @ moments.counts @ basis_products).reshape([basis_size] * 4)
    normal_matrix = gram_tensor.swapaxes(1, 2).reshape(basis_size**2, -1)

    identity = np.eye(basis_size)
    second_differences = np.diff(identity, 2, axis=0)
    axis_roughness = second_differences.T @ second_differences
    roughness = np.kron(axis_roughness, identity) + np.kron(identity, axis_roughness)
    data_weight = normal_matrix.diagonal().mean() + 1e-9
    normal_matrix += data_weight * (penalty * roughness + 1e-6 * np.eye(basis_size**2))

    targets = (basis.T @ moments.products @ basis).ravel()
    coefficients = linalg.solve(normal_matrix, targets, assume_a="pos")
    covariance = basis @ coefficients.reshape(basis_size, basis_size) @ basis.T
    return moments.create_model(covariance, noise_factor)


def estimate_mfpca(moments: Moments, basis_size: int, rank: int) -> GaussianCurves:
    """Fit a low-rank spline covariance by maximum likelihood (Peng and Paul, 2009).

    Args:
      moments: The curves, and the moments from which FACE gives the initial estimate.
      basis_size: The number of B-splines in each component.
      rank: The number of components.

    Returns:
      The fitted model.
    """
    grid_size = len(moments.mean)
    face_model = estimate_face(moments, basis_size, penalty=0.1)
    basis = np.linalg.qr(_create_spline_basis(grid_size, basis_size)).Q * grid_size**0.5
    coefficients = basis.T @ face_model.factor[:, :rank] / grid_size
    coefficients = np.pad(coefficients, ((0, 0), (0, rank - coefficients.shape[1])))
    # A component that is exactly zero has no gradient.
    coefficients = coefficients + 0.01 * np.eye(basis_size, rank)
    initial_model = face_model._replace(factor=basis @ coefficients)

    likelihood = Likelihood(moments.curves, grid_size)
    # Small problems are cheap, and more often ill-conditioned, so they get more iterations.
    max_iterations = round(12 * np.clip(20_000 / len(likelihood.values), 1, 8))
    is_free = np.ones((basis_size, rank), bool)
    return _maximize_likelihood(likelihood, initial_model, basis, is_free, max_iterations)


def _tune_and_fit(
    problem: CurveProblem,
    estimators: Sequence[Estimator],
    prior: GaussianCurves | None,
    *,
    tune_variances: bool,
) -> GaussianCurves:
    """Select the estimator with the lowest validation error, and apply it to all curves.

    With `tune_variances`, the noise factor is selected next. If there is a `prior`, each
    estimator's refit by maximum likelihood is then a candidate too.
    """
    train_moments = Moments.from_curves(problem.train, problem.grid)
    held_out = problem.held_out_points

    def compute_validation_error(estimator: Estimator) -> float:
        model = estimator(train_moments)
        return held_out.compute_mse(model.compute_means(held_out.context))

    best_estimator = min(estimators, key=compute_validation_error)
    if tune_variances:
        candidates = [
            functools.partial(best_estimator, noise_factor=factor) for factor in _NOISE_FACTORS
        ]
        if prior is not None:
            # The refit does not always win: with thousands of subjects the moments are precise,
            # and the likelihood only adds the assumption of normality.
            candidates += [
                functools.partial(_refit_variances, estimator, prior) for estimator in estimators
            ]
        best_estimator = min(candidates, key=compute_validation_error)
    return best_estimator(Moments.from_curves(problem.all_curves, problem.grid))


def _refit_variances(
    estimator: Estimator, prior: GaussianCurves, moments: Moments
) -> GaussianCurves:
    """Apply `estimator`, then rescale and rotate its components by maximum likelihood.

    Smoothed moments estimate the span of the components much better than their variances, or that
    of the noise. The noise starts from that of `prior`.
    """
    factor = estimator(moments).factor
    grid_size, rank = factor.shape
    initial_model = prior._replace(mean=np.zeros(grid_size), factor=factor)
    basis = factor / (np.sqrt(np.mean(factor**2, 0)) + 1e-12)
    is_free = np.eye(rank, dtype=bool)
    is_free[:_MAX_ROTATED_COMPONENTS, :_MAX_ROTATED_COMPONENTS] = True
    likelihood = Likelihood(moments.curves, grid_size, _MAX_REFIT_PAIRS)
    return _maximize_likelihood(likelihood, initial_model, basis, is_free, max_iterations=20)


def _maximize_likelihood(
    likelihood: Likelihood,
    initial_model: GaussianCurves,
    basis: Float[np.ndarray, "grid size"],
    is_free: Bool[np.ndarray, "size rank"],
    max_iterations: int,
) -> GaussianCurves:
    """Fit the noise variance and the factor of `initial_model` by maximum likelihood.

    The factor is ``basis @ coefficients``, where `basis` has orthogonal columns of mean square 1.
    Only the coefficients that `is_free` selects may change.
    """
    residuals = likelihood.values - likelihood.interpolation_matrix @ initial_model.mean
    initial_noise = likelihood.interpolation_matrix @ initial_model.noise_by_time
    noise_shape = initial_noise / initial_model.noise
    initial_coefficients = basis.T @ initial_model.factor / len(basis)

    def unpack_point(point: np.ndarray) -> tuple[np.ndarray, float]:
        coefficients = initial_coefficients.copy()
        coefficients[is_free] = point[1:]
        noise = MIN_NOISE_VARIANCE + np.exp(min(point[0], 5))
        return basis @ coefficients, noise

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        factor, noise = unpack_point(point)
        terms = likelihood.evaluate(residuals, factor @ factor.T, noise * noise_shape)
        covariance_gradient, noise_gradient = likelihood.compute_gradients(terms)
        log_noise_gradient = noise_gradient @ noise_shape * (noise - MIN_NOISE_VARIANCE)
        coefficient_gradient = basis.T @ (2 * covariance_gradient @ factor)
        gradient = np.append(log_noise_gradient, coefficient_gradient[is_free])
        return terms.loss / len(residuals), gradient / len(residuals)

    initial_point = np.append(np.log(initial_model.noise), initial_coefficients[is_free])
    solution = minimize_lbfgs(compute_objective, initial_point, max_iterations, tolerance=1e-7)
    factor, noise = unpack_point(solution)
    return GaussianCurves.from_covariance(initial_model.mean, factor @ factor.T, noise)


def _create_spline_basis(grid_size: int, basis_size: int) -> Float[np.ndarray, "grid size"]:
    """Evaluate cubic B-splines with uniform knots on the grid."""
    knots = np.arange(-3, basis_size + 1) / (basis_size - 3)
    return BSpline.design_matrix(np.linspace(0, 1, grid_size), knots, 3).toarray()


def _compute_max_basis_size(curves: Curves) -> int:
    """Return the number of B-splines that the observed times determine, and at least 4."""
    return max(4, round(1 / compute_time_resolution(curves)) + 1)
