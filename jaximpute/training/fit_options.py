"""Application of an estimator's `FitOptions` to a network's design and to the training loop."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaximpute.registry import FitOptions
from jaximpute.training.hyperparameters import Design
from jaximpute.training.task import HasParams


def apply_fit_options(
    design: Design, options: FitOptions, initial_state: HasParams | None = None
) -> Design:
    """Return `design` with the `hyperparameters`, `steps` and `batch_size` of `options`.

    Args:
      design: The method's default design.
      options: The estimator's options.
      initial_state: The trained network to fine-tune, if any.

    Returns:
      The design to train.

    Raises:
      OptionError: If a hyperparameter is invalid, or the parameters of `initial_state` do not have
        the shapes that the design needs.
    """
    design = design.apply_hyperparameters(options.hyperparameters or {})
    if initial_state is not None:
        design.check_param_shapes(initial_state.params)
    recipe = dataclasses.replace(
        design.recipe,
        steps=options.steps or design.recipe.steps,
        batch_size=options.batch_size or design.recipe.batch_size,
    )
    return dataclasses.replace(design, recipe=recipe)


def get_loop_arguments(
    options: FitOptions, method_name: str, initial_state: HasParams | None = None
) -> dict[str, Any]:
    """Return the keyword arguments of `train_stages` for one network.

    Args:
      options: The estimator's options.
      method_name: The name for the progress bar.
      initial_state: The trained network to fine-tune, if any.
    """
    return {
        "seeds": [options.seed],
        "states": None if initial_state is None else [initial_state],
        "patience": options.patience,
        "checkpoints": options.checkpoints,
        "progress": f"Training {method_name}" if options.progress else None,
        "callback": options.callback,
    }
