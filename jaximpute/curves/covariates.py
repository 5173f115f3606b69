"""Per-subject covariates, encoded as standardised regressors."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaximpute.errors import DataError, OptionError
from jaximpute.messages import format_truncated_list
from jaximpute.tables.parse_options import as_tuple
from jaximpute.tables.parsing.labels import has_labels, parse_labels
from jaximpute.tables.parsing.numbers import can_parse, parse_numbers
from jaximpute.tables.parsing.sentinels import check_sentinels
from jaximpute.tables.parsing.variables import check_invalid_cells
from jaximpute.tables.points import Points

_POLYNOMIAL_DEGREE = 3
# A number with at most this many distinct values may be a code for groups, so its polynomial gets
# enough terms to give each value its own effect.
_MAX_ORDINAL_LEVELS = 8
_MAX_CATEGORICAL_LEVELS = 50
_MAX_ITEMS_IN_MESSAGE = 5


class NumericCovariate(NamedTuple):
    """A numeric column, encoded as polynomials that are orthonormal over the fitted subjects.

    Beyond the fitted range the linear term is extrapolated, and the others are constant.

    Attributes:
      name: The column's name.
      low: The smallest fitted value.
      high: The largest fitted value.
      coefficients: Of each term, on the powers of the value after scaling to [-1, 1].
    """

    name: str
    low: float
    high: float
    coefficients: Float[np.ndarray, "_powers _terms"]

    @classmethod
    def fit(cls, name: str, values: Float[np.ndarray, "subjects"]) -> NumericCovariate:
        """Orthonormalise the powers of `values`, and drop the constant term."""
        level_count = len(np.unique(values))
        degree = level_count - 1 if level_count <= _MAX_ORDINAL_LEVELS else _POLYNOMIAL_DEGREE
        monomials = cls(name, float(values.min()), float(values.max()), np.eye(degree + 1))
        triangular_factor = np.linalg.qr(monomials._evaluate(values), "r") / np.sqrt(len(values))
        return monomials._replace(coefficients=np.linalg.pinv(triangular_factor)[:, 1:])

    def encode(self, points: Points) -> Float[np.ndarray, "subjects terms"]:
        """Return the polynomials of each subject's value in `points`."""
        return self._evaluate(_read_numbers(points, self.name))

    def _evaluate(
        self, values: Float[np.ndarray, "subjects"]
    ) -> Float[np.ndarray, "subjects terms"]:
        """Evaluate the polynomials at `values`."""
        scaled = 2 * (values - self.low) / (self.high - self.low) - 1
        clipped = scaled.clip(-1, 1)
        powers = clipped[:, None] ** np.arange(len(self.coefficients))
        terms = powers @ self.coefficients
        terms[:, 0] += self.coefficients[1, 0] * (scaled - clipped)
        return terms


class CategoricalCovariate(NamedTuple):
    """A categorical column, encoded as one standardised indicator per level.

    With two levels there is one indicator, since the other would be its negative.

    Attributes:
      name: The column's name.
      levels: The fitted levels, sorted.
      proportions: The fraction of the fitted subjects at each level.
    """

    name: str
    levels: tuple[str, ...]
    proportions: Float[np.ndarray, "_levels"]

    @classmethod
    def fit(cls, name: str, points: Points) -> CategoricalCovariate:
        """Count the subjects at each level of the column `name`.

        Raises:
          DataError: If the column has too many levels.
        """
        subject_codes, levels = _read_levels(points, name, fitted_levels=())
        codes, counts = np.unique(subject_codes, return_counts=True)
        if len(codes) > _MAX_CATEGORICAL_LEVELS:
            raise DataError(
                f"The covariate {name!r} has {len(codes)} levels. "
                f"Group them into at most {_MAX_CATEGORICAL_LEVELS}."
            )
        count_by_level = {levels[code]: count for code, count in zip(codes, counts, strict=True)}
        # Sorting makes the encoding independent of the order of the rows.
        sorted_levels = tuple(sorted(count_by_level))
        sorted_counts = np.array([count_by_level[level] for level in sorted_levels])
        return cls(name, sorted_levels, sorted_counts / counts.sum())

    def encode(self, points: Points) -> Float[np.ndarray, "subjects terms"]:
        """Return the indicators of each subject's level in `points`.

        Raises:
          DataError: If a level is not among the fitted `levels`.
        """
        codes, levels = _read_levels(points, self.name, self.levels)
        level_count = len(self.levels)
        unknown_levels = [levels[code] for code in np.unique(codes) if code >= level_count]
        if unknown_levels:
            raise DataError(
                f"The covariate {self.name!r} has the level {_format_items(unknown_levels)}, which "
                f"no fitted subject had. The fitted levels are {', '.join(map(repr, self.levels))}."
            )
        if level_count == 1:
            return np.zeros((len(codes), 1))
        stds = np.sqrt(self.proportions * (1 - self.proportions))
        indicators = (np.eye(level_count)[codes] - self.proportions) / stds
        if level_count == 2:
            return indicators[:, 1:]
        return indicators


class Covariates(NamedTuple):
    """The encodings of all covariate columns."""

    columns: tuple[NumericCovariate | CategoricalCovariate, ...]

    @classmethod
    def fit(cls, points: Points, covariates: object) -> Covariates | None:
        """Fit an encoding to each covariate column.

        Args:
          points: The parsed table.
          covariates: A column's name, several names, or None.

        Returns:
          None if `covariates` names no column.

        Raises:
          DataError: If a covariate cannot be parsed, is missing for a subject, changes within a
            subject, or is a number that all subjects share.
          OptionError: If a covariate is the id, time or value column.
        """
        names = list(dict.fromkeys(points.columns.resolve(as_tuple(covariates))))
        if not names:
            return None
        for name in names:
            if name in (*points.schema.keys, *points.schema.variables):
                raise OptionError(
                    f"{name!r} cannot be a covariate: it is the id, time or value column."
                )
        return cls(tuple(_fit_column(points, name) for name in names))

    def encode(self, points: Points) -> Float[np.ndarray, "subjects covariates"]:
        """Return the regressors of each subject in `points`."""
        return np.hstack([column.encode(points) for column in self.columns])


def _fit_column(points: Points, name: str) -> NumericCovariate | CategoricalCovariate:
    """Fit a numeric or a categorical encoding, according to the contents of the column `name`."""
    column = points.columns[name]
    if _is_mostly_numeric(points, name):
        values = _read_numbers(points, name)
        check_sentinels({name: values}, points.parse_options)
        if values.min() == values.max():
            raise DataError(
                f"The covariate {name!r} is the same for every subject, {values[0]:g}, "
                "so its effect cannot be estimated."
            )
        return NumericCovariate.fit(name, values)
    if not has_labels(column):
        raise DataError(
            f"The covariate {name!r} has the dtype {column.dtype}. Convert it to numbers or text."
        )
    return CategoricalCovariate.fit(name, points)


def _is_mostly_numeric(points: Points, name: str) -> bool:
    """Return whether at least half of the column's non-missing cells parse as numbers."""
    column = points.columns[name]
    if not can_parse(column):
        return False
    values, is_text = parse_numbers(column, points.parse_options)
    return bool(is_text.sum() <= (~np.isnan(values)).sum())


def _read_numbers(points: Points, name: str) -> Float[np.ndarray, "subjects"]:
    """Parse the column `name` as one finite number per subject."""
    column = points.columns[name]
    values, is_text = parse_numbers(column, points.parse_options)
    is_invalid = is_text | np.isinf(values)
    if is_invalid.any():
        check_invalid_cells({name: column[is_invalid]})
    return _reduce_to_subjects(points, name, values)


def _read_levels(
    points: Points, name: str, fitted_levels: tuple[str, ...]
) -> tuple[Int[np.ndarray, "subjects"], tuple[str, ...]]:
    """Return each subject's index into the levels, which are `fitted_levels` and any new ones."""
    codes, levels = parse_labels(points.columns[name], fitted_levels, points.parse_options)
    return _reduce_to_subjects(points, name, codes).astype(int), levels


def _reduce_to_subjects(
    points: Points, name: str, values: Float[np.ndarray, "rows"]
) -> Float[np.ndarray, "subjects"]:
    """Return each subject's one value of a covariate, which may be NaN in some of its rows."""
    row_index = points.row_index
    is_indexed = row_index.panel_row >= 0
    subject = row_index.subject[row_index.panel_row[is_indexed]]
    extremes = pd.Series(values[is_indexed]).groupby(subject).agg(["min", "max"])
    minimums, maximums = extremes.to_numpy().T

    varying_ids = row_index.subjects[minimums < maximums].tolist()
    if varying_ids:
        raise DataError(
            f"The covariate {name!r} changes within subject {_format_items(varying_ids)}. "
            "It must be constant: use its value at the first visit, for example."
        )
    missing_ids = row_index.subjects[np.isnan(minimums)].tolist()
    if missing_ids:
        raise DataError(
            f"The covariate {name!r} is missing for subject {_format_items(missing_ids)}. "
            "Fill it in, give it a level such as 'unknown', or drop those subjects."
        )
    return minimums


def _format_items(items: Iterable[Hashable]) -> str:
    """Format the first few levels or subject ids for an error message."""
    return format_truncated_list(map(repr, items), _MAX_ITEMS_IN_MESSAGE)
