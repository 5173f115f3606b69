"""Arrays whose elements are read or computed on demand, for data that exceeds memory."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import math
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Int

# A memory-mapped array of at most this many cells is loaded into memory. Training on it then takes
# about 60 bytes per cell.
MAX_LOADED_CELLS = 2**24


class LazyArray(np.lib.mixins.NDArrayOperatorsMixin, abc.ABC):
    """A read-only array that computes only the indexed elements.

    Indexing with one integer array per leading axis takes memory in proportion to the result. Any
    other operation, such as arithmetic, materialises the entire array first.
    """

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""

    @abc.abstractmethod
    def gather(self, *indices: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Return the elements at `indices`, which broadcast together and index the leading axes."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the materialised array."""
        return np.dtype(np.float64)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if all(isinstance(item, np.ndarray) and item.dtype.kind == "i" for item in indices):
            return self.gather(*indices)
        return np.asarray(self)[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.gather(np.arange(len(self))), dtype or self.dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(item) if isinstance(item, LazyArray) else item for item in inputs]
        return getattr(ufunc, method)(*arrays, **options)


@dataclasses.dataclass(frozen=True, eq=False)
class FlattenedSamples(LazyArray):
    """A view of `samples` with its first two axes merged, where `np.reshape` would copy."""

    samples: Float[np.ndarray, "subjects time *variables"]

    @property
    def shape(self) -> tuple[int, ...]:
        subject_count, length, *trailing_shape = self.samples.shape
        return (subject_count * length, *trailing_shape)

    def gather(self, *indices: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        subjects, steps = np.divmod(indices[0], self.samples.shape[1])
        return self.samples[subjects, steps, *indices[1:]]


@dataclasses.dataclass(frozen=True, eq=False)
class StepTimes(LazyArray):
    """The times 0, 1, ..., ``length - 1``, repeated for each of `subject_count` subjects."""

    subject_count: int
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.subject_count * self.length,)

    def gather(self, *indices: Int[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        return (indices[0] % self.length).astype(np.float64)


def flatten_samples(samples: Float[np.ndarray, "subjects time *variables"]) -> Any:
    """Merge the first two axes of `samples` without copying it."""
    subject_count, length, *trailing_shape = samples.shape
    if subject_count == 1 or samples.strides[0] == length * samples.strides[1]:
        return np.asarray(samples).reshape(subject_count * length, *trailing_shape)
    return FlattenedSamples(np.asarray(samples))


def is_memory_mapped(array: Any) -> bool:
    """Return whether `array` is a view of a memory-mapped file. A copy of a `np.memmap` is not."""
    return isinstance(array, np.ndarray) and bool(_find_mappings(array))


def is_out_of_core(array: Any) -> bool:
    """Return whether `array` must be read in chunks instead of being loaded or copied."""
    if isinstance(array, LazyArray):
        return True
    return is_memory_mapped(array) and array.size > MAX_LOADED_CELLS


@contextlib.contextmanager
def advise_random_access(data: Any) -> Iterator[None]:
    """Disable read-ahead for the memory-mapped files that back `data`.

    Otherwise the kernel reads up to megabytes around each window that is not in the page cache.

    Args:
      data: An array, or a dataclass of arrays.
    """
    mappings = _find_mappings(data) if hasattr(mmap, "MADV_RANDOM") else []
    for mapping in mappings:
        mapping.madvise(mmap.MADV_RANDOM)
    try:
        yield
    finally:
        for mapping in mappings:
            mapping.madvise(mmap.MADV_NORMAL)


def _find_mappings(data: Any) -> list[mmap.mmap]:
    """Return the memory maps that back `data`, an array or a dataclass of arrays."""
    if dataclasses.is_dataclass(data):
        mappings = []
        for field in dataclasses.fields(data):
            mappings.extend(_find_mappings(getattr(data, field.name)))
        return mappings
    owner = data
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return [owner] if isinstance(owner, mmap.mmap) else []
