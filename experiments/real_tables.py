"""Compare jaximpute with linear interpolation, IterativeImputer and boosted trees on real tables.

Usage: ``python experiments/real_tables.py DIRECTORY``

Each CSV file in the directory has a `time` column, an `id` column if it has several subjects, and
value columns. Observed values are masked, and each method is scored on them.
"""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import typer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

import jaximpute
from jaximpute import masks

MASK_PATTERNS = ["points", "blocks", "outages"]
# A small table is repeated with new masks, up to a total of about this many cells.
_TARGET_CELL_COUNT = 12_000
_MAX_REPEAT_COUNT = 6


class Imputation(NamedTuple):
    """A method's filled value columns, and a function that computes its 90% bounds, if any."""

    filled: pd.DataFrame
    compute_bounds: Callable[[], list[pd.DataFrame]] | None = None


Method = Callable[[pd.DataFrame], Imputation]


def get_subject_ids(table: pd.DataFrame) -> pd.Series:
    return table.get("id", pd.Series(0, table.index))


def get_values(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=["id", "time"], errors="ignore")


def draw_masks(table: pd.DataFrame, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw disjoint masks of the observed cells: 6% as points, 8% in blocks and 4% in outages.

    Blocks and outages are longer in longer series.
    """
    observed = get_values(table).notna().to_numpy()
    mean_length = len(table) / get_subject_ids(table).nunique()
    max_block_length = int(np.clip(mean_length / 12, 4, 336))
    max_outage_length = int(np.clip(mean_length / 60, 3, 48))
    outages = masks.hide_outages(rng, observed, 0.04, (2, max_outage_length))
    blocks = masks.hide_blocks(rng, observed, 0.08, (2, max_block_length)) & ~outages
    points = masks.hide_points(rng, observed, 0.06) & ~blocks & ~outages
    return dict(zip(MASK_PATTERNS, (points, blocks, outages), strict=True))


def merge_masks(mask_by_pattern: dict[str, np.ndarray]) -> np.ndarray:
    return functools.reduce(np.logical_or, mask_by_pattern.values())


def interpolate(table: pd.DataFrame) -> pd.DataFrame:
    """Interpolate each subject's values linearly. An empty series gets its column's mean."""
    values = get_values(table)
    groups = values.groupby(get_subject_ids(table))
    interpolated = groups.transform(lambda series: series.interpolate(limit_direction="both"))
    return interpolated.fillna(values.mean())


def impute_linear(table: pd.DataFrame) -> Imputation:
    return Imputation(interpolate(table))


def impute_iterative(table: pd.DataFrame) -> Imputation:
    """Run IterativeImputer, with the previous and the next row as extra features."""
    values = get_values(table)
    groups = values.groupby(get_subject_ids(table))
    features = pd.concat([groups.shift(lag) for lag in (0, 1, -1)], axis=1)
    mean = features.mean().to_numpy()
    std = features.std().to_numpy()
    standardised = (features.to_numpy() - mean) / std
    filled = IterativeImputer(random_state=0).fit_transform(standardised) * std + mean
    return Imputation(pd.DataFrame(filled[:, : values.shape[1]], columns=values.columns))


def impute_with_trees(table: pd.DataFrame) -> Imputation:
    """Correct linear interpolation with boosted trees, fitted to its residuals in each column.

    The training residuals come from three further masks of the observed cells.
    """
    values = get_values(table)
    rng = np.random.default_rng(0)
    training_sets = []
    for _ in range(3):
        mask = merge_masks(draw_masks(table, rng))
        masked_table = table.assign(**values.mask(mask))
        training_sets.append((mask, masked_table, interpolate(masked_table)))

    filled = interpolate(table)
    for column_index, name in enumerate(values):
        feature_blocks = []
        residual_blocks = []
        for mask, masked_table, interpolated in training_sets:
            rows = mask[:, column_index]
            feature_blocks.append(build_tree_features(masked_table, interpolated, name)[rows])
            residual_blocks.append((values[name] - interpolated[name])[rows])
        features = np.vstack(feature_blocks)
        is_usable = ~np.isnan(features).all(0)
        model = HistGradientBoostingRegressor(
            loss="absolute_error", min_samples_leaf=10, random_state=0
        )
        model.fit(features[:, is_usable], np.concatenate(residual_blocks))

        is_missing = values[name].isna().to_numpy()
        if is_missing.any():
            features = build_tree_features(table, interpolate(table), name)
            filled.loc[is_missing, name] += model.predict(features[is_missing][:, is_usable])
    return Imputation(filled)


def build_tree_features(table: pd.DataFrame, interpolated: pd.DataFrame, name: str) -> np.ndarray:
    """Return a row of features for each cell of column `name`.

    They are the interpolated value, the neighboring observations and their distances, and the
    covariates: the other columns and the calendar. Each covariate also comes as its difference from
    its own interpolation across the gaps of column `name`.
    """
    column = table[name]
    covariates = get_values(table).drop(columns=name)
    if table.time.dtype.kind == "M":
        times = table.time.dt
        covariates = covariates.assign(
            _hour=times.hour, _weekday=times.dayofweek, _day=times.dayofyear
        )
    masked_covariates = covariates.mask(column.isna(), axis=0)
    interpolated_covariates = interpolate(table.assign(**masked_covariates))[covariates.columns]
    groups = column.groupby(get_subject_ids(table))
    observed_indices = pd.Series(table.index).where(column.notna())
    return np.column_stack(
        [
            interpolated[name],
            groups.ffill() - interpolated[name],
            groups.bfill() - interpolated[name],
            observed_indices.ffill() - table.index,
            observed_indices.bfill() - table.index,
            covariates,
            covariates - interpolated_covariates,
        ]
    )


def impute_with_jaximpute(method: str, seed: int, table: pd.DataFrame) -> Imputation:
    imputer = jaximpute.Imputer(method, time="time", id="id" if "id" in table else None, seed=seed)

    def compute_bounds() -> list[pd.DataFrame]:
        return [get_values(bound) for bound in imputer.interval(table)]

    return Imputation(get_values(imputer.fit_transform(table)), compute_bounds)


def evaluate_table(path: Path, methods: dict[str, Method]) -> Iterator[dict[str, Any]]:
    """Yield the time, coverage and summed standardised errors of each method, for each repeat."""
    table = pd.read_csv(path)
    if table.time.dtype.kind not in "iuf":
        table["time"] = pd.to_datetime(table.time)
    truth = get_values(table).astype(float)
    repeat_count = int(np.clip(_TARGET_CELL_COUNT // truth.size, 1, _MAX_REPEAT_COUNT))
    for seed in range(repeat_count):
        mask_by_pattern = draw_masks(table, np.random.default_rng(seed))
        test_mask = merge_masks(mask_by_pattern)
        for name, impute in methods.items():
            start_time = time.perf_counter()
            imputation = impute(table.assign(**truth.mask(test_mask)))
            seconds = time.perf_counter() - start_time
            row = {"table": path.name.split(".")[0], "method": name, "seconds": seconds}
            if imputation.compute_bounds:
                lower, upper = imputation.compute_bounds()
                is_covered = (lower <= truth) & (truth <= upper)
                row["coverage"] = is_covered.to_numpy()[test_mask].mean()
            errors = ((imputation.filled - truth).abs() / truth.std()).to_numpy()
            for pattern, mask in mask_by_pattern.items():
                row[pattern] = errors[mask].sum()
            yield row


def summarize_results(results: pd.DataFrame) -> pd.DataFrame:
    """Return each method's geometric mean and worst error ratios, coverage range and seconds."""
    log_ratios = np.log(results[MASK_PATTERNS])
    log_ratios["all"] = log_ratios.mean(axis=1)
    summary = np.exp(log_ratios.groupby("method", sort=False).mean())
    groups = results.groupby("method", sort=False)
    summary["worst"] = groups[MASK_PATTERNS].max().max(axis=1)
    return summary.join(groups.coverage.agg(["min", "max"])).join(groups.seconds.sum())


def main(directory: Path, seed: int = 0, out: Path = Path("runs/real_tables.csv")) -> None:
    """Print each method's error relative to linear interpolation, on the tables in DIRECTORY."""
    warnings.simplefilter("ignore")
    methods: dict[str, Method] = {
        "linear": impute_linear,
        "IterativeImputer": impute_iterative,
        "boosted trees": impute_with_trees,
        "gaussian": functools.partial(impute_with_jaximpute, "gaussian", seed),
        "auto": functools.partial(impute_with_jaximpute, "auto", seed),
    }
    rows: list[dict[str, Any]] = []
    for path in sorted(directory.glob("*.csv*")):
        rows.extend(evaluate_table(path, methods))
    results = pd.DataFrame(rows).groupby(["table", "method"], sort=False).mean()
    results[MASK_PATTERNS] /= results.xs("linear", level="method")[MASK_PATTERNS]
    out.parent.mkdir(parents=True, exist_ok=True)
    results.to_csv(out, float_format="%.3f")
    print(summarize_results(results).round(3).to_string())


if __name__ == "__main__":
    typer.run(main)
