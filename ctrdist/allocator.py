"""Settings of glibc's allocator, for processes that do nothing but train or read."""

import ctypes

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def reuse_freed_memory() -> None:
    """By default glibc returns each step's buffers to the kernel, which then has to clear fresh
    pages for the next step. That took a quarter of a step on CPU."""
    for option, size in ((_TRIM_THRESHOLD, 2**30), (_TOP_PAD, 2**26), (_MMAP_THRESHOLD, 2**25)):
        ctypes.CDLL(None).mallopt(option, size)
