"""Validation of an estimator's parameters, and their conversion to the library's option records."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from jaximpute.custom_methods import format_method_name, is_custom_method, resolve_design
from jaximpute.errors import OptionError
from jaximpute.estimators.base import Estimator, check_count, check_seed
from jaximpute.locations import resolve_checkpoint_root
from jaximpute.registry import FitOptions, check_choice, check_method
from jaximpute.tables.parse_options import ParseOptions

# The parameters that affect only the training of a network, with their defaults.
TRAINING_DEFAULTS = {
    "patience": "auto",
    "warm_start": False,
    "size": None,
    "steps": None,
    "batch_size": None,
    "task": None,
    "checkpoints": None,
    "hyperparameters": None,
    "callback": None,
}
_AUTO_PATIENCE = 4


def get_parse_options(estimator: Estimator) -> ParseOptions:
    """Return the options with which `estimator` parses numbers, dates and missing values."""
    names = ("decimal", "date_order", "time_format", "time_zone")
    formats = {name: getattr(estimator, name, None) for name in names}
    return ParseOptions.from_user(estimator.missing, estimator.not_missing, **formats)


def build_fit_options(
    estimator: Estimator, network_names: Collection[str], classical_names: Collection[str]
) -> FitOptions:
    """Validate the parameters of `estimator` that affect fitting.

    Args:
      estimator: An `Imputer` or a `CurveImputer`.
      network_names: Its built-in methods that may train a network.
      classical_names: Its built-in methods that train none.

    Returns:
      Those parameters, with ``patience="auto"`` and a custom method resolved.

    Raises:
      OptionError: If a parameter is invalid, or has no effect on the estimator's method.
    """
    parameters = dict(vars(estimator))
    parameters["hyperparameters"] = _validate_hyperparameters(parameters)

    method = parameters["method"]
    check_method(method, [*network_names, *classical_names])
    if is_custom_method(method):
        parameters["custom_design"] = resolve_design(method)
        parameters["method"] = format_method_name(method)

    _check_training_parameters(parameters)
    if parameters["method"] in classical_names:
        _check_no_training_parameters(parameters)
    if estimator.checkpoints is not None:
        resolve_checkpoint_root(estimator.checkpoints)  # Raises for an unsupported URL.

    if parameters["patience"] == "auto":
        parameters["patience"] = _AUTO_PATIENCE
    parameters["seed"] = int(parameters["seed"])
    field_names = {field.name for field in dataclasses.fields(FitOptions)}
    return FitOptions(**{name: parameters[name] for name in field_names & parameters.keys()})


def _validate_hyperparameters(parameters: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the `hyperparameters` parameter as a dict, or None if it is empty.

    Names and values are checked later, against the design of the network.
    """
    hyperparameters = parameters["hyperparameters"]
    if hyperparameters is None:
        return None
    is_mapping = isinstance(hyperparameters, Mapping)
    if not is_mapping or not all(isinstance(name, str) for name in hyperparameters):
        raise OptionError(
            "hyperparameters must be a dict with string keys, such as {'depth': 2}, "
            f"not {hyperparameters!r}."
        )
    for name in ("steps", "batch_size"):
        value = parameters[name]
        if value is not None and hyperparameters.get(name, value) != value:
            raise OptionError(
                f"{name} is given twice: as {name}={value!r}, and as "
                f"hyperparameters[{name!r}]={hyperparameters[name]!r}."
            )
    return dict(hyperparameters) or None


def _check_training_parameters(parameters: Mapping[str, Any]) -> None:
    """Raise `OptionError` if a parameter of training has an invalid type or value."""
    check_choice("size", parameters["size"], (None, "small", "large"))
    check_count("steps", parameters["steps"])
    check_count("batch_size", parameters["batch_size"])
    if parameters["patience"] != "auto":
        check_count("patience", parameters["patience"])
    check_seed(parameters["seed"])
    check_choice("warm_start", parameters["warm_start"], (True, False))
    callback = parameters["callback"]
    if callback is not None and not callable(callback):
        raise OptionError(f"callback must be a function or None, not {callback!r}.")


def _check_no_training_parameters(parameters: Mapping[str, Any]) -> None:
    """Raise `OptionError` if a parameter of training differs from its default."""
    changed_names = [
        name
        for name, default in TRAINING_DEFAULTS.items()
        if parameters.get(name, default) != default
    ]
    if changed_names:
        raise OptionError(
            f"{', '.join(changed_names)} would have no effect: "
            f"method {parameters['method']!r} trains no network."
        )
