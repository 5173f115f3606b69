"""Validation of a hyperparameter's value against its field's annotation and its valid range."""

from __future__ import annotations

import math
import numbers
import types
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaximpute.errors import OptionError
from jaximpute.registry import check_choice


class _RangeConstraint(NamedTuple):
    """The valid range of the hyperparameters whose names end in one of `suffixes`."""

    suffixes: tuple[str, ...]
    description: str
    is_valid: Callable[[float], bool]


# Names are matched by suffix, so that "width" also constrains "hidden_width".
_RANGE_CONSTRAINTS = (
    _RangeConstraint(
        ("steps", "batch_size", "window", "width", "longest", "clip", "validation_points"),
        "positive",
        lambda value: value > 0,
    ),
    _RangeConstraint(
        ("learning_rate", "weight_decay", "_weight", "depth", "heads", "skew"),
        "non-negative",
        lambda value: value >= 0,
    ),
    _RangeConstraint(("dropout_rate",), "in [0, 1)", lambda value: 0 <= value < 1),
    _RangeConstraint(
        ("rates", "hint_rate", "blocks", "block_variables", "outages"),
        "in [0, 1]",
        lambda value: 0 <= value <= 1,
    ),
    _RangeConstraint(("lam",), "less than 1", lambda value: value < 1),
)
_CHOICES = {
    "dtype": (None, "float32", "bfloat16", "float16"),
    "precision": (None, "default", "high", "highest", "bfloat16", "tensorfloat32", "float32"),
}
_TYPE_DESCRIPTIONS = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    types.NoneType: "None",
}


def validate_hyperparameter(name: str, value: Any, annotation: Any) -> Any:
    """Check `value`, and convert it to the type of `annotation`.

    Args:
      name: The hyperparameter's name, which determines its valid range or choices.
      value: The user's value. An int is accepted for a float, and a list for a tuple.
      annotation: The resolved type annotation of the hyperparameter's field.

    Returns:
      The converted value.

    Raises:
      OptionError: If `value` has another type, or is out of range.
    """
    try:
        value = _convert_value(value, annotation)
    except TypeError:
        raise OptionError(f"{name} must be {_describe_type(annotation)}, not {value!r}.") from None
    if name in _CHOICES:
        check_choice(name, value, _CHOICES[name])
    _check_range(name, value)
    return value


def _check_range(name: str, value: object) -> None:
    """Raise `OptionError` if `value`, or a number in it, violates a constraint on `name`."""
    elements = value if isinstance(value, tuple) else (value,)
    numeric_elements = [element for element in elements if isinstance(element, int | float)]
    for suffixes, description, is_valid in _RANGE_CONSTRAINTS:
        if name.endswith(suffixes) and not all(map(is_valid, numeric_elements)):
            raise OptionError(f"{name} must be {description}, not {value!r}.")


def _convert_value(value: Any, annotation: Any) -> Any:
    """Return `value` as the type of `annotation`, or raise `TypeError`."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    origin = typing.get_origin(annotation)
    if origin in (types.UnionType, typing.Union):
        return _convert_union(value, typing.get_args(annotation))
    if origin is tuple:
        return _convert_tuple(value, typing.get_args(annotation))
    if not _matches_annotation(value, annotation):
        raise TypeError
    return float(value) if annotation is float else value


def _convert_union(value: object, alternatives: tuple[Any, ...]) -> Any:
    for alternative in alternatives:
        try:
            return _convert_value(value, alternative)
        except TypeError:
            continue
    raise TypeError


def _convert_tuple(value: object, element_types: tuple[Any, ...]) -> tuple[Any, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError
    if element_types[-1] is ...:
        element_types = element_types[:1] * len(value)
    if len(element_types) != len(value):
        raise TypeError
    return tuple(map(_convert_value, value, element_types))


def _matches_annotation(value: object, annotation: Any) -> bool:
    """Return whether `value` is valid for an `annotation` that is neither a union nor a tuple."""
    if typing.get_origin(annotation) is typing.Literal:
        return value in typing.get_args(annotation)
    if annotation in (int, float) and isinstance(value, bool):
        return False
    if annotation is float:
        return isinstance(value, numbers.Real) and math.isfinite(value)
    if annotation is Any or not isinstance(annotation, type):
        # A custom model may have annotations that `isinstance` cannot check.
        return True
    return isinstance(value, annotation)


def _describe_type(annotation: Any) -> str:
    """Return a description of `annotation` for an error message."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is tuple:
        elements = "values" if arguments[-1] is ... else f"{len(arguments)} values"
        return f"a list of {elements}, each {_describe_type(arguments[0])}"
    if origin is typing.Literal:
        return f"one of {', '.join(map(repr, arguments))}"
    if arguments:
        return " or ".join(map(_describe_type, arguments))
    return _TYPE_DESCRIPTIONS.get(annotation, f"a {annotation.__name__}")
