"""``jaximpute demo``."""

from __future__ import annotations

from pathlib import Path

from jaximpute import metrics
from jaximpute.classical.simple import interpolate_linear
from jaximpute.cli.console import print_lines
from jaximpute.cli.fill import plot_result
from jaximpute.cli.plot_options import PlotOptions
from jaximpute.cli.summary import print_summary
from jaximpute.datasets import sensors
from jaximpute.estimators.imputer import Imputer
from jaximpute.estimators.pipeline import fit_and_impute
from jaximpute.locations import check_local_output

_LEVEL = 0.9


def run(out: Path) -> None:
    """Fill a simulated table, write it to the directory `out`, and print its true errors."""
    check_local_output("--out", out).mkdir(parents=True, exist_ok=True)
    complete = sensors.simulate(hours=3000, sensors=8)
    incomplete = sensors.punch_gaps(complete)
    hour_count, sensor_count = complete.shape
    missing_fraction = incomplete.isna().mean(axis=None)
    print_lines(
        f"Simulated {hour_count:,} hours of {sensor_count} sensors, "
        f"{missing_fraction:.0%} of it lost."
    )

    imputer = Imputer(progress=True)
    result = fit_and_impute(imputer, incomplete)
    values = result.compute_values()
    lower, upper = result.compute_intervals(_LEVEL)
    truth = complete.to_numpy()
    incomplete.to_csv(out / "gaps.csv")
    result.write_values(values).frame.to_csv(out / "filled.csv")
    plot_result(out / "filled.png", result, (lower, upper), _LEVEL, PlotOptions(), truth)

    error = metrics.mae(truth, values, result.filled_mask)
    linear_error = metrics.mae(truth, interpolate_linear(result.table.panel), result.filled_mask)
    coverage = metrics.coverage(truth, lower, upper, result.filled_mask)
    print_summary(result, imputer.report_)
    print_lines(
        "",
        f"Mean absolute error against the truth: {error:.2f}; "
        f"linear interpolation: {linear_error:.2f}.",
        f"The {_LEVEL:.0%} intervals hold {coverage:.0%} of the truth.",
        f"Wrote gaps.csv, filled.csv and filled.png in {out}",
    )
