"""Kernels for the part of a transformer layer after the attention: one forward, and two backward.

That part is the output projection and the feed-forward network, each with its dropout, residual and
layer norm. The second backward kernel sums the matrices' gradients over the tokens. The custom VJP
has no forward-mode or second derivatives.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jaxtyping import Float, Int, PRNGKeyArray

from jaximpute.layers.kernels import tiles
from jaximpute.layers.kernels.tiles import Ref
from jaximpute.layers.kernels.token_tiles import (
    TOKENS_PER_TILE,
    Parameters,
    Tile,
    TileContext,
    Vector,
    map_token_tiles,
)
from jaximpute.layers.kernels.weight_gradients import compute_weight_gradients
from jaximpute.ops import hash_rng
from jaximpute.ops.norm import EPSILON
from jaximpute.ops.varying_axes import keep_varying

type Tokens = Float[Array, "tokens width"]


class Matrices(NamedTuple):
    """The matrices of the output projection and of the feed-forward network."""

    out: Float[Array, "width width"]
    expand: Float[Array, "width 2*width"]
    contract: Float[Array, "2*width width"]


class Vectors(NamedTuple):
    """The biases of the three products, and the parameters of the two layer norms."""

    out_bias: Vector
    lower_expand_bias: Vector
    upper_expand_bias: Vector
    contract_bias: Vector
    first_scale: Vector
    first_shift: Vector
    second_scale: Vector
    second_shift: Vector


class _Activations(NamedTuple):
    """The inputs of the two layer norms, and of the feed-forward network's two products."""

    first_norm: Any
    expand: Any
    contract: Any
    second_norm: Any


class _Cotangents(NamedTuple):
    """The cotangents of the block's two inputs, and of the results of its three products."""

    attended: Any
    x: Any
    out: Any
    expand: Any
    contract: Any


def apply_fused_block(
    attended: Float[Array, "*batch width"],
    x: Float[Array, "*batch width"],
    matrices: Matrices,
    vectors: Vectors,
    key: PRNGKeyArray | None,
    first_stream: Int[Array, ""],
    dropout_rate: float,
) -> Float[Array, "*batch width"]:
    """Compute the output of a transformer layer from the output of its attention.

    Args:
      attended: The attention's output, before the output projection.
      x: The layer's input, in bfloat16.
      matrices: The weight matrices.
      vectors: The other parameters.
      key: The random key for dropout. None disables dropout.
      first_stream: The two dropouts equal `hash_rng.apply_dropout` on this stream and the next.
      dropout_rate: The dropout probability.

    Returns:
      The layer's output, with the shape of `x`.
    """
    if key is None:
        dropout_rate = 0.0
        key_data = jnp.zeros(2, jnp.uint32)
    else:
        key_data = jax.random.key_data(key)
    seeds = (key_data, jnp.asarray(first_stream, jnp.uint32).reshape(1))
    token_count = x.size // x.shape[-1]
    padding = ((0, -token_count % TOKENS_PER_TILE), (0, 0))
    padded_attended = jnp.pad(attended.reshape(token_count, -1), padding)
    padded_x = jnp.pad(x.reshape(token_count, -1), padding)
    matrices, vectors = jax.tree.map(
        lambda parameter: keep_varying(parameter, x), (matrices, vectors)
    )
    output = _apply_block(padded_attended, padded_x, matrices, vectors, seeds, dropout_rate)
    return output[:token_count].reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _apply_block(
    attended: Tokens,
    x: Tokens,
    matrices: Matrices,
    vectors: Vectors,
    seeds: tuple[Array, Array],
    dropout_rate: float,
) -> Tokens:
    output, _ = _run_forward(
        attended, x, matrices, vectors, seeds, dropout_rate, save_activations=False
    )
    return output


def _run_forward(
    attended: Tokens,
    x: Tokens,
    matrices: Matrices,
    vectors: Vectors,
    seeds: tuple[Array, Array],
    dropout_rate: float,
    save_activations: bool = True,
) -> tuple[Tokens, Any]:
    """Launch the forward kernel, and return its output and the residuals."""
    square_matrices = [
        matrices.out,
        *jnp.split(matrices.expand, 2, axis=1),
        *jnp.split(matrices.contract, 2),
    ]
    parameters = Parameters(jnp.stack(square_matrices).astype(x.dtype), jnp.stack(vectors), seeds)
    activation_types = _Activations(None, None, None, None)
    if save_activations:
        hidden_type = jax.ShapeDtypeStruct((len(x), 2 * x.shape[1]), x.dtype)
        activation_types = _Activations(first_norm=x, expand=x, contract=hidden_type, second_norm=x)
    body = functools.partial(_compute_forward_tile, dropout_rate)
    inputs = [(attended, 0), (x, 0)]
    output, activations = map_token_tiles(
        body, inputs, (x, activation_types), parameters, "block_forward"
    )
    return output, (attended, activations, parameters)


def _run_backward(dropout_rate: float, residuals: Any, cotangent: Tokens) -> tuple[Any, ...]:
    """Launch both backward kernels, and return the cotangents of `_apply_block`'s arguments."""
    attended, activations, parameters = residuals
    inputs = [
        (cotangent, 0),
        (activations.second_norm, 0),
        (activations.contract, 0),
        (activations.contract, 1),
        (activations.first_norm, 0),
    ]
    cotangent_types = _Cotangents(attended, attended, attended, activations.contract, attended)
    body = functools.partial(_compute_backward_tile, dropout_rate)
    tile_count = len(attended) // TOKENS_PER_TILE
    sums_type = jax.ShapeDtypeStruct((tile_count, *parameters.vectors.shape), jnp.float32)
    cotangents, tile_sums = map_token_tiles(
        body, inputs, (cotangent_types, sums_type), parameters, "block_backward"
    )
    layers = [
        (attended, cotangents.out),
        (activations.expand, cotangents.expand),
        (activations.contract, cotangents.contract),
    ]
    matrix_gradients = Matrices(
        *compute_weight_gradients(layers, with_bias=False, name="block_weights")
    )
    vector_gradients = Vectors(*jnp.unstack(tile_sums.sum(0)))
    return cotangents.attended, cotangents.x, matrix_gradients, vector_gradients, None


_apply_block.defvjp(_run_forward, _run_backward)


def _compute_forward_tile(
    dropout_rate: float, context: TileContext, refs: tuple[Ref, _Activations]
) -> None:
    """Compute the output of one tile of tokens, and store any activations that have a ref."""
    output_ref, activation_refs = refs
    out, expand, contract = _split_matrices(context)
    vectors = Vectors(*map(_broadcast_over_tokens, context.vectors))

    def normalize(value: Tile, saved_ref: Ref | None) -> Tile:
        operand = context.stage(value, saved_ref)
        # The backward pass reads the rounded value, so this pass normalizes the same one.
        rounded = value.astype(operand.dtype).astype(jnp.float32)
        standardised, _ = _standardise(context, rounded, operand)
        return standardised

    update = tiles.matmul(out.T, context.consume_input(0)) + vectors.out_bias
    x = context.load_input(1) + _apply_dropout(context, update, dropout_rate, 0)
    x = normalize(x, activation_refs.first_norm) * vectors.first_scale + vectors.first_shift

    operand = context.stage(x, activation_refs.expand)
    biases = (vectors.lower_expand_bias, vectors.upper_expand_bias)
    hidden = [
        tiles.matmul(half.T, operand) + bias for half, bias in zip(expand, biases, strict=True)
    ]
    hidden_refs = _split_columns(activation_refs.contract)
    operands = [
        context.stage(jnp.maximum(half, 0), ref)
        for half, ref in zip(hidden, hidden_refs, strict=True)
    ]
    update = tiles.sum_products(
        [(half.T, operand) for half, operand in zip(contract, operands, strict=True)]
    )
    x += _apply_dropout(context, update + vectors.contract_bias, dropout_rate, 1)
    x = normalize(x, activation_refs.second_norm) * vectors.second_scale + vectors.second_shift
    context.stage(x, output_ref)


def _compute_backward_tile(
    dropout_rate: float, context: TileContext, refs: tuple[_Cotangents, Ref]
) -> None:
    """Compute the cotangents of one tile of tokens, and its terms of the vectors' gradients."""
    cotangent_refs, sums_ref = refs
    gradient_refs = Vectors(*(sums_ref.at[:, index] for index in range(len(Vectors._fields))))
    out, expand, contract = _split_matrices(context)
    vectors = Vectors(*context.vectors)

    def stage_product_cotangent(cotangent: Tile, ref: Ref, bias_gradient_ref: Ref) -> Ref:
        context.store_token_sum(cotangent, bias_gradient_ref)
        return context.stage(cotangent, ref)

    norm_refs = (gradient_refs.second_scale, gradient_refs.second_shift)
    cotangent = _backpropagate_norm(
        context, context.load_input(0), 1, vectors.second_scale, *norm_refs
    )

    dropped = _apply_dropout(context, cotangent, dropout_rate, 1)
    operand = stage_product_cotangent(dropped, cotangent_refs.contract, gradient_refs.contract_bias)
    hidden_cotangents = [
        jnp.where(context.load_input(2 + index) > 0, tiles.matmul(half, operand), 0)
        for index, half in enumerate(contract)
    ]
    bias_refs = (gradient_refs.lower_expand_bias, gradient_refs.upper_expand_bias)
    operands = map(
        stage_product_cotangent, hidden_cotangents, _split_columns(cotangent_refs.expand), bias_refs
    )
    cotangent += tiles.sum_products(list(zip(expand, operands, strict=True)))

    norm_refs = (gradient_refs.first_scale, gradient_refs.first_shift)
    cotangent = _backpropagate_norm(context, cotangent, 4, vectors.first_scale, *norm_refs)
    context.stage(cotangent, cotangent_refs.x)

    dropped = _apply_dropout(context, cotangent, dropout_rate, 0)
    operand = stage_product_cotangent(dropped, cotangent_refs.out, gradient_refs.out_bias)
    context.stage(tiles.matmul(out, operand), cotangent_refs.attended)


def _backpropagate_norm(
    context: TileContext,
    cotangent: Tile,
    input_index: int,
    scale: Vector,
    scale_ref: Ref,
    shift_ref: Ref,
) -> Tile:
    """Return the cotangent of a layer norm's input, and store its parameters' gradients."""
    operand = context.consume_input(input_index)
    standardised, inverse_deviation = _standardise(context, tiles.load_shared(operand), operand)
    context.store_token_sum(cotangent * standardised, scale_ref)
    context.store_token_sum(cotangent, shift_ref)
    scaled = cotangent * _broadcast_over_tokens(scale)
    mean = context.average_features(context.stage(scaled))
    covariance = context.average_features(context.stage(scaled * standardised))
    return inverse_deviation * (scaled - mean - standardised * covariance)


def _standardise(context: TileContext, value: Tile, operand: Ref) -> tuple[Tile, Tile]:
    """Return `value` with mean 0 and variance 1 per token, and its inverse standard deviation.

    `operand` is a copy of `value` in shared memory.
    """
    centred = value - context.average_features(operand)
    variance = context.average_features(context.stage(centred * centred))
    inverse_deviation = lax.rsqrt(variance + EPSILON)
    return centred * inverse_deviation, inverse_deviation


def _apply_dropout(context: TileContext, value: Tile, rate: float, stream_index: int) -> Tile:
    """Apply this tile's part of the dropout mask of stream ``first_stream + stream_index``."""
    if rate == 0:
        return value
    feature, token = tiles.make_indices(value.shape)
    flat_index = (context.first_token + token) * value.shape[0] + feature
    *key_data, first_stream = context.seeds
    seed = hash_rng.derive_seed(key_data, first_stream + stream_index)
    return hash_rng.apply_indexed_dropout(value, flat_index.astype(jnp.uint32), seed, rate)


def _split_matrices(context: TileContext) -> tuple[Ref, Any, Any]:
    """Return the output projection, and the halves of the expansion and of the contraction."""
    return context.matrices[0], context.matrices[1:3], context.matrices[3:5]


def _split_columns(ref: Ref | None) -> list[Ref | None]:
    if ref is None:
        return [None, None]
    width = ref.shape[1] // 2
    return [ref.at[:, pl.ds(start, width)] for start in (0, width)]


def _broadcast_over_tokens(vector: Vector) -> Tile:
    return lax.broadcast_in_dim(vector, (len(vector), TOKENS_PER_TILE), (0,))
