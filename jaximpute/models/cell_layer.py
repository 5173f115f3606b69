"""One layer of CellNet: message passing along time and across variables, then an MLP."""

from __future__ import annotations

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaximpute.layers.reverse import is_reverse_only
from jaximpute.layers.self_attention import SparseSelfAttention
from jaximpute.models.cell_ops import (
    States,
    apply_dense,
    create_uniform_initializer,
    create_variable_embedding,
    initialize_lecun_kernel,
    mix_time_steps,
    mix_variables,
    shift_time,
)
from jaximpute.ops.dense import DenseWeights
from jaximpute.training.batch import Batch

Tokens = Float[Array, "batch variables time width"]

# Added to the denominator of a weighted mean, which is 0 if nothing is observed.
_EPSILON = 1e-3
# Added to the gate's mask, so that a missing cell has a small weight in the mean over variables.
_MISSING_CELL_WEIGHT = 0.03
# The factor on an attention output before it is added to the residual stream.
_ATTENTION_SCALE = 0.3
# Denser than sparsemax (0), whose heads saturate early in training and then get no gradient.
_SPARSEGEN_LAMBDA = -4.0


class WindowGeometry(NamedTuple):
    """The masks and the time kernels of a batch, which all layers share.

    Attributes:
      observed: 1 at an observed cell, else 0.
      valid: False at padding.
      distances: The elapsed time between each pair of steps.
      kernels: Inverse-distance weights with a zero diagonal, one matrix for each power.
      normalisers: For each kernel, the reciprocal of its sum over the observed cells.
    """

    observed: Float[Array, "batch 1 variables time"]
    valid: Bool[Array, "batch time"]
    distances: Float[Array, "batch time time"]
    kernels: list[Float[Array, "batch time time"]]
    normalisers: list[Float[Array, "batch 1 variables time"]]

    @classmethod
    def from_batch(cls, batch: Batch, powers: tuple[float, ...], dtype: str) -> WindowGeometry:
        """Compute the geometry of `batch`, with a kernel ``distance ** -power`` for each power."""
        observed = batch.observed.mT[:, None].astype(dtype)
        distances = jnp.abs(batch.times[:, :, None] - batch.times[:, None])
        off_diagonal = 1 - jnp.eye(distances.shape[-1])
        kernels = []
        for power in powers:
            kernel = off_diagonal / jnp.maximum(distances, 0.5) ** power
            kernels.append(kernel.astype(dtype))
        normalisers = [1 / (mix_time_steps(kernel, observed) + _EPSILON) for kernel in kernels]
        return cls(observed, batch.valid, distances, kernels, normalisers)


class CellLayer(nn.Module):
    """A residual layer that updates each cell from its own variable and its own time step.

    Attributes:
      hidden_width: The width of the MLP's hidden layer.
      heads: The number of attention heads. With 0 the layer has no attention.
      max_full_rank_variables: With more variables than this, the mixing matrices have low rank
        and attention is within groups of at most this size.
      rank: The rank of the low-rank mixing matrices.
      dtype: The dtype of the computation.
    """

    hidden_width: int
    heads: int
    max_full_rank_variables: int
    rank: int
    dtype: str

    @nn.compact
    def __call__(self, x: States, layer_index: Array, geometry: WindowGeometry) -> States:
        if self.heads:
            tokens = self._apply_attention(x.transpose(0, 2, 3, 1), geometry)
            x = tokens.transpose(0, 3, 1, 2)
        _, width, variable_count, _ = x.shape
        messages = self._compute_messages(x, geometry)

        expand = DenseWeights(
            self.hidden_width, initialize_lecun_kernel, use_bias=False, name="expand"
        )
        hidden = apply_dense(expand, messages)
        bias = create_variable_embedding(
            self, "bias", nn.initializers.zeros, variable_count, self.hidden_width
        )
        hidden += bias.astype(self.dtype)
        contract = DenseWeights(
            width, create_uniform_initializer(0.02), use_bias=False, name="contract"
        )
        return x + apply_dense(contract, nn.relu(hidden))

    def _compute_messages(self, x: States, geometry: WindowGeometry) -> States:
        """Concatenate each cell's state with its messages from other steps and other variables."""
        _, width, variable_count, _ = x.shape
        # Messages carry overlapping halves of the state: a projection costs more than it gains.
        first_half, last_half = jnp.split(x, 2, 1)
        # The gradient of a slice is a pad, which XLA does not vectorise on a CPU, so this splits.
        _, middle_half, _ = jnp.split(x, [width // 4, width // 4 + width // 2], 1)
        first_half *= geometry.valid[:, None, None]
        last_half *= geometry.observed

        gate_logits = apply_dense(DenseWeights(1, initialize_lecun_kernel, name="gate"), x)
        gate = nn.sigmoid(gate_logits) * (geometry.observed + _MISSING_CELL_WEIGHT)
        average_factors = self._create_average_factors(variable_count)

        messages = [x, shift_time(first_half, 1), shift_time(first_half, -1)]
        for kernel, normaliser in zip(geometry.kernels, geometry.normalisers, strict=True):
            messages.append(mix_time_steps(kernel, last_half) * normaliser)
        gated_sum = mix_variables(average_factors, first_half * gate)
        gate_normaliser = 1 / (mix_variables(average_factors, gate) + _EPSILON)
        messages.append(gated_sum * gate_normaliser)
        messages.append(mix_variables(self._create_signed_factors(variable_count), middle_half))
        return jnp.concatenate(messages, 1)

    def _get_factor_shapes(self, variable_count: int) -> list[tuple[int, int]]:
        """Return the shapes of the factors of a mixing matrix, in the order of application."""
        if variable_count <= self.max_full_rank_variables:
            return [(variable_count, variable_count)]
        return [(self.rank, variable_count), (variable_count, self.rank)]

    def _create_average_factors(self, variable_count: int) -> list[Array]:
        """Declare the row-stochastic factors of a weighted mean over variables."""
        shapes = self._get_factor_shapes(variable_count)
        is_full_rank = len(shapes) == 1
        initializer = create_uniform_initializer(0.02 if is_full_rank else 0.2)
        factors = []
        for index, shape in enumerate(shapes):
            logits = 4 * self.param(f"average_{index}", initializer, shape)
            if is_full_rank:
                # Exclude each variable from its own mean.
                logits -= 1e4 * jnp.eye(variable_count)
            factors.append(jax.nn.softmax(logits).astype(self.dtype))
        return factors

    def _create_signed_factors(self, variable_count: int) -> list[Array]:
        """Declare the factors of an unconstrained linear map over variables."""
        shapes = self._get_factor_shapes(variable_count)
        # The product of the factors initially scales its input by about 0.3.
        factor_scale = 0.3 ** (1 / len(shapes))
        factors = []
        for index, shape in enumerate(shapes):
            initializer = create_uniform_initializer(factor_scale / math.sqrt(shape[1]))
            factors.append(self.param(f"signed_{index}", initializer, shape).astype(self.dtype))
        return factors

    def _create_attention(self, name: str) -> SparseSelfAttention:
        return SparseSelfAttention(
            self.heads, lam=_SPARSEGEN_LAMBDA, dtype=self.dtype, fused=is_reverse_only(), name=name
        )

    def _apply_attention(self, x: Tokens, geometry: WindowGeometry) -> Tokens:
        """Apply pre-norm residual attention along time, and then across variables."""
        normalised = nn.RMSNorm(dtype=self.dtype, name="time_norm")(x)
        x += self._attend_along_time(normalised, geometry)
        normalised = nn.RMSNorm(dtype=self.dtype, name="variable_norm")(x)
        return x + self._attend_across_variables(normalised)

    def _attend_along_time(self, x: Tokens, geometry: WindowGeometry) -> Tokens:
        """Attend within each variable, with a bias that falls with the log of the distance."""
        slopes = self.param("slopes", lambda _: jnp.linspace(0.0, 3.0, self.heads))
        bias = -slopes[:, None, None] * jnp.log1p(geometry.distances[:, None, None])
        valid = jnp.broadcast_to(geometry.valid[:, None], x.shape[:-1])
        return _ATTENTION_SCALE * self._create_attention("time")(x, valid, bias)

    def _attend_across_variables(self, x: Tokens) -> Tokens:
        """Attend within each time step and group of variables, with a learnt bias per pair."""
        batch_size, variable_count, length, width = x.shape
        group_count = math.ceil(variable_count / self.max_full_rank_variables)
        group_size = math.ceil(variable_count / group_count)
        padded_count = group_count * group_size

        padding = ((0, 0), (0, 0), (0, padded_count - variable_count), (0, 0))
        padded = jnp.pad(x.swapaxes(1, 2), padding)
        grouped = padded.reshape(batch_size, length, group_count, group_size, width)
        is_variable = (jnp.arange(padded_count) < variable_count).reshape(group_count, group_size)
        valid = jnp.broadcast_to(is_variable, grouped.shape[:-1])

        bias_shape = (group_count, self.heads, group_size, group_size)
        bias = 10 * self.param("pairs", nn.initializers.zeros, bias_shape)
        attended = self._create_attention("variables")(grouped, valid, bias)
        unpadded = attended.reshape(padded.shape)[:, :, :variable_count]
        return _ATTENTION_SCALE * unpadded.swapaxes(1, 2)
