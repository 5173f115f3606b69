"""Compile a training step for an H100 without a GPU, and count its launches and memory traffic.

Usage: ``python experiments/gpu_launches.py``, with the `cuda` extra installed.

Small batches are bound by the number of kernel launches, and large ones by the bytes that those
read and write. The counts guide tuning, but are not timings: XLA cannot autotune without a GPU,
and a loop with an unknown trip count is counted as one iteration and one wait for the host.
Lowering and compilation are timed in CPU seconds.
"""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
    "JAX_ENABLE_COMPILATION_CACHE": "0",
}

import jax
import numpy as np
import pandas as pd
import typer
from jax.experimental import topologies

from jaximpute.autotuning.workloads import build_task_and_store
from jaximpute.layers.kernels import support
from jaximpute.ops import products
from jaximpute.training import precision
from jaximpute.training.mesh import DATA_AXIS
from jaximpute.training.step import compile_steps

H100_TARGET_CONFIG = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }  dnn_version_info { major: 9 minor: 22 }
gpu_device_info {
  cuda_compute_capability { major: 9 }  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 85049802752  memory_bandwidth: 3352320000000
}
"""
_STEPS_PER_CALL = 50
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{$(.*?)^\}$", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
_OPCODES_WITHOUT_LAUNCH = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "copy-done",
    "fusion-done",
}


class Cost(NamedTuple):
    """The kernel launches, waits for the host, and bytes read or written by part of a program."""

    launch_count: int = 0
    wait_count: int = 0
    byte_count: int = 0


def count_step_cost(hlo: str) -> Cost:
    """Return the cost of one iteration of the program's loop over training steps."""
    bodies = {name: body for _, name, body in _COMPUTATION.findall(hlo)}

    def list_costs(computation: str) -> Iterator[Cost]:
        instructions = _INSTRUCTION.findall(bodies[computation])
        byte_counts = {name: count_bytes(shape) for name, shape, *_ in instructions}
        for name, _, opcode, operands, attributes in instructions:
            if opcode in ("while", "call"):
                match = re.search(r'known_trip_count":\{"n":"(\d+)', attributes)
                trip_count = int(match[1]) if match else 1
                if opcode == "while" and not match:
                    yield Cost(wait_count=1)
                for callee in re.findall(r"(?:body|to_apply)=%([\w.-]+)", attributes):
                    yield from list(list_costs(callee)) * trip_count
            elif opcode not in _OPCODES_WITHOUT_LAUNCH:
                array_names = [name, *re.findall(r"%([\w.-]+)", operands)]
                byte_count = sum(byte_counts[array_name] for array_name in array_names)
                yield Cost(launch_count=1, byte_count=byte_count)

    costs = list_costs(find_step_computation(hlo))
    return Cost(*map(sum, zip(*costs, strict=True)))


def find_step_computation(hlo: str) -> str:
    """Return the name of the body of the loop over training steps."""
    match = re.search(rf'body=%([\w.-]+).*known_trip_count":\{{"n":"{_STEPS_PER_CALL}"', hlo)
    if match is None:
        raise ValueError(f"The HLO has no loop with a trip count of {_STEPS_PER_CALL}.")
    return match[1]


def count_mixed_reductions(hlo: str) -> int:
    """Count the fusions that output both a per-token array and a sum over the tokens.

    Such fusions have little parallelism.
    """
    count = 0
    for _, shape, opcode, *_ in _INSTRUCTION.findall(hlo):
        has_reduction = re.search(r"\[(1,)*(128|256|384)\]", shape)
        has_token_array = re.search(r"\[\d+,48,128\]", shape)
        if opcode == "fusion" and has_reduction and has_token_array:
            count += 1
    return count


def count_bytes(hlo_shape: str) -> int:
    """Return the total size of the arrays in an HLO shape such as ``(f32[4,8], pred[])``."""
    byte_count = 0
    for bit_width, dimensions in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", hlo_shape):
        element_count = math.prod(int(size) for size in dimensions.split(",") if size)
        byte_count += int(bit_width or 8) // 8 * element_count
    return byte_count


def compile_step(method: str, batch_size: int, use_kernels: bool) -> tuple[str, float, float]:
    """Return the training loop's HLO, and the CPU seconds of lowering and of compilation."""
    topology = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100_TARGET_CONFIG, topology="1x1x1"
    )
    device = topology.devices[0]
    mesh = jax.sharding.Mesh([device], (DATA_AXIS,))
    sharding = jax.sharding.SingleDeviceSharding(device)

    def describe_array(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    policy = precision.PrecisionPolicy("bfloat16", "bfloat16")
    with mock.patch.object(precision, "select_precision_policy", return_value=policy):
        task, store = build_task_and_store(method, 64, label_outputs=2)
    key = jax.random.key(0)
    state = jax.eval_shape(task.init, key, store)
    arguments = jax.tree.map(describe_array, (state, store, key, np.int32(0)))
    jax.clear_caches()
    start_time = time.process_time()
    with (
        mock.patch.object(support, "is_default", return_value=use_kernels),
        mock.patch.object(products, "has_bfloat16_matmul", return_value=True),
    ):
        lowered = compile_steps(task, batch_size, _STEPS_PER_CALL, mesh).lower(*arguments)
    lowered_time = time.process_time()
    hlo = lowered.compile({"xla_gpu_autotune_level": "0"}).as_text()
    return hlo, lowered_time - start_time, time.process_time() - lowered_time


def main(method: str = "st-impute", out: Path = Path("runs/gpu_launches.csv")) -> None:
    """Print the cost of a training step on an H100, with and without the GPU kernels."""
    rows = []
    for batch_size in (32, 1024):
        for use_kernels in (False, True):
            hlo, lower_seconds, compile_seconds = compile_step(method, batch_size, use_kernels)
            cost = count_step_cost(hlo)
            rows.append(
                {
                    "jax": jax.__version__,
                    "method": method,
                    "batch": batch_size,
                    "kernels": use_kernels,
                    "launches": cost.launch_count,
                    "waits": cost.wait_count,
                    "GB": cost.byte_count / 1e9,
                    "mixed_reductions": count_mixed_reductions(hlo),
                    "lower_seconds": lower_seconds,
                    "compile_seconds": compile_seconds,
                }
            )
    table = pd.DataFrame(rows).round(2)
    out.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(out, index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    typer.run(main)
