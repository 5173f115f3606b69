"""Attention masks stored as rules, so that a block needs no full ``(queries, keys)`` mask."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaximpute.errors import OptionError
from jaximpute.ops.shapes import align_rank, is_symbolic

if TYPE_CHECKING:
    from jax.typing import ArrayLike
    from jaxtyping import Bool, Int

    Index = int | Int[Array, ""]


class Band(NamedTuple):
    """The static part of the positional rules, which determines the keys that can be skipped.

    Query ``i`` attends to at most the keys from ``offset + i - left`` to ``offset + i + right``. A
    field is None if its value is traced or unbounded.
    """

    offset: int | None
    left: int | None
    right: int | None


class Visibility(NamedTuple):
    """The rules that must all hold for query ``i`` to attend to key ``j``. None disables a rule.

    Attributes:
      masks: True where a query may attend to a key. Each has the rank of the scores.
      min_diagonal: The smallest allowed value of ``j - i``.
      max_diagonal: The largest allowed value of ``j - i``.
      excluded_diagonal: A value of ``j - i`` that is not allowed.
    """

    masks: tuple[Bool[Array, "*#batch #heads #queries #keys"], ...]
    min_diagonal: Index | None = None
    max_diagonal: Index | None = None
    excluded_diagonal: Index | None = None

    def shift_diagonals(self, shift: Index) -> Visibility:
        """Return the rules for a block whose first query index minus first key index is `shift`."""
        diagonals = (None if diagonal is None else diagonal + shift for diagonal in self[1:])
        return Visibility(self.masks, *diagonals)

    def build_mask(
        self, scores_shape: tuple[int, ...]
    ) -> Bool[Array, "*#batch #heads #queries #keys"] | None:
        """Return the rules as one mask that broadcasts to `scores_shape`, or None if empty."""
        query_indices = jnp.arange(scores_shape[-2])[:, None]
        key_indices = jnp.arange(scores_shape[-1])[None]
        rules = []
        if self.min_diagonal is not None:
            rules.append(key_indices >= query_indices + self.min_diagonal)
        if self.max_diagonal is not None:
            rules.append(key_indices <= query_indices + self.max_diagonal)
        if self.excluded_diagonal is not None:
            rules.append(key_indices != query_indices + self.excluded_diagonal)
        leading_axes = range(len(scores_shape) - 2)
        masks = [*self.masks, *(jnp.expand_dims(rule, leading_axes) for rule in rules)]
        return functools.reduce(operator.and_, masks) if masks else None

    def clear_padding(self, query: Array, key: Array, value: Array) -> tuple[Array, Array, Array]:
        """Zero the fully masked queries, keys and values, since a zero weight times NaN is NaN."""
        key_heads = key.shape[-2]
        for mask in self.masks:
            is_query_used = jnp.swapaxes(mask.any(-1), -1, -2)[..., None]
            is_key_used = jnp.swapaxes(mask.any(-2), -1, -2)[..., None]
            if is_key_used.shape[-2] not in (1, key_heads):
                is_key_used = is_key_used.reshape(*is_key_used.shape[:-2], key_heads, -1, 1).any(-2)
            query = jnp.where(is_query_used, query, 0)
            key = jnp.where(is_key_used, key, 0)
            value = jnp.where(is_key_used, value, 0)
        return query, key, value


def build_visibility(
    scores_shape: tuple[int, ...],
    *,
    mask: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    is_causal: bool = False,
    mask_diagonal: bool = False,
    local_window_size: int | tuple[int, int] | None = None,
    query_offset: ArrayLike | None = None,
) -> tuple[Visibility, Band]:
    """Validate the masking arguments of `sparse_attention`, and convert them to rules."""
    *batch_shape, _, query_count, key_count = scores_shape
    if mask_diagonal and query_offset is None and not is_causal and query_count != key_count:
        raise OptionError(
            "mask_diagonal needs as many queries as keys, or query_offset. "
            f"Got {query_count} queries and {key_count} keys."
        )
    offset = 0 if query_offset is None else _parse_index(query_offset, "query_offset")
    left, right = _parse_window(local_window_size)
    if is_causal:
        if right is None:
            right = 0
        elif isinstance(right, int):
            right = min(right, 0)
        else:
            right = jnp.minimum(right, 0)

    masks = []
    if mask is not None:
        mask = jnp.asarray(mask)
        if mask.dtype != jnp.bool_:
            raise OptionError(f"mask must be boolean (True = allowed), not {mask.dtype}.")
        masks.append(align_rank(mask, scores_shape, "mask"))
    if query_seq_lengths is not None:
        is_valid = _build_length_mask(
            query_seq_lengths, batch_shape, query_count, "query_seq_lengths"
        )
        masks.append(is_valid[..., None, :, None])
    if key_value_seq_lengths is not None:
        is_valid = _build_length_mask(
            key_value_seq_lengths, batch_shape, key_count, "key_value_seq_lengths"
        )
        masks.append(is_valid[..., None, None, :])
    if is_causal and query_offset is not None:
        # Causality implies this mask, but `clear_padding` needs it to zero the rest of a KV cache.
        is_written = jnp.arange(key_count) < offset + query_count
        masks.append(align_rank(is_written, scores_shape, "query_offset"))

    visibility = Visibility(
        masks=tuple(masks),
        min_diagonal=None if left is None else offset - left,
        max_diagonal=None if right is None else offset + right,
        excluded_diagonal=offset if mask_diagonal else None,
    )
    static_indices = [index if isinstance(index, int) else None for index in (offset, left, right)]
    return visibility, Band(*static_indices)


def _build_length_mask(
    lengths: ArrayLike, batch_shape: list[int], size: int, name: str
) -> Bool[Array, "*#batch size"]:
    """Return a mask of the first `lengths` of `size` steps. Errors call the argument `name`."""
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise OptionError(f"{name} must be integers, not {lengths.dtype}.")
    indices = jnp.expand_dims(jnp.arange(size), range(len(batch_shape)))
    return indices < align_rank(lengths, tuple(batch_shape), name)[..., None]


def _parse_index(index: Any, name: str) -> Index:
    """Return a scalar integer as a Python `int` if it is concrete, and else as an int32 array."""
    if is_symbolic(index):
        index = jnp.asarray(index)
    is_scalar = isinstance(index, int) or getattr(index, "shape", None) == ()
    if not is_scalar or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
        raise OptionError(f"{name} must be an integer, not {index!r}.")
    return jnp.asarray(index, jnp.int32) if isinstance(index, jax.core.Tracer) else int(index)


def _parse_window(size: Any) -> tuple[Any, Any]:
    """Return the left and right extents of `local_window_size`, or None twice for no window."""
    if size is None:
        return None, None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise OptionError(
            f"local_window_size must be an integer or a pair of integers, not {size!r}."
        )
    return _parse_index(sides[0], "local_window_size"), _parse_index(sides[1], "local_window_size")
