"""Keeping glibc from handing freed tensors to the kernel, only to fault them in again."""

import ctypes
import platform

_TRIM, _MMAP = 1 << 30, 1 << 25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(_TRIM), "MALLOC_MMAP_THRESHOLD_": str(_MMAP)}
"""The same for a process that is yet to start."""


def keep_freed_memory() -> None:
    """Apply the thresholds to this process, for good."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _TRIM)
        mallopt(_M_MMAP_THRESHOLD, _MMAP)
