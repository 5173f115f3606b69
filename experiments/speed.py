"""Time jaximpute and its peers on the same workloads.

Usage: ``python experiments/speed.py [SUITE ...]``

Each case runs in its own process, so that no other library's threads or memory pool slow it, and a
missing peer loses only its own row. A second run skips the cases that are in the output file.
"""

from __future__ import annotations

import pkgutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pandas as pd
import typer

from jaximpute.autotuning.subprocess_runner import Failure, Job, measure_median_seconds, run_jobs
from jaximpute.cli_support.process import count_usable_cores

COLUMNS = ["device", "suite", "size", "name", "ms"]
_TIMEOUT_SECONDS = 600
# The row count, width and standard deviation of the scores that are projected.
_CPU_SCORE_SHAPES = [(65_536, 48, 1), (4096, 1024, 1), (4096, 1024, 0.01)]
_GPU_SCORE_SHAPES = [(1_048_576, 48, 1), (262_144, 256, 1), (65_536, 1024, 1), (16_384, 4096, 1)]


class Case(NamedTuple):
    """One measurement.

    Attributes:
      suite: The group of cases, by which the command line selects them.
      size: A description of the workload. Cases with the same suite and size are compared.
      name: The implementation.
      builder: The ``"module:function"`` that returns a `workload.Runner`. It may instead return a
        dictionary of them, whose first key is `name`.
      options: The keyword arguments of `builder`.
    """

    suite: str
    size: str
    name: str
    builder: str
    options: dict[str, Any]


def list_step_cases(has_gpu: bool) -> Iterator[Case]:
    jax_builder = "jax_cases:build_training_step"
    torch_builder = "torch_cases:build_training_step"
    variants: list[tuple[str, str, dict[str, Any]]] = [
        ("jaximpute", jax_builder, {"method": "st-impute"}),
        ("jaximpute, Adam", jax_builder, {"method": "st-impute-published"}),
    ]
    if has_gpu:
        untuned_options = {"method": "st-impute", "use_tuning": False}
        variants.append(("jaximpute, plain XLA", jax_builder, untuned_options))
    else:
        variants.append(("PyTorch eager", torch_builder, {"is_compiled": False}))
    variants += [
        ("PyTorch compiled", torch_builder, {"is_compiled": True}),
        ("PyPOTS Transformer", "pypots_cases:build_training_step", {"method": "transformer"}),
    ]
    batch_sizes = [32, 1024] if has_gpu else [32]
    for batch_size in batch_sizes:
        size = f"batch {batch_size}"
        for name, builder, options in variants:
            yield Case("step", size, name, builder, {"batch_size": batch_size, **options})


def list_imputation_cases() -> Iterator[Case]:
    for location, name, builder in [
        ("on the device", "jaximpute", "jax_cases:build_device_imputation"),
        ("on the device", "PyTorch compiled", "torch_cases:build_device_imputation"),
        ("from the host", "jaximpute", "jax_cases:build_host_imputation"),
        ("from the host", "jaximpute, Imputer.transform", "jax_cases:build_transform"),
        ("from the host", "PyPOTS Transformer", "pypots_cases:build_host_imputation"),
    ]:
        yield Case("imputation", f"1024 series {location}", name, builder, {"batch_size": 1024})


def list_long_attention_cases() -> Iterator[Case]:
    suite = "long-attention"
    for length in (4096, 512, 16_384):
        for alpha, is_causal, peer in [
            (1.5, True, "AdaSplash 2"),
            (2.0, True, "AdaSplash 1"),
            (1.5, False, "AdaSplash 1"),
        ]:
            size = f"{length} steps, alpha {alpha:g}"
            if is_causal:
                size += ", causal"
            options = {"length": length, "alpha": alpha, "is_causal": is_causal}
            yield Case(suite, size, "jaximpute", "jax_cases:build_long_attention", options)
            yield Case(suite, size, peer, "torch_cases:build_long_attention", options)


def list_score_options(has_gpu: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the size label and the builder options of each array of scores."""
    shapes = _GPU_SCORE_SHAPES if has_gpu else _CPU_SCORE_SHAPES
    for row_count, width, scale in shapes:
        size = f"{row_count} x {width}"
        if scale < 1:
            size += ", flat"
        yield size, {"row_count": row_count, "width": width, "scale": scale}


def list_projection_cases(has_gpu: bool) -> Iterator[Case]:
    peer = "adasplash" if has_gpu else "entmax"
    for size, options in list_score_options(has_gpu):
        peer_options = options | {"name": peer}
        yield Case("projection", size, "jaximpute", "jax_cases:build_sparsemax", options)
        yield Case("projection", size, peer, "torch_cases:build_sparsemax", peer_options)


def list_compiled_projection_cases(has_gpu: bool) -> Iterator[Case]:
    peer = "entmax compiled"
    for size, options in list_score_options(has_gpu):
        peer_options = options | {"name": peer}
        entmax_size = f"{size}, alpha 1.5"
        yield Case("projection", size, peer, "torch_cases:build_sparsemax", peer_options)
        yield Case("projection", entmax_size, "jaximpute", "jax_cases:build_entmax", options)
        yield Case("projection", entmax_size, peer, "torch_cases:build_entmax", options)


def list_baseline_cases() -> Iterator[Case]:
    for method in ("brits", "saits", "gp-vae"):
        options = {"method": method, "batch_size": 32}
        jax_options = options | {"label_outputs": 0}
        yield Case("baselines", method, "jaximpute", "jax_cases:build_training_step", jax_options)
        yield Case("baselines", method, "PyPOTS", "pypots_cases:build_training_step", options)


def list_cases(has_gpu: bool) -> Iterator[Case]:
    """Yield all cases, in order of priority."""
    yield from list_step_cases(has_gpu)
    yield from list_imputation_cases()
    options = {"batch_size": 1024 if has_gpu else 32}
    yield Case("attention", "48 steps", "jaximpute", "jax_cases:build_attention", options)
    if has_gpu:
        yield from list_long_attention_cases()
    yield from list_projection_cases(has_gpu)
    yield from list_baseline_cases()
    yield Case("fit", "2000 steps of 32", "jaximpute", "jax_cases:build_fit", {})
    yield Case("fit", "2000 steps of 32", "PyPOTS Transformer", "pypots_cases:build_fit", {})
    yield from list_compiled_projection_cases(has_gpu)


def prepare_measurement(
    suite: str, name: str, builder: str, options: dict[str, Any]
) -> Callable[[], dict[str, float]]:
    """Build a case in a subprocess, and return a function that measures its seconds by name.

    A fit is timed once, with compilation. Other cases are warmed up, and report their median.
    """
    runners = pkgutil.resolve_name(builder)(**options)
    if not isinstance(runners, dict):
        runners = {name: runners}

    def measure_once() -> dict[str, float]:
        start_time = time.perf_counter()
        runners[name]()
        return {name: time.perf_counter() - start_time}

    if suite == "fit":
        return measure_once
    for run in runners.values():
        run()
    return lambda: measure_median_seconds(runners, 0.5)


def select_cases(cases: list[Case], suites: list[str] | None, size: str) -> list[Case]:
    """Return the cases that are in `suites`, if given, and whose size contains `size`."""
    all_suites = sorted({case.suite for case in cases})
    unknown_suites = sorted(set(suites or ()) - set(all_suites))
    if unknown_suites:
        raise typer.BadParameter(f"Unknown suites {unknown_suites}. Choose from {all_suites}.")
    return [case for case in cases if case.suite in (suites or all_suites) and size in case.size]


def print_ratios(table: pd.DataFrame) -> None:
    """Print `table` with each time as a multiple of jaximpute's on the same workload."""
    jaximpute_ms = table.ms.where(table.name == "jaximpute")
    groups = jaximpute_ms.groupby([table["device"], table["suite"], table["size"]])
    table["times jaximpute's"] = table.ms / groups.transform("max")
    print(table.round(3).to_string(index=False))


def main(
    suites: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    size: Annotated[str, typer.Option(help="Only the cases whose size contains this text.")] = "",
    out: Path = Path("runs/speed.csv"),
) -> None:
    """Time jaximpute and its peers, skipping the cases that are already in the output file."""
    description_job = Job("jaximpute.autotuning.device:prepare_description")
    (description,) = run_jobs([description_job], _TIMEOUT_SECONDS)
    jax_version = description["platform"].jax_version.split()[0]
    device = f"{description['devices']}, JAX {jax_version}"
    has_gpu = description["backend"] == "gpu"

    rows = pd.read_csv(out).to_numpy().tolist() if out.exists() else []
    completed_keys = {tuple(row[:4]) for row in rows}
    pending_cases = [
        case
        for case in select_cases(list(list_cases(has_gpu)), suites, size)
        if (device, case.suite, case.size, case.name) not in completed_keys
    ]
    jobs = [
        Job("speed:prepare_measurement", (case.suite, case.name, case.builder, case.options))
        for case in pending_cases
    ]
    worker_count = count_usable_cores() if has_gpu else 1
    results = run_jobs(jobs, _TIMEOUT_SECONDS, worker_count)

    out.parent.mkdir(parents=True, exist_ok=True)
    for case, result in zip(pending_cases, results, strict=True):
        if isinstance(result, Failure):
            message = f"Skipped {case.name} ({case.suite}, {case.size}): {result.reason}"
            print(message, file=sys.stderr)
            continue
        for name, seconds in result.items():
            rows.append([device, case.suite, case.size, name, round(1e3 * seconds, 4)])
        pd.DataFrame(rows, columns=COLUMNS).to_csv(out, index=False)
    print_ratios(pd.DataFrame(rows, columns=COLUMNS))


if __name__ == "__main__":
    app = typer.Typer(pretty_exceptions_enable=False, add_completion=False)
    app.command()(main)
    app()
