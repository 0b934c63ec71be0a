"""Process-wide control of glibc's malloc and of resident pages, used only by training and the CLI."""

import ctypes
import functools
import mmap
import sys
import weakref

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Read-only file mappings, whose pages the kernel restores on the next access.
releasable_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


@functools.cache
def raise_malloc_thresholds() -> None:
    """Stop glibc from returning freed tensors to the kernel, which costs a page fault per 4 KB on reuse."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def release_free_memory() -> None:
    """Release the pages of `releasable_mappings`, and the free pages that glibc keeps inside the heap."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
        for mapping in [*releasable_mappings]:
            mapping.madvise(mmap.MADV_DONTNEED)
