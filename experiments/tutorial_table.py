"""Simulate the tutorial's table, docs/pier.csv, and print its true monthly means.

Usage: ``python experiments/tutorial_table.py``
"""

from pathlib import Path

import numpy as np
import pandas as pd
import typer
from scipy.signal import lfilter

DEFAULT_PATH = Path(__file__).parent.parent / "docs" / "pier.csv"


def simulate_weather(rng: np.random.Generator) -> pd.DataFrame:
    """Simulate two months of hourly air temperature, humidity and wind direction."""
    times = pd.date_range("2026-02-01", "2026-03-31 23:00", freq="h", name="time")
    row_count = len(times)

    def draw_autoregression(coefficient: float) -> np.ndarray:
        """Draw an AR(1) series with unit variance."""
        gain = np.sqrt(1 - coefficient**2)
        return lfilter([gain], [1, -coefficient], rng.normal(size=row_count))

    daily_cycle = -np.cos((times.hour.to_numpy() - 3) * np.pi / 12)
    trend = np.linspace(0, 6, row_count)
    anomaly = 2.5 * daily_cycle + 3 * draw_autoregression(0.98)
    air = 4 + trend + anomaly + rng.normal(0, 0.2, row_count)
    humidity = 82 - 3 * anomaly + 5 * draw_autoregression(0.95)
    wind = 340 + 40 * draw_autoregression(0.97) + rng.normal(0, 4, row_count)
    columns = {
        "air": air.round(1),
        "humidity": humidity.clip(max=100).round(1),
        "wind": wind.round().astype(int) % 360,
    }
    return pd.DataFrame(columns, times)


def main(out: Path = DEFAULT_PATH) -> None:
    """Write the table with blank cells, sentinels, missing rows, a title and a row of units."""
    rng = np.random.default_rng(0)
    truth = simulate_weather(rng)
    table = truth.astype(str).mask(rng.random(truth.shape) < 0.03, "")
    table.loc["2026-03-22":"2026-03-29", "air"] = "-999"
    table.loc["2026-02-20 06:00":"2026-02-20 15:00", "wind"] = "ERR"
    table = table.drop(table.loc["2026-03-09 14:00":"2026-03-11 08:00"].index)
    header, rows = table.to_csv(date_format="%Y-%m-%d %H:%M", lineterminator="\n").split("\n", 1)
    out.write_text(f"Weather at the pier (simulated)\n{header}\n,degC,%,deg\n{rows}")
    print(truth.air.resample("MS").mean().round(2))


if __name__ == "__main__":
    typer.run(main)
