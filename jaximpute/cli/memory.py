"""Allocator settings for a command that holds a whole table in memory."""

from __future__ import annotations

import ctypes
import platform

import pyarrow as pa

# Parameter numbers of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_INT_MAX = 2**31 - 1


def reuse_freed_memory() -> None:
    """Make NumPy and Arrow share one heap that never returns freed memory to the system.

    By default each large array is mapped from new pages. In a virtual machine, the page faults can
    take a third of the time for a large file. The setting is process-wide, so only commands use it.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, _INT_MAX)
    pa.set_memory_pool(pa.system_memory_pool())
