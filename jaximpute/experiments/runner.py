"""Executes the runs of a study, and caches their results."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import pandas as pd
from rich.console import Console

from jaximpute.custom_methods import compute_source_digest, is_custom_method
from jaximpute.errors import OptionError
from jaximpute.experiments.study import (
    DIGEST_LENGTH,
    ResultRow,
    Run,
    Study,
    StudyOptions,
    compute_library_digest,
)
from jaximpute.registry import check_choice
from jaximpute.training.code_digest import compute_program_digest
from jaximpute.training.fingerprint import compute_fingerprint
from jaximpute.training.hyperparameters import Design


def run_study(study: Study, options: StudyOptions) -> pd.DataFrame:
    """Execute the runs that are not cached, and write ``results.csv`` and the report.

    Args:
      study: The study.
      options: The methods, parts and seeds to run, and the output directory.

    Returns:
      The contents of ``results.csv``.

    Raises:
      OptionError: If the options select no run, or a hyperparameter applies to no network.
    """
    runs = study.create_runs(options)
    if options.hyperparameters:
        runs = list(runs)
        _check_hyperparameters(runs, options)

    tables = []
    for run in runs:
        tables.extend(_load_or_compute_results(run, options))
    if not tables:
        raise OptionError(
            f"--parts {' '.join(options.parts)} has no run for "
            f"--methods {' '.join(options.methods)}."
        )

    results = pd.concat(tables, ignore_index=True)
    experiment_name = f"{study.name}-simulated" if options.simulated else study.name
    results.insert(0, "experiment", experiment_name)
    results.to_csv(options.output_directory / "results.csv", index=False, float_format="%.6g")
    study.write_report(options, results)
    return results


def compute_cache_key(run: Run, options: StudyOptions) -> str:
    """Return a digest of everything except the seed that determines the results of `run`."""
    code_digests = [compute_library_digest()]
    if run.create_design and is_custom_method(run.method):
        design = run.create_design()
        # The program and the recipe also cover what the method imports from other packages.
        code_digests += [
            compute_source_digest(run.method),
            compute_program_digest(design),
            _format_recipe(design),
        ]
    hyperparameters = repr(sorted(options.hyperparameters.items()))
    key = (str(options.preset), hyperparameters, jax.default_backend(), code_digests, run.inputs)
    return compute_fingerprint(key)[:DIGEST_LENGTH]


def _load_or_compute_results(run: Run, options: StudyOptions) -> list[pd.DataFrame]:
    """Return the results of `run` for each seed, computing those that are not cached."""
    cache_directory = options.output_directory / "runs"
    cache_key = compute_cache_key(run, options)
    stem = run.name.replace(":", ".")  # Windows allows no colon in a file name.
    paths = {seed: cache_directory / f"{stem}-seed{seed}-{cache_key}.csv" for seed in options.seeds}

    pending_seeds = [seed for seed, path in paths.items() if not path.exists()]
    for seeds in _group_seeds(pending_seeds):
        cache_directory.mkdir(parents=True, exist_ok=True)
        _compute_results(run, {seed: paths[seed] for seed in seeds})
    return [pd.read_csv(path) for path in paths.values()]


def _compute_results(run: Run, path_by_seed: Mapping[int, Path]) -> None:
    """Execute `run` for several seeds at once, and write each seed's rows atomically."""
    seeds = list(path_by_seed)
    start_time = time.perf_counter()
    rows = pd.DataFrame(run.compute_rows(seeds), columns=ResultRow._fields)
    for seed, path in path_by_seed.items():
        temporary_path = path.with_suffix(".part")
        rows[rows.seed == seed].to_csv(temporary_path, index=False)
        temporary_path.replace(path)
    elapsed_seconds = time.perf_counter() - start_time
    _print_to_stderr(f"{run.name}, seed {seeds}: {elapsed_seconds:.1f} s")


def _group_seeds(seeds: list[int]) -> list[list[int]]:
    """Group the seeds that train together. One small model saturates a CPU, but no accelerator."""
    if seeds and jax.default_backend() != "cpu":
        return [seeds]
    return [[seed] for seed in seeds]


def _check_hyperparameters(runs: Sequence[Run], options: StudyOptions) -> None:
    """Check that some network has each hyperparameter, and list the runs that do not have it."""
    if not runs:
        return
    names_by_run = {}
    for run in runs:
        if run.create_design:
            names_by_run[run.name] = run.create_design().list_hyperparameters()
    if not names_by_run:
        raise OptionError(
            f"--set would have no effect: --methods {' '.join(options.methods)} trains no network."
        )

    valid_names = dict.fromkeys(itertools.chain.from_iterable(names_by_run.values()))
    for name in options.hyperparameters:
        check_choice("hyperparameter", name, valid_names)
        unaffected_runs = [
            run_name for run_name, names in names_by_run.items() if name not in names
        ]
        if unaffected_runs:
            _print_to_stderr(f"--set {name} does not apply to {', '.join(unaffected_runs)}.")


def _format_recipe(design: Design) -> str:
    """Return the recipe's `repr` without the memory addresses of an optax transformation."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(design.recipe))


def _print_to_stderr(message: str) -> None:
    Console(stderr=True).print(message, markup=False)
