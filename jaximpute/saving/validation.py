"""Checks that the arrays of a loaded model are consistent. An error names the first that is not."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import AbstractArray, PyTree

from jaximpute.errors import SavedModelError


def check_array_fields(cls: type, fields: Mapping[str, Any], record_path: str) -> None:
    """Check each array among a record's fields against its jaxtyping annotation.

    Within one `jaxtyped` context, each axis name must have the same length in all records.

    Args:
      cls: The record's class.
      fields: The values of its fields.
      record_path: The record's dotted path in the model, for the error message.

    Raises:
      SavedModelError: If an array has the wrong dtype or shape.
    """
    arrays = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
    # The annotations of a class without arrays, such as a Flax module, may not be resolvable.
    if not arrays:
        return
    for name, annotation in typing.get_type_hints(cls).items():
        array_type = _find_array_type(annotation)
        if name not in arrays or array_type is None:
            continue
        array = arrays[name]
        description = f"{array.dtype} of shape {array.shape}"
        if not isinstance(array, array_type):
            expected = f"{array_type.dtype.__name__} with axes ({array_type.dim_str})"
            raise _create_error(f"{record_path}.{name}", f"it is {description}, not {expected}")


def check_network_params(fitted: Any) -> None:
    """Check the parameters of a model's network, if it has one, against the network's `init`.

    Args:
      fitted: A `FittedSeries` or a `FittedCurves`. This package does not import theirs.

    Raises:
      SavedModelError: If a parameter is missing, is unexpected or has the wrong shape.
    """
    if fitted.network is None:
        return
    if hasattr(fitted, "ensemble"):
        variable_count = len(fitted.encoding.channel_columns)
        if fitted.ensemble.pooling:
            variable_count = fitted.ensemble.pooling.count_variables(variable_count)
        expected_params = fitted.network.expected_params(variable_count, fitted.schema.periods)
    else:
        expected_params = fitted.network.compute_param_shapes()

    actual_shapes = _get_shapes_by_path(fitted.network.params)
    expected_shapes = _get_shapes_by_path(expected_params)
    for path in expected_shapes | actual_shapes:
        actual = actual_shapes.get(path, "missing")
        expected = expected_shapes.get(path, "none")
        if actual != expected:
            cause = f"its shape is {actual}, and the network takes {expected}"
            raise _create_error(f"params.{path}", cause)


def _get_shapes_by_path(tree: PyTree) -> dict[str, tuple[int, ...]]:
    """Return the shape of each leaf of `tree`, by its dotted path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _find_array_type(annotation: Any) -> type[AbstractArray] | None:
    """Return the jaxtyping array type that `annotation` is, or the first in that union."""
    for candidate in (annotation, *typing.get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, AbstractArray):
            return candidate
    return None


def _create_error(array_path: str, cause: str) -> SavedModelError:
    """Create the error for the inconsistent array at `array_path`."""
    return SavedModelError(f"The model's array {array_path} does not fit the rest: {cause}.")
