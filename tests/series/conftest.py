"""Data sets with known true values, for the accuracy and coverage tests."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaximpute import Imputer, masks

CASES_DIRECTORY = Path(__file__).parent.parent / "cases"


@pytest.fixture(scope="session")
def evaluate_case():
    """Return a function that imputes a table of tests/cases, with one fit per table and options.

    The function returns a frame of `column`'s missing cells, with their fill, truth, bounds, error
    and coverage, and that column's row of the report.
    """

    @functools.cache
    def impute_case(name, **options):
        table = pd.read_csv(CASES_DIRECTORY / f"{name}.csv")
        imputer = Imputer(**options)
        filled = imputer.fit_transform(table)
        lower, upper = imputer.interval(table)
        return table, filled, lower, upper, imputer.report_

    def evaluate(name, column, **options):
        table, filled, lower, upper, report = impute_case(name, **options)
        truth = pd.read_csv(CASES_DIRECTORY / f"{name}_truth.csv")[column]
        cells = table.assign(
            fill=filled[column],
            truth=truth,
            lower=lower[column],
            upper=upper[column],
            error=(filled[column] - truth).abs(),
            is_covered=truth.between(lower[column], upper[column]),
        )
        return cells[table[column].isna()], report.loc[column]

    return evaluate


@pytest.fixture(scope="session")
def make_random_walks():
    """Return a function that gives random walks, complete and with point and block gaps."""

    def make_walks(seed, row_count, column_count=1):
        rng = np.random.default_rng(seed)
        truth = rng.normal(size=(row_count, column_count)).cumsum(axis=0)
        observed = np.ones(truth.shape, bool)
        point_mask = masks.hide_points(rng, observed, 0.1)
        block_mask = masks.hide_blocks(rng, observed, 0.1, (2, 12))
        return truth, np.where(point_mask | block_mask, np.nan, truth)

    return make_walks


@pytest.fixture(scope="session")
def co_missing_noise(make_random_walks):
    """Return white noise, complete and incomplete, whose columns 0 and 1 are identical."""
    walks, incomplete_walks = make_random_walks(2, 3000, 4)
    source_columns = [0, 0, 2, 3]
    truth = np.diff(walks, axis=0, prepend=0)[:, source_columns]
    return truth, np.where(np.isnan(incomplete_walks[:, source_columns]), np.nan, truth)


@pytest.fixture
def read_case():
    """Return a function that reads a table of tests/cases by its name."""
    return lambda name: pd.read_csv(CASES_DIRECTORY / f"{name}.csv")
