"""The ST-Impute paper's experiments on the Activity recordings."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from jaximpute.datasets import activity
from jaximpute.datasets.splits import Splits, split_subjects
from jaximpute.experiments import imputation, variations
from jaximpute.experiments.command_line import main
from jaximpute.experiments.study import Run, Study, StudyOptions

# Table 1 of the paper, at each of `imputation.MISSING_RATES`.
_PUBLISHED_RMSE = {
    "mean": (0.812, 0.873, 0.933, 0.943, 0.963),
    "last": (0.792, 0.862, 0.936, 0.956, 0.968),
    "kalman": (0.702, 0.739, 0.826, 0.897, 0.942),
    "gru-d": (0.722, 0.792, 0.879, 0.923, 0.951),
    "gp-vae": (0.670, 0.726, 0.796, 0.846, 0.882),
    "naomi": (0.642, 0.724, 0.794, 0.854, 0.897),
    "brits": (0.620, 0.686, 0.786, 0.836, 0.867),
    "transformer": (0.552, 0.606, 0.689, 0.763, 0.808),
    "st-impute": (0.545, 0.592, 0.681, 0.749, 0.796),
}


def load_splits(options: StudyOptions) -> Splits:
    """Load or simulate the recordings, and split their windows."""
    if not options.simulated:
        panel = activity.load(options.data_dir)
    elif options.is_smoke:
        panel = activity.simulate(windows=100)
    else:
        panel = activity.simulate()
    return split_subjects(panel, test=0.1, validation=0.2, label_outputs=activity.CLASSES)


def create_runs(options: StudyOptions) -> Iterator[Run]:
    """Create the runs of Table 1, and then those of the variations."""
    splits = load_splits(options)
    if "imputation" in options.parts:
        yield from imputation.create_runs(options, splits)
    yield from variations.create_runs(options, splits)


def write_report(options: StudyOptions, results: pd.DataFrame) -> None:
    """Print the tables and save the figures."""
    imputation.write_report(options, results, "Activity", _PUBLISHED_RMSE)
    variations.write_report(options, results)


STUDY = Study(
    name="activity",
    methods=imputation.METHODS,
    parts=("imputation", *variations.PARTS),
    create_runs=create_runs,
    write_report=write_report,
    quick_methods=imputation.QUICK_METHODS,
    quick_parts=("imputation",),
    subparts=variations.SUBPARTS,
)

if __name__ == "__main__":
    main(STUDY)
