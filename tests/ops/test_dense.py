"""`ReverseDense` with its custom VJP, against Flax's dense layer."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaximpute.layers.reverse import reverse_only
from jaximpute.ops.dense import ReverseDense


def test_reverse_dense_matches_flax_values_and_gradients():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 3, 4), np.float32)
    kernel = rng.standard_normal((4, 5), np.float32)
    variables = {"params": {"kernel": kernel, "bias": rng.standard_normal(5, np.float32)}}

    def compute_loss_and_gradients(layer):
        def compute_loss(variables, x):
            return jnp.sin(layer.apply(variables, x)).sum()

        return jax.jit(jax.value_and_grad(compute_loss, argnums=(0, 1)))(variables, x)

    with reverse_only():
        actual = compute_loss_and_gradients(ReverseDense(5))
    chex.assert_trees_all_close(actual, compute_loss_and_gradients(nn.Dense(5)), atol=1e-5)
