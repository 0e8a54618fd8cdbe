"""Makes glibc keep the memory that one update frees, for reuse by the next.

By default glibc returns those pages to the operating system, and updates on large batches then spend a considerable
part of their time in page faults.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# The parameters of mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

MAX_MMAP_THRESHOLD_BYTES = 2**25
"""The largest block that glibc allocates from its heap.

Its adaptive mmap threshold rises to this value with use, and its trim threshold to twice this value.
"""
MAX_RETAINED_BYTES = 2**30


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Keep up to `MAX_RETAINED_BYTES` of freed heap memory inside the `with` block. Without glibc, do nothing."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    glibc = ctypes.CDLL(None)
    glibc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD_BYTES)
    glibc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_BYTES)
    try:
        yield
    finally:
        # The adaptive thresholds cannot be enabled again, so they are left at the values that they converge to.
        glibc.mallopt(M_TRIM_THRESHOLD, 2 * MAX_MMAP_THRESHOLD_BYTES)
        glibc.malloc_trim(0)
