"""Splits a panel into training, validation and test data."""

from __future__ import annotations

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaximpute.panel import Panel, compute_mean_and_std


class Splits(NamedTuple):
    """Three panels, standardised by the same statistics. Create them with `of` or `split_subjects`.

    Attributes:
      train, validation, test: Z-scores. ``values * deviation + mean`` restores the units.
      mean, deviation: The mean and the standard deviation of each variable in the training data.
      label_outputs: 0 without labels, 1 for regression, else the number of classes.
    """

    train: Panel
    validation: Panel
    test: Panel
    mean: Float[np.ndarray, "variables"]
    deviation: Float[np.ndarray, "variables"]
    label_outputs: int = 0

    @classmethod
    def of(cls, train: Panel, validation: Panel, test: Panel, label_outputs: int = 0) -> Splits:
        """Standardise three panels with the statistics of `train` alone.

        Args:
          train: The training data, in its original units.
          validation: The data for model selection, in the same units.
          test: The data for the final scores, in the same units.
          label_outputs: 0 without labels, 1 for regression, else the number of classes.

        Returns:
          The standardised panels, and the statistics.

        Example:
          >>> train = Panel.from_samples(np.reshape([0, 4], (1, 2, 1)))
          >>> test = Panel.from_samples(np.reshape([2, 8], (1, 2, 1)))
          >>> Splits.of(train, test, test).test.values.ravel()
          array([0., 3.])
        """
        mean, deviation = compute_mean_and_std(train.values)
        splits = cls(train, validation, test, mean, deviation, label_outputs)
        return splits._replace(
            train=splits.standardise(train),
            validation=splits.standardise(validation),
            test=splits.standardise(test),
        )

    def standardise(self, panel: Panel) -> Panel:
        """Standardise another panel with the training statistics.

        Args:
          panel: The same variables, in their original units.

        Returns:
          The panel's z-scores.

        Example:
          >>> panel = Panel.from_samples(np.reshape([0, 4], (1, 2, 1)))
          >>> Splits.of(panel, panel, panel).standardise(panel).values.ravel()
          array([-1.,  1.])
        """
        return panel.with_values((panel.values - self.mean) / self.deviation)


def split_subjects(
    panel: Panel, test: float, validation: float, label_outputs: int = 0, seed: int = 0
) -> Splits:
    """Assign each subject at random to the training, validation or test split.

    Args:
      panel: The data, in its original units.
      test: The fraction of the subjects in the test split.
      validation: The fraction of the remaining subjects in the validation split.
      label_outputs: 0 without labels, 1 for regression, else the number of classes.
      seed: The random seed.

    Returns:
      The three splits, standardised as by `Splits.of`.

    Example:
      >>> panel = Panel.from_samples(np.ones((10, 3, 1)))
      >>> splits = split_subjects(panel, test=0.2, validation=0.25)
      >>> [len(split.lengths) for split in (splits.train, splits.validation, splits.test)]
      [6, 2, 2]
    """
    subject_count = len(panel.lengths)
    test_count = round(test * subject_count)
    validation_count = round(validation * (subject_count - test_count))
    permutation = np.random.default_rng(seed).permutation(subject_count)
    test_indices, validation_indices, train_indices = np.split(
        permutation, [test_count, test_count + validation_count]
    )
    return Splits.of(
        panel.take(np.sort(train_indices)),
        panel.take(np.sort(validation_indices)),
        panel.take(np.sort(test_indices)),
        label_outputs,
    )


def select_rows(panel: Panel, keep: Bool[np.ndarray, "rows"]) -> Panel:
    """Select rows of a single series.

    Args:
      panel: A panel with one subject.
      keep: True at the rows to select.

    Returns:
      A panel with a subject for each run of selected rows, so that no window or context spans two
      runs.

    Example:
      >>> panel = Panel.from_samples(np.arange(5).reshape(1, 5, 1))
      >>> select_rows(panel, np.array([True, True, False, True, False])).lengths
      array([2, 1])
    """
    transition_indices = np.flatnonzero(np.diff(keep, prepend=False, append=False))
    start_indices = transition_indices[0::2]
    end_indices = transition_indices[1::2]
    return panel.spans(start_indices, end_indices - start_indices)


def cut_windows(panel: Panel, length: int, keep_rest: bool = False) -> Panel:
    """Cut each subject into consecutive windows.

    Args:
      panel: The data.
      length: The number of rows in a window.
      keep_rest: Keep each subject's final window even if it is shorter than `length`.

    Returns:
      A panel with a subject for each window and no calendar periods, so that a model has no
      context beyond a window.

    Example:
      >>> panel = Panel.from_samples(np.arange(5).reshape(1, 5, 1))
      >>> cut_windows(panel, 2, keep_rest=True).lengths
      array([2, 2, 1])
    """
    start_indices = []
    lengths = []
    for subject_start, subject_end in itertools.pairwise(panel.offsets):
        for window_start in range(subject_start, subject_end, length):
            window_length = min(length, subject_end - window_start)
            if keep_rest or window_length == length:
                start_indices.append(window_start)
                lengths.append(window_length)
    windows = panel.spans(np.array(start_indices, int), np.array(lengths, int))
    return dataclasses.replace(windows, periods=())
