import numpy as np
import pytest

from jaximpute.classical.simple import interpolate_linear
from jaximpute.datasets.protocols import PROTOCOL_LOADERS, load_aqi36_protocol


@pytest.mark.parametrize("name", ["etth1", "aqi36"])
def test_restrict_to_windows_keeps_test_cells(name):
    protocol = PROTOCOL_LOADERS[name](simulated=True)

    strict = protocol.restrict_to_windows()

    assert strict.splits.test.lengths.max() == protocol.window
    assert not any(panel.periods for panel in strict.splits[:3])
    np.testing.assert_array_equal(
        strict.splits.test.values[strict.test_mask], protocol.splits.test.values[protocol.test_mask]
    )


@pytest.mark.parametrize(
    ("name", "window_counts", "published_mae"),
    [
        pytest.param("physionet", [2558, 640, 799], 0.366, marks=pytest.mark.slow),
        ("etth1", [212, 75, 71], 0.197),
    ],
)
def test_real_protocol_reproduces_published_linear_mae(
    real_data, name, window_counts, published_mae
):
    protocol = PROTOCOL_LOADERS[name](real_data).restrict_to_windows()
    test = protocol.splits.test

    errors = interpolate_linear(test.hide(protocol.test_mask)) - test.values

    assert [len(panel.lengths) for panel in protocol.splits[:3]] == window_counts
    assert np.abs(errors[protocol.test_mask]).mean() == pytest.approx(published_mae, rel=0.08)


def test_real_aqi36_protocol_has_published_test_cell_count(real_data):
    assert load_aqi36_protocol(real_data).restrict_to_windows().test_mask.sum() == 20_434
