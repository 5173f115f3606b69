import gzip

import numpy as np
import pytest

from jaximpute.datasets import activity
from jaximpute.datasets.splits import split_subjects
from jaximpute.errors import DataError

ROW = b"A01,010-000-024-033,633790226051280329,27.05.2009 14:03:25:127,4.06,1.89,0.5,walking\n"


@pytest.fixture(scope="module")
def real_panel(real_data):
    return activity.load(real_data)


def test_load_explains_missing_file(tmp_path):
    with pytest.raises(DataError, match=r"is missing.*https://.*--simulated"):
        activity.load(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"not gzip", id="not-gzip"),
        pytest.param(gzip.compress(ROW * 99)[:-20], id="truncated"),
        pytest.param(gzip.compress(ROW), id="too-few-rows"),
        pytest.param(gzip.compress(b"<html>\n"), id="html"),
        pytest.param(gzip.compress(b"\xff\xfe"), id="not-utf-8"),
    ],
)
def test_load_rejects_corrupt_file(tmp_path, content):
    (tmp_path / "activity").mkdir()
    (tmp_path / f"{activity.SOURCE.path}.gz").write_bytes(content)
    with pytest.raises(DataError, match=r"ConfLongDemo_JSI\.txt\.gz is corrupt"):
        activity.load(tmp_path)


def test_load_real_data_has_one_tag_per_row(real_panel):
    assert real_panel.values.shape == (4110 * 40, 12)
    assert (real_panel.observed.sum(1) == 3).all()


def test_load_real_data_has_expected_majority_class(real_panel):
    class_counts = np.bincount(real_panel.labels.astype(int))
    assert class_counts.max() / 4110 == pytest.approx(0.33, abs=0.002)


def test_split_subjects_of_real_data_standardises_training_split(real_panel):
    splits = split_subjects(real_panel, test=0.1, validation=0.2)

    assert [len(panel.lengths) for panel in splits[:3]] == [2959, 740, 411]
    np.testing.assert_allclose(np.nanstd(splits.train.values, 0), 1)
