"""Limits on the size of a table, and on the work that inference spends on it."""

from jaximpute.errors import DataError

MAX_CELLS = 50_000_000
MAX_VARIABLES = 2_000
TOO_MANY_VARIABLES = (
    f"beyond the limit of {MAX_VARIABLES:,}. Split them into groups, and fill each group by itself."
)
# `add_rows` may add this many rows for each existing row, or `MIN_ADDED_ROW_LIMIT` in total.
MAX_ADDED_ROW_RATIO = 20
MIN_ADDED_ROW_LIMIT = 10_000
# Each label of a text column is a channel: the limits for a filled column and for all predictors.
MAX_FILLED_LABELS = 64
MAX_PREDICTOR_LABELS = 32
# Inference examines at most this many rows, and this many columns, where a sample is sufficient.
SAMPLE_ROWS = 20_000
SAMPLE_COLUMNS = 8


def check_size(row_count: int, variable_count: int) -> None:
    """Raise `DataError` if a panel of this shape exceeds `MAX_VARIABLES` or `MAX_CELLS`."""
    if variable_count > MAX_VARIABLES:
        raise DataError(f"{variable_count:,} variables are {TOO_MANY_VARIABLES}")
    if row_count * variable_count > MAX_CELLS:
        raise DataError(
            f"{row_count:,} times by {variable_count:,} variables is beyond the limit of "
            f"{MAX_CELLS:,} cells. Fill it part by part, on Dask: save it as a directory of "
            "Parquet files and run jaximpute fill DIRECTORY -o DIRECTORY, or pass a Dask "
            "DataFrame in Python. Both need pip install 'jaximpute[dask]'."
        )
