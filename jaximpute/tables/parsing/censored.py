"""Parses cells that give a detection limit in place of a number, such as ``<0.05``."""

from __future__ import annotations

import numpy as np
import pandas as pd

from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.numbers import ParsedNumbers, parse_numbers
from jaximpute.tables.parsing.text import TEXT, is_text, match_pattern

_BELOW = r"\s*(?:<=?|≤)\s*"
_ABOVE = r"\s*(?:>=?|≥)\s*"
# The usual estimate of a concentration below a detection limit, as a fraction of that limit
# (Hornung and Reed, 1990).
_NON_DETECT_FRACTION = 2**-0.5


def parse_observations(
    column: pd.Series, options: ParseOptions, is_numeric: bool = False
) -> ParsedNumbers:
    """Parse `column` as `parse_numbers` does, with each censored cell as an observation.

    All cells with one limit get one value, so they form a point mass in the column's distribution.
    Below a positive limit that is `_NON_DETECT_FRACTION` of it, and otherwise the limit itself.
    Unless the column `is_numeric`, it needs a plain number too: ``<18`` and ``>65`` can be labels.

    Example:
      >>> values, _ = parse_observations(pd.Series(["3", "<2", ">10", ""]), ParseOptions())
      >>> values.tolist()
      [3.0, 1.41, 10.0, nan]
    """
    values, is_invalid = parse_numbers(column, options, keep_float32=True)
    if not is_text(column) or not is_invalid.any():
        return values, is_invalid
    if not is_numeric and np.isnan(values).all():
        return values, is_invalid
    is_below = is_invalid & match_pattern(column, f"{_BELOW}.*")
    is_censored = is_below | (is_invalid & match_pattern(column, f"{_ABOVE}.*"))
    if not is_censored.any():
        return values, is_invalid
    # The whole column is parsed again, because a unit must be common to all of its numbers.
    texts = column.astype(TEXT).str.replace(f"^(?:{_BELOW}|{_ABOVE})", "", regex=True)
    limits, _ = parse_numbers(texts, options)
    values = np.where(is_censored, limits, values)
    is_non_detect = is_below & (limits > 0)
    # A fill or a bound can equal this estimate, so it gets few digits.
    estimates = _NON_DETECT_FRACTION * limits[is_non_detect]
    values[is_non_detect] = [float(f"{estimate:.3g}") for estimate in estimates]
    return values, is_invalid & np.isnan(values)
