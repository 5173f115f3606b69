import tarfile

import numpy as np
import pytest

from jaximpute.datasets import physionet

STAY = """Time,Parameter,Value
00:00,RecordID,7
00:00,Age,61
00:00,Gender,1
00:00,Height,-1
00:00,Weight,80
00:00,ICUType,2
02:10,HR,60
02:50,HR,80
03:30,MechVent,1
05:00,Na,140
"""


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    """Create a data directory whose set a contains only `STAY`."""
    monkeypatch.setattr(physionet, "STAY_COUNT", 1)
    directory = tmp_path / "physionet2012"
    directory.mkdir()
    (directory / "Outcomes-a.txt").write_text("RecordID,In-hospital_death\n7,1\n")
    (tmp_path / "7.txt").write_text(STAY)
    with tarfile.open(directory / "set-a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "7.txt", "set-a/7.txt")
    return tmp_path


def test_load_computes_hourly_means(data_dir):
    expected = np.full((48, len(physionet.VARIABLES)), np.nan)
    expected[2, physionet.VARIABLES.index("HR")] = 70
    expected[5, physionet.VARIABLES.index("Na")] = 140

    np.testing.assert_array_equal(physionet.load("a", data_dir).values, expected)


def test_load_appends_descriptors(data_dir):
    expected = np.tile([61, 1, np.nan, 80, 0, 1, 0, 0, 0], (48, 1))
    expected[3, -1] = 1

    panel = physionet.load("a", data_dir, include_descriptors=True)

    np.testing.assert_array_equal(panel.values[:, 35:], expected)


@pytest.mark.slow
def test_load_real_data_has_descriptors_of_first_stay(real_data):
    # Record 132539 is a woman of 54 in the surgical ICU, with no height, weight or ventilation.
    expected = np.tile([54, 0, np.nan, np.nan, 0, 0, 0, 1, 0], (48, 1))

    panel = physionet.load("a", real_data, include_descriptors=True)

    np.testing.assert_array_equal(panel.take([0]).values[:, 35:], expected)
