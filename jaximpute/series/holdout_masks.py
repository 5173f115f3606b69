"""Masks of observations to hold out: copies of a panel's own gaps, and random gaps of each kind."""

from __future__ import annotations

import math

import numpy as np
from jaxtyping import Bool, Int

from jaximpute.gap_statistics import GapKind, GapProfile, find_runs
from jaximpute.panel import Panel, find_true_cells

# A copied gap covers at most this fraction of its subject's rows, so that it can still be filled.
_MAX_LENGTH_FRACTION = 0.25
_MAX_COPIES = 8
# With at least this many subjects, all of one subject's observations of a variable may be held out.
_MIN_SUBJECTS_FOR_FULL_GAP = 4
# Random gaps are at most as long as the panel's long gaps, clipped to this range.
_MAX_LENGTH_RANGE = (12, 200)
# The probability of a random gap falls with this power of its length. A short gap costs few cells,
# and the tail quantiles need many gaps.
_LENGTH_EXPONENT = -1.5


def copy_gaps(
    rng: np.random.Generator, panel: Panel, fraction: float
) -> Bool[np.ndarray, "rows variables"]:
    """Copy the panel's own gaps to random times and subjects.

    Gaps that start together are moved together. A leading or trailing gap remains one.

    Args:
      rng: The random generator.
      panel: The data.
      fraction: The approximate maximum fraction of the observations to select.

    Returns:
      A mask of observed cells.
    """
    start_rows, variables, lengths = find_runs(panel, ~panel.observed)
    subjects = panel.subject_of_row[start_rows]
    subject_count = len(panel.lengths)
    is_leading = start_rows == panel.offsets[subjects]
    is_trailing = start_rows + lengths == panel.offsets[subjects + 1]
    is_full = is_leading & is_trailing

    max_lengths = np.ceil(_MAX_LENGTH_FRACTION * panel.lengths[subjects]).astype(int)
    lengths = np.minimum(lengths, max_lengths)
    if subject_count >= _MIN_SUBJECTS_FOR_FULL_GAP:
        lengths[is_full] = panel.lengths[subjects[is_full]]
    else:
        lengths[is_full] = 0
    if not lengths.any():
        return np.zeros(panel.values.shape, bool, order="F")

    # The gaps of an event start together, and share their random numbers.
    start_keys = panel.times[start_rows] if panel.names else start_rows
    unique_keys, events = np.unique(start_keys, return_inverse=True)
    event_count = len(unique_keys)
    expected_copies = min(fraction * panel.values.size / lengths.sum(), _MAX_COPIES)
    pass_count = math.ceil(expected_copies)

    # +1 at the start of each copy, and -1 after its end.
    transitions = np.zeros((len(panel.values) + 1, panel.variable_count), np.int32, order="F")
    for pass_index in range(pass_count):
        is_copied = rng.random(event_count)[events] < expected_copies / pass_count
        if pass_index == 0:
            # The longest gap contributes most to the table's error, so it is always copied.
            is_copied[np.argmax(np.where(is_full, 0, lengths))] = True
        subject_shifts = rng.integers(subject_count, size=event_count)[events]
        target_subjects = (subjects + subject_shifts) % subject_count
        span_starts, span_ends = panel.observed_spans[:, target_subjects, variables]
        span_lengths = span_ends - span_starts

        # A gap at an end cannot move, so its length varies instead, by up to a factor of 2.
        log_factors = rng.uniform(-1, 1, event_count)[events]
        factors = np.where(is_leading | is_trailing, 2**log_factors, 1)
        copy_lengths = np.minimum(np.rint(lengths * factors).astype(int), span_lengths // 3)
        copy_lengths = np.where(is_full & (lengths > 0), span_lengths, copy_lengths)

        random_positions = rng.random(event_count)[events]
        positions = np.select([is_leading, is_trailing], [0, 1], random_positions)
        copy_starts = span_starts + (positions * (span_lengths - copy_lengths)).astype(int)
        copy_ends = copy_starts + copy_lengths
        np.add.at(transitions, (copy_starts[is_copied], variables[is_copied]), 1)
        np.add.at(transitions, (copy_ends[is_copied], variables[is_copied]), -1)
    return (np.cumsum(transitions[:-1], axis=0, dtype=np.int32) > 0) & panel.observed


def draw_gaps(
    rng: np.random.Generator,
    panel: Panel,
    fraction: float,
    profile: GapProfile,
    groups: Int[np.ndarray, "variables"] | None = None,
) -> Bool[np.ndarray, "rows variables"]:
    """Sample random gaps, with equal expected numbers of cells in each gap kind.

    Args:
      rng: The random generator.
      panel: The data.
      fraction: The approximate fraction of the observations to select.
      profile: Determines the maximum gap length.
      groups: The result of `find_co_missing_groups`. The variables of a group get the same gaps.

    Returns:
      A mask of observed cells.
    """
    variable_indices = np.arange(panel.variable_count)
    if groups is None:
        groups = variable_indices
    kinds = [kind for kind in GapKind if kind != GapKind.OUTAGE or panel.variable_count > 1]
    # Gaps are drawn for the first variable of each group, and then copied to the others.
    start_candidates = np.flatnonzero(panel.observed & (groups == variable_indices))
    max_length = int(np.clip(profile.run_length_p90, *_MAX_LENGTH_RANGE))
    max_length = max(2, min(max_length, int(panel.lengths.max()) // 4))
    length_choices = {
        GapKind.POINT: np.array([1]),
        GapKind.BLOCK: np.arange(2, max_length + 1),
        GapKind.OUTAGE: np.arange(1, max_length + 1),
    }

    mask = np.zeros_like(panel.observed)
    for kind in kinds:
        choices = length_choices[kind]
        probabilities = choices**_LENGTH_EXPONENT
        probabilities /= probabilities.sum()
        population = len(panel.values) if kind == GapKind.OUTAGE else len(start_candidates)
        expected_count = fraction / len(kinds) * population / (choices @ probabilities)
        # Stochastic rounding keeps the expected count.
        gap_count = int(expected_count + rng.random())

        start_cells = rng.choice(start_candidates, gap_count)
        start_rows, variables = np.divmod(start_cells, panel.variable_count)
        subject_ends = panel.offsets[panel.subject_of_row[start_rows] + 1]
        lengths = rng.choice(choices, gap_count, p=probabilities)
        lengths = np.minimum(lengths, subject_ends - start_rows)
        gap_index, steps = find_true_cells(np.arange(lengths.max(initial=1)) < lengths[:, None])
        rows = start_rows[gap_index] + steps
        if kind == GapKind.OUTAGE:
            mask[rows] = True
        else:
            mask[rows, variables[gap_index]] = True
    return mask[:, groups] & panel.observed
