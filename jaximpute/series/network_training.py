"""Designing and training the network of an ensemble. Importing this module imports JAX."""

from __future__ import annotations

import dataclasses

import numpy as np
from jaxtyping import Bool

from jaximpute import registry
from jaximpute.errors import OptionError
from jaximpute.gap_statistics import GapKind, find_co_missing_groups
from jaximpute.models.base import Problem
from jaximpute.network import Network, build_series_design, default_size, fit_networks
from jaximpute.panel import Panel
from jaximpute.registry import FitOptions
from jaximpute.series.candidates import Candidate
from jaximpute.series.holdout import Holdout, subsample_blocks
from jaximpute.series.pooling import Pooling
from jaximpute.training.fit_options import apply_fit_options, get_loop_arguments
from jaximpute.training.hyperparameters import Design
from jaximpute.training.series import MAX_VALIDATION_CELLS

# With fewer validation cells than this, the network is trained without validation.
_MIN_VALIDATION_CELLS = 30
# Under `auto` the network only improves on the Gaussian model, and on a small table by little, so
# its step count is proportional to the number of observations.
_OBSERVATIONS_PER_STEP = 80
_MIN_AUTO_STEPS = 800
_STEP_MULTIPLE = 50


@dataclasses.dataclass(frozen=True)
class NetworkTrainer:
    """The specification of the network that a fit trains.

    Attributes:
      name: The network's method name.
      label_output_count: The number of outputs of the label head, or 0 for none.
      warm_start: A fitted network to fine-tune. It keeps its architecture, window and pooling.
    """

    name: str
    options: FitOptions
    label_output_count: int
    warm_start: Candidate | None = None

    def check_options(self, panel: Panel) -> None:
        """Raise the errors that `train` would raise for these options, without training.

        Raises:
          OptionError: If an option is invalid, or conflicts with `warm_start`.
          DataError: If the subjects of `panel` are not those that `warm_start` has as inputs.
        """
        if self.warm_start is not None and self.warm_start.pooling is not None:
            pooling = self.warm_start.pooling
            if self.options.independent:
                raise OptionError(
                    "warm_start cannot make subjects independent: independent=True was given, "
                    "but the fitted network pools them."
                )
            pooling.check_warm_start(panel)
            panel = pooling.apply(panel).panel
        if self.warm_start is not None or self.options.hyperparameters:
            self._build_design(panel)

    def train(self, panel: Panel, holdout: Holdout, pooling: Pooling | None) -> Network:
        """Train the network without the held-out cells.

        Args:
          panel: The standardised data, including the held-out observations.
          holdout: A holdout of one round. Its first fold selects the checkpoint.
          pooling: Applied to the panels before training.

        Returns:
          The network with the best validation score.
        """
        ((hidden, training_panel, gaps),) = holdout.rounds
        # Outages are so few and so large that chance in one of them would select the checkpoint.
        is_validated = holdout.is_first_fold & (gaps.kind != GapKind.OUTAGE)
        validation_mask = gaps.select(is_validated).to_mask(panel)
        if pooling is not None:
            pooled = pooling.apply(panel)
            panel = pooled.panel
            training_panel = pooling.apply(training_panel).panel
            hidden = panel.observed & ~training_panel.observed
            validation_mask, _ = pooled.locate_cells(*np.nonzero(validation_mask))
            validation_mask &= hidden

        # The design depends on the panel's gaps, among which the held-out ones must not count.
        design = self._build_design(panel)
        validation = _build_validation_set(panel, hidden, validation_mask)
        loop_arguments = get_loop_arguments(self.options, self.name, self._initial_network)
        if self.options.extend_sample is not None:
            training_panel = self.options.extend_sample(training_panel)
        networks = fit_networks(
            design.model,
            design.recipe,
            training_panel,
            validation,
            score_labels=True,
            **loop_arguments,
        )
        return networks[0]

    @property
    def _initial_network(self) -> Network | None:
        return self.warm_start.network if self.warm_start else None

    def _build_design(self, panel: Panel) -> Design:
        """Call the method's design function on `panel`, and apply the options to its result."""
        options = self.options
        problem = Problem(panel, options.size or default_size(), self.label_output_count)
        design_function = registry.load_method(
            options.custom_design or self.name, registry.NETWORKS
        )
        model, recipe = design_function(problem)
        if self.label_output_count and not model.label_outputs:
            raise OptionError(
                f"task would have no effect: method {self.name!r} cannot learn from labels."
            )

        groups = tuple(find_co_missing_groups(panel).tolist())
        recipe = dataclasses.replace(recipe, gaps=dataclasses.replace(recipe.gaps, groups=groups))
        is_auto = options.method == registry.AUTO_METHOD
        if is_auto and not options.size and not self.label_output_count:
            recipe = dataclasses.replace(recipe, steps=min(recipe.steps, _count_auto_steps(panel)))

        initial_network = self._initial_network
        if initial_network is not None:
            # A fitted network's dtype is that of inference, so training uses the design's.
            model = initial_network.model.clone(dtype=model.dtype)
            recipe = dataclasses.replace(recipe, window=initial_network.window)
        design = build_series_design(model, recipe, panel)
        return apply_fit_options(design, options, initial_network)


def _count_auto_steps(panel: Panel) -> int:
    """Return the maximum number of training steps under `auto`."""
    step_count = max(int(panel.observed.sum()) // _OBSERVATIONS_PER_STEP, _MIN_AUTO_STEPS)
    return step_count // _STEP_MULTIPLE * _STEP_MULTIPLE


def _build_validation_set(
    panel: Panel,
    hidden: Bool[np.ndarray, "rows variables"],
    validation_mask: Bool[np.ndarray, "rows variables"],
) -> tuple[Panel, Bool[np.ndarray, "rows variables"]] | None:
    """Return the `validation` argument of `fit_networks`, or None if there are too few cells.

    The cells of `validation_mask` are subsampled to rows with about `MAX_VALIDATION_CELLS` cells.
    All other `hidden` cells stay hidden.
    """
    is_validation_row = validation_mask.any(axis=1)
    excess_factor = is_validation_row.sum() * panel.variable_count / MAX_VALIDATION_CELLS
    validation_mask &= subsample_blocks(is_validation_row, excess_factor)[:, None]
    if validation_mask.sum() < _MIN_VALIDATION_CELLS:
        return None
    return panel.hide(hidden & ~validation_mask), validation_mask
