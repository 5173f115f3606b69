"""Validates the option `bounds`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from jaximpute.errors import OptionError


def resolve_bounds(
    bounds: Any, names: tuple[str, ...], defaults: Float[np.ndarray, "2 variables"]
) -> Float[np.ndarray, "2 variables"]:
    """Return the lower and upper limit of each variable.

    Args:
      bounds: One ``(low, high)`` for all variables, or a mapping from names to such pairs. None
        within a pair, or in place of one, is no limit.
      names: The variables.
      defaults: The limits of the variables that `bounds` does not cover.
    """
    limits = np.array(defaults, float)
    if bounds is None:
        return limits
    pairs = bounds if isinstance(bounds, Mapping) else dict.fromkeys(names, bounds)
    for name, pair in pairs.items():
        if str(name) not in names:
            raise OptionError(f"bounds names {name!r}, which is not a column that is filled.")
        limits[:, names.index(str(name))] = _parse_pair(pair)
    return limits


def _parse_pair(pair: Any) -> tuple[float, float]:
    try:
        low, high = (None, None) if pair is None else pair
        low = -np.inf if low is None else float(low)
        high = np.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = np.nan
    if not low <= high:
        raise OptionError(
            f"bounds must be (low, high) with low at most high, or None for no limit; not {pair!r}."
        )
    return low, high
