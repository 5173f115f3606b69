"""Detects numbers such as -999 that stand for a missing value."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.errors import DataError
from jaximpute.messages import format_options, format_truncated_list
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.numbers import parse_listed_numbers
from jaximpute.tables.thresholds import (
    DOMINANT_FRACTION,
    MIN_OBSERVATIONS,
    SENTINEL_DISTANCE,
)

# The values that loggers and archives use: repeated digits, round negatives and types' limits.
_CONVENTIONAL_VALUE = re.compile(
    r"0|-1|-9|-0\.99+|-?9\.99+|-?99+(\.9+|\.25)?|-?(777|888)[78]*|-[1-9]00+"
    r"|-?[67]999|-273\.15|-12[78]|255|-?327\.?6[78]|655\.?3\.?5|-?214748364[78]|.*e\+[2-9]\d+"
)

type Values = Float[np.ndarray, "rows"]


def check_sentinels(variables: Mapping[str, Values], options: ParseOptions) -> None:
    """Raise `DataError`, listing every value that is probably a sentinel.

    A value is proposed if it is conventional and is an extreme of its column. It is accepted if
    `is_separated` from the other values. `options.not_missing` lists the exceptions.
    """
    exceptions = {
        name: parse_listed_numbers(options.select_column(name).not_missing, options)
        for name in variables
    }
    detections = [
        (name, value)
        for name in variables
        for value in _find_sentinels(name, variables)
        if value not in exceptions[name]
    ]
    if not detections:
        return
    # A sentinel of one column can be an observation in another, which needs advice by column.
    advice: list[Any] = []
    for value in dict.fromkeys(value for _, value in detections):
        names = [name for name, values in variables.items() if (values == value).any()]
        sentinel_names = [
            name
            for name in names
            if value not in exceptions[name]
            and ((name, value) in detections or _is_impossible(value, variables[name]))
        ]
        token = int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.10g}")
        # Zero is an observation in most columns, even in those that have none yet.
        is_shared = sentinel_names == names and value != 0
        advice.append(token if is_shared else dict.fromkeys(sentinel_names, token))
    described = format_truncated_list(f"{value:.10g} in {name!r}" for name, value in detections)
    verb = "looks like a code" if len(detections) == 1 else "look like codes"
    raise DataError(
        f'{described} {verb} for "missing", far from the other readings. Pass '
        f"{format_options(missing=advice)} for gaps, or {format_options(not_missing=advice)} for "
        "readings."
    )


def is_separated(value: float, count: int, others: Values) -> bool:
    """Return whether `count` copies of `value` are too far from the series `others`."""
    # A spread needs three distinct values, and a single outlier needs more.
    if len(np.unique(others)) < 3 or (count == 1 and 2 * len(others) < MIN_OBSERVATIONS):
        return False
    low, high = np.quantile(others, [0.05, 0.95])
    spread = high - low if high > low else np.ptp(others)
    # Observations become dense towards a sensor's limit. A sentinel outnumbers those near it.
    distances = np.abs(others - value)
    stray_count = min((count - 1) // 2, len(others) // 100)
    neighbor = np.argpartition(distances, stray_count)[stray_count]
    # In a smooth series a step is far smaller than the spread, so a nearer value stands out.
    step = min(np.quantile(np.abs(np.diff(others)), 0.95), spread)
    # Observations are far apart in a heavy tail, but less so than the tail is long.
    tail_length = abs(others[neighbor] - np.median(others))
    return bool(distances[neighbor] > max(spread, tail_length, step * SENTINEL_DISTANCE / count))


def _find_sentinels(name: str, variables: Mapping[str, Values]) -> list[float]:
    values = variables[name]
    others = values
    candidates = []
    for find_extreme in (np.fmin.reduce, np.fmax.reduce):
        while _is_conventional(extreme := float(find_extreme(others, initial=np.nan))):
            if extreme == 0 and not _may_be_dropouts(name, variables):
                break
            candidates.append(extreme)
            others = others[others != extreme]
    if not candidates:
        return []
    others = others[~np.isnan(others)].astype(np.float64)
    return [
        value
        for value in candidates
        if is_separated(value, int(np.count_nonzero(values == value)), others)
    ]


def _is_conventional(value: float) -> bool:
    # Six digits recover a value such as -999.9 from float32.
    return any(_CONVENTIONAL_VALUE.fullmatch(f"{value + 0:.{digits}g}") for digits in (10, 6))


def _is_impossible(value: float, values: Values) -> bool:
    """Return whether `value` is the only negative value of a column, or its only value."""
    others = values[(values != value) & ~np.isnan(values)]
    return bool(value != 0 and (not len(others) or value < 0 <= others.min()))


def _may_be_dropouts(name: str, variables: Mapping[str, Values]) -> bool:
    """Return whether the zeros of a column would affect a fill, and have no explanation.

    Zeros are observations if they are common, recur on a schedule (a shop that closes on
    Sundays), or coincide with a state of another column (a pump that is off).
    """
    values = variables[name]
    is_zero = values == 0
    if np.count_nonzero(is_zero) > (1 - DOMINANT_FRACTION) * len(values):
        return False
    is_missing = np.isnan(values)
    if not ((is_zero[1:] & is_missing[:-1]) | (is_zero[:-1] & is_missing[1:])).any():
        return False
    run_starts = np.flatnonzero(np.diff(is_zero.astype(np.int8), prepend=0) == 1)
    interval_counts = np.unique(np.diff(run_starts), return_counts=True)[1]
    if len(run_starts) > 2 and 2 * interval_counts.max() > interval_counts.sum():
        return False
    others = (other for other in variables.values() if other is not values)
    return not any(_is_indicated_by(is_zero, other) for other in others)


def _is_indicated_by(mask: Bool[np.ndarray, "rows"], values: Values) -> bool:
    """Return whether `values` has one value within `mask`, which is rare elsewhere."""
    if len(values) != len(mask):
        return False
    inside = values[mask & ~np.isnan(values)]
    if not len(inside) or np.ptp(inside):
        return False
    return bool(np.mean(values[~mask] == inside[0]) < 1 - DOMINANT_FRACTION)
