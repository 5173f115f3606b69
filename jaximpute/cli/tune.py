"""The ``jaximpute tune`` command.

This process never initializes JAX, so that its subprocesses have exclusive use of the device.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

from jaximpute import __version__
from jaximpute.autotuning.subprocess_runner import Failure, Job, run_jobs
from jaximpute.autotuning.synthetic_data import STEP_COUNT, VARIABLE_COUNT
from jaximpute.cli_support.process import count_usable_cores
from jaximpute.errors import JaximputeError
from jaximpute.layers.kernels import autotune_cache
from jaximpute.layers.kernels.autotune_cache import BATCH_SIZES, Choices, KernelConfig

if TYPE_CHECKING:
    from jaximpute.autotuning.device import Throughput

DESCRIPTION_JOB = "jaximpute.autotuning.device:prepare_description"
KERNEL_JOB = "jaximpute.autotuning.kernel_benchmark:prepare_kernel_benchmark"
THROUGHPUT_JOB = "jaximpute.autotuning.device:prepare_throughput"

_CONCURRENT = {"xla_gpu_command_buffer_scheduling_mode": "CONCURRENT"}
_CAPTURED_LOOPS = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
    )
}
# The candidate options with which XLA records the training step as a CUDA graph.
COMMAND_BUFFER_OPTIONS: dict[str, dict[str, str]] = {
    "default": {},
    "concurrent": _CONCURRENT,
    "captured loops": _CAPTURED_LOOPS,
    "concurrent, captured loops": _CONCURRENT | _CAPTURED_LOOPS,
}
# A smaller speedup is within the measurement noise.
_MIN_SPEEDUP = 1.03
# The options only reorder operations, so they may change the loss only by rounding.
_LOSS_TOLERANCE = 0.01
# Each subprocess allocates memory on both the device and the host.
_MAX_CONCURRENCY = 20

# The arguments of `THROUGHPUT_JOB`: the activity, the method and the number of series.
_CPU_TRAINING_WORKLOADS = [("training", "st-impute", 32), ("training", "cellnet", 4)]
_ACCELERATOR_TRAINING_WORKLOADS = [
    ("training", "st-impute", 32),
    ("training", "st-impute", 1024),
    ("training", "cellnet", 32),
]
_IMPUTATION_WORKLOADS = [("filling", "st-impute", 1024), ("filling", "cellnet", 1024)]


def run(time_limit: float) -> None:
    """Choose the kernels and the compiler options, cache them, and print the throughput.

    Args:
      time_limit: The timeout of each phase of a benchmark, in seconds.

    Raises:
      JaximputeError: If JAX cannot initialize the device.
    """
    (device,) = run_jobs([Job(DESCRIPTION_JOB)], time_limit)
    if isinstance(device, Failure):
        raise JaximputeError(f"JAX could not start: {device.reason}")
    platform = device["platform"]
    _print_paragraph(f"{device['devices']}, JAX {platform.jax_version}, jaximpute {__version__}")
    choices = choose_kernels(device["unsupported_reasons"], time_limit)
    if device["has_cuda"]:
        # The kernels are saved first, so that the options are timed on a step that uses them.
        autotune_cache.save_choices(platform, choices)
        choices = choose_compiler_options(choices, time_limit)
        path = autotune_cache.save_choices(platform, choices)
        _print_paragraph(
            f"Programs that start from now on use these choices. To undo that, delete {path}"
        )
    print_throughput(device["backend"], time_limit)


def choose_kernels(
    unsupported_reasons: Mapping[KernelConfig, str | None], timeout: float
) -> dict[int, Choices]:
    """Benchmark each supported kernel against XLA, and print the results.

    Args:
      unsupported_reasons: Why each kernel cannot run on the device, or None if it can.
      timeout: The timeout of each phase of a benchmark, in seconds.

    Returns:
      For each batch size, the kernels that are correct and faster.
    """
    configs = [config for config, reason in unsupported_reasons.items() if reason is None]
    if not configs:
        first_reason = next(iter(unsupported_reasons.values()))
        _print_paragraph(f"No kernel can run here: {first_reason}. Plain XLA is used.")
        return dict.fromkeys(BATCH_SIZES, Choices())

    _print_paragraph(
        f"Benchmarking {len(configs)} kernels against XLA. Most of the time is compilation."
    )
    jobs = [Job(KERNEL_JOB, (config,)) for config in configs]
    results = dict(zip(configs, run_jobs(jobs, timeout, _get_max_concurrency()), strict=True))
    chosen_kernels: dict[int, set[KernelConfig]] = {size: set() for size in BATCH_SIZES}
    rows = []
    for config, reason in unsupported_reasons.items():
        result = results[config] if reason is None else Failure(reason)
        if isinstance(result, Failure):
            rows.append((*config, "", "", "", f"XLA: {result.reason}"))
            continue
        for batch_size, seconds in result.items():
            if seconds["xla"] > _MIN_SPEEDUP * seconds["kernel"]:
                chosen_kernels[batch_size].add(config)
                decision = "kernel"
            else:
                decision = "XLA: the kernel is no faster"
            kernel_time = _format_milliseconds(seconds["kernel"])
            xla_time = _format_milliseconds(seconds["xla"])
            rows.append((*config, batch_size, kernel_time, xla_time, decision))
    _print_table(("Kernel", "Width", "Batch", "Kernel, ms", "XLA, ms", "Default"), rows)
    return {size: Choices(frozenset(kernels)) for size, kernels in chosen_kernels.items()}


def choose_compiler_options(choices: Mapping[int, Choices], timeout: float) -> dict[int, Choices]:
    """Time ST-Impute's training step under each of `COMMAND_BUFFER_OPTIONS`, and print the results.

    Args:
      choices: The chosen kernels, by batch size.
      timeout: The timeout of each phase of a benchmark, in seconds.

    Returns:
      `choices` with the fastest options at each batch size.
    """
    jobs = [
        Job(THROUGHPUT_JOB, ("training", "st-impute", batch_size, options))
        for batch_size, options in itertools.product(choices, COMMAND_BUFFER_OPTIONS.values())
    ]
    all_results = run_jobs(jobs, timeout, _get_max_concurrency())
    updated_choices = {}
    rows = []
    for batch_size in choices:
        results = {name: next(all_results) for name in COMMAND_BUFFER_OPTIONS}
        best_name = _find_best_options(results)
        best_options = COMMAND_BUFFER_OPTIONS[best_name]
        updated_choices[batch_size] = choices[batch_size]._replace(compiler_options=best_options)
        for name, result in results.items():
            if isinstance(result, Failure):
                rows.append((batch_size, name, "", f"failed: {result.reason}"))
            else:
                step_time = _format_milliseconds(result["seconds"])
                rows.append((batch_size, name, step_time, "yes" if name == best_name else ""))
    _print_table(("Batch", "Command buffers", "Step, ms", "Chosen"), rows)
    return updated_choices


def print_throughput(backend: str, timeout: float) -> None:
    """Time training and imputation at batch sizes that suit `backend`, and print the results."""
    if backend == "cpu":
        workloads = _CPU_TRAINING_WORKLOADS + _IMPUTATION_WORKLOADS
    else:
        workloads = _ACCELERATOR_TRAINING_WORKLOADS + _IMPUTATION_WORKLOADS
    # Only one process at a time can use a TPU.
    max_concurrency = 1 if backend == "tpu" else _get_max_concurrency()
    jobs = [Job(THROUGHPUT_JOB, arguments) for arguments in workloads]
    results = run_jobs(jobs, timeout, max_concurrency)
    rows = []
    for (activity, method, series_count), result in zip(workloads, results, strict=True):
        labels = (activity, method, f"{series_count:,}")
        if isinstance(result, Failure):
            rows.append((*labels, "", "", f"failed: {result.reason}"))
        else:
            batch_time = _format_milliseconds(result["seconds"])
            series_per_second = series_count / result["seconds"]
            rows.append(
                (*labels, batch_time, f"{series_per_second:,.0f}", result["implementation"])
            )
    _print_table(("Work", "Method", "Series", "ms", "Series a second", "Path"), rows)
    print(
        f"Series have {STEP_COUNT} steps of {VARIABLE_COUNT} variables. "
        "Times are medians, without compilation."
    )


def _find_best_options(results: Mapping[str, Throughput | Failure]) -> str:
    """Return the name of the fastest options that reproduce the default's loss.

    The default is kept unless other options beat it by `_MIN_SPEEDUP`.
    """
    best_name = "default"
    default = results[best_name]
    if isinstance(default, Failure):
        return best_name
    best_seconds = default["seconds"] / _MIN_SPEEDUP
    for name, result in results.items():
        if isinstance(result, Failure):
            continue
        has_same_loss = math.isclose(result["loss"], default["loss"], rel_tol=_LOSS_TOLERANCE)
        if has_same_loss and result["seconds"] < best_seconds:
            best_name = name
            best_seconds = result["seconds"]
    return best_name


def _get_max_concurrency() -> int:
    return min(count_usable_cores(), _MAX_CONCURRENCY)


def _format_milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3f}"


def _print_paragraph(text: str) -> None:
    print(f"{text}\n", flush=True)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, without wrapping its rows."""
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(str(cell).replace("|", "/") for cell in row))
    Console(width=1000, markup=False, highlight=False).print(table)
