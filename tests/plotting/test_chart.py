"""The data of a time-series chart."""

import numpy as np

from jaximpute.plotting.chart import Chart


def test_unwrap_angles_removes_the_jump_at_north():
    chart = Chart(
        title="wind",
        times=np.arange(3),
        time_unit="",
        observed=np.array([350, np.nan, 4]),
        fills={"fills": np.array([350, 357, 4])},
        band=[np.array([350, 340, 4]), np.array([350, 14, 4])],
        angle_period=360,
    )

    unwrapped = chart.unwrap_angles()

    np.testing.assert_allclose(unwrapped.fills["fills"], [350, 357, 364])
    np.testing.assert_allclose(unwrapped.band, [[350, 340, 364], [350, 374, 364]])
