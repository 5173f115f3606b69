"""Creation of a command's estimator from its options, or from the saved model of ``--model``."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaximpute.cli.table_options import parse_sentinels
from jaximpute.cli_support.arguments import parse_hyperparameters
from jaximpute.custom_methods import is_custom_method
from jaximpute.errors import OptionError, SavedModelError
from jaximpute.estimators.base import Estimator
from jaximpute.estimators.imputer import Imputer
from jaximpute.tables.inference.keys import ACROSS
from jaximpute.tables.parse_options import as_tuple, normalize_name

# The parameters that a saved model fixes, with their flags.
_FLAG_BY_FIT_PARAMETER = {
    "time": "--time",
    "id": "--id",
    "variable": "--variable",
    "value": "--value",
    "method": "--method",
    "steps": "--steps",
    "size": "--size",
    "seed": "--seed",
    "independent": "--independent",
    "columns": "--columns",
    "ignore": "--ignore",
    "kinds": "--kind",
    "hyperparameters": "--set",
    "covariates": "--covariates",
}


def create_estimator[EstimatorType: Estimator](
    estimator_class: type[EstimatorType], options: Mapping[str, Any], model_path: Path | None
) -> EstimatorType:
    """Create an unfitted estimator, or load a fitted one.

    Args:
      estimator_class: `Imputer` or `CurveImputer`.
      options: The command's options that are parameters of that class.
      model_path: The value of ``--model``.

    Returns:
      The estimator, with `options` applied.

    Raises:
      OptionError: If the saved model is of another class, or an option contradicts its fit.
      SavedModelError: If the saved model cannot be loaded.
    """
    parameters = dict(options)
    for name in ("missing", "not_missing"):
        if name in options:
            parameters[name] = parse_sentinels(options[name])
    if "hyperparameters" in options:
        parameters["hyperparameters"] = parse_hyperparameters(options["hyperparameters"])
    if model_path is None:
        return estimator_class(**parameters)

    estimator = _load_estimator(estimator_class, model_path, parameters.get("method"))
    _check_matches_fit(estimator, parameters)
    # The number and date formats of the fitted file need not be those of this file.
    estimator.set_params(decimal=None, date_order=None)
    overridable_names = parameters.keys() - _FLAG_BY_FIT_PARAMETER.keys()
    return estimator.set_params(**{name: parameters[name] for name in overridable_names})


def _load_estimator[EstimatorType: Estimator](
    estimator_class: type[EstimatorType], model_path: Path, method: Any
) -> EstimatorType:
    """Load a saved model, importing its code if `method` names a custom method."""
    # Deferred: these import JAX.
    from jaximpute.saving.custom_classes import MissingMethodError
    from jaximpute.saving.records import load

    try:
        estimator = load(model_path, method if is_custom_method(method) else None)
    except MissingMethodError as error:
        raise SavedModelError(error.format_message(f"--method {error.import_path}")) from None
    if not isinstance(estimator, estimator_class):
        raise OptionError(
            f"--model {model_path} holds a {type(estimator).__name__}, which is for the other "
            "command."
        )
    return estimator


def _check_matches_fit(estimator: Estimator, parameters: Mapping[str, Any]) -> None:
    """Raise `OptionError` if `parameters` would change one that the fit has fixed."""
    fitted_parameters = estimator.get_params()
    if isinstance(estimator, Imputer):
        # The key columns may have been inferred, in which case their parameters are None.
        schema = estimator.fitted_.schema
        fitted_parameters["time"] = ACROSS if schema.across else (schema.time or False)
        fitted_parameters["id"] = schema.id or False
    for name, flag in _FLAG_BY_FIT_PARAMETER.items():
        if name not in parameters:
            continue
        fitted_value = fitted_parameters[name]
        if _normalize_value(parameters[name]) != _normalize_value(fitted_value):
            raise OptionError(
                f"{flag} would have no effect: the saved model was fitted with "
                f"{name}={fitted_value!r}."
            )


def _normalize_value(value: Any) -> list[str]:
    """Convert a parameter's value to strings, so that ``["Time"]`` and ``"time"`` are equal."""
    items = sorted(value.items()) if isinstance(value, dict) else as_tuple(value)
    return [normalize_name(item) for item in items]
