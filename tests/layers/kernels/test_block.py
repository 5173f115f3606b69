"""The block kernels, against `EncoderLayer` on the XLA path."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import interpret_with_race_detector, requires_mosaic, set_default_kernel

from jaximpute.errors import OptionError
from jaximpute.layers.attention import SparseSelfAttention
from jaximpute.layers.encoder import EncoderLayer
from jaximpute.layers.kernels import support

pytestmark = requires_mosaic
IS_VALID = np.arange(36) < np.array([[36], [23], [2], [36], [30], [36], [36]])


def build_layer(hidden_width, dtype="bfloat16", **attention_options):
    attention = SparseSelfAttention(4, lam=-4.0, dtype=dtype, **attention_options)
    return EncoderLayer(attention, hidden_width, dropout_rate=0.15, dtype=dtype)


def sample_inputs(width, hidden_width):
    """Return random variables and tokens for a layer of these widths."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(*IS_VALID.shape, width)).astype(jnp.bfloat16)
    layer = build_layer(hidden_width)
    variable_types = jax.eval_shape(layer.init, jax.random.key(0), x, 0, IS_VALID, None)

    def sample_parameter(path, parameter):
        noise = rng.standard_normal(parameter.shape, np.float32)
        if parameter.ndim == 2:
            return noise * len(parameter) ** -0.5
        # Biases of exactly 0 and scales of exactly 1 would hide an exchange of two parameters.
        mean = 1 if path[-1].key == "scale" else 0
        return mean + 0.3 * noise

    return jax.tree.map_with_path(sample_parameter, variable_types), x


def compile_both_passes(layer, key):
    @jax.jit
    def run_both_passes(variables, x):
        def apply_layer(variables, x):
            return layer.apply(variables, x, 1, IS_VALID, key)

        output, backward = jax.vjp(apply_layer, variables, x)
        cotangent = jnp.sin(jnp.arange(x.size)).reshape(x.shape)
        return output, backward(cotangent.astype(output.dtype))

    return run_both_passes


def count_kernel_calls(traced, platform):
    return traced.lower(lowering_platforms=(platform,)).as_text().count("@mosaic_gpu")


# There are 16 tiles of tokens. With 2 multiprocessors, each block has three warpgroups that process
# several tiles. With 132, each tile has its own block.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "hidden_width", "has_dropout", "multiprocessor_count"),
    [(128, 256, True, 2), (64, 128, False, 132)],
)
def test_block_kernel_is_as_accurate_as_xla(
    width, hidden_width, has_dropout, multiprocessor_count, monkeypatch
):
    monkeypatch.setattr(support, "get_multiprocessor_count", lambda: multiprocessor_count)
    key = jax.random.key(3) if has_dropout else None
    variables, x = sample_inputs(width, hidden_width)
    float32_layer = build_layer(hidden_width, "float32")
    kernel_layer = build_layer(hidden_width, fused=True, implementation="mosaic")

    expected = compile_both_passes(float32_layer, key)(variables, x.astype(np.float32))
    xla_results = compile_both_passes(build_layer(hidden_width), key)(variables, x)
    with interpret_with_race_detector():
        kernel_results = compile_both_passes(kernel_layer, key)(variables, x)

    def assert_accurate(path, expected, kernel_result, xla_result):
        kernel_error = np.linalg.norm(np.float32(kernel_result) - np.asarray(expected))
        xla_error = np.linalg.norm(np.float32(xla_result) - np.asarray(expected))
        assert kernel_error < 1.5 * xla_error + 1e-3, path

    jax.tree.map_with_path(assert_accurate, expected, kernel_results, xla_results)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize(("width", "hidden_width"), support.BLOCK_WIDTHS)
def test_block_kernel_lowers_only_for_cuda_after_tuning(width, hidden_width):
    layer = build_layer(hidden_width, fused=True)
    inputs = sample_inputs(width, hidden_width)
    untuned = compile_both_passes(layer, jax.random.key(0)).trace(*inputs)
    assert count_kernel_calls(untuned, "cuda") == 0

    set_default_kernel("block", width)
    tuned = compile_both_passes(layer, jax.random.key(0)).trace(*inputs)
    assert count_kernel_calls(tuned, "cuda") == 3
    assert count_kernel_calls(tuned, "cpu") == 0


@pytest.mark.slow
def test_encoder_layer_with_mosaic_lowers_only_for_cuda():
    layer = build_layer(128, fused=True, implementation="mosaic")
    traced = compile_both_passes(layer, None).trace(*sample_inputs(64, 128))
    assert count_kernel_calls(traced, "cuda") == 6
    with pytest.raises(OptionError, match="NVIDIA"):
        traced.lower(lowering_platforms=("cpu",))
