"""The PhysioNet/CinC Challenge 2012 (Silva et al., 2012): the first 48 hours of ICU stays."""

from __future__ import annotations

import io
import tarfile
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaximpute.datasets.sources import DataSource, check_content
from jaximpute.panel import Panel

Subset = Literal["a", "b"]

HOUR_COUNT = 48
# The number of stays in each subset.
STAY_COUNT = 4000
VARIABLES = (  # noqa: SIM905
    "DiasABP HR Na Lactate NIDiasABP PaO2 WBC pH Albumin ALT Glucose SaO2 Temp AST Bilirubin HCO3 "
    "BUN RespRate Mg HCT SysABP FiO2 K GCS Cholesterol NISysABP TroponinT MAP TroponinI PaCO2 "
    "Platelets Urine NIMAP Creatinine ALP"
).split()
_NUMERIC_DESCRIPTORS = ["Age", "Gender", "Height", "Weight"]
_ICU_TYPES = (1, 2, 3, 4)
_BASE_URL = "https://physionet.org/files/challenge-2012/1.0.0"
_SHA256_BY_FILE_NAME = {
    "set-a.tar.gz": "8cb250f179cd0952b4b9ebcf8954b63d70383131670fac1cfee13deaa13ca920",
    "set-b.tar.gz": "b1637a2a423a8e76f8f087896cfc5fdf28f88519e1f4e874fbda69b2a64dac30",
    "Outcomes-a.txt": "2613ea60ccda29f87571a7d6b09ad130858a8ccd66325bd073365925026883c2",
    "Outcomes-b.txt": "1305f29734da374a809483229a99f33a9230aa8d4fa74b1a2d6ad788136423d5",
}


def load(
    subset: Subset = "a", data_dir: str | Path | None = None, include_descriptors: bool = False
) -> Panel:
    """Load the hourly means of 35 variables, labelled by in-hospital death.

    Args:
      subset: The challenge's set a or set b.
      data_dir: A directory that contains ``physionet2012/``, as for `DataSource.locate_file`.
      include_descriptors: Append columns for the values recorded at admission, and for
        ventilation in each hour.

    Returns:
      A subject of 48 rows for each stay that has an observation of one of `VARIABLES`.

    Raises:
      DataError: If a file is missing or corrupt, or its download fails.
    """
    events = _read_events(subset, data_dir)
    events = events.assign(hour=events.Time.str[:2].astype(int))
    events = events[events.hour < HOUR_COUNT]
    values, record_ids = _compute_hourly_means(events)
    if include_descriptors:
        descriptors = _extract_descriptors(events[events.RecordID.isin(record_ids)], record_ids)
        values = np.concatenate([values, descriptors], -1)
    return Panel.from_samples(values, labels=_read_outcomes(subset, data_dir, record_ids))


def simulate(stay_count: int = STAY_COUNT, seed: int = 0) -> Panel:
    """Simulate stays from five latent random walks, the first of which determines the outcome.

    Args:
      stay_count: The number of stays.
      seed: The random seed. The loadings of the variables are the same for every seed.

    Returns:
      A panel in the form that `load` returns. Each variable has its own observation rate.
    """
    latent_count = 5
    variable_count = len(VARIABLES)
    loadings = np.random.default_rng(0).normal(size=(latent_count, variable_count))

    rng = np.random.default_rng(seed)
    initial_states = rng.normal(size=(stay_count, 1, latent_count))
    increments = rng.normal(0, 0.15, (stay_count, HOUR_COUNT, latent_count))
    states = initial_states + np.cumsum(increments, 1)
    values = states @ loadings + rng.normal(0, 0.5, (stay_count, HOUR_COUNT, variable_count))

    observation_rates = np.geomspace(0.9, 0.02, variable_count)
    values[rng.random(values.shape) > observation_rates] = np.nan
    risks = states[:, -1, 0] + rng.normal(0, 0.7, stay_count)
    return Panel.from_samples(values, labels=risks > 1)


def _get_source(file_name: str) -> DataSource:
    return DataSource(
        f"physionet2012/{file_name}", f"{_BASE_URL}/{file_name}", _SHA256_BY_FILE_NAME[file_name]
    )


def _read_events(subset: Subset, data_dir: str | Path | None) -> pd.DataFrame:
    """Read all stays into one table with the columns RecordID, Time, Parameter and Value."""
    source = _get_source(f"set-{subset}.tar.gz")
    with source.locate_for_parsing(data_dir) as path, tarfile.open(path) as archive:
        files = [archive.extractfile(member) for member in archive if member.name.endswith(".txt")]
        # Each file starts with a header line, and then a row whose Parameter is RecordID.
        bodies = [file.read().split(b"\n", 1)[1] for file in files if file]
        check_content(
            len(bodies) == STAY_COUNT, f"it has {len(bodies):,} stays, not {STAY_COUNT:,}"
        )
        events = pd.read_csv(
            io.BytesIO(b"\n".join(bodies)),
            names=["Time", "Parameter", "Value"],
            dtype={"Value": float},
        )
        is_id_row = events.Parameter == "RecordID"
        events.insert(0, "RecordID", events.Value.where(is_id_row).ffill().astype(int))
        is_valid_time = events.Time.drop_duplicates().str.fullmatch(r"\d\d:\d\d")
        check_content(is_valid_time.all(), "a time is not HH:MM")
    return events[~is_id_row]


def _read_outcomes(
    subset: Subset, data_dir: str | Path | None, record_ids: pd.Index
) -> Float[np.ndarray, "stays"]:
    """Return 1 for each of `record_ids` whose patient died in hospital, and 0 for the others."""
    with _get_source(f"Outcomes-{subset}.txt").locate_for_parsing(data_dir) as path:
        outcomes = pd.read_csv(path, index_col="RecordID")
        deaths = outcomes.loc[record_ids, "In-hospital_death"].to_numpy(float)
        check_content(np.isin(deaths, (0, 1)).all(), "an outcome is not 0 or 1")
    return deaths


def _compute_hourly_means(
    events: pd.DataFrame,
) -> tuple[Float[np.ndarray, "stays hours variables"], pd.Index]:
    """Return the mean of each of `VARIABLES` by stay and hour, and the stays' record ids."""
    variable_indices = pd.Index(VARIABLES).get_indexer(events.Parameter)
    is_variable = variable_indices >= 0
    measurements = events[is_variable]
    stay_indices, record_ids = pd.factorize(measurements.RecordID, sort=True)

    row_indices = stay_indices * HOUR_COUNT + measurements.hour
    flat_indices = row_indices * len(VARIABLES) + variable_indices[is_variable]
    means = measurements.Value.groupby(flat_indices).mean()
    values = np.full((len(record_ids), HOUR_COUNT, len(VARIABLES)), np.nan)
    values.flat[means.index.to_numpy()] = means.to_numpy()
    return values, record_ids


def _extract_descriptors(
    events: pd.DataFrame, record_ids: pd.Index
) -> Float[np.ndarray, "stays hours descriptors"]:
    """Return age, gender, height, weight, the one-hot ICU type, and an hourly ventilation flag."""
    names = [*_NUMERIC_DESCRIPTORS, "ICUType"]
    # The files use -1 for an unknown value.
    recorded = events[events.Parameter.isin(names) & (events.Value >= 0)]
    admissions = recorded.pivot_table("Value", "RecordID", "Parameter", "first")
    admissions = admissions.reindex(index=record_ids, columns=names)
    icu_flags = [admissions.ICUType == icu_type for icu_type in _ICU_TYPES]
    static_values = np.column_stack([admissions[_NUMERIC_DESCRIPTORS], *icu_flags])

    ventilation_events = events[events.Parameter == "MechVent"]
    ventilation = np.zeros((len(record_ids), HOUR_COUNT, 1))
    ventilation[record_ids.get_indexer(ventilation_events.RecordID), ventilation_events.hour] = 1
    return np.concatenate([static_values[:, None].repeat(HOUR_COUNT, 1), ventilation], -1)
