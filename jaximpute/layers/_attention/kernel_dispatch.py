"""The conditions under which attention uses the tiled GPU kernels, and the dispatch to them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaximpute.layers.kernels import support
from jaximpute.ops.shapes import is_symbolic

if TYPE_CHECKING:
    from jax.typing import ArrayLike

    from jaximpute.layers._attention.dense import AttentionConfig, AttentionInputs, Output

# With fewer queries or keys than this, the kernels' tiles would be mostly padding.
_MIN_LENGTH = 128


def should_use_kernel(
    inputs: AttentionInputs, config: AttentionConfig, scale: ArrayLike | None
) -> bool:
    """Return whether the kernels support this call, and are requested or are the default."""
    if config.alpha is None or config.lam is None or not config.sparse:
        return False
    kernel = support.TILED_ATTENTION_KERNELS.get(config.alpha)
    if kernel is None or not _has_supported_arrays(inputs.query, inputs.key, inputs.value):
        return False
    if scale is not None and not _is_static_positive_scalar(scale):
        return False
    dim = inputs.query.shape[-1]
    return support.should_fuse(
        kernel, inputs.query, dim, config.implementation, feature_axis_count=2
    )


def attend_with_kernel(
    inputs: AttentionInputs,
    config: AttentionConfig,
    scale: Any,
    compute_attention: Callable[..., tuple[Output, Any]],
    *,
    is_causal: bool,
    mask_diagonal: bool,
    query_lengths: ArrayLike | None,
    key_lengths: ArrayLike | None,
) -> Output:
    """Run the kernels on an NVIDIA GPU, and `compute_attention` with XLA on any other device."""
    from jaximpute.layers.kernels.tiled import dispatch, launch  # Pallas is slow to import.

    assert config.alpha is not None and config.lam is not None
    score_scale = 1 / math.sqrt(inputs.query.shape[-1]) if scale is None else float(scale)
    options = launch.Options(config.alpha, score_scale / (1 - config.lam), is_causal, mask_diagonal)
    query_lengths = None if query_lengths is None else jnp.asarray(query_lengths)
    key_lengths = None if key_lengths is None else jnp.asarray(key_lengths)

    def attend_with_xla(
        query: Array, key: Array, value: Array, query_lengths: Any, key_lengths: Any
    ) -> Output:
        output, _ = compute_attention(
            query,
            key,
            value,
            query_seq_lengths=query_lengths,
            key_value_seq_lengths=key_lengths,
            implementation="newton",
            **options._asdict(),
        )
        return output

    def run_kernels(query: Array, key: Array, value: Array) -> Output:
        return dispatch.apply_tiled_attention(
            query, key, value, query_lengths, key_lengths, options, attend_with_xla
        )

    return support.dispatch_by_platform(
        run_kernels,
        functools.partial(attend_with_xla, query_lengths=query_lengths, key_lengths=key_lengths),
        *inputs.visibility.clear_padding(inputs.query, inputs.key, inputs.value),
        is_forced=config.implementation == "mosaic",
    )


def _has_supported_arrays(query: Array, key: Array, value: Array) -> bool:
    if is_symbolic(*query.shape, *key.shape):
        return False
    return (
        query.shape[-1] in support.TILED_ATTENTION_DIMS
        and value.shape[-1] == query.shape[-1]
        and query.dtype == key.dtype == value.dtype
        and query.size > 0
        and min(query.shape[-3], key.shape[-3]) >= _MIN_LENGTH
    )


def _is_static_positive_scalar(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer) and jnp.ndim(value) == 0 and float(value) > 0
