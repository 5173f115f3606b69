"""Classes from outside jaximpute in a saved model. Their tags are ``module:qualified_name``.

A saved model is untrusted input. It never causes an import, and it can instantiate only Flax
modules, and the dataclasses and named tuples of the packages that define those modules.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

import flax.linen as nn

from jaximpute.custom_methods import (
    DesignFunction,
    get_module_name,
    is_custom_method,
    is_import_path,
    resolve_design,
)
from jaximpute.errors import SavedModelError


class MissingMethodError(SavedModelError):
    """A saved model needs a custom method that the caller has neither imported nor named.

    Attributes:
      import_path: What to pass as `method`, if the module has not moved.
    """

    def __init__(self, method_name: str) -> None:
        super().__init__(method_name)
        module_name, _, function_name = method_name.partition(":")
        if module_name == "__main__":
            module_name = "MODULE"
        if not is_import_path(method_name):
            function_name = "FUNCTION"
        self.import_path = f"{module_name}:{function_name}"

    def __str__(self) -> str:
        return self.format_message(f"method={self.import_path!r}")

    def format_message(self, argument: str) -> str:
        """Return the error's text, in which `argument` is what the caller should pass."""
        return (
            f"The model needs the code of the custom method {self.args[0]!r}, and loading "
            f"imports nothing unless you name it. If you trust that code, pass {argument}."
        )


def is_custom_tag(tag: str) -> bool:
    """Return whether `tag` names a class by its module. No built-in tag has a colon."""
    return ":" in tag


def select_saved_fields(record: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the `fields` of a custom record that its constructor needs to recreate it.

    Args:
      record: A dataclass or named tuple from outside jaximpute.
      fields: The values of its fields.

    Returns:
      `fields` without those that hold code, or that are not arguments of the constructor.

    Raises:
      SavedModelError: If a field holds a function or a class other than its default.
    """
    declarations = getattr(record, "__dataclass_fields__", {})
    saved_fields = {}
    for name, value in fields.items():
        declaration = declarations.get(name)
        if declaration and not declaration.init:
            continue
        is_code = callable(value) and not isinstance(value, nn.Module)
        if not is_code:
            saved_fields[name] = value
        elif not declaration or value is not declaration.default:
            raise SavedModelError(
                f"{type(record).__name__}.{name} is {value!r}, and code cannot be saved. "
                "Make it the field's default, or select it by a string field."
            )
    return saved_fields


def check_loadable(description: Any) -> None:
    """Raise `SavedModelError` if `resolve_classes` would fail on a model's JSON description."""
    classes = {}
    for tag in _find_custom_tags(description):
        cls = _find_imported_class(tag)
        if cls is None:
            raise SavedModelError(
                f"{tag!r} cannot be saved. Define the class at the top level of a module."
            )
        classes[tag] = cls
    _check_allowed(classes)


def resolve_classes(
    description: Any, saved_method: str, method: str | DesignFunction | None
) -> dict[str, type]:
    """Return the custom classes of a saved model, by tag. Only the module of `method` is imported.

    Args:
      description: The model's JSON description.
      saved_method: The name of the method that the model was fitted with.
      method: The method that the caller has named, if any.

    Returns:
      The class of each custom tag in `description`.

    Raises:
      SavedModelError: If a class is in no imported module, or may not be instantiated.
    """
    saved_module = saved_method.partition(":")[0]
    current_module = saved_module
    is_method_missing = method is None and is_custom_method(saved_method)
    if is_method_missing and saved_module not in sys.modules:
        raise MissingMethodError(saved_method)
    if method is not None and is_custom_method(method):
        current_module = get_module_name(resolve_design(method))

    classes = {}
    for tag in _find_custom_tags(description):
        module_name, _, class_name = tag.partition(":")
        # A class that was defined beside the design function has moved with it, for example from
        # a script's `__main__`.
        current_tag = f"{current_module}:{class_name}" if module_name == saved_module else tag
        cls = _find_imported_class(current_tag) or _find_imported_class(tag)
        if cls is None and is_method_missing:
            raise MissingMethodError(saved_method)
        if cls is None:
            raise SavedModelError(
                f"The model needs the class {current_tag!r}, which no imported module defines. "
                "Import it at the top of the design function's module."
            )
        classes[tag] = cls
    _check_allowed(classes)
    return classes


def _find_custom_tags(node: Any) -> Iterator[str]:
    """Yield the custom tags in a model's JSON description."""
    match node:
        case {"tag": str(tag), "version": _, "fields": dict(fields)}:
            if is_custom_tag(tag):
                yield tag
            children = list(fields.values())
        case dict():
            children = list(node.values())
        case list():
            children = node
        case _:
            children = []
    for child in children:
        yield from _find_custom_tags(child)


def _find_imported_class(tag: str) -> type | None:
    """Return the class with this custom tag, or None if no imported module has it."""
    module_name, _, qualified_name = tag.partition(":")
    attribute: Any = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        # `getattr` would call a module's `__getattr__`, which may import.
        attribute = getattr(attribute, "__dict__", {}).get(name)
    return attribute if isinstance(attribute, type) else None


def _check_allowed(classes: dict[str, type]) -> None:
    """Raise `SavedModelError` unless a saved model may instantiate all `classes`, keyed by tag."""
    model_packages = {
        _get_package_name(cls) for cls in classes.values() if issubclass(cls, nn.Module)
    }
    for tag, cls in classes.items():
        is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
        is_record = is_named_tuple or dataclasses.is_dataclass(cls)
        if not is_record or _get_package_name(cls) not in model_packages:
            raise SavedModelError(
                f"A saved model cannot contain {tag!r}: it is not a Flax module, or a dataclass or "
                "named tuple from the package of one of the model's Flax modules."
            )


def _get_package_name(cls: type) -> str:
    """Return the name of the top-level package that defines `cls`."""
    return cls.__module__.partition(".")[0]
