"""Conversion between trees of objects and JSON with separate arrays. Nothing is pickled.

`encode_tree` writes a tree. To read one, `decode_tree` gives plain data and `Record`s at their
saved versions, and `instantiate_tree` upgrades those records and calls their classes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import numpy as np
import optax

from jaximpute.errors import SavedModelError
from jaximpute.saving import custom_classes, migrations, tags, validation
from jaximpute.saving.migrations import Record
from jaximpute.training.optimizers import UnsavedOptimizer

# Flax adds these fields to every module.
_FLAX_FIELD_NAMES = ("parent", "name")


def get_field_names(cls: type) -> list[str]:
    """Return the names of the saved fields of a dataclass or a named tuple."""
    if hasattr(cls, "_fields"):
        return list(cls._fields)
    names = [field.name for field in dataclasses.fields(cls)]
    if issubclass(cls, nn.Module):
        return [name for name in names if name not in _FLAX_FIELD_NAMES]
    return names


def encode_tree(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Convert a tree of objects to JSON data.

    Args:
      node: Records, dataclasses, named tuples, containers, arrays and scalars, nested in any way.
      arrays: Each numeric array is added to this, under the name that replaces it in the JSON.

    Returns:
      The JSON data.

    Raises:
      SavedModelError: If the tree contains an object of any other type.
    """
    # This is a named tuple of functions, so it must be tested before other named tuples.
    if isinstance(node, optax.GradientTransformation):
        return encode_tree(UnsavedOptimizer(), arrays)
    if isinstance(node, Record):
        fields = {name: encode_tree(value, arrays) for name, value in node.fields.items()}
        return {"tag": node.tag, "version": node.version, "fields": fields}
    if dataclasses.is_dataclass(node) or hasattr(node, "_fields"):
        return encode_tree(_convert_to_record(node), arrays)
    # Any other array is saved as a list, since Orbax cannot store it.
    if isinstance(node, np.ndarray) and node.dtype.kind in "biuf" and node.size:
        array_name = f"array{len(arrays)}"
        arrays[array_name] = node
        return {"array": array_name}
    # A mapping is saved as pairs, since a JSON object's keys must be strings.
    if isinstance(node, Mapping):
        pairs = [
            [encode_tree(key, arrays), encode_tree(value, arrays)] for key, value in node.items()
        ]
        return {"dict": pairs}
    if isinstance(node, np.generic):
        return encode_tree(node.item(), arrays)
    if node is None or isinstance(node, str | int | float):
        return node
    if hasattr(node, "__iter__"):
        container_name = "tuple" if isinstance(node, tuple) else "list"
        return {container_name: [encode_tree(item, arrays) for item in node]}
    raise SavedModelError(f"{node!r} cannot be saved: use text or numbers for labels and options.")


def decode_tree(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Convert the JSON data of any format to plain data and `Record`s at their saved versions.

    Args:
      node: The JSON data.
      arrays: The arrays that it refers to, by name.

    Returns:
      The decoded tree, for `instantiate_tree`.
    """
    match node:
        case {"record": class_name, "fields": fields}:
            tag = migrations.get_format_1_tag(class_name, tags.CLASSES)
            return decode_tree({"tag": tag, "version": 1, "fields": fields}, arrays)
        case {"tag": tag, "version": version, "fields": fields}:
            decoded_fields = {name: decode_tree(value, arrays) for name, value in fields.items()}
            return Record(tag, version, decoded_fields)
        case {"array": array_name}:
            return arrays[array_name]
        case {"dict": pairs}:
            return {decode_tree(key, arrays): decode_tree(value, arrays) for key, value in pairs}
        case {"tuple": items}:
            return tuple(decode_tree(item, arrays) for item in items)
        case {"list": items}:
            return [decode_tree(item, arrays) for item in items]
    return node


def instantiate_tree(node: Any, node_path: str, custom_class_by_tag: Mapping[str, type]) -> Any:
    """Upgrade each `Record` in a decoded tree, and replace it with an instance of its class.

    A record is upgraded before those in its fields, so a migration step sees them as they were
    saved.

    Args:
      node: A result of `decode_tree`.
      node_path: The dotted path of `node` in the model, for error messages.
      custom_class_by_tag: The classes from outside jaximpute that may be instantiated.

    Returns:
      The tree of objects.

    Raises:
      SavedModelError: If a record's tag or version is unknown, or its fields do not suit its class.
    """
    if isinstance(node, Record):
        return _instantiate_record(node, node_path, custom_class_by_tag)
    if isinstance(node, dict):
        return {
            key: instantiate_tree(value, f"{node_path}.{key}", custom_class_by_tag)
            for key, value in node.items()
        }
    if isinstance(node, tuple | list):
        return type(node)(
            instantiate_tree(item, f"{node_path}[{index}]", custom_class_by_tag)
            for index, item in enumerate(node)
        )
    return node


def _convert_to_record(instance: Any) -> Record:
    """Convert a dataclass or a named tuple to a record at its tag's current version."""
    cls = type(instance)
    tag = tags.get_tag(cls)
    fields = {name: getattr(instance, name) for name in get_field_names(cls)}
    if custom_classes.is_custom_tag(tag):
        fields = custom_classes.select_saved_fields(instance, fields)
    return Record(tag, migrations.get_current_version(tag), fields)


def _instantiate_record(
    record: Record, record_path: str, custom_class_by_tag: Mapping[str, type]
) -> Any:
    """Upgrade `record`, instantiate and validate its fields, and call its class."""
    cls = custom_class_by_tag.get(record.tag) or tags.resolve_tag(record.tag)
    upgraded = migrations.upgrade_record(record)
    fields = instantiate_tree(upgraded.fields, record_path, custom_class_by_tag)
    validation.check_array_fields(cls, fields, record_path)
    try:
        return cls(**fields)
    except TypeError as error:
        raise SavedModelError(
            f"The model's {record_path} does not match the fields of {record.tag!r}: {error}"
        ) from None
