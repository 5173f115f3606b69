"""A mypy plugin that replaces the overloads of NumPy's array operators with one signature each.

NumPy's stubs declare about 60 overloads, by dtype and rank, for indexing and for each arithmetic
operator. A jaxtyping annotation leaves the dtype as `Any`, so mypy tries them all, and infers the
operands again for each. The cost multiplies with nesting: ``np.abs(a - b[:, 0])`` takes over half
a minute. All other NumPy functions, methods and attributes keep their declared types.
"""

from collections.abc import Callable

from mypy.nodes import ARG_POS, Argument, Var
from mypy.plugin import ClassDefContext, Plugin
from mypy.plugins.common import add_method_to_class
from mypy.types import AnyType, TypeOfAny

_ARITHMETIC_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_METHOD_NAMES = (
    "__getitem__",
    *(f"__{operator}__" for operator in _ARITHMETIC_OPERATORS),
    *(f"__r{operator}__" for operator in _ARITHMETIC_OPERATORS),
)


def replace_operator_overloads(context: ClassDefContext) -> None:
    """Redeclare each method in `_METHOD_NAMES` as ``(self, other: Any) -> Any`` on `ndarray`."""
    if context.cls.fullname != "numpy.ndarray":
        return
    any_type = AnyType(TypeOfAny.explicit)
    for name in _METHOD_NAMES:
        operand = Argument(Var("other"), any_type, None, ARG_POS, pos_only=True)
        # The default `self_type` refers to type variables that mypy has not yet resolved.
        add_method_to_class(
            context.api, context.cls, name, [operand], return_type=any_type, self_type=any_type
        )


class NumpyPlugin(Plugin):
    """Calls `replace_operator_overloads` on each class that derives from a NumPy class."""

    def get_base_class_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        return replace_operator_overloads if fullname.startswith("numpy.") else None


def plugin(version: str) -> type[Plugin]:
    """Return the plugin class. mypy requires this entry point."""
    return NumpyPlugin
