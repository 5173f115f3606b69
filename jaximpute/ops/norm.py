"""A layer norm whose backward pass is faster than Flax's under `reverse_only`."""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaximpute.ops.fusion import prevent_gpu_fusion
from jaximpute.ops.reverse_mode import REVERSE_ONLY
from jaximpute.ops.varying_axes import keep_varying

EPSILON = 1e-6  # The default of `flax.linen.LayerNorm`.

# The input, its mean and its variance per token, and the scale parameter.
type _Residuals = tuple[Array, Array, Array, Array]


class ReverseLayerNorm(nn.Module):
    """`flax.linen.LayerNorm` over the last axis, with the same parameters.

    Outside `reverse_only` it has JAX's automatic derivatives.

    Attributes:
      dtype: The dtype of the output. The statistics are computed in float32.
    """

    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Float[Array, "*shape width"]) -> Float[Array, "*shape width"]:
        """Normalize each token of `x`."""
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:], "float32")
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:], "float32")
        x = x.astype(self.dtype)
        token_axes = range(x.ndim - 1)
        scale = keep_varying(jnp.expand_dims(scale, token_axes), x)
        bias = keep_varying(jnp.expand_dims(bias, token_axes), x)
        if REVERSE_ONLY.value:
            return _normalize_with_custom_vjp(x, scale, bias)
        return _normalize(x, scale, bias)


def _normalize(x: Array, scale: Array, bias: Array) -> Array:
    output, _ = _run_forward(x, scale, bias)
    return output


def _run_forward(x: Array, scale: Array, bias: Array) -> tuple[Array, _Residuals]:
    mean = _average_features(x)
    if x.dtype == jnp.float32:
        variance = _average_features(jnp.square(x - mean))
    else:
        # The one-pass formula is accurate enough for a 16-bit input, and shares a GPU launch with
        # the mean.
        mean_square = _average_features(jnp.square(x.astype(jnp.float32)))
        variance = jnp.maximum(mean_square - jnp.square(mean), 0)
    standardised, _ = _standardise(x, mean, variance)
    output = standardised * scale + bias
    return output.astype(x.dtype), (x, mean, variance, scale)


def _run_backward(residuals: _Residuals, cotangent: Array) -> tuple[Array, Array, Array]:
    x, mean, variance, scale = residuals
    standardised, inverse_deviation = _standardise(x, mean, variance)
    scaled = cotangent * scale
    scaled_sum = scaled.sum(-1, keepdims=True)
    product_sum = (scaled * standardised).sum(-1, keepdims=True)
    # Without this barrier, XLA spends seconds on a GPU searching for tilings of the entire pass.
    scaled_sum, product_sum = prevent_gpu_fusion((scaled_sum, product_sum))
    correction = (scaled_sum + standardised * product_sum) / x.shape[-1]
    input_cotangent = inverse_deviation * (scaled - correction)

    # Without this barrier, XLA fuses `input_cotangent` into the sums over `token_axes`, which have
    # little parallelism.
    scale_terms = (cotangent * standardised).astype(x.dtype)
    scale_terms, bias_terms = prevent_gpu_fusion((scale_terms, cotangent))
    token_axes = tuple(range(x.ndim - 1))
    scale_gradient = scale_terms.sum(token_axes, jnp.float32, keepdims=True)
    bias_gradient = bias_terms.sum(token_axes, jnp.float32, keepdims=True)
    return input_cotangent.astype(x.dtype), scale_gradient, bias_gradient


_normalize_with_custom_vjp = jax.custom_vjp(_normalize)
_normalize_with_custom_vjp.defvjp(_run_forward, _run_backward)


def _standardise(x: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return `x` with mean 0 and variance 1 in float32, and its inverse standard deviation."""
    inverse_deviation = lax.rsqrt(variance + EPSILON)
    return (x.astype(jnp.float32) - mean) * inverse_deviation, inverse_deviation


def _average_features(x: Array) -> Array:
    return x.mean(-1, jnp.float32, keepdims=True)
