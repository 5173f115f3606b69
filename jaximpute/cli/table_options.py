"""Conversion of command-line strings to the values of an estimator's parameters."""

from __future__ import annotations

from typing import Any

from jaximpute.errors import OptionError


def parse_table_options(options: dict[str, Any]) -> None:
    """Replace ``--no-time``, ``--no-id``, ``--bounds`` and ``--kind`` in `options`, in place.

    Raises:
      OptionError: If one is malformed, or contradicts another option.
    """
    for name in ("time", "id"):
        if options.pop(f"no_{name}", False):
            if options.get(name):
                raise OptionError(f"--{name} and --no-{name} contradict each other.")
            options[name] = False
    if "bounds" in options:
        options["bounds"] = dict(map(_parse_bounds, options["bounds"]))
    if "kind" in options:
        options["kinds"] = dict(map(_parse_kind, options.pop("kind")))


def parse_sentinels(arguments: list[str]) -> list[str | dict[str, str]]:
    """Parse the arguments of ``--missing`` or ``--not-missing``.

    Example:
      >>> parse_sentinels(["ERR", "flow=-9"])
      ['ERR', {'flow': '-9'}]
    """
    sentinels: list[str | dict[str, str]] = []
    for argument in arguments:
        column, _, sentinel = argument.rpartition("=")
        sentinels.append({column: sentinel} if column and sentinel else argument)
    return sentinels


def _parse_kind(argument: str) -> tuple[str, str]:
    """Parse ``COL=KIND``."""
    column, _, kind = argument.rpartition("=")
    if not column:
        raise OptionError(f"--kind takes COL=KIND, such as wind=angle, not {argument!r}.")
    return column, kind


def _parse_bounds(argument: str) -> tuple[str, tuple[float | None, float | None]]:
    """Parse ``COL=LOW:HIGH``, in which either bound may be empty."""
    column, _, bounds = argument.rpartition("=")
    try:
        low, high = (float(bound) if bound else None for bound in bounds.split(":"))
    except ValueError:
        raise OptionError(
            f"--bounds takes COL=LOW:HIGH, such as humidity=0:100 or flow=:, not {argument!r}."
        ) from None
    return column, (low, high)
