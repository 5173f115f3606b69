"""Selecting the candidates of an ensemble, and scheduling their evaluation on a holdout."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from jaxtyping import Int

from jaximpute import registry
from jaximpute.panel import Panel
from jaximpute.registry import FitOptions
from jaximpute.series import holdout_evaluation
from jaximpute.series.candidates import Candidate
from jaximpute.series.holdout import NEVER_HELD_OUT, Holdout, count_rounds
from jaximpute.series.holdout_evaluation import Evaluation
from jaximpute.series.pooling import Pooling, SharedTrend, SubjectsAsColumns, list_pooling_types

# `auto` only interpolates linearly unless some variable has this many observations.
_MIN_MODEL_OBSERVATIONS = 24
# With fewer observations in total, a network does not improve on the Gaussian model.
_MIN_NETWORK_OBSERVATIONS = 40_000
# The table size that gets one holdout round, and the maximum number of rounds. A Gaussian model is
# fitted again in each round, so it gets fewer than the other classical methods.
_GAUSSIAN_SINGLE_ROUND_CELLS = 16_000
_MAX_GAUSSIAN_ROUNDS = 12
_SIMPLE_SINGLE_ROUND_CELLS = 5_000_000
_MAX_SIMPLE_ROUNDS = 24
# A larger table loses little without its held-out observations, so it is refitted with them only
# if a network dominates the cost anyway.
_MAX_REFIT_CELLS = 2**14


def evaluate_candidates(
    panel: Panel,
    mask_sources: Int[np.ndarray, "variables"],
    options: FitOptions,
    label_output_count: int,
    warm_start: Candidate | None,
) -> tuple[Holdout, list[Evaluation]]:
    """Sample a holdout, and evaluate each candidate that `options.method` needs on it.

    Args:
      panel, mask_sources, options, label_output_count, warm_start: As for `fit_ensemble`.

    Returns:
      The holdout and the evaluations. The baseline's is first, and a network's is last.
    """
    observation_counts = panel.observed.sum(axis=0)[mask_sources != NEVER_HELD_OUT]
    requires_network = label_output_count > 0 or warm_start is not None
    classical_names, network_name = _select_methods(
        options, observation_counts, bool(panel.periods), requires_network
    )
    trainer = None
    if network_name is not None:
        # This is the only import of JAX in a fit.
        from jaximpute.series.network_training import NetworkTrainer

        trainer = NetworkTrainer(network_name, options, label_output_count, warm_start)
        # An invalid option is reported before any other method is fitted.
        trainer.check_options(panel)

    min_rounds, max_rounds = _count_holdout_rounds(panel, classical_names, trainer is not None)
    holdout = Holdout.sample(panel, mask_sources, options.seed, min_rounds, max_rounds)
    fixed_pooling = warm_start.pooling if warm_start else None
    # A subject's label is predicted from its own observations only.
    can_pool = not (options.independent or requires_network)
    pooling_types = _list_allowed_pooling_types(panel, options) if can_pool else []

    def evaluate_classical() -> tuple[list[Evaluation], Pooling | None]:
        evaluations, pooling = _evaluate_classical_methods(
            classical_names, trainer is not None, holdout, pooling_types, fixed_pooling
        )
        if trainer is not None or panel.values.size <= _MAX_REFIT_CELLS:
            evaluations = [evaluation.refit_on(panel) for evaluation in evaluations]
        return evaluations, pooling

    if trainer is None:
        evaluations, _ = evaluate_classical()
        return holdout, evaluations

    if pooling_types:
        # The network is trained on the pooling that the Gaussian model selects.
        evaluations, pooling = evaluate_classical()
        network_evaluation = holdout_evaluation.evaluate_network(trainer, panel, holdout, pooling)
    else:
        # The threads share no mutable state or random generator, so the result is deterministic.
        with ThreadPoolExecutor(max_workers=1) as executor:
            future = executor.submit(evaluate_classical)
            network_evaluation = holdout_evaluation.evaluate_network(
                trainer, panel, holdout, fixed_pooling
            )
            evaluations, _ = future.result()
    return holdout, [*evaluations, network_evaluation]


def _select_methods(
    options: FitOptions,
    observation_counts: Int[np.ndarray, "filled_variables"],
    has_periods: bool,
    requires_network: bool,
) -> tuple[list[str], str | None]:
    """Return the classical methods to evaluate after the baseline, and the network or None."""
    method = options.method
    if method == registry.BASELINE_METHOD:
        return [], None
    if registry.is_series_network(method):
        return [], method
    if method != registry.AUTO_METHOD:
        return [method], None

    classical_names = [
        name
        for name in registry.AUTO_CLASSICAL_METHODS
        if has_periods or not registry.get_series_spec(name).requires_periods
    ]
    training_options = (options.size, options.steps, options.batch_size, options.hyperparameters)
    is_large = observation_counts.sum() >= _MIN_NETWORK_OBSERVATIONS
    if requires_network or any(training_options) or is_large:
        return classical_names, registry.AUTO_NETWORK
    if observation_counts.max() >= _MIN_MODEL_OBSERVATIONS:
        return classical_names, None
    return [], None


def _count_holdout_rounds(
    panel: Panel, classical_names: list[str], has_network: bool
) -> tuple[int, int]:
    """Return the minimum and maximum numbers of holdout rounds."""
    if has_network:
        # The network is trained once, and must not have seen any round's held-out cells.
        return 1, 1
    if any(registry.get_series_spec(name).is_gaussian for name in classical_names):
        single_round_cells = _GAUSSIAN_SINGLE_ROUND_CELLS
        max_rounds = _MAX_GAUSSIAN_ROUNDS
    else:
        single_round_cells = _SIMPLE_SINGLE_ROUND_CELLS
        max_rounds = _MAX_SIMPLE_ROUNDS
    return count_rounds(panel, single_round_cells, max_rounds), max_rounds


def _list_allowed_pooling_types(panel: Panel, options: FitOptions) -> list[type[Pooling]]:
    """Return the poolings to evaluate. A shared trend needs data at every time."""
    pooling_types = list_pooling_types(panel)
    if options.skips_times and SharedTrend in pooling_types:
        pooling_types.remove(SharedTrend)
    return pooling_types


def _evaluate_classical_methods(
    names: list[str],
    has_network: bool,
    holdout: Holdout,
    pooling_types: list[type[Pooling]],
    fixed_pooling: Pooling | None,
) -> tuple[list[Evaluation], Pooling | None]:
    """Evaluate the baseline and the methods `names`, and select the pooling.

    Returns:
      The evaluations, and the pooling: `fixed_pooling` if it is not None, or else the best of
      `pooling_types`, or None if none of those lowers the error.
    """
    evaluations = [holdout_evaluation.evaluate_simple_method(registry.BASELINE_METHOD, holdout)]
    if has_network and not names:
        fallbacks, pooling = _select_network_pooling(holdout, pooling_types, fixed_pooling)
        return evaluations + fallbacks, pooling

    pooling = fixed_pooling
    for name in names:
        if registry.get_series_spec(name).is_gaussian:
            evaluations += _evaluate_gaussian_variants(holdout, pooling_types, fixed_pooling)
            pooling = fixed_pooling or evaluations[-1].pooling
        else:
            evaluations.append(holdout_evaluation.evaluate_simple_method(name, holdout))
    return evaluations, pooling


def _evaluate_gaussian_variants(
    holdout: Holdout, pooling_types: list[type[Pooling]], fixed_pooling: Pooling | None
) -> list[Evaluation]:
    """Evaluate the Gaussian model unpooled, and then pooled and rotated where those apply."""
    evaluations = [holdout_evaluation.evaluate_gaussian(holdout)]
    if fixed_pooling is None:
        pooled = holdout_evaluation.evaluate_best_pooling(holdout, evaluations[0], pooling_types)
    else:
        pooled = holdout_evaluation.evaluate_gaussian(holdout, type(fixed_pooling))
    if pooled is not None:
        evaluations.append(pooled)
    rotated = holdout_evaluation.evaluate_rotated_gaussian(holdout, evaluations[-1])
    if rotated is not None:
        evaluations.append(rotated)
    return evaluations


def _select_network_pooling(
    holdout: Holdout, pooling_types: list[type[Pooling]], fixed_pooling: Pooling | None
) -> tuple[list[Evaluation], Pooling | None]:
    """Select the pooling of a network that is used alone, with the Gaussian model as a cheap proxy.

    Returns:
      The fallback evaluations, and the pooling. With a pooling, the unpooled Gaussian model is the
      fallback for subjects that the network was not trained on.
    """
    if fixed_pooling is not None:
        return [holdout_evaluation.evaluate_gaussian(holdout)], fixed_pooling
    if SubjectsAsColumns not in pooling_types:
        return [], None
    unpooled = holdout_evaluation.evaluate_gaussian(holdout)
    pooled = holdout_evaluation.evaluate_best_pooling(holdout, unpooled, [SubjectsAsColumns])
    if pooled is None:
        return [], None
    return [unpooled], pooled.pooling
