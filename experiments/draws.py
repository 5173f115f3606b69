"""Measure the coverage of 90% intervals from multiple imputation, over simulated tables.

Usage::

    python experiments/draws.py rubin   # Rubin's rules, for a sum and a regression slope
    python experiments/draws.py sums    # the range of the draws' sums over gaps
    python experiments/draws.py cells   # single cells, by time of day and by tercile of the fill
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import typer
from scipy import signal, stats

import jaximpute

ROW_COUNT = 400
TRUE_SLOPE = 0.8
GAP_ROWS = slice(200, 224)
# The tables of `sums` and `cells`. A series that is mostly zero needs more rows.
SPARSE_ROW_COUNT = 1000
SOLAR_DAY_COUNT = 60
LONG_GAP_ROWS = slice(200, 240)

app = typer.Typer()


def simulate_table(rng: np.random.Generator) -> pd.DataFrame:
    """Simulate hourly data: `x` is AR(1) plus a daily cycle, and `y` is a noisy multiple of it."""
    autocorrelation = rng.uniform(0.5, 0.95)
    innovations = rng.standard_t(6, ROW_COUNT)
    daily_cycle = rng.uniform(0, 3) * np.sin(2 * np.pi * np.arange(ROW_COUNT) / 24)
    x = signal.lfilter([1], [1, -autocorrelation], innovations) + daily_cycle
    y = TRUE_SLOPE * x + rng.normal(0, x.std(), ROW_COUNT)
    return pd.DataFrame({"x": x, "y": y}, pd.date_range("2026-01-01", periods=ROW_COUNT, freq="h"))


def is_in_rubin_interval(estimates: np.ndarray, variances: np.ndarray, truth: float) -> bool:
    """Return whether `truth` is in the 90% interval that Rubin's rules give for `estimates`."""
    draw_count = len(estimates)
    between_variance = (1 + 1 / draw_count) * estimates.var(ddof=1)
    total_variance = variances.mean() + between_variance
    degrees_of_freedom = (draw_count - 1) * (total_variance / between_variance) ** 2
    half_width = stats.t.ppf(0.95, degrees_of_freedom) * np.sqrt(total_variance)
    return bool(abs(estimates.mean() - truth) <= half_width)


def check_coverage(seed: int, draw_count: int) -> dict[str, bool]:
    """Return whether each interval contains the true value, for one simulated table."""
    rng = np.random.default_rng(seed)
    truth = simulate_table(rng)
    table = truth.mask(rng.random(truth.shape) < 0.2)
    table.iloc[GAP_ROWS, 0] = np.nan
    imputer = jaximpute.Imputer().fit(table)
    draws = imputer.sample(table, draw_count, seed)

    gap_sums = np.array([draw.x.iloc[GAP_ROWS].sum() for draw in draws])
    true_gap_sum = truth.x.iloc[GAP_ROWS].sum()
    regressions = [stats.linregress(draw.x, draw.y) for draw in draws]
    slopes = np.array([regression.slope for regression in regressions])
    slope_variances = np.array([regression.stderr**2 for regression in regressions])

    filled = imputer.transform(table)
    single_regression = stats.linregress(filled.x, filled.y)
    half_width = stats.norm.ppf(0.95) * single_regression.stderr
    return {
        "sum across the gap": is_in_rubin_interval(gap_sums, np.zeros(draw_count), true_gap_sum),
        "slope": is_in_rubin_interval(slopes, slope_variances, TRUE_SLOPE),
        "slope, from the one filled table": abs(single_regression.slope - TRUE_SLOPE) <= half_width,
    }


@app.command("rubin")
def measure_rubin_coverage(tables: int = 200, draws: int = 20) -> None:
    """Print the fraction of simulated tables in which each 90% interval contains the true value."""
    results = pd.DataFrame([check_coverage(seed, draws) for seed in range(tables)])
    print(results.mean().to_string())


def simulate_ar1(rng: np.random.Generator, autocorrelation: float, row_count: int) -> np.ndarray:
    """Simulate a stationary Gaussian AR(1) series with unit variance."""
    innovations = rng.standard_normal(row_count)
    innovations[1:] *= np.sqrt(1 - autocorrelation**2)
    return signal.lfilter([1], [1, -autocorrelation], innovations)


def simulate_gaussian(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate two correlated AR(1) columns."""
    autocorrelation = rng.uniform(0.5, 0.95)
    correlation = rng.uniform(0.3, 0.9)
    other = simulate_ar1(rng, autocorrelation, ROW_COUNT)
    independent = simulate_ar1(rng, autocorrelation, ROW_COUNT)
    return {"x": 5 + correlation * other + np.sqrt(1 - correlation**2) * independent, "y": other}


def simulate_rain(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate wet spells, from a censored AR(1) series or from a two-state Markov chain."""
    wet_fraction = rng.uniform(0.08, 0.3)
    if rng.random() < 0.5:
        latent = simulate_ar1(rng, rng.uniform(0.6, 0.9), SPARSE_ROW_COUNT)
        excess = np.maximum(latent - stats.norm.isf(wet_fraction), 0)
        return {"x": np.round(3 * excess**1.5, 1)}
    wet_length = rng.uniform(2, 6)
    dry_length = wet_length * (1 - wet_fraction) / wet_fraction
    is_wet_spell = np.arange(SPARSE_ROW_COUNT) % 2 == 1
    spell_lengths = rng.geometric(1 / np.where(is_wet_spell, wet_length, dry_length))
    is_wet = is_wet_spell.repeat(spell_lengths)[-SPARSE_ROW_COUNT:]
    return {"x": np.round(is_wet * rng.gamma(0.8, 2, SPARSE_ROW_COUNT), 1)}


def simulate_intermittent(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate independent orders of a Poisson size."""
    has_order = rng.random(SPARSE_ROW_COUNT) < rng.uniform(0.08, 0.4)
    sizes = 1.0 + rng.poisson(rng.uniform(1, 8), SPARSE_ROW_COUNT)
    return {"x": has_order * sizes}


def simulate_solar(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate radiation: a daily arch that is zero at night, dimmed by persistent cloud."""
    hours = np.arange(24 * SOLAR_DAY_COUNT)
    clear_sky = np.maximum(rng.uniform(-0.3, 0.3) - np.cos(2 * np.pi * hours / 24), 0)
    cloud = simulate_ar1(rng, rng.uniform(0.8, 0.97), len(hours))
    return {"x": np.round(900 * clear_sky * (0.15 + 0.85 * stats.norm.cdf(cloud)))}


def simulate_saturation(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate relative humidity, which saturates at 100 on many nights."""
    daily_cycle = 12 * np.cos(2 * np.pi * np.arange(SPARSE_ROW_COUNT) / 24)
    weather = 12 * simulate_ar1(rng, rng.uniform(0.8, 0.97), SPARSE_ROW_COUNT)
    return {"x": np.round(np.minimum(rng.uniform(80, 95) + daily_cycle + weather, 100), 1)}


def simulate_traffic(rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Simulate a flow without a point mass, whose noise is largest in the rush hours."""
    hours = np.arange(24 * SOLAR_DAY_COUNT) % 24
    is_rush_hour = np.isin(hours, [7, 8, 9, 16, 17, 18])
    noise = simulate_ar1(rng, rng.uniform(0.3, 0.8), len(hours))
    daily_cycle = 100 - 40 * np.cos(2 * np.pi * hours / 24)
    return {"x": daily_cycle + noise * np.where(is_rush_hour, 15, 5)}


SIMULATORS = {
    "gaussian": simulate_gaussian,
    "rain": simulate_rain,
    "intermittent": simulate_intermittent,
    "solar": simulate_solar,
    "saturation": simulate_saturation,
    "traffic": simulate_traffic,
}


def simulate_gaps(kind: str, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a complete table, and a copy in which `x` lacks `LONG_GAP_ROWS` and other rows."""
    rng = np.random.default_rng(seed)
    truth = pd.DataFrame(SIMULATORS[kind](rng))
    truth.index = pd.date_range("2026-01-01", periods=len(truth), freq="h")
    table = truth.copy()
    table.iloc[LONG_GAP_ROWS, 0] = np.nan
    for start in rng.integers(len(table), size=len(table) // 60):
        table.iloc[start : start + rng.integers(1, 13), 0] = np.nan
    return truth, table


def summarise_sums(kind: str, seed: int, method: str, draw_count: int) -> pd.DataFrame:
    """Return the true sum, the mean drawn sum and its coverage, for two sets of missing cells."""
    truth, table = simulate_gaps(kind, seed)
    draws = jaximpute.Imputer(method).fit(table).sample(table, draw_count, seed)
    drawn_values = np.array([draw.x for draw in draws])
    rows = []
    for name, cells in {"long gap": LONG_GAP_ROWS, "all gaps": table.x.isna().to_numpy()}.items():
        drawn_sums = drawn_values[:, cells].sum(axis=1).round(4)
        true_sum = truth.x.to_numpy()[cells].sum().round(4)
        lower, upper = np.quantile(drawn_sums, [0.05, 0.95])
        rows.append([kind, name, true_sum, drawn_sums.mean(), lower <= true_sum <= upper])
    return pd.DataFrame(rows, columns=["kind", "sum", "truth", "drawn", "coverage"])


@app.command("sums")
def measure_sum_coverage(
    kinds: str = "gaussian,rain,intermittent",
    tables: int = 200,
    draws: int = 100,
    method: str = "gaussian",
) -> None:
    """Print how often the 5-95% range of the drawn sums contains the true sum, and their bias."""
    for kind in kinds.split(","):
        results = pd.concat(summarise_sums(kind, seed, method, draws) for seed in range(tables))
        groups = results.assign(error=results.drawn - results.truth).groupby(["kind", "sum"])
        summary = groups[["coverage"]].mean()
        summary["bias"] = groups.error.mean() / groups.truth.mean()
        summary["bias_standard_error"] = groups.error.sem() / groups.truth.mean()
        print(summary.round(3).to_string())


def evaluate_cells(kind: str, seed: int, method: str) -> pd.DataFrame:
    """Return each missing cell's time of day, the tercile of its fill, and its coverage."""
    truth, table = simulate_gaps(kind, seed)
    imputer = jaximpute.Imputer(method)
    is_missing = table.x.isna()
    fill = imputer.fit_transform(table).x[is_missing]
    lower, upper = imputer.interval(table)
    return pd.DataFrame(
        {
            "hours_from": fill.index.hour // 3 * 3,
            "tercile": pd.qcut(fill.rank(method="first"), 3, labels=False) + 1,
            "coverage": truth.x.between(lower.x, upper.x)[is_missing],
        }
    )


@app.command("cells")
def measure_cell_coverage(
    kinds: str = ",".join(SIMULATORS), tables: int = 20, method: str = "gaussian"
) -> None:
    """Print the coverage of 90% intervals by time of day, and by tercile of the fill."""
    cells = {
        kind: pd.concat(evaluate_cells(kind, seed, method) for seed in range(tables))
        for kind in kinds.split(",")
    }
    for key in ("hours_from", "tercile"):
        coverage = {kind: frame.groupby(key).coverage.mean() for kind, frame in cells.items()}
        print(pd.DataFrame(coverage).T.round(2).to_string())


if __name__ == "__main__":
    app()
