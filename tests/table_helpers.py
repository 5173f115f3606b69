"""Utilities for the tests of `jaximpute.tables`."""

import ast
import functools
import io
import re
from pathlib import Path

import pandas as pd

import jaximpute
from jaximpute.estimators.pipeline import infer_table

CASES_DIRECTORY = Path(__file__).parent / "cases"

HOURS = pd.date_range("2024-12-29 18:00", periods=100, freq="h")
HALF_HOURS = pd.date_range("2024-12-30 18:00", periods=100, freq="30min")
DAYS = pd.date_range("2024-11-20", periods=100)
WEEKS = pd.date_range("2020-06-01", periods=100, freq="7D")
MONTHS = pd.date_range("2019-03-01", periods=40, freq="MS")
QUARTERS = pd.date_range("2010-01-01", periods=40, freq="QS")

# Linear interpolation is the fastest method, and its fills can be computed by hand.
impute_linear = functools.partial(jaximpute.impute, method="linear")


def read_case(name, **options):
    """Read a CSV file of `CASES_DIRECTORY`, with the `options` of `pandas.read_csv`."""
    return pd.read_csv(CASES_DIRECTORY / name, **options)


def parse_csv(text, **options):
    """Parse the output of a command, with the `options` of `pandas.read_csv`."""
    return pd.read_csv(io.StringIO(text), comment="#", **options)


def parse_frame(frame, **options):
    """Return the `ParsedTable` that an `Imputer` with these `options` would be fitted on."""
    return infer_table(jaximpute.Imputer(**options), frame)[0]


def extract_advice(message):
    """Return the keyword arguments of each call that `message` suggests in backticks."""
    suggestions = []
    for arguments in re.findall(r"`([a-z_]+=[^`]+)`", str(message)):
        keywords = ast.parse(f"call({arguments})", mode="eval").body.keywords
        suggestions.append({keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords})
    return suggestions


def assert_rows_are_restored(time_columns, dropped_rows=(5, 6, 7, 30), **options):
    """Drop rows from a table with these time columns, and check that `add_rows` restores them."""
    complete = pd.DataFrame(time_columns).assign(x=1.0)
    incomplete = complete.drop(complete.index[list(dropped_rows)])
    options.setdefault("time", list(time_columns))
    pd.testing.assert_frame_equal(impute_linear(incomplete, add_rows=True, **options), complete)
