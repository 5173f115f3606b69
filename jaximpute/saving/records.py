"""Saving and loading an estimator, as one record of its options and one of its fitted state."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import jaxtyped

from jaximpute.custom_methods import (
    DesignFunction,
    format_method_name,
    is_custom_method,
    is_import_path,
)
from jaximpute.errors import OptionError
from jaximpute.locations import check_local_input
from jaximpute.saving import custom_classes, directory, migrations, tags, validation
from jaximpute.saving.migrations import Record
from jaximpute.saving.serialization import decode_tree, encode_tree, instantiate_tree

# These options describe one run on one machine, not the model.
_UNSAVED_OPTIONS = {"checkpoints", "progress", "callback"}


def save_estimator(estimator: Any, path: Path) -> None:
    """Write a fitted estimator to a model directory.

    Args:
      estimator: An `Imputer` or a `CurveImputer`. A subclass is saved as the class that it extends.
      path: The directory to create or replace.

    Raises:
      SavedModelError: If the estimator contains an object that `load` could not recreate, or `path`
        cannot be written.
    """
    base_tags = [tags.get_tag(cls) for cls in type(estimator).__mro__]
    tag = next(tag for tag in base_tags if tag in tags.CLASSES)
    options = {
        name: value
        for name, value in estimator.get_params().items()
        if name not in _UNSAVED_OPTIONS
    }
    options["method"] = format_method_name(options["method"])

    arrays: dict[str, np.ndarray] = {}
    description = {
        "estimator": encode_tree(Record(tag, migrations.get_current_version(tag), options), arrays),
        "fitted": encode_tree(estimator.fitted_, arrays),
    }
    custom_classes.check_loadable(description)
    directory.write_model(path, description, arrays)


def load(path: str | Path, method: str | DesignFunction | None = None) -> Any:
    """Read the `Imputer` or `CurveImputer` that `save` wrote, in this release or any earlier one.

    Args:
      path: The model's directory, on a local or mounted disk.
      method: For a model of your own, its design function or that function's import path. Loading
        imports no other module. It may be omitted if the function's module is already imported.

    Returns:
      The fitted estimator.

    Raises:
      OptionError: If `path` is a URL, such as ``gs://bucket/model``, or `method` is not the
        model's.
      SavedModelError: If the model is missing, damaged or of a newer format, if its arrays are
        inconsistent, or if it needs `method`.

    Example:
      >>> import tempfile, jaximpute
      >>> with tempfile.TemporaryDirectory() as model_directory:
      ...     jaximpute.Imputer("last").fit(np.arange(4.0)).save(model_directory)
      ...     jaximpute.load(model_directory).transform(np.array([2, np.nan])).tolist()
      [2.0, 2.0]
    """
    description, arrays = directory.read_model(check_local_input("The model to load", path))
    if "options" in description:
        # Format 1 stored the estimator's class name and its options under separate keys.
        options = dict(description["options"]["dict"])
        description["estimator"] = {"record": description["estimator"], "fields": options}

    saved_method = description["estimator"]["fields"]["method"]
    if method is not None:
        _check_same_method(method, saved_method)
        # If the function has moved, reports and `warm_start` use its new name.
        description = _replace_string(description, saved_method, format_method_name(method))
    custom_class_by_tag = custom_classes.resolve_classes(description, saved_method, method)

    estimator_record = decode_tree(description["estimator"], arrays)
    fitted_record = decode_tree(description["fitted"], arrays)
    estimator = instantiate_tree(estimator_record, "options", custom_class_by_tag)
    with jaxtyped("context"):  # type: ignore[attr-defined]
        estimator.fitted_ = instantiate_tree(fitted_record, "fitted", custom_class_by_tag)
    validation.check_network_params(estimator.fitted_)
    if method is not None:
        estimator.method = method
    return estimator


def _check_same_method(method: str | DesignFunction, saved_name: str) -> None:
    """Raise `OptionError` unless `method` is the saved one, perhaps moved to another module."""
    name = format_method_name(method)
    is_same = name == saved_name
    if is_custom_method(name) and is_custom_method(saved_name):
        has_same_function_name = name.partition(":")[2] == saved_name.partition(":")[2]
        # A lambda or a partial has no import path, so any function may replace it.
        is_same = has_same_function_name or not is_import_path(saved_name)
    if not is_same:
        raise OptionError(
            f"method is {name!r}, but the saved model was fitted with {saved_name!r}."
        )


def _replace_string(node: Any, old: str, new: str) -> Any:
    """Return a copy of the JSON `node` in which every value that equals `old` is `new`."""
    if isinstance(node, dict):
        return {key: _replace_string(value, old, new) for key, value in node.items()}
    if isinstance(node, list):
        return [_replace_string(value, old, new) for value in node]
    return new if node == old else node
