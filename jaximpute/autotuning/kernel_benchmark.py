"""The job that checks a kernel's values and gradients against XLA's, and then times both."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaximpute.autotuning.kernel_cases import Case, build_case
from jaximpute.autotuning.subprocess_runner import Failure, measure_median_seconds
from jaximpute.autotuning.synthetic_data import REPEAT_COUNT
from jaximpute.layers.kernels.autotune_cache import BATCH_SIZES, KernelConfig

type Results = dict[str, Array]

# A larger change between runs than the order of a sum can explain indicates a race.
_RERUN_COUNT = 3
_MAX_RELATIVE_CHANGE = 1e-4
_MIN_MEASUREMENT_SECONDS = 0.1


def prepare_kernel_benchmark(
    config: KernelConfig, batch_sizes: Sequence[int] = BATCH_SIZES
) -> Callable[[], dict[int, dict[str, float]] | Failure]:
    """Check a kernel at an unaligned shape and at each of `batch_sizes`.

    Args:
      config: The kernel and its width.
      batch_sizes: The batch sizes at which to time it.

    Returns:
      A function that returns a `Failure` with the first error if a check failed, and otherwise the
      seconds of ``"kernel"`` and of ``"xla"`` at each batch size.
    """
    runners_by_batch_size = {}
    for batch_size in (None, *batch_sizes):
        case = build_case(config, batch_size)
        # Only on an accelerator does the dispatch overhead dominate the time of a small case.
        is_repeated = batch_size is not None and jax.default_backend() != "cpu"
        repeat_count = REPEAT_COUNT if is_repeated else 1
        kernel_fn = _compile_repeated(case, "mosaic", repeat_count)
        xla_fn = _compile_repeated(case, "newton", repeat_count)
        error = next(_find_errors(case, kernel_fn, xla_fn), None)
        if error is not None:
            return functools.partial(Failure, f"incorrect result, {error}")
        if batch_size is not None:
            inputs = jax.device_put(case.inputs)
            runners_by_batch_size[batch_size] = {
                "kernel": functools.partial(_run_to_completion, kernel_fn, inputs, repeat_count),
                "xla": functools.partial(_run_to_completion, xla_fn, inputs, repeat_count),
            }

    def measure_seconds() -> dict[int, dict[str, float]]:
        return {
            batch_size: measure_median_seconds(runners, _MIN_MEASUREMENT_SECONDS)
            for batch_size, runners in runners_by_batch_size.items()
        }

    return measure_seconds


def _compile_repeated(case: Case, implementation: str, repeat_count: int) -> Callable[..., Results]:
    """Return a compiled function that evaluates `case` `repeat_count` times in sequence."""
    compute = jax.jit(functools.partial(case.compute, implementation, case.dtype))
    if repeat_count == 1:
        return compute

    def compute_repeatedly(*inputs: Any) -> Results:
        def run_iteration(_: int, carry: tuple[Any, Results]) -> tuple[Any, Results]:
            # The barrier hides that the inputs are loop-invariant, so XLA cannot hoist the work.
            current_inputs = lax.optimization_barrier(carry[0])
            return current_inputs, compute(*current_inputs)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(compute, *inputs))
        _, results = lax.fori_loop(0, repeat_count, run_iteration, (inputs, zeros))
        return results

    return jax.jit(compute_repeatedly)


def _run_to_completion(
    function: Callable[..., Results], inputs: Sequence[Any], repeat_count: int
) -> int:
    jax.block_until_ready(function(*inputs))
    return repeat_count


def _find_errors(
    case: Case, kernel_fn: Callable[..., Results], xla_fn: Callable[..., Results]
) -> Iterator[str]:
    """Yield a message for each result that exceeds the tolerance of `case` or is not repeatable."""
    reference_fn = xla_fn
    if case.dtype != "float32":
        # A GPU's default precision would round the operands of float32 products to 10 bits.
        compute = functools.partial(case.compute, "newton", "float32")
        reference_fn = jax.jit(jax.default_matmul_precision("float32")(compute))
    first_input, *other_inputs = case.inputs
    other_inputs = jax.device_put(other_inputs)
    for scale in case.scales:
        scaled_input = (scale * first_input).astype(first_input.dtype)
        inputs = (jax.device_put(scaled_input), *other_inputs)
        context = f"at shape {first_input.shape}, scale {scale:g}"
        expected = reference_fn(*inputs)
        actual = kernel_fn(*inputs)
        xla_errors = _compute_relative_errors(xla_fn(*inputs), expected)
        # The comparisons are negated so that NaN fails them.
        for name, error in _compute_relative_errors(actual, expected).items():
            if not error <= 2 * xla_errors[name] + case.tolerance:
                yield f"{name} has a relative error of {error:.1e} {context}"
        for _ in range(_RERUN_COUNT):
            for name, change in _compute_relative_errors(kernel_fn(*inputs), actual).items():
                if not change <= _MAX_RELATIVE_CHANGE:
                    yield f"{name} changed by {change:.1e} between runs {context}"


@jax.jit
def _compute_relative_errors(actual: Results, expected: Results) -> Results:
    """Return ``norm(actual - expected) / norm(expected)`` for each result. NaN propagates."""

    def compute_error(actual: Array, expected: Array) -> Array:
        expected = expected.astype(jnp.float32).ravel()
        return jnp.linalg.norm(actual.ravel() - expected) / (jnp.linalg.norm(expected) + 1e-30)

    return jax.tree.map(compute_error, actual, expected)
