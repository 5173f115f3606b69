"""Tests of the parsing of numbers, their separators and their units."""

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_array_equal

from jaximpute.errors import DataError
from jaximpute.tables.parse_options import ParseOptions
from jaximpute.tables.parsing.numbers import infer_decimal_separator, parse_numbers
from jaximpute.tables.parsing.text import TEXT

PLAIN_NUMBERS = ["1.5", "-.5", "+2", "7.", "1E-3", "1e999", "0.10000000000000002"]
SEPARATED_NUMBERS = ["1,5", "1.234", "1,234", "1.234,5", "1 234"]
NON_NUMBERS = ["", "NA", "nan", "inf", "0x10", "1_000", "--5", "1e", "1-2", "\u0663"]


def parse_texts(texts, **options):
    return parse_numbers(pd.Series(texts, dtype=TEXT), ParseOptions(**options))


def infer_separator(texts):
    return infer_decimal_separator(ParseOptions(), [pd.Series(texts, dtype=TEXT)]).decimal


@pytest.mark.parametrize("decimal", [".", ","])
def test_parse_numbers_fast_path_matches_general_path(decimal):
    for text in PLAIN_NUMBERS + SEPARATED_NUMBERS + NON_NUMBERS:
        fast_result = parse_texts([text, "3"], decimal=decimal)
        # A word that ends in a digit makes Arrow's cast of the whole column fail.
        general_result = parse_texts([text, "3", "error 7"], decimal=decimal)
        assert_array_equal(fast_result, np.array(general_result)[:, :2], text)


@pytest.mark.parametrize("token", ["", " ", "NA", "n/a", "#N/A", "NaN", "NULL", "None", "-", "?"])
def test_parse_numbers_treats_usual_token_as_gap(token):
    values, is_invalid = parse_texts(["1", token])
    assert_array_equal(values, [1, nan])
    assert not is_invalid.any()


@pytest.mark.parametrize("word", ["nil", "NIL", "none", "zero", "trace"])
def test_parse_numbers_treats_other_word_as_gap_only_on_request(word):
    assert parse_texts(["1", word])[1].tolist() == [False, True]
    assert not parse_texts(["1", word], missing=(word,))[1].any()


@pytest.mark.parametrize(
    "template", ["{}%", "{} °C", "{}kg", "{} m/s", "{} µg/m³", "{} m3", "${}", "€ {}", "{} EUR"]
)
def test_parse_numbers_ignores_constant_unit(template):
    texts = [template.format(number) for number in ("12.5", "-3", "1,200.5")]
    values, is_invalid = parse_texts([*texts, "n/a"])
    assert_array_equal(values, [12.5, -3, 1200.5, nan])
    assert not is_invalid.any()


@pytest.mark.parametrize("texts", [["900 MB", "1.1 GB"], ["$5", "€7"], ["5 m", "5 mm"]])
def test_parse_numbers_rejects_mixed_units(texts):
    assert parse_texts(texts)[1].all()


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.5", "1,234"], "."),
        (["1,5", "1.234"], ","),
        (["1,5 €", "2,25 €"], ","),
        (["1", "0.999", "1.001"], "."),
        (["0", "1.125", "3.250"], "."),
    ],
)
def test_infer_decimal_separator_uses_unambiguous_cells(texts, expected):
    assert infer_separator(texts) == expected


@pytest.mark.parametrize("texts", [["1,234", "999"], ["996", "1.001"], ["1.004", "1.001", "998"]])
def test_infer_decimal_separator_rejects_possible_thousands(texts):
    with pytest.raises(DataError, match=r"`decimal='\.'` or `decimal=','`"):
        infer_separator(texts)
