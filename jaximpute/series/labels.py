"""Conversion between the user's labels, one per subject, and the targets of a network."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.errors import DataError
from jaximpute.messages import format_truncated_list
from jaximpute.tables.columns import SAMPLE
from jaximpute.tables.row_index import RowIndex


@dataclasses.dataclass(frozen=True)
class LabelEncoder:
    """Encodes class labels as indices, and regression labels as z-scores.

    Attributes:
      classes: The sorted class labels; empty for regression.
      mean, std: Of the regression labels.
    """

    classes: tuple[Hashable, ...] = ()
    mean: float = 0.0
    std: float = 1.0

    @property
    def output_count(self) -> int:
        """The number of outputs of the network's label head."""
        return len(self.classes) if self.classes else 1

    @property
    def task(self) -> str:
        """Either "classification" or "regression"."""
        return "classification" if self.classes else "regression"

    @classmethod
    def fit(
        cls, task: str, y: Any, row_index: RowIndex
    ) -> tuple[LabelEncoder, Float[np.ndarray, "subjects"]]:
        """Fit an encoder to the labels `y`.

        Args:
          task: "classification" or "regression".
          y: Labels keyed by subject id, in the subjects' order of appearance, or one for each row.
          row_index: The table's rows and subjects.

        Returns:
          The encoder, and each subject's encoded label, which is NaN if it has none.

        Raises:
          DataError: If `y` does not match the subjects, or has fewer than two distinct labels.
        """
        labels = _align_labels(y, row_index)
        if labels.nunique() < 2:
            raise DataError(
                f"task={task!r} needs at least two different labels in y, one per subject, "
                f"but y has {labels.nunique()}."
            )
        if task == "classification":
            indices, classes = pd.factorize(labels, sort=True)
            return cls(tuple(classes.tolist())), np.where(indices < 0, np.nan, indices)
        numbers = _convert_to_numbers(labels)
        encoder = cls(mean=float(np.nanmean(numbers)), std=float(np.nanstd(numbers)))
        return encoder, encoder.encode(y, row_index)

    def encode(self, y: Any, row_index: RowIndex) -> Float[np.ndarray, "subjects"]:
        """Return each subject's encoded label, or NaN if it has none.

        Raises:
          DataError: If `y` does not match the subjects, or has a class that was not fitted.
        """
        labels = _align_labels(y, row_index)
        if not self.classes:
            return (_convert_to_numbers(labels) - self.mean) / self.std
        indices = pd.Index(self.classes).get_indexer(labels)
        unknown_labels = labels[labels.notna().to_numpy() & (indices < 0)].tolist()
        if unknown_labels:
            raise DataError(
                f"The label {unknown_labels[0]!r} is not among the fitted classes: "
                f"{format_truncated_list(map(repr, self.classes))}."
            )
        return np.where(indices < 0, np.nan, indices)

    def decode(self, outputs: Float[np.ndarray, "subjects outputs"]) -> np.ndarray:
        """Convert the outputs of the network's label head to labels."""
        if self.classes:
            return np.array(self.classes)[outputs.argmax(axis=1)]
        return outputs[:, 0] * self.std + self.mean


def _convert_to_numbers(labels: pd.Series) -> Float[np.ndarray, "subjects"]:
    """Return regression labels as float64, with NaN for the missing ones."""
    numbers = pd.to_numeric(labels, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    is_invalid = labels.notna().to_numpy() & ~np.isfinite(numbers)
    if is_invalid.any():
        raise DataError(
            f"Regression labels must be finite numbers, but y has {labels[is_invalid].iloc[0]!r}."
        )
    return numbers


def _align_labels(y: Any, row_index: RowIndex) -> pd.Series:
    """Return one label per subject, in the order of `row_index.subjects`."""
    if y is None:
        raise DataError(
            "A task needs labels: pass y, with one per subject and NaN or None where unknown."
        )
    if isinstance(y, pd.DataFrame):
        y = y.squeeze(axis=1)
    elif isinstance(y, Mapping):
        y = pd.Series(y)
    if np.ndim(y) != 1:
        raise DataError(f"y must be one-dimensional, not of shape {np.shape(y)}.")
    has_index = isinstance(y, pd.Series)
    labels = y if has_index else pd.Series(np.asarray(y, object)).infer_objects()

    subjects = row_index.subjects
    if len(labels) == len(row_index.panel_row) and len(labels) != len(subjects):
        return _reduce_row_labels(labels, row_index)
    if has_index and _is_keyed_by_subject(labels.index, subjects):
        return labels.reindex(subjects)
    if len(labels) != len(subjects):
        raise DataError(f"y has {len(labels)} labels, but the data has {len(subjects)} subjects.")
    return labels.iloc[np.argsort(row_index.get_order_of_appearance())]


def _reduce_row_labels(labels: pd.Series, row_index: RowIndex) -> pd.Series:
    """Return each subject's label, given one label for each row of the input."""
    is_in_panel = row_index.panel_row >= 0
    grouped = labels[is_in_panel].groupby(row_index.subject[row_index.panel_row[is_in_panel]])
    is_ambiguous = grouped.nunique() > 1
    if is_ambiguous.any():
        subject = row_index.subjects[is_ambiguous.argmax()]
        raise DataError(f"Subject {subject!r} has more than one label in y.")
    return grouped.first()


def _is_keyed_by_subject(index: pd.Index, subjects: pd.Index) -> bool:
    """Return whether `index` holds subject ids."""
    has_subject_ids = subjects.names != [None] and subjects.name != SAMPLE
    if not has_subject_ids or not index.is_unique:
        return False
    if index.isin(subjects).all():
        return True
    # A default index can overlap the ids by coincidence.
    return not isinstance(index, pd.RangeIndex) and subjects.isin(index).any()
