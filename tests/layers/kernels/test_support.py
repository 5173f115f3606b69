"""When a tuned kernel is the default."""

import jax
import jax.numpy as jnp
import pytest
from helpers import requires_mosaic, set_default_kernel

from jaximpute.layers.kernels import support
from jaximpute.layers.sparsegen import sparsemax


def find_sparsemax_kernels(row_count, width, platform="cuda"):
    traced = jax.jit(sparsemax).trace(jax.ShapeDtypeStruct((row_count, width), jnp.float32))
    return support.find_kernel_names(traced.lower(lowering_platforms=(platform,)))


@requires_mosaic
@pytest.mark.usefixtures("empty_cache")
def test_is_default_holds_only_at_the_tuned_width_batch_size_and_platform():
    assert find_sparsemax_kernels(200_000, 48) == ()
    set_default_kernel("sparsemax", 64, batch_sizes=[1024])
    jax.clear_caches()
    assert find_sparsemax_kernels(200_000, 48) == ("sparsemax",)
    assert find_sparsemax_kernels(6_000, 48) == ()
    assert find_sparsemax_kernels(200_000, 72) == ()
    assert find_sparsemax_kernels(200_000, 48, "tpu") == ()
