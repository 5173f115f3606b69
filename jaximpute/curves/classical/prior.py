"""The Gaussian prior: the first stage of `sand`, and the source of bands, draws and effects.

A curve is the sum of a mean, its covariates' effects, a few smooth components, and a stationary
process with a time-varying amplitude. Each function has its own smoothness prior, selected by the
evidence (the marginal likelihood), which also removes any term that the data do not support. The
functions' posterior uncertainty is added to the covariance, so that bands widen for a small study.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaximpute.curves.classical.covariance import Moments, estimate_face
from jaximpute.curves.classical.gaussian import (
    MIN_NOISE_VARIANCE,
    GaussianCurves,
    compute_noise_factors,
)
from jaximpute.curves.classical.latent import (
    GaussianLatent,
    maximize_posterior,
    select_smoothness_prior,
)
from jaximpute.curves.classical.likelihood import MAX_PAIRS, Likelihood, LikelihoodTerms
from jaximpute.curves.classical.noise import (
    compute_noise_variance,
    compute_noise_variance_vjp,
    create_log_noise_latent,
    estimate_noise_growth,
)
from jaximpute.curves.classical.smoothing import compute_time_resolution, fit_mean_curve
from jaximpute.curves.classical.spectrum import SpectralProcess
from jaximpute.curves.data import Curves
from jaximpute.curves.interpolation import interpolate_table

_MAX_COMPONENTS = 6
_MAX_ROUNDS = 10
_ITERATIONS_PER_ROUND = 12
# A fit has converged when a round's gain in log evidence is below either tolerance.
_TOLERANCE = 1.0
_TOLERANCE_PER_OBSERVATION = 1e-4
# A simpler model is abandoned if its log evidence is this much lower after one round.
_MAX_LOG_EVIDENCE_DEFICIT = 30
# Each prior is selected on the same data, so posterior standard deviations are too small by about
# this factor.
_UNCERTAINTY_INFLATION = 1.1
# The floor on the observations' variance at any time, as a fraction of its mean.
_VARIANCE_FLOOR_FRACTION = 0.1
# By chance alone, a rough estimate of that variance can cross-validate better than a smooth one by
# this many observations' squared errors.
_CHANCE_ERROR_REDUCTION = 15

_get_log_evidence = operator.attrgetter("log_evidence")


class Parameters[Leaf](NamedTuple):
    """One `Leaf` for each of the model's latent vectors: the latent, its value or its gradient.

    Attributes:
      effects: The mean comes first, as the effect of a covariate that is always 1.
      components: The smooth components, each scaled by its standard deviation.
      log_noise: The log noise variance over time.
      log_spectrum: The log spectrum of the stationary process. None if there is no process.
    """

    effects: list[Leaf]
    components: list[Leaf]
    log_noise: Leaf
    log_spectrum: Leaf | None

    def flatten(self) -> list[Leaf]:
        """Return the leaves as one list."""
        leaves = [*self.effects, *self.components, self.log_noise]
        if self.log_spectrum is not None:
            leaves.append(self.log_spectrum)
        return leaves

    def unflatten[NewLeaf](self, leaves: list[NewLeaf]) -> Parameters[NewLeaf]:
        """Return `leaves`, which are in the order of `flatten`, with this structure."""
        effect_count = len(self.effects)
        noise_index = effect_count + len(self.components)
        return Parameters(
            effects=leaves[:effect_count],
            components=leaves[effect_count:noise_index],
            log_noise=leaves[noise_index],
            log_spectrum=None if self.log_spectrum is None else leaves[-1],
        )


class FitState(NamedTuple):
    """The model while it is being fitted.

    Attributes:
      latents: The estimates and their priors.
      noise_growth: The slope of the log noise variance against the curve's level.
      levels: The curve's level at each observation.
      log_evidence: Laplace's approximation to the log marginal likelihood, after the last round.
    """

    latents: Parameters[GaussianLatent]
    noise_growth: float = 0.0
    levels: Float[np.ndarray, "observations"] | float = 0.0
    log_evidence: float = -np.inf

    @property
    def values(self) -> Parameters[np.ndarray]:
        """The latents' current values."""
        return self.latents.unflatten([latent.value for latent in self.latents.flatten()])

    @property
    def noise_factors(self) -> Float[np.ndarray, "#observations"]:
        """The factor on each observation's noise variance that is due to its level."""
        return compute_noise_factors(np.atleast_1d(self.levels), self.noise_growth)


def fit_gaussian_prior(
    curves: Curves, grid_size: int, max_pairs: int = MAX_PAIRS
) -> GaussianCurves:
    """Fit the Gaussian prior by backward elimination.

    The fit starts with the stationary process and every component. It removes the process, and
    then the smallest components, for as long as that raises the evidence.

    Args:
      curves: Standardised curves.
      grid_size: The number of grid points.
      max_pairs: The subjects are subsampled to about this many within-subject pairs.

    Returns:
      The fitted model.
    """
    fitter = PriorFitter(curves, grid_size, max_pairs)

    def select_better_state(state: FitState, simpler_state: FitState) -> FitState:
        simpler_state = fitter.run_round(simpler_state)
        if simpler_state.log_evidence < state.log_evidence - _MAX_LOG_EVIDENCE_DEFICIT:
            return state
        return max(state, fitter.run_until_converged(simpler_state), key=_get_log_evidence)

    best_state = fitter.run_until_converged(fitter.create_initial_state())
    best_state = select_better_state(best_state, fitter.remove_process(best_state))
    # A round tests each component with the noise fixed. A component can pass that test, and still
    # explain the data no better than a larger noise variance does.
    while best_state.latents.components:
        fewer_components = _orthogonalize(best_state.latents.components)[:-1]
        simpler_state = _replace_components(best_state, fewer_components)
        better_state = select_better_state(best_state, simpler_state)
        if better_state is best_state:
            break
        best_state = better_state
    return fitter.create_model(fitter.fit_noise_growth(best_state))


class PriorFitter:
    """The steps that fit a `FitState` to one set of curves.

    Attributes:
      likelihood: The likelihood of a subsample of the curves.
    """

    def __init__(self, curves: Curves, grid_size: int, max_pairs: int = MAX_PAIRS) -> None:
        """Precompute what every step needs. The arguments are those of `fit`."""
        self.likelihood = Likelihood(curves, grid_size, max_pairs)
        subsample = self.likelihood.curves
        self._moments = Moments.from_curves(subsample, grid_size)
        self._total_variance = _estimate_total_variance(self._moments)
        self._time_resolution = compute_time_resolution(subsample)
        self._process = SpectralProcess(self._total_variance / 2, self._time_resolution)

        regressors = [np.ones(len(subsample.times))]
        if subsample.covariates is not None:
            regressors.append(subsample.covariates)
        self._subject_design = np.column_stack(regressors)
        self._observation_design = self._subject_design[self.likelihood.subject]

    def create_initial_state(self) -> FitState:
        """Initialise from FACE's mean and components.

        The stationary process starts with a similar variance, so that either can become dominant.
        """
        face_model = estimate_face(self._moments, basis_size=10, penalty=1.0)
        covariate_count = self._subject_design.shape[1] - 1
        covariate_effects = np.zeros((covariate_count, self.likelihood.grid_size))
        noise_variance = max(face_model.noise, self._total_variance.mean() / 20)
        latents = Parameters(
            effects=_create_latents([face_model.mean, *covariate_effects]),
            components=_create_latents(face_model.factor.T[:_MAX_COMPONENTS]),
            log_noise=create_log_noise_latent(noise_variance, self._total_variance),
            log_spectrum=self._process.create_latent(),
        )
        return FitState(latents)

    def remove_process(self, state: FitState) -> FitState:
        """Return a state that approximates the covariance of `state` by components alone."""
        values = state.values
        truncated = GaussianCurves.from_covariance(
            values.effects[0], self._compute_covariance(values), noise=0, variance_fraction=0.999
        )
        components = _create_latents(truncated.factor.T[:_MAX_COMPONENTS])
        latents = state.latents._replace(components=components, log_spectrum=None)
        return state._replace(latents=latents)

    def run_until_converged(self, state: FitState) -> FitState:
        """Run rounds until the log evidence stops rising."""
        tolerance = max(_TOLERANCE, _TOLERANCE_PER_OBSERVATION * len(self.likelihood.values))
        state = self.run_round(state)
        for _ in range(_MAX_ROUNDS):
            previous_state = state
            state = self.run_round(previous_state)
            if state.log_evidence < previous_state.log_evidence + tolerance:
                return max(previous_state, state, key=_get_log_evidence)
        return state

    def run_round(self, state: FitState) -> FitState:
        """Select each function's prior, and then maximise the posterior under those priors."""
        state = _replace_components(state, _orthogonalize(state.latents.components))
        state = state._replace(latents=self._select_priors(state))
        latents = maximize_posterior(
            state.latents.flatten(),
            functools.partial(self.compute_loss_and_gradients, state),
            _ITERATIONS_PER_ROUND,
        )
        state = state._replace(latents=state.latents.unflatten(latents))
        loss = self.evaluate_likelihood(state).loss
        complexity = sum(latent.complexity for latent in latents)
        return state._replace(log_evidence=-loss - complexity)

    def fit_noise_growth(self, state: FitState) -> FitState:
        """Let the noise depend on the curve's level, if the data support that.

        If it is the curves that vary more at a high level, and not the noise, the dependence would
        only oversmooth them. So it is kept only if it also lowers the leave-one-out error.
        """
        errors, variances = self.evaluate_likelihood(state).compute_leave_one_out_errors()
        levels = self.likelihood.values - errors
        noise = self._compute_noise(state, state.latents.log_noise.value)
        noise_growth = estimate_noise_growth(errors, variances, noise, levels)
        if not noise_growth:
            return state

        new_state = state._replace(noise_growth=noise_growth, levels=levels)
        new_state = self.run_until_converged(new_state)
        new_errors, _ = self.evaluate_likelihood(new_state).compute_leave_one_out_errors()
        if new_errors @ new_errors <= errors @ errors:
            return new_state
        return state

    def create_model(self, state: FitState) -> GaussianCurves:
        """Convert `state` to a model, whose covariance includes the functions' uncertainty."""
        values = state.values
        mean, *effects = values.effects
        functions = [*state.latents.effects, *state.latents.components]
        posterior_factors = np.hstack([latent.posterior_factor for latent in functions])
        uncertainty_factor = _UNCERTAINTY_INFLATION * posterior_factors
        covariance = self._compute_covariance(values) + uncertainty_factor @ uncertainty_factor.T
        noise = MIN_NOISE_VARIANCE + compute_noise_variance(values.log_noise)
        # A component with negligible variance can still contribute to a derivative's variance.
        model = GaussianCurves.from_covariance(
            mean, covariance, noise.mean(), variance_fraction=1 - 1e-7
        )
        return model._replace(
            effects=np.transpose(effects) if effects else None,
            noise_shape=noise / noise.mean(),
            noise_growth=state.noise_growth,
        )

    def evaluate_likelihood(
        self, state: FitState, values: Parameters[np.ndarray] | None = None
    ) -> LikelihoodTerms:
        """Evaluate the likelihood at `values`, which by default are those of `state`."""
        if values is None:
            values = state.values
        effects = self.likelihood.interpolation_matrix @ np.transpose(values.effects)
        residuals = self.likelihood.values - (effects * self._observation_design).sum(1)
        noise = MIN_NOISE_VARIANCE + self._compute_noise(state, values.log_noise)
        return self.likelihood.evaluate(residuals, self._compute_covariance(values), noise)

    def compute_loss_and_gradients(
        self, state: FitState, flat_values: list[np.ndarray]
    ) -> tuple[float, list[np.ndarray]]:
        """Return the penalised negative log likelihood at `flat_values`, and its gradients."""
        values = state.latents.unflatten(flat_values)
        terms = self.evaluate_likelihood(state, values)
        loss, gradients = self._backpropagate(state, values, terms)
        return loss, gradients.flatten()

    def _backpropagate(
        self, state: FitState, values: Parameters[np.ndarray], terms: LikelihoodTerms
    ) -> tuple[float, Parameters[np.ndarray]]:
        """Return the loss and its gradients, given the likelihood's `terms` at `values`."""
        binning_matrix = self.likelihood.interpolation_matrix.T
        covariance_gradient, noise_gradient = self.likelihood.compute_gradients(terms)
        weighted_design = terms.precision_residuals[:, None] * self._observation_design
        noise_cotangent = binning_matrix @ (noise_gradient * state.noise_factors)
        gradients = Parameters(
            effects=list(-(binning_matrix @ weighted_design).T),
            components=[2 * covariance_gradient @ component for component in values.components],
            log_noise=compute_noise_variance_vjp(values.log_noise, noise_cotangent),
            log_spectrum=None,
        )
        if values.log_spectrum is None:
            return terms.loss, gradients

        penalty, penalty_gradient = self._process.compute_roughness_penalty(values.log_spectrum)
        data_gradient = self._process.compute_covariance_vjp(
            values.log_spectrum, covariance_gradient
        )
        gradients = gradients._replace(log_spectrum=penalty_gradient + data_gradient)
        return terms.loss + penalty, gradients

    def _select_priors(self, state: FitState) -> Parameters[GaussianLatent]:
        """Return the latents with new smoothness priors and new posterior precisions."""
        values = state.values
        terms = self.evaluate_likelihood(state, values)
        _, gradients = self._backpropagate(state, values, terms)

        effect_informations = [
            self.likelihood.compute_mean_information(terms, regressor**2)
            for regressor in self._subject_design.T
        ]
        effects = []
        for index, information in enumerate(effect_informations):
            effect = select_smoothness_prior(
                values.effects[index], gradients.effects[index], information, self._time_resolution
            )
            effects.append(effect)

        log_spectrum = state.latents.log_spectrum
        if log_spectrum is not None:
            log_spectrum = self._process.update_precisions(
                log_spectrum, effect_informations[0], len(self._subject_design)
            )
        return Parameters(
            effects=effects,
            components=self._select_component_priors(values, gradients, terms),
            log_noise=self._update_noise_precisions(state, terms),
            log_spectrum=log_spectrum,
        )

    def _select_component_priors(
        self,
        values: Parameters[np.ndarray],
        gradients: Parameters[np.ndarray],
        terms: LikelihoodTerms,
    ) -> list[GaussianLatent]:
        """Return the components that the evidence supports, each with its selected prior."""
        # Under heavy tails, a few outlying subjects would each get a component. Dividing the log
        # likelihood by the overdispersion corrects the evidence for that.
        errors, variances = terms.compute_leave_one_out_errors()
        overdispersion = _compute_overdispersion(errors**2 / variances)
        components = []
        for value, gradient in zip(values.components, gradients.components, strict=True):
            information = self.likelihood.compute_component_information(terms, value)
            latent = select_smoothness_prior(
                value,
                gradient / overdispersion,
                information / overdispersion,
                self._time_resolution,
            )
            if len(latent.weights):
                latent = GaussianLatent.from_information(latent.factor, information, latent.weights)
                components.append(latent)
        return components

    def _update_noise_precisions(self, state: FitState, terms: LikelihoodTerms) -> GaussianLatent:
        """Return the log noise latent, with precisions from its approximate Fisher information."""
        latent = state.latents.log_noise
        matrix = self.likelihood.interpolation_matrix
        noise_fractions = terms.precision.diagonal() * self._compute_noise(state, latent.value)
        information = (matrix.T * (noise_fractions**2 / 2)) @ matrix
        return GaussianLatent.from_information(latent.factor, information.toarray(), latent.weights)

    def _compute_covariance(self, values: Parameters[np.ndarray]) -> Float[np.ndarray, "grid grid"]:
        """Return the covariance of the components plus that of the stationary process."""
        components = np.reshape(values.components, (-1, self.likelihood.grid_size))
        covariance = components.T @ components
        if values.log_spectrum is None:
            return covariance
        return covariance + self._process.compute_covariance(values.log_spectrum)

    def _compute_noise(
        self, state: FitState, log_noise: Float[np.ndarray, "grid"]
    ) -> Float[np.ndarray, "observations"]:
        """Return the noise variance of each observation."""
        variances = self.likelihood.interpolation_matrix @ compute_noise_variance(log_noise)
        return variances * state.noise_factors


def _estimate_total_variance(moments: Moments) -> Float[np.ndarray, "grid"]:
    """Estimate the observations' variance over time. Curves often diverge from a common start."""
    curves = moments.curves
    means = interpolate_table(moments.mean[:, None], curves.times)[..., 0]
    squared_residuals = curves._replace(values=(curves.values - means) ** 2)
    tolerance = _CHANCE_ERROR_REDUCTION / curves.present.sum()
    variance = fit_mean_curve(squared_residuals, len(moments.mean), tolerance)
    # The floor is a soft maximum. A hard one would put a discontinuity in every curve's slope.
    floor = _VARIANCE_FLOOR_FRACTION * moments.residual_variance + MIN_NOISE_VARIANCE
    return floor * np.logaddexp(variance / floor, 1)


def _compute_overdispersion(squared_errors: Float[np.ndarray, "observations"]) -> float:
    """Return the variance of `squared_errors` over that for normal errors, and at least 1."""
    normal_variance = 2 * squared_errors.mean() ** 2 + 1e-30
    return max(1.0, float(squared_errors.var() / normal_variance))


def _orthogonalize(components: list[GaussianLatent]) -> list[GaussianLatent]:
    """Return orthogonal components with the same covariance, in descending order of variance.

    Of two nearly collinear components, one becomes negligible, so that the evidence can remove it.
    """
    if len(components) < 2:
        return components
    values = [component.value for component in components]
    _, singular_values, directions = np.linalg.svd(values, full_matrices=False)
    return _create_latents(singular_values[:, None] * directions)


def _create_latents(values: Iterable[Float[np.ndarray, "grid"]]) -> list[GaussianLatent]:
    """Wrap initial values of functions, whose priors the next round selects."""
    return [GaussianLatent.from_value(value) for value in values]


def _replace_components(state: FitState, components: list[GaussianLatent]) -> FitState:
    """Return `state` with these `components`."""
    return state._replace(latents=state.latents._replace(components=components))
