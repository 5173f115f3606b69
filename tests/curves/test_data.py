import numpy as np

from jaximpute.curves.data import Curves, HeldOutPoints


def test_from_points_averages_consecutive_observations_beyond_the_maximum():
    subject = np.zeros(256, int)

    curves = Curves.from_points(subject, np.arange(256) / 255, np.arange(256.0), subject_count=2)

    assert curves.present.sum(1).tolist() == [128, 0]
    assert curves.values[0].tolist() == (np.arange(128) * 2 + 0.5).tolist()


def test_bin_to_grid_averages_the_nearest_observations():
    curves = Curves.from_points(
        np.array([0, 0, 0, 1]), np.array([0, 0.1, 1, 0.6]), np.array([1.0, 2, 5, 7]), 2
    )

    np.testing.assert_array_equal(curves.bin_to_grid(3), [[1.5, np.nan, 5], [np.nan, 7, np.nan]])


def test_held_out_points_exclude_exactly_one_observation_from_each_context():
    values = np.array([1.0, 2, 3, 4])
    curves = Curves.from_points(np.array([0, 0, 0, 1]), values / 4, values, subject_count=2)

    held_out = HeldOutPoints.from_curves(curves)

    context = held_out.context
    context_by_value = {
        value: context.values[index, context.present[index]].tolist()
        for index, value in enumerate(held_out.values)
    }
    assert context_by_value == {1: [2, 3], 2: [1, 3], 3: [1, 2], 4: []}
    np.testing.assert_array_equal(held_out.times[:, 0], held_out.values / 4)
