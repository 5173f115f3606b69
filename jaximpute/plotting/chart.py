"""The data of one time-series chart. This module does not import Matplotlib, which is slow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

Values = Float[np.ndarray, "rows"]


class Chart(NamedTuple):
    """Consecutive rows of one variable.

    Attributes:
      title: The text above the chart.
      times: The x coordinates, as numbers or `datetime64`.
      time_unit: The label of the x axis.
      observed: The input values, with NaN in the gaps.
      fills: By legend label, `observed` with its gaps filled.
      band: The lower and upper bounds of an interval, or empty.
      truth: The true values, if the gaps are simulated.
      angle_period: For an angle, the size of a full turn.
      category_labels: For a text column, the label of each integer code.
    """

    title: str
    times: Shaped[np.ndarray, "rows"]
    time_unit: str
    observed: Values
    fills: Mapping[str, Values]
    band: Sequence[Values] = ()
    truth: Values | None = None
    angle_period: float | None = None
    category_labels: Sequence[str] = ()

    def unwrap_angles(self) -> Chart:
        """Shift angles to within half a turn of their circular mean, so lines do not jump at 0."""
        period = self.angle_period
        if period is None:
            return self
        first_fill = next(iter(self.fills.values()))
        resultant = np.nansum(np.exp(2j * np.pi * first_fill / period))
        mean = np.angle(resultant) / (2 * np.pi) % 1 * period
        # A bound is unwrapped around its fill, so that the band always contains the line.
        band_centre = _wrap_around(first_fill, mean, period)
        return self._replace(
            observed=_wrap_around(self.observed, mean, period),
            fills={name: _wrap_around(fill, mean, period) for name, fill in self.fills.items()},
            band=[_wrap_around(bound, band_centre, period) for bound in self.band],
            truth=None if self.truth is None else _wrap_around(self.truth, mean, period),
        )


def _wrap_around(angles: Values, centre: Values | float, period: float) -> Values:
    """Return the angles equivalent to `angles` that are within half a `period` of `centre`."""
    return centre + (angles - centre + period / 2) % period - period / 2
