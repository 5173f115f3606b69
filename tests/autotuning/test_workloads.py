"""The runners that the benchmarks time."""

import numpy as np

from jaximpute.autotuning.workloads import make_repeated_runner


def test_make_repeated_runner_returns_the_number_of_calls():
    arguments = []
    runner = make_repeated_runner(arguments.append, np.arange(3))
    assert runner() == len(arguments)
    np.testing.assert_array_equal(arguments[0], [0, 1, 2])
