"""A dense layer whose backward pass is faster than Flax's under `reverse_only`."""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
from jax import Array
from jaxtyping import Float

from jaximpute.ops.auto_sharding import auto_shard
from jaximpute.ops.products import contract_arrays


@auto_shard
def apply_dense_kernel(
    x: Float[Array, "*shape inputs"], kernel: Float[Array, "inputs outputs"], *_: Any, **__: Any
) -> Float[Array, "*shape outputs"]:
    """Return ``x @ kernel``, ignoring the other arguments that Flax passes to a `dot_general`."""
    rows = x.reshape(-1, x.shape[-1])
    output_rows = contract_arrays("ri,io->ro", rows, kernel)
    return output_rows.reshape(*x.shape[:-1], kernel.shape[1])


ReverseDense = functools.partial(nn.Dense, dot_general=apply_dense_kernel)


class DenseWeights(nn.Module):
    """The parameters of a `flax.linen.Dense`, for a layer that computes the product itself.

    Attributes:
      features: The number of output features.
      kernel_init: The initializer of the kernel.
      use_bias: Whether to create a bias.
    """

    features: int
    kernel_init: nn.initializers.Initializer = nn.linear.default_kernel_init
    use_bias: bool = True

    @nn.compact
    def __call__(self, input_width: int) -> tuple[Float[Array, "inputs features"], Any]:
        """Return the kernel, and the bias or None."""
        kernel = self.param("kernel", self.kernel_init, (input_width, self.features), "float32")
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", nn.initializers.zeros, (self.features,), "float32")
