"""Runs a study's command line in the test's own process, and reads what it writes."""

from unittest import mock

import matplotlib.colors
import matplotlib.image
import numpy as np
import pandas as pd
import pytest

from jaximpute.experiments import command_line


def run_smoke_study(module, output_directory, options, expected_status=0):
    """Run a study's smoke preset on simulated data, and return `results.csv` if it succeeds."""
    arguments = ["--preset", "smoke", "--simulated", "--out", str(output_directory)]
    # `tune_jax` would change the JAX configuration of the other tests.
    with mock.patch.object(command_line, "tune_jax"), pytest.raises(SystemExit) as exit_info:
        command_line.main(module.STUDY, [*arguments, *options.split()])
    assert exit_info.value.code == expected_status
    if expected_status != 0:
        return None
    return pd.read_csv(output_directory / "results.csv")


def find_color_pixels(image_path, color):
    """Decode a PNG, and return a mask of the pixels that have the Matplotlib `color`."""
    pixels = matplotlib.image.imread(image_path)[..., :3]
    return np.abs(pixels - matplotlib.colors.to_rgb(color)).max(-1) < 0.05
