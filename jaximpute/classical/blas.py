"""Control of the BLAS thread pool."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

# Creating a controller scans every loaded library, so it is done once.
_get_controller = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, as a context manager or a decorator.

    Small matrices gain nothing from more threads, and idle BLAS threads spin on the other cores.
    """
    with _get_controller().limit(limits=1, user_api="blas"):
        yield
