"""Benchmark entmax attention over long sequences on a CPU.

Usage: ``python experiments/long_attention.py [SUITE ...]``

All suites use one float32 sequence with 4 heads of size 32 and alpha 1.5, forward and backward.

- ``accuracy``: the error of causal attention over 4,096 steps, against the entmax package in
  float64.
- ``speed``: its time, and that of compiled PyTorch with each algorithm of the entmax package.
- ``masks``: the time with a causal and with a local mask over 8,192 steps, relative to no mask.
- ``memory``: the memory that XLA allocates for first and second derivatives over 16,384 steps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import typer

from jaximpute.autotuning.subprocess_runner import measure_median_seconds
from jaximpute.layers.attention import sparse_attention

HEAD_COUNT = 4
HEAD_DIM = 32
ALPHA = 1.5


def sample_inputs(length: int) -> list[np.ndarray]:
    """Return the query, the key, the value and the output's cotangent."""
    shape = (4, length, HEAD_COUNT, HEAD_DIM)
    return list(np.random.default_rng(0).standard_normal(shape, np.float32))


def build_jax_step(**options: Any) -> Callable[..., Any]:
    """Return a jitted function from `sample_inputs` to the output and the three gradients."""
    attend = functools.partial(sparse_attention, alpha=ALPHA, **options)

    def run_step(query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array) -> Any:
        output, backward = jax.vjp(attend, query, key, value)
        return output, *backward(cotangent)

    return jax.jit(run_step)


def build_torch_step(normalize: Callable[..., Any], is_compiled: bool) -> Callable[..., Any]:
    """Return a PyTorch version of the causal JAX step, whose weights are ``normalize(scores)``."""
    import torch

    def attend(query: Any, key: Any, value: Any) -> Any:
        query, key, value = (array.transpose(0, 1) for array in (query, key, value))
        indices = torch.arange(query.shape[1])
        scores = (query / math.sqrt(HEAD_DIM)) @ key.transpose(1, 2)
        weights = normalize(scores.masked_fill(indices > indices[:, None], -math.inf))
        return (weights @ value).transpose(0, 1)

    torch.compiler.reset()  # Earlier variants would count towards the recompilation limit.
    forward = torch.compile(attend) if is_compiled else attend

    def run_step(*arrays: np.ndarray) -> Any:
        *inputs, cotangent = map(torch.from_numpy, arrays)
        output = forward(*(array.requires_grad_() for array in inputs))
        return output.detach(), *torch.autograd.grad(output, inputs, cotangent)

    return run_step


def time_steps(
    steps: dict[str, Callable[..., Any]], length: int, duration: float
) -> dict[str, float]:
    """Return the median seconds of each step over alternating runs, after one warm-up run."""
    inputs = sample_inputs(length)

    def run_once(step: Callable[..., Any]) -> int:
        jax.block_until_ready(step(*inputs))
        return 1

    for step in steps.values():
        run_once(step)
    runners = {name: functools.partial(run_once, step) for name, step in steps.items()}
    return measure_median_seconds(runners, duration)


def report_accuracy(duration: float) -> None:
    """Print the error of the output and of each gradient against a float64 reference."""
    import entmax

    inputs = sample_inputs(4096)
    reference_step = build_torch_step(
        functools.partial(entmax.entmax15, dim=-1, k=128), is_compiled=False
    )
    expected_arrays = reference_step(*(array.astype(np.float64) for array in inputs))
    actual_arrays = build_jax_step(is_causal=True)(*inputs)
    names = ("output", "query gradient", "key gradient", "value gradient")
    for name, actual, expected in zip(names, actual_arrays, expected_arrays, strict=True):
        error = np.abs(np.asarray(actual) - expected.numpy()).max() / np.abs(expected.numpy()).max()
        print(f"{name}: maximum error {error:.1e} of the largest element")


def report_speed(duration: float) -> None:
    """Print the time of causal attention beside each algorithm of the entmax package."""
    import entmax

    normalizers = {
        f"entmax15, k={k}": functools.partial(entmax.entmax15, dim=-1, k=k)
        for k in (64, 32, 128, None)
    }
    normalizers["entmax_bisect, 25 iterations"] = functools.partial(
        entmax.entmax_bisect, alpha=ALPHA, dim=-1, n_iter=25
    )
    for name, normalize in normalizers.items():
        steps = {
            "jaximpute": build_jax_step(is_causal=True),
            name: build_torch_step(normalize, is_compiled=True),
        }
        seconds = time_steps(steps, 4096, duration)
        ratio = seconds[name] / seconds["jaximpute"]
        print(
            f"compiled PyTorch, {name}: {seconds[name]:.3f} s; "
            f"jaximpute: {seconds['jaximpute']:.3f} s; {ratio:.1f}x"
        )


def report_masks(duration: float) -> None:
    """Print the time of attention with each mask, relative to no mask."""
    steps = {
        "unmasked": build_jax_step(),
        "causal": build_jax_step(is_causal=True),
        "local_window_size=128": build_jax_step(local_window_size=128),
    }
    seconds = time_steps(steps, 8192, duration)
    for name in steps:
        ratio = seconds[name] / seconds["unmasked"]
        print(f"{name}: {seconds[name]:.3f} s, {ratio:.3f} of unmasked")


def report_memory(duration: float) -> None:
    """Print the memory that XLA allocates for first and second derivatives."""

    def compute_loss(inputs: tuple[jax.Array, ...], **options: Any) -> jax.Array:
        return jnp.square(sparse_attention(*inputs, alpha=ALPHA, **options)).sum()

    def compute_gradient_norm(inputs: tuple[jax.Array, ...], **options: Any) -> jax.Array:
        gradients = jax.grad(compute_loss)(inputs, **options)
        return sum(jnp.square(gradient).sum() for gradient in gradients)

    inputs = (jax.ShapeDtypeStruct((16_384, HEAD_COUNT, HEAD_DIM), jnp.float32),) * 3
    for name, loss in (
        ("gradient", compute_loss),
        ("gradient of the gradient's norm", compute_gradient_norm),
    ):
        for is_causal in (False, True):
            gradient = jax.jit(jax.grad(functools.partial(loss, is_causal=is_causal)))
            memory = gradient.lower(inputs).compile().memory_analysis()
            total_bytes = (
                memory.temp_size_in_bytes
                + memory.argument_size_in_bytes
                + memory.output_size_in_bytes
            )
            print(
                f"{name}, is_causal={is_causal}: {total_bytes / 2**20:.0f} MiB, "
                "inputs and outputs included"
            )


SUITES = {
    "accuracy": report_accuracy,
    "speed": report_speed,
    "masks": report_masks,
    "memory": report_memory,
}


def main(
    suites: Annotated[list[str] | None, typer.Argument(help="Default: all.")] = None,
    duration: Annotated[float, typer.Option(help="The minimum seconds of each comparison.")] = 15.0,
) -> None:
    """Run the named suites: accuracy, speed, masks or memory."""
    for suite in suites or SUITES:
        if suite not in SUITES:
            raise typer.BadParameter(f"Unknown suite {suite!r}. Choose from {list(SUITES)}.")
        SUITES[suite](duration)


if __name__ == "__main__":
    typer.run(main)
