"""Evaluate `CurveImputer` on two real cohorts: CD4 counts, and medflies' daily egg counts.

Usage: ``python experiments/curve_cohorts.py DIRECTORY``
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
import typer

from jaximpute import CurveImputer, metrics


def evaluate_cd4(directory: Path, method: str, seed: int) -> dict[str, float]:
    """Score the predictions of a held-out fifth of the CD4 counts."""
    wide_table = pd.read_csv(directory / "cd4.csv")
    counts = wide_table.melt("subject", var_name="time").dropna().astype(float)
    holdout = counts.sample(frac=0.2, random_state=seed)
    train = counts.assign(value=counts.value.mask(counts.index.isin(holdout.index)))
    imputer = CurveImputer(method, id="subject").fit(train)
    curves = imputer.predict(train, counts.time.unique())
    merged = holdout.merge(curves, on=["subject", "time"], suffixes=("", "_predicted"))
    return {
        "rmse": metrics.rmse(merged.value, merged.value_predicted),
        "mae": metrics.mae(merged.value, merged.value_predicted),
        "coverage": merged.value.between(merged.lower, merged.upper).mean(),
        "least": curves.lower.min(),
    }


def evaluate_medfly(directory: Path, method: str) -> pd.DataFrame:
    """Compare the principal components from 6 days per fly with the SVD of all 25 days."""
    flies = pd.read_csv(directory / "medfly25.csv")
    subsample = flies.groupby("ID").sample(6, random_state=0).sort_index()
    imputer = CurveImputer(method, id="ID", time="Days", value="nEggs").fit(subsample)
    components = imputer.components(subsample)

    complete = flies.pivot(index="ID", columns="Days", values="nEggs").loc[components.scores.index]
    true_scores, _, true_functions = np.linalg.svd(complete - complete.mean(), full_matrices=False)
    columns = {}
    for index, name in enumerate(components.functions.columns[:3]):
        function = components.functions[name]
        correlation = np.corrcoef(components.scores[name], true_scores[:, index])[0, 1]
        columns[name] = {
            "cosine": abs(function @ true_functions[index]) / np.linalg.norm(function),
            "score correlation": abs(correlation),
            "explained": components.explained[name],
        }
    return pd.DataFrame(columns)


def main(directory: Path, method: str = "sand") -> None:
    """Evaluate a method on cd4.csv and medfly25.csv in DIRECTORY."""
    scores = pd.DataFrame([evaluate_cd4(directory, method, seed) for seed in range(10)])
    print(pd.concat([scores, scores.agg(["mean"])]).round(3))
    print(evaluate_medfly(directory, method).round(3))


if __name__ == "__main__":
    typer.run(main)
