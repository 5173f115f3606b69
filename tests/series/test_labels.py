"""The alignment of labels with subjects, and their encoding."""

import numpy as np
import pandas as pd
import pytest

from jaximpute import Imputer
from jaximpute.errors import DataError
from jaximpute.estimators.pipeline import infer_table
from jaximpute.series.labels import LabelEncoder


@pytest.fixture(scope="module")
def row_index():
    """Return the index of three subjects with two rows each, in the order c, a, b."""
    frame = pd.DataFrame({"id": list("ccaabb"), "t": [0, 1] * 3, "x": np.linspace(0.1, 0.7, 6)})
    table, _ = infer_table(Imputer(id="id", time="t"), frame)
    return table.row_index


@pytest.mark.parametrize(
    "y",
    [
        pytest.param({"a": "low", "c": "high"}, id="by id"),
        pytest.param(["high", "low", None], id="by order of appearance"),
        pytest.param(["high", "high", "low", None, None, None], id="by row"),
    ],
)
def test_fit_aligns_classes_with_subjects(y, row_index):
    encoder, encoded = LabelEncoder.fit("classification", y, row_index)
    assert encoder.classes == ("high", "low")
    by_subject = pd.Series(encoded, index=row_index.subjects)
    np.testing.assert_array_equal(by_subject[["a", "b", "c"]], [1, np.nan, 0])


def test_decode_inverts_regression_encoding(row_index):
    labels = pd.Series({"a": 1.0, "b": 2.0, "c": 6.0})
    encoder, encoded = LabelEncoder.fit("regression", labels, row_index)
    np.testing.assert_allclose([encoded.mean(), encoded.std()], [0, 1], atol=1e-12)
    np.testing.assert_allclose(encoder.decode(encoded[:, None]), labels[row_index.subjects])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, 1, 1], "at least two different labels in y, one per subject, but y has 1"),
        ([1, 2], "y has 2 labels, but the data has 3 subjects"),
        ([1, 2, 3, 3, 4, 4], "Subject 'c' has more than one label"),
        ([1, 2, "many"], "must be finite numbers, but y has 'many'"),
    ],
)
def test_fit_rejects_invalid_labels(y, message, row_index):
    with pytest.raises(DataError, match=message):
        LabelEncoder.fit("regression", y, row_index)
