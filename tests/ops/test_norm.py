"""`ReverseLayerNorm` with its custom VJP, against Flax's layer norm."""

import functools

import chex
import flax.linen as nn
import jax
import numpy as np

from jaximpute.layers.reverse import reverse_only
from jaximpute.ops.norm import ReverseLayerNorm


def test_reverse_layer_norm_matches_flax_values_and_gradients():
    rng = np.random.default_rng(0)
    x, cotangent = rng.standard_normal((2, 3, 4, 8), np.float32)
    scale, bias = rng.standard_normal((2, 8), np.float32)
    variables = {"params": {"scale": scale, "bias": bias}}

    @functools.partial(jax.jit, static_argnums=0)
    def run_both_passes(layer, variables, x):
        output, backward = jax.vjp(layer.apply, variables, x)
        return output, backward(cotangent)

    with reverse_only():
        actual = run_both_passes(ReverseLayerNorm(), variables, x)
    chex.assert_trees_all_close(actual, run_both_passes(nn.LayerNorm(), variables, x), atol=1e-5)
