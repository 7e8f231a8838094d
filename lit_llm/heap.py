"""Has glibc keep freed memory while a CPU trains.

By default it hands large blocks back to the system, so that every pass pays for all its pages again.
"""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # the numbers of `mallopt`'s settings


def keep_freed_memory() -> None:
    _set({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})


def return_freed_memory() -> None:
    """Any `mallopt` stops glibc adjusting its thresholds, so they are left where it would have taken them."""
    if libc := _set({_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}):
        libc.malloc_trim(0)


def _set(settings: dict[int, int]) -> ctypes.CDLL | None:
    is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name in os.environ for name in ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
    )
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return None
    libc = ctypes.CDLL(None)
    for setting, value in settings.items():
        libc.mallopt(setting, value)
    return libc
