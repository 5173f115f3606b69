"""The check and the timing of a kernel, in Pallas's interpreter."""

import types

import jax
import pytest
from helpers import interpret_if_mosaic, requires_mosaic

from jaximpute.autotuning.kernel_benchmark import prepare_kernel_benchmark
from jaximpute.layers.kernels.autotune_cache import KernelConfig

pytestmark = requires_mosaic


@pytest.mark.slow
def test_prepare_kernel_benchmark_accepts_a_correct_kernel():
    with interpret_if_mosaic("mosaic"):
        measure = prepare_kernel_benchmark(KernelConfig("sparsemax", 16), batch_sizes=[])
    assert measure() == {}


@pytest.mark.slow
@pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="older interpreters cannot multiply from registers"
)
def test_prepare_kernel_benchmark_rejects_a_kernel_with_only_a_wrong_gradient(monkeypatch):
    from jaximpute.layers.kernels import attention

    # Patching a copy of the module leaves the XLA implementation correct.
    faulty_simplex = types.SimpleNamespace(**vars(attention.simplex))
    faulty_simplex.centre_on_support = lambda tangent, *_: tangent
    monkeypatch.setattr(attention, "simplex", faulty_simplex)
    with interpret_if_mosaic("mosaic"):
        measure = prepare_kernel_benchmark(KernelConfig("attention", 16), batch_sizes=[])
    assert measure().reason.startswith("incorrect result, gradient of")
