"""Griffe extension that adapts this package's docstrings and annotations for the API reference."""

import ast
import re
from typing import Any

import griffe

# An entry for several parameters, such as "size, steps: Description.", with its continuation lines.
_MULTI_PARAMETER_ENTRY = re.compile(r"^  (\w+(?:, \w+)+):(.*(?:\n    .*)*)", re.MULTILINE)
# Subclasses of these take their fields as arguments, but have no `__init__` in their source.
_DATACLASS_LIKE_BASES = {"flax.linen.Module", "typing.NamedTuple"}


class Docstrings(griffe.Extension):
    """Rewrites docstrings, annotations and constructors as Griffe loads each object."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Split multi-parameter entries, so that each shows its type, and mark examples as code."""
        if obj.docstring:
            text = _MULTI_PARAMETER_ENTRY.sub(_split_entry, obj.docstring.value)
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", text, flags=re.MULTILINE)

    def on_function_instance(self, *, node: Any, func: griffe.Function, **_: Any) -> None:
        """Keep the jaxtyping shapes in a function's annotations."""
        annotations = {
            child.arg: child.annotation
            for child in ast.walk(node.args)
            if isinstance(child, ast.arg)
        }
        for parameter in func.parameters:
            source = _unparse_shaped_annotation(annotations[parameter.name])
            parameter.annotation = source or parameter.annotation
        func.returns = _unparse_shaped_annotation(node.returns) or func.returns

    def on_attribute_instance(self, *, node: Any, attr: griffe.Attribute, **_: Any) -> None:
        """Keep the jaxtyping shapes in an attribute's annotation."""
        if isinstance(node, ast.AnnAssign):
            attr.annotation = _unparse_shaped_annotation(node.annotation) or attr.annotation

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Document the fields of Flax modules, named tuples and dataclasses as arguments."""
        hierarchy = [*reversed(cls.mro()), cls]
        base_paths: set[object] = set()
        for ancestor in hierarchy:
            base_paths.update(getattr(base, "canonical_path", base) for base in ancestor.bases)
        if base_paths & _DATACLASS_LIKE_BASES:
            cls.set_member("__init__", _build_constructor(hierarchy))
        if cls.docstring and "__init__" in cls.members:
            text = cls.docstring.value
            cls.docstring.value = re.sub(r"^Attributes:$", "Args:", text, flags=re.MULTILINE)


def _split_entry(match: re.Match[str]) -> str:
    """Return one docstring entry for each parameter of a `_MULTI_PARAMETER_ENTRY`."""
    names, description = match.groups()
    return "\n".join(f"  {name}:{description}" for name in names.split(", "))


def _unparse_shaped_annotation(annotation: ast.expr | None) -> str | None:
    """Return the source of `annotation` if it contains a string literal, and otherwise None.

    Griffe would parse a shape such as "rows" as a forward reference to a type.
    """
    if annotation is None:
        return None
    source = ast.unparse(annotation)
    return source if "'" in source else None


def _build_constructor(hierarchy: list[griffe.Class]) -> griffe.Function:
    """Return an `__init__` with a parameter for each field of `hierarchy`, base classes first."""
    kind = griffe.ParameterKind.positional_or_keyword
    parameters = {"self": griffe.Parameter("self", kind=kind)}
    for cls in hierarchy:
        for name, member in cls.members.items():
            if isinstance(member, griffe.Attribute) and _is_field(member):
                parameters[name] = griffe.Parameter(
                    name, annotation=member.annotation, default=member.value, kind=kind
                )
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters.values()))


def _is_field(attribute: griffe.Attribute) -> bool:
    return "instance-attribute" in attribute.labels and attribute.annotation is not None
