"""Infers a column's kind from its values, and never from its name."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaximpute.errors import OptionError
from jaximpute.tables.inference.column_statistics import ColumnStatistics
from jaximpute.tables.inference.holdout import is_significantly_lower
from jaximpute.tables.kinds import (
    Angle,
    Categorical,
    Continuous,
    Count,
    Cumulative,
    is_reset,
    wrap_difference,
)
from jaximpute.tables.limits import MAX_FILLED_LABELS, SAMPLE_ROWS
from jaximpute.tables.thresholds import (
    ANGLE_ERROR_RATIO,
    DOMINANT_FRACTION,
    MAJORITY,
    MAX_LEVELS,
    MAX_UNSEEN_LEVEL_RATE,
    MIN_DISTINCT_VALUES,
    MIN_LIMIT_FRACTION,
    MIN_OBSERVATIONS,
    MIN_RISES_PER_CORRECTION,
)

# Degrees and radians, from zero and about zero; and the hours and minutes of a day.
_CIRCLES = (
    *(Angle(start=start, period=2 * np.pi) for start in (0.0, -np.pi)),
    Angle(period=24.0),
    *(Angle(start=start, period=360.0) for start in (0.0, -180.0)),
    Angle(period=1440.0),
)
# The numbers of rows on each side of a held-out value. Several give a test even for one wrap.
_HOLDOUT_DISTANCES = (1, 2, 3)


def infer_kind(name: str, statistics: ColumnStatistics, kind: str | None = None) -> Continuous:
    """Return the kind of the column `name`, or fit the `kind` that the user gave.

    Raises:
      OptionError: If `kind` is an angle, and the values exceed every period.
    """
    if kind in (None, "angle"):
        angle = _find_angle(statistics)
        if angle:
            return angle
    if kind == "angle":
        return _select_period(name, statistics)
    low, high = _find_limits(statistics)
    is_count = len(statistics.values) >= MIN_OBSERVATIONS and statistics.is_integer
    if kind == "total" or (kind is None and _is_cumulative(statistics)):
        return Cumulative(0.0 if low >= 0 else -np.inf, is_integer=is_count)
    if kind == "state" or (kind is None and _is_categorical(statistics)):
        return Categorical(
            levels=tuple(statistics.levels.tolist()), ordered=_is_ordered(statistics)
        )
    if kind == "count" or (kind is None and is_count and low >= 0):
        return Count(low, high)
    return Continuous(low, high)


def _find_limits(statistics: ColumnStatistics) -> tuple[float, float]:
    """Return the extremes at which values accumulate, and 0 for a non-negative column."""
    levels, counts = statistics.value_counts
    low = 0.0 if levels[0] >= 0 else -np.inf
    high = np.inf
    if len(levels) >= MIN_DISTINCT_VALUES - 1:
        # A limit is at least twice as frequent as the three levels beside it.
        min_count = max(3, MIN_LIMIT_FRACTION * counts.sum())
        if counts[0] >= max(min_count, 2 * counts[1:4].mean()):
            low = float(levels[0])
        if counts[-1] >= max(min_count, 2 * counts[-4:-1].mean()):
            high = float(levels[-1])
    return low, high


def _contains(angle: Angle, statistics: ColumnStatistics) -> bool:
    margin = angle.period / 1000  # Such as 3.1416 for pi.
    low, high = statistics.levels[[0, -1]] - angle.start
    return bool(low >= -margin and high <= angle.period + margin)


def _find_angle(statistics: ColumnStatistics) -> Angle | None:
    """Find a circle that the values span, and on which interpolation predicts them better."""
    levels = statistics.levels
    for angle in _CIRCLES:
        # A few small numbers span 2 pi or 24 by chance far more easily than they do 360.
        min_count = MIN_DISTINCT_VALUES if angle.period == 360 else MIN_OBSERVATIONS
        is_spanned = levels[-1] - levels[0] >= DOMINANT_FRACTION * angle.period
        is_proposed = len(levels) >= min_count and is_spanned and _contains(angle, statistics)
        if is_proposed and _is_circular(statistics, angle.period):
            return angle
    return None


def _is_circular(statistics: ColumnStatistics, period: float) -> bool:
    """Compare the midpoints of the shorter and the longer arc, where the values may wrap."""
    # A zero is omitted, since it often stands for a calm or for a dropout.
    is_used = statistics.values != 0
    values = statistics.values[is_used]
    subjects = statistics.subjects[is_used]
    circular_errors = []
    linear_errors = []
    for distance in _HOLDOUT_DISTANCES:
        before = values[: -2 * distance]
        truth = values[distance:-distance]
        after = values[2 * distance :]
        wraps = np.abs(after - before) > period / 2
        wraps &= subjects[: -2 * distance] == subjects[2 * distance :]
        errors = np.abs(wrap_difference((before + after)[wraps] / 2 - truth[wraps], period))
        linear_errors.append(errors)
        circular_errors.append(period / 2 - errors)
    return is_significantly_lower(
        np.concatenate(circular_errors), np.concatenate(linear_errors), ANGLE_ERROR_RATIO
    )


def _select_period(name: str, statistics: ColumnStatistics) -> Angle:
    """Return the circle for a declared angle that does not visibly wrap: degrees if possible."""
    circles = [angle for angle in _CIRCLES if _contains(angle, statistics)]
    span = np.ptp(statistics.levels)
    spanned = [angle for angle in circles if span >= DOMINANT_FRACTION * angle.period]
    if spanned:
        return spanned[0]
    if span <= 360:
        return Angle(start=-180.0 if statistics.levels[0] < 0 else 0.0)
    if not circles:
        raise OptionError(f"{name!r} cannot be an angle: its readings span more than 360 degrees.")
    return circles[0]


def _is_cumulative(statistics: ColumnStatistics) -> bool:
    """Return whether the values never decrease, except at a few resets or corrections."""
    changes = statistics.changes
    is_fall = changes < 0
    is_rise = changes > 0
    rises = changes[is_rise]
    has_enough_rises = len(rises) >= MIN_DISTINCT_VALUES * max(int(is_fall.sum()), 1)
    if not has_enough_rises or len(statistics.levels) < MIN_DISTINCT_VALUES:
        return False
    if not is_fall.any():
        return 2 * len(changes) >= MIN_OBSERVATIONS

    row_distances = np.diff(statistics.rows)[statistics.has_next]
    max_rise = (rises / row_distances[is_rise]).max()
    has_reset = is_reset(statistics.before, statistics.after)
    is_correction = is_fall & ~has_reset
    if has_reset.any():
        # Equal rises with a reset are a clock. A fall that one rise undoes is a dropout.
        is_sawtooth = np.mean(np.isclose(rises, np.median(rises))) >= DOMINANT_FRACTION
        if is_sawtooth or 2 * max_rise >= -changes.min():
            return False
        # After a reset within a gap, the total may have regained most of its value.
        is_correction &= row_distances == 1
    # A correction is rare, small and isolated. An amount that declines does so for several rows.
    are_rare = len(rises) >= MIN_RISES_PER_CORRECTION * is_correction.sum()
    are_small = (-changes[is_correction] <= max_rise).all()
    are_isolated = not (is_correction[1:] & is_correction[:-1]).any()
    return bool(are_rare and are_small and are_isolated)


def _is_categorical(statistics: ColumnStatistics) -> bool:
    """Return whether the column has a complete set of few levels, and is no rounded amount."""
    levels, counts = statistics.value_counts
    if levels.tolist() == [0, 1]:
        return len(statistics.values) >= MIN_DISTINCT_VALUES
    # A level that occurs once is unseen when it is held out.
    is_complete = (counts == 1).sum() <= MAX_UNSEEN_LEVEL_RATE * (counts.sum() - counts.max())
    if not 2 <= len(levels) <= MAX_LEVELS or not is_complete:
        return False
    rest_fraction = np.mean(statistics.changes == 0) if len(statistics.changes) else 0
    if len(statistics.values) < MIN_OBSERVATIONS:
        return len(statistics.changes) > MIN_DISTINCT_VALUES and rest_fraction > MAJORITY
    spacings = np.diff(levels)
    if len(levels) == 2 or not np.allclose(np.median(spacings), spacings.min(), rtol=0.01):
        return len(levels) == 2 or rest_fraction > MAJORITY or not _is_ordered(statistics)
    # Equally spaced levels are a count or a rounded amount, unless they persist and then jump.
    if not _is_ordered(statistics):
        errors = (statistics.changes != 0).astype(float)
        baseline_errors = (statistics.after != _shuffle(statistics.before)).astype(float)
        return rest_fraction > MAJORITY and is_significantly_lower(errors, baseline_errors)
    is_count = statistics.is_integer and spacings.min() == 1
    return bool(rest_fraction >= DOMINANT_FRACTION and not is_count)


def _is_ordered(statistics: ColumnStatistics) -> bool:
    """Return whether a change goes to a nearer level than a random change would."""
    levels = statistics.levels
    if not 2 < len(levels) <= MAX_FILLED_LABELS or _is_intermittent(statistics):
        return True
    is_change = statistics.changes != 0
    before = np.searchsorted(levels, statistics.before[is_change])[:SAMPLE_ROWS]
    after = np.searchsorted(levels, statistics.after[is_change])[:SAMPLE_ROWS]
    distances = np.abs(after - before)
    random_distances = np.abs(after - _shuffle(before))
    is_comparable = random_distances > 0
    return bool(len(distances)) and bool(
        np.mean(distances == 1) >= DOMINANT_FRACTION
        or is_significantly_lower(distances[is_comparable], random_distances[is_comparable])
    )


def _is_intermittent(statistics: ColumnStatistics) -> bool:
    """Return whether most values are 0, and the others seldom repeat, as with sporadic demand."""
    is_event = statistics.before != 0
    if statistics.levels[0] != 0 or 2 * np.count_nonzero(is_event) >= len(is_event):
        return False
    return bool(2 * np.count_nonzero(statistics.changes[is_event]) > np.count_nonzero(is_event))


def _shuffle(values: Float[np.ndarray, "count"]) -> Float[np.ndarray, "count"]:
    """Return `values` in a fixed random order, as a prediction that ignores time."""
    return np.random.default_rng(0).permutation(values)
