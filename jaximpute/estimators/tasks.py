"""Attributes that an `Imputer` has only for some values of `task`.

scikit-learn identifies a predictor by ``hasattr(estimator, "predict")``. Its `available_if`
replaces the cause by a generic `AttributeError`, whereas `predict` is documented to raise an
`OptionError` that names the missing `task`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jaximpute.errors import OptionError
from jaximpute.estimators.base_imputer import BaseImputer


class NoTaskError(OptionError, AttributeError):
    """An attribute was accessed that the estimator's `task` does not provide."""


def check_task(imputer: BaseImputer, attribute_name: str, tasks: tuple[str, ...]) -> None:
    """Raise `NoTaskError` for `attribute_name` unless `imputer.task` is one of `tasks`."""
    if imputer.task not in tasks:
        valid_tasks = " or ".join(map(repr, tasks))
        raise NoTaskError(
            f"{attribute_name} needs a model fitted with task={valid_tasks} and labels y, "
            f"but task={imputer.task!r}."
        )


def require_task(*tasks: str) -> Callable[[Callable[..., Any]], _TaskMethod]:
    """Return a decorator that hides a method unless the imputer's `task` is one of `tasks`."""
    return functools.partial(_TaskMethod, tasks)


class _TaskMethod:
    """A method descriptor that calls `check_task` on attribute access."""

    def __init__(self, tasks: tuple[str, ...], method: Callable[..., Any]) -> None:
        self.tasks = tasks
        self.method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

    def __get__(self, imputer: BaseImputer | None, owner: type | None = None) -> Callable[..., Any]:
        if imputer is not None:
            check_task(imputer, self.method.__name__, self.tasks)
        return self.method.__get__(imputer, owner)
