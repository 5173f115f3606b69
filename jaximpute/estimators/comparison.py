"""`compare`: score several methods on the same held-out gaps of a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from jaximpute.calibration.conformal import check_level
from jaximpute.custom_methods import DesignFunction, format_method_name
from jaximpute.errors import OptionError
from jaximpute.estimators import pipeline
from jaximpute.estimators.imputer import Imputer
from jaximpute.estimators.options import TRAINING_DEFAULTS
from jaximpute.registry import CLASSICAL_METHODS
from jaximpute.series.comparison import MethodComparison

DEFAULT_METHODS = ("auto", "gaussian", "kalman", "seasonal", "linear", "last")
# Parameters of `Imputer` that describe a single model, and so have no meaning in a comparison.
_SINGLE_MODEL_OPTIONS = ("method", "task", "warm_start", "checkpoints")

Method = str | DesignFunction


def compare(
    data: Any,
    methods: Sequence[Method] | Method = DEFAULT_METHODS,
    *,
    level: float = 0.9,
    **options: Any,
) -> pd.DataFrame:
    """Hold out a tenth of the observed cells, in gaps like the table's, and score each method.

    Every method gets the same gaps, and is fitted without them. For a small table this is repeated
    over several rounds.

    Args:
      data: A table, as for `Imputer.fit`.
      methods: The names of the methods. Give your own network by its design function or its import
        path, as for `Imputer`.
      level: The fraction of true values that the intervals should cover.
      options: Any parameters of `Imputer`. Those of training, such as `steps`, apply only to the
        methods that train a network.

    Returns:
      A row for each method. `mae` is its mean absolute error divided by that of linear
      interpolation, with each column in units of its spread, so 0.5 is twice as good. `mae_error`
      is the standard error of that ratio. `coverage` is the fraction of held-out values within the
      method's intervals, and `seconds` is the time of one fit and fill.

    Raises:
      DataError: If the table cannot be parsed, or has too few observed cells to hold some out.
      OptionError: If a method is unknown, or an option is invalid.

    Example:
      >>> import numpy as np
      >>> wave = np.sin(np.arange(2000) / 5) + np.random.default_rng(0).normal(0, 0.02, 2000)
      >>> compare(wave, ["linear", "last", "gaussian"]).mae.sort_values().index.tolist()
      ['gaussian', 'linear', 'last']
    """
    return run_comparison(data, methods, level, options).compute_scores()


def run_comparison(
    data: Any, methods: Sequence[Method] | Method, level: float, options: Mapping[str, Any]
) -> MethodComparison:
    """Validate every method and option, and then fit and evaluate the methods.

    Args:
      data, methods, level, options: As for `compare`.

    Returns:
      Each method's fills and intervals at the held-out cells.
    """
    check_level(level)
    imputers = _create_imputers(methods, options)
    fit_options = {name: pipeline.get_fit_options(imputer) for name, imputer in imputers.items()}
    # All the imputers have the same options for parsing and transforming.
    first_imputer = next(iter(imputers.values()))
    table, encoding = pipeline.infer_table(first_imputer, data)
    transform_options = pipeline.get_transform_options(first_imputer)
    return MethodComparison.run(table, encoding, fit_options, transform_options, level)


def _create_imputers(
    methods: Sequence[Method] | Method, options: Mapping[str, Any]
) -> dict[str, Imputer]:
    """Return an imputer for each distinct method, keyed by its label in the result."""
    method_by_name = _index_methods_by_name(methods)
    if not method_by_name:
        raise OptionError("methods is empty, so there is nothing to compare.")
    invalid_names = [name for name in _SINGLE_MODEL_OPTIONS if options.get(name)]
    if invalid_names:
        raise OptionError(
            f"{', '.join(invalid_names)} cannot be given for a comparison of methods."
        )

    # If no method trains a network, classical methods get the training options, and reject them.
    classical_options = dict(options)
    if any(name not in CLASSICAL_METHODS for name in method_by_name):
        for option_name in TRAINING_DEFAULTS:
            classical_options.pop(option_name, None)

    imputers = {}
    for name, method in method_by_name.items():
        method_options = classical_options if name in CLASSICAL_METHODS else options
        imputers[name] = Imputer(method, **method_options)
    return imputers


def _index_methods_by_name(methods: Sequence[Method] | Method) -> dict[str, Method]:
    """Return the distinct methods, keyed by their labels in the result."""
    if isinstance(methods, str) or callable(methods):
        methods = [methods]
    method_by_name: dict[str, Method] = {}
    for method in methods:
        name = format_method_name(method)
        if method_by_name.setdefault(name, method) != method:
            raise OptionError(
                f"methods has two different entries named {name!r}. "
                "Give each function a distinct name."
            )
    return method_by_name
