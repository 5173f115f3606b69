"""A digest of data and settings, used as the key of checkpoints and cached results."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Iterator

import jax
import numpy as np

_MAX_CHUNK_BYTES = 2**24


def compute_fingerprint(tree: object) -> str:
    """Return the SHA-256 digest of a pytree, in hexadecimal.

    Arrays are hashed by dtype, shape and bytes, dataclasses by their fields, and other leaves by
    their `repr`.
    """
    digest = hashlib.sha256()
    for chunk in _serialise_tree(tree):
        digest.update(chunk)
    return digest.hexdigest()


def _serialise_tree(tree: object) -> Iterator[bytes]:
    for leaf in jax.tree.leaves(tree, is_leaf=lambda node: node is None):
        if isinstance(leaf, np.ndarray | jax.Array):
            yield f"{leaf.dtype}{leaf.shape}".encode()
            yield from _serialise_array(np.asarray(leaf))
        elif dataclasses.is_dataclass(leaf):
            field_values = [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
            yield from _serialise_tree(field_values)
        else:
            yield f"{leaf!r},".encode()


def _serialise_array(array: np.ndarray) -> Iterator[bytes]:
    """Yield ``array.tobytes()`` in bounded chunks, to avoid copying a memory-mapped array."""
    if array.nbytes <= _MAX_CHUNK_BYTES:
        yield array.tobytes()
        return
    rows_per_chunk = _MAX_CHUNK_BYTES * len(array) // array.nbytes
    if rows_per_chunk == 0:
        for row in array:
            yield from _serialise_array(row)
        return
    for start in range(0, len(array), rows_per_chunk):
        yield array[start : start + rows_per_chunk].tobytes()
