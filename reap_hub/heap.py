"""glibc's allocator. A fresh 4 kB page costs more than the arithmetic done on it."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Or a layer's temporaries go back to the kernel after every operation.

    This cannot be undone, so it is for the command, which owns its process.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def return_free_memory() -> None:
    """Give the gaps in the heap back to the kernel."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
