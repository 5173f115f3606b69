"""Tests that fills have their column's type and format, and that observations never change."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy import nan
from table_helpers import impute_linear

from jaximpute.errors import DataError
from jaximpute.tables.parsing.number_writing import write_numbers

INT64_MAX = 2**63 - 1


def fill_cells(cells, dtype, **options):
    filled = impute_linear(pd.Series(cells, dtype=dtype), **options)
    assert filled.dtype == dtype
    return filled.tolist()


def write_second_cell(column, fill, decimal_separator="."):
    return write_numbers(column, np.array([1]), np.array([fill]), decimal_separator)


@pytest.mark.parametrize("gap", [None, nan, pd.NA, Decimal("NaN")])
@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_impute_fills_decimal_objects_with_decimals(gap, options):
    cells = fill_cells([Decimal("1.100"), gap, Decimal("1.350")], object, **options)
    assert list(map(repr, cells)) == ["Decimal('1.100')", "Decimal('1.225')", "Decimal('1.350')"]


@pytest.mark.parametrize(
    "arrow_type", [pa.decimal128(3, 2), pa.decimal128(38, 30), pa.decimal256(60, 2)]
)
def test_impute_fills_arrow_decimals_at_their_scale(arrow_type):
    cells = [Decimal("9.97"), None, Decimal("9.99")]
    assert fill_cells(cells, pd.ArrowDtype(arrow_type)) == [cells[0], Decimal("9.98"), cells[2]]


def test_write_numbers_clips_to_decimal_precision():
    column = pd.Series([Decimal("9.97"), None], dtype=pd.ArrowDtype(pa.decimal128(3, 2)))
    assert write_second_cell(column, 12.0)[1] == Decimal("9.99")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (INT64_MAX, "Int64"),
        (-INT64_MAX, "Int64"),
        (2**64 - 1, "UInt64"),
        (INT64_MAX - 7, "int64[pyarrow]"),
        (INT64_MAX, object),
    ],
)
def test_impute_fills_large_constant_exactly(value, dtype):
    assert fill_cells([value, None, value], dtype) == [value] * 3


def test_impute_does_not_overflow_at_integer_maximum():
    cells = fill_cells([INT64_MAX - 2**61, None, INT64_MAX, None], "Int64")
    assert cells == [INT64_MAX - 2**61, pytest.approx(INT64_MAX - 2**60), INT64_MAX, INT64_MAX]


@pytest.mark.parametrize("dtype", ["Int64", object])
def test_impute_rejects_differences_beyond_float64_precision(dtype):
    with pytest.raises(DataError, match=f"Subtract {INT64_MAX - 10} from the column"):
        fill_cells([INT64_MAX - 10, None, INT64_MAX - 2], dtype)
    assert fill_cells([0, None, 8], dtype) == [0, 4, 8]


def test_impute_preserves_large_integers_without_gaps():
    integers = [INT64_MAX - 2, INT64_MAX - 1, INT64_MAX]
    assert impute_linear(pd.DataFrame({"n": integers, "x": [1, None, 3]})).n.tolist() == integers


def test_write_numbers_preserves_large_integers_beside_emptied_cell():
    column = write_second_cell(pd.Series([INT64_MAX, 0, INT64_MAX - 1]), nan)
    assert column.tolist() == [INT64_MAX, pd.NA, INT64_MAX - 1]


@pytest.mark.parametrize(
    ("example", "fill", "decimal_separator", "expected"),
    [
        ("2,5", 3.25, ",", "3,25"),
        ("090", 45.0, ".", "045"),
        ("1,234", 1235.0, ".", "1,235"),
        ("1.234", 1235.0, ",", "1.235"),
        ("49.3%", 50.5, ".", "50.5%"),
        ("21,6 °C", -1.5, ",", "-1,5 °C"),
        ("$49.6", -2.5, ".", "-$2.5"),
        ("R$ 7", 8.0, ".", "R$ 8"),
    ],
)
def test_write_numbers_copies_text_format(example, fill, decimal_separator, expected):
    column = write_second_cell(pd.Series([example, ""]), fill, decimal_separator)
    assert column.tolist() == [example, expected]
