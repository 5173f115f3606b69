"""Rewrites the options that the library's messages name as command-line flags."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Mapping
from typing import Any

# `name=` or `name=value, other=value`, as `jaximpute.messages.format_options` writes them.
_OPTIONS = re.compile(r"`([a-z_]+=[^`]*)`")
_IRREGULAR_FLAGS = {"kinds": "--kind", "hyperparameters": "--set"}


def replace_options_with_flags(message: str) -> str:
    """Return `message` with each span of keyword arguments in backticks as flags.

    >>> replace_options_with_flags("Pass `id=['site', 'plot'], time=False`, or use `time_zone=`.")
    'Pass --id site plot --no-time, or use --time-zone.'
    """
    return _OPTIONS.sub(_replace_match, message)


def get_flag(option: str) -> str:
    """Return the flag of a Python option."""
    return _IRREGULAR_FLAGS.get(option, f"--{option.replace('_', '-')}")


def _replace_match(match: re.Match[str]) -> str:
    if re.fullmatch(r"\w+=", match[1]):
        return get_flag(match[1].removesuffix("="))
    try:
        call = ast.parse(f"options({match[1]})", mode="eval").body
        assert isinstance(call, ast.Call)
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        return match[0]
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(get_flag(name if value else f"no_{name}"))
        else:
            words += [get_flag(name), *_format_arguments(value)]
    return shlex.join(words)


def _format_arguments(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list):
        return [word for item in value for word in _format_arguments(item)]
    return [str(value)]
