"""Sparse self-attention as a Flax module."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Bool, Float

from jaximpute.errors import OptionError
from jaximpute.layers._attention.core import compute_attention, parse_parameter
from jaximpute.layers._attention.sharding import gather_last_axis
from jaximpute.layers.kernels import support
from jaximpute.layers.reverse import reverse_only
from jaximpute.layers.sparsegen import Implementation
from jaximpute.ops.attention_maps import is_attention_map_requested, store_attention_map
from jaximpute.ops.dense import DenseWeights, ReverseDense, apply_dense_kernel
from jaximpute.ops.fusion import prevent_gpu_fusion
from jaximpute.ops.shapes import align_rank, is_symbolic

__all__ = ["SparseSelfAttention"]

_PROJECTION_NAMES = ("query", "key", "value")


class SparseSelfAttention(nn.Module):
    """Multi-head self-attention with sparse weights. By default, no step attends to itself.

    ``apply(..., mutable="attention")`` also returns the weights, with shape
    ``(*batch, heads, queries, keys)``.

    Attributes:
      heads: The number of heads, which must divide the width of the input.
      lam: The sparsity, as in `sparsegen_lin`.
      mask_diagonal: False lets a step attend to itself.
      sparse: False uses softmax, for ablations, and ignores `alpha` and `lam`.
      implementation: The solver for the weights, as in `sparsegen_lin`.
      fused: Use a faster backward pass, which has no forward-mode or second derivatives. It also
        allows the fused GPU kernel, which runs if ``jaximpute tune`` chose it or `implementation`
        is ``"mosaic"``.
      dtype: The dtype of the computation. The parameters are float32.
      alpha: The entmax exponent, above 1: a scalar, or one per head. The default, 2, is sparsegen.
      is_causal: No step attends to a later step.
      learn_alpha: Learn one alpha per head, initialized to `alpha`. This adds a parameter
        ``raw_alpha`` of shape ``(heads,)``, and uses ``1 + softplus(raw_alpha)``.

    Example:
      The only other step is padding, so the first step attends to nothing:

      >>> import jax
      >>> layer = SparseSelfAttention(heads=2)
      >>> valid = jnp.array([True, False])
      >>> output, variables = layer.init_with_output(jax.random.key(0), jnp.ones((2, 4)), valid)
      >>> abs(output[0]).tolist(), sorted(variables["params"])
      ([0.0, 0.0, 0.0, 0.0], ['key', 'out', 'query', 'value'])
    """

    heads: int
    lam: float = 0.0
    mask_diagonal: bool = True
    sparse: bool = True
    implementation: Implementation | None = None
    dtype: DTypeLike | None = None
    fused: bool = False
    alpha: Float[ArrayLike, "..."] = 2.0
    is_causal: bool = False
    learn_alpha: bool = False

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*batch time width"],
        valid: Bool[Array, "*batch time"] | None = None,
        bias: Float[Array, "*#batch #heads time time"] | None = None,
        project: bool = True,
    ) -> Float[Array, "*batch time width"]:
        """Apply self-attention to `x`.

        Args:
          x: The tokens.
          valid: False at padding, to which no step attends.
          bias: Added to the scores.
          project: False omits the output projection.

        Returns:
          The attention output of each step, without a residual connection.

        Raises:
          OptionError: If `heads` does not divide the width of `x`.
        """
        width = x.shape[-1]
        if width % self.heads != 0:
            raise OptionError(f"heads={self.heads} must divide the width of x, which is {width}.")
        if valid is not None:
            x = jnp.where(valid[..., None], x, 0)
        projections = [DenseWeights(width, name=name)(width) for name in _PROJECTION_NAMES]
        matrices, biases = zip(*projections, strict=True)
        x, qkv_matrix = nn.dtypes.promote_dtype(x, jnp.concatenate(matrices, 1), dtype=self.dtype)
        qkv_bias = jnp.concatenate(biases)
        alpha = self._create_alpha() if self.learn_alpha else self.alpha

        def attend_with_xla(x: Array) -> Array:
            query, key, value = self._project_heads(x, qkv_matrix, qkv_bias)
            output, weights = compute_attention(
                query,
                key,
                value,
                alpha=alpha,
                lam=self.lam,
                is_causal=self.is_causal,
                mask_diagonal=self.mask_diagonal,
                bias=bias,
                mask=None if valid is None else valid[..., None, None, :],
                implementation=self.implementation,
                sparse=self.sparse,
                return_weights=is_attention_map_requested(self),
                fused=self.fused,
                finite_padding=True,
            )
            if weights is not None:
                store_attention_map(self, weights)
            return output.reshape(x.shape)

        with reverse_only() if self.fused else contextlib.nullcontext():
            if bias is None and self._should_use_kernel(x):
                output = support.dispatch_by_platform(
                    lambda x: self._attend_with_kernel(x, projections, valid),
                    attend_with_xla,
                    x,
                    is_forced=self.implementation == "mosaic",
                )
            else:
                output = attend_with_xla(x)
            if not project:
                return output
            dense_class = ReverseDense if self.fused else nn.Dense
            return dense_class(width, dtype=self.dtype, name="out")(gather_last_axis(output))

    @nn.nowrap
    def _project_heads(
        self,
        x: Float[Array, "*batch time width"],
        qkv_matrix: Float[Array, "width 3*width"],
        qkv_bias: Float[Array, "3*width"],
    ) -> list[Float[Array, "*batch time heads dim"]]:
        """Return the queries, the keys and the values, from a single matrix product."""
        # Without this barrier, XLA takes one GPU launch per projection for the matrix's gradient.
        qkv_matrix = prevent_gpu_fusion(qkv_matrix)
        projected = apply_dense_kernel(x, qkv_matrix) if self.fused else x @ qkv_matrix
        projected += align_rank(qkv_bias.astype(x.dtype), projected.shape, "bias")
        head_shape = (*x.shape[:-1], self.heads, x.shape[-1] // self.heads)
        return [projection.reshape(head_shape) for projection in jnp.split(projected, 3, -1)]

    @nn.nowrap
    def _attend_with_kernel(
        self,
        x: Float[Array, "*batch time width"],
        projections: Sequence[tuple[Array, Array]],
        valid: Bool[Array, "*batch time"] | None,
    ) -> Float[Array, "*batch time width"]:
        """Flatten the batch axes of `x`, and apply the short attention kernel."""
        from jaximpute.layers.kernels import attention  # Pallas is slow to import.

        length, width = x.shape[-2:]
        is_valid = jnp.broadcast_to(True if valid is None else valid, x.shape[:-1])
        scale = 1 / (math.sqrt(width // self.heads) * (1 - self.lam))
        output = attention.apply_fused_attention(
            x.reshape(-1, length, width),
            projections,
            is_valid.reshape(-1, length),
            attention.Options(self.heads, scale, self.mask_diagonal),
        )
        return output.reshape(x.shape)

    def _create_alpha(self) -> Float[Array, "heads"]:
        """Declare the parameter ``raw_alpha``, and return the alpha of each head."""

        def init_raw_alpha(_key: Array) -> Array:
            parse_parameter(self.alpha, "alpha", (self.heads, 1, 1))
            power = jnp.asarray(self.alpha, jnp.float32).ravel() - 1
            power = jnp.broadcast_to(power, (self.heads,))
            return power + jnp.log(-jnp.expm1(-power))  # The inverse of softplus.

        power = nn.softplus(self.param("raw_alpha", init_raw_alpha))
        # The lower bound keeps the sum from rounding to 1, where entmax is undefined.
        return 1 + jnp.maximum(power, np.finfo(np.float32).eps)

    def _should_use_kernel(self, x: Array) -> bool:
        """Return whether the kernel supports this call, and is requested or is the default."""
        if not self.fused or self.is_causal or is_attention_map_requested(self):
            return False
        has_static_alpha = not self.learn_alpha and isinstance(self.alpha, int | float)
        is_sparsegen = self.sparse and has_static_alpha and self.alpha == 2 and self.lam < 1
        if not is_sparsegen or is_symbolic(*x.shape):
            return False
        length, width = x.shape[-2:]
        dim = width // self.heads
        has_supported_shape = (
            length <= support.TILE
            and dim in support.ATTENTION_DIMS
            and width in support.ATTENTION_WIDTHS
        )
        return has_supported_shape and support.should_fuse("attention", x, dim, self.implementation)
