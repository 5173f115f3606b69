"""Methods defined outside jaximpute.

A custom method is a design function, or its import path ``"package.module:design"``.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaximpute.errors import OptionError

# Returns a model and its recipe. Their types are defined in packages that import this module.
DesignFunction = Callable[..., tuple[Any, Any]]

_DOTTED_NAME = r"[^\W\d]\w*(\.[^\W\d]\w*)*"
_IMPORT_PATH = re.compile(f"{_DOTTED_NAME}:{_DOTTED_NAME}")


def is_custom_method(method: object) -> bool:
    """Return whether `method` is a function, or a name with a colon, which no built-in name has."""
    return callable(method) or (isinstance(method, str) and ":" in method)


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form ``package.module:function``."""
    return _IMPORT_PATH.fullmatch(name) is not None


def format_method_name(method: str | DesignFunction) -> str:
    """Return the name of `method` in reports and saved models, such as ``module:function``."""
    if not callable(method):
        return method
    if isinstance(method, functools.partial):
        positional = [repr(value) for value in method.args]
        keywords = [f"{name}={value!r}" for name, value in method.keywords.items()]
        arguments = ", ".join(positional + keywords)
        return f"{format_method_name(method.func)}({arguments})"
    function_name = getattr(method, "__qualname__", f"{type(method).__qualname__}()")
    return f"{get_module_name(method)}:{function_name}"


def get_module_name(design: DesignFunction) -> str:
    """Return the name of the module that defines `design`."""
    if isinstance(design, functools.partial):
        return get_module_name(design.func)
    return design.__module__


def resolve_design(method: str | DesignFunction) -> DesignFunction:
    """Return the design function of a custom method.

    Args:
      method: The function itself, or its import path, whose module is then imported.

    Raises:
      OptionError: If the import path is malformed or cannot be resolved, or if `method` is not a
        design function.
    """
    design = _import_attribute(method) if isinstance(method, str) else method
    is_flax_module = hasattr(design, "init_with_output")
    if is_flax_module or not callable(design):
        type_name = "Flax module" if is_flax_module else type(design).__name__
        raise OptionError(
            f"method {format_method_name(method)!r} is a {type_name}, "
            "not a design function that returns (model, recipe)."
        )
    return design


def call_design(method: str | DesignFunction, *arguments: Any) -> tuple[Any, Any]:
    """Call a custom method's design function.

    Args:
      method: The function itself, or its import path.
      *arguments: The problem, and for curves also the size.

    Returns:
      The model and its recipe.

    Raises:
      OptionError: If the function does not accept `arguments`, or returns anything else.
    """
    design = resolve_design(method)
    name = format_method_name(method)
    try:
        inspect.signature(design).bind(*arguments)
    except TypeError as error:
        raise OptionError(
            f"method {name!r} has the wrong signature ({error}). "
            "It must be design(problem) for series, and design(problem, size) for curves."
        ) from None
    result = design(*arguments)
    match result:
        case (model, recipe) if hasattr(model, "losses") and hasattr(recipe, "batch_size"):
            return model, recipe
    values = result if isinstance(result, tuple) else (result,)
    type_names = ", ".join(type(value).__name__ for value in values)
    raise OptionError(
        f"method {name!r} returned ({type_names}). It must return (model, recipe), "
        "where the model is a SeriesModel for series, and a CurveNet for curves."
    )


def compute_package_digest(module_name: str) -> str:
    """Return the SHA-256 of the source of the top-level package of the imported `module_name`."""
    package_name, _, _ = module_name.partition(".")
    package = sys.modules[package_name]
    paths: list[Path] = []
    for directory in getattr(package, "__path__", ()):
        paths.extend(Path(directory).rglob("*.py"))
    if not paths and getattr(package, "__file__", None):
        paths = [Path(str(package.__file__))]
    digest = hashlib.sha256()
    # An editor's lock file can be a dangling link with the same suffix.
    for path in sorted(filter(Path.is_file, paths)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def compute_source_digest(method: str) -> str:
    """Return the digest of a custom method's package, or an empty string for a built-in method."""
    if not is_custom_method(method):
        return ""
    return compute_package_digest(get_module_name(resolve_design(method)))


def _import_attribute(import_path: str) -> Any:
    """Return the object at ``module:attribute``. Errors in the module's own code propagate."""
    if not is_import_path(import_path):
        raise OptionError(
            f"method {import_path!r} is not an import path of the form 'package.module:function'."
        )
    module_name, _, attribute_name = import_path.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        # Any other missing module is a dependency that the method's own code imports.
        is_module_or_parent = f"{module_name}.".startswith(f"{error.name}.")
        if not is_module_or_parent:
            raise
        raise OptionError(
            f"Cannot import method {import_path!r}: {error}. "
            "Install its package, or add its directory to PYTHONPATH."
        ) from None
    try:
        return functools.reduce(getattr, attribute_name.split("."), module)
    except AttributeError as error:
        raise OptionError(f"Cannot import method {import_path!r}: {error}.") from None
