"""Leave-one-out errors, and the paired test that accepts one reading of a table over another."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy.special import bdtrc

from jaximpute.tables.thresholds import SIGNIFICANCE

type Values = Float[np.ndarray, "rows"]


def predict_from_neighbors(
    groups: Int[np.ndarray, "rows"], times: Values, values: Values
) -> Values:
    """Interpolate each value linearly from the adjacent observations of its group.

    Rows are in order of time within each group. At either end the one neighbor is the prediction.
    It is NaN for a gap, and for the only observation of a group.
    """
    rows = np.flatnonzero(~np.isnan(values))
    rows = rows[np.argsort(groups[rows], kind="stable")]
    predictions = np.full(len(values), np.nan, values.dtype)
    if not len(rows):
        return predictions
    has_next = np.append(np.diff(groups[rows]) == 0, False)
    has_previous = np.roll(has_next, 1)
    previous = np.where(has_previous, np.roll(rows, 1), np.roll(rows, -1))
    following = np.where(has_next, np.roll(rows, -1), previous)
    spans = times[following] - times[previous]
    elapsed = times[rows] - times[previous]
    weights = np.divide(elapsed, spans, out=np.full(len(rows), 0.5), where=spans > 0)
    interpolated = values[previous] + weights * (values[following] - values[previous])
    predictions[rows] = np.where(has_next | has_previous, interpolated, np.nan)
    return predictions


def is_significantly_lower(errors: Values, baseline_errors: Values, ratio: float = 1.0) -> bool:
    """Return whether `errors` are below `ratio` times `baseline_errors`, by a paired sign test.

    Equal pairs are omitted, since both readings predict them alike. The test needs no scale, so
    neither an outlier nor one large subject can decide it.
    """
    is_informative = np.abs(errors - baseline_errors) > 1e-9 * baseline_errors
    win_count = np.count_nonzero(is_informative & (errors < ratio * baseline_errors))
    p_value = bdtrc(win_count - 1, np.count_nonzero(is_informative), 0.5)
    return bool(p_value < SIGNIFICANCE)
